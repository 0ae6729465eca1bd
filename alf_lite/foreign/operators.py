"""Sends the stock operators that foreign code calls under ``torch.vmap`` to our kernels.

vmap has no rule for some of them (LSTM), a wrong one for others (embedding), and a slow one for the rest.
A rule here has the signature of the torch function, and gets every tensor as ``[n, ...]``. It returns
None to leave a call to vmap.
"""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from alf_lite import _torch
from alf_lite.core.values import map_tensors
from alf_lite.kernels import norms, recurrent
from alf_lite.kernels.attention import attention, multi_head
from alf_lite.kernels.context import is_eager
from alf_lite.kernels.conv import conv
from alf_lite.kernels.embedding import embedding
from alf_lite.kernels.linear import Block, chain, linear


class Unbatchable(Exception):
    """Foreign code did something that only the loop gets right."""


class Refusal(ValueError):
    """Foreign code did something that the loop would get wrong too."""


def escape(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """From inside a vmap, call ``function`` once on the whole ``[n, ...]`` tensors."""
    current = _torch.current_vmap()
    if current is None:
        raise Unbatchable("it calls a layer inside another torch.func transform")
    level, n = current
    wholes: dict[int, Tensor] = {}  # so that a tensor given twice stays one tensor

    def whole(x: Tensor) -> Tensor:
        inner, axis = _torch.unwrap_batched(x, level)
        if axis == 0:
            return inner
        return wholes.setdefault(id(x), inner.expand(n, *inner.shape) if axis is None else inner.movedim(axis, 0))

    outside = _torch.pop_transform()
    try:
        args = [whole(value) if type(value) is Tensor else map_tensors(whole, value) for value in args]
        result = map_tensors(as_if_new, function(*args, **(map_tensors(whole, kwargs) if kwargs else {})))
    finally:
        _torch.push_transform(outside)
    return map_tensors(lambda y: _torch.add_batch_dim(y, 0, level), result)


def fused(x: Tensor, blocks: list[Block]) -> Tensor:
    """``chain`` for the views of a member, as a torch function that has a rule."""
    if not has_torch_function((x,)):
        return chain(x, blocks)
    y = mode.put_off(fused, x, blocks) if hasattr(mode := _torch.top_function_mode(), "fusion") else None
    return handle_torch_function(fused, (x,), x, blocks) if y is None else y


def as_if_new(y: Tensor) -> Tensor:
    """A kernel's result for code that may use ``.view``, or write into it after leaving ``no_grad``."""
    y = y.contiguous()
    return y if torch.is_grad_enabled() or y.requires_grad or not is_eager() else y.detach()


def _swap(x: Tensor) -> Tensor:
    return x.transpose(0, 1)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if weight.ndim != 3 or (bias is not None and bias.shape != weight.shape[:2]):
        return None
    return _swap(linear(_swap(input), weight, bias)) if input.ndim > 2 else linear(input[None], weight, bias)[0]


def _conv(name: str, order: str, input: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any) -> Any:
    settings = dict(zip(order.split(), args, strict=False)) | kwargs
    if input.ndim < weight.ndim:  # one image, without a batch
        return conv(getattr(torch, name), input.unsqueeze(0), weight, bias, **settings)[0]
    return _swap(conv(getattr(torch, name), _swap(input), weight, bias, **settings))


def _fused(x: Tensor, blocks: list[Block]) -> Tensor:
    return _swap(chain(_swap(x), blocks)) if x.ndim > 2 else chain(x[None], blocks)[0]


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return _linear((input1.unsqueeze(-1) * input2.unsqueeze(-2)).flatten(-2), weight.flatten(2), bias)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    axes = [axis for axis in range(1, v.ndim) if dim == -1 or axis != dim % (v.ndim - 1) + 1]
    norm = torch.linalg.vector_norm(v, dim=axes, keepdim=True) if axes else v.abs()
    return v * (g.reshape(norm.shape) / norm)


def _layer_norm(input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return norms.layer_norm(input.unsqueeze(0), normalized_shape, weight, bias, eps)[0]


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if max_norm is not None:
        raise Unbatchable("an embedding with max_norm writes into its weights")
    return embedding(input.unsqueeze(0), weight, padding_idx, scale_grad_by_freq)[0]


def _cell(
    kind: recurrent.Kind, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    return map_tensors(_swap, recurrent.cell(kind, _swap(input), map_tensors(_swap, hx), w_ih, w_hh, b_ih, b_hh))


def _recurrent(kind: recurrent.Kind, input: Tensor, hx: Any, params: Any, *settings: Any) -> Any:
    if not isinstance(settings[0], bool):
        raise Unbatchable("it takes a PackedSequence")
    if kind == "lstm" and hx[0].shape != hx[1].shape:
        raise Unbatchable("it is an LSTM with projections")
    y, state = recurrent.layers(kind, _swap(input), map_tensors(_swap, hx), params, *settings)
    return tuple(map(_swap, (y, state) if isinstance(state, Tensor) else (y, *state)))


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
    if query.ndim < 4 or not query.shape[:2] == key.shape[:2] == value.shape[:2] or key.ndim != query.ndim:
        return None
    if attn_mask is not None:
        attn_mask = _swap(attn_mask[(slice(None), *[None] * (query.ndim - attn_mask.ndim))])
    options = dict(zip(("dropout_p", "is_causal"), args, strict=False)) | kwargs
    return _swap(attention(_swap(query), _swap(key), _swap(value), attn_mask, **options))


def _multi_head(*args: Any, **kwargs: Any) -> Any:
    call = _MULTI_HEAD.bind(*args, **kwargs)
    call.apply_defaults()
    given = SimpleNamespace(**call.arguments)
    unusual = given.need_weights or given.add_zero_attn or given.use_separate_proj_weight or given.query.ndim != 4
    if unusual or any(t is not None for t in (given.bias_k, given.bias_v, given.static_k, given.static_v)):
        return None
    (_, length, batch, _), width = given.query.shape, given.key.shape[1]
    mask, padding, masks = given.attn_mask, given.key_padding_mask, []
    if mask is not None and mask.shape[1:] == (length, width):
        masks.append(mask[None, :, None])
    elif mask is not None and mask.shape[1:] == (batch * given.num_heads, length, width):
        masks.append(_swap(mask.unflatten(1, (batch, given.num_heads))))
    if padding is not None and padding.shape[1:] == (batch, width):
        masks.append(_swap(padding)[:, :, None, None])
    if len(masks) < (mask is not None) + (padding is not None) or (given.is_causal and mask is None):
        return None  # torch says what is wrong
    moved = {x: x.permute(2, 0, 1, 3) for x in (given.query, given.key, given.value)}
    y = multi_head(
        (moved[given.query], moved[given.key], moved[given.value]),
        given.num_heads,
        (given.in_proj_weight, given.in_proj_bias),
        (given.out_proj_weight, given.out_proj_bias),
        masks,
        given.dropout_p if given.training else 0.0,
    )
    return y.permute(1, 2, 0, 3), None


_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)

KERNEL_OPERATORS = (nn.Linear, nn.LayerNorm, nn.Embedding, nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell, nn.Bilinear)
KERNEL_OPERATORS += tuple(getattr(nn, f"{name}{dims}d") for name in ("Conv", "ConvTranspose") for dims in "123")
"""The stock modules whose operators have a rule here."""

RULES: dict[Any, Callable[..., Any]] = {
    fused: _fused,
    F.linear: _linear,
    F.bilinear: _bilinear,
    F.layer_norm: _layer_norm,
    F.embedding: _embedding,
    F.scaled_dot_product_attention: _attention,
    F.multi_head_attention_forward: _multi_head,
    _torch.weight_norm: _weight_norm,
}
for _dims in "123":
    for _name, _order in (
        (f"conv{_dims}d", "stride padding dilation groups"),
        (f"conv_transpose{_dims}d", "stride padding output_padding groups dilation"),
    ):
        RULES[getattr(F, _name)] = functools.partial(_conv, _name, _order)
for _kind in ("lstm", "gru"):
    RULES[getattr(torch, _kind)] = functools.partial(_recurrent, _kind)
    RULES[getattr(torch, f"{_kind}_cell")] = functools.partial(_cell, _kind)
