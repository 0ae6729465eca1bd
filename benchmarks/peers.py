"""The other ways to run an ensemble in PyTorch, on the same weights as ours."""

import copy
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.contenders import RATE, TAU, Contender, Inputs, compiler, joined, method, stacked
from benchmarks.families import MLP, Recurrence
from benchmarks.workloads import Workload

GRAPH = ", CUDA graph"


def builders(workload: Workload, members: list[nn.Module], inputs: Inputs, compiled: int) -> dict[str, Any]:
    """A builder for each peer. One that cannot run the workload raises when it is built or called.

    ``compiled`` is 0 for no peer under ``torch.compile``, 1 for the one that is fastest there, and 2 for both.
    """
    family, arguments = workload.family, (workload, members, inputs)
    found = {"loop": functools.partial(_loop, *arguments), "vmap": functools.partial(_vmap, *arguments)}
    compilable = {"by hand": _by_hand} if family.by_hand else {}
    if not list(members[0].buffers()):  # under vmap, a TensorDict loses the buffers that a module rebinds
        compilable["TensorDict"] = _tensordict
    for position, (name, build) in enumerate(compilable.items()):
        found[name] = functools.partial(build, *arguments)
        if position < compiled and not workload.diversity:  # torch.compile has no double backward
            found[f"{name}, compiled"] = functools.partial(build, *arguments, compile=True)
    best = ["by hand" if family.by_hand else "vmap"]
    if isinstance(family, Recurrence) and not inputs[0].is_cpu:
        best = ["by hand, fused cell"]
        found[best[0]] = functools.partial(_by_hand, *arguments, step=family.fused_step)
    if inputs[0].is_cuda:
        graphed = {name: found[name] for name in best + ["loop"] * (not isinstance(family, MLP))}
        if "by hand, compiled" in found:  # the compiler's own graphs leave out the loss and the optimiser
            graphed["by hand, compiled"] = functools.partial(_by_hand, *arguments, compile=True, graphs=False)
        found |= {name + GRAPH: lambda build=build: Graphed(build()) for name, build in graphed.items()}
    return found


class Graphed:
    """A ``Contender`` with each of its timings captured as one CUDA graph, and with the same methods."""

    def __init__(self, peer: Contender) -> None:
        self.workload, self.peer, self.graphs = peer.workload, peer, {}
        if type(peer.optimizer) is torch.optim.Adam:
            peer.optimizer = fused_adam(peer.weights, RATE, capturable=True)
        some = self.workload.draw_targets()
        self.some = None if some is None else torch.tensor(some, device=peer.inputs[0].device)

    def results(self) -> tuple[Tensor, float]:
        """Also captures each timing. Raises if one waits for the GPU, as no graph can."""
        found = self.peer.results()
        for timing in self.workload.timings:
            method(self, timing)()
        return found

    def forward(self) -> None:
        self._replay("forward")

    def forward_and_backward(self) -> None:
        self._replay("forward and backward")

    def update(self) -> None:
        if self.some is not None:
            self.some.copy_(torch.tensor(self.workload.draw_targets()), non_blocking=True)
        self._replay("update", self.some)

    def _replay(self, timing: str, *arguments: Tensor | None) -> None:
        if timing not in self.graphs:
            call, stream = functools.partial(method(self.peer, timing), *arguments), torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # libraries and the optimiser allocate in their first calls
                call()
                call()
                torch.cuda.set_sync_debug_mode("error")  # a capture that fails leaves the device unusable
                try:
                    call()
                finally:
                    torch.cuda.set_sync_debug_mode("default")
            torch.cuda.current_stream().wait_stream(stream)
            self.graphs[timing] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graphs[timing]):
                call()
        self.graphs[timing].replay()


def fused_adam(weights: list[Tensor], lr: float, capturable: bool = False) -> torch.optim.Adam:
    """torch's fastest Adam."""
    optimizer = torch.optim.Adam(weights, lr, fused=True, capturable=capturable)
    if weights[0].is_meta:  # the operator runs there, but torch refuses to make its state
        for weight in weights:
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": weight.new_zeros(()), **moments}
    return optimizer


def _index(some: list[int] | Tensor, device: torch.device) -> Tensor:
    """The members' indices on the device. Like ours, this copy does not wait for the GPU."""
    return torch.as_tensor(some).to(device, non_blocking=True)


def _lerp(targets: Sequence[Tensor], weights: Sequence[Tensor]) -> Callable[[], Any]:
    pairs = [(t.detach(), w.detach()) for t, w in zip(targets, weights, strict=True) if w.requires_grad]
    return functools.partial(torch._foreach_lerp_, *map(list, zip(*pairs, strict=True)), TAU)


