"""Launches the fused MLP, as the passes of a ``Routine``.

The options and inputs are those of ``cpu.mlp``, with stacked weights, in the modes ``all`` and ``members``. The
second gives no gradient to the weights. ``x`` is not empty.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from alf_lite.errors import InputError
from alf_lite.kernels.cuda import launch
from alf_lite.kernels.cuda.mlp_plan import FEW_INDICES, Passes, passes_of, tape_columns
from alf_lite.kernels.memory import dense_starts, dense_weights, readable, start_of
from alf_lite.kernels.routine import Tensors

_NO_INDICES = (0,) * FEW_INDICES


def suits(shapes: Sequence[Sequence[int]], has_norm: bool) -> bool:
    """Whether to use the kernels on weights of these shapes. A lone layer would save no launch."""
    return (len(shapes) > 1 or has_norm) and max(max(shape[1:]) for shape in shapes) <= 4096


def allocate(options: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    x, weights = inputs[0], inputs[3:]
    y = _by_member(x, weights[-4].shape[-2])
    if not taped:
        return [y]
    _, span = tape_columns(options, [None if t is None else t.shape for t in weights], True)
    return [y, launch.empty(x, x.shape[1], x.shape[0], span)]


def forward(options: str, inputs: Tensors, taped: bool, gates: Tensor | None = None) -> list[Tensor]:
    x, kept = inputs[0], list[Tensor]()
    passes, common = _plan(options, inputs, kept)
    source, aligned = launch.matrix(x, passes.device, kept)
    kernel = passes.forward(taped, gates is not None, aligned)
    y, tape = _by_member(x, passes.outputs), launch.empty(x, passes.slots, x.shape[0], kernel.plan.span)
    gates_start = 0 if gates is None else _tape(gates, tape.shape, passes.device, kept)
    kernel(passes.programs, source, y.data_ptr(), tape.data_ptr(), gates_start, *common)
    return [y, tape] if taped else [y]


def backward(
    options: str,
    inputs: Tensors,
    tape: list[Tensor],
    grads: Tensors,
    wanted: Sequence[bool],
    gates: Tensor | None = None,
) -> list[Tensor | None]:
    x, g, asked, kept = inputs[0], readable(grads[0]), wanted[3:], list[Tensor]()
    passes, common = _plan(options, inputs, kept)
    rows, slots, device = x.shape[0], passes.slots, passes.device
    source, aligned = launch.matrix(x, device, kept)
    kernel, sums = passes.backward(aligned, wanted[0], *asked)
    span, grads_span, shares_span = kernel.plan.span, kernel.plan.grads_span, kernel.plan.shares_span
    own = _tape(tape[0], (slots, rows, span), device, kept)
    x_grad = _by_member(x, passes.inputs) if wanted[0] else None
    scratch = launch.empty(x, slots * rows * grads_span + passes.programs * shares_span)
    products = scratch.data_ptr()
    shares = products + 4 * slots * rows * grads_span
    kernel(
        passes.programs,
        (start_of(g, device, (rows, slots, passes.outputs)), *g.stride()),
        0 if x_grad is None else x_grad.data_ptr(),
        own if gates is None else _tape(gates, tape[0].shape, device, kept),
        products,
        shares,
        *common,
    )
    sources = (
        (products, rows * grads_span, grads_span),
        source,
        (own, rows * span, span),
        (shares, passes.tile_count * shares_span, shares_span),
    )
    found = iter(() if sums is None else sums(x, sources, (rows, rows, rows, passes.tile_count)))
    return [x_grad, None, None, *[next(found) if want else None for want in asked]]


def _plan(options: str, inputs: Tensors, kept: list[Tensor]) -> tuple[Passes, tuple[object, ...]]:
    """Checks every tensor but ``x``, and the shape of that. Also returns the arguments that both passes end with."""
    x, index, seed = inputs[:3]
    shape, device = x.shape, x.get_device()
    shapes, starts = dense_weights(inputs[3:], device, kept, 16)
    passes = passes_of(options, device, launch.precision(), shape[1], shape[0], shapes)
    right = shape[0], passes.n if index is None else index.shape[0], passes.inputs
    if shape != right:
        raise InputError(f"expected input {list(right)}, got {list(shape)}")
    members = 0, _NO_INDICES
    if index is not None and index.is_cpu and shape[1] <= FEW_INDICES:
        members = 0, (*index.tolist(), *_NO_INDICES[shape[1] :])
    elif index is not None:
        kept.append(index.to(x.device, torch.int64, non_blocking=True).contiguous())
        members = kept[-1].data_ptr(), _NO_INDICES
    return passes, (members, (0 if seed is None else seed.data_ptr(), passes.rates), passes.n, shape[0], starts)


def _tape(tape: Tensor, shape: Sequence[int], device: int, kept: list[Tensor]) -> int:
    """Hooks on saved tensors may hand back a copy that lies in memory in any way."""
    if tape.shape != shape:
        raise InputError(f"expected a tape of shape {list(shape)}, got {list(tape.shape)}")
    return dense_starts([tape], device, kept, 16)[0]


def _by_member(x: Tensor, width: int) -> Tensor:
    """An empty tensor with another last axis, in which each member's rows lie together."""
    rows, slots, _ = x.shape
    return launch.empty(x, rows, slots, width, strides=(width, rows * width, 1))
