"""Maps stock ``torch.nn`` modules onto the kernels.

Each function gets an ensemble with one member axis, which has the attributes of the stock module.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite._torch import has_global_hooks
from alf_lite.core.guards import Guard, guard_of
from alf_lite.core.plans import Planner, run_planned
from alf_lite.core.record import WRITES, Writes, member_type, shape_of
from alf_lite.core.registry import (
    FUSERS,
    KERNELS,
    PAIRS,
    STOCK_TYPES,
    fuse_activation,
    fuse_dropout,
    fuse_norm,
    is_patched,
    stock_forwards,
)
from alf_lite.core.stages import Run, run_stages, stages_of, straight_run
from alf_lite.core.values import check_members, map_tensors
from alf_lite.errors import InputError, locate
from alf_lite.foreign.operators import fused
from alf_lite.kernels import norms, recurrent
from alf_lite.kernels.context import check_channels, once
from alf_lite.kernels.conv import conv
from alf_lite.kernels.embedding import embedding
from alf_lite.kernels.linear import Block, chain, linear


def _kernel(names: str) -> Any:
    def register(function: Any) -> Any:
        for kind in (getattr(nn, name) for name in names.split()):
            is_torchs = getattr(kind.forward, "__globals__", {}).get("__name__", "").startswith("torch.")
            KERNELS[kind], STOCK_TYPES[kind] = function, kind.forward if is_torchs else None
        return function

    return register


def _stock_forward(m: Any, x: Tensor) -> Any:
    return m._record.member_type.forward(m, x)


@_kernel("Sequential")
def sequential(m: Any, input: Any) -> Any:
    """The children in turn, whatever the number of member axes."""
    y = run_planned(m, input, prepare_sequential)
    return run_stages(stages_of(list(m._modules.values())), input, _call_step) if y is NotImplemented else y


def prepare_sequential(m: Any, planner: Planner, x: Any) -> tuple[Any, Run]:
    """``_prepare`` for ``nn.Sequential``."""
    y, stages = planner.stages(m, stages_of(list(m._modules.values())), x, _call_step)
    return y, straight_run(stages) or (lambda _, x: run_stages(stages, x, _call_step))


def _call_step(position: int, step: nn.Module, x: Any) -> Any:
    return step(x)


@_kernel("Linear")
def _linear(m: Any, input: Tensor) -> Tensor:
    return linear(input, m.weight, m.bias)


@_kernel("Conv1d Conv2d Conv3d")
def _conv(m: Any, input: Tensor, *, relu: bool = False) -> Tensor:
    dims, padding = len(m.kernel_size), m.padding
    if m.padding_mode != "zeros":
        check_channels(input, m.in_channels, (dims,))
        input = _by_channel(lambda x: F.pad(x, m._reversed_padding_repeated_twice, m.padding_mode), input)
        padding = 0
    function = getattr(torch, f"conv{dims}d")
    return conv(
        function, input, m.weight, m.bias, m.groups, relu, stride=m.stride, padding=padding, dilation=m.dilation
    )


def _conv_and_relu(m: Any, input: Any) -> Tensor:
    try:
        return _conv(m, check_members(input, m.ensemble_shape), relu=True)
    except Exception as error:
        locate(error, m)
        raise


@_kernel("ConvTranspose1d ConvTranspose2d ConvTranspose3d")
def _conv_transpose(m: Any, input: Tensor, output_size: Any = None) -> Any:
    if output_size is not None:
        return NotImplemented
    settings = {name: getattr(m, name) for name in ("stride", "padding", "output_padding", "dilation")}
    return conv(getattr(torch, f"conv_transpose{len(m.kernel_size)}d"), input, m.weight, m.bias, m.groups, **settings)


@_kernel("BatchNorm1d BatchNorm2d BatchNorm3d")
def _batch_norm(m: Any, input: Tensor) -> Tensor:
    dims = int(m._record.member_type.__name__[-2])
    check_channels(input, m.num_features, (0, 1) if dims == 1 else (dims,))
    counting = m.training and m.track_running_stats and m.num_batches_tracked is not None
    momentum = m.momentum
    if momentum is None:
        momentum = 1 / (m.num_batches_tracked + 1).to(m.running_mean.dtype) if counting else 0.0
    mean, variance = (m.running_mean, m.running_var) if counting or not m.training else (None, None)
    y = norms.batch_norm(input, mean, variance, m.weight, m.bias, m.training or m.running_mean is None, momentum, m.eps)
    if counting:
        m.num_batches_tracked.add_(1)
    return y


@_kernel("LayerNorm")
def _layer_norm(m: Any, input: Tensor) -> Tensor:
    return norms.layer_norm(input, m.normalized_shape, m.weight, m.bias, m.eps)


@_kernel("RMSNorm")
def _rms_norm(m: Any, x: Tensor) -> Tensor:
    return norms.rms_norm(x, m.normalized_shape, m.weight, m.eps)


@_kernel("GroupNorm")
def _group_norm(m: Any, input: Tensor) -> Tensor:
    if m.affine or input.ndim < 3 or input.shape[2] % m.num_groups:
        check_channels(input, m.num_channels, None)
    return norms.group_norm(input, m.num_groups, m.weight, m.bias, m.eps)


@_kernel("Embedding")
def _embedding(m: Any, input: Tensor) -> Any:
    if m.max_norm is not None:
        return NotImplemented
    return embedding(input, m.weight, m.padding_idx, m.scale_grad_by_freq)


@_kernel("LSTMCell GRUCell")
def _cell(m: Any, input: Tensor, hx: Any = None) -> Any:
    kind: recurrent.Kind = "lstm" if member_type(m) is nn.LSTMCell else "gru"
    return recurrent.cell(kind, input, hx, m.weight_ih, m.weight_hh, m.bias_ih, m.bias_hh)


@_kernel("LSTM GRU")
def _recurrent(m: Any, input: Any, hx: Any = None) -> Any:
    if m.proj_size or not isinstance(input, Tensor) or (input.ndim == 3 and not m._record.after_batch):
        return NotImplemented
    weights = [getattr(m, name) for name in m._flat_weights_names]
    settings = m.bias, m.num_layers, m.dropout, m.training, m.bidirectional, m.batch_first
    return recurrent.layers(m.mode.lower(), input, hx, weights, *settings)


@_kernel(
    "ReLU ReLU6 LeakyReLU ELU SELU CELU GELU SiLU Mish Tanh Sigmoid Softplus Softsign Hardtanh Hardswish "
    "Hardsigmoid LogSigmoid Hardshrink Softshrink Tanhshrink Threshold RReLU Dropout AlphaDropout"
)
def _elementwise(m: Any, input: Tensor) -> Tensor:
    return _stock_forward(m, input.clone() if vars(m).get("inplace") and not _may_write() else input)


def _may_write() -> bool:
    return not torch.compiler.is_compiling() and WRITES.get() is Writes.ALL


@_kernel("Identity")
def _identity(m: Any, input: Any) -> Any:
    return input


@_kernel("PReLU")
def _prelu(m: Any, input: Tensor) -> Tensor:
    if m.num_parameters > 1:
        check_channels(input, m.num_parameters, None)
    slope = m.weight.view(*m.weight.shape, *[1] * (input.ndim - 3)) if input.ndim > 2 else m.weight[:, 0]
    return torch.where(input > 0, input, input * slope.to(input.dtype))


@_kernel("Softmax LogSoftmax Softmin GLU")
def _along_axis(m: Any, input: Tensor) -> Any:
    if m.dim is None:
        return NotImplemented
    names = {nn.Softmax: F.softmax, nn.LogSoftmax: F.log_softmax, nn.Softmin: F.softmin, nn.GLU: F.glu}
    function: Any = names[m._record.member_type]
    return function(input.transpose(0, 1), _member_major_axis(m.dim, input)).transpose(0, 1)


@_kernel("Flatten")
def _flatten(m: Any, input: Tensor) -> Tensor:
    start, end = (_member_major_axis(dim, input) for dim in (m.start_dim, m.end_dim))
    if start == 1:  # the batch is flattened too
        return input.transpose(0, 1).flatten(start, end).transpose(0, 1)
    return once(lambda x: x.transpose(0, 1).flatten(start, end).transpose(0, 1), input)


@_kernel("Unflatten")
def _unflatten(m: Any, input: Tensor) -> Tensor:
    return input.transpose(0, 1).unflatten(_member_major_axis(m.dim, input), m.unflattened_size).transpose(0, 1)


def _member_major_axis(dim: int, x: Tensor) -> int:
    """A member's axis ``dim`` as an axis of ``[n, B, ...]``."""
    if not 1 - x.ndim <= dim < x.ndim - 1:
        raise InputError(f"dim {dim} is out of range for input {list(x.shape)}, whose axis 1 is the members")
    return dim % (x.ndim - 1) + 1