def _loop(workload: Workload, members: list[nn.Module], inputs: Inputs) -> Contender:
    online, target = (nn.ModuleList(copy.deepcopy(members)) for _ in range(2))
    for module in (*online.modules(), *target.modules()):
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # a copy's weights lie apart, and cuDNN would gather them in every call

    def run(modules: Sequence[nn.Module], inputs: Inputs) -> Tensor:
        x = joined(inputs)
        rows = [x] * len(modules) if workload.is_shared(x) else x.unbind(0)
        return torch.stack([module(own) for module, own in zip(modules, rows, strict=True)])

    def run_target(inputs: Inputs, some: list[int] | None) -> Tensor:
        return run(list(target) if some is None else [target[i] for i in some], inputs)

    weights = list(online.parameters())
    polyak = _lerp(list(target.parameters()), weights)
    return Contender(workload, inputs, weights, functools.partial(run, list(online)), run_target, polyak, fused_adam)


def _functional(workload: Workload, inputs: Inputs, weights: list[Tensor], apply: Any) -> Contender:
    """A peer that is a function ``apply(weights, x)`` of stacked weights, with any buffers after them."""
    targets = [weight.detach().clone() for weight in weights]

    def run_target(inputs: Inputs, some: list[int] | Tensor | None) -> Tensor:
        index = None if some is None else _index(some, targets[0].device)
        return apply(targets if index is None else [t.index_select(0, index) for t in targets], joined(inputs))

    polyak = _lerp(targets, weights)
    return Contender(workload, inputs, weights, lambda x: apply(weights, joined(x)), run_target, polyak, fused_adam)


def _vmap(workload: Workload, members: list[nn.Module], inputs: Inputs) -> Contender:
    weights, buffers = torch.func.stack_module_state(members)
    base, names = copy.deepcopy(members[0]).to("meta"), [*weights, *buffers]

    def one(own: list[Tensor], x: Tensor) -> Tensor:
        state = dict(zip(names, own, strict=True))
        y = torch.func.functional_call(base, state, (x,))
        for name, old in zip(buffers, own[len(weights) :], strict=True):
            if state[name] is not old:
                old.copy_(state[name])
        return y

    def apply(own: list[Tensor], x: Tensor) -> Tensor:
        return torch.vmap(one, (0, None if workload.is_shared(x) else 0))(own, x)

    return _functional(workload, inputs, [*weights.values(), *buffers.values()], apply)


def _tensordict(workload: Workload, members: list[nn.Module], inputs: Inputs, compile: bool = False) -> Contender:
    online = importlib.import_module("tensordict").TensorDict.from_modules(*members)
    target, base = online.detach().clone(), copy.deepcopy(members[0]).to("meta")
    keys = [tuple(name.split(".")) for name, _ in members[0].named_parameters()]
    weights = [online[key].requires_grad_(p.requires_grad) for key, p in zip(keys, base.parameters(), strict=True)]

    def one(own: Any, x: Tensor) -> Tensor:
        with own.to_module(base):
            return base(x)

    def every(own: Any, x: Tensor) -> Tensor:
        return torch.vmap(one, (0, None if workload.is_shared(x) else 0))(own, x)

    def run_target(inputs: Inputs, some: list[int] | None) -> Tensor:
        return apply(target if some is None else target[_index(some, inputs[0].device)], joined(inputs))

    apply = compiler(inputs[0])(every) if compile else every
    polyak = _lerp([target[key] for key in keys], weights)
    return Contender(workload, inputs, weights, lambda x: apply(online, joined(x)), run_target, polyak, fused_adam)


def _by_hand(
    workload: Workload,
    members: list[nn.Module],
    inputs: Inputs,
    compile: bool = False,
    step: Any = None,
    graphs: bool = True,
) -> Contender:
    family, apply = workload.family, workload.family.by_hand
    pairs = zip(family.arrange(stacked(members)), members[0].parameters(), strict=True)
    weights = [weight.requires_grad_(parameter.requires_grad) for weight, parameter in pairs]
    if isinstance(family, Recurrence):
        # People compile one step, as all of time takes minutes. In a CUDA graph, each step would overwrite the last.
        apply = functools.partial(apply, step=torch.compile(family.step, dynamic=False) if compile else step)
    elif compile:
        apply = compiler(inputs[0], graphs)(apply)
    return _functional(workload, inputs, weights + stacked(members, nn.Module.buffers), apply)
