"""alf_lite and its PyTorch peers on the same weights, each with the three things to time."""

import copy
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import alf_lite
from alf_lite import TensorSpec, layers, networks
from benchmarks.families import HandWrittenMLP, Recurrence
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
        run_target: Callable[[Inputs, list[int] | None], Tensor],
        polyak: Callable[[], Any],
        adam: Any = None,
    ) -> None:
        self.workload, self.inputs = workload, inputs
        self.weights = [weight for weight in weights if weight.requires_grad]
        self.run, self.run_target, self.polyak = run, run_target, polyak
        self.optimizer = (adam or _fused_adam)(self.weights, lr=RATE)
        if workload.autocast:
            autocast = torch.autocast(inputs[0].device.type, torch.bfloat16)
            self.run, self.run_target = autocast(run), autocast(run_target)

    def method(self, timing: str) -> Callable[[], Any]:
        """What to call for one of ``TIMINGS``."""
        return getattr(self, timing.replace(" ", "_"))

    def forward(self) -> Tensor:
        with torch.no_grad():
            return self.run(self.inputs)

    def forward_and_backward(self, goal: Tensor | None = None) -> None:
        inputs = self.inputs
        if self.workload.diversity:
            inputs = [x.expand(self.workload.n, *x.shape) for x in inputs]
            inputs[1].requires_grad_()
        y = self.run(inputs).to(self.workload.dtype)
        loss = (y if goal is None else y - goal).square().mean()
        if self.workload.diversity:
            (slopes,) = torch.autograd.grad(y.sum(), inputs[1], create_graph=True)
            loss = loss + nn.functional.normalize(slopes, dim=-1).mean(0).square().mean()
        for weight in self.weights:
            weight.grad = None
        loss.backward()

    def update(self) -> None:
        some = torch.randperm(self.workload.n)[: self.workload.targets].tolist() if self.workload.targets else None
        with torch.no_grad():
            goal = self.run_target(self.inputs, some).amin(0)
        self.forward_and_backward(goal)
        self.optimizer.step()
        self.polyak()

    def results(self) -> tuple[Tensor, float]:
        """The output and the size of the gradient, to compare with the other contenders'."""
        self.forward_and_backward()
        squares = [weight.grad.double().square().sum() for weight in self.weights if weight.grad is not None]
        return self.forward().float(), float(sum(squares)) ** 0.5


def peers(workload: Workload, members: list[nn.Module], inputs: Inputs, compiled: bool) -> dict[str, Callable[[], Any]]:
    """A builder for each PyTorch peer. One that cannot run the workload raises when it is built or called."""
    found = {"loop": lambda: _loop(workload, members, inputs), "vmap": lambda: _vmap(workload, members, inputs)}
    builders = {"TensorDict": _tensordict} | ({"by hand": _by_hand} if workload.family.by_hand else {})
    for name, build in builders.items():
        found[name] = functools.partial(build, workload, members, inputs, lambda function: function)
        if compiled and not workload.diversity:  # torch.compile has no double backward
            found[f"{name}, compiled"] = functools.partial(build, workload, members, inputs, compiler(inputs[0]))
    return found


def ours(interface: str, workload: Workload, members: list[nn.Module], inputs: Inputs) -> Contender:
    """alf_lite, called through ``interface``."""
    ensemble = _build(interface, workload).to(inputs[0])
    with torch.no_grad():
        for weight, values in zip(ensemble.parameters(), stacked_weights(members), strict=True):
            weight.copy_(values)
    target = copy.deepcopy(ensemble)
    is_network = isinstance(ensemble, networks.Network)

    def call(function: Any, n: int, inputs: Inputs) -> Tensor:
        if workload.family.steps:
            return function(inputs[0])[0].movedim(2, 0)
        if len(inputs) > 1 and not is_network and interface != "hand-written":
            inputs = [_joined(inputs)]
        if not _is_shared(workload, inputs[0]):
            inputs = [x.transpose(0, 1) for x in inputs]
        elif not is_network:
            inputs = [alf_lite.make_parallel_input(x, n) for x in inputs]
        y = function(inputs if len(inputs) > 1 else inputs[0])[0] if is_network else function(*inputs)
        return y.transpose(0, 1)

    run, run_all = (module.unroll if workload.family.steps else module for module in (ensemble, target))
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


def stacked_weights(members: list[nn.Module]) -> list[Tensor]:
    """Each parameter of the members as ``[n, ...]``."""
    return [torch.stack(same).detach() for same in zip(*(m.parameters() for m in members), strict=True)]


def compiler(like: Tensor) -> Callable[[Any], Any]:
    """``torch.compile`` in the mode that suits the device."""
    return functools.partial(torch.compile, dynamic=False, mode="reduce-overhead" if like.is_cuda else None)


def _fused_adam(weights: list[Tensor], lr: float) -> torch.optim.Adam:
    optimizer = torch.optim.Adam(weights, lr, fused=True)
    if weights[0].is_meta:  # the operator runs there, but torch refuses to make its state
        for weight in weights:
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": weight.new_zeros(()), **moments}
    return optimizer


