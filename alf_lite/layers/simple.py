"""Layers without weights. Their ``dim`` arguments count neither the batch nor the members."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Self

from alf_lite import nest
from alf_lite.core.layer import Layer
from alf_lite.core.plans import Planner
from alf_lite.core.registry import FUSERS
from alf_lite.core.stages import Run
from alf_lite.core.values import MAX_MEMBERS, map_tensors
from alf_lite.errors import InputError, check_float, check_int
from alf_lite.kernels.composition import Axes, Composition
from alf_lite.kernels.context import once
from alf_lite.nest import Nest
from alf_lite.specs import as_dtype


class Identity(Layer):
    """Returns its input, which may be a nest."""

    _takes_nests = True

    def _compute(self, x: Nest) -> Nest:
        return x


FUSERS[Identity] = lambda module, blocks: len(blocks) > 0


class _Elementwise(Layer):
    """Applies ``_leaf`` to each tensor of a nest."""

    _takes_nests = True

    def _compute(self, x: Nest) -> Nest:
        return map_tensors(lambda t: once(self._leaf, t) if self.ensemble_shape and t.ndim else self._leaf(t), x)

    def _leaf(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class Cast(_Elementwise):
    """Converts each tensor of a nest to ``dtype``, a torch dtype or its name.

    A floating-point ``dtype`` follows ``.double()`` and ``.to(dtype)``, as that of a weight does.
    """

    def __init__(self, dtype: torch.dtype | str = torch.float32) -> None:
        super().__init__()
        self.dtype = as_dtype(dtype)

    def _leaf(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.dtype.is_floating_point:
            self.dtype = fn(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        return super()._apply(fn, recurse)

    def _settings(self) -> str:
        return str(self.dtype)


class Detach(_Elementwise):
    """Stops the gradient of each tensor of a nest."""

    def _leaf(self, x: Tensor) -> Tensor:
        return x.detach()


class Scale(_Elementwise):
    """Multiplies each tensor of a nest by the number ``scale``."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = check_float("scale", scale)

    def _leaf(self, x: Tensor) -> Tensor:
        return x * self.scale

    def _settings(self) -> str:
        return str(self.scale)


