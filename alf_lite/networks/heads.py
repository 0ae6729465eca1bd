"""The last steps of the ready-made networks, which turn features into actions and distributions.

Their distributions skip torch's validation, which would synchronise with the host on every call.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import (
    AffineTransform,
    Categorical,
    Distribution,
    Independent,
    Normal,
    Transform,
    TransformedDistribution,
)
from typing_extensions import Self

from alf_lite.core.layer import Layer, unbound
from alf_lite.errors import check_bool, check_constructor
from alf_lite.kernels.context import is_recording
from alf_lite.layers import FC
from alf_lite.layers.activation import Activation, Function, activate, as_activation
from alf_lite.networks.distributions import OneHotCategorical, ScaledBeta, SquashedNormal, TruncatedNormal
from alf_lite.specs import BoundedTensorSpec, TensorSpec

# The bounds of PETS and MBPO on a model's log-variance.
_MIN_LOG_VARIANCE, _MAX_LOG_VARIANCE = -10.0, 0.5


def action_count(spec: TensorSpec, from_zero: bool = False) -> int:
    """How many values a discrete spec has."""
    if not (isinstance(spec, BoundedTensorSpec) and spec.is_discrete) or spec.minimum.ndim or spec.maximum.ndim:
        raise ValueError(f"action_spec must be a BoundedTensorSpec of integers with one range for all, got {spec}")
    if from_zero and spec.minimum != 0:
        raise ValueError(f"expected discrete values that start at 0, got {spec}; shift them in the environment")
    return int(spec.maximum) - int(spec.minimum) + 1


def continuous(spec: TensorSpec) -> TensorSpec:
    """Return ``spec``, or raise an error if it is not that of one continuous action."""
    if not (isinstance(spec, TensorSpec) and spec.is_continuous):
        raise ValueError(f"action_spec must be the spec of one continuous action, got {spec!r}")
    return spec


class Spread(NamedTuple):
    """How a policy finds its standard deviation: ``transform`` of an FC's output, or of a parameter."""

    source: FC | float
    """The FC, or the parameter's first value."""
    transform: Function
    """A result of ``as_activation``."""
    minimum: float = 0.0
    maximum: float = math.inf
    inverse: bool = False
    """Whether the result is the inverse of the deviation, as in ``StableNormalProjectionNetwork``."""


class Squashing(NamedTuple):
    """How a Normal policy meets its bounds. The fields are arguments of ``NormalProjectionNetwork``."""

    squash_mean: bool
    scale_distribution: bool
    mean_transform: Activation = None
    dist_squashing_transform: Transform | None = None


class _Bounded(Layer):
    centre: Tensor
    half_range: Tensor

    def __init__(self, spec: TensorSpec, needs_room: bool = False) -> None:
        super().__init__()
        if not isinstance(spec, BoundedTensorSpec):
            raise TypeError(f"action_spec must be a BoundedTensorSpec, got {spec!r}")
        if not spec.is_continuous or not (spec.minimum.isfinite() & spec.maximum.isfinite()).all():
            raise ValueError(f"action_spec must be that of a continuous action with finite bounds, got {spec}")
        if needs_room and (spec.minimum == spec.maximum).any():
            raise ValueError(f"each minimum of action_spec must be below its maximum, got {spec}")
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

    def _stretch(self, unit: Tensor) -> Tensor:
        """From ``[-1, 1]`` to the bounds."""
        return self._aligned(self.centre, unit) + self._aligned(self.half_range, unit) * unit

    def _limits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        centre, half_range = self._aligned(self.centre, x), self._aligned(self.half_range, x)
        return (centre - half_range).expand_as(x), (centre + half_range).expand_as(x)

    def _as_action(self, y: Tensor) -> Tensor:
        return y.reshape((*y.shape[:-1], *self.shape))


class Squash(_Bounded):
    """Maps into the bounds of ``spec``."""

    def __init__(self, spec: TensorSpec, function: Activation) -> None:
        super().__init__(spec)
        self.function = as_activation(function, "squashing_func")

    def _compute(self, x: Tensor) -> Tensor:
        return self._stretch(activate(self.function, x))


