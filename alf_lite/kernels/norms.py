"""Batch, layer, RMS and group normalisation."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from alf_lite.kernels import routine
from alf_lite.kernels.context import check_features, is_eager, is_tunable
from alf_lite.kernels.cpu import batch_norm as over_rows
from alf_lite.kernels.cpu import loading, norm
from alf_lite.kernels.shapes import check_weight


def layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """``F.layer_norm`` for each member."""
    check_features(x, tuple(shape))
    h, size = x.transpose(0, 1), math.prod(shape)
    weight, bias = _aligned("weight", weight, x, shape), _aligned("bias", bias, x, shape)
    fits = weight is not None and bias is not None and is_tunable(x, weight, bias) and size >= loading.LANES
    if not (fits and x.numel() > 0 and loading.ready(norm.KERNELS)):
        return scale_and_shift(F.layer_norm(h, shape, eps=eps), weight, bias).transpose(0, 1)
    inputs = [h.reshape(h.shape[0], -1, size), *[t.flatten(1) for t in (weight, bias) if t is not None]]
    return routine.run("layer norm", routine.option(eps), inputs)[0].view(h.shape).transpose(0, 1)


def _reference(eps: str, inputs: routine.Tensors) -> list[Tensor]:
    h, weight, bias = inputs
    return [scale_and_shift(F.layer_norm(h, h.shape[2:], eps=float(eps)), weight.unsqueeze(1), bias.unsqueeze(1))]


def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Tensor:
    """``F.rms_norm`` for each member."""
    check_features(x, tuple(shape))
    normal = F.rms_norm(x.transpose(0, 1), list(shape), eps=eps)
    return scale_and_shift(normal, _aligned("weight", weight, x, shape), None).transpose(0, 1)


def scale_and_shift(h: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """``h * weight + bias`` in the dtype of ``h``, as under autocast the weights stay in float32."""
    if weight is None:
        y = h if bias is None else h + bias
    else:
        y = h * weight if bias is None else torch.addcmul(bias, h, weight)
    return y if y.dtype == h.dtype else y.to(h.dtype)


def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """``F.group_norm`` for each member."""
    # torch's channels-last kernel finds the variance in a way that loses digits when the mean is large.
    weight, bias = _flat("weight", weight, x), _flat("bias", bias, x)
    y = F.group_norm(x.flatten(1, 2).contiguous(), groups * x.shape[1], weight, bias, eps)
    return y.unflatten(1, x.shape[1:3])


def batch_norm(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """``F.batch_norm`` for each member. ``momentum`` may be ``[n]``, one for each."""
    running = seen = [_flat("running_mean", mean, x), _flat("running_var", variance, x)]
    weight, bias = _flat("weight", weight, x), _flat("bias", bias, x)
    if isinstance(momentum, Tensor):
        seen = [None if t is None else t.clone() for t in running]  # an empty batch leaves these as they are
    rate = 1.0 if isinstance(momentum, Tensor) else momentum
    y = F.batch_norm(x.flatten(1, 2).contiguous(), seen[0], seen[1], weight, bias, training, rate, eps)
    if isinstance(momentum, Tensor):
        for old, new in zip((mean, variance), seen, strict=True):
            if old is not None and new is not None:
                old.lerp_(new.view_as(old), momentum.unsqueeze(1).to(old.dtype))
    return y.unflatten(1, x.shape[1:3])


def batch_statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Callable[[Tensor, Tensor], Tensor]]:
    """The mean and the biased variance of ``[rows, ..., d]`` over its rows, without gradients, and a function.

    That takes a gain and an offset, which may depend on the two, and finishes batch norm with them.
    """
    fits = is_eager() and is_tunable(x) and x.numel() > 0 and x.ndim == 3 and x.shape[2] >= loading.LANES
    if not (fits and loading.ready(over_rows.KERNELS)):
        return _batch_statistics(x, eps)
    mean, variance = over_rows.moments(x.detach())

    def finish(gain: Tensor, offset: Tensor) -> Tensor:
        if not is_tunable(gain, offset):
            return _batch_statistics(x, eps)[2](gain, offset)
        return routine.run("batch norm", routine.option(eps), [x, mean, variance, gain, offset])[0]

    return mean, variance, finish


def _batch_statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Callable[[Tensor, Tensor], Tensor]]:
    mean = x.mean(0)
    centred = x - mean
    variance = centred.square().mean(0)

    def finish(gain: Tensor, offset: Tensor) -> Tensor:
        return torch.addcmul(offset, centred, gain * (variance + eps).rsqrt())

    return mean.detach(), variance.detach(), finish


def _batch_reference(eps: str, inputs: routine.Tensors) -> list[Tensor]:
    return [_batch_statistics(inputs[0], float(eps))[2](*inputs[3:])]


def _aligned(name: str, weight: Tensor | None, x: Tensor, shape: Sequence[int]) -> Tensor | None:
    """Each member's weight, ready for the last axes of ``x`` once its members come first."""
    check_weight(name, weight, (x.shape[1], *shape))
    return None if weight is None else weight.view(x.shape[1], *[1] * (x.ndim - weight.ndim), *shape)


def _flat(name: str, tensor: Tensor | None, x: Tensor) -> Tensor | None:
    check_weight(name, tensor, tuple(x.shape[1:3]))
    return None if tensor is None else tensor.view(-1)


routine.ROUTINES["layer norm"] = routine.Routine(lambda _: 1, norm.allocate, norm.forward, norm.backward, _reference)
routine.ROUTINES["batch norm"] = routine.Routine(
    lambda _: 1, over_rows.allocate, over_rows.forward, over_rows.backward, _batch_reference
)
