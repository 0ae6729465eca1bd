"""A way to run an ensemble, with the three things to time; and alf_lite as one, through each of its interfaces."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import alf_lite
from alf_lite import TensorSpec, layers, networks
from benchmarks.modules import BatchFirst, HandWrittenMLP
from benchmarks.workloads import Workload

TAU, RATE = 0.005, 1e-5
Inputs = Sequence[Tensor]
"""One tensor, or an observation and an action. Each is ``[B, ...]`` if shared, and ``[n, B, ...]`` if not."""


class Contender:
    """A way to run an ensemble. Its outputs have the members on axis 0."""

    def __init__(
        self,
        workload: Workload,
        inputs: Inputs,
        weights: Sequence[Tensor],
        run: Callable[[Inputs], Tensor],
        run_target: Callable[[Inputs, Any], Tensor],
        polyak: Callable[[], Any],
        adam: Any,
    ) -> None:
        self.workload, self.inputs = workload, inputs
        self.weights = [weight for weight in weights if weight.requires_grad]
        self.run, self.run_target, self.polyak = run, run_target, polyak
        self.optimizer = adam(self.weights, lr=RATE)
        if workload.autocast:
            autocast = torch.autocast(inputs[0].device.type, torch.bfloat16)
            self.run, self.run_target = autocast(run), autocast(run_target)

    def forward(self) -> Tensor:
        with torch.no_grad():
            return self.run(self.inputs)

    def forward_and_backward(self, goal: Tensor | None = None) -> None:
        inputs = self.inputs
        if self.workload.diversity:
            inputs = [x.expand(self.workload.n, *x.shape) for x in inputs]
            inputs[1].requires_grad_()
        for weight in self.weights:
            weight.grad = None
        y = self.run(inputs).to(self.workload.dtype)
        loss = (y if goal is None else y - goal).square().mean()
        if self.workload.diversity:
            (slopes,) = torch.autograd.grad(y.sum(), inputs[1], create_graph=True)
            loss = loss + nn.functional.normalize(slopes, dim=-1).mean(0).square().mean()
        loss.backward()

    def update(self, some: Tensor | None = None) -> None:
        """One step of training. ``some`` are the members of the target pass, which are otherwise drawn here."""
        with torch.no_grad():
            goal = self.run_target(self.inputs, self.workload.draw_targets() if some is None else some).amin(0)
        self.forward_and_backward(goal)
        self.optimizer.step()
        self.polyak()

    def results(self) -> tuple[Tensor, float]:
        """The output and the size of the gradient, to compare with the other contenders'.

        Both are read at once, as the next replay of a CUDA graph overwrites them.
        """
        size = 0.0
        if len(self.workload.timings) > 1:
            self.forward_and_backward()
            grads = [weight.grad for weight in self.weights if weight.grad is not None]
            size = float(sum(grad.double().square().sum() for grad in grads)) ** 0.5
        return self.forward().to("cpu", torch.float32, copy=True), size


def method(contender: Any, timing: str) -> Callable[[], Any]:
    """What to call for one of ``TIMINGS``."""
    return getattr(contender, timing.replace(" ", "_"))


def ours(interface: str, workload: Workload, members: list[nn.Module], inputs: Inputs) -> Contender:
    """alf_lite, called through ``interface``."""
    ensemble = _build(interface, workload, members).to(inputs[0])
    with torch.no_grad():
        for weight, values in zip(ensemble.parameters(), stacked(members), strict=True):
            weight.copy_(values)
    target = copy.deepcopy(ensemble)
    unrolls = isinstance(ensemble, networks.Network) and workload.family.steps
    call = _adapter(interface, workload, ensemble, inputs)
    run, run_all = (module.unroll if unrolls else module for module in (ensemble, target))
    if interface == "compiled":
        run, run_all = map(compiler(inputs[0]), (run, run_all))

    def run_target(inputs: Inputs, some: list[int] | None) -> Tensor:
        if some is None:
            return call(run_all, workload.n, inputs)
        return call(functools.partial(alf_lite.call_members, target, some), len(some), inputs)

    polyak = functools.partial(alf_lite.polyak_update, target, ensemble, TAU)
    weights = list(ensemble.parameters())
    return Contender(
        workload, inputs, weights, functools.partial(call, run, workload.n), run_target, polyak, alf_lite.optim.Adam
    )


def _adapter(interface: str, workload: Workload, ensemble: nn.Module, inputs: Inputs) -> Callable[..., Tensor]:
    """How to call ``function``, an ensemble of ``n``, on the peers' inputs. The choice is made once, as theirs is."""
    share, shared = alf_lite.make_parallel_input, workload.is_shared(inputs[0])
    if isinstance(ensemble, networks.Network):
        if workload.family.steps:
            return lambda function, n, xs: function(xs[0])[0].movedim(2, 0)
        if workload.diversity:  # some calls give each member its own copy of the input
            return lambda function, n, xs: function([_by_row(x) if x.ndim > 2 else x for x in xs])[0].transpose(0, 1)
        if len(inputs) > 1:
            return lambda function, n, xs: function(xs)[0].transpose(0, 1)
        return lambda function, n, xs: function(xs[0] if shared else _by_row(xs[0]))[0].transpose(0, 1)
    if workload.family.steps:  # a user's module takes [B, n, T, ...]
        return lambda function, n, xs: function(share(xs[0].transpose(0, 1), n)).permute(1, 2, 0, 3)
    if interface == "hand-written":
        return lambda function, n, xs: function(*[share(x, n) if shared else _by_row(x) for x in xs]).transpose(0, 1)
    return lambda function, n, xs: function(share(joined(xs), n) if shared else _by_row(xs[0])).transpose(0, 1)


