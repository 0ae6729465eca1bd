"""Fully connected layers, alone or as a chain: the portable path, and the choice of the tuned one."""

from collections.abc import Callable, Sequence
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
    """A linear map, then layer norm unless ``eps`` is None, then an activation from ``FUSED`` unless that is None."""

    weight: Tensor
    bias: Tensor | None = None
    gain: Tensor | None = None
    offset: Tensor | None = None
    eps: float | None = None
    activation: str | None = None


# The tuned path pays from this many multiplications in a chain.
MIN_PRODUCTS = 4_000_000
# Transposing a weight's gradient, as the portable path may, costs as much as this many more rows.
_COPY_ROWS = 16
# Its own forms of these activations save as much for each element as this many multiplications would.
_SAVINGS = {"mish": 128, "tanh": 32}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear`` for each member."""
    return chain(x, [Block(weight, bias)])


def chain(x: Tensor, blocks: Sequence[Block]) -> Tensor:
    """Run ``blocks`` in turn on ``[B, n, ..., d]``, or on ``[B, ..., d]`` if the weights are plain."""
    sizes, first = x.shape, blocks[0][0].shape
    stacked, width = len(first) == 3, first[-1]
    if len(sizes) <= 2 * stacked or sizes[-1] != width:
        check_features(x, (width,), 2 * stacked)
    if stacked and sizes[1] != first[0]:
        raise InputError(f"expected input [B, {first[0]}, ...], got {list(sizes)}")
    for block in blocks:
        shape = block[0].shape
        if shape[-1] != width:
            raise InputError(f"expected {shape[-1]} features, got {width}")
        width = shape[-2]
    tuned = _pays(x, blocks, first[0] if stacked else 0)
    if not stacked:
        if not tuned:
            return _compose(x, blocks, F.linear)
        blocks = [Block._make(t[None] if isinstance(t, Tensor) else t for t in block) for block in blocks]
        return _tuned(x.reshape(1, -1, first[-1]), blocks).reshape(*sizes[:-1], width)
    h = x.transpose(0, 1)
    if len(sizes) > 3:
        h = h.flatten(1, -2)
    h = _tuned(h, blocks) if tuned else _portable(h, blocks)
    if len(sizes) > 3:
        h = h.unflatten(1, (sizes[0], *sizes[2:-1]))
    return h.transpose(0, 1)


def _pays(x: Tensor, blocks: Sequence[Block], n: int) -> bool:
    """Whether to take the tuned path, for ``n`` members, or 0 if the weights are plain."""
    if is_recording():
        return False
    rows, learning, work = x.numel() // max(x.shape[-1], 1), torch.is_grad_enabled(), 0
    if n and rows and learning:
        rows += n * _COPY_ROWS
    for block in blocks:
        *_, width, inputs = block[0].shape
        products = max(width, 8) * inputs  # a thin layer is bound by reading its input
        if learning and 8 < width < 64:  # the portable path is nearly as fast on these
            products = products // 8 + 1
        work += products + width * _SAVINGS.get(block[5] or "", 0)
    return rows * work > MIN_PRODUCTS and is_tunable(x, *[block[0] for block in blocks])


def back_end(weight: Tensor) -> str:
    """How large batches run through a layer with this weight, for ``summary``."""
    if not is_tunable(weight):
        return "baddbmm"
    return "tuned, oneDNN" if cpu.uses_onednn() else "tuned, torch's BLAS"


def _compose(h: Tensor, blocks: Sequence[Block], affine: Callable[..., Tensor]) -> Tensor:
    for weight, bias, gain, offset, eps, activation in blocks:
        h = affine(h, weight, bias)
        if eps is not None and weight.ndim == 2:
            h = F.layer_norm(h, h.shape[-1:], gain, offset, eps)
        elif eps is not None:
            h = scale_and_shift(F.layer_norm(h, weight.shape[1:2], *neutral(h, weight.shape[1:2]), eps), gain, offset)
        if activation is not None:
            h = h.relu_() if activation == "relu" else activate(activation, h)
    return h


def _portable(h: Tensor, blocks: Sequence[Block]) -> Tensor:
    # With the features outermost, a weight's gradient comes out in the weight's own layout. That suits only
    # a whole network, as elementwise operators are slow where two layouts meet.
    whole = len(blocks) > 1 and blocks[-1][5] is None and not h.requires_grad
    learning = whole and torch.is_grad_enabled() and not is_recording() and h.shape[1] >= _COPY_ROWS
    if learning and all(block[4] is None for block in blocks):
        return _compose(h.mT, blocks, _baddbmm_by_column).mT
    return _compose(h, blocks, _baddbmm)


def _baddbmm_by_column(h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = with_contiguous_grad(weight) if 1 in weight.shape else weight
    return torch.bmm(weight, h) if bias is None else torch.baddbmm(bias.unsqueeze(2), weight, h)


def _baddbmm(h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = with_contiguous_grad(weight).mT
    return torch.bmm(h, weight) if bias is None else torch.baddbmm(bias.unsqueeze(1), h, weight)


def _tuned(h: Tensor, blocks: Sequence[Block]) -> Tensor:
    options = " ".join([f"{block[4]},{block[5]}" for block in blocks])
    return routine.run("linear", options, [h, *[t for block in blocks for t in block[:4]]])[0]


def _reference(options: str, inputs: routine.Tensors) -> list[Tensor]:
    def affine(h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = routine.product(h, with_contiguous_grad(weight).mT)
        return y if bias is None else y.add_(bias.unsqueeze(1))

    return [_compose(inputs[0], list(map(Block._make, linear_cpu.unpack(options, inputs))), affine)]


routine.ROUTINES["linear"] = routine.Routine(lambda _: 1, linear_cpu.forward, linear_cpu.backward, _reference)
