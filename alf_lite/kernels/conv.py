"""Convolutions and transposed convolutions in one to three dimensions."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from alf_lite.kernels import routine
from alf_lite.kernels.context import (
    check_channels,
    is_eager,
    is_recording,
    is_shared,
    is_transformed,
    is_tunable,
    with_contiguous_grad,
)
from alf_lite.kernels.cpu import conv as compiled
from alf_lite.kernels.cpu.loading import ready
from alf_lite.kernels.shapes import check_stacked, check_weight

Setting: TypeAlias = int | str | Sequence[int]

_ORDINARY = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)


def conv(
    function: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int = 1,
    relu: bool = False,
    **settings: Setting,
) -> Tensor:
    """``function``, one of torch's ``conv*d`` and ``conv_transpose*d``, for each member; then ReLU if asked."""
    transposed = function in _TRANSPOSED
    dims = 1 + (_TRANSPOSED if transposed else _ORDINARY).index(function)
    n = x.shape[1] if x.ndim == dims + 3 else weight.shape[0]
    check_stacked("weight", weight, n, dims + 2)
    inputs, outputs = weight.shape[2] * groups, weight.shape[1]
    check_channels(x, outputs if transposed else inputs, (dims,))
    check_weight("bias", bias, (n, inputs if transposed else outputs))
    options = _options(x, weight, bias, **settings) if function is torch.conv2d and groups == 1 else None
    if options is None:
        return _portable(function, x, weight, bias, groups, relu, **settings)
    fused = relu and is_eager()
    y = routine.run("conv", f"{options} {int(fused)}", [x, weight, bias])[0]
    return y.relu() if relu and not fused else y


def _options(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Setting = 1, padding: Setting = 0, dilation: Setting = 1
) -> str | None:
    """The strides and paddings as text, if the compiled form takes this convolution."""
    if not (is_tunable(x, weight, weight if bias is None else bias) and x.numel() and weight.numel()):
        return None
    (down, across), kernel = _pair(stride), weight.shape[3:]
    centred = padding == "same" and down == across == 1 and kernel[0] % 2 == kernel[1] % 2 == 1
    top, left = (kernel[0] // 2, kernel[1] // 2) if centred else _pair(0 if padding == "valid" else padding)
    if min(down, across) < 1 or min(top, left) < 0 or _pair(dilation) != (1, 1):
        return None
    fits = x.shape[3] + 2 * top >= kernel[0] and x.shape[4] + 2 * left >= kernel[1]
    return f"{down} {across} {top} {left}" if fits and ready(compiled.KERNELS) else None


def _pair(setting: Setting) -> tuple[int, int]:
    """A setting for the height and the width. Any other form gives negative numbers."""
    first, second = setting if isinstance(setting, (tuple, list)) and len(setting) == 2 else (setting, setting)
    return (first, second) if type(first) is int and type(second) is int else (-1, -1)


def _portable(
    function: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    relu: bool,
    **settings: Setting,
) -> Tensor:
    n = weight.shape[0]
    filters, bias = with_contiguous_grad(weight).flatten(0, 1), None if bias is None else bias.flatten()
    if is_shared(x) and groups == 1 and function not in _TRANSPOSED:
        x = x.select(1, 0)  # one ordinary convolution, with all the members' filters
    else:
        x, groups = _merge_channels(x), groups * n
    by_pixel = x.is_cpu and x.ndim > 3 and not (is_recording() or is_transformed())
    if by_pixel:
        x, filters = _channels_last(x), _channels_last(filters)
    y = function(x, filters, bias, groups=groups, **settings)
    if relu:
        y = y.relu_()
        if by_pixel and y.requires_grad:  # ReLU's backward pass is ten times slower on a gradient in another layout
            y = with_contiguous_grad(y.movedim(1, -1)).movedim(-1, 1)
    return y.unflatten(1, (n, y.shape[1] // n))


def _channels_last(x: Tensor) -> Tensor:
    """``[B, C, ...]`` with its channels innermost. torch's own method leaves a single channel outermost."""
    if x.shape[1] == 1:
        return x.squeeze(1).contiguous().unsqueeze(-1).movedim(-1, 1)
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _merge_channels(x: Tensor) -> Tensor:
    """``[B, n, C, ...]`` as ``[B, n * C, ...]``. If that takes a copy, it is made channels-last at once."""
    if x.is_cpu and x.ndim > 4 and not is_recording() and x.stride(1) != x.stride(2) * x.shape[2]:
        return x.movedim((1, 2), (-2, -1)).contiguous().flatten(-2).movedim(-1, 1)
    return x.flatten(1, 2)


def _reference(options: str, inputs: routine.Tensors) -> list[Tensor]:
    (x, weight, bias), (down, across, top, left, relu) = inputs, map(int, options.split())
    return [_portable(torch.conv2d, x, weight, bias, 1, bool(relu), stride=(down, across), padding=(top, left))]


routine.ROUTINES["conv"] = routine.Routine(
    lambda _: 1, compiled.allocate, compiled.forward, compiled.backward, _reference
)
