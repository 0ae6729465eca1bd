"""Autocast for code under vmap, which splits some operators up before autocast has seen them."""

import functools
from typing import Any

import torch
from torch import Tensor

from alf_lite import _torch
from alf_lite.core.values import map_tensors, tensors_in

# torch says which operators autocast handles on a device, but not how. It raises all but these to float32.
_LOWERED = """_convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    prelu addmm addmv addr addbmm baddbmm mm mv bmm matmul einsum linear linalg_vecdot linalg_multi_dot chain_matmul
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention"""
_WIDEST = """addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put index_copy tensordot scatter_add cat
    stack"""
LOWERED, WIDEST = set(_LOWERED.split()), set(_WIDEST.split())
# The operators behind functions of other names.
_OPERATORS = {"cross_entropy": "cross_entropy_loss", "softmin": "softmax", "grid_sample": "grid_sampler"}


def cast_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of a torch function as autocast would pass them on."""
    tensors = [x for x in tensors_in((args, kwargs)) if _is_eligible(x)]
    device = tensors[0].device.type if tensors else ""
    if not (tensors and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return args, kwargs
    name = _operator(func)
    if not _torch.is_autocast(name, device) or kwargs.get("dtype") is not None or kwargs.get("out") is not None:
        return args, kwargs
    lower = torch.get_autocast_dtype(device)
    is_widest = name in WIDEST and (device != "cpu" or name != "grid_sampler")
    is_lowered = name in LOWERED or (is_widest and all(x.dtype == lower for x in tensors))
    dtype = lower if is_lowered else torch.float32
    return map_tensors(lambda x: x.to(dtype) if _is_eligible(x) else x, (args, kwargs))


@functools.cache
def hides_operators(func: Any) -> bool:
    """Whether this is one of torch's functions in Python, which may call any operator."""
    return getattr(func, "__module__", "") == "torch.nn.functional" and hasattr(func, "__code__")


def _operator(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return _OPERATORS.get(name, name)


def _is_eligible(x: Tensor) -> bool:
    return x.is_floating_point() and x.dtype != torch.float64
