"""The last steps of the ready-made networks, which turn features into actions and distributions.

Their distributions skip torch's validation, which would synchronise with the host on every call.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal, constraints

from alf_lite.core.layer import Layer, unbound
from alf_lite.kernels.context import is_eager
from alf_lite.layers import FC
from alf_lite.layers.activation import Activation, activate, as_activation
from alf_lite.specs import BoundedTensorSpec, TensorSpec

# The bounds of PETS and MBPO on a model's log-variance.
_MIN_LOG_VARIANCE, _MAX_LOG_VARIANCE = -10.0, 0.5


def action_count(spec: TensorSpec, from_zero: bool = False) -> int:
    """How many values a discrete spec has."""
    if not (isinstance(spec, BoundedTensorSpec) and spec.is_discrete) or spec.minimum.ndim or spec.maximum.ndim:
        raise ValueError(f"expected a BoundedTensorSpec of integers with one minimum and one maximum, got {spec}")
    if from_zero and spec.minimum != 0:
        raise ValueError(f"expected discrete values that start at 0, got {spec}")
    return int(spec.maximum) - int(spec.minimum) + 1


class _Bounded(Layer):
    centre: Tensor
    half_range: Tensor

    def __init__(self, spec: BoundedTensorSpec) -> None:
        super().__init__()
        if not spec.is_continuous or not (spec.minimum.isfinite() & spec.maximum.isfinite()).all():
            raise ValueError(f"expected a continuous action with finite bounds, got {spec}")
        self.spec, self.shape = spec, spec.shape
        for name in ("centre", "half_range"):
            self.register_buffer(name, torch.empty(spec.shape), persistent=False)
        self._set_bounds()

    def _set_bounds(self) -> None:
        low, high = self.spec.minimum.double(), self.spec.maximum.double()
        centre = (low / 2 + high / 2).to(self.centre.dtype)
        room = torch.minimum(high - centre.double(), centre.double() - low).clamp(min=0)
        half = room.to(centre.dtype)  # rounded down, or a saturated action could fall outside its bounds
        self.centre.copy_(centre)
        self.half_range.copy_(half.where(half.double() <= room, half.nextafter(torch.zeros_like(half))))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = self.centre
        super()._apply(fn, recurse)
        if self.centre is not before:  # to_empty() loses them, and no state_dict would bring them back
            self._set_bounds()
        return self

    def _aligned(self, constant: Tensor, x: Tensor) -> Tensor:
        """A tensor ``[*members, *shape]``, lined up with ``x`` across any middle axes."""
        return constant.view((*self.ensemble_shape, *[1] * (x.ndim - constant.ndim - 1), *self.shape))


class Squash(_Bounded):
    """Maps into the bounds of ``spec``."""

    def __init__(self, spec: BoundedTensorSpec, function: Activation) -> None:
        super().__init__(spec)
        self.function = as_activation(function)

    def _compute(self, x: Tensor) -> Tensor:
        return self._aligned(self.centre, x) + self._aligned(self.half_range, x) * activate(self.function, x)


class NormalPolicy(_Bounded):
    """Features to a diagonal Normal whose mean, or whose samples, lie within the bounds of ``spec``."""

    def __init__(self, size: int, spec: BoundedTensorSpec, state_dependent_std: bool, squash_samples: bool) -> None:
        super().__init__(spec)
        self.squash_samples = squash_samples
        self.mean = unbound(FC)(size, spec.numel, kernel_init_gain=0.3)
        self.std: Any = (
            unbound(FC)(size, spec.numel, kernel_initializer=nn.init.zeros_)
            if state_dependent_std
            else nn.Parameter(torch.zeros(spec.shape))
        )

    def reset_parameters(self) -> None:
        """Set a free standard deviation back to its first value."""
        if isinstance(self.std, Tensor):
            nn.init.zeros_(self.std)

    def _compute(self, x: Tensor) -> Distribution:
        mean = self.mean(x).reshape((*x.shape[:-1], *self.shape))
        raw = self._aligned(self.std, mean) if isinstance(self.std, Tensor) else self.std(x).reshape(mean.shape)
        std = F.softplus(raw).clamp(min=1e-6)
        centre, half_range = self._aligned(self.centre, mean), self._aligned(self.half_range, mean)
        if self.squash_samples:
            return _diagonal(SquashedNormal(mean, std, centre, half_range), len(self.shape))
        return _diagonal(Normal(centre + half_range * mean.tanh(), std, validate_args=False), len(self.shape))


class CategoricalPolicy(Layer):
    """Logits to a distribution over discrete actions."""

    def __init__(self, event_dims: int) -> None:
        super().__init__()
        self.event_dims = event_dims

    def _compute(self, x: Tensor) -> Distribution:
        policy = Categorical(logits=x, validate_args=False)
        return _diagonal(policy, self.event_dims) if self.event_dims else policy


class BoundedNormal(Layer):
    """Means and raw log-variances, side by side, to a diagonal Normal with softly bounded log-variance."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape

    def _compute(self, x: Tensor) -> Distribution:
        mean, raw = (half.reshape((*x.shape[:-1], *self.shape)) for half in x.chunk(2, -1))
        capped = _MAX_LOG_VARIANCE - F.softplus(_MAX_LOG_VARIANCE - raw)
        log_variance = _MIN_LOG_VARIANCE + F.softplus(capped - _MIN_LOG_VARIANCE)
        return _diagonal(Normal(mean, (log_variance / 2).exp(), validate_args=False), len(self.shape))


