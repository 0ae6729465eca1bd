"""Specs: the shape and dtype of a tensor, without its batch axis."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from alf_lite import nest
from alf_lite.errors import as_python, check_int

__all__ = ["BoundedTensorSpec", "TensorSpec", "from_gym_space"]


def as_dtype(dtype: torch.dtype | str) -> torch.dtype:
    """A torch dtype from itself or from a name such as ``"int64"``."""
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise TypeError(f"dtype must be a torch dtype or its name, such as 'float32'; got {dtype!r}")
    return found


class TensorSpec:
    """The shape and dtype of a tensor, without its batch axis. Immutable, comparable and picklable.

    Args:
        shape: A list or tuple of sizes; ``()`` for a scalar.
        dtype: A torch dtype or its name.

    >>> TensorSpec((17,)).zeros(outer_dims=(5,)).shape
    torch.Size([5, 17])
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    _kept: ClassVar[tuple[str, ...]] = ("dtype",)

    def __init__(self, shape: Sequence[int], dtype: torch.dtype | str = torch.float32) -> None:
        self._describe(shape, dtype)

    def _describe(self, shape: Sequence[int], dtype: torch.dtype | str) -> None:
        if not isinstance(shape, (tuple, list)):
            raise TypeError(f"shape must be a list or tuple of sizes, such as (17,); got {shape!r}")
        sizes = tuple(check_int("each size in shape", size, minimum=0) for size in shape)
        vars(self).update(shape=sizes, dtype=as_dtype(dtype))

    @staticmethod
    def from_tensor(tensor: Tensor, from_dim: int = 0) -> "TensorSpec":
        """The spec of ``tensor``, leaving out its first ``from_dim`` axes."""
        return TensorSpec(tuple(tensor.shape[from_dim:]), tensor.dtype)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def numel(self) -> int:
        """The number of elements."""
        return torch.Size(self.shape).numel()

    @property
    def is_continuous(self) -> bool:
        """Whether the dtype is a floating-point one."""
        return self.dtype.is_floating_point

    @property
    def is_discrete(self) -> bool:
        """Whether the dtype is an integer or boolean one."""
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    def zeros(self, outer_dims: Sequence[int] | None = None) -> Tensor:
        """Zeros of shape ``[*outer_dims, *shape]``."""
        return torch.zeros(self._full_shape(outer_dims), dtype=self.dtype)

    def ones(self, outer_dims: Sequence[int] | None = None) -> Tensor:
        """Ones of shape ``[*outer_dims, *shape]``."""
        return torch.ones(self._full_shape(outer_dims), dtype=self.dtype)

    def randn(self, outer_dims: Sequence[int] | None = None) -> Tensor:
        """Standard normal values of shape ``[*outer_dims, *shape]``."""
        if self.is_discrete:
            raise TypeError(f"randn needs a floating-point spec, got {self}; try BoundedTensorSpec.sample")
        return torch.randn(self._full_shape(outer_dims), dtype=self.dtype)

    def with_leading(self, sizes: Sequence[int]) -> Self:
        """This spec with ``sizes`` in front of its shape."""
        spec = object.__new__(type(self))
        object.__setattr__(spec, "shape", (*sizes, *self.shape))
        for name in self._kept:  # torch 2.11 cannot compile a copy of __dict__
            object.__setattr__(spec, name, getattr(self, name))
        return spec

    def _full_shape(self, outer_dims: Sequence[int] | None) -> tuple[int, ...]:
        if outer_dims is not None and not isinstance(outer_dims, (tuple, list)):
            raise TypeError(f"outer_dims must be a list or tuple of sizes, such as (256,); got {outer_dims!r}")
        return (*(outer_dims or ()), *self.shape)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a spec is immutable: build a new one rather than set its {name}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype})"


