"""Ready-made networks that turn an input into features."""

from collections.abc import Sequence

from torch import Tensor, nn
from typing_extensions import Unpack

from alf_lite.errors import InputError, check_int
from alf_lite.nest import Nest
from alf_lite.networks.builder import Builder
from alf_lite.networks.containers import Pipeline
from alf_lite.networks.network import Network
from alf_lite.networks.options import FeatureOptions, Sizes, with_options
from alf_lite.specs import BoundedTensorSpec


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

    >>> from alf_lite import TensorSpec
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

    >>> import torch
    >>> from alf_lite import TensorSpec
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
    """A learned vector for each value of a discrete input: ``[B, ...]`` to ``[B, ..., embedding_dim]``.

    Args:
        input_tensor_spec: A ``BoundedTensorSpec`` of integers.
        embedding_dim: The size of the vectors, which start as standard normal.
        name: The network's name.

    >>> EmbeddingPreprocessor(BoundedTensorSpec((), "int64", 1, 5), 8).output_spec.shape
    (8,)
    """

    _parts = ("embedding",)

    def __init__(self, input_tensor_spec: BoundedTensorSpec, embedding_dim: int, name: str | None = None) -> None:
        super().__init__(input_tensor_spec, name=name)
        if not (isinstance(input_tensor_spec, BoundedTensorSpec) and input_tensor_spec.is_discrete):
            raise TypeError(f"input_tensor_spec must be a BoundedTensorSpec of integers, got {input_tensor_spec!r}")
        self._first = int(input_tensor_spec.minimum.min())
        count = int(input_tensor_spec.maximum.max()) - self._first + 1
        self.embedding = nn.Embedding(count, check_int("embedding_dim", embedding_dim))

    def _step(self, x: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        if x.is_floating_point():
            raise InputError(f"expected integers, got {x.dtype}")
        return self.embedding(x.long() - self._first), ()


def _finish(net: Builder, options: FeatureOptions) -> list[nn.Module]:
    """The steps of ``net``, with the last layer and the output's shape where they are asked for."""
    size, activation = options["last_layer_size"], options["last_activation"]
    if size is not None:
        initializer = options["last_kernel_initializer"] or net.initializer
        net.fc(check_int("last_layer_size", size), activation, kernel_initializer=initializer)
    elif activation is not None:
        raise ValueError("last_activation needs a last layer; pass last_layer_size too")
    if options["output_tensor_spec"] is not None:
        net.reshape(options["output_tensor_spec"])
    return net.steps
