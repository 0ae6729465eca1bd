"""Layers that keep running statistics of their input, on ``[B, ..., *features]``."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from alf_lite.core.layer import Layer
from alf_lite.core.values import check_members
from alf_lite.errors import InputError, check_bool, check_float, check_int
from alf_lite.kernels.norms import batch_statistics


class _Running(Layer):
    running_mean: Tensor
    running_var: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...], eps: float) -> None:
        super().__init__()
        self.shape, self.eps = shape, check_float("eps", eps, 0)
        self.register_buffer("running_mean", torch.zeros(shape))
        self.register_buffer("running_var", torch.ones(shape))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def reset_parameters(self) -> None:
        """Forget the statistics."""
        self.running_mean.zero_()
        self.running_var.fill_(1)
        self.count.zero_()

    def _rows(self, x: Tensor) -> Tensor:
        """``x`` as ``[rows, *members, *features]``, which broadcasts with this layer's tensors."""
        leading, start = 1 + len(self.ensemble_shape), x.ndim - len(self.shape)
        if start < leading or x.shape[start:] != self.shape:
            wanted = ", ".join(map(str, ("B", *self.ensemble_shape, "...", *self.shape)))
            raise InputError(f"expected input [{wanted}], got {list(x.shape)}")
        middle = tuple(range(leading, start))
        rows = x.movedim(middle, tuple(range(1, 1 + len(middle)))).flatten(0, len(middle))
        return rows.to(self.running_mean.dtype)

    def _like(self, rows: Tensor, x: Tensor) -> Tensor:
        """The inverse of ``_rows``."""
        middle = tuple(range(1 + len(self.ensemble_shape), x.ndim - len(self.shape)))
        if not middle:
            return rows
        sizes = [x.shape[axis] for axis in (0, *middle)]
        return rows.unflatten(0, sizes).movedim(tuple(range(1, len(sizes))), middle)

    def _statistics(self) -> tuple[Tensor, Tensor]:
        """The running mean and standard deviation as they are now."""
        # A compiled backward pass may repeat elementwise work on the buffers after they have changed, but not a stack.
        mean, variance = torch.stack([self.running_mean, self.running_var]).unbind()
        return mean, (variance + self.eps).sqrt()

    def _counts(self) -> Tensor:
        return self.count.view((*self.ensemble_shape, *[1] * len(self.shape)))

    def _settings(self) -> str:
        return f"{self.shape}, eps={self.eps}"


class RunningNormalizer(_Running):
    """Standardises observations by the mean and variance of all that it has seen: ``(x - mean) / sqrt(var + eps)``.

    No gradient passes through the statistics. They start at 0 and 1, and each member has its own.

    Args:
        shape: The size or shape of one observation. Any axes before it count as more rows.
        eps: What to add to the variance.
        clip_value: The largest magnitude of the output, if there is one.
        auto_update: Whether a call in training mode first adds its input to the statistics. Otherwise only
            ``update`` does.

    >>> RunningNormalizer(1)(torch.tensor([[10.0], [14.0]]))
    tensor([[-1.],
            [ 1.]])
    """

    def __init__(
        self, shape: int | Sequence[int], eps: float = 1e-8, clip_value: float | None = None, auto_update: bool = True
    ) -> None:
        sizes = shape if isinstance(shape, (list, tuple)) else (shape,)
        super().__init__(tuple(check_int("each size in shape", size) for size in sizes), eps)
        self.clip_value = None if clip_value is None else check_float("clip_value", clip_value, 0)
        self.auto_update = check_bool("auto_update", auto_update)

    def update(self, x: Tensor) -> None:
        """Add the observations ``x``, which are ``[B, n, ...]`` for an ensemble, to the statistics."""
        rows = self._rows(check_members(x, self.ensemble_shape)).detach()
        if rows.shape[0] == 0:
            return
        variance, mean = torch.var_mean(rows, 0, correction=0)
        self.count.add_(rows.shape[0])
        share, shift = (rows.shape[0] / self._counts().double()).to(mean.dtype), mean - self.running_mean
        self.running_var.lerp_(variance + (1 - share) * shift.square(), share)
        self.running_mean.lerp_(mean, share)

    def _compute(self, x: Tensor) -> Tensor:
        if self.training and self.auto_update:
            self.update(x)
        mean, std = self._statistics()
        y = self._like((self._rows(x) - mean) / std, x)
        return y if self.clip_value is None else y.clamp(-self.clip_value, self.clip_value)


class BatchRenorm(_Running):
    """Batch renormalisation of the last axis, with CrossQ's settings as defaults.

    In training it is batch norm, corrected towards the running statistics by a factor r and an offset d that pass no
    gradient. In eval mode it uses the running statistics alone. As with ``nn.BatchNorm1d``, the input must stay as it
    is until the backward pass.

    Args:
        num_features: The size of the last axis.
        eps: What to add to the variances.
        momentum: The weight of a new batch in the running statistics, as in ``nn.BatchNorm1d``.
        r_max: r is clamped between this and its inverse.
        d_max: The largest magnitude of d.
        warmup_steps: How many of a member's first training calls are plain batch norm.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-3,
        momentum: float = 0.01,
        r_max: float = 3.0,
        d_max: float = 5.0,
        warmup_steps: int = 100_000,
    ) -> None:
        super().__init__((check_int("num_features", num_features),), eps)
        self.momentum = check_float("momentum", momentum, 0, 1)
        self.r_max, self.d_max = check_float("r_max", r_max, 1), check_float("d_max", d_max, 0)
        self.warmup_steps = check_int("warmup_steps", warmup_steps, 0)
        self.weight, self.bias = nn.Parameter(torch.ones(self.shape)), nn.Parameter(torch.zeros(self.shape))

    def reset_parameters(self) -> None:
        """Forget the statistics, and set the weight to 1 and the bias to 0."""
        super().reset_parameters()
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def _compute(self, x: Tensor) -> Tensor:
        rows, (running_mean, running_std) = self._rows(x), self._statistics()
        if not self.training or rows.shape[0] == 0:
            return self._like(torch.addcmul(self.bias, rows - running_mean, self.weight / running_std), x)
        if rows.shape[0] == 1:
            raise InputError(f"expected more than one row in training, got {list(x.shape)}; call eval() to act")
        mean, variance, normalise = batch_statistics(rows, self.eps)
        std, warm = (variance + self.eps).sqrt(), self._counts() >= self.warmup_steps
        r = (std / running_std).clamp(1 / self.r_max, self.r_max).where(warm, 1)
        d = ((mean - running_mean) / running_std).clamp(-self.d_max, self.d_max).where(warm, 0)
        r, d = torch.stack([r, d]).unbind()  # as in _statistics, since the count is about to change
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_(variance, self.momentum)
        self.count.add_(1)
        return self._like(normalise(self.weight * r, self.bias + self.weight * d), x)
