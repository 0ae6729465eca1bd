"""The checks that a tensor passes before a compiled kernel gets its address.

A device is a number here, as ``Tensor.get_device`` gives it: that of a GPU, or -1 for the CPU.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.errors import InputError


class Weights(NamedTuple):
    shapes: tuple[torch.Size | None, ...]
    starts: tuple[int, ...]


_FLOAT, _size, _MOST_KNOWN = torch.float32, torch.UntypedStorage.nbytes, 1024
_known: dict[object, tuple[Callable[..., bool], Weights]] = {}


def start_of(tensor: Tensor | None, device: int, shape: Sequence[int] | None = None) -> int:
    """The address of a tensor, or 0 for None. Refuses one that a kernel could not safely read."""
    if tensor is None:
        return 0
    if tensor.dtype is not _FLOAT or tensor.get_device() != device:
        place = "the CPU" if device < 0 else f"cuda:{device}"
        raise InputError(f"expected float32 on {place} like the other tensors, got {tensor.dtype} on {tensor.device}")
    if shape is not None and tensor.shape != tuple(shape):
        raise InputError(f"expected a tensor of shape {list(shape)}, got {list(tensor.shape)}")
    start, span = tensor.data_ptr(), tensor.numel()
    if span and not tensor.is_contiguous():
        strides = tensor.stride()
        span = 1 + sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
    if span and (not start or 4 * (tensor.storage_offset() + span) > tensor.untyped_storage().nbytes()):
        raise InputError(f"the storage of a tensor of shape {list(tensor.shape)} has been freed or made too small")
    if start & 3 or tensor.is_neg():
        raise InputError("a kernel cannot read this tensor as it lies in memory; pass a clone() of it")
    return start


def dense_starts(tensors: Iterable[Tensor | None], device: int, copies: list[Tensor], alignment: int = 4) -> list[int]:
    """The address of each tensor, or of a contiguous and aligned copy that ``copies`` keeps alive."""
    found = []
    for t in tensors:
        if t is None:
            found.append(0)
            continue
        start, fine = t.data_ptr(), t.dtype is _FLOAT and t.get_device() == device and t.is_contiguous()
        fine = fine and start != 0 and not start % alignment and not t.is_neg()
        if fine and 4 * t.storage_offset() + t.nbytes <= t.untyped_storage().nbytes():
            found.append(start)
        else:
            start_of(readable(t), device)  # copying from a freed storage would crash
            copies.append(t.clone(memory_format=torch.contiguous_format))
            found.append(copies[-1].data_ptr())
    return found


def dense_weights(weights: Sequence[Any], device: int, copies: list[Tensor], alignment: int = 4) -> Weights:
    """The shapes and ``dense_starts`` of some tensors or Nones. Parameters are soon known again at their addresses."""
    present = [t for t in weights if t is not None]
    starts = tuple([0 if t is None else t.data_ptr() for t in weights])
    key = starts, device, torch.is_inference_mode_enabled(), *map(_size, map(Tensor.untyped_storage, present))
    known = _known.get(key)
    if known is not None and known[0](*present):
        return known[1]
    shapes = tuple([None if t is None else t.shape for t in weights])
    found = Weights(shapes, tuple(dense_starts(weights, device, copies, alignment)))
    are_distinct = len(set(starts) - {0}) == len(present)  # the check fails on tied weights
    if found.starts == starts and are_distinct and all(type(t) is nn.Parameter for t in present):
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[key] = _torch.tensor_check(present), found
    return found


def readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its memory does not simply hold its values. It may have any strides."""
    return tensor.clone() if tensor.is_neg() or tensor.data_ptr() & 3 else tensor


def dense(tensor: Tensor) -> Tensor:
    """As ``readable``, and contiguous."""
    return readable(tensor.contiguous())
