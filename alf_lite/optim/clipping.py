"""Clipping each member's gradients by their own norm."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.core.record import check_stacked, describe, shape_of
from alf_lite.optim.settings import Setting, check_number, check_setting, count_members, upload

# On the CPU, copying a larger gradient than this beside the others costs more than taking its own norm.
_WORTH_JOINING = 8192
_mul_ = _torch.on_lists("mul_")


@torch.no_grad()
def clip_grad_norm_(
    ensemble: nn.Module | Tensor | Iterable[nn.Module | Tensor], max_norm: Setting, norm_type: float = 2.0
) -> Tensor:
    """Clip each member's gradients by their own norm, and return the ``[n]`` norms from before.

    ``torch.nn.utils.clip_grad_norm_`` takes one norm of all members, so that one large gradient shrinks the rest.

    Args:
        ensemble: An ensemble, several of one size, a module that holds them, or their parameters. Member i of
            each counts towards norm i. The gradients are changed in place.
        max_norm: A number, or one for each member. The values of a tensor on a GPU are not checked.
        norm_type: The order of the norm; ``math.inf`` for the largest entry.

    >>> from alf_lite import make_parallel
    >>> ensemble = make_parallel(nn.Linear(2, 1, bias=False), 2)
    >>> ensemble.weight.grad = torch.tensor([[[3.0, 4.0]], [[0.3, 0.4]]])
    >>> clip_grad_norm_(ensemble, 1.0)
    tensor([5.0000, 0.5000])
    """
    params = _collect(ensemble)
    n = count_members(params)
    limit: float | Tensor
    if isinstance(max_norm, Tensor) and (torch.compiler.is_compiling() or not max_norm.is_cpu):
        limit = max_norm
        if limit.shape not in ((), (n,)):
            raise ValueError(f"max_norm is {list(limit.shape)} for {n} members; give one number, or one for each")
    else:
        limit = check_setting("max_norm", max_norm, params)
    if not check_number("norm_type", norm_type):
        raise ValueError("norm_type must be above 0")
    grads = [p.grad for p in params if p.grad is not None and p.numel()]
    if not grads:
        return params[0].new_zeros(n)
    kinds = [(grad.device, grad.ndim) for grad in grads]
    device, rows = kinds[0][0], [grad if grad.ndim == 2 else grad.reshape(n, -1) for grad in grads]
    if any(place != device for place, _ in kinds):
        rows = [torch.linalg.vector_norm(row, norm_type, 1, keepdim=True).to(device) for row in rows]
    elif device.type == "cpu":
        rows = [torch.linalg.vector_norm(r, norm_type, 1, True) if r.numel() > _WORTH_JOINING else r for r in rows]
    norms = torch.linalg.vector_norm(torch.cat(rows, 1), norm_type, 1)
    if isinstance(limit, Tensor):
        limit = upload(limit, device, norms.dtype)
    scale = (limit / (norms + 1e-6)).clamp_(max=1.0)
    scales = {(place, axes): scale.to(place).view(n, *[1] * (axes - 1)) for place, axes in dict.fromkeys(kinds)}
    _mul_(grads, [scales[kind] for kind in kinds])
    return norms


def _collect(given: object) -> list[Tensor]:
    """The parameters in ``given``, each once."""
    several = isinstance(given, Iterable) and not isinstance(given, (nn.Module, Tensor))
    found: list[Tensor] = []
    for item in given if several else [given]:  # type: ignore[attr-defined]
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, nn.Module) and shape_of(item):
            n, own = shape_of(item)[0], [p for m in item.modules() for p in m._parameters.values() if p is not None]
            if not all(p.ndim and p.shape[0] == n for p in own):
                for path, parameter in item.named_parameters():
                    check_stacked(path, parameter, n)
            found += own or [torch.empty(n, 0)]
        elif isinstance(item, nn.Module) and not list(item.parameters(recurse=False)):
            found += [p for child in item.children() if list(child.parameters()) for p in _collect(child)]
        else:
            raise TypeError(f"expected an ensemble, got {describe(item)}; pass only ensembles or their parameters")
    if not found:
        raise ValueError("clip_grad_norm_ got no parameters; an iterator such as parameters() can be used only once")
    return list(dict.fromkeys(found))