class BoundedTensorSpec(TensorSpec):
    """A ``TensorSpec`` with inclusive bounds.

    Args:
        shape: A list or tuple of sizes.
        dtype: A torch dtype or its name.
        minimum: A number, or a list, array or tensor that broadcasts to ``shape``.
        maximum: The same.

    >>> BoundedTensorSpec((), "int64", maximum=3).maximum
    tensor(3)
    """

    _minimum: nest.Nest
    _maximum: nest.Nest
    _kept = ("dtype", "_minimum", "_maximum")

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype | str = torch.float32,
        minimum: object = 0,
        maximum: object = 1,
    ) -> None:
        self._describe(shape, dtype)
        # Kept as Python numbers, so that nothing can write into them.
        vars(self).update(_minimum=self._bound("minimum", minimum), _maximum=self._bound("maximum", maximum))
        # torch cannot order the wider unsigned integers.
        wide = torch.float64 if self.dtype in (torch.uint16, torch.uint32, torch.uint64) else self.dtype
        if not (self.minimum.to(wide) <= self.maximum.to(wide)).all():
            raise ValueError(f"minimum must not exceed maximum, got {minimum} and {maximum}")

    def _bound(self, name: str, value: object) -> nest.Nest:
        numbers = as_python(value)
        if self.is_discrete:
            limits = None if self.dtype == torch.bool else torch.iinfo(self.dtype)
            low, high = (limits.min, limits.max) if limits else (0, 1)
            if not all(low <= number <= high and number % 1 == 0 for number in nest.flatten(numbers)):
                raise ValueError(f"{name} must hold whole numbers that fit {self.dtype}, got {value}")
        bound = torch.tensor(numbers, dtype=self.dtype, device="cpu")
        sizes = zip(reversed(bound.shape), reversed(self.shape), strict=False)
        if bound.ndim > self.ndim or any(size not in (1, wanted) for size, wanted in sizes):
            raise ValueError(f"{name} has shape {list(bound.shape)}, which does not fit {list(self.shape)}")
        bound = bound.expand(self.shape)
        while bound.ndim and len(bound) and (bound == bound[0]).all():  # one form for each bound, so that they compare
            bound = bound[0]
        return bound.tolist()

    @property
    def minimum(self) -> Tensor:
        """The lower bound, as a tensor that broadcasts to ``shape``."""
        return torch.tensor(self._minimum, dtype=self.dtype, device="cpu")

    @property
    def maximum(self) -> Tensor:
        """The upper bound, as a tensor that broadcasts to ``shape``."""
        return torch.tensor(self._maximum, dtype=self.dtype, device="cpu")

    def sample(self, outer_dims: Sequence[int] | None = None) -> Tensor:
        """Values sampled uniformly within the bounds, of shape ``[*outer_dims, *shape]``."""
        low, high = self.minimum.double(), self.maximum.double()
        if not (high - low).isfinite().all():
            raise ValueError(f"cannot sample uniformly between the infinite bounds of {self}")
        uniform = torch.rand(self._full_shape(outer_dims), dtype=torch.float64, device="cpu")
        values = low + uniform * (high - low + self.is_discrete)
        values = values.floor() if self.is_discrete else values
        return values.minimum(high).to(torch.get_default_device(), self.dtype)

    def __repr__(self) -> str:
        return f"Bounded{super().__repr__()[:-1]}, minimum={self._minimum}, maximum={self._maximum})"


def from_gym_space(space: Any) -> nest.Nest:
    """The spec of a Gymnasium ``Box``, ``Discrete``, ``Dict`` or ``Tuple``.

    A float64 box becomes float32, with its bounds rounded inwards, so that what fits the spec also fits the box.
    """
    kinds = {base.__name__ for base in type(space).__mro__}  # by name, so that Gymnasium stays optional
    if "Box" in kinds:
        if space.dtype.name == "float64":
            return BoundedTensorSpec(space.shape, torch.float32, *_round_inwards(space.low, space.high))
        return BoundedTensorSpec(space.shape, space.dtype.name, space.low, space.high)
    if "Discrete" in kinds:
        return BoundedTensorSpec((), torch.int64, int(space.start), int(space.start + space.n - 1))
    if "Dict" in kinds and isinstance(space.spaces, Mapping):
        return {key: from_gym_space(part) for key, part in space.spaces.items()}
    if "Tuple" in kinds:
        return tuple(from_gym_space(part) for part in space.spaces)
    raise TypeError(f"expected a Box, Discrete, Dict or Tuple space, got {space!r}")


def _round_inwards(low: object, high: object) -> tuple[Tensor, Tensor]:
    """float32 bounds within these float64 ones, or the nearest where no float32 lies between them."""
    low, high = (torch.tensor(bound, dtype=torch.float64, device="cpu") for bound in (low, high))
    near_low, near_high = low.float(), high.float()
    inner_low = near_low.where(near_low >= low, near_low.nextafter(near_high))
    inner_high = near_high.where(near_high <= high, near_high.nextafter(near_low))
    fits = inner_low <= inner_high
    return inner_low.where(fits, near_low), inner_high.where(fits, near_high)


def check_specs(name: str, specs: nest.Nest) -> nest.Nest:
    """Return ``specs``, or raise an error if one of its leaves is not a spec."""
    if not all(isinstance(leaf, TensorSpec) for leaf in nest.flatten(specs)):
        raise TypeError(f"{name} must be a TensorSpec or a nest of them, got {specs!r}")
    return specs
