"""The last steps of the ready-made networks, which turn features into actions and distributions.

Their distributions skip torch's validation, which would synchronise with the host on every call.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from typing_extensions import Self

from alf_lite.core.layer import Layer, unbound
from alf_lite.layers import FC
from alf_lite.layers.activation import Activation, activate, as_activation
from alf_lite.networks.distributions import SquashedNormal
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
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
        self.std: FC | nn.Parameter = (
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


def _diagonal(distribution: Distribution, event_dims: int) -> Distribution:
    return Independent(distribution, event_dims, validate_args=False)
