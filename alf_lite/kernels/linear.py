"""Fully connected layers, alone or as a chain: the portable form, and the choice of the compiled one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from alf_lite.errors import InputError
from alf_lite.kernels import routine
from alf_lite.kernels.activations import activate
from alf_lite.kernels.context import (
    check_features,
    is_eager,
    is_recording,
    is_tunable,
    is_watched,
    with_contiguous_grad,
)
from alf_lite.kernels.cpu import loading, mlp
from alf_lite.kernels.cpu.mlp_plan import LAYER_NORM, NO_NORM, RMS_NORM, parse
from alf_lite.kernels.norms import scale_and_shift
from alf_lite.kernels.shapes import check_weight


class Block(NamedTuple):
    """A linear map, dropout, a norm unless ``eps`` is None, and an activation from ``FUSED`` unless that is None."""

    weight: Tensor
    bias: Tensor | None = None
    gain: Tensor | None = None
    offset: Tensor | None = None
    eps: float | None = None
    activation: str | None = None
    dropout: float = 0.0
    rms: bool = False
    """Whether the norm is RMS norm, and not layer norm."""


_Binary: TypeAlias = Callable[[Tensor, Tensor], Tensor]

# A plain module compiles nothing for fewer rows. Networks try themselves on a row or two as they are built, and
# most are then moved to a GPU.
MIN_PLAIN_ROWS = 8
# The kernel shares out members and rows. With few of both and this many weights in a member, torch's products keep
# more threads busy, as they share out the weights.
_HUGE = 1 << 21


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear`` for each member."""
    return prepare(x, [Block(weight, bias)])(x)


def chain(x: Tensor, blocks: Sequence[Block]) -> Tensor:
    """Run ``blocks`` in turn on ``[B, n, ..., d]``, or on ``[B, ..., d]`` if the weights are plain."""
    return prepare(x, blocks)(x)


def prepare(x: Tensor, blocks: Sequence[Block]) -> Callable[[Tensor], Tensor]:
    """``chain`` with its checks and choices made.

    The result holds while the input and the weights keep their shapes, dtypes, devices and ``requires_grad``, and
    the grad mode, autocast and ``is_eager`` stay as they are.
    """
    _check(x, blocks)
    if (fused := _fused("all", x, blocks)) is None:
        return _portable(x, blocks)
    axes = blocks[0][0].ndim
    return fused if x.ndim == axes else partial(_flattened if axes == 3 else _flattened_plain, fused)


def _select(tensor: Tensor, index: Tensor) -> Tensor:
    return tensor.index_select(0, index)


def prepare_members(x: Tensor, blocks: Sequence[Block], take: _Binary = _select) -> _Binary:
    """As ``prepare``, for ``[B, m, ..., d]`` and the int64 indices ``[m]`` of the members that take it.

    The portable form gathers the weights with ``take(weight, index)``. The compiled one reads them in place.
    """
    _check(x, blocks, x.shape[1:2])
    by_column = _suits_columns(blocks)

    def portable(x: Tensor, index: Tensor) -> Tensor:
        if not by_column:
            return _by_row(_gathered(blocks, index, take), x)
        return _by_column(
            [(take(b[0], index), b[1] if b[1] is None else take(b[1], index), b[5], b[6], None) for b in blocks], x
        )

    run = _fused("members", x, blocks) or portable
    return run if x.ndim == 3 else lambda x, index: _flattened(lambda h: run(h, index), x)


def routed(x: Tensor, index: Tensor, blocks: Sequence[Block]) -> Tensor | None:
    """Row ``b`` of ``[B, ..., d]`` through member ``index[b]``, or None if no compiled kernel applies."""
    _check(x, blocks, leading=1)
    if not is_eager() or (fused := _fused("rows", x, blocks)) is None:
        return None
    order = index.argsort(stable=True)
    counts = index.bincount(minlength=len(blocks[0][0])) * x.shape[1:-1].numel()
    y = _flattened_plain(partial(fused, index=counts), x.index_select(0, order))
    return y.index_select(0, order.argsort())


def back_end(weight: Tensor) -> str:
    """What runs a layer with this weight, for ``summary``."""
    if not is_tunable(weight):
        return "portable"
    reason = loading.obstacle(mlp.KERNELS)
    return f"compiled, {loading.INSTRUCTIONS}" if reason is None else f"portable: {reason}"


def _check(x: Tensor, blocks: Sequence[Block], members: Sequence[int] | None = None, leading: int = 2) -> None:
    """Check every shape. ``x`` has ``leading`` axes in front if the weights are stacked, the second for ``members``."""
    sizes, first = x.shape, blocks[0][0].shape
    if not 2 <= len(first) <= 3:
        raise InputError(f"expected a weight [outputs, inputs], or [n, outputs, inputs], got {list(first)}")
    n, width = first[:-2], first[-1]
    if len(sizes) <= leading * len(n) or sizes[-1] != width:
        check_features(x, (width,), leading * len(n))
    if n and leading == 2 and sizes[1] != (members or n)[0]:
        raise InputError(f"expected input [B, {n[0]}, ...], got {list(sizes)}")
    for weight, *vectors in [block[:4] for block in blocks]:
        shape = weight.shape
        if shape[:-2] != n or len(shape) < 2:
            check_weight("weight", weight, (*n, *(1, 1, *shape)[-2:]))
        if shape[-1] != width:
            raise InputError(f"expected {shape[-1]} features, got {width}")
        width = shape[-2]
        for name, vector in zip(("bias", "the norm's weight", "the norm's bias"), vectors, strict=True):
            if vector is not None:
                check_weight(name, vector, (*n, width))


