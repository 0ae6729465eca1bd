"""The ``activation`` argument that many layers take."""

import functools
from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor, nn

from alf_lite.core.layer import as_module, call_child
from alf_lite.initializers import calculate_gain, identity
from alf_lite.kernels import activations

Function: TypeAlias = Callable[[Tensor], Tensor]
Activation: TypeAlias = Function | None


def clipped_exp(value: Tensor, clip_value_min: float = -20, clip_value_max: float = 2) -> Tensor:
    """``exp`` of ``value`` clamped to a range: SAC's way from a log standard deviation to the deviation."""
    return value.clamp(clip_value_min, clip_value_max).exp()


def as_activation(activation: Activation, argument: str = "activation") -> Function:
    """Keep a function that is known to be elementwise. Anything else becomes a module, so members stay apart."""
    if activation is None:
        return identity
    if activations.name_of(activation) or _is_clipped_exp(activation):
        return activation
    try:
        return as_module(activation)
    except TypeError as error:
        raise TypeError(f"{argument}: {error}") from None


def activate(activation: Function, x: Tensor) -> Tensor:
    """Apply what ``as_activation`` returned, without writing into ``x``."""
    if isinstance(activation, nn.Module):
        return call_child(activation, x)
    name = activations.name_of(activation)
    if name is None:
        if _is_clipped_exp(activation):
            return activation(x)
        raise TypeError(f"the activation {activation!r} is not known to be elementwise; wrap it in Lambda")
    return activations.activate(name, x)


def activation_gain(activation: Function) -> float:
    """``calculate_gain`` of what ``as_activation`` returned."""
    return calculate_gain(activation) if isinstance(activation, nn.Module) else _known_gain(activation)


def _is_clipped_exp(function: Function) -> bool:
    return (function.func if isinstance(function, functools.partial) else function) is clipped_exp


_known_gain = functools.cache(calculate_gain)
