"""Reading, writing and training single members. Every tensor is ``[n, ...]``, so one way serves all ensembles."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from alf_lite.core.comparison import difference
from alf_lite.core.graph import PerMember, all_tensors, rebuild, scratch_copy, with_members
from alf_lite.core.initialisation import Init, redraw
from alf_lite.core.record import check_stacked, describe, shape_of, uncompiled
from alf_lite.core.stacking import as_ensemble, check_index, check_indices, member
from alf_lite.errors import label
from alf_lite.members.routing import separate_repeats
from alf_lite.optim.state import check_optimizer, copy_state, reset_state

__all__ = [
    "copy_member",
    "flat_parameters",
    "load_flat_parameters",
    "reset_members",
    "select",
    "set_member",
]


@torch.no_grad()
def select(ensemble: nn.Module, indices: Sequence[int] | Tensor) -> Any:
    """A copy of these members, in this order, as a smaller ensemble. ``call_members`` runs them without copying.

    >>> from alf_lite import make_parallel
    >>> select(make_parallel(nn.Linear(4, 2), 10), [7, 2, 7]).weight.shape
    torch.Size([3, 2, 4])
    """
    ensemble, n = _checked(ensemble)
    chosen = check_indices(indices, n)
    if not chosen:
        raise ValueError("select needs at least one index")
    edit = with_members(len(chosen), lambda: chosen)
    copies = rebuild(ensemble, lambda tensor: tensor[chosen].contiguous(), edit, deep=True)
    separate_repeats(copies, lambda: chosen)
    return copies[ensemble]


@torch.no_grad()
def set_member(ensemble: nn.Module, index: int, module: nn.Module, optimizer: Optimizer | None = None) -> None:
    """Write the weights and buffers of ``module`` into one member.

    Args:
        ensemble: Changed in place. Its ``Parameter`` objects stay.
        index: The member to overwrite.
        module: Like a member in structure, settings and dtype. Its device and mode do not matter.
        optimizer: If given, the member's state in it starts afresh, as in ``reset_members``.

    >>> from alf_lite import make_parallel
    >>> ensemble, trained = make_parallel(nn.Linear(4, 2), 3), nn.Linear(4, 2)
    >>> set_member(ensemble, 1, trained)
    >>> torch.equal(ensemble.weight[1], trained.weight)
    True
    """
    ensemble, n = _checked(ensemble, optimizer)
    i = check_index(index, n)
    if not isinstance(module, nn.Module):
        raise TypeError(f"set_member expected a module, got {describe(module)}")
    old, new = member(ensemble, i), scratch_copy(uncompiled(module))
    nodes = dict(new.named_modules(remove_duplicate=False))
    for path, _, name in _own_attributes(ensemble):  # these are state, and may differ
        if path in nodes:
            vars(old.get_submodule(path))[name] = vars(nodes[path]).setdefault(name, None)
    found = difference(old, new, modes=False)
    if found:
        raise ValueError(f"cannot set member {i} from {describe(module)} that is unlike the members: {found}")
    if any(tensor.is_meta for _, tensor in all_tensors(new)):
        raise ValueError(f"cannot set member {i} from a module on the meta device, which has no values")
    _write(ensemble, i, new)
    _start_afresh(ensemble, [i], optimizer)


@torch.no_grad()
def copy_member(ensemble: nn.Module, source: int, target: int, optimizer: Optimizer | None = None) -> None:
    """Overwrite member ``target`` with member ``source``: weights, buffers, gradients and optimiser state.

    The target keeps its own optimiser settings, such as its learning rate. Of a stock optimiser, all the
    state that is ``[n, ...]`` is copied.

    >>> from alf_lite import make_parallel
    >>> ensemble = make_parallel(nn.Linear(4, 2), 3)
    >>> copy_member(ensemble, 0, 2)
    >>> torch.equal(ensemble.weight[2], ensemble.weight[0])
    True
    """
    ensemble, n = _checked(ensemble, optimizer)
    source, target = check_index(source, n), check_index(target, n)
    _write(ensemble, target, member(ensemble, source))
    for grad in _gradients(ensemble):
        grad[target] = grad[source]
    if optimizer is not None:
        copy_state(optimizer, ensemble, source, target)


@torch.no_grad()
def reset_members(
    ensemble: nn.Module,
    indices: Sequence[int] | Tensor | None = None,
    optimizer: Optimizer | None = None,
    init: Init | None = None,
) -> None:
    """Draw these members again in place, with their buffers as new and their gradients zero.

    Attributes that a module's own ``forward`` has set stay as they are.

    Args:
        ensemble: Changed in place. Its ``Parameter`` objects stay.
        indices: The members to draw. The default is all.
        optimizer: With ``optim.Adam``, the members go on exactly as under a new one. A stock optimiser
            gets back the first values of its state, but all members share its step count, which stays. So
            whatever depends on that count (bias correction, RAdam's warm-up, Adagrad's decay) does not start
            again. For ``torch.optim.Adam`` and ``AdamW``, a hook makes the next step a fresh optimiser's, in
            place of one 3.16 times as large; later steps are only near it, and no checkpoint holds the hook.
        init: As in ``make_parallel``. The default is the one that the ensemble was made with.

    >>> from alf_lite import make_parallel, optim
    >>> ensemble = make_parallel(nn.Linear(4, 2), 3)
    >>> reset_members(ensemble, [0, 2], optim.Adam(ensemble.parameters()))
    """
    ensemble, n = _checked(ensemble, optimizer)
    chosen = sorted(set(check_indices(range(n) if indices is None else indices, n)))
    redraw(ensemble, chosen, init)
    _start_afresh(ensemble, chosen, optimizer)


def flat_parameters(ensemble: nn.Module) -> Tensor:
    """A differentiable copy of all the weights as ``[n, P]``. Row i is ``parameters_to_vector`` of member i.

    >>> from alf_lite import make_parallel
    >>> flat_parameters(make_parallel(nn.Linear(4, 2), 3)).shape
    torch.Size([3, 10])
    """
    ensemble, n = _checked(ensemble)
    return torch.cat([p.reshape(n, p.numel() // n) for p in ensemble.parameters()] or [torch.empty(n, 0)], 1)


@torch.no_grad()
def load_flat_parameters(ensemble: nn.Module, flat: Tensor) -> None:
    """The inverse of ``flat_parameters``: copy ``[n, P]`` into the weights, which keep their dtype and device.

    >>> from alf_lite import make_parallel
    >>> ensemble = make_parallel(nn.Linear(4, 2), 3)
    >>> load_flat_parameters(ensemble, flat_parameters(ensemble) + 0.01 * torch.randn(3, 10))
    """
    ensemble, n = _checked(ensemble)
    sizes = [p.numel() // n for p in ensemble.parameters()]
    if not isinstance(flat, Tensor):
        raise TypeError(f"expected a tensor [{n}, {sum(sizes)}], got {describe(flat)}")
    if flat.shape != (n, sum(sizes)):
        raise ValueError(f"expected [{n}, {sum(sizes)}], with one row for each member; got {list(flat.shape)}")
    for parameter, part in zip(ensemble.parameters(), flat.split(sizes, 1), strict=True):
        parameter.copy_(part.reshape(parameter.shape))


def _checked(value: Any, optimizer: Optimizer | None = None) -> tuple[nn.Module, int]:
    """An ensemble and its size, once it is certain that writing to one member cannot fail half way."""
    ensemble = as_ensemble(value)
    n = shape_of(ensemble)[0]
    for node in ensemble.modules():
        if shape_of(node)[:1] != (n,):
            raise ValueError(f"{label(ensemble, node)} is {describe(node)}; replace it with an ensemble of {n}")
    for path, tensor in all_tensors(ensemble):
        if hasattr(tensor, "device_mesh"):  # a write to one slice of a DTensor is silently lost
            raise ValueError(f"{path!r} is sharded over processes; work on a gathered copy of the ensemble")
        check_stacked(path, tensor, n)
    check_optimizer(optimizer, ensemble)
    return ensemble, n


def _gradients(ensemble: nn.Module) -> list[Tensor]:
    return [p.grad for p in ensemble.parameters() if p.grad is not None]


def _own_attributes(ensemble: nn.Module) -> list[tuple[str, nn.Module, str]]:
    """The path, node and name of each attribute that has a value for each member."""
    nodes = ensemble.named_modules()
    return [(path, node, name) for path, node in nodes for name, v in vars(node).items() if type(v) is PerMember]


def _write(ensemble: nn.Module, i: int, module: nn.Module) -> None:
    """Move the contents of a private copy of a member into slot ``i``."""
    values = dict(all_tensors(module))
    for path, tensor in all_tensors(ensemble):
        tensor[i] = values[path]
    for path, node, name in _own_attributes(ensemble):
        old = vars(node)[name]
        vars(node)[name] = PerMember((*old[:i], vars(module.get_submodule(path))[name], *old[i + 1 :]))


def _start_afresh(ensemble: nn.Module, indices: list[int], optimizer: Optimizer | None) -> None:
    for grad in _gradients(ensemble):
        grad[indices] = 0
    if optimizer is not None:
        reset_state(optimizer, ensemble, indices)