class SquashedNormal(Distribution):
    """``centre + half_range * tanh(z)`` for a Normal ``z``, with finite log-probabilities at the bounds."""

    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, centre: Tensor, half_range: Tensor) -> None:
        loc, scale = loc.to(centre.dtype), scale.to(centre.dtype)  # under autocast, too coarse for tanh near 1
        self.loc, self.scale, self.centre, self.half_range = torch.broadcast_tensors(loc, scale, centre, half_range)
        self._last: _Draw | None = None
        super().__init__(self.loc.shape, validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, Any]:
        return {"loc": constraints.real, "scale": constraints.positive}

    @property
    def support(self) -> Any:
        return constraints.interval(self.centre - self.half_range, self.centre + self.half_range)

    @property
    def mode(self) -> Tensor:
        """The squashed mean: the usual deterministic action."""
        return self.centre + self.half_range * self.loc.tanh()

    def expand(self, batch_shape: Any, _instance: Any = None) -> "SquashedNormal":
        return SquashedNormal(self.loc.expand(batch_shape), self.scale, self.centre, self.half_range)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        shape = (*sample_shape, *self.loc.shape)
        z = self.loc + self.scale * torch.randn(shape, dtype=self.loc.dtype, device=self.loc.device)
        action = self.centre + self.half_range * z.tanh()
        self._last = _Draw(action, z)  # tanh rounds to 1 from about z = 9, and could not be inverted
        return action

    def log_prob(self, value: Tensor) -> Tensor:
        half_range = self.half_range.clamp(min=torch.finfo(self.half_range.dtype).tiny)
        if self._last is not None and value is self._last.action and _writes(value) == self._last.writes:
            z = self._last.z
        else:
            unit = (value - self.centre) / half_range
            edge = 1 - torch.finfo(unit.dtype).eps
            z = unit.clamp(-edge, edge).atanh()
        log_slope = half_range.log() + 2 * (math.log(2) - z - F.softplus(-2 * z))
        return Normal(self.loc, self.scale, validate_args=False).log_prob(z) - log_slope


class _Draw:
    def __init__(self, action: Tensor, z: Tensor) -> None:
        self.action, self.z, self.writes = action, z, _writes(action)


def _writes(action: Tensor) -> int:
    """How often an action has been changed in place, where torch counts that."""
    return action._version if is_eager() and not action.is_inference() else 0


def _diagonal(distribution: Distribution, event_dims: int) -> Distribution:
    return Independent(distribution, event_dims, validate_args=False)
