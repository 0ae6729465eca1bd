"""Times an ensemble beside two other ways of running the same members: a loop, and ``torch.vmap``."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from alf_lite.core.graph import clone
from alf_lite.core.layer import input_spec
from alf_lite.core.stacking import ensemble_size, member
from alf_lite.core.values import map_tensors, tensors_in
from alf_lite.nest import Nest
from alf_lite.networks.batches import random_input
from alf_lite.networks.network import Network

_LEGEND = """\
loop: the plain members, one after another. They are not rewritten in torch.nn, so
      alf_lite's own layers among them take its tuned kernel on large batches.
vmap: torch.vmap over the plain members' stacked weights, on stock operators."""
_TURN_SECONDS = 0.02


class Runner(NamedTuple):
    """One way to run all members on a fixed input."""

    forward: Callable[[], list[Tensor]]
    weights: list[Tensor]
    member_axis: int = 0

    def infer(self) -> list[Tensor]:
        with torch.no_grad():
            return self.forward()

    def backward(self) -> list[Tensor]:
        """The gradients of the sum of squares of the outputs; none if nothing trains."""
        losses = [y.square().sum() for y in self.forward() if y.requires_grad]
        return list(torch.autograd.grad(losses, self.weights, materialize_grads=True)) if losses else []


def compare_with_members(ensemble: nn.Module, batch_size: int) -> tuple[Nest, dict[str, Runner]]:
    """Raise an ``AssertionError`` unless outputs and gradients equal those of each member on its own.

    Returns the random input that it used, and both ways of running on it.
    """
    specs = input_spec(ensemble.eval())
    if specs is None:
        raise ValueError(
            "the network's input is not known; make it a step of @Sequential() and bind Sequential.input_tensor_spec"
        )
    x = random_input(ensemble, specs, batch_size)
    batched = Runner(lambda: _outputs(ensemble, ensemble(x)), _trainable(ensemble), member_axis=1)
    _assert_agree(batched, loop := _loop(ensemble, x), "the loop over its members")
    return x, {"alf_lite": batched, "loop": loop}


def bench(ensemble: nn.Module, batch_size: int, rounds: int) -> str:
    """A table of median times. The runners take turns, so that a busy machine slows all of them alike."""
    x, runners = compare_with_members(ensemble, batch_size)
    notes = []
    try:
        vmapped = _vmap(ensemble, x)
        _assert_agree(runners["alf_lite"], vmapped, "vmap")
        runners["vmap"] = vmapped
    except (RuntimeError, ValueError, AssertionError) as error:
        notes.append("vmap is left out, as it fails here: " + str(error).strip().split("\n")[0].split(". ")[0])

    passes = {"forward": Runner.infer}
    if runners["alf_lite"].backward():
        passes["forward+backward"] = Runner.backward
    rows = [["", *runners]]
    for title, call in passes.items():
        ours, *peers = _median_seconds(call, list(runners.values()), rounds)
        rows.append([title, f"{ours * 1e3:.3f} ms", *(f"{t * 1e3:.3f} ms ({t / ours:.2f}x)" for t in peers)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    setting = (
        f"{ensemble_size(ensemble)} members, each on its own batch of {batch_size}; eval mode; CPU threads: "
        f"{torch.get_num_threads()}; torch {torch.__version__}.\nOutputs and gradients agree. "
        f"Medians of {rounds} interleaved rounds, and multiples of alf_lite's time:"
    )
    return "\n".join([setting, *table, _LEGEND, *notes])


def _outputs(module: nn.Module, result: Nest) -> list[Tensor]:
    return tensors_in(result[0] if isinstance(module, Network) else result)


def _trainable(module: nn.Module) -> list[Tensor]:
    return [weight for weight in module.parameters() if weight.requires_grad]


def _loop(ensemble: nn.Module, x: Nest) -> Runner:
    members = [member(ensemble, i) for i in range(ensemble_size(ensemble))]
    inputs = [map_tensors(lambda t, i=i: clone(t[:, i]), x) for i in range(len(members))]

    def forward() -> list[Tensor]:
        results = [_outputs(plain, plain(own)) for plain, own in zip(members, inputs, strict=True)]
        return [torch.stack(leaves) for leaves in zip(*results, strict=True)]

    # In this order, the gradients laid end to end are those of the ensemble.
    return Runner(forward, [weight for tied in zip(*map(_trainable, members), strict=True) for weight in tied])


def _vmap(ensemble: nn.Module, x: Nest) -> Runner:
    members = [member(ensemble, i) for i in range(ensemble_size(ensemble))]
    weights, buffers = torch.func.stack_module_state(members)
    inputs, plain = map_tensors(lambda t: clone(t.transpose(0, 1)), x), members[0]

    def one(tensors: tuple[dict[str, Tensor], ...], own: Nest) -> list[Tensor]:
        return _outputs(plain, torch.func.functional_call(plain, tensors, (own,)))

    mapped = torch.vmap(one, randomness="different")
    return Runner(lambda: mapped((weights, buffers), inputs), [w for w in weights.values() if w.requires_grad])


def _assert_agree(ours: Runner, peer: Runner, name: str) -> None:
    outputs = [y.movedim(ours.member_axis, peer.member_axis) for y in ours.infer()]
    # Rounding can put an input on the other side of a ReLU's kink, which changes its whole gradient.
    for what, left, right, tolerance in (
        ("outputs", outputs, peer.infer(), 1e-4),
        ("gradients", ours.backward(), peer.backward(), 1e-2),
    ):
        a, b = (torch.cat([torch.zeros(0), *(t.flatten().double() for t in side)]) for side in (left, right))
        if a.shape != b.shape or not (a - b).norm() <= tolerance * b.norm():
            cause = "" if b.isfinite().all() else ", which are not finite on a random input"
            raise AssertionError(f"the ensemble's {what} differ from those of {name}{cause}")


def _median_seconds(call: Callable[[Runner], object], runners: list[Runner], rounds: int) -> list[float]:
    def turn(runner: Runner) -> float:
        calls, start = 0, time.perf_counter()
        while not calls or time.perf_counter() - start < _TURN_SECONDS:
            call(runner)
            calls += 1
        return (time.perf_counter() - start) / calls

    _warm_up, *times = [[turn(runner) for runner in runners] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times, strict=True)]
