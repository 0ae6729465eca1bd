"""Checks on weights. Code outside can replace a weight with anything, so no kernel trusts its shape."""

from torch import Tensor

from alf_lite.errors import InputError


def check_weight(name: str, weight: Tensor | None, shape: tuple[int, ...]) -> None:
    """Check that ``weight`` is None or has ``shape``, which starts with the members."""
    if weight is not None and weight.shape != shape:
        raise InputError(
            f"expected {name} {list(shape)}, with the members first, got {list(weight.shape)}. "
            "If you replaced it, give it one row for each member"
        )


def check_stacked(name: str, weight: Tensor, n: int, axes: int) -> None:
    """Check that ``weight`` is ``n`` tensors with ``axes`` axes each."""
    if weight.ndim != axes + 1 or weight.shape[0] != n:
        check_weight(name, weight, (n, *(*[1] * axes, *weight.shape)[-axes:]))