def _build(interface: str, workload: Workload) -> Any:
    family: Any = workload.family
    if interface == "gin":
        return alf_lite.from_config(["redq_critic.gin"], [f"ensemble.n = {workload.n}"])
    if interface in ("nn.Sequential", "module"):
        plain = family.member()
    elif interface == "hand-written":
        plain = HandWrittenMLP(family.sizes)
    elif interface == "layers":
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


def _joined(inputs: Inputs) -> Tensor:
    return torch.cat(list(inputs), -1) if len(inputs) > 1 else inputs[0]


def _is_shared(workload: Workload, x: Tensor) -> bool:
    return x.ndim == 1 + bool(workload.family.steps) + len(workload.family.shape)


def _lerp(targets: Sequence[Tensor], weights: Sequence[Tensor]) -> Callable[[], Any]:
    pairs = [(t.detach(), w.detach()) for t, w in zip(targets, weights, strict=True) if w.requires_grad]
    return functools.partial(torch._foreach_lerp_, *map(list, zip(*pairs, strict=True)), TAU)


def _loop(workload: Workload, members: list[nn.Module], inputs: Inputs) -> Contender:
    online, target = (nn.ModuleList(copy.deepcopy(members)) for _ in range(2))

    def run(modules: Sequence[nn.Module], inputs: Inputs) -> Tensor:
        x = _joined(inputs)
        rows = [x] * len(modules) if _is_shared(workload, x) else x.unbind(0)
        return torch.stack([module(own) for module, own in zip(modules, rows, strict=True)])

    def run_target(inputs: Inputs, some: list[int] | None) -> Tensor:
        return run(list(target) if some is None else [target[i] for i in some], inputs)

    weights = list(online.parameters())
    polyak = _lerp(list(target.parameters()), weights)
    return Contender(workload, inputs, weights, functools.partial(run, list(online)), run_target, polyak)


def _functional(workload: Workload, inputs: Inputs, weights: list[Tensor], apply: Any) -> Contender:
    """A peer that is a function ``apply(weights, x)`` of stacked weights."""
    targets = [weight.detach().clone() for weight in weights]

    def run_target(inputs: Inputs, some: list[int] | None) -> Tensor:
        index = None if some is None else torch.tensor(some, device=targets[0].device)
        return apply(targets if index is None else [t.index_select(0, index) for t in targets], _joined(inputs))

    return Contender(
        workload, inputs, weights, lambda x: apply(weights, _joined(x)), run_target, _lerp(targets, weights)
    )


def _vmap(workload: Workload, members: list[nn.Module], inputs: Inputs) -> Contender:
    weights, _ = torch.func.stack_module_state(members)
    base = copy.deepcopy(members[0]).to("meta")

    def one(own: list[Tensor], x: Tensor) -> Tensor:
        return torch.func.functional_call(base, dict(zip(weights, own, strict=True)), (x,))

    def apply(own: list[Tensor], x: Tensor) -> Tensor:
        return torch.vmap(one, (0, None if _is_shared(workload, x) else 0))(own, x)

    return _functional(workload, inputs, list(weights.values()), apply)


def _tensordict(workload: Workload, members: list[nn.Module], inputs: Inputs, wrap: Any) -> Contender:
    online = importlib.import_module("tensordict").TensorDict.from_modules(*members)
    target, base = online.detach().clone(), copy.deepcopy(members[0]).to("meta")
    keys = [tuple(name.split(".")) for name, _ in members[0].named_parameters()]
    weights = [online[key].requires_grad_(p.requires_grad) for key, p in zip(keys, base.parameters(), strict=True)]

    def one(own: Any, x: Tensor) -> Tensor:
        with own.to_module(base):
            return base(x)

    @wrap
    def apply(own: Any, x: Tensor) -> Tensor:
        return torch.vmap(one, (0, None if _is_shared(workload, x) else 0))(own, x)

    def run_target(inputs: Inputs, some: list[int] | None) -> Tensor:
        return apply(target if some is None else target[some], _joined(inputs))

    polyak = _lerp([target[key] for key in keys], weights)
    return Contender(workload, inputs, weights, lambda x: apply(online, _joined(x)), run_target, polyak)


def _by_hand(workload: Workload, members: list[nn.Module], inputs: Inputs, wrap: Any) -> Contender:
    family = workload.family
    pairs = zip(family.arrange(stacked_weights(members)), members[0].parameters(), strict=True)
    weights = [weight.requires_grad_(parameter.requires_grad) for weight, parameter in pairs]
    # People compile the step of a recurrence; compiling all of time takes minutes.
    recurrent = isinstance(family, Recurrence)
    apply = functools.partial(family.by_hand, step=wrap(family.step)) if recurrent else wrap(family.by_hand)
    return _functional(workload, inputs, weights, apply)
