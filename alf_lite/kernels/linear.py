"""Fully connected layers, alone or as a chain: the portable form, and the choice of the compiled one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from alf_lite.errors import InputError
from alf_lite.kernels import cpu, linear_cpu, routine
from alf_lite.kernels.activations import activate
from alf_lite.kernels.context import check_features, is_recording, is_tunable, with_contiguous_grad
from alf_lite.kernels.norms import neutral, scale_and_shift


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


MIN_PRODUCTS = 4_000_000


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
    n = blocks[0][0].shape[:-2]
    _check(x, blocks, n)
    if _pays(x, blocks):
        return partial(_tuned if n else _tuned_plain, blocks)
    return _portable(x, blocks)


def prepare_members(x: Tensor, blocks: Sequence[Block]) -> Callable[[Tensor, Tensor], Tensor]:
    """As ``prepare``, for ``[B, m, ..., d]`` and the int64 indices ``[m]`` of the members that take it."""
    _check(x, blocks, x.shape[1:2] or (1,))
    return lambda x, index: chain(x, _gathered(blocks, index))


def routed(x: Tensor, index: Tensor, blocks: Sequence[Block]) -> Tensor | None:
    """Row ``b`` of ``[B, ..., d]`` through member ``index[b]``, or None if no compiled kernel applies."""
    return None


def _check(x: Tensor, blocks: Sequence[Block], members: Sequence[int]) -> None:
    sizes, first = x.shape, blocks[0][0].shape
    n, width = first[:-2], first[-1]
    if len(sizes) <= 2 * len(n) or sizes[-1] != width:
        check_features(x, (width,), 2 * len(n))
    if n and sizes[1] != members[0]:
        raise InputError(f"expected input [B, {members[0]}, ...], got {list(sizes)}")
    for block in blocks:
        shape = block[0].shape
        if shape[-1] != width:
            raise InputError(f"expected {shape[-1]} features, got {width}")
        width = shape[-2]


def _gathered(blocks: Sequence[Block], index: Tensor) -> list[Block]:
    return [Block._make([t.index_select(0, index) if isinstance(t, Tensor) else t for t in block]) for block in blocks]


def _portable(x: Tensor, blocks: Sequence[Block]) -> Callable[[Tensor], Tensor]:
    if blocks[0][0].ndim == 2:
        return partial(_plain, blocks)
    # A lone layer stays by row, as what follows it often needs the features innermost.
    by_column = len(blocks) > 1 and not is_recording() and all(block[4] is None for block in blocks)
    run = partial(_by_column if by_column else _by_row, blocks)
    return run if x.ndim == 3 else partial(_flattened, run)


def _flattened(run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Run on ``[B, n, ..., d]`` what takes ``[rows, n, d]``."""
    y = run(x.transpose(0, 1).flatten(1, -2).transpose(0, 1))
    return y.transpose(0, 1).unflatten(1, (x.shape[0], *x.shape[2:-1])).transpose(0, 1)


def _by_column(blocks: Sequence[Block], x: Tensor) -> Tensor:
    """With the features outermost a weight needs no view, and its gradient comes out in its own layout."""
    h = x.permute(1, 2, 0)
    for weight, bias, _, _, _, activation, dropout, _ in blocks:
        if x.requires_grad:  # a gradient of the input's gradient would give the weight's transposed
            weight = with_contiguous_grad(weight)
        h = torch.bmm(weight, h) if bias is None else torch.baddbmm(bias.unsqueeze(2), weight, h)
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
        if weight.ndim == 3:
            h = F.rms_norm(h, width, None, eps) if rms else F.layer_norm(h, width, *neutral(h, width), eps)
            h = scale_and_shift(h, gain, offset)
        elif rms:
            h = F.rms_norm(h, width, gain, eps) if offset is None else F.rms_norm(h, width, gain, eps) + offset
        else:
            h = F.layer_norm(h, width, gain, offset, eps)
    if activation is None:
        return h
    return h.relu_() if activation == "relu" and not rms else activate(activation, h)


def back_end(weight: Tensor) -> str:
    """How large batches run through a layer with this weight, for ``summary``."""
    if not is_tunable(weight):
        return "baddbmm"
    return "tuned, oneDNN" if cpu.uses_onednn() else "tuned, torch's BLAS"


def _pays(x: Tensor, blocks: Sequence[Block]) -> bool:
    if not is_tunable(x, *[block[0] for block in blocks]):
        return False
    if any(b.dropout or b.rms or (b.eps is not None and (b.gain is None or b.offset is None)) for b in blocks):
        return False
    return x.numel() // max(x.shape[-1], 1) * sum([b[0].shape[-2:].numel() for b in blocks]) > MIN_PRODUCTS


def _tuned_plain(blocks: Sequence[Block], x: Tensor) -> Tensor:
    blocks = [Block._make(t[None] if isinstance(t, Tensor) else t for t in block) for block in blocks]
    return _tuned(blocks, x.reshape(-1, 1, x.shape[-1])).reshape(*x.shape[:-1], blocks[-1][0].shape[1])


def _tuned(blocks: Sequence[Block], x: Tensor) -> Tensor:
    if x.ndim > 3:
        return _flattened(partial(_tuned, blocks), x)
    options = " ".join([f"{block[4]},{block[5]}" for block in blocks])
    inputs = [x.transpose(0, 1), *[t for block in blocks for t in block[:4]]]
    return routine.run("linear", options, inputs)[0].transpose(0, 1)


def _reference(options: str, inputs: routine.Tensors) -> list[Tensor]:
    blocks = [Block(*block) for block in linear_cpu.unpack(options, inputs)]
    return [_by_row(blocks, inputs[0].transpose(0, 1)).transpose(0, 1)]


routine.ROUTINES["linear"] = routine.Routine(lambda _: 1, linear_cpu.forward, linear_cpu.backward, _reference)
