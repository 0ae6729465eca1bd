"""Layers that combine a nest of tensors into one. They take the leaves in the order of ``nest.flatten``."""

import functools
import operator
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from alf_lite import nest
from alf_lite.core.layer import Layer
from alf_lite.core.plans import Planner
from alf_lite.core.stages import Run
from alf_lite.errors import InputError, check_bool
from alf_lite.kernels.composition import Composition
from alf_lite.kernels.context import once
from alf_lite.layers.activation import Activation, activate, as_activation
from alf_lite.nest import Nest


class _Combiner(Layer):
    _takes_nests = True

    def _leaves(self, x: Nest) -> list[Tensor]:
        leaves = nest.flatten(x)
        for leaf in leaves or [None]:
            if not isinstance(leaf, Tensor):
                raise InputError(f"expected a nest of tensors, got {nest.describe(x)}")
        return leaves

    def _reduce(self, function: Callable[[Tensor, Tensor], Tensor], x: Nest) -> Tensor:
        leaves = self._leaves(x)
        # With fewer axes, a leaf's batch would broadcast against the members of another.
        if any(leaf.ndim != leaves[0].ndim or leaf.shape[:1] != leaves[0].shape[:1] for leaf in leaves):
            raise InputError(f"expected tensors with one batch size and as many axes, got {nest.describe(x)}")
        try:
            return functools.reduce(function, leaves)
        except RuntimeError as error:
            if "must match the size" not in str(error):
                raise
            raise InputError(f"expected tensors whose features broadcast, got {nest.describe(x)}") from None


class NestConcat(_Combiner):
    """Concatenates the leaves of a nest along a feature axis.

    Args:
        nest_mask: A nest with the structure and keys of the input. Leaves whose mask is false are left out.
        dim: The feature axis.

    >>> NestConcat()({"b": torch.zeros(1, 2), "a": torch.ones(1, 1)})
    tensor([[1., 0., 0.]])
    """

    _same_for_all = True

    def __init__(self, nest_mask: Nest = None, dim: int = -1) -> None:
        super().__init__()
        if nest_mask is not None and not any(nest.flatten(nest_mask)):
            raise ValueError(f"nest_mask must keep at least one leaf, got {nest_mask!r}")
        for keep in () if nest_mask is None else nest.flatten(nest_mask):
            check_bool("each of nest_mask", keep or False)
        self.nest_mask = nest_mask
        self.dim = operator.index(dim)

    def _compute(self, x: Nest) -> Tensor:
        if self.nest_mask is not None:
            x = nest.flatten(nest.map_structure(lambda keep, leaf: leaf if keep else (), self.nest_mask, x))
        leaves = self._leaves(x)
        axis, first = self.axis(self.dim, leaves[0]), list(leaves[0].shape)
        for leaf in leaves[1:]:
            shape = list(leaf.shape)  # a list slices faster than a torch.Size
            if len(shape) != len(first) or shape[:axis] != first[:axis] or shape[axis + 1 :] != first[axis + 1 :]:
                raise InputError(f"expected tensors that differ only in dim {self.dim}, got {nest.describe(x)}")
        if self.ensemble_shape:
            return once(lambda *parts: torch.cat(parts, axis), *leaves)
        return torch.cat(leaves, axis)

    def _prepare_checked(self, planner: Planner, x: Nest) -> tuple[Nest, Run]:
        y = self._compute(x)
        if self.nest_mask is not None or type(x) not in (tuple, list) or any(map(nest.is_nested, x)) or 0 in y.stride():
            return y, NestConcat._compute
        return y, Composition(functools.partial(torch.cat, dim=self.axis(self.dim, y))).run


class AddN(_Combiner):
    """Adds the tensors of a nest."""

    def _compute(self, x: Nest) -> Tensor:
        return self._reduce(torch.add, x)


class NestSum(_Combiner):
    """Adds the leaves of a nest, or with ``average`` takes their mean, and applies ``activation``."""

    def __init__(self, average: bool = False, activation: Activation = None) -> None:
        super().__init__()
        self.average = check_bool("average", average)
        self.activation = as_activation(activation)

    def _compute(self, x: Nest) -> Tensor:
        total = self._reduce(torch.add, x)
        return activate(self.activation, total / len(nest.flatten(x)) if self.average else total)


class NestMultiply(_Combiner):
    """Multiplies the leaves of a nest elementwise, and applies ``activation``."""

    def __init__(self, activation: Activation = None) -> None:
        super().__init__()
        self.activation = as_activation(activation)

    def _compute(self, x: Nest) -> Tensor:
        return activate(self.activation, self._reduce(torch.mul, x))


class NestOuterProduct(_Combiner):
    """The flattened outer product of the flattened leaves of a nest, then ``activation``.

    With ``padding`` a 1 is appended to each leaf, so the result also holds the products of fewer leaves.

    >>> NestOuterProduct(padding=True)((torch.tensor([[2.0]]), torch.tensor([[3.0]])))
    tensor([[6., 2., 3., 1.]])
    """

    def __init__(self, activation: Activation = None, *, padding: bool = False) -> None:
        super().__init__()
        self.activation = as_activation(activation)
        self.padding = check_bool("padding", padding)

    def _compute(self, x: Nest) -> Tensor:
        rows = [leaf.unsqueeze(-1).flatten(1 + len(self.ensemble_shape)) for leaf in self._leaves(x)]
        if self.padding:
            rows = [F.pad(row, (0, 1), value=1) for row in rows]
        product = self._reduce(lambda a, b: (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2), rows)
        return activate(self.activation, product)