def _gathered(blocks: Sequence[Block], index: Tensor, take: _Binary = _select) -> list[Block]:
    return [Block._make([take(t, index) if isinstance(t, Tensor) else t for t in block]) for block in blocks]


# ---- The portable form ----

_Step: TypeAlias = tuple[Tensor, Tensor | None, str | None, float, list[tuple[tuple[int, ...], Tensor]] | None]
"""A weight, bias, activation and dropout. Without gradients, the last keeps the bias's strides and a view of it."""


def _portable(x: Tensor, blocks: Sequence[Block]) -> Callable[[Tensor], Tensor]:
    if blocks[0][0].ndim == 2:
        return partial(_plain, blocks)
    if not _suits_columns(blocks):
        run = partial(_by_row, blocks)
    else:
        keep = not torch.is_grad_enabled() and is_eager() and not is_watched()
        steps: list[_Step] = [
            (b[0], b[1], b[5], b[6], [((), b[1])] if keep and type(b[1]) is Parameter else None) for b in blocks
        ]
        run = partial(_by_column, steps)
    return run if x.ndim == 3 else partial(_flattened, run)


def _suits_columns(blocks: Sequence[Block]) -> bool:
    """A norm needs the features innermost, and so does much of what follows a lone layer."""
    return len(blocks) > 1 and not is_recording() and all(block[4] is None for block in blocks)


