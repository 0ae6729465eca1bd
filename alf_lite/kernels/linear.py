"""Fully connected layers, alone or as a chain: the checks, and the choice between the two forms."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from alf_lite.errors import InputError
from alf_lite.kernels.context import check_features, is_eager, is_ordinary, is_tunable
from alf_lite.kernels.cpu import loading, mlp
from alf_lite.kernels.cuda import launch as gpu
from alf_lite.kernels.linear_compiled import compiled
from alf_lite.kernels.linear_portable import (
    Binary,
    Block,
    flattened,
    flattened_plain,
    portable,
    portable_members,
    take_members,
)
from alf_lite.kernels.shapes import check_weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``F.linear`` for each member."""
    return prepare(x, [Block(weight, bias)])(x)


def chain(x: Tensor, blocks: Sequence[Block]) -> Tensor:
    """Run ``blocks`` in turn on ``[B, n, ..., d]``, or on ``[B, ..., d]`` if the weights are plain."""
    return prepare(x, blocks)(x)


def prepare(x: Tensor, blocks: Sequence[Block]) -> Callable[[Tensor], Tensor]:
    """``chain`` with its checks and choices made.

    The result holds while the input and the weights keep their shapes, dtypes, devices and ``requires_grad``, and
    the grad mode, autocast and ``is_eager`` stay as they are.
    """
    _check(x, blocks)
    if (fused := compiled("all", x, blocks)) is None:
        return portable(x, blocks)
    axes = blocks[0][0].ndim
    return fused if x.ndim == axes else partial(flattened if axes == 3 else flattened_plain, fused)


def prepare_members(
    x: Tensor, blocks: Sequence[Block], take: Binary = take_members, place: Callable[[Tensor], Tensor] = lambda i: i
) -> Binary:
    """As ``prepare``, for ``[B, m, ..., d]`` and the int64 indices ``[m]`` of the members that take it.

    The portable form gathers the weights with ``take(weight, place(index))``, where ``place`` puts the indices on
    their device. The compiled ones read the weights where they are.
    """
    _check(x, blocks, x.shape[1:2])
    fused, gathering = compiled("members", x, blocks), portable_members(x, blocks, take)
    run: Binary = fused or (lambda x, index: gathering(x, place(index)))
    return run if x.ndim == 3 else lambda x, index: flattened(lambda h: run(h, index), x)


def routed(x: Tensor, index: Tensor, blocks: Sequence[Block]) -> Tensor | None:
    """Row ``b`` of ``[B, ..., d]`` through member ``index[b]``, or None if no compiled kernel applies."""
    _check(x, blocks, leading=1)
    if not is_eager() or (fused := compiled("rows", x, blocks)) is None:
        return None
    order = index.argsort(stable=True)
    counts = index.bincount(minlength=len(blocks[0][0])) * x.shape[1:-1].numel()
    y = flattened_plain(partial(fused, index=counts), x.index_select(0, order))
    return y.index_select(0, order.argsort())


def back_end(weight: Tensor) -> str:
    """What runs a layer with this weight, for ``summary``."""
    if weight.is_cuda and weight.ndim == 3 and is_ordinary(weight):
        reason = gpu.obstacle(weight.get_device())
        return "compiled, Triton" if reason is None else f"portable: {reason}"
    if not is_tunable(weight):
        return "portable"
    reason = loading.obstacle(mlp.KERNELS)
    return f"compiled, {loading.INSTRUCTIONS}" if reason is None else f"portable: {reason}"


def _check(x: Tensor, blocks: Sequence[Block], members: Sequence[int] | None = None, leading: int = 2) -> None:
    """Check every shape. ``x`` has ``leading`` axes in front if the weights are stacked, the second for ``members``."""
    sizes, first = x.shape, blocks[0][0].shape
    if not 2 <= len(first) <= 3:
        raise InputError(f"expected a weight [outputs, inputs], or [n, outputs, inputs], got {list(first)}")
    n, width = first[:-2], first[-1]
    if len(sizes) <= leading * len(n) or sizes[-1] != width:
        check_features(x, (width,), leading * len(n))
    if n and leading == 2 and sizes[1] != (members or n)[0]:
        raise InputError(f"expected input [B, {n[0]}, ...], got {list(sizes)}")
    for weight, *vectors in [block[:4] for block in blocks]:
        shape = weight.shape
        if shape[:-2] != n or len(shape) < 2:
            check_weight("weight", weight, (*n, *(1, 1, *shape)[-2:]))
        if shape[-1] != width:
            raise InputError(f"expected {shape[-1]} features, got {width}")
        width = shape[-2]
        for name, vector in zip(("bias", "the norm's weight", "the norm's bias"), vectors, strict=True):
            if vector is not None:
                check_weight(name, vector, (*n, width))