_POOLS = ("MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool", "LPPool", "Dropout")


@_kernel(" ".join(f"{name}{dims}d" for name in _POOLS for dims in (1, 2, 3)))
def _channelwise(m: Any, input: Tensor) -> Any:
    if input.ndim != int(m._record.member_type.__name__[-2]) + 3:
        return NotImplemented
    return _by_channel(lambda x: _elementwise(m, x), input)


def _by_channel(function: Any, x: Tensor) -> Any:
    """Apply a function that treats each channel alone, with the members as more channels."""
    return map_tensors(lambda y: y.unflatten(1, x.shape[1:3]), function(x.flatten(1, 2)))


class _ViewSequential:
    """Runs the view of an ``nn.Sequential`` by its stages, which it keeps while its steps stay as they are."""

    def __init__(self, view: nn.Sequential) -> None:
        self.view = view
        self.guard: Guard | None = None

    def __call__(self, input: Any) -> Any:
        if is_patched(nn.Sequential):
            return nn.Sequential.forward(self.view, input)
        with _torch.without_function_modes():  # reading the weights' shapes is no business of the mode
            if self.guard is None or not self.guard.holds() or has_global_hooks():
                steps: list[Any] = list(self.view._modules.values())
                nodes = [node for step in steps for node in step.modules()]
                others = self.view._modules.values(), *stock_forwards(nodes)
                self.guard = None if has_global_hooks() else guard_of(nodes, False, others)
                self.stages = stages_of(steps, kernel=chain if any(map(shape_of, steps)) else fused)
        return run_stages(self.stages, input, _call_step)


