"""Selecting, joining, overwriting and resetting members. Each edit happens whole or not at all, even on Ctrl-C."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from alf_lite.core.assembly import M, overwrite, own_copy
from alf_lite.core.comparison import counterparts, difference, same
from alf_lite.core.constructors import Remembered
from alf_lite.core.gradient_hooks import member_hooks, set_member_hooks
from alf_lite.core.graph import all_tensors, differs_by_member, own_tensors, rebuild, with_members
from alf_lite.core.initialisation import Init, reinitialise
from alf_lite.core.origins import amend, origin_of
from alf_lite.core.record import check_stacked, describe, shape_of, uncompiled
from alf_lite.core.stacking import as_ensemble, check_index, check_indices, member
from alf_lite.core.validation import check_copyable
from alf_lite.errors import label
from alf_lite.optim.gathering import Opt, gather_optimizer
from alf_lite.optim.state import check_optimizer, copy_state, reset_state

Indices: TypeAlias = Sequence[int] | Tensor


@overload
def select(ensemble: M, indices: Indices) -> M: ...
@overload
def select(ensemble: M, indices: Indices, optimizer: Opt) -> tuple[M, Opt]: ...
def select(ensemble: nn.Module, indices: Indices, optimizer: Optimizer | None = None) -> object:
    """A copy of these members, in this order, as another ensemble. ``call_members`` runs them without copying.

    With an ``optimizer``, the result is that ensemble and a new optimiser, in which the members go on as they were.

    >>> from alf_lite import make_parallel
    >>> select(make_parallel(nn.Linear(4, 2), 10), [7, 2, 7]).weight.shape
    torch.Size([3, 2, 4])
    """
    source, n = _checked(ensemble, optimizer)
    chosen = check_indices(indices, n)
    if not chosen:
        raise ValueError("select needs at least one index")
    edit = with_members(len(chosen), lambda: chosen)
    copies = rebuild(source, lambda tensor: tensor.detach()[chosen].contiguous(), edit, deep=True)
    for node, new in copies.items():
        for name, tensor in own_tensors(node).items():
            if hooks := member_hooks(tensor):
                set_member_hooks(getattr(new, name), {k: hooks[i] for k, i in enumerate(chosen)})
    if len(set(chosen)) < len(chosen) and any(differs_by_member(vars(node)) for node in copies):
        members = (own_copy(source, i) for i in chosen)  # so that a repeated member has attributes of its own
        overwrite(copies[source], range(len(chosen)), members, new=True)()
    result = copies[source]
    return result if optimizer is None else (result, gather_optimizer([(optimizer, source, chosen)], result))


@overload
def join(ensembles: Sequence[M]) -> M: ...
@overload
def join(ensembles: Sequence[M], optimizers: Sequence[Opt]) -> tuple[M, Opt]: ...
def join(ensembles: Sequence[nn.Module], optimizers: Sequence[Optimizer] | None = None) -> object:
    """One ensemble with copies of the members of several, in order. They must have one structure.

    With an optimiser for each, the result is that ensemble and a new optimiser, as in ``select``.

    >>> from alf_lite import make_parallel
    >>> join([make_parallel(nn.Linear(4, 2), n) for n in (2, 3)]).weight.shape
    torch.Size([5, 2, 4])
    """
    if not isinstance(ensembles, (list, tuple)) or not ensembles:
        raise TypeError(f"join expected a list of one or more ensembles, got {describe(ensembles)}")
    if optimizers is not None and not (isinstance(optimizers, (list, tuple)) and len(optimizers) == len(ensembles)):
        raise TypeError(f"optimizers must be a list with one for each of the {len(ensembles)} ensembles")
    (first, start), *others = parts = list(map(_checked, ensembles, optimizers or [None] * len(ensembles)))
    for position, (other, _) in enumerate(others, 1):
        if found := difference(member(first, 0), member(other, 0)):
            raise ValueError(f"cannot join ensembles 0 and {position}, whose members differ in structure: {found}")
    total = start + sum(n for _, n in others)
    result = select(first, [*range(start), *[0] * (total - start)])
    overwrite(result, range(start, total), (own_copy(e, i) for e, n in others for i in range(n)), new=True)()
    if not all(_made_alike(first, other) for other, _ in others):
        lost = Remembered(None, loss="is not known, as it was joined from ensembles that were made in different ways")
        for node in result.modules():
            amend(node, constructor=lost)
    if optimizers is None:
        return result
    sources = [(optimizer, part, list(range(n))) for optimizer, (part, n) in zip(optimizers, parts, strict=True)]
    return result, gather_optimizer(sources, result)


def set_member(ensemble: nn.Module, index: int, module: nn.Module, optimizer: Optimizer | None = None) -> None:
    """Write the weights, buffers and attributes of ``module`` into one member.

    Args:
        ensemble: Changed in place. Its ``Parameter`` objects stay.
        index: The member to overwrite.
        module: Like a member in structure and dtype. Its device and mode do not matter.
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
    new = uncompiled(module)
    if found := difference(member(ensemble, i), new, modes=False):
        raise ValueError(f"cannot set member {i} from {describe(module)} that is unlike the members: {found}")
    if any(tensor.is_meta for _, tensor in all_tensors(new)):
        raise ValueError(f"cannot set member {i} from a module on the meta device, which has no values")
    check_copyable(new)
    _start_afresh(ensemble, [i], optimizer, overwrite(ensemble, [i], [new]))


