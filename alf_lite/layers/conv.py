"""Convolutional layers."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alf_lite.errors import check_bool, check_int
from alf_lite.kernels.activations import name_of
from alf_lite.kernels.context import check_channels
from alf_lite.kernels.conv import conv
from alf_lite.layers.activation import Activation, activate
from alf_lite.layers.affine import Affine, Initializer

Size2D: TypeAlias = int | Sequence[int]


class _Convolution(Affine):
    _function: Callable[..., Tensor]
    _options: dict[str, tuple[int, ...]]

    def _lay_out(
        self, channels: tuple[int, int], kernel_size: tuple[int, ...], use_bias: bool | None, use_bn: bool, use_ln: bool
    ) -> tuple[tuple[int, ...], int | None]:
        """Set the sizes and the norms. Returns the shape of the weight and the size of the bias."""
        self.in_channels = check_int("in_channels", channels[0])
        self.out_channels = size = check_int("out_channels", channels[1])
        self.kernel_size = kernel_size
        self.ln = nn.GroupNorm(1, size) if check_bool("use_ln", use_ln) else None
        batch_norm = nn.BatchNorm1d if len(kernel_size) == 1 else nn.BatchNorm2d
        self.bn = batch_norm(size) if check_bool("use_bn", use_bn) else None
        shape = self._outputs_first(torch.empty(size, self.in_channels, *kernel_size, device="meta")).shape
        return shape, size if (not use_bn if use_bias is None else check_bool("use_bias", use_bias)) else None

    def _compute(self, x: Tensor) -> Tensor:
        if self.ensemble_shape:
            relu = self.ln is None and self.bn is None and name_of(self.activation) == "relu"
            y = conv(self._function, x, self.weight, self.bias, groups=1, relu=relu, **self._options)
            if relu:
                return y
        else:
            check_channels(x, self.in_channels, (len(self.kernel_size),), leading=1)
            y = self._function(x, self.weight, self.bias, **self._options)
        for norm in (self.ln, self.bn):
            y = y if norm is None else norm(y)
        return activate(self.activation, y)

    def _settings(self) -> str:
        options = [f"{name}={value}" for name, value in self._options.items()]
        return self._describe(self.in_channels, self.out_channels, self.kernel_size, *options)


class Conv2D(_Convolution):
    """A convolution, layer norm, batch norm and activation, in that order, on ``[B, C, H, W]``.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of filters.
        kernel_size: A size, or one for the height and one for the width.
        activation: A function or a module.
        strides: A step, or a pair of them.
        padding: The zeros on each side, or a pair.
        use_bias: Whether to add a bias. ``None`` means "unless ``use_bn``".
        use_bn: Whether to apply batch norm.
        use_ln: Whether to normalise over C, H and W together, with a scale and offset for each channel.
        kernel_initializer: Fills one member's weight. The default is ``variance_scaling_init``.
        kernel_init_gain: A factor on the standard deviation of the default.
        bias_init_value: The initial bias.

    >>> Conv2D(4, 16, 3).make_parallel(5)(torch.ones(8, 5, 4, 10, 10)).shape
    torch.Size([8, 5, 16, 8, 8])
    """

    _function = staticmethod(torch.conv2d)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2D,
        activation: Activation = torch.relu,
        strides: Size2D = 1,
        padding: Size2D = 0,
        use_bias: bool | None = None,
        use_bn: bool = False,
        use_ln: bool = False,
        *,
        kernel_initializer: Initializer = None,
        kernel_init_gain: float = 1.0,
        bias_init_value: float = 0.0,
    ) -> None:
        super().__init__()
        self._options = {"stride": as_pair("strides", strides), "padding": as_pair("padding", padding, 0)}
        kernel = as_pair("kernel_size", kernel_size)
        shapes = self._lay_out((in_channels, out_channels), kernel, use_bias, use_bn, use_ln)
        self._build(*shapes, activation, kernel_initializer, kernel_init_gain, bias_init_value)


class ConvTranspose2D(_Convolution):
    """A transposed convolution, with the arguments of ``Conv2D``. ``weight`` is ``[in, out, *kernel]``.

    Args:
        output_padding: What to add to one side of the output, or a pair.

    >>> ConvTranspose2D(4, 2, 3, strides=2)(torch.ones(8, 4, 5, 5)).shape
    torch.Size([8, 2, 11, 11])
    """

    _function = staticmethod(torch.conv_transpose2d)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2D,
        activation: Activation = torch.relu,
        strides: Size2D = 1,
        padding: Size2D = 0,
        output_padding: Size2D = 0,
        use_bias: bool | None = None,
        use_bn: bool = False,
        use_ln: bool = False,
        *,
        kernel_initializer: Initializer = None,
        kernel_init_gain: float = 1.0,
        bias_init_value: float = 0.0,
    ) -> None:
        super().__init__()
        self._options = {
            "stride": as_pair("strides", strides),
            "padding": as_pair("padding", padding, 0),
            "output_padding": as_pair("output_padding", output_padding, 0),
        }
        kernel = as_pair("kernel_size", kernel_size)
        shapes = self._lay_out((in_channels, out_channels), kernel, use_bias, use_bn, use_ln)
        self._build(*shapes, activation, kernel_initializer, kernel_init_gain, bias_init_value)

    def _outputs_first(self, weight: Tensor) -> Tensor:
        return weight.transpose(0, 1)


class CausalConv1D(_Convolution):
    """A convolution along the last axis of ``[B, C, L]`` that keeps its length, and in which no step sees a later one.

    The arguments that are not listed are those of ``Conv2D``. In training, ``use_bn`` takes statistics over all steps.

    Args:
        dilation: The distance between the steps that a filter reads.
        hide_current: Whether a step sees only the earlier ones, and not itself.

    >>> layer = CausalConv1D(1, 1, 2, kernel_initializer=nn.init.ones_)
    >>> layer(torch.tensor([[[1.0, 2.0, 3.0]]])).tolist()
    [[[1.0, 3.0, 5.0]]]
    """

    _function = staticmethod(torch.conv1d)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        dilation: int = 1,
        hide_current: bool = False,
        activation: Activation = torch.relu,
        use_bias: bool | None = None,
        use_bn: bool = False,
        *,
        kernel_initializer: Initializer = None,
        kernel_init_gain: float = 1.0,
        bias_init_value: float = 0.0,
    ) -> None:
        super().__init__()
        self._options = {"dilation": (check_int("dilation", dilation),)}
        kernel, shift = check_int("kernel_size", kernel_size), int(check_bool("hide_current", hide_current))
        self._padding = (kernel - 1) * dilation + shift, -shift
        shapes = self._lay_out((in_channels, out_channels), (kernel,), use_bias, use_bn, False)
        self._build(*shapes, activation, kernel_initializer, kernel_init_gain, bias_init_value)

    def _compute(self, x: Tensor) -> Tensor:
        check_channels(x, self.in_channels, (1,), leading=1 + len(self.ensemble_shape))
        return super()._compute(F.pad(x, self._padding))


def as_pair(name: str, value: Size2D, minimum: int = 1) -> tuple[int, ...]:
    """A setting for the height and the width, from one integer or two."""
    values = value if isinstance(value, (list, tuple)) else (value, value)
    if len(values) != 2:
        raise ValueError(f"{name} must be an integer or a pair of them, got {value!r}")
    return tuple(check_int(name, size, minimum) for size in values)