class _LocationScale(_Bounded):
    def __init__(self, spec: TensorSpec, mean: FC, spread: Spread, needs_room: bool = False) -> None:
        super().__init__(spec, needs_room)
        self.mean, self.std_transform = mean, spread.transform
        self.min_std, self.max_std, self.inverse = spread[2:]
        self.first_std = None if isinstance(spread.source, FC) else spread.source
        self.std = spread.source if isinstance(spread.source, FC) else nn.Parameter(torch.empty(spec.shape))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set a free standard deviation back to its first value."""
        if isinstance(self.std, Tensor) and self.first_std is not None:
            nn.init.constant_(self.std, self.first_std)

    def _mean_and_std(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, free = self._as_action(self.mean(x)), self.std
        raw = self._aligned(free, mean).expand_as(mean) if isinstance(free, Tensor) else self._as_action(free(x))
        std = activate(self.std_transform, raw)
        if self.inverse:
            std = self.min_std + 1 / (std + 1 / (self.max_std - self.min_std))
            return mean * std, std
        if self.min_std > 0 or self.max_std < math.inf:
            std = std.clamp(self.min_std, self.max_std if self.max_std < math.inf else None)
        return mean, std


class NormalPolicy(_LocationScale):
    """Features to a diagonal Normal, whose mean or samples may be squashed into the bounds of ``spec``."""

    def __init__(self, spec: TensorSpec, mean: FC, spread: Spread, squashing: Squashing) -> None:
        samples, transform = check_bool("scale_distribution", squashing.scale_distribution), squashing[-1]
        on_mean = check_bool("squash_mean", squashing.squash_mean) and not samples and squashing.mean_transform is None
        if transform is not None and not (samples and isinstance(transform, Transform) and _squashes(transform)):
            raise ValueError(
                "dist_squashing_transform must be an elementwise Transform into (-1, 1), and needs "
                f"scale_distribution=True; got {transform!r}"
            )
        bounds = spec if samples or on_mean else unbound(BoundedTensorSpec)(spec.shape)  # the latter go unused
        super().__init__(bounds, mean, spread)
        self.squash_mean, self.squash_samples, self.transform = on_mean, samples, transform
        self.mean_transform = as_activation(squashing.mean_transform, "mean_transform")

    def _compute(self, x: Tensor) -> Distribution:
        mean, std = self._mean_and_std(x)
        mean = self._stretch(mean.tanh()) if self.squash_mean else activate(self.mean_transform, mean)
        if not self.squash_samples:
            return _diagonal(Normal(mean, std, validate_args=False), len(self.shape))
        bounds = self._aligned(self.centre, mean), self._aligned(self.half_range, mean)
        if self.transform is None:
            return _diagonal(SquashedNormal(mean, std, *bounds), len(self.shape))
        transforms = [copy.copy(self.transform), AffineTransform(*bounds, cache_size=1)]  # each call has its own cache
        policy = TransformedDistribution(Normal(mean, std, validate_args=False), transforms, validate_args=False)
        return _diagonal(policy, len(self.shape))


class TruncatedPolicy(_LocationScale):
    """Features to a diagonal distribution that is cut off at the bounds of ``spec``."""

    def __init__(
        self, spec: TensorSpec, loc: FC, spread: Spread, function: Activation, kind: Callable[..., Distribution] | None
    ) -> None:
        super().__init__(spec, loc, spread, needs_room=True)
        self.loc_transform = as_activation(function, "loc_transform")
        self.kind = check_constructor("dist_ctor", kind or TruncatedNormal)

    def _compute(self, x: Tensor) -> Distribution:
        raw, scale = self._mean_and_std(x)
        loc, (low, high) = self._stretch(activate(self.loc_transform, raw)), self._limits(raw)
        policy = self.kind(loc=loc, scale=scale, lower_bound=low, upper_bound=high)
        if policy.batch_shape != loc.shape:
            raise ValueError(f"dist_ctor must build an elementwise distribution, got events {list(policy.event_shape)}")
        return _diagonal(policy, len(self.shape))


class BetaPolicy(_Bounded):
    """Every alpha and then every beta, side by side, to Beta distributions over the bounds of ``spec``."""

    def __init__(self, spec: TensorSpec, min_concentration: float, grad_clip: float | None) -> None:
        super().__init__(spec, needs_room=True)
        self.min_concentration, self.grad_clip = min_concentration, grad_clip

    def _compute(self, x: Tensor) -> Distribution:
        x = x.to(self.centre.dtype) + self.min_concentration
        if self.grad_clip is not None and x.requires_grad and not is_recording():
            x = _ClipGradient.apply(x, self.grad_clip)
        alpha, beta = map(self._as_action, x.chunk(2, -1))
        return _diagonal(ScaledBeta(alpha, beta, *self._limits(alpha)), len(self.shape))


class _ClipGradient(torch.autograd.Function):
    """Returns its input, and limits the gradient's norm along the last axis."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, limit: float) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        ctx.limit = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / (grad.norm(dim=-1, keepdim=True) / ctx.limit).clamp(min=1), None


class CategoricalPolicy(Layer):
    """Logits to a distribution over discrete actions."""

    def __init__(self, event_dims: int) -> None:
        super().__init__()
        self.event_dims = event_dims

    def _compute(self, x: Tensor) -> Distribution:
        policy = self._distribution(x)
        return _diagonal(policy, self.event_dims) if self.event_dims else policy

    def _distribution(self, logits: Tensor) -> Distribution:
        return Categorical(logits=logits, validate_args=False)


class OneHotPolicy(CategoricalPolicy):
    """Logits to a distribution over one-hot vectors."""

    def __init__(self, event_dims: int, estimator: str, tau: float) -> None:
        super().__init__(event_dims)
        self.estimator, self.tau = estimator, tau

    def _distribution(self, logits: Tensor) -> Distribution:
        return OneHotCategorical(logits, self.estimator, self.tau)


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


def _squashes(transform: Transform) -> bool:
    far = torch.tensor([-50.0, 50.0], device="cpu")
    return transform.domain.event_dim == 0 and bool(copy.copy(transform)(far).abs().max() <= 1)


def _diagonal(distribution: Distribution, event_dims: int) -> Distribution:
    return Independent(distribution, event_dims, validate_args=False)
