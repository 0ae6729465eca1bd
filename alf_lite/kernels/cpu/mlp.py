"""Launches the fused MLP, as the passes of a ``Routine``.

The inputs are ``x``, an index, a seed for dropout, and each layer's weight, bias, gain and offset. The options start
with one of these modes:

- ``all``: ``x`` is ``[rows, n, d]``, or ``[rows, d]`` for plain weights.
- ``members``: ``x`` is ``[rows, m, d]``, and the index names its ``m`` members.
- ``rows``: ``x`` is ``[rows, d]``, sorted by member, and the index says how many rows each member has.
"""

import ctypes
from collections.abc import Sequence

from torch import Tensor

from alf_lite.kernels.cpu import launch
from alf_lite.kernels.cpu.launch import address, padded
from alf_lite.kernels.cpu.mlp_plan import GAP, STACK_FLOATS, Layout, Schedule, layout_of, schedule_of, tape_offsets
from alf_lite.kernels.memory import dense, dense_weights, readable
from alf_lite.kernels.routine import Tensors

KERNELS = "mlp_kernels"
# A tape starts with the number of workers, on which its layout depends. The thread count may change before backward.
_HEADER = 16


def allocate(options: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    x, weights = inputs[0], inputs[3:]
    y = _by_member(x.shape, weights[-4].shape[-2])
    if not taped:
        return [y]
    _, span = tape_offsets(options, [None if t is None else t.shape for t in weights])
    return [y, launch.empty(_HEADER + span * padded(x.shape[0]) * x.shape[1:-1].numel())]


def forward(options: str, inputs: Tensors, taped: bool, gates: Tensor | None = None) -> list[Tensor]:
    x, copies = readable(inputs[0]), list[Tensor]()
    layout, schedule, workers, weights = _plan(options, inputs, gates, copies)
    y, scratch = _by_member(x.shape, layout.outputs), _scratch(schedule, 2)
    results, tape = [y], 0
    if taped:
        results.append(launch.empty(_HEADER + schedule.tape))
        ctypes.c_float.from_address(results[1].data_ptr()).value = workers
        tape = _start(results[1]) + _HEADER
    head = *schedule.head, _start(scratch), tape, _tape(gates, schedule), 0 if inputs[2] is None else int(inputs[2])
    ends = address(x), *_strides(x), _start(y), *_strides(y), 0, 0, 0, 0
    launch.launch(KERNELS, "forward", schedule.workers, [*head, *ends, *weights])
    return results


def backward(
    options: str,
    inputs: Tensors,
    tape: list[Tensor],
    grads: Tensors,
    wanted: Sequence[bool],
    gates: Tensor | None = None,
) -> list[Tensor | None]:
    x, g, kept, copies = readable(inputs[0]), readable(grads[0]), dense(tape[0]), list[Tensor]()
    layout, schedule, _, weights = _plan(options, inputs, kept, copies)
    shape, asked = x.shape, wanted[3:]
    x_grad = _by_member(shape, layout.inputs) if wanted[0] else None
    sums = [
        launch.empty(*size, strides=strides) if w else None
        for w, (size, strides) in zip(asked, layout.forms, strict=True)
    ]
    if layout.mode != "all" or not shape[0]:  # some members may have no rows
        sums = [None if t is None else t.zero_() for t in sums]
    lowest = asked.index(True) // 4 if True in asked and not wanted[0] else 0
    scratch = _scratch(schedule, 3)
    partials = launch.empty(schedule.partials * layout.size) if schedule.partials and True in asked else None
    arguments = [*schedule.head, _start(scratch), _tape(kept, schedule), _tape(gates, schedule)]
    arguments += 0 if inputs[2] is None else int(inputs[2]), address(x), *_strides(x)
    arguments += address(g, (*shape[:-1], layout.outputs)), *_strides(g)
    arguments += _start(x_grad), shape[0] * layout.inputs, lowest, _start(partials)
    arguments += weights + [0 if t is None else t.data_ptr() >> 2 for t in sums]
    launch.launch(KERNELS, "backward", schedule.workers, arguments)
    if partials is not None:
        launch.launch(KERNELS, "gather", schedule.workers, arguments)
    return [x_grad, None, None, *sums]


def _plan(
    options: str, inputs: Tensors, tape: Tensor | None, copies: list[Tensor]
) -> tuple[Layout, Schedule, int, list[int]]:
    """Checks the weights and every shape. With a tape, the work is shared out as it was when that was written."""
    shapes, starts = dense_weights(inputs[3:], -1, copies)
    layout, shape = layout_of(options, *shapes), inputs[0].shape
    workers = launch.workers_for(layout.work(shape)) if tape is None else max(int(tape[0]), 1)
    index = None if inputs[1] is None else tuple(inputs[1].tolist())
    return layout, schedule_of(layout, shape, index, workers), workers, [start >> 2 for start in starts]


def _scratch(schedule: Schedule, buffers: int) -> Tensor | None:
    size = buffers * schedule.buffer
    return launch.empty(schedule.workers * (size + GAP)) if size > STACK_FLOATS else None


def _tape(tape: Tensor | None, schedule: Schedule) -> int:
    return 0 if tape is None else address(tape, (_HEADER + schedule.tape,)) + _HEADER


def _start(made_here: Tensor | None) -> int:
    return 0 if made_here is None else made_here.data_ptr() >> 2


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """Those of a row, a slot and a feature."""
    strides = tensor.stride()
    return strides if len(strides) == 3 else (strides[0], 0, strides[1])


def _by_member(shape: Sequence[int], width: int) -> Tensor:
    """An empty tensor with another last axis, in which each member's rows lie together."""
    if len(shape) == 2:
        return launch.empty(shape[0], width)
    return launch.empty(shape[0], shape[1], width, strides=(width, shape[0] * width, 1))