def _view_encoder(
    m: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    """In inference a plain ``nn.TransformerEncoder`` leaves zeros for padding, but not under a function mode."""
    y = nn.TransformerEncoder.forward(m, src, mask, src_key_padding_mask, is_causal)
    learns = torch.is_grad_enabled() and any(t.requires_grad for t in (src, *m.layers[0].parameters()))
    skips = m.use_nested_tensor and torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled()
    if src_key_padding_mask is None or mask is not None or m.layers[0].training or src.ndim != 3 or learns or not skips:
        return y
    padded, zeros = src_key_padding_mask != 0, y.new_zeros(y.shape[-1])
    if m.mask_check:  # it skips only if all padding is at the end
        padded = padded & (padded[:, 1:] >= padded[:, :-1]).all()
    return torch.where(padded.unsqueeze(-1), zeros if m.norm is None else m.norm(zeros), y)


VIEW_FORWARDS: dict[type, Any] = {
    nn.Sequential: _ViewSequential,
    nn.TransformerEncoder: lambda view: partial(_view_encoder, view),
}
"""Given the view of a stock module, makes what that runs in place of its ``forward``."""


def _fuse_linear(m: Any, blocks: list[Block]) -> bool:
    blocks.append(Block(m.weight, m.bias))
    return True


# The activation modules that fuse, with the settings at which they do.
_ACTIVATIONS: dict[type, tuple[str, dict[str, Any]]] = {
    nn.Identity: ("identity", {}),
    nn.ReLU: ("relu", {}),
    nn.Tanh: ("tanh", {}),
    nn.Sigmoid: ("sigmoid", {}),
    nn.SiLU: ("silu", {}),
    nn.Mish: ("mish", {}),
    nn.ELU: ("elu", {"alpha": 1.0}),
    nn.GELU: ("gelu", {"approximate": "none"}),
    nn.LeakyReLU: ("leaky_relu", {"negative_slope": 0.01}),
}


def _fuse_activation(m: Any, blocks: list[Block]) -> bool:
    name, settings = _ACTIVATIONS[member_type(m)]
    return all(getattr(m, key) == value for key, value in settings.items()) and fuse_activation(name, blocks)


FUSERS.update(dict.fromkeys(_ACTIVATIONS, _fuse_activation))
FUSERS[nn.Linear] = _fuse_linear
FUSERS[nn.LayerNorm] = lambda m, blocks: fuse_norm(blocks, m.normalized_shape, m.weight, m.bias, m.eps, False)
FUSERS[nn.RMSNorm] = lambda m, blocks: fuse_norm(blocks, m.normalized_shape, m.weight, None, m.eps, True)
FUSERS[nn.Dropout] = lambda m, blocks: fuse_dropout(blocks, m.p) if m.training and m.p else len(blocks) > 0
PAIRS[nn.Conv2d, nn.ReLU] = _conv_and_relu
