"""Clipping each member's gradients by their own norm."""

from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.core.record import check_stacked, shape_of
from alf_lite.core.stacking import as_ensemble
from alf_lite.optim.adam import Setting, check_setting


@torch.no_grad()
def clip_grad_norm_(ensemble: nn.Module, max_norm: Setting, norm_type: float = 2.0) -> Tensor:
    """Clip each member's gradients by their own norm, and return the ``[n]`` norms from before.

    ``torch.nn.utils.clip_grad_norm_`` takes one norm of all members, so that one large gradient shrinks the rest.

    Args:
        ensemble: Its gradients are changed in place.
        max_norm: A number, or one for each member. The values of a tensor on a GPU are not checked.
        norm_type: The order of the norm; ``math.inf`` for the largest entry.

    >>> from alf_lite import make_parallel
    >>> ensemble = make_parallel(nn.Linear(2, 1, bias=False), 2)
    >>> ensemble.weight.grad = torch.tensor([[[3.0, 4.0]], [[0.3, 0.4]]])
    >>> clip_grad_norm_(ensemble, 1.0)
    tensor([5.0000, 0.5000])
    """
    ensemble = as_ensemble(ensemble)
    n = shape_of(ensemble)[0]
    unread = isinstance(max_norm, Tensor) and (torch.compiler.is_compiling() or not max_norm.is_cpu)
    limit: Any = max_norm if unread else check_setting("max_norm", max_norm, n)
    if unread and limit.shape not in ((), (n,)):
        raise ValueError(f"max_norm is {list(limit.shape)} for {n} members; give one number, or one for each member")
    if not check_setting("norm_type", norm_type, None):
        raise ValueError("norm_type must be above 0")
    for path, parameter in ensemble.named_parameters():
        check_stacked(path, parameter, n)
    grads = [p.grad for p in ensemble.parameters() if p.grad is not None and p.numel()]
    if not grads:
        return next(ensemble.parameters(), torch.empty(0)).new_zeros(n)
    parts = [torch.linalg.vector_norm(grad.reshape(n, -1), norm_type, 1).to(grads[0].device) for grad in grads]
    norms = torch.linalg.vector_norm(torch.stack(parts), norm_type, 0)
    if isinstance(limit, Tensor):
        limit = limit.to(norms.device, norms.dtype, non_blocking=limit.is_cpu)
    scale = (limit / (norms + 1e-6)).clamp(max=1.0)
    for grad in grads:
        grad.mul_(scale.to(grad.device).view(n, *[1] * (grad.ndim - 1)))
    return norms
