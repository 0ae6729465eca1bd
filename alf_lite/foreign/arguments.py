"""Gives foreign code its own copy of a call's arguments, and the caller what it wrote into them and returned."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from alf_lite import _torch
from alf_lite.core.comparison import is_generator, reachable
from alf_lite.core.graph import clone
from alf_lite.core.record import WRITES, Writes, describe, shape_of
from alf_lite.core.values import SCALARS, MemberList, Shared, check_members, leaves_in, map_leaves, map_tensors
from alf_lite.errors import InputError
from alf_lite.foreign.journal import storage_of, storages_of, unwrapped
from alf_lite.foreign.mutations import Outcome
from alf_lite.foreign.objects import ATOMS, Copier, Differing, Snapshot, contents, fill, is_array, walk
from alf_lite.foreign.operators import Refusal, Unbatchable
from alf_lite.foreign.views import Views

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments of a call."""


class Call(NamedTuple):
    """A call of foreign code, for all members."""

    roots: list[nn.Module]
    """The ensemble, and then any others among the arguments."""
    invoke: Callable[[Any, Inputs], Any]
    """Makes the call for one member, given the member and its arguments."""
    inputs: Inputs
    axis: int = 1
    """Where the members are in the tensors of the arguments and results."""


class Arguments:
    """The arguments for the member, or members, that ``views`` stand for.

    Args:
        enter: Makes the member's copy of a tensor that has a member axis. The copy keeps arithmetic in place off the
            caller's tensor, and lets ``.view`` work.
    """

    def __init__(self, call: Call, views: Views, enter: Callable[[Tensor], Tensor]) -> None:
        self.shape, self.axis, self.views, self.enter = shape_of(call.roots[0]), call.axis, views, enter
        self.tensors: list[tuple[Tensor, Tensor, bool]] = []
        """Each of the caller's tensors, its copy, and whether it has a member axis."""
        self.generators: list[object] = []
        self.lists: list[tuple[MemberList, Any, Any]] = []
        self.containers: list[tuple[Any, Any, dict[Any, Any]]] = []
        """Each of the caller's containers and objects, its copy, and the copy's first contents."""
        args, kwargs = call.inputs
        self.copiers: list[Copier] = []
        self.inputs: Inputs = tuple(map(self._copy, args)), {name: self._copy(value) for name, value in kwargs.items()}
        for copier in self.copiers:
            for made in copier.copies.values():
                source = copier.sources[id(made)][0]
                if type(made) is type(source) and made is not source and not isinstance(made, _UNWATCHED):
                    parts = {"bytes": made.tobytes()} if is_array(made) else contents(made)
                    self.containers.append((source, made, parts or {}))
        self.copiers.clear()  # they refer to this object, which would then keep its tensors until a collection

    def _copy(self, value: Any) -> Any:
        if isinstance(value, _LEAVES):
            return self._own(value)
        self.copiers = self.copiers or [Copier(self._own, (Distribution, Shared, MemberList)), Copier(self._common)]
        return self.copiers[0](value)

    def _own(self, value: Any) -> Any:
        n = self.shape[0]
        if isinstance(value, Tensor) and value.ndim:
            for source, copy, has_members in self.tensors:
                if source is value and has_members:  # as in attention(x, x, x)
                    return copy
            self.tensors.append((value, self.enter(check_members(value, self.shape, self.axis)), True))
            return self.tensors[-1][1]
        if isinstance(value, Distribution):
            return map_tensors(self._own, value)
        if isinstance(value, Shared):
            own = self.copiers[1](value.value)
            return Shared(own) if len(self.shape) > 1 else own
        if isinstance(value, MemberList):
            if len(value) != n:
                raise InputError(f"expected a list with an entry for each of {n} members, got {len(value)} entries")
            own = self.views.own(value, True)
            if type(own) is Differing:
                raise Unbatchable("it takes a value that differs between the members")
            self.lists.append((value, own, Snapshot(own)))
            return own
        if isinstance(value, nn.Module) and shape_of(value):
            return self.views.view(value)
        if is_array(value) and self.axis and value.shape[1:2] == (n,):
            raise InputError(
                f"got a NumPy array {list(value.shape)}, which would go to each member whole. Pass "
                "torch.as_tensor(x) to give each its own slice, or Shared(x) if all of it is for every member"
            )
        return self._common(value)

    def _common(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.tensors.append((value, clone(value) if value.layout == torch.strided else value.clone(), False))
            return self.tensors[-1][1]
        if is_generator(value):
            self.generators.append(value)
        return value.copy() if is_array(value) else value


def ensembles_in(inputs: Inputs, n: int) -> list[nn.Module]:
    """The ensembles among the arguments. Each member gets the member of the same index from them."""
    values = [value for value in (*inputs[0], *inputs[1].values()) if not isinstance(value, _LEAVES)]
    found = [leaf for leaf in leaves_in(values) if isinstance(leaf, nn.Module) and shape_of(leaf)] if values else []
    for other in found:
        if shape_of(other)[0] != n:
            raise InputError(f"expected an ensemble of {n}, got {describe(other)}; Shared(x) passes it on whole")
    return found


def deliver(outcome: Outcome, given: Sequence[Arguments], results: Sequence[Any]) -> Any:
    """The members' results as one. What they stored in arguments reaches the caller."""
    first, journal, writes = given[0], outcome.journal, WRITES.get()

    def tensor(*parts: Tensor) -> Tensor:
        for position, (source, _, has_members) in enumerate(first.tensors if writes is Writes.ALL else ()):
            if has_members and all(part is own.tensors[position][1] for part, own in zip(parts, given, strict=True)):
                return source
        y = outcome.stacked(*parts)
        return y.transpose(0, 1) if first.axis and y.ndim > len(first.shape) else y

    def leaf(*values: Any) -> Any:
        value = values[0]
        if isinstance(value, Tensor):
            return tensor(*values)
        if isinstance(value, Distribution):
            whole = map_tensors(tensor, *values)
            if outcome.is_batched and any(map(_is_mapped, reachable(whole))):
                raise Unbatchable(f"it returns a {type(value).__name__} that cannot be stacked")
            return whole
        if isinstance(value, torch.optim.Optimizer):
            raise Refusal("the members cannot make optimisers; use optim.PerMember(ensemble, lambda member: ...)")
        if (
            isinstance(value, ATOMS)
            and not getattr(value, "__closure__", None)
            and all(v is value or (isinstance(v, SCALARS) and v == value) for v in values)
        ):
            return value
        each = outcome.each(*values)
        is_one = not is_array(value) and all(v is each[0] for v in each)
        return each[0] if is_one else MemberList(each)

    def convert(*values: Any) -> Any:
        if isinstance(values[0], Tensor):
            return tensor(*values)
        for position, (source, _, _) in enumerate(first.containers):
            if all(value is own.containers[position][1] for value, own in zip(values, given, strict=True)):
                return source
        return map_leaves(leaf, *values)

    if journal.unread:
        journal.note_reading([outcome.current(part) for part in walk(list(results)) if isinstance(part, Tensor)])
    result = convert(*results)
    if writes is not Writes.NONE and (journal.targets or first.containers or first.lists):
        is_meant = (True, False) if writes is Writes.ALL else (True,)
        for copies in zip(*[own.tensors for own in given], strict=True):
            if any(journal.arguments.get(storage_of(outcome.current(copy))) in is_meant for _, copy, _ in copies):
                target, _, has_members = copies[0]
                whole = outcome.stacked(*[copy for _, copy, _ in copies])
                others = [x for x, _, _ in first.tensors if x is not target and storage_of(x) is storage_of(target)]
                before = [x.detach().clone() for x in others]
                _write_tensor(outcome, target.movedim(first.axis, 0) if has_members else target.expand_as(whole), whole)
                if not all(torch.allclose(x, old, 0, 0, True) for x, old in zip(others, before, strict=True)):
                    raise Refusal("the members store into an argument that overlaps another; pass a clone of one")
        for copies in zip(*[own.containers for own in given], strict=True):
            _write_container(outcome, copies, convert)
        for copies in zip(*[own.lists for own in given], strict=True):
            if any(not s.holds() or journal.written & storages_of(s.tensors) for _, _, s in copies):
                _fill(outcome, copies[0][0], dict(enumerate(outcome.each(*[own for _, own, _ in copies]))))
    return result


def _write_tensor(outcome: Outcome, target: Tensor, new: Tensor) -> None:
    if not target.stride(0):
        if not torch.equal(new, new[:1].expand_as(new)):
            raise InputError(
                f"the members store different values in an argument {list(target.shape[1:])} that they share. Give "
                "each its own, as in make_parallel_input(x, n).clone(), or let the code work on x.clone()"
            )
        target, new = target[0], new[0]
    outcome.journal.save(unwrapped(target))
    target.copy_(new)


def _write_container(outcome: Outcome, copies: Sequence[Any], convert: Callable[..., Any]) -> None:
    source, _, before = copies[0]
    if is_array(source):
        if any(made.tobytes() != first["bytes"] for _, made, first in copies):
            raise InputError("the members write into a NumPy array that they share; pass a tensor [B, n, ...]")
        return
    tables = [contents(made) or {} for _, made, _ in copies]
    if all(_are_identical(table, first) for table, (_, _, first) in zip(tables, copies, strict=True)):
        return
    if any(table.keys() != tables[0].keys() for table in tables):
        raise ValueError(f"the members leave different entries in the {type(source).__name__} that they are given")
    old = contents(source) or {}
    kept = {id(part): old[key] for key, part in before.items() if key in old and not isinstance(part, SCALARS)}
    new = {key: kept[id(p)] if id(p) in kept else convert(*[t[key] for t in tables]) for key, p in tables[0].items()}
    _fill(outcome, source, new)


def _fill(outcome: Outcome, target: Any, parts: dict[Any, Any]) -> None:
    outcome.journal.steps.append(functools.partial(fill, target, contents(target) or {}))
    fill(target, parts)


def _are_identical(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    return a.keys() == b.keys() and all(a[key] is b[key] for key in a)


def _is_mapped(found: tuple[Any, bool]) -> bool:
    return isinstance(found[0], nn.Module) or (isinstance(found[0], Tensor) and _torch.is_batched(found[0]))


_LEAVES = (Tensor, *SCALARS)
_UNWATCHED = (Tensor, Distribution, tuple, nn.Module)
