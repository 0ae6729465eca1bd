"""The distributions of the policy heads that torch does not have."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution, Normal, constraints, kl_divergence, register_kl

from alf_lite._torch import write_count
from alf_lite.kernels.context import is_eager


class SquashedNormal(Distribution):
    """``centre + half_range * tanh(z)`` for a Normal ``z``, with finite log-probabilities at the bounds."""

    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, centre: Tensor, half_range: Tensor) -> None:
        loc, scale = loc.to(centre.dtype), scale.to(centre.dtype)  # autocast's dtype is too coarse for tanh near 1
        self.loc, self.scale, self.centre, self.half_range = torch.broadcast_tensors(loc, scale, centre, half_range)
        self._last: _Sample | None = None
        super().__init__(self.loc.shape, validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"loc": constraints.real, "scale": constraints.positive}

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
    if ((p.centre != q.centre) | (p.half_range != q.half_range)).any():
        raise ValueError("the KL divergence of two squashed Normals needs them to have the same bounds")
    return kl_divergence(*[Normal(each.loc, each.scale, validate_args=False) for each in (p, q)])


class _Sample:
    """The last action, and the value that was squashed to make it."""

    def __init__(self, action: Tensor, z: Tensor) -> None:
        self.action, self.z, self.writes = action, z, _writes(action)


def _writes(action: Tensor) -> int | None:
    return write_count(action) if is_eager() else None