class ScaleGradient(Scale):
    """Returns its input, and multiplies the gradient by the number ``scale``."""

    def _leaf(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        fixed = x.detach()
        return fixed + torch.where(fixed.isfinite(), x - fixed, 0) * self.scale


class Transpose(Layer):
    """Swaps two feature axes.

    >>> Transpose()(torch.ones(8, 2, 5)).shape
    torch.Size([8, 5, 2])
    """

    def __init__(self, dim0: int = 0, dim1: int = 1) -> None:
        super().__init__()
        self.dims = _dims("dim", (dim0, dim1))

    def _compute(self, x: Tensor) -> Tensor:
        return x.transpose(self.axis(self.dims[0], x), self.axis(self.dims[1], x))

    def _settings(self) -> str:
        return ", ".join(map(str, self.dims))


class Permute(Layer):
    """Puts the feature axes in the order ``dims``, given as several numbers or as one list.

    >>> Permute(2, 0, 1)(torch.ones(8, 84, 84, 3)).shape
    torch.Size([8, 3, 84, 84])
    """

    def __init__(self, *args: int | Sequence[int], dims: Sequence[int] | None = None) -> None:
        super().__init__()
        self.dims = _dims("dims", args or (dims or (),))

    def _compute(self, x: Tensor) -> Tensor:
        leading = range(1 + len(self.ensemble_shape))
        order = [*leading, *[self.axis(dim, x) for dim in self.dims]]
        if sorted(order) != list(range(x.ndim)):
            raise InputError(f"expected dims {self.dims} to name each feature axis of {list(x.shape)} once")
        return x.permute(order)

    def _settings(self) -> str:
        return ", ".join(map(str, self.dims))


class Reshape(Layer):
    """Gives the feature axes a new ``shape``, as several sizes or one list. One size may be -1.

    >>> Reshape(-1)(torch.ones(8, 2, 5)).shape
    torch.Size([8, 10])
    """

    _axes: int | None = None
    """Set by the ready-made networks: how many last axes are features, so that any further ones are kept."""

    def __init__(self, *args: int | Sequence[int], shape: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = _dims("shape", args or (shape or (),))
        if self.shape.count(-1) > 1 or any(size < 1 and size != -1 for size in self.shape):
            raise ValueError(f"shape must hold positive sizes and at most one -1, got {self.shape}")

    def _compute(self, x: Tensor) -> Tensor:
        sizes = x.shape
        leading = 1 + len(self.ensemble_shape) if self._axes is None else len(sizes) - self._axes
        size, known = math.prod(sizes[leading:]), abs(math.prod(self.shape))
        if size % known if -1 in self.shape else size != known:
            raise InputError(f"expected features that reshape to {list(self.shape)}, got input {list(x.shape)}")
        shape = [size // known if wanted == -1 else wanted for wanted in self.shape]
        if self.ensemble_shape and len(sizes) > leading + 1:  # this may take a copy
            return once(lambda t: t.reshape(*t.shape[:leading], *shape), x)
        return x.reshape(*sizes[:leading], *shape)

    def _prepare_checked(self, planner: Planner, x: Nest) -> tuple[Nest, Run]:
        y = self._compute(x)
        if x.shape == (*y.shape, 1):  # as at the end of every critic
            return y, Composition(Axes(range(y.ndim), operator.methodcaller("squeeze", -1))).run
        return y, Reshape._compute

    def _settings(self) -> str:
        return str(self.shape)


class Sum(Layer):
    """Sums over the feature axis ``dim``."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        (self.dim,) = _dims("dim", (dim,))

    def _compute(self, x: Tensor) -> Tensor:
        return x.sum(self.axis(self.dim, x))

    def _settings(self) -> str:
        return str(self.dim)


class OneHot(Layer):
    """Turns integers from 0 to ``num_classes - 1`` into floating-point one-hot vectors, on a new last axis."""

    one: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.num_classes = check_int("num_classes", num_classes)
        self.register_buffer("one", torch.ones(()), persistent=False)  # so that the output follows .double()

    def _compute(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            raise InputError(f"expected integers, got {x.dtype}")
        return F.one_hot(x.long(), self.num_classes).to(self.one.dtype)

    def _settings(self) -> str:
        return str(self.num_classes)


class GetFields(Layer):
    """Picks parts of a nest by their dotted paths, given as a nest or as keywords.

    >>> GetFields(first="a.0")({"a": (1, 2)})
    {'first': 1}
    """

    _takes_nests = True

    def __init__(self, field_nest: Nest = None, **fields: Nest) -> None:
        super().__init__()
        if (field_nest is None) == (not fields):
            raise ValueError("GetFields takes either a nest of paths or keywords, and needs one of the two")
        self.fields = fields or field_nest
        if not all(isinstance(path, str) for path in nest.flatten(self.fields)):
            raise TypeError(f"each path must be a string such as 'a.0', got {self.fields!r}")

    def _compute(self, x: Nest) -> Nest:
        return nest.map_structure(lambda path: nest.get_field(x, path), self.fields)

    def _settings(self) -> str:
        return repr(self.fields)


class Replicate(Layer):
    """``make_parallel_input`` as a layer: ``[B, ...]`` to ``[B, n, ...]``, without copying.

    A shared trunk with n heads is ``Sequential(trunk, Replicate(n), head.make_parallel(n))``.
    """

    _takes_nests = True

    def __init__(self, n: int) -> None:
        super().__init__()
        self.n = check_int("n", n, 1, MAX_MEMBERS)

    def _compute(self, x: Nest) -> Nest:
        axis = 1 + len(self.ensemble_shape)
        return map_tensors(lambda t: t.unsqueeze(axis).expand(*t.shape[:axis], self.n, *t.shape[axis:]), x)

    def _settings(self) -> str:
        return str(self.n)


def _dims(name: str, values: Sequence[object]) -> tuple[int, ...]:
    if len(values) == 1 and isinstance(values[0], (list, tuple)) and name != "dim":
        values = values[0]
    dims = [value for value in values if isinstance(value, SupportsIndex) and not isinstance(value, bool)]
    if len(dims) < len(values):
        raise TypeError(f"{name} must be given as integers, got {values!r}")
    return tuple(map(int, dims))
