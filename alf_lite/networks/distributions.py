"""The distributions of the policy heads that torch does not have."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Beta, Categorical, Distribution, Normal, constraints, kl_divergence, register_kl

from alf_lite._torch import write_count
from alf_lite.kernels.context import is_eager


class SquashedNormal(Distribution):
    """``centre + half_range * tanh(z)`` for a Normal ``z``, with finite log-probabilities at the bounds."""

    arg_constraints = Normal.arg_constraints
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, centre: Tensor, half_range: Tensor) -> None:
        loc, scale = loc.to(centre.dtype), scale.to(centre.dtype)  # autocast's dtype is too coarse for tanh near 1
        self.loc, self.scale, self.centre, self.half_range = torch.broadcast_tensors(loc, scale, centre, half_range)
        self._last: _Sample | None = None
        super().__init__(self.loc.shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.centre - self.half_range, self.centre + self.half_range)

    @property
    def mode(self) -> Tensor:
        """The squashed mean: the usual deterministic action."""
        return self.centre + self.half_range * self.loc.tanh()

    @property
    def mean(self) -> Tensor:
        raise NotImplementedError("a squashed Normal's mean has no formula; use mode, or average samples")

    def entropy(self) -> Tensor:
        raise NotImplementedError("a squashed Normal's entropy has no formula; estimate it with -log_prob(rsample())")

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "SquashedNormal":
        return SquashedNormal(self.loc.expand(batch_shape), self.scale, self.centre, self.half_range)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = (*sample_shape, *self.loc.shape)
        z = self.loc + self.scale * torch.randn(shape, dtype=self.loc.dtype, device=self.loc.device)
        action = self.centre + self.half_range * z.tanh()
        self._last = _Sample(action, z)  # tanh rounds to 1 from about z = 9, and could not be inverted
        return action

    def log_prob(self, value: Tensor) -> Tensor:
        half_range = self.half_range.clamp(min=torch.finfo(self.half_range.dtype).tiny)
        if self._last is not None and value is self._last.action and _writes(value) == self._last.writes:
            z = self._last.z
        else:
            edge = 1 - torch.finfo(half_range.dtype).eps
            z = ((value - self.centre) / half_range).clamp(-edge, edge).atanh()
        log_slope = half_range.log() + 2 * (math.log(2) - z - F.softplus(-2 * z))
        return Normal(self.loc, self.scale, validate_args=False).log_prob(z) - log_slope


@register_kl(SquashedNormal, SquashedNormal)
def _squashed_kl(p: SquashedNormal, q: SquashedNormal) -> Tensor:
    _check_same_bounds((p.centre != q.centre) | (p.half_range != q.half_range))
    return kl_divergence(*[Normal(each.loc, each.scale, validate_args=False) for each in (p, q)])


class _Between(Distribution):
    """An elementwise distribution with two parameters and a density that is zero outside its bounds."""

    has_rsample = True

    def __init__(self, first: Tensor, second: Tensor, lower_bound: Tensor, upper_bound: Tensor) -> None:
        tensors = torch.broadcast_tensors(*[t.to(lower_bound.dtype) for t in (first, second, lower_bound, upper_bound)])
        for name, tensor in zip(self.arg_constraints, tensors, strict=False):
            setattr(self, name, tensor)
        self.lower_bound, self.upper_bound = tensors[2:]
        self._eps = torch.finfo(lower_bound.dtype).eps
        super().__init__(self.lower_bound.shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.lower_bound, self.upper_bound)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "_Between":
        first, second = (getattr(self, name).expand(batch_shape) for name in self.arg_constraints)
        return type(self)(first, second, self.lower_bound, self.upper_bound)

    def _inside(self, value: Tensor) -> Tensor:
        return value.clamp(self.lower_bound, self.upper_bound)

    def _cut_off(self, log_prob: Tensor, value: Tensor) -> Tensor:
        rounding = 4 * self._eps * torch.maximum(self.lower_bound.abs(), self.upper_bound.abs())
        return log_prob.masked_fill((value - self._inside(value)).abs() > rounding, -math.inf)


class ScaledBeta(_Between):
    """``ScaledBeta(concentration1, concentration0, lower_bound, upper_bound)``: a Beta stretched over the bounds."""

    arg_constraints = Beta.arg_constraints
    concentration1: Tensor
    concentration0: Tensor

    @property
    def mean(self) -> Tensor:
        return self._stretch(self._unit().mean)

    @property
    def variance(self) -> Tensor:
        return self._unit().variance * self._width().square()

    @property
    def mode(self) -> Tensor:
        """The peak; or where there is none inside, the lower bound if alpha is below beta, and otherwise the upper."""
        alpha, beta = self.concentration1, self.concentration0
        peaked = (alpha > 1) & (beta > 1)
        peak = (alpha - 1) / (alpha + beta - 2).where(peaked, 1)
        return self._stretch(peak.where(peaked, (alpha >= beta).to(peak.dtype)))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._stretch(self._unit().rsample(torch.Size(sample_shape)).clamp(self._eps, 1 - self._eps))

    def log_prob(self, value: Tensor) -> Tensor:
        unit = ((value - self.lower_bound) / self._width()).clamp(self._eps, 1 - self._eps)
        return self._cut_off(self._unit().log_prob(unit) - self._width().log(), value)

    def entropy(self) -> Tensor:
        return self._unit().entropy() + self._width().log()

    def _unit(self) -> Beta:
        return Beta(self.concentration1, self.concentration0, validate_args=False)

    def _width(self) -> Tensor:
        return self.upper_bound - self.lower_bound

    def _stretch(self, unit: Tensor) -> Tensor:
        return self.lower_bound.lerp(self.upper_bound, unit)


class TruncatedNormal(_Between):
    """A Normal that is cut off at the bounds, between which ``loc`` must lie."""

    arg_constraints = Normal.arg_constraints
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Tensor, scale: Tensor, lower_bound: Tensor, upper_bound: Tensor) -> None:
        super().__init__(loc, scale, lower_bound, upper_bound)

    @property
    def mean(self) -> Tensor:
        low, high = self._ends()
        return self.loc + self.scale * (_density(low) - _density(high)) / self._mass()

    @property
    def mode(self) -> Tensor:
        return self._inside(self.loc)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        low, high = ((end / math.sqrt(2)).erf() for end in self._ends())
        share = torch.rand((*sample_shape, *low.shape), dtype=low.dtype, device=low.device)
        z = math.sqrt(2) * low.lerp(high, share).clamp(self._eps - 1, 1 - self._eps).erfinv()
        return self._inside(self.loc + self.scale * z)

    def log_prob(self, value: Tensor) -> Tensor:
        uncut = Normal(self.loc, self.scale, validate_args=False).log_prob(value)
        return self._cut_off(uncut - self._mass().log(), value)

    def entropy(self) -> Tensor:
        (low, high), mass = self._ends(), self._mass()
        tails = (low * _density(low) - high * _density(high)) / (2 * mass)
        return (math.sqrt(2 * math.pi * math.e) * self.scale * mass).log() + tails

    def _ends(self) -> tuple[Tensor, Tensor]:
        return (self.lower_bound - self.loc) / self.scale, (self.upper_bound - self.loc) / self.scale

    def _mass(self) -> Tensor:
        low, high = self._ends()  # their signs differ, so no digits cancel
        return ((high / math.sqrt(2)).erf() - (low / math.sqrt(2)).erf()) / 2


class OneHotCategorical(Distribution):
    """A ``Categorical`` over one-hot vectors. ``estimator`` is the ``mode`` of its projection network.

    torch's class of this name always validates its logits, which reads them on the host.
    """

    support = constraints.one_hot

    def __init__(self, logits: Tensor, estimator: str, tau: float) -> None:
        self.categorical, self.estimator, self.tau = Categorical(logits=logits, validate_args=False), estimator, tau
        self.has_rsample = estimator != "plain"
        super().__init__(logits.shape[:-1], logits.shape[-1:], validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"logits": constraints.real_vector}

    @property
    def logits(self) -> Tensor:
        return self.categorical.logits

    @property
    def probs(self) -> Tensor:
        return self.categorical.probs

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        """The likeliest vector, with the gradient of the probabilities unless there is no ``rsample``."""
        return self._one_hot(self.logits.argmax(-1), self.probs if self.has_rsample else None)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "OneHotCategorical":
        return OneHotCategorical(self.logits.expand(*batch_shape, -1), self.estimator, self.tau)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._one_hot(self.categorical.sample(torch.Size(sample_shape)), None)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if not self.has_rsample:
            raise NotImplementedError("mode 'plain' has no rsample; use sample, or another mode")
        if self.estimator == "st":
            return self._one_hot(self.categorical.sample(torch.Size(sample_shape)), self.probs)
        soft = F.gumbel_softmax(self.logits.expand(*sample_shape, *self.logits.shape).contiguous(), self.tau)
        return soft if self.estimator == "gumbel" else self._one_hot(soft.argmax(-1), soft)

    def log_prob(self, value: Tensor) -> Tensor:
        """That of the largest entry, which for a Gumbel-softmax sample is the class that was chosen."""
        if value.shape[-1:] != self.event_shape:
            raise ValueError(f"expected one-hot vectors of size {self.event_shape[0]}, got {list(value.shape)}")
        return self.categorical.log_prob(value.argmax(-1))

    def entropy(self) -> Tensor:
        return self.categorical.entropy()

    def _one_hot(self, index: Tensor, gradient_of: Tensor | None) -> Tensor:
        vector = F.one_hot(index, self.event_shape[0]).to(self.logits.dtype)
        return vector if gradient_of is None else vector + (gradient_of - gradient_of.detach())


@register_kl(ScaledBeta, ScaledBeta)
def _beta_kl(p: ScaledBeta, q: ScaledBeta) -> Tensor:
    _check_same_bounds((p.lower_bound != q.lower_bound) | (p.upper_bound != q.upper_bound))
    return kl_divergence(p._unit(), q._unit())


@register_kl(OneHotCategorical, OneHotCategorical)
def _one_hot_kl(p: OneHotCategorical, q: OneHotCategorical) -> Tensor:
    return kl_divergence(p.categorical, q.categorical)


def _check_same_bounds(differ: Tensor) -> None:
    if differ.any():
        raise ValueError("the KL divergence of two policies needs them to have the same bounds")


def _density(z: Tensor) -> Tensor:
    return (-z.square() / 2).exp() / math.sqrt(2 * math.pi)


class _Sample:
    """The last action, and the value that was squashed to make it."""

    def __init__(self, action: Tensor, z: Tensor) -> None:
        self.action, self.z, self.writes = action, z, _writes(action)


def _writes(action: Tensor) -> int | None:
    return write_count(action) if is_eager() else None
