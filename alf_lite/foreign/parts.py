"""The view of one node of an ensemble, and how to tell what has changed in either."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from alf_lite._torch import CALL_HOOKS, has_call_hooks
from alf_lite.core.comparison import BOOKKEEPING
from alf_lite.core.graph import ABSENT, STRUCTURE, attributes
from alf_lite.core.guards import guard_of
from alf_lite.foreign.journal import storages_of
from alf_lite.foreign.objects import Snapshot

NOT_STATE = {*vars(nn.Module()), *BOOKKEEPING, "ensemble_shape", "forward", "flatten_parameters"} - {"training"}


class Part:
    """The view of one node, with what is needed to tell whether the node or the view has changed."""

    def __init__(self, node: nn.Module, view: nn.Module) -> None:
        self.node: Callable[[], Any] = weakref.ref(node)  # the node may own the views
        self.view, self.children = view, dict(node._modules)
        self.helpers: dict[str, tuple[Any, Snapshot]] = {}
        """The view's copy of each attribute that holds state."""
        self.originals: list[Snapshot] = []
        self.source, self.is_stale, self.is_restless = guard_of([node]), False, False

    def settle(self) -> None:
        """Take what the view holds now as unchanged."""
        self.before, self.guard = entries(self.view), guard_of([self.view], tensors=False)
        self.hooks = {name: dict(vars(self.view)[name]) for name in CALL_HOOKS}

    def is_current(self) -> bool:
        """Whether the node is as it was when the view was made."""
        return not self.is_stale and self.source.holds() and all(map(Snapshot.holds, self.originals))

    def changes(self, written: set[object]) -> list[str]:
        """The names that the code has assigned or deleted, or whose contents it has changed."""
        names = [
            name
            for name, (_, snapshot) in self.helpers.items()
            if not snapshot.holds() or (written and not written.isdisjoint(storages_of(snapshot.tensors)))
        ]
        if not self.guard.holds():
            names += changed_entries(self.before, self.view)
            if has_call_hooks(state := vars(self.view)):
                names += [name for name, hooks in self.hooks.items() if state[name].keys() - hooks.keys()]
        return names

    def read(self, name: str) -> Any:
        """The view's value for a name."""
        if name in self.view._buffers:
            return self.view._buffers[name]
        is_lazy = name in self.helpers and name not in self.before
        return entries(self.view).get(name, self.helpers[name][0] if is_lazy else ABSENT)


class LazyAttributes(dict[str, Any]):
    """A view's table of children. ``nn.Module`` looks here for a missing attribute, which is then made."""

    def __init__(self, children: dict[str, Any], lazy: dict[str, Any], reveal: Callable[[str, Any], Any]) -> None:
        super().__init__(children)
        self.lazy, self.reveal = lazy, reveal
        self.revealed: dict[str, Any] = {}

    def __contains__(self, name: Any) -> bool:
        if name not in self.lazy or sys._getframe(1).f_code.co_name != "__getattr__":
            return super().__contains__(name)
        if name not in self.revealed:
            self.revealed[name] = self.reveal(name, self.lazy[name])
        return self.revealed[name] is not ABSENT

    def __missing__(self, name: str) -> Any:
        return self.revealed[name]


def entries(module: nn.Module) -> dict[str, Any]:
    """A node's attributes, tensors and children, by name."""
    state = attributes(module)
    found = {name: value for name, value in state.items() if name not in NOT_STATE}
    for table in STRUCTURE:
        found.update(state[table])
    return found


def changed_entries(before: dict[str, Any], module: nn.Module) -> list[str]:
    """The names that have been assigned or deleted since ``entries`` returned ``before``."""
    after = entries(module)
    return [name for name in before | after if before.get(name, ABSENT) is not after.get(name, ABSENT)]
