"""Some members of an ensemble as a smaller one, for one call. ``call_members``, ``route`` and sharding run on it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.core.graph import ABSENT, PerMember, rebuild, with_members
from alf_lite.core.record import is_hooked, record_of, shape_of
from alf_lite.core.registry import KERNELS, is_known
from alf_lite.foreign.arguments import ensembles_in
from alf_lite.foreign.journal import LISTENER, Journal, storages_of
from alf_lite.foreign.mutations import store
from alf_lite.foreign.views import changed_entries, entries
from alf_lite.kernels.context import is_eager

Merge = Callable[[nn.Module, str, Any], Any]
"""Given a node, a name and the subset's new value, makes the value for the whole ensemble."""


class Subset:
    """A view of the members at ``indices()``, whose tensors are ``take(tensor)``."""

    def __init__(
        self, ensemble: nn.Module, count: int, indices: Callable[[], Sequence[int]], take: Callable[[Tensor], Tensor]
    ) -> None:
        self.views, self.indices = rebuild(ensemble, take, with_members(count, indices)), indices
        self.members = self.views[ensemble]
        # Known code writes only the statistics of its norms. Other code may write anything, in its children too.
        self.is_foreign = not all(is_known(node) and node.__dict__.get("max_norm") is None for node in self.views)
        self.writers = [node for node in self.views if self.is_foreign or _keeps_statistics(node)]
        self.before = {node: entries(self.views[node]) for node in self.writers}
        self.written: set[object] = set()

    def call(self, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a method of the members, and note which tensors they write into."""
        if ensembles_in((args, kwargs), shape_of(self.members)[0]):
            raise ValueError("some members cannot be given a whole ensemble; call them all, or pass Shared(x)")
        function = self.members if method == "forward" else getattr(self.members, method)
        if not self.is_foreign or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        journal: Any = contextlib.nullcontext()
        if any(map(_batches_itself, self.views)):  # no journal of a wrapper would see its writes
            views = self.views.values()
            journal = Journal(storages_of(t for v in views for t in (*v.parameters(), *v.buffers())).__contains__)
        token = LISTENER.set(self.written)
        try:
            with journal:
                return function(*args, **kwargs)
        finally:
            LISTENER.reset(token)

    def written_in_place(self) -> list[tuple[nn.Module, str, Tensor]]:
        """The node, name and new values of each tensor that has been written into and not replaced."""
        found = []
        for node in self.writers:
            view, eager = self.views[node], is_eager()
            for name, new in {**(view._parameters if eager else {}), **view._buffers}.items():
                if new is not None and new is self.before[node].get(name):
                    is_written = name in view._buffers and (_keeps_statistics(node) or torch.compiler.is_compiling())
                    if is_written or not self.written.isdisjoint(storages_of([new])):
                        found.append((node, name, new))
        return found

    def write_back(self, merge_buffer: Merge, journal: Journal | None = None) -> None:
        """Carry into the ensemble the buffers and attributes that the members have replaced."""
        changes = []
        for node in self.writers:
            view = self.views[node]
            for name in changed_entries(self.before[node], view) if is_eager() else _rebound(self.before[node], view):
                new = view._buffers.get(name, vars(view).get(name, ABSENT)) if is_eager() else view._buffers[name]
                merged = merge_buffer(node, name, new) if name in view._buffers else NotImplemented
                is_buffer = merged is not NotImplemented
                changes.append((node, name, merged if is_buffer else self._merge(node, name, new), is_buffer))
        for change in changes:  # only now, as a merge may refuse
            store(*change, journal)

    def _merge(self, node: nn.Module, name: str, new: Any) -> PerMember:
        old = node._buffers.get(name, vars(node).get(name, ABSENT))
        if name in self.views[node]._buffers:
            new = None if new is None else PerMember(new.unbind(0))
        if name in node._buffers and old is not None:
            old = PerMember(old.unbind(0))
        values = list(old) if type(old) is PerMember else [old] * shape_of(node)[0]
        for position, i in enumerate(self.indices()):
            values[i] = new[position] if type(new) is PerMember else new
        return PerMember(values)


def _rebound(before: dict[str, Any], view: nn.Module) -> list[str]:
    return [name for name, new in view._buffers.items() if new is not before.get(name)]


def _keeps_statistics(node: nn.Module) -> bool:
    return node.training and "running_mean" in node._buffers


def _batches_itself(node: nn.Module) -> bool:
    kind = record_of(node).member_type
    return is_hooked(node) or (not is_known(node) and (kind is None or kind in KERNELS))