def _flattened(run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Run on ``[B, n, ..., d]`` what takes ``[rows, n, d]``."""
    y = run(x.movedim(1, -2).flatten(0, -3))
    return y.unflatten(0, (x.shape[0], *x.shape[2:-1])).movedim(-2, 1)


def _flattened_plain(run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    y = run(x.reshape(-1, x.shape[-1]))
    return y.view(*x.shape[:-1], y.shape[-1])


def _by_column(steps: Sequence[_Step], x: Tensor) -> Tensor:
    """With the features outermost a weight needs no view, and its gradient comes out in its own layout."""
    h, slopes = x.permute(1, 2, 0), x.requires_grad
    for weight, bias, activation, dropout, kept in steps:
        if slopes:  # a gradient of the input's gradient would give the weight's transposed
            weight = with_contiguous_grad(weight)
        if bias is None:
            h = torch.bmm(weight, h)
        elif kept is None:
            h = torch.baddbmm(bias.unsqueeze(2), weight, h)
        else:
            strides, column = kept[0]
            if column.data_ptr() != bias.data_ptr() or strides != bias.stride():
                strides, column = kept[0] = bias.stride(), bias.detach().unsqueeze(2)
            h = torch.baddbmm(column, weight, h)
        if dropout:
            h = F.dropout(h, dropout)
        if activation is not None:
            h = h.relu_() if activation == "relu" else activate(activation, h)
    return h.permute(2, 0, 1)


def _by_row(blocks: Sequence[Block], x: Tensor) -> Tensor:
    h = x.transpose(0, 1)
    for block in blocks:
        weight, bias = with_contiguous_grad(block[0]).mT, block[1]
        h = _finish(torch.bmm(h, weight) if bias is None else torch.baddbmm(bias.unsqueeze(1), h, weight), block)
    return h.transpose(0, 1)


def _plain(blocks: Sequence[Block], h: Tensor) -> Tensor:
    for block in blocks:
        h = _finish(F.linear(h, block[0], block[1]), block)
    return h


def _finish(h: Tensor, block: Block) -> Tensor:
    """Apply what follows a block's linear map. May overwrite ``h``."""
    weight, _, gain, offset, eps, activation, dropout, rms = block
    if dropout:
        h = F.dropout(h, dropout)
    if eps is not None:
        width = h.shape[-1:]
        if weight.ndim == 2 and not (rms and offset is not None):
            h = F.rms_norm(h, width, gain, eps) if rms else F.layer_norm(h, width, gain, offset, eps)
        else:
            h = F.rms_norm(h, width, None, eps) if rms else F.layer_norm(h, width, None, None, eps)
            gain, offset = (t if t is None or t.ndim == 1 else t.unsqueeze(1) for t in (gain, offset))
            h = scale_and_shift(h, gain, offset)
    if activation is None:
        return h
    return h.relu_() if activation == "relu" and not rms else activate(activation, h)


# ---- The compiled form ----


def _fused(mode: str, x: Tensor, blocks: Sequence[Block]) -> Callable[..., Tensor] | None:
    """The compiled kernel as a function of the input and an index, if it applies. ``cpu.mlp`` explains the modes."""
    if x.dtype is not torch.float32 or not x.is_cpu:
        return None
    weights = [t for block in blocks for t in block[:4]]
    present = [t for t in weights if t is not None]
    if not is_tunable(x, *present) or (blocks[0][0].ndim == 2 and x.numel() < MIN_PLAIN_ROWS * x.shape[-1]):
        return None
    options, size = f"{mode} {x.requires_grad}", 0
    for weight, _, _, _, eps, activation, dropout, rms in blocks:
        shape = weight.shape
        if 0 in shape or not 0 <= dropout <= 1:
            return None
        norm = NO_NORM if eps is None else RMS_NORM if rms else LAYER_NORM
        eps_text, dropout_text = 0 if eps is None else routine.option(eps), routine.option(dropout) if dropout else 0
        options, size = f"{options} {activation},{norm},{eps_text},{dropout_text}", size + shape[-2] * shape[-1]
    if size > _HUGE and blocks[0][0].shape[:-2].numel() < 8 and x.numel() < 1024 * x.shape[-1]:
        return None
    if not loading.ready(mlp.KERNELS):
        return None
    return partial(_run_fused, blocks, options, weights, any(block[6] > 0 for block in blocks))


def _run_fused(
    blocks: Sequence[Block],
    options: str,
    weights: routine.Tensors,
    random: bool,
    x: Tensor,
    index: Tensor | None = None,
) -> Tensor:
    if (type(x) is not Tensor or is_watched()) and not is_tunable(x):  # either may be new since prepare
        return chain(x, blocks if index is None else _gathered(blocks, index))
    if not weights[0].requires_grad and routine.is_taped([x, *weights]):
        x = x.clone()  # torch keeps no input for a frozen layer, so its caller may go on to write into it
    seed = torch.randint(1 << 62, (), device="cpu") if random else None
    return routine.run("mlp", options, [x, index, seed, *weights])[0]


def _reference(options: str, inputs: routine.Tensors) -> list[Tensor]:
    """The portable form, with the compiled product and the compiled kernel's dropout masks."""
    (mode, _, layers), (x, index, seed, *weights) = parse(options), inputs
    blocks = [
        Block._make([*weights[4 * i : 4 * i + 4], eps if norm else None, activation, 0.0, norm == RMS_NORM])
        for i, (activation, norm, eps, _) in enumerate(layers)
    ]
    masks = [_mask(x, blocks[i], layer.dropout, seed + i) if layer.dropout else None for i, layer in enumerate(layers)]

    def run(h: Tensor, blocks: list[Block], rows: slice = slice(None)) -> Tensor:
        for block, mask in zip(blocks, masks, strict=True):
            h = routine.product(h, with_contiguous_grad(block.weight).mT)
            h = h if block.bias is None else h.add_(block.bias.unsqueeze(1))
            h = _finish(h if mask is None else h * mask[:, rows], block)
        return h

    if mode == "rows":
        spans = map(slice, [0, *index.cumsum(0).tolist()], index.cumsum(0).tolist())
        parts = [run(x[None, rows], _gathered(blocks, index.new_tensor([i])), rows) for i, rows in enumerate(spans)]
        return [torch.cat(parts, 1)[0]]
    if x.ndim == 2:
        return [run(x[None], [Block._make([t[None] if isinstance(t, Tensor) else t for t in b]) for b in blocks])[0]]
    return [run(x.transpose(0, 1), blocks if index is None else _gathered(blocks, index)).transpose(0, 1)]


def _mask(x: Tensor, block: Block, dropout: float, seed: Tensor) -> Tensor:
    """The factors ``[slots, rows, features]`` that dropout applied: its output for a layer that gives ones."""
    slots = x.shape[1:-1].numel()
    ones = [x.new_ones(len(x), slots, 1), None, seed, x.new_ones(slots, block.weight.shape[-2], 1), None, None, None]
    return mlp.forward(f"all False None,{NO_NORM},0,{dropout}", ones, False)[0].transpose(0, 1)


def _slopes(
    options: str, inputs: routine.Tensors, tape: list[Tensor], grads: routine.Tensors, wanted: Sequence[bool]
) -> list[Tensor | None] | None:
    """The input's gradient alone in a chain of ReLUs, as a gradient penalty needs it, has compiled passes too."""
    *hidden, last = layers = parse(options)[2]
    if any(wanted[1:]) or last.activation or any(layer.norm or layer.dropout for layer in layers):
        return None
    if any(layer.activation not in (None, "relu") for layer in hidden):
        return None
    return [routine.run("mlp slopes", options, [*inputs, *grads, *tape])[0], *[None] * (len(inputs) - 1)]


def _slopes_reference(options: str, inputs: routine.Tensors) -> list[Tensor]:
    x, *rest, g, _ = inputs
    x = x.view_as(x)
    return list(torch.autograd.grad(_reference(options, [x, *rest]), x, g, create_graph=True))


routine.ROUTINES["mlp"] = routine.Routine(lambda _: 1, mlp.allocate, mlp.forward, mlp.backward, _reference, _slopes)
routine.ROUTINES["mlp slopes"] = routine.Routine(
    lambda _: 1, mlp.allocate, mlp.slopes_forward, mlp.slopes_backward, _slopes_reference
)