def _by_row(x: Tensor) -> Tensor:
    return x.transpose(0, 1)


def stacked(members: list[nn.Module], tensors: Any = nn.Module.parameters) -> list[Tensor]:
    """Each parameter of the members as ``[n, ...]``, or each of what ``tensors`` gives."""
    return [torch.stack(same).detach() for same in zip(*map(tensors, members), strict=True)]


def compiler(like: Tensor, graphs: bool = True) -> Callable[[Any], Any]:
    """``torch.compile`` in the mode that suits the device."""
    return functools.partial(torch.compile, dynamic=False, mode="reduce-overhead" if like.is_cuda and graphs else None)


def joined(inputs: Inputs) -> Tensor:
    """The observation and the action side by side."""
    return torch.cat(list(inputs), -1) if len(inputs) > 1 else inputs[0]


def _build(interface: str, workload: Workload, members: list[nn.Module]) -> Any:
    family: Any = workload.family
    if interface == "module" and family.steps:
        return alf_lite.stack([BatchFirst(member) for member in members])
    if interface in ("nn.Sequential", "module"):
        return alf_lite.stack(members)
    if interface == "hand-written":
        return alf_lite.stack([HandWrittenMLP(family.sizes, family.activation, family.norm) for _ in members])
    if interface == "gin" and workload.actions:
        return alf_lite.from_config(["redq_critic.gin"], [f"ensemble.n = {workload.n}"])
    if interface == "gin":
        return alf_lite.from_config([], [f"ensemble.n = {workload.n}", *family.bindings()])
    if interface == "layers":
        steps = list(family.network())
        plain = layers.Sequential(*steps) if len(steps) > 1 else steps[0]
    elif workload.actions:
        specs = TensorSpec((family.sizes[0] - workload.actions,)), TensorSpec((workload.actions,))
        output = TensorSpec(family.sizes[-1:] if family.sizes[-1] > 1 else ())
        hidden = family.sizes[1:-1]
        plain = networks.CriticNetwork(
            specs, joint_fc_layer_params=hidden, output_tensor_spec=output, **family.options()
        )
    else:
        plain = family.network()
    return alf_lite.make_parallel(plain, workload.n)
