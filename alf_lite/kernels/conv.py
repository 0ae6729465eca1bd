"""Convolutions and transposed convolutions in one to three dimensions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alf_lite.kernels.context import check_channels, is_recording, is_shared, is_transformed, with_contiguous_grad
from alf_lite.kernels.layout import channels_last
from alf_lite.kernels.shapes import check_stacked, check_weight

_ORDINARY = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)


def conv(
    function: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int = 1,
    relu: bool = False,
    **settings: Any,
) -> Tensor:
    """``function``, one of torch's ``conv*d`` and ``conv_transpose*d``, for each member; then ReLU if asked."""
    transposed = function in _TRANSPOSED
    dims = 1 + (_TRANSPOSED if transposed else _ORDINARY).index(function)
    n = x.shape[1] if x.ndim == dims + 3 else weight.shape[0]
    check_stacked("weight", weight, n, dims + 2)
    inputs, outputs = weight.shape[2] * groups, weight.shape[1]
    check_channels(x, outputs if transposed else inputs, (dims,))
    check_weight("bias", bias, (n, inputs if transposed else outputs))
    filters, bias = with_contiguous_grad(weight).flatten(0, 1), None if bias is None else bias.flatten()
    if is_shared(x) and groups == 1 and not transposed:
        x = x.select(1, 0)  # one ordinary convolution, with all the members' filters
    else:
        x, groups = _merge_channels(x), groups * n
    by_pixel = x.is_cpu and x.ndim > 3 and not (is_recording() or is_transformed())
    if by_pixel:
        x, filters = channels_last(x), channels_last(filters)
    y = function(x, filters, bias, groups=groups, **settings)
    if relu:
        y = y.relu_()
        if by_pixel and y.requires_grad:  # ReLU's backward pass is ten times slower on a gradient in another layout
            y = with_contiguous_grad(y.movedim(1, -1)).movedim(-1, 1)
    return y.unflatten(1, (n, y.shape[1] // n))


def _merge_channels(x: Tensor) -> Tensor:
    """``[B, n, C, ...]`` as ``[B, n * C, ...]``. If that takes a copy, it is made channels-last at once."""
    if x.is_cpu and x.ndim > 4 and not is_recording() and x.stride(1) != x.stride(2) * x.shape[2]:
        return x.movedim((1, 2), (-2, -1)).contiguous().flatten(-2).movedim(-1, 1)
    return x.flatten(1, 2)