def load_members(
    ensemble: nn.Module,
    state_dict: Mapping[str, Tensor],
    indices: Indices | None = None,
    optimizer: Optimizer | None = None,
) -> None:
    """Load the ``state_dict`` of one plain module into these members. The default is all.

    With an ``optimizer``, their state in it starts afresh, as in ``reset_members``.

    >>> from alf_lite import make_parallel
    >>> ensemble, trained = make_parallel(nn.Linear(4, 2), 3), nn.Linear(4, 2)
    >>> load_members(ensemble, trained.state_dict())
    >>> torch.equal(ensemble.weight[2], trained.weight)
    True
    """
    ensemble, n = _checked(ensemble, optimizer)
    chosen = _some_or_all(indices, n)

    def loaded(i: int) -> nn.Module:
        plain = own_copy(ensemble, i)
        plain.load_state_dict(state_dict)
        return plain

    _start_afresh(ensemble, chosen, optimizer, overwrite(ensemble, chosen, map(loaded, chosen)))


def copy_member(ensemble: nn.Module, source: int, target: int, optimizer: Optimizer | None = None) -> None:
    """Overwrite member ``target`` with member ``source``: weights, buffers, attributes, gradients and optimiser state.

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
    write = overwrite(ensemble, [target], [own_copy(ensemble, source)])

    def edit() -> None:
        write()
        for grad in _gradients(ensemble):
            grad[target] = grad[source]
        if optimizer is not None:
            copy_state(optimizer, ensemble, source, target)

    _finish(edit)


def reset_members(
    ensemble: nn.Module, indices: Indices | None = None, optimizer: Optimizer | None = None, init: Init | None = None
) -> None:
    """Replace these members with new ones: new weights, buffers and attributes as at the start, and zero gradients.

    They come from the ensemble's constructor if it has one. An attribute that you assigned on the ensemble stays.

    Args:
        ensemble: Changed in place. Its ``Parameter`` objects stay.
        indices: The members to replace. The default is all.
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
    chosen = _some_or_all(indices, n)
    _start_afresh(ensemble, chosen, optimizer, reinitialise(ensemble, chosen, init))


def flat_parameters(ensemble: nn.Module) -> Tensor:
    """A differentiable copy of all the weights as ``[n, P]``. Row i is ``parameters_to_vector`` of member i.

    >>> from alf_lite import make_parallel
    >>> flat_parameters(make_parallel(nn.Linear(4, 2), 3)).shape
    torch.Size([3, 10])
    """
    ensemble, n = _checked(ensemble)
    return torch.cat([p.reshape(n, p.numel() // n) for p in ensemble.parameters()] or [torch.empty(n, 0)], 1)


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
    pairs = list(zip(ensemble.parameters(), flat.split(sizes, 1), strict=True))
    _finish(lambda: [parameter.copy_(part.reshape(parameter.shape)) for parameter, part in pairs])


def _checked(value: object, optimizer: Optimizer | None = None) -> tuple[nn.Module, int]:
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


def _some_or_all(indices: Indices | None, n: int) -> list[int]:
    return sorted(set(check_indices(range(n) if indices is None else indices, n)))


def _gradients(ensemble: nn.Module) -> list[Tensor]:
    return [t.grad for t in set(dict(all_tensors(ensemble)).values()) if t.is_leaf and t.grad is not None]


def _made_alike(a: nn.Module, b: nn.Module) -> bool:
    """Whether two ensembles of one structure would make their new members in the same way."""

    def recipe(node: nn.Module) -> list[object]:
        origin = origin_of(node)
        functions = [kept and (kept.get() or id(kept)) for kept in (origin.constructor, origin.init)]
        return [functions, replace(origin, constructor=None, init=None)]

    twins = counterparts(a, b)
    return all(same(recipe(node), recipe(twins[node]), twins) for node in a.modules())


def _start_afresh(
    ensemble: nn.Module, indices: list[int], optimizer: Optimizer | None, write: Callable[[], None]
) -> None:
    def edit() -> None:
        write()
        for grad in _gradients(ensemble):
            grad[indices] = 0
        if optimizer is not None:
            reset_state(optimizer, ensemble, indices)

    _finish(edit)


def _finish(edit: Callable[[], object]) -> None:
    """Run an edit that is safe to repeat. If it is interrupted, complete it before passing the interruption on."""
    try:
        with torch.no_grad():
            edit()
    except (KeyboardInterrupt, SystemExit):
        _finish(edit)
        raise
