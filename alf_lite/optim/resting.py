"""How a member that a call left out comes to rest, as a separate network with no gradient would.

A stacked gradient cannot be None for some members, so those get minus zero in every entry. Adding minus zero to
a number leaves it as it is, a plain zero included. So the mark lasts through accumulation, all-reduce, clipping and
compilation for exactly as long as nothing gives the member a gradient, and no record has to be kept beside it.
"""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from alf_lite.kernels.context import is_transformed

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def pick(tensor: Tensor, index: Tensor) -> Tensor:
    """These members of a stacked tensor. In its gradient, the others are marked as left out.

    Off the CPU an index may be negative, which saves the operators that would wrap it.
    """
    if not (tensor.requires_grad and torch.is_grad_enabled()) or is_transformed():
        return take_rows(tensor, index)
    tensor.is_used_in_part = True  # type: ignore[attr-defined]
    return _Pick.apply(tensor, index)


def may_rest(parameter: Tensor) -> bool:
    """Whether some members of a parameter have ever been picked. If not, its gradient need not be searched."""
    return getattr(parameter, "is_used_in_part", False)


def left_out(grad: Tensor) -> Tensor:
    """Which members have no gradient in ``grad``, as ``[n]`` booleans."""
    real = torch.view_as_real(grad) if grad.is_complex() else grad
    bits = _BITS[real.element_size()]
    # Read as an integer, minus zero is the smallest that there is.
    return real.reshape(*grad.shape[:1], -1).view(bits).amax(-1) == torch.iinfo(bits).min


def clear_gradient(parameter: Tensor, set_to_none: bool) -> None:
    """``zero_grad`` for one parameter. As in torch, a member with no gradient does not get one of zeros."""
    grad = parameter.grad
    if grad is None or set_to_none:
        parameter.grad = None
        return
    grad = grad.requires_grad_(False) if grad.grad_fn is None else grad.detach_()
    if may_rest(parameter) and grad.numel():
        grad.masked_fill_(~left_out(grad).view(-1, *[1] * (grad.ndim - 1)), 0)
    else:
        grad.zero_()


def take_rows(tensor: Tensor, index: Tensor) -> Tensor:
    """``pick`` where no gradient is needed."""
    return tensor.index_select(0, index) if tensor.is_cpu else tensor[index]


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, tensor: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = tensor.shape  # type: ignore[attr-defined]
        return take_rows(tensor, index)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, None]:
        (index,), shape = ctx.saved_tensors, ctx.shape  # type: ignore[attr-defined]
        index = index if index.is_cpu else index % shape[0]
        marks = grad.new_full(shape, complex(-0.0, -0.0) if grad.is_complex() else -0.0)
        # The picked members start from a plain zero, so that no gradient of theirs can look like the mark.
        return marks.index_fill_(0, index, 0).index_add_(0, index, grad), None
