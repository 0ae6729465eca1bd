"""Guard values around the memory that compiled kernels see."""

import contextlib
import math
from unittest import mock

import torch

from alf_lite.kernels.cpu import launch

MARGIN = 256


def fenced(tensor):
    """A copy with the same strides and NaN all around it, so that reading past its edge spoils a result."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    span = span if tensor.numel() else 0
    whole = torch.full((span + 2 * MARGIN,), math.nan)
    whole[MARGIN : MARGIN + span] = tensor.detach().as_strided((span,), (1,))
    return whole.as_strided(tensor.shape, tensor.stride(), MARGIN).detach().requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def guarded(threads=None):
    """Inside, what kernels write starts as NaN, and lies between margins that must stay untouched.

    With ``threads``, the smallest task is shared among that many. Yields the list of allocations.
    """
    made, before = [], torch.get_num_threads()

    def empty(*shape, strides=None):
        whole = torch.full((math.prod(shape) + 2 * MARGIN,), 12345.0)
        made.append(whole)
        inside = whole[MARGIN:-MARGIN].fill_(math.nan)
        return (inside.view(shape) if strides is None else inside.as_strided(shape, strides)).detach()

    with mock.patch.object(launch, "empty", empty), mock.patch.object(launch, "MIN_WORK", 1 if threads else 10**5):
        torch.set_num_threads(threads or before)
        try:
            yield made
        finally:
            torch.set_num_threads(before)
    for whole in made:
        assert (whole[:MARGIN] == 12345).all() and (whole[-MARGIN:] == 12345).all(), "a kernel wrote out of bounds"
