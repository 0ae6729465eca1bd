"""Ready-made networks that turn an input into features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from alf_lite.errors import InputError, check_int
from alf_lite.layers.activation import Activation, as_activation
from alf_lite.nest import Nest
from alf_lite.networks.builder import Builder, single_spec
from alf_lite.networks.containers import Pipeline
from alf_lite.networks.network import Network
from alf_lite.networks.options import ConvParams, FeatureOptions, Sizes, with_options
from alf_lite.specs import BoundedTensorSpec, TensorSpec


class EncodingNetwork(Pipeline):
    """Preprocesses, combines, convolves, flattens, applies FCs and a last layer, and reshapes; each is optional.

    The arguments from ``input_preprocessors`` to ``fc_layer_params``, and from ``activation`` to ``dropout``,
    mean the same in all the ready-made networks.

    Args:
        input_tensor_spec: A nest of specs for the input.
        input_preprocessors: A nest of modules or functions for the parts of the input. None passes one through.
        preprocessing_combiner: Turns a nest into one tensor, such as ``NestConcat()``.
        conv_layer_params: ``(filters, kernel, stride[, padding])`` for each convolution, on ``(C, H, W)``.
        fc_layer_params: The sizes of the hidden FCs.
        activation: That of the convolutions and hidden FCs.
        kernel_initializer: Fills one member's weight in those layers.
        use_fc_bn: Whether the hidden FCs have batch norm.
        use_fc_ln: Whether they have layer norm.
        dropout: Their dropout, before the norm.
        last_layer_size: The size of a last FC, which has no norm or dropout.
        last_activation: Its activation. The default is none.
        last_kernel_initializer: Its initialiser. The default is ``kernel_initializer``.
        output_tensor_spec: The shape to give the output.
        name: The network's name.

    >>> EncodingNetwork(TensorSpec((4, 10, 10)), conv_layer_params=[(8, 3, 1)], fc_layer_params=[32]).output_spec
    TensorSpec(shape=(32,), dtype=torch.float32)
    """

    @with_options
    def __init__(
        self, input_tensor_spec: Nest, *, fc_layer_params: Sizes = None, **options: Unpack[FeatureOptions]
    ) -> None:
        net = Builder(input_tensor_spec, options).encode().hidden("fc_layer_params", fc_layer_params)
        if options["conv_layer_params"]:
            net.flatten()
        super().__init__(_finish(net, options), input_tensor_spec, options["name"])


class LSTMEncodingNetwork(Pipeline):
    """An ``EncodingNetwork`` with LSTM cells between two stacks of FCs. Its state is that of a ``Sequential``.

    Args:
        pre_fc_layer_params: The sizes of the FCs before the cells.
        hidden_size: The size of the cell, or a list of sizes for several.
        post_fc_layer_params: The sizes of the FCs after them.

    >>> LSTMEncodingNetwork(TensorSpec((4,)), hidden_size=16).unroll(torch.ones(20, 8, 4))[0].shape
    torch.Size([20, 8, 16])
    """

    @with_options
    def __init__(
        self,
        input_tensor_spec: Nest,
        *,
        pre_fc_layer_params: Sizes = None,
        hidden_size: int | Sequence[int] = 100,
        post_fc_layer_params: Sizes = None,
        **options: Unpack[FeatureOptions],
    ) -> None:
        net = Builder(input_tensor_spec, options).encode().hidden("pre_fc_layer_params", pre_fc_layer_params)
        net.lstm("hidden_size", hidden_size).hidden("post_fc_layer_params", post_fc_layer_params)
        super().__init__(_finish(net, options), input_tensor_spec, options["name"])


class EmbeddingPreprocessor(Network):
    """Turns an input into vectors of ``embedding_dim``, so that it can be combined with others.

    Integers look up a learned vector each, ``[B, ...]`` to ``[B, ..., embedding_dim]``, which starts as standard
    normal. A continuous input or an image goes through an ``EncodingNetwork`` to ``[B, embedding_dim]``.

    Args:
        input_tensor_spec: A continuous spec, or a ``BoundedTensorSpec`` of integers.
        embedding_dim: The size of the vectors.
        name: The network's name.
        conv_layer_params: As in ``EncodingNetwork``. This and the rest are for a continuous input.
        fc_layer_params: The sizes of the hidden FCs.
        activation: That of the convolutions and hidden FCs.
        last_activation: That of the last layer.

    >>> EmbeddingPreprocessor(BoundedTensorSpec((), "int64", 1, 5), 8).output_spec.shape
    (8,)
    """

    _parts = ("embedding",)

    def __init__(
        self,
        input_tensor_spec: TensorSpec,
        embedding_dim: int,
        name: str | None = None,
        *,
        conv_layer_params: ConvParams = None,
        fc_layer_params: Sizes = None,
        activation: Activation = torch.relu,
        last_activation: Activation = None,
    ) -> None:
        spec, size = single_spec("input_tensor_spec", input_tensor_spec), check_int("embedding_dim", embedding_dim)
        super().__init__(spec, name=name)
        self._first: int | None = None
        if spec.is_continuous:
            layers = {"conv_layer_params": conv_layer_params, "fc_layer_params": fc_layer_params}
            net = Builder(spec, {**layers, "activation": activation}).encode()
            net.fc(size, as_activation(last_activation, "last_activation"))
            self.embedding = net.module()
        elif not isinstance(spec, BoundedTensorSpec):
            raise TypeError(f"input_tensor_spec must be continuous or a BoundedTensorSpec of integers, got {spec!r}")
        elif conv_layer_params or fc_layer_params or last_activation is not None:
            raise ValueError(
                f"conv_layer_params, fc_layer_params and last_activation are for a continuous input, got {spec}; "
                "for an image of bytes, put a Cast in front"
            )
        else:
            self._first = int(spec.minimum.min())
            self.embedding = nn.Embedding(int(spec.maximum.max()) - self._first + 1, size)

    def _step(self, x: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        if self._first is None:
            return self.embedding(x)
        if x.is_floating_point():
            raise InputError(f"expected integers, got {x.dtype}")
        return self.embedding(x.long() - self._first), ()


def _finish(net: Builder, options: FeatureOptions) -> list[nn.Module]:
    """The steps of ``net``, with the last layer and the output's shape where they are asked for."""
    size, activation = options["last_layer_size"], options["last_activation"]
    if size is not None:
        size, activation = check_int("last_layer_size", size), as_activation(activation, "last_activation")
        net.fc(size, activation, kernel_initializer=options["last_kernel_initializer"] or net.initializer)
    elif activation is not None:
        raise ValueError("last_activation needs a last layer; pass last_layer_size too")
    if options["output_tensor_spec"] is not None:
        net.reshape(options["output_tensor_spec"])
    return net.steps
