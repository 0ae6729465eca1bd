"""A fully connected layer with learned noise on its weights, for exploration."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from alf_lite.core.layer import call_child, unbound
from alf_lite.errors import check_bool, check_constructor, check_float, check_int
from alf_lite.layers import FC
from alf_lite.layers.activation import Activation, activate, activation_gain, as_activation
from alf_lite.layers.affine import Initializer
from alf_lite.nest import Nest
from alf_lite.networks.network import Network
from alf_lite.specs import TensorSpec


class NoisyFC(Network):
    """An ``FC`` with factorised Gaussian noise: ``mean(x) + sigma(x * noise_in) * noise_out``.

    The state is ``(noise_in, noise_out)``, so each row keeps noise of its own from step to step, and gets new noise
    where the state is zero. There is no noise in eval mode. The arguments that are not listed are those of ``FC``.

    Args:
        std_init: The weights of ``sigma`` start at ``std_init / sqrt(input_size)``, and its biases at
            ``std_init / sqrt(output_size)``.
        new_noise_prob: The probability that a row gets new noise at a step.
        bn_ctor: Builds the batch norm from its number of features.

    >>> y, (noise_in, noise_out) = NoisyFC(4, 2).make_parallel(3)(torch.ones(8, 4))
    >>> y.shape, noise_in.shape
    (torch.Size([8, 3, 2]), torch.Size([8, 3, 4]))
    """

    _parts = ("ln", "bn")

    def __init__(
        self,
        input_size: int,
        output_size: int,
        std_init: float = 0.5,
        new_noise_prob: float = 0.01,
        activation: Activation = None,
        use_bn: bool = False,
        use_ln: bool = False,
        *,
        bn_ctor: Callable[[int], nn.Module] = nn.BatchNorm1d,
        kernel_initializer: Initializer = None,
        kernel_init_gain: float = 1.0,
        bias_init_value: float = 0.0,
        bias_initializer: Initializer = None,
        name: str | None = None,
    ) -> None:
        sizes = check_int("input_size", input_size), check_int("output_size", output_size)
        specs = tuple(TensorSpec((size,), torch.float32) for size in sizes)
        super().__init__(specs[0], specs, name)
        self.new_noise_prob = check_float("new_noise_prob", new_noise_prob, 0, 1)
        self.activation = as_activation(activation)
        self.mean = unbound(FC)(
            *sizes,
            kernel_initializer=kernel_initializer,
            kernel_init_gain=check_float("kernel_init_gain", kernel_init_gain) * activation_gain(self.activation),
            bias_init_value=bias_init_value,
            bias_initializer=bias_initializer,
        )
        weight, bias = (check_float("std_init", std_init, 0) / size**0.5 for size in sizes)
        constant = functools.partial(nn.init.constant_, val=weight)
        self.sigma = unbound(FC)(*sizes, kernel_initializer=constant, bias_init_value=bias)
        self.ln = nn.LayerNorm(output_size) if check_bool("use_ln", use_ln) else None
        self.bn = check_constructor("bn_ctor", bn_ctor)(output_size) if check_bool("use_bn", use_bn) else None

    def _step(self, x: Tensor, state: Nest) -> tuple[Tensor, Nest]:
        y = self.mean(x)
        if self.training:
            blank = (torch.cat(list(state), -1) == 0).all(-1, keepdim=True)
            renew = blank | (torch.rand(blank.shape, device=x.device) < self.new_noise_prob)
            state = tuple(torch.where(renew, _noise_like(old), old) for old in state)
            y = y + self.sigma(x * state[0]) * state[1]
        for norm in (self.ln, self.bn):
            y = y if norm is None else call_child(norm, y)
        return activate(self.activation, y), state


def _noise_like(tensor: Tensor) -> Tensor:
    normal = torch.randn_like(tensor)
    return normal.sign() * normal.abs().sqrt()
