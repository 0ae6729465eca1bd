"""Scaled dot-product and multi-head attention."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from alf_lite.kernels.context import is_eager, is_recording, is_tunable
from alf_lite.kernels.layout import contiguous
from alf_lite.kernels.linear import linear
from alf_lite.kernels.routine import product
from alf_lite.kernels.shapes import check_weight

SHORT = 64
# torch's CUDA kernels put the batch on an axis of the launch grid, which ends here.
MAX_BATCH = 65_535


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """``F.scaled_dot_product_attention`` on ``[B, n, ..., length, d]``. ``mask`` has as many axes."""

    def as_batch(x: Tensor) -> Tensor:
        return x.expand(*query.shape[:2], *x.shape[2:]).transpose(0, 1).flatten(0, 1)

    if mask is None and is_eager() and is_tunable(query, key, value) and _is_short(query, key, value, **options):
        q, k, v = (x.transpose(0, 1).flatten(0, -3) for x in (query, key, value))
        weights = _softmax(product(k, q.mT).mul_(query.shape[-1] ** -0.5))
        return product(weights.mT, v).unflatten(0, query.transpose(0, 1).shape[:-2]).transpose(0, 1)
    tensors = [as_batch(x) for x in (query, key, value, mask) if x is not None]
    if is_recording() or tensors[0].shape[0] <= MAX_BATCH:
        y = F.scaled_dot_product_attention(*tensors, **options)
    else:
        pieces = zip(*[x.split(MAX_BATCH) for x in tensors], strict=True)
        y = torch.cat([F.scaled_dot_product_attention(*piece, **options) for piece in pieces])
    return y.unflatten(0, (query.shape[1], query.shape[0])).transpose(0, 1)


def _softmax(scores: Tensor) -> Tensor:
    """Over axis 1 of ``[B, keys, queries]``. torch vectorises along the axes after that one, if they are long."""
    if scores.shape[2] >= 16:
        return scores.softmax(1)
    flipped = contiguous(scores.flatten(1).unsqueeze(0).mT)
    return contiguous(flipped.view(scores.shape[1], -1).softmax(0).view(flipped.shape).mT).view(scores.shape)


def _is_short(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> bool:
    """Whether this is plain attention on few keys, where two products beat torch's fused CPU kernel."""
    plain = not any(options.values()) and options.get("scale") is None
    return plain and query.shape[:-2] == key.shape[:-2] == value.shape[:-2] and 0 < key.shape[-2] <= SHORT


def multi_head(
    inputs: tuple[Tensor, Tensor, Tensor],
    heads: int,
    inward: tuple[Tensor, Tensor | None],
    outward: tuple[Tensor, Tensor | None],
    masks: list[Tensor],
    dropout: float,
) -> Tensor:
    """``nn.MultiheadAttention`` on a query, key and value ``[B, n, length, d]``.

    ``inward`` and ``outward`` are the weights and biases of the projections. Each of ``masks`` broadcasts to
    ``[B, n, heads, length, length]``, and is added to the scores or, if boolean, is true where they are hidden.
    """
    weight, bias = inward
    n, width = inputs[0].shape[1], inputs[0].shape[-1]
    check_weight("in_proj_weight", weight, (n, 3 * width, width))
    check_weight("in_proj_bias", bias, (n, 3 * width))
    check_weight("out_proj.weight", outward[0], (n, outward[0].shape[-2:].numel() // width, width))
    check_weight("out_proj.bias", outward[1], outward[0].shape[:2])
    if inputs[0] is inputs[1] is inputs[2]:
        parts = list(linear(inputs[0], weight, bias).chunk(3, -1))
    else:
        biases = [None] * 3 if bias is None else bias.chunk(3, 1)
        parts = [linear(*each) for each in zip(inputs, weight.chunk(3, 1), biases, strict=True)]
    query, key, value = (part.unflatten(-1, (heads, part.shape[-1] // heads)).transpose(2, 3) for part in parts)
    total = None
    for mask in masks:
        scores = torch.where(mask, -math.inf, 0.0) if mask.dtype == torch.bool else mask
        total = scores.to(query.dtype) if total is None else total + scores.to(query.dtype)
    return linear(attention(query, key, value, total, dropout_p=dropout).transpose(2, 3).flatten(3), *outward)
