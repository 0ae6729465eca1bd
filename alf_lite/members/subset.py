"""Some members of an ensemble as a smaller one, for one call. ``call_members``, ``route`` and sharding run on it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.core.graph import ABSENT, PerMember, differs_by_member, rebuild, with_members
from alf_lite.core.guards import Plans, guard_of, plans_of
from alf_lite.core.record import is_hooked, record_of, shape_of
from alf_lite.core.registry import KERNELS, is_known
from alf_lite.core.values import map_tensors
from alf_lite.foreign.arguments import ensembles_in
from alf_lite.foreign.journal import LISTENER, Journal, storage_of, storages_of
from alf_lite.foreign.mutations import store
from alf_lite.foreign.parts import changed_entries, entries
from alf_lite.kernels.context import is_eager

Indices = Callable[[], Sequence[int]]
Merge = Callable[[nn.Module, str, Any], Any]
"""Given a node, a name and the subset's new value, makes the value for the whole ensemble."""


class Subset:
    """A view of the members at ``indices()``, whose tensors are ``take(tensor)``."""

    def __init__(self, ensemble: nn.Module, count: int, indices: Indices, take: Callable[[Tensor], Tensor]) -> None:
        views = rebuild(ensemble, take, with_members(count, indices))
        self.members, self.indices = views[ensemble], indices
        # Known code writes only the statistics of its norms. Other code may write anything, in its children too.
        self.is_foreign = not all(is_known(node) and node.__dict__.get("max_norm") is None for node in views)
        self.needs_journal = self.is_foreign and any(map(_batches_itself, views))
        writers = [node for node in views if self.is_foreign or _keeps_statistics(node)]
        self.writers = [(node, views[node], entries(views[node])) for node in writers]
        """Each node that may be written into, its view, and what that held at first."""
        self.written: set[object] = set()

    def call(self, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a method of the members, and note which tensors they write into."""
        if ensembles_in((args, kwargs), shape_of(self.members)[0]):
            raise ValueError("some members cannot be given a whole ensemble; call them all, or pass Shared(x)")
        function = self.members if method == "forward" else getattr(self.members, method)
        if not self.is_foreign or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        journal: Any = contextlib.nullcontext()
        if self.needs_journal:  # that of no wrapper would see the writes
            journal = Journal(storages_of([*self.members.parameters(), *self.members.buffers()]).__contains__)
        token = LISTENER.set(self.written)
        try:
            with journal:
                return function(*args, **kwargs)
        finally:
            LISTENER.reset(token)

    def written_in_place(self) -> list[tuple[nn.Module, str, Tensor]]:
        """The node, name and new values of each tensor that has been written into and not replaced."""
        found: list[tuple[nn.Module, str, Any]] = []
        eager = is_eager()
        for node, view, before in self.writers:
            tensors: dict[str, Any] = {**(view._parameters if eager else {}), **view._buffers}
            for name, new in tensors.items():
                if new is before.get(name) and new is not None:
                    is_written = name in view._buffers and (_keeps_statistics(node) or torch.compiler.is_compiling())
                    if is_written or (self.written and storage_of(new) in self.written):
                        found.append((node, name, new))
        return found

    def write_back(self, merge_buffer: Merge, journal: Journal | None = None) -> None:
        """Carry into the ensemble the buffers and attributes that the members have replaced."""
        changes = []
        for node, view, before in self.writers:
            for name in changed_entries(before, view) if is_eager() else _rebound(before, view):
                is_buffer = name in view._buffers
                merged = merge_buffer(node, name, view._buffers[name]) if is_buffer else NotImplemented
                is_buffer = merged is not NotImplemented
                changes.append((node, name, merged if is_buffer else self._merge(node, view, name), is_buffer))
        for change in changes:  # only now, as a merge may refuse
            store(*change, journal)

    def _merge(self, node: nn.Module, view: nn.Module, name: str) -> PerMember:
        old, new = (m._buffers.get(name, vars(m).get(name, ABSENT)) for m in (node, view))
        if name in view._buffers:
            new = None if new is None else PerMember(new.unbind(0))
        if name in node._buffers and old is not None:
            old = PerMember(old.unbind(0))
        values = list(old) if type(old) is PerMember else [old] * shape_of(node)[0]
        for position, i in enumerate(self.indices()):
            values[i] = new[position] if type(new) is PerMember else new
        return PerMember(values)


class Spare:
    """A subset of foreign code that serves one call without gradients after another, and so keeps its views.

    Each call gives its tensors the data of other members. It is kept for as long as the code changes nothing.
    """

    def __init__(self, ensemble: nn.Module, subset: Subset) -> None:
        self.subset, views = subset, [view for _, view, _ in subset.writers]
        for view in views:
            vars(view)["_plans"] = Plans()
            plans_of(view)
        self.source, self.guard = guard_of(list(ensemble.modules())), guard_of(views, tensors=False)
        self.tensors = dict(zip(guard_of(views).tensors, self.source.tensors, strict=True))

    @staticmethod
    def call(ensemble: nn.Module, count: int, indices: Indices, take: Any, *call: Any) -> tuple[Any, Subset | None]:
        """``Subset.call`` on a spare subset or a new one. Also returns the subset, if it may have been changed."""
        plans = plans_of(ensemble) if is_eager() and not torch.is_grad_enabled() else None
        kind = None if plans is None else (Spare, count, torch.is_inference_mode_enabled())
        spare = None if plans is None else plans.pop(kind, None)
        if spare is not None and spare.source.holds():
            subset = spare.subset
            subset.indices, subset.writers[0] = indices, (ensemble, *subset.writers[0][1:])
            for new, old in spare.tensors.items():
                new.data = take(old)
        else:
            subset, spare = Subset(ensemble, count, indices, take), None
            nodes = [node for node, _, _ in subset.writers] if plans is not None and subset.is_foreign else []
            if nodes and not any(differs_by_member(vars(node)) or _keeps_statistics(node) for node in nodes):
                spare = Spare(ensemble, subset)
        result = subset.call(*call)
        if plans is None or spare is None or subset.written or not spare.guard.holds():
            return result, subset
        subset.writers[0] = (subset.members, *subset.writers[0][1:])  # it must not refer to its owner
        plans.add(kind, spare)
        return map_tensors(lambda y: y.detach() if y in spare.tensors else y, result), None


def _rebound(before: dict[str, Any], view: nn.Module) -> list[str]:
    return [name for name, new in view._buffers.items() if new is not before.get(name)]


def _keeps_statistics(node: nn.Module) -> bool:
    return node.training and "running_mean" in node._buffers


def _batches_itself(node: nn.Module) -> bool:
    kind = record_of(node).member_type
    return is_hooked(node) or (not is_known(node) and (kind is None or kind in KERNELS))
