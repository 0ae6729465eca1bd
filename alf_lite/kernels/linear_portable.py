"""A chain of fully connected layers in stock operators."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from alf_lite import _torch
from alf_lite.kernels.activations import activate
from alf_lite.kernels.composition import Axes, Composition, Strided
from alf_lite.kernels.context import is_eager, is_recording, is_watched, with_contiguous_grad
from alf_lite.kernels.norms import scale_and_shift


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


Binary: TypeAlias = Callable[[Tensor, Tensor], Tensor]

_Step: TypeAlias = tuple[Tensor, Tensor | None, str | None, float, list[tuple[tuple[int, ...], Tensor]] | None]
"""A weight, bias, activation and dropout. Without gradients, the last keeps the bias's strides and a view of it."""


def portable(x: Tensor, blocks: Sequence[Block]) -> Callable[[Tensor], Tensor]:
    """The chain as a function of an input like ``x``."""
    if blocks[0][0].ndim == 2:
        return partial(_plain, blocks)
    if emulated := _emulated_dtype(x, blocks):
        run = partial(_by_row, blocks, product=partial(_through_float32, emulated))
    elif not _suits_columns(blocks):
        run = partial(_by_row, blocks)
    elif x.ndim == 3 and _has_free_views(x, blocks):
        return _composed(x, blocks)
    else:
        run = partial(_by_column, [(b[0], b[1], b[5], b[6], None) for b in blocks])
    return run if x.ndim == 3 else partial(flattened, run)


def portable_members(x: Tensor, blocks: Sequence[Block], take: Binary) -> Binary:
    """The chain as a function of ``[rows, m, d]`` in the dtype of ``x``, and of the indices of its members."""
    if not _suits_columns(blocks) or _emulated_dtype(x, blocks):
        return lambda x, index: portable(x, gathered(blocks, index, take))(x)
    return lambda x, index: _by_column(
        [(take(b[0], index), b[1] if b[1] is None else take(b[1], index), b[5], b[6], None) for b in blocks], x
    )


def take_members(tensor: Tensor, index: Tensor) -> Tensor:
    return tensor.index_select(0, index)


def gathered(blocks: Sequence[Block], index: Tensor, take: Binary = take_members) -> list[Block]:
    return [Block._make([take(t, index) if isinstance(t, Tensor) else t for t in block]) for block in blocks]


def _suits_columns(blocks: Sequence[Block]) -> bool:
    """A norm needs the features innermost, and so does much of what follows a lone layer."""
    return len(blocks) > 1 and not is_recording() and all(block[4] is None for block in blocks)


def _has_free_views(x: Tensor, blocks: Sequence[Block]) -> bool:
    """Whether nothing sees how views are taken, so that they may be kept between calls or taken by their strides."""
    if not is_eager() or is_watched() or type(x) is not Tensor:
        return False
    return all(t is None or type(t) is Parameter for block in blocks for t in block[:2])


def _composed(x: Tensor, blocks: Sequence[Block]) -> Composition:
    """``_by_column`` in parts, so that a plan can join its first and last views with their neighbours."""
    learns, (rows, n, _), width = torch.is_grad_enabled(), x.shape, blocks[-1][0].shape[1]
    steps: list[_Step] = [(b[0], b[1], b[5], b[6], None if learns or b[1] is None else [((), b[1])]) for b in blocks]
    to_rows = methodcaller("permute", 2, 0, 1) if learns else Strided((rows, n, width), (1, width * rows, rows))
    return Composition(Axes((1, 2, 0), methodcaller("permute", 1, 2, 0)), partial(_columns, steps), to_rows)


def _emulated_dtype(x: Tensor, blocks: Sequence[Block]) -> torch.dtype | None:
    """The half precision that the products are in, if this processor has no instructions for it."""
    is_cast = torch.is_autocast_enabled("cpu")
    if not (is_cast or x.element_size() == 2) or not x.is_cpu or not is_eager() or is_recording():
        return None
    dtype = torch.get_autocast_dtype("cpu") if is_cast else x.dtype
    allowed = (dtype, torch.float32) if is_cast else (dtype,)
    fits = all(t is None or t.dtype in allowed for block in blocks for t in (x, *block[:2]))
    return dtype if fits and _torch.emulates(dtype) else None


def _through_float32(dtype: torch.dtype, h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same sums of the same rounded factors, many times as fast as torch emulates them."""
    with torch.autocast("cpu", enabled=False):
        h, weight = h.to(dtype).float(), weight.to(dtype).float()
        return affine(h, weight, None if bias is None else bias.to(dtype).float()).to(dtype)


def operands(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A stacked weight and bias in the form that ``affine`` takes."""
    return with_contiguous_grad(weight).mT, None if bias is None else bias.unsqueeze(1)


def affine(h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer on ``[n, rows, d]``."""
    return torch.bmm(h, weight) if bias is None else torch.baddbmm(bias, h, weight)


def flattened(run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Run on ``[B, n, ..., d]`` what takes ``[rows, n, d]``."""
    y = run(x.movedim(1, -2).flatten(0, -3))
    return y.unflatten(0, (x.shape[0], *x.shape[2:-1])).movedim(-2, 1)


def flattened_plain(run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    y = run(x.reshape(-1, x.shape[-1]))
    return y.view(*x.shape[:-1], y.shape[-1])


def _by_column(steps: Sequence[_Step], x: Tensor) -> Tensor:
    """With the features outermost a weight needs no view, and its gradient comes out in its own layout."""
    return _columns(steps, x.permute(1, 2, 0)).permute(2, 0, 1)


def _columns(steps: Sequence[_Step], h: Tensor) -> Tensor:
    slopes = h.requires_grad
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
    return h


def _by_row(blocks: Sequence[Block], x: Tensor, product: Callable[..., Tensor] = affine) -> Tensor:
    h = x.transpose(0, 1)
    for block in blocks:
        h = finish(product(h, *operands(block[0], block[1])), block)
    return h.transpose(0, 1)


def _plain(blocks: Sequence[Block], h: Tensor) -> Tensor:
    for block in blocks:
        h = finish(F.linear(h, block[0], block[1]), block)
    return h


def finish(h: Tensor, block: Block) -> Tensor:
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
