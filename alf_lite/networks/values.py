"""Ready-made networks from an observation to values. See ``EncodingNetwork`` for the common arguments."""

import torch
from torch import nn
from typing_extensions import Unpack

from alf_lite.layers.affine import Initializer
from alf_lite.nest import Nest
from alf_lite.networks.builder import SCALAR, XAVIER_UNIFORM, Builder, NearZero
from alf_lite.networks.containers import Pipeline
from alf_lite.networks.heads import action_count
from alf_lite.networks.options import EncoderOptions, RecurrentOptions, Sizes, with_options
from alf_lite.specs import TensorSpec


class QNetwork(Pipeline):
    """The value of each discrete action: ``[B, maximum - minimum + 1]`` for each leaf of ``action_spec``.

    Args:
        last_kernel_initializer: That of the output layer. The default is ``U(-0.003, 0.003)``.

    >>> from alf_lite import BoundedTensorSpec
    >>> QNetwork(TensorSpec((4,)), BoundedTensorSpec((), "int64", 0, 2), fc_layer_params=[50]).output_spec.shape
    (3,)
    """

    @with_options
    def __init__(
        self,
        input_tensor_spec: Nest,
        action_spec: Nest,
        *,
        last_kernel_initializer: Initializer = None,
        **options: Unpack[EncoderOptions],
    ) -> None:
        net = Builder(input_tensor_spec, options).encode()
        super().__init__(_with_q_values(net, action_spec, last_kernel_initializer), input_tensor_spec, options["name"])


class QRNNNetwork(Pipeline):
    """A ``QNetwork`` with LSTM cells after its encoder. Its state is that of a ``Sequential``.

    Args:
        lstm_hidden_size: The size of the cell, or a list of sizes for several.
        value_fc_layer_params: The sizes of the hidden FCs after the cells.
    """

    @with_options
    def __init__(
        self,
        input_tensor_spec: Nest,
        action_spec: Nest,
        *,
        value_fc_layer_params: Sizes = None,
        last_kernel_initializer: Initializer = None,
        **options: Unpack[RecurrentOptions],
    ) -> None:
        net = Builder(input_tensor_spec, options).encode().recur("value_fc_layer_params", value_fc_layer_params)
        super().__init__(_with_q_values(net, action_spec, last_kernel_initializer), input_tensor_spec, options["name"])


class ValueNetwork(Pipeline):
    """``V(observation)``: ``[B]``, or ``[B, *output_tensor_spec.shape]``.

    >>> ValueNetwork(TensorSpec((4,)), fc_layer_params=[64])(torch.ones(8, 4))[0].shape
    torch.Size([8])
    """

    @with_options
    def __init__(
        self, input_tensor_spec: Nest, *, output_tensor_spec: TensorSpec = SCALAR, **options: Unpack[EncoderOptions]
    ) -> None:
        net = Builder(input_tensor_spec, options, XAVIER_UNIFORM).encode()
        net.project(output_tensor_spec, kernel_initializer=NearZero(0.03))
        super().__init__(net.steps, input_tensor_spec, options["name"])


class ValueRNNNetwork(Pipeline):
    """A ``ValueNetwork`` with LSTM cells after its encoder, as in ``QRNNNetwork``."""

    @with_options
    def __init__(
        self,
        input_tensor_spec: Nest,
        *,
        output_tensor_spec: TensorSpec = SCALAR,
        value_fc_layer_params: Sizes = None,
        **options: Unpack[RecurrentOptions],
    ) -> None:
        net = Builder(input_tensor_spec, options, XAVIER_UNIFORM).encode()
        net.recur("value_fc_layer_params", value_fc_layer_params)
        net.project(output_tensor_spec, kernel_initializer=NearZero(0.03))
        super().__init__(net.steps, input_tensor_spec, options["name"])


def _with_q_values(net: Builder, action_spec: Nest, initializer: Initializer) -> list[nn.Module]:
    def add(part: Builder, spec: TensorSpec) -> None:
        values = TensorSpec((*spec.shape, action_count(spec)), torch.float32)
        part.project(values, kernel_initializer=initializer or NearZero(), bias_init_value=-0.2)

    net.for_each_action(action_spec, add)
    return net.steps
