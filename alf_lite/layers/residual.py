"""The residual blocks of a ResNet, on ``[B, C, H, W]``."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from alf_lite.core.layer import Layer, unbound
from alf_lite.errors import check_bool, check_constructor, check_int
from alf_lite.layers.activation import Activation, activate, as_activation
from alf_lite.layers.containers import Sequential
from alf_lite.layers.conv import Conv2D, ConvTranspose2D, Size2D, as_pair


class _Residual(Layer):
    """``activation(core(x) + shortcut(x))``. ``layers`` has the filters, kernel and stride of each convolution."""

    def __init__(
        self,
        in_channels: int,
        layers: Sequence[tuple[int, Size2D, Size2D]],
        stride: Size2D,
        transpose: bool,
        activation: Activation,
        with_batch_normalization: bool,
        bn_ctor: Callable[[int], nn.Module],
    ) -> None:
        def convolution(channels: int, filters: int, kernel_size: Size2D, stride: Size2D) -> list[nn.Module]:
            kernel, strides = as_pair("kernel_size", kernel_size), as_pair("stride", stride)
            if not all(size % 2 for size in kernel):
                raise ValueError(f"kernel_size must be odd, so that the two paths agree in size; got {kernel_size}")
            extra = {"output_padding": [step - 1 for step in strides]} if transpose else {}
            layer = unbound(ConvTranspose2D if transpose else Conv2D)(
                *(channels, filters, kernel, None, strides, [size // 2 for size in kernel]),
                use_bias=not with_batch_normalization,
                kernel_initializer=nn.init.kaiming_normal_,
                **extra,
            )
            return [layer, bn_ctor(filters)] if with_batch_normalization else [layer]

        super().__init__()
        check_bool("transpose", transpose)
        check_bool("with_batch_normalization", with_batch_normalization)
        check_constructor("bn_ctor", bn_ctor)
        function, channels = as_activation(activation), in_channels
        steps: list[Callable[[Tensor], Tensor]] = []
        for filters, kernel_size, step in layers:
            steps += [*convolution(channels, filters, kernel_size, step), function]
            channels = filters
        self.core = unbound(Sequential)(*steps[:-1])
        keeps_shape = channels == in_channels and as_pair("stride", stride) == (1, 1)
        self.shortcut = None if keeps_shape else unbound(Sequential)(*convolution(in_channels, channels, 1, stride))
        self.activation = function

    def _compute(self, x: Tensor) -> Tensor:
        return activate(self.activation, self.core(x) + (x if self.shortcut is None else self.shortcut(x)))


class ResidueBlock(_Residual):
    """The two convolutions of ResNet-18, added to the input, or to a 1x1 convolution of it if the shape changes.

    Args:
        in_channels: The number of input channels.
        channels: The number of filters in both convolutions.
        kernel_size: An odd size, or a pair of them.
        stride: That of the first convolution.
        transpose: Whether the convolutions are transposed, so that the image grows by ``stride``.
        activation: That between the convolutions and after the sum.
        with_batch_normalization: Whether a norm follows each convolution, in place of its bias.
        bn_ctor: Builds that norm from its number of channels.

    >>> ResidueBlock(4, 8, 3, 2)(torch.ones(5, 4, 10, 10)).shape
    torch.Size([5, 8, 5, 5])
    """

    def __init__(
        self,
        in_channels: int,
        channels: int,
        kernel_size: Size2D,
        stride: Size2D,
        transpose: bool = False,
        activation: Activation = torch.relu,
        with_batch_normalization: bool = True,
        *,
        bn_ctor: Callable[[int], nn.Module] = nn.BatchNorm2d,
    ) -> None:
        layers = [(check_int("channels", channels), kernel_size, step) for step in (stride, 1)]
        super().__init__(in_channels, layers, stride, transpose, activation, with_batch_normalization, bn_ctor)


class BottleneckBlock(_Residual):
    """The block of ResNet-50: convolutions of size 1, ``kernel_size`` and 1, with ReLU. See ``ResidueBlock``.

    Args:
        filters: The number of filters in each of the three.
        v1_5: Whether the middle convolution has the stride, rather than the first.
    """

    def __init__(
        self,
        in_channels: int,
        kernel_size: Size2D,
        filters: Sequence[int],
        stride: Size2D,
        transpose: bool = False,
        v1_5: bool = True,
        with_batch_normalization: bool = True,
        *,
        bn_ctor: Callable[[int], nn.Module] = nn.BatchNorm2d,
    ) -> None:
        if not isinstance(filters, (list, tuple)) or len(filters) != 3:
            raise ValueError(f"filters must be three sizes, such as (64, 64, 256); got {filters!r}")
        sizes = [check_int("each of filters", size) for size in filters]
        strides = (1, stride, 1) if check_bool("v1_5", v1_5) else (stride, 1, 1)
        layers = list(zip(sizes, (1, kernel_size, 1), strides, strict=True))
        super().__init__(in_channels, layers, stride, transpose, torch.relu, with_batch_normalization, bn_ctor)
