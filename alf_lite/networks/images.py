"""Ready-made networks from images to features, and back."""

import torch

from alf_lite.errors import check_bool, check_int
from alf_lite.layers import Conv2D, ConvTranspose2D
from alf_lite.layers.activation import Activation, as_activation
from alf_lite.layers.affine import Initializer
from alf_lite.layers.conv import Size2D, as_pair
from alf_lite.networks.builder import Builder, conv_params, vector_spec
from alf_lite.networks.containers import Pipeline
from alf_lite.networks.options import ConvParams, Sizes
from alf_lite.specs import TensorSpec


class ImageEncodingNetwork(Pipeline):
    """A stack of convolutions on ``[B, input_channels, H, W]``.

    Args:
        input_channels: The number of channels.
        input_size: The side of the image, or ``(H, W)``.
        conv_layer_params: ``(filters, kernel, stride[, padding])`` for each convolution.
        same_padding: Whether every padding is ``(kernel - 1) // 2``, in place of those that are given.
        activation: That of every layer.
        kernel_initializer: Fills one member's weight in every layer.
        flatten_output: Whether to give the output one feature axis.
        name: The network's name.

    >>> ImageEncodingNetwork(3, 16, [(8, 3, 2)], same_padding=True).output_spec.shape
    (8, 8, 8)
    """

    def __init__(
        self,
        input_channels: int,
        input_size: Size2D,
        conv_layer_params: ConvParams,
        *,
        same_padding: bool = False,
        activation: Activation = torch.relu,
        kernel_initializer: Initializer = None,
        flatten_output: bool = False,
        name: str | None = None,
    ) -> None:
        shape = check_int("input_channels", input_channels), *as_pair("input_size", input_size)
        net = Builder(TensorSpec(shape, torch.float32), {"activation": activation}, kernel_initializer)
        for params in _layers("conv_layer_params", conv_layer_params, same_padding):
            net.convolve(Conv2D, params, net.activation())
        if check_bool("flatten_output", flatten_output):
            net.flatten()
        super().__init__(net.steps, net.input_spec, name)


class ImageDecodingNetwork(Pipeline):
    """FCs from ``[B, input_size]`` to a small image, then transposed convolutions that enlarge it.

    Args:
        input_size: The number of features.
        transconv_layer_params: ``(filters, kernel, stride[, padding])`` for each transposed convolution.
        start_decoding_size: The side of the small image, or ``(H, W)``.
        start_decoding_channels: Its channels.
        same_padding: Whether every padding is ``(kernel - 1) // 2``, in place of those that are given.
        preprocess_fc_layer_params: The sizes of FCs before the one that gives the small image.
        activation: That of every layer but the last.
        kernel_initializer: Fills one member's weight in every layer.
        output_activation: That of the last layer.
        name: The network's name.

    >>> ImageDecodingNetwork(10, [(16, 4, 2, 1), (3, 4, 2, 1)], 4, 32).output_spec.shape
    (3, 16, 16)
    """

    def __init__(
        self,
        input_size: int,
        transconv_layer_params: ConvParams,
        start_decoding_size: Size2D,
        start_decoding_channels: int,
        *,
        same_padding: bool = False,
        preprocess_fc_layer_params: Sizes = None,
        activation: Activation = torch.relu,
        kernel_initializer: Initializer = None,
        output_activation: Activation = torch.tanh,
        name: str | None = None,
    ) -> None:
        features = vector_spec(input_size)
        channels = check_int("start_decoding_channels", start_decoding_channels)
        start = TensorSpec((channels, *as_pair("start_decoding_size", start_decoding_size)), torch.float32)
        *hidden, last = _layers("transconv_layer_params", transconv_layer_params, same_padding)
        net = Builder(features, {"activation": activation}, kernel_initializer)
        net.hidden("preprocess_fc_layer_params", preprocess_fc_layer_params)
        net.project(start, activation=net.activation(), kernel_initializer=kernel_initializer)
        for params in hidden:
            net.convolve(ConvTranspose2D, params, net.activation())
        net.convolve(ConvTranspose2D, last, as_activation(output_activation, "output_activation"))
        super().__init__(net.steps, features, name)


def _layers(argument: str, params: ConvParams, same_padding: bool) -> list[tuple[Size2D, ...]]:
    layers = conv_params(argument, params)
    if not layers:
        raise ValueError(f"{argument} must hold at least one layer, got {params!r}")
    if check_bool("same_padding", same_padding):
        return [(*layer[:3], [(size - 1) // 2 for size in as_pair("kernel_size", layer[1])]) for layer in layers]
    return layers
