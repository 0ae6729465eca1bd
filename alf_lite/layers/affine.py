"""What the fully connected and convolutional layers share."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from alf_lite.core.layer import Layer
from alf_lite.errors import check_float
from alf_lite.initializers import variance_scaling_init
from alf_lite.kernels.activations import name_of
from alf_lite.layers.activation import Activation, activation_gain, as_activation

Initializer: TypeAlias = Callable[[Tensor], object] | None


class Affine(Layer):
    """A layer with a weight, a bias and an activation."""

    _one_axis = True
    _parts = ("dropout", "ln", "bn")
    bias: Any

    def _build(
        self,
        shape: tuple[int, ...],
        bias_size: int | None,
        activation: Activation,
        kernel_initializer: Initializer,
        kernel_init_gain: float,
        bias_init_value: float,
    ) -> None:
        """The last step of a constructor: make the weight and the bias, and initialise them."""
        check_initializer("kernel_initializer", kernel_initializer)
        self.weight = nn.Parameter(torch.empty(shape))
        self.register_parameter("bias", None if bias_size is None else nn.Parameter(torch.empty(bias_size)))
        self.activation = as_activation(activation)
        self._kernel_initializer = kernel_initializer
        gain = check_float("kernel_init_gain", kernel_init_gain, 0)
        self._gain = None if kernel_initializer else gain * activation_gain(self.activation)
        self._bias_init_value = check_float("bias_init_value", bias_init_value)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise this layer's own weight and bias again, for each member separately."""
        for weight in self._each_member(self.weight):
            self._initialise_weight(weight)
        for bias in () if self.bias is None else self._each_member(self.bias):
            self._initialise_bias(bias)

    def _initialise_weight(self, weight: Tensor) -> None:
        if self._kernel_initializer is not None:
            fill("kernel_initializer", self._kernel_initializer, weight)
        else:
            variance_scaling_init(self._outputs_first(weight), self._gain or 0.0)

    def _initialise_bias(self, bias: Tensor) -> None:
        bias.fill_(self._bias_init_value)

    def _outputs_first(self, weight: Tensor) -> Tensor:
        return weight

    def _describe(self, *settings: object) -> str:
        name = name_of(self.activation)
        return ", ".join(map(str, (*settings, *([f"activation={name}"] if name not in (None, "identity") else []))))


def fill(name: str, initializer: Callable[[Tensor], object], tensor: Tensor) -> None:
    """Run a user's initialiser, and refuse one that would leave whatever was in memory."""
    values = torch.full_like(tensor, math.nan)
    initializer(values)
    if type(values) is Tensor and not values.is_meta and values.max().isnan():
        raise ValueError(f"{name} must fill the whole of its argument in place, as torch.nn.init.orthogonal_ does")
    tensor.copy_(values)  # always one write, so that make_parallel can tell a later one


def check_initializer(name: str, initializer: object) -> None:
    """Refuse an initialiser that is neither None nor a function."""
    if initializer is not None and not callable(initializer):
        raise TypeError(f"{name} must be a function that fills a tensor, got {initializer!r}")
