"""Checks tensors, and runs a compiled task on them on torch's own threads."""

import ctypes
import functools
import math
import mmap
import os
import struct
import sys
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from alf_lite.kernels.cpu.loading import LANES, entry, parallel_for
from alf_lite.kernels.memory import readable, start_of

MIN_WORK = 200_000
"""The multiplications that make another thread worth waking."""
_HUGE_PAGE, _c_library = 2 << 20, functools.cache(lambda: ctypes.CDLL(None))
_FLOAT, _CPU = torch.float32, torch.device("cpu")
_floor, _has_used_threads = 0.0, False


def _after_fork() -> None:
    # OpenMP hangs in a forked child once the parent has used it. So the child takes threads only for work on which
    # torch's own operators would too, and never if the parent is known to have used them.
    global _floor
    _floor = math.inf if _has_used_threads else 500 * MIN_WORK


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_after_fork)


def workers_for(work: int) -> int:
    """Among how many workers to share this many multiplications. It depends only on that and the thread count."""
    return 1 if work < _floor else max(1, min(torch.get_num_threads(), work // MIN_WORK))


def launch(module: str, name: str, workers: int, arguments: Sequence[int]) -> None:
    """Call the task ``name(worker, workers, address of arguments)`` for each worker, and wait for them all.

    The caller keeps alive every tensor whose address is among the arguments.
    """
    global _has_used_threads
    _has_used_threads = _has_used_threads or (workers > 1 and _floor < math.inf)
    packed = array("q", [workers, *arguments])
    grain = workers if _floor == math.inf else 1
    if parallel_for()(0, workers, grain, entry(module, name), packed.buffer_info()[0]):
        raise RuntimeError(f"torch could not run the kernel {name} on its threads")


def address(tensor: Tensor | None, shape: Sequence[int] | None = None) -> int:
    """Where a tensor starts, in floats, or 0 for None. Refuses one that a kernel could not safely read."""
    return start_of(tensor, -1, shape) >> 2


def empty(*shape: int, strides: Sequence[int] | None = None) -> Tensor:
    """Memory for a kernel to write. All of it comes from here, so that tests can put guards around it."""
    if strides is None and len(shape) > 1:
        tensor = torch.empty(*shape, dtype=_FLOAT, device=_CPU)
    else:
        tensor = torch.empty_strided(shape, strides or (1,), dtype=_FLOAT, device=_CPU)
    if type(tensor) is Tensor and tensor.nbytes >= 2 * _HUGE_PAGE:
        # Fresh memory costs a fault for each page, which can take longer than the kernel. NumPy asks for this too.
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        size = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        _c_library().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


def padded(count: int) -> int:
    """``count`` rounded up to whole vectors."""
    return (count + LANES - 1) // LANES * LANES


def bits(value: float) -> int:
    """How a ``float`` field of a named tuple is passed to a task."""
    return int.from_bytes(struct.pack("<f", value), "little")


def table(records: Iterable[Sequence[int]]) -> "array[int]":
    """Named tuples of integers in the form that ``vector.reader`` reads. Pass ``table_address`` of it."""
    return array("q", [field for record in records for field in record])


def table_address(records: "array[int]") -> int:
    return records.buffer_info()[0] >> 2


class Matmul(NamedTuple):
    """The arguments of the task ``matmul``: sizes, and then each tensor with its strides."""

    batch: int
    m: int
    k: int
    n: int
    a: int
    a_batch: int
    a_m: int
    a_k: int
    x: int
    x_batch: int
    x_k: int
    x_n: int
    out: int


def matmul(a: Tensor, x: Tensor) -> Tensor:
    """``torch.bmm`` outside autograd."""
    (batch, m, k), n = a.shape, x.shape[2]
    a, x, out = readable(a), readable(x), empty(batch, m, n)
    arguments = batch, m, k, n, address(a), *a.stride(), address(x, (batch, k, n)), *x.stride(), address(out)
    if not k:
        return out.zero_()
    launch("product", "matmul", workers_for(batch * m * k * padded(n)), arguments)
    return out
