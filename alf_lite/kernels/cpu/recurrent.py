"""Launches an LSTM or a GRU over a sequence, as the passes of a ``Routine``.

The options are ``"lstm"`` or ``"gru"``. The inputs are ``x`` as ``[T, B, n, d]``, the resets as floats ``[T, B]``,
the four weights in torch's order, and ``h`` and perhaps ``c`` as ``[B, n, H]``. None of them is empty.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from alf_lite.kernels.cpu import launch
from alf_lite.kernels.cpu.launch import address, padded
from alf_lite.kernels.cpu.loading import LANES
from alf_lite.kernels.memory import dense, readable
from alf_lite.kernels.routine import Tensors

KERNELS = "recurrent_kernels"
TILE = 48
"""The most rows that go through the sequence together."""
DEPTH = 192
"""The most rows, from any steps, that go into one product for the weights' gradients."""


class Call(NamedTuple):
    """The arguments of the tasks. What a task does not use is 0."""

    lstm: int
    steps: int
    batch: int
    n: int
    inputs: int
    hidden: int
    width: int
    """``hidden`` in whole vectors."""
    reset: int
    w_ih: int
    w_hh: int
    b_ih: int
    b_hh: int
    x: int
    x_step: int
    x_row: int
    x_member: int
    x_column: int
    y: int
    """The output or its gradient, with its strides after it."""
    y_step: int
    y_row: int
    y_member: int
    y_column: int
    h: int
    """``[n, B, H]``: the first state, which becomes the last; or the last one's gradient, which becomes the first's."""
    c: int
    scratch: int
    each: int
    """The floats of scratch space for each worker."""
    tape_0: int
    """``[n, T, B, width]``: the four gates, and the state that each step started from."""
    tape_1: int
    tape_2: int
    tape_3: int
    tape_h: int
    tape_c: int
    x_grad: int
    slots: int
    w_ih_grad: int
    w_hh_grad: int
    b_ih_grad: int
    b_hh_grad: int


def allocate(kind: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    (steps, batch, n, _), hidden, parts = inputs[0].shape, inputs[3].shape[2], len(inputs[6:])
    # A tape in several pieces comes from memory that malloc has kept, where a large one would take fresh pages.
    tape = [launch.empty(n, steps, batch, padded(hidden)) for _ in range(4 + parts)] if taped else []
    return [_by_member(steps, batch, n, hidden), *[_by_member(batch, n, hidden) for _ in range(parts)], *tape]


def forward(kind: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    results, count = allocate(kind, inputs, taped), len(inputs[6:])
    state = [last.copy_(first) for last, first in zip(results[1:], inputs[6:], strict=False)]
    size, width = inputs[0].shape[3], padded(state[0].shape[2])
    each = 4 * (size + 1 + width) * width + TILE * (padded(size + 1) + 6 * width + 2 * LANES)
    _launch(kind, ["forward"], inputs, results[0], state, each, results[1 + count :])
    return results


def backward(
    kind: str, inputs: Tensors, tape: list[Tensor], grads: Tensors, wanted: Sequence[bool]
) -> list[Tensor | None]:
    x, learning = inputs[0], any(wanted[2:6])
    state = [_by_member(*grad.shape).copy_(grad) for grad in grads[1:]]
    size, width = x.shape[3], padded(state[0].shape[2])
    each = (4 * width + 3 * TILE) * width + DEPTH * (padded(size + 1) + 5 * width + 2 * LANES)
    x_grad = _by_member(*x.shape) if wanted[0] else None
    sums = [launch.empty(*t.shape) if want else None for t, want in zip(inputs[2:6], wanted[2:6], strict=True)]
    tasks = ["backward", "gather"] if learning else ["backward"]
    _launch(kind, tasks, inputs, readable(grads[0]), state, each, tape, x_grad, *sums)
    return [x_grad, None, *sums, *[grad if want else None for grad, want in zip(state, wanted[6:], strict=True)]]


def _launch(
    kind: str,
    tasks: list[str],
    inputs: Tensors,
    y: Tensor,
    state: list[Tensor],
    each: int,
    tape: list[Tensor],
    x_grad: Tensor | None = None,
    *sums: Tensor | None,
) -> None:
    """Check every tensor against the sizes of ``x`` and the state, and run the tasks."""
    x, others, tape = readable(inputs[0]), [t if t is None else dense(t) for t in inputs[1:6]], list(map(dense, tape))
    (steps, batch, n, size), hidden, lstm = x.shape, state[0].shape[2], kind == "lstm"
    gates, width = (3 + lstm) * hidden, padded(hidden)
    workers = min(launch.workers_for(steps * batch * n * gates * (size + width + 32)), n * batch)
    scratch = launch.empty(workers * each)
    slots = launch.empty((n + workers - 1) * 4 * (size + 1 + hidden) * width) if "gather" in tasks else None
    shapes = (steps, batch), (n, gates, size), (n, gates, hidden), (n, gates), (n, gates)
    arguments = [
        *(lstm, steps, batch, n, size, hidden, width),
        *map(address, others, shapes),
        *(address(x), *x.stride(), address(y, (steps, batch, n, hidden)), *y.stride()),
        *[address(part, (batch, n, hidden)) for part in (state[0], state[1] if lstm else None)],
        *(address(scratch), each),
        *[address(tape[i], (n, steps, batch, width)) if tape and i < 5 + lstm else 0 for i in range(6)],
        *map(address, (x_grad, slots, *(sums or [None] * 4))),
    ]
    for task in tasks:
        launch.launch(KERNELS, task, workers, arguments)


def _by_member(*shape: int) -> Tensor:
    """An empty ``[T, B, n, d]`` or ``[B, n, d]`` in which each member's rows lie together."""
    *leading, _, size = shape
    rows = (leading[1] * size, size) if len(leading) == 2 else (size,)
    return launch.empty(*shape, strides=(*rows, leading[0] * rows[0], 1))
