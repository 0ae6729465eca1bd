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
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode

from alf_lite.core.values import map_tensors
from alf_lite.kernels import norms, recurrent
from alf_lite.kernels.attention import attention, multi_head
from alf_lite.kernels.context import is_eager
from alf_lite.kernels.conv import conv
from alf_lite.kernels.embedding import embedding
from alf_lite.kernels.layout import contiguous
from alf_lite.kernels.linear import linear


class Unbatchable(Exception):
    """Foreign code did something that only the loop gets right."""


class OnKernels(TorchFunctionMode):
    """While active inside a vmap, runs the functions in ``RULES`` on kernels."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (_COMPILED_NAMES if torch.compiler.is_compiling() else _NAMES).get(func)
        result = None if name is None else _apply_rule(name, args, kwargs or {})
        return func(*args, **(kwargs or {})) if result is None else result


def escape(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """From inside a vmap, call ``function`` once on the whole ``[n, ...]`` tensors.

    The ``vmap`` rule of an ``autograd.Function`` does the same by public means, for 100 microseconds more a call.
    """
    transform = _functorch.peek_interpreter_stack()
    if transform.key() != _functorch.TransformType.Vmap:
        raise Unbatchable("it calls a layer inside another torch.func transform")
    level, n = transform.level(), _functorch.CVmapInterpreterPtr(transform).batchSize()
    wholes: dict[Tensor, Tensor] = {}  # so that a tensor given twice stays one tensor

    def whole(x: Tensor) -> Tensor:
        inner, axis = _functorch._unwrap_batched(x, level)
        if axis == 0:
            return inner
        return wholes.setdefault(x, inner.expand(n, *inner.shape) if axis is None else inner.movedim(axis, 0))

    outside = _functorch.pop_dynamic_layer_stack()
    try:
        args = [map_tensors(whole, value) for value in args]
        result = function(*args, **(map_tensors(whole, kwargs) if kwargs else {}))
        result = map_tensors(_as_if_new, result)
    finally:
        _functorch.push_dynamic_layer_stack(outside)
    return map_tensors(lambda y: _functorch._add_batch_dim(y, 0, level), result)


def _as_if_new(y: Tensor) -> Tensor:
    """A kernel's result for code that may use ``.view``, or write into it after leaving ``no_grad``."""
    y = contiguous(y)
    return y if torch.is_grad_enabled() or y.requires_grad or not is_eager() else y.detach()


@torch.compiler.allow_in_graph
def _apply_rule(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    return escape(RULES[name], args, dict(kwargs))  # a compiled graph passes an immutable dict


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


def _cat(tensors: Any, dim: int = 0, **rest: Any) -> Tensor | None:
    if rest or len({t.ndim for t in tensors}) != 1:
        return None
    return torch.cat(tensors, dim + 1 if dim >= 0 else dim)


def _dropout(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor | None:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    x, p, training, inplace = call.args
    if not (p and training) or x.ndim < 2 or _DROPOUTS[function.__name__] not in (None, x.ndim):
        return None
    y = function(x.flatten(0, 1), p, True).unflatten(0, x.shape[:2])
    return x.copy_(y) if inplace else y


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


# Each with the axes that its input has when there is a batch, counting the members, if that is fixed.
_DROPOUTS = dict.fromkeys(("dropout", "alpha_dropout", "feature_alpha_dropout")) | {
    f"dropout{dims}d": dims + 3 for dims in (1, 2, 3)
}
_MULTI_HEAD = inspect.signature(F.multi_head_attention_forward)

RULES: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "layer_norm": _layer_norm,
    "embedding": _embedding,
    "scaled_dot_product_attention": _attention,
    "multi_head_attention_forward": _multi_head,
}
for _dims in "123":
    for _name, _order in (
        (f"conv{_dims}d", "stride padding dilation groups"),
        (f"conv_transpose{_dims}d", "stride padding output_padding groups dilation"),
    ):
        RULES[_name] = functools.partial(_conv, _name, _order)
for _kind in ("lstm", "gru"):
    RULES[_kind] = functools.partial(_recurrent, _kind)
    RULES[f"{_kind}_cell"] = functools.partial(_cell, _kind)

# These apply only under torch.compile, where vmap's own rules would pin the batch size or fail when it changes.
_COMPILED_RULES: dict[str, Callable[..., Any]] = {"cat": _cat}
_COMPILED_RULES |= {name: functools.partial(_dropout, getattr(F, name)) for name in _DROPOUTS}
RULES |= _COMPILED_RULES

_COMPILED_NAMES = {getattr(F, name, None) or getattr(torch, name): name for name in RULES}
_NAMES = {function: name for function, name in _COMPILED_NAMES.items() if name not in _COMPILED_RULES}
