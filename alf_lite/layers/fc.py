"""The fully connected layer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.core.registry import FUSERS, fuse, fuse_activation
from alf_lite.errors import check_bool, check_float, check_int
from alf_lite.initializers import identity
from alf_lite.kernels.activations import name_of
from alf_lite.kernels.linear import Block, chain, linear
from alf_lite.layers.activation import Activation, activate
from alf_lite.layers.affine import Affine, Initializer, check_initializer, fill
from alf_lite.specs import TensorSpec


class FC(Affine):
    """A fully connected layer: linear, dropout, layer norm, batch norm and activation, in that order.

    Maps ``[B, ..., input_size]`` to ``[B, ..., output_size]``. ``weight`` is ``[output_size, input_size]``.

    Args:
        input_size: The number of input features.
        output_size: The number of output features.
        activation: A function or a module.
        use_bias: Whether to add a bias. There is none with ``use_bn``.
        use_bn: Whether to apply batch norm.
        use_ln: Whether to apply layer norm.
        kernel_initializer: Fills one member's weight. The default is ``variance_scaling_init``.
        kernel_init_gain: A factor on the standard deviation of the default.
        bias_init_value: The initial bias.
        bias_initializer: Fills one member's bias, in place of ``bias_init_value``.
        use_torch_init: Initialise the weight and bias as ``nn.Linear`` does, unless an initialiser is given.
        dropout: The probability of dropping an output in training.

    >>> FC(4, 16, torch.relu).make_parallel(3)(torch.ones(8, 3, 4)).shape
    torch.Size([8, 3, 16])
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        activation: Activation = identity,
        use_bias: bool = True,
        use_bn: bool = False,
        use_ln: bool = False,
        *,
        kernel_initializer: Initializer = None,
        kernel_init_gain: float = 1.0,
        bias_init_value: float = 0.0,
        bias_initializer: Initializer = None,
        use_torch_init: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_initializer("bias_initializer", bias_initializer)
        switches = {"use_bias": use_bias, "use_bn": use_bn, "use_ln": use_ln, "use_torch_init": use_torch_init}
        for name, value in switches.items():
            check_bool(name, value)
        check_float("dropout", dropout, 0, 1)
        self.input_size = check_int("input_size", input_size)
        self.output_size = size = check_int("output_size", output_size)
        self.dropout = nn.Dropout(dropout) if dropout else None
        self.ln = nn.LayerNorm(size) if use_ln else None
        self.bn = nn.BatchNorm1d(size) if use_bn else None
        self._bias_initializer = bias_initializer
        self._torch_bound = 1 / math.sqrt(self.input_size) if use_torch_init else None
        bias_size = size if use_bias and not use_bn else None
        self._build(
            (size, self.input_size), bias_size, activation, kernel_initializer, kernel_init_gain, bias_init_value
        )

    @property
    def input_tensor_spec(self) -> TensorSpec:
        """The spec of the input, from which a ``Sequential`` infers its own."""
        return TensorSpec((*self.ensemble_shape, self.input_size), torch.float32)

    def _initialise_weight(self, weight: Tensor) -> None:
        if self._torch_bound and self._kernel_initializer is None:
            weight.uniform_(-self._torch_bound, self._torch_bound)
        else:
            super()._initialise_weight(weight)

    def _initialise_bias(self, bias: Tensor) -> None:
        if self._bias_initializer is not None:
            fill("bias_initializer", self._bias_initializer, bias)
        elif self._torch_bound:
            bias.uniform_(-self._torch_bound, self._torch_bound)
        else:
            super()._initialise_bias(bias)

    def _fuse(self, blocks: list[Block]) -> bool:
        """Add this layer to a chain, if all of it fuses."""
        weights: dict[str, Any] = self._parameters
        if "weight" not in weights or "bias" not in weights:  # a hook computes it, as in spectral_norm and prune
            return False
        own = [Block(weights["weight"], weights["bias"])]
        for child in self._modules.values():
            if child is None or not fuse(child, own):
                return False
        if "activation" in self._modules or fuse_activation(name_of(self.activation), own):
            blocks += own
            return True
        return False

    def _compute(self, x: Tensor) -> Tensor:
        blocks: list[Block] = []
        if type(self) is FC and self._fuse(blocks):
            return chain(x, blocks)
        y = linear(x, self.weight, self.bias)
        if self.dropout is not None:
            y = self.dropout(y)
        if self.ln is not None:
            y = self.ln(y)
        if self.bn is not None:
            middle = 1 + len(self.ensemble_shape)
            y = self.bn(y) if y.ndim <= middle + 1 else self.bn(y.flatten(middle, -2).mT).mT.reshape(y.shape)
        return activate(self.activation, y)

    def _settings(self) -> str:
        return self._describe(self.input_size, self.output_size)


FUSERS[FC] = FC._fuse
