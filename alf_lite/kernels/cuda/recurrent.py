"""Launches an LSTM or a GRU over a sequence, as the passes of a ``Routine``.

The options and inputs are those of ``cpu.recurrent``. The input's products do not depend on the state, so torch takes
all the steps' at once.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from alf_lite.kernels.cuda import launch
from alf_lite.kernels.cuda.launch import ALIGNED_FLOATS, FLOATS, INTEGER, Tiles, power_of_two
from alf_lite.kernels.cuda.sums import Sum, Sums
from alf_lite.kernels.memory import dense_starts, readable, start_of
from alf_lite.kernels.routine import Tensors
from alf_lite.kernels.shapes import check_weight

_PARTS = 6  # of a row of the tape, or of the gradients
_STATE, _NEW_STATE = (launch.matrix_type(False),) * 2, (ALIGNED_FLOATS,) * 2
_COMMON = {"w_hh": ALIGNED_FLOATS, "reset": FLOATS, "steps": INTEGER, "batch": INTEGER}


@dataclass(frozen=True)
class Plan:
    lstm: bool
    gates: int
    hidden: int
    span: int
    """The number of columns in the tape and in the gradients."""
    whole: int
    """The side of a tile that holds a state."""
    block: int
    """The gates that are worked out at a time."""
    tiles: Tiles
    resets: bool
    taped: bool
    b_ih: bool
    b_hh: bool


def suits(steps: int, hidden: int) -> bool:
    """Whether to use the kernels. A program reads all its member's weights at each step, so they must be few."""
    return steps > 1 and hidden <= 256


