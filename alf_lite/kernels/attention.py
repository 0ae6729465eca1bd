"""Scaled dot-product and multi-head attention."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from alf_lite.kernels import routine
from alf_lite.kernels.context import is_recording, is_tunable
from alf_lite.kernels.cpu import attention as compiled
from alf_lite.kernels.cpu.loading import ready
from alf_lite.kernels.linear import linear
from alf_lite.kernels.shapes import check_weight

# The compiled form keeps all of a head's scores at once. On longer sequences, torch's blocked kernel is faster.
MAX_LENGTH = 128
# torch's CUDA kernels put the batch on an axis of the launch grid, which ends here.
MAX_BATCH = 65_535


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: float | None) -> Tensor:
    """``F.scaled_dot_product_attention`` on ``[B, n, ..., length, d]``. ``mask`` has as many axes."""
    plain = mask is None and not any(options.values()) and options.get("scale") is None
    if not (plain and _is_compiled(query, key, value)):
        return _portable(query, key, value, mask, **options)
    heads = [x.unsqueeze(2).flatten(2, -3) for x in (query, key, value)]
    return routine.run("attention", "", heads)[0].reshape(*query.shape[:-1], value.shape[-1])


def _is_compiled(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not is_tunable(query, key, value):
        return False
    fits = (
        query.shape[:-2] == key.shape[:-2] and query.shape[-1] == key.shape[-1] and key.shape[:-1] == value.shape[:-1]
    )
    short = query.shape[-2] <= MAX_LENGTH and key.shape[-2] <= MAX_LENGTH
    return fits and short and query.numel() > 0 and value.numel() > 0 and ready(compiled.KERNELS)


def _portable(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, **options: float | None) -> Tensor:
    given = [x for x in (query, key, value, mask) if x is not None]
    tensors = [x.expand(*query.shape[:2], *x.shape[2:]).transpose(0, 1).flatten(0, 1) for x in given]
    function: Callable[..., Tensor] = F.scaled_dot_product_attention
    if is_recording() or tensors[0].shape[0] <= MAX_BATCH:
        y = function(*tensors, **options)
    else:
        y = torch.cat(
            [function(*piece, **options) for piece in zip(*[x.split(MAX_BATCH) for x in tensors], strict=True)]
        )
    return y.unflatten(0, (query.shape[1], query.shape[0])).transpose(0, 1)


def _reference(options: str, inputs: routine.Tensors) -> list[Tensor]:
    query, key, value = inputs[0].unbind(0) if len(inputs) == 1 else inputs
    return [(query @ key.mT * query.shape[-1] ** -0.5).softmax(-1) @ value]  # torch's kernel has no second derivative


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
        packed = linear(inputs[0], weight, bias).unflatten(-1, (3, heads, width // heads)).permute(3, 0, 1, 4, 2, 5)
        query, key, value = packed.unbind(0)
        if not (masks or dropout) and _is_compiled(query, key, value):
            return linear(routine.run("attention", "", [packed])[0].transpose(2, 3).flatten(3), *outward)
    else:
        biases = [None] * 3 if bias is None else bias.chunk(3, 1)
        parts = [linear(*each) for each in zip(inputs, weight.chunk(3, 1), biases, strict=True)]
        query, key, value = (part.unflatten(-1, (heads, width // heads)).transpose(2, 3) for part in parts)
    total = None
    for mask in masks:
        scores = torch.where(mask, -math.inf, 0.0) if mask.dtype == torch.bool else mask
        total = scores.to(query.dtype) if total is None else total + scores.to(query.dtype)
    return linear(attention(query, key, value, total, dropout_p=dropout).transpose(2, 3).flatten(3), *outward)


routine.ROUTINES["attention"] = routine.Routine(
    lambda _: 1, compiled.allocate, compiled.forward, compiled.backward, _reference
)
