"""Carries what the members wrote into their views, and what they return, back to the ensemble's world."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import GeneratorType
from typing import Any

from torch import Tensor, nn

from alf_lite import _torch
from alf_lite._torch import CALL_HOOKS
from alf_lite.core.comparison import same
from alf_lite.core.graph import ABSENT, PerMember, clone
from alf_lite.core.values import SCALARS
from alf_lite.foreign.journal import Journal
from alf_lite.foreign.objects import Copier, Differing, walk
from alf_lite.foreign.operators import Unbatchable
from alf_lite.foreign.parts import Part
from alf_lite.foreign.views import Views


class Outcome:
    """What came of running ``n`` members. Its methods take a value from each of ``views``.

    The loop has a ``Views`` for each member, and vmap has one for all.

    Args:
        stacked: Makes ``[n, ...]`` of those views' tensors.
        current: A tensor's present values, if they are kept elsewhere.
    """

    def __init__(
        self,
        n: int,
        views: Sequence[Views],
        journal: Journal,
        stacked: Callable[..., Tensor],
        current: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ) -> None:
        self.n, self.views, self.journal, self.stacked, self.current = n, views, journal, stacked, current
        self.is_batched = views[0].index is None
        self.copiers: list[Copier] = []
        self.adoptions: list[tuple[Part, list[str]]] = []
        self.buffers: dict[tuple[int, ...], Tensor] = {}
        """Buffers by the ids of the views' values, so that one tensor under two names stays one."""

    def each(self, *values: Any) -> list[Any]:
        """Each member's own value, in which views have given way to the ensemble's nodes and tensors."""
        if not self.copiers:
            originals = [views.originals() for views in self.views]
            rows: dict[int, tuple[Tensor, ...]] = {}
            self.copiers = [Copier(self._leaf(i, originals[i % len(originals)], rows)) for i in range(self.n)]
        return [copier(values[i % len(values)]) for i, copier in enumerate(self.copiers)]

    def attribute(self, *values: Any) -> Any:
        """What the ensemble keeps: one value if that serves all members, and otherwise one for each."""
        first = values[0]
        if isinstance(first, SCALARS) and all(type(v) is type(first) and v == first for v in values):
            return first
        differ = any(self._is_own(part) for part in walk(first)) or not all(same(first, v, {}) for v in values)
        each = self.each(*values)
        return PerMember(each) if differ or type(first) is PerMember else each[0]

    def write_back(self, nodes: Sequence[nn.Module] | None = None) -> None:
        """Store in these nodes, or in all, what the members changed."""
        written, first = self.journal.written, self.views[0]
        if nodes is None and self.is_batched:
            groups = [[part] for part in first.changed_parts()]
        else:
            groups = [
                [views.parts[key] for views in self.views] for key in (first.parts if nodes is None else map(id, nodes))
            ]
        for parts in groups:
            names = list(dict.fromkeys([name for part in parts for name in part.changes(written)]))
            for name in names:
                self._store(parts, name)
            if names and self.is_batched:
                self.adoptions.append((parts[0], names))

    def finish(self) -> None:
        """Make the views ready for further use. Until now they had to stay as the members left them."""
        for part, names in self.adoptions:
            self.views[0].adopt(part, names)

    def _store(self, parts: list[Part], name: str) -> None:
        node, views = parts[0].node(), [part.view for part in parts]
        if self.is_batched and name in (*CALL_HOOKS, "_added_hooks"):
            raise Unbatchable("it registers hooks")
        if name in CALL_HOOKS:
            self.journal.assign(vars(node), "_added_hooks", PerMember(map(_added_hooks, parts)))
            return
        if any(name in m._parameters or name in m._modules for m in (node, *views)):
            raise ValueError(f"the members set {name!r} during a call, but parameters and layers belong in __init__")
        values = [part.read(name) for part in parts]
        alike = all(isinstance(value, Tensor) and value.shape == values[0].shape for value in values)
        if alike and (name in node._buffers or name in views[0]._buffers):
            store(node, name, self._buffer(values), True, self.journal)
        elif name not in views[0]._buffers:
            store(node, name, self.attribute(*values), False, self.journal)
        elif all(value is None for value in values):
            store(node, name, None, True, self.journal)
        else:
            raise ValueError(f"the members gave the buffer {name!r} different shapes, so it cannot be stacked")

    def _buffer(self, values: list[Tensor]) -> Tensor:
        if not self.buffers and not self.is_batched:  # stacking would copy a buffer that only gets a second name
            for key, (tensor, _, row) in self.views[0].tensors.items():
                if not (isinstance(tensor, nn.Parameter) or row.requires_grad):
                    self.buffers[tuple(id(views.tensors[key][2]) for views in self.views)] = tensor
        if (ids := tuple(map(id, values))) not in self.buffers:
            whole = self.stacked(*values)
            self.buffers[ids] = whole if whole.is_contiguous() else clone(whole)
        return self.buffers[ids]

    def _is_own(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return not self.is_batched or _torch.is_batched(self.current(value))
        return isinstance(value, Differing)

    def _leaf(self, i: int, originals: dict[int, Any], rows: dict[int, tuple[Tensor, ...]]) -> Callable[[Any], Any]:
        def leaf(value: Any) -> Any:
            if isinstance(value, nn.Module) and id(value) in originals:
                return originals[id(value)]
            if isinstance(value, Differing):
                return value.by_member[i]
            if self.is_batched and isinstance(value, Tensor) and self._is_own(value):
                if id(value) not in rows:
                    rows[id(value)] = self.stacked(value).unbind(0)
                return rows[id(value)][i]
            if self.is_batched and _may_hide_tensors(value) and id(value) not in self.views[0].copier.sources:
                raise Unbatchable(f"it makes a {type(value).__name__}")
            return value

        return leaf


def store(node: nn.Module, name: str, value: Any, is_buffer: bool, journal: Journal | None) -> None:
    """Give a node of an ensemble a new buffer, or an attribute that is common to its members or a ``PerMember``."""
    if journal is None and is_buffer and name in node._buffers:  # all that compiled code can do
        node._buffers[name] = value
        return
    assign = (journal or Journal(bool)).assign
    table, other = (node._buffers, vars(node)) if is_buffer else (vars(node), node._buffers)
    if name in other:
        assign(other, name)
    assign(table, name, *([] if value is ABSENT else [value]))


def _may_hide_tensors(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return any(map(_torch.is_batched, (*value.parameters(), *value.buffers())))
    return isinstance(value, (GeneratorType, AbstractContextManager)) or bool(getattr(value, "__closure__", None))


def _added_hooks(part: Part) -> tuple[tuple[str, int, Any], ...]:
    """The hooks that a member has registered on itself, in this call and before."""
    state = vars(part.view)
    new = [(name, key, hook) for name, old in part.hooks.items() for key, hook in state[name].items() if key not in old]
    return (*(state.get("_added_hooks") or ()), *new)
