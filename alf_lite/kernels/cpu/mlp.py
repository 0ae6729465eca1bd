"""Launches the fused MLP, as the passes of a ``Routine``.

The inputs are ``x``, an index, a seed for dropout, and each layer's weight, bias, gain and offset. The options start
with one of these modes:

- ``all``: ``x`` is ``[rows, n, d]``, or ``[rows, d]`` for plain weights.
- ``members``: ``x`` is ``[rows, m, d]``, and the index names its ``m`` members.
- ``rows``: ``x`` is ``[rows, d]``, sorted by member, and the index says how many rows each member has.
"""

from collections.abc import Sequence

from torch import Tensor

from alf_lite.errors import InputError
from alf_lite.kernels.cpu import launch
from alf_lite.kernels.cpu.launch import address, dense, padded, readable
from alf_lite.kernels.cpu.mlp_plan import Layout, Schedule, layout_of, schedule_of, tape_offsets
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
    x, weights = readable(inputs[0]), [None if t is None else dense(t) for t in inputs[3:]]
    layout, schedule, workers = _plan(options, x, inputs[1], weights, gates)
    y, scratch = _by_member(x.shape, layout.outputs), launch.empty(2 * schedule.workers * schedule.buffer)
    tape = launch.empty(_HEADER + schedule.tape) if taped else None
    head = _head(schedule, scratch, tape, gates, inputs[2], x, y)
    launch.launch(KERNELS, "forward", schedule.workers, [*head, 0, 0, 0, 0, *map(address, weights)])
    if tape is None:
        return [y]
    tape[0] = workers
    return [y, tape]


def backward(
    options: str,
    inputs: Tensors,
    tape: list[Tensor],
    grads: Tensors,
    wanted: Sequence[bool],
    gates: Tensor | None = None,
) -> list[Tensor | None]:
    x, weights = readable(inputs[0]), [None if t is None else dense(t) for t in inputs[3:]]
    kept, g = dense(tape[0]), readable(grads[0])
    layout, schedule, _ = _plan(options, x, inputs[1], weights, kept)
    if g.shape != (*x.shape[:-1], layout.outputs):
        raise InputError(f"a parameter's shape has changed since the forward pass, whose output was {list(g.shape)}")
    x_grad = _by_member(x.shape, layout.inputs) if wanted[0] else None
    sums = [launch.empty(*t.shape) if want else None for t, want in zip(inputs[3:], wanted[3:], strict=True)]
    if layout.mode != "all" or not x.numel():  # some members may have no rows
        sums = [None if t is None else t.zero_() for t in sums]
    lowest = 0 if wanted[0] else next((i // 4 for i, want in enumerate(wanted[3:]) if want), 0)
    partials = schedule.partials * layout.size if any(wanted[3:]) else 0
    scratch = launch.empty(3 * schedule.workers * schedule.buffer + partials)
    head = _head(schedule, scratch, kept, gates, inputs[2], x, g)
    own = address(x_grad), x.shape[0] * layout.inputs, lowest, address(scratch) + scratch.numel() - partials
    arguments = [*head, *own, *map(address, weights), *map(address, sums)]
    launch.launch(KERNELS, "backward", schedule.workers, arguments)
    if partials:
        launch.launch(KERNELS, "gather", schedule.workers, arguments)
    return [x_grad, None, None, *sums]


def slopes_forward(options: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    """The gradient of ``x`` in a chain of ReLUs. The inputs end with the output's gradient and the tape."""
    *own, g, tape = inputs
    x_grad = backward(options, own, [tape], [g], [True] + [False] * (len(own) - 1))[0]
    return [] if x_grad is None else [x_grad]


def slopes_backward(
    options: str, inputs: Tensors, _: list[Tensor], grads: Tensors, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """With its ReLUs held open or shut, a chain is linear. So this is a pass each way through that linear chain."""
    *own, g, gates = inputs
    gates = dense(gates)
    linear = [grads[0], *own[1:3], *[None if i % 4 else t for i, t in enumerate(own[3:])]]
    g_grad, tape = forward(options, linear, True, gates)
    asked = [want and i % 4 == 3 for i, want in enumerate(wanted[:-2])]
    found = backward(options, linear, [tape], [g], asked, gates) if any(asked) else [None] * len(own)
    zeros = [t.new_zeros(t.shape) if w and s is None else s for t, w, s in zip(own, wanted, found, strict=False)]
    return [*zeros, g_grad if wanted[-2] else None, None]


def _plan(
    options: str, x: Tensor, index: Tensor | None, weights: Tensors, tape: Tensor | None
) -> tuple[Layout, Schedule, int]:
    """Checks every shape. With a tape, the work is shared out as it was when that was written."""
    layout, shape = layout_of(options, tuple([None if t is None else t.shape for t in weights])), x.shape
    stacked = bool(layout.members) and layout.mode != "rows"
    slots = shape[1] if len(shape) > 2 else 1
    if (
        len(shape) != 2 + stacked
        or shape[-1] != layout.inputs
        or (stacked and index is not None and len(index) != slots)
    ):
        raise InputError(f"an input of shape {list(shape)} does not fit weights with {layout.inputs} inputs")
    workers = launch.workers_for(slots * padded(shape[0]) * layout.products) if tape is None else max(int(tape[0]), 1)
    return layout, schedule_of(layout, shape[0], slots if index is None else tuple(index.tolist()), workers), workers


def _head(
    schedule: Schedule, scratch: Tensor, tape: Tensor | None, gates: Tensor | None, seed: Tensor | None, *ends: Tensor
) -> list[int]:
    """The fields of ``Call`` that both passes have."""
    tapes = [0 if t is None else address(t, (_HEADER + schedule.tape,)) + _HEADER for t in (tape, gates)]
    head = [*schedule.head, address(scratch), *tapes, 0 if seed is None else int(seed)]
    for tensor in ends:
        strides = tensor.stride()
        head += address(tensor), strides[0], strides[1] if len(strides) > 2 else 0, strides[-1]
    return head


def _by_member(shape: Sequence[int], width: int) -> Tensor:
    """An empty tensor with another last axis, in which each member's rows lie together."""
    if len(shape) == 2:
        return launch.empty(shape[0], width)
    return launch.empty(shape[0], shape[1], width, strides=(width, shape[0] * width, 1))