def allocate(kind: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    x, hidden = inputs[0], inputs[3].shape[2]
    steps, batch, n, _ = x.shape
    y = launch.empty(x, steps, batch, n, hidden, strides=(batch * hidden, hidden, steps * batch * hidden, 1))
    tape = [launch.empty(x, n, steps * batch, _PARTS * hidden)] if taped else []
    return [y, *[_new_state(x, hidden) for _ in inputs[6:]], *tape]


def forward(kind: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    x, device, kept = inputs[0], inputs[0].get_device(), list[Tensor]()
    (steps, batch, n, size), hidden = x.shape, inputs[3].shape[2]
    biases, common = _checked(kind, inputs, kept)
    y, *last = results = allocate(kind, inputs, taped)
    tape = last.pop() if taped else launch.empty(x, n, batch, _PARTS * hidden)
    projected = launch.empty(x, n, steps * batch, inputs[2].shape[1])
    torch.bmm(x.reshape(-1, n, size).transpose(0, 1), inputs[2].mT, out=projected)
    kernel = scan_of("forward", kind, hidden, device, launch.precision(), bool(common[1]), taped, *map(bool, biases))
    states = _states(inputs[6:], last, kept)
    starts = projected.data_ptr(), y.data_ptr(), tape.data_ptr(), steps if taped else 1
    kernel(n * -(-batch // kernel.plan.tiles.rows), *starts, *states, *biases, *common)
    return results


def backward(
    kind: str, inputs: Tensors, tape: list[Tensor], grads: Tensors, wanted: Sequence[bool]
) -> list[Tensor | None]:
    x, g, device, kept = inputs[0], readable(grads[0]), inputs[0].get_device(), list[Tensor]()
    (steps, batch, n, size), hidden, precision = x.shape, inputs[3].shape[2], launch.precision()
    rows, span, (_, common) = steps * batch, _PARTS * hidden, _checked(kind, inputs, kept)
    check_weight("the tape", tape[0], (n, rows, span))
    gates, first = launch.empty(x, n, rows, span), [_new_state(x, hidden) for _ in grads[1:]]
    starts = dense_starts([gates, tape[0]], device, kept, 16)
    kernel = scan_of("backward", kind, hidden, device, precision, bool(common[1]), True, False, False)
    y_grad = start_of(g, device, (steps, batch, n, hidden)), *g.stride()
    kernel(n * -(-batch // kernel.plan.tiles.rows), y_grad, *starts, *_states(grads[1:], first, kept), *common)
    x_grad, sums = None, iter(list[Tensor]())
    if wanted[0]:
        x_grad = launch.empty(x, steps, batch, n, size, strides=(batch * size, size, rows * size, 1))
        projected = gates[..., : 4 * hidden] if kind == "lstm" else gates[..., 3 * hidden :]
        torch.bmm(projected, inputs[2], out=x_grad.permute(2, 0, 1, 3).view(n, rows, size))
    if True in wanted[2:6]:
        source, aligned = launch.matrix(x.reshape(rows, n, size), device, kept)
        add_up = sums_of(kind, size, hidden, n, device, precision, aligned, *wanted[2:6])
        sums = iter(add_up(x, (*[(start, rows * span, span) for start in starts], source), (rows,) * 3))
    state_grads = [grad if want else None for grad, want in zip(first, wanted[6:], strict=True)]
    return [x_grad, None, *[next(sums) if want else None for want in wanted[2:6]], *state_grads]


def _checked(kind: str, inputs: Tensors, kept: list[Tensor]) -> tuple[list[int], tuple[int, ...]]:
    """The biases' addresses, and the arguments that both passes end with."""
    (steps, batch, n, size), hidden, device = inputs[0].shape, inputs[3].shape[2], inputs[0].get_device()
    gates = (4 if kind == "lstm" else 3) * hidden
    shapes = (steps, batch), (n, gates, size), (n, gates, hidden), (n, gates), (n, gates)
    names = "reset", "weight_ih", "weight_hh", "bias_ih", "bias_hh"
    for name, t, shape in zip(names, inputs[1:6], shapes, strict=True):
        check_weight(name, t, shape)
    start_of(readable(inputs[0]), device)
    reset, _, w_hh, *biases = dense_starts(inputs[1:6], device, kept, 16)
    return biases, (w_hh, reset, steps, batch)


def _states(given: Tensors, made: list[Tensor], kept: list[Tensor]) -> tuple[tuple[Any, ...], ...]:
    """The arguments for a state that is read and one that is written. A GRU's ``h`` stands in for its ``c``."""
    for part in given:
        check_weight("the state", part, made[0].shape)
    found = [launch.matrix(part, made[0].get_device(), kept)[0] for part in given]
    return (found[0], found[-1]), (made[0].data_ptr(), made[-1].data_ptr())


def _new_state(x: Tensor, hidden: int) -> Tensor:
    _, batch, n, _ = x.shape
    return launch.empty(x, batch, n, hidden, strides=(hidden, batch * hidden, 1))


@functools.lru_cache(256)
def scan_of(name: str, kind: str, hidden: int, device: int, precision: str, *switches: bool) -> launch.Kernel:
    """``switches`` are the last fields of ``Plan``."""
    gates, tiles = 4 if kind == "lstm" else 3, Tiles(16, 256, 32, 8 if hidden > 32 else 4, 3, precision)
    sides = power_of_two(hidden), min(power_of_two(gates * hidden), tiles.features)
    plan = Plan(kind == "lstm", gates, hidden, _PARTS * hidden, *sides, tiles, *switches)
    if name == "forward":
        types: dict[str, Any] = dict.fromkeys(("projected", "y", "tape"), ALIGNED_FLOATS) | {"tape_steps": INTEGER}
        types |= {"first_state": _STATE, "last_state": _NEW_STATE, "b_ih": ALIGNED_FLOATS, "b_hh": ALIGNED_FLOATS}
    else:
        types = {"g": (FLOATS, *[INTEGER] * 4), "grads": ALIGNED_FLOATS, "tape": ALIGNED_FLOATS}
        types |= {"last_grads": _STATE, "first_grads": _NEW_STATE}
    return launch.kernel(f"recurrent_kernels.{name}", types | _COMMON, plan, tiles, device)


@functools.lru_cache(256)
def sums_of(
    kind: str, size: int, hidden: int, n: int, device: int, precision: str, aligned: bool, *asked: bool
) -> Sums:
    """The sources are the gradients of the gates, the tape and ``x``."""
    gates, projected = (4 * hidden, 0) if kind == "lstm" else (3 * hidden, 3 * hidden)
    weights = Sum(0, projected, gates, 2, 0, size), Sum(0, 0, gates, 1, 4 * hidden, hidden)
    sums = *weights, Sum(0, projected, gates), Sum(0, 0, gates)
    even = _PARTS * hidden % 4 == 0
    return Sums([s for s, want in zip(sums, asked, strict=True) if want], (even, even, aligned), n, device, precision)
