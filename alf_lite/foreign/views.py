"""The plain modules on which a member's code runs. They are views of the ensemble's live weights."""

import enum
import functools
import itertools
import numbers
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite._torch import CALL_HOOKS
from alf_lite.core.comparison import is_generator, same
from alf_lite.core.graph import (
    ABSENT,
    FSDP_PREFIX,
    PerMember,
    is_optimiser,
    link_weights,
    view_state,
    without_axis,
)
from alf_lite.core.guards import Guard, Plans, facts_of, tensors_of
from alf_lite.core.record import is_ours, member_type, record_of, shape_of
from alf_lite.core.registry import is_known
from alf_lite.foreign.journal import storage_of, storages_of
from alf_lite.foreign.mentions import names_in, names_in_method
from alf_lite.foreign.objects import ATOMS, Copier, Differing, Snapshot, has_hidden_state, is_array, shallow_copy, walk
from alf_lite.foreign.operators import Refusal, Unbatchable
from alf_lite.foreign.parts import NOT_STATE, LazyAttributes, Part
from alf_lite.foreign.torch_nn import VIEW_FORWARDS

# An attribute with more parts, or an array with more bytes, is copied only if the code reads it.
_MANY_PARTS, _MANY_BYTES = 1000, 1 << 16
# Stacking more tensors of attributes than this, at every call, would be slower than the loop.
_MAX_STACKED = 256
# Values that need no copy. The numbers include NumPy's, as which an environment gives its sizes.
_FIXED = (*ATOMS, numbers.Number)
# A stand-in cannot notice `is`.
_COMPARED_BY_IDENTITY = (bool, enum.Enum, type, types.FunctionType, types.BuiltinFunctionType)


class Views:
    """A view of each node of some ensembles, for one member or, under vmap, for all at once.

    Args:
        roots: The ensembles. Hooks that were registered on them have run already, so their views have none.
        convert: Turns a tensor ``[n, ...]`` into the member's.
        index: The member, or None for all.
        prepare: Called with these views, each node and its new view.
    """

    def __init__(
        self,
        roots: Sequence[nn.Module],
        convert: Callable[[Tensor], Tensor],
        index: int | None = None,
        prepare: Callable[["Views", nn.Module, nn.Module], None] | None = None,
    ) -> None:
        self.convert, self.index, self.prepare = convert, index, prepare
        self.unhooked = list(map(id, roots))
        self.parts: dict[int, Part] = {}
        self.tensors: dict[int, tuple[Tensor, object, Tensor]] = {}
        self.generators: dict[int, object] = {}
        self.kernels = Plans()
        self.functions: set[Any] = set()
        self.failure: Exception | None = None
        self.mode: Any = None
        self.may_seed = False
        self.storages: set[object] | None = None
        self._start_copying()
        self.roots = [self.view(root) for root in roots]
        self._finish_loading()

    def refresh(self, nodes: Sequence[nn.Module] | None = None) -> bool:
        """Bring the views of these nodes, or of all, up to date. False if that cannot be done."""
        parts = self._suspects(self.source) if nodes is None else [self.parts[id(node)] for node in nodes]
        stale = [part for part in parts if not part.is_current()]
        if not stale:
            return True
        self.kernels.clear()
        if any(part.node() is None or part.children != part.node()._modules for part in stale):
            return False
        self._start_copying()
        for part in parts:  # attributes of several nodes may share a helper, so all are copied together
            if part in stale or part.helpers:
                self._load(part.node(), part.view)
        self._finish_loading()
        live = {id(tensor) for part in self.parts.values() for tensor in part.source.tensors}
        self.tensors = {key: entry for key, entry in self.tensors.items() if key in live}
        return True

    def changed_parts(self) -> list[Part]:
        """The parts that the code may have changed."""
        return self._suspects(self.guard)

    def adopt(self, part: Part, names: list[str]) -> None:
        """Follow a node to which what its view changed has been written back."""
        node, view = part.node(), part.view
        if not all(isinstance(view._buffers.get(name), Tensor) and name in part.before for name in names):
            part.is_stale = True
            names = []
        if names:  # a normaliser does this at every call, so its view is not made again
            gone = {id(part.before[name]) for name in names}
            self.tensors = {key: entry for key, entry in self.tensors.items() if id(entry[2]) not in gone}
            for name in names:
                view._buffers[name] = part.before[name] = self._tensor(node._buffers[name])
            part.source.renew(tensors_of([node]))
            part.guard.renew()
        if not part.is_restless:
            part.is_restless = True
            self._join_guards()

    def _suspects(self, guard: Guard) -> list[Part]:
        return self.restless if guard.holds() else list(self.parts.values())

    def _join_guards(self) -> None:
        """One guard on each side serves for all the parts that usually stay as they are."""
        self.restless = [part for part in self.parts.values() if part.is_restless]
        quiet = [part for part in self.parts.values() if not part.is_restless]
        self.source, self.guard = Guard.of_all(p.source for p in quiet), Guard.of_all(p.guard for p in quiet)

    def view(self, node: nn.Module) -> nn.Module:
        """The view of a node."""
        return self.parts[id(node)].view if id(node) in self.parts else self._load(node, None)

    def is_watched(self, storage: object) -> bool:
        """Whether this is the storage of a tensor that outlives the call."""
        if self.storages is None:
            helpers = [s.tensors for part in self.parts.values() for _, s in part.helpers.values()]
            self.storages = storages_of(itertools.chain((entry[0] for entry in self.tensors.values()), *helpers))
        return storage in self.storages

    def originals(self) -> dict[int, Any]:
        """The ensemble's own node or tensor for each of the views', by id."""
        found: dict[int, Any] = {id(part.view): part.node() for part in self.parts.values()}
        return found | {id(view): tensor for tensor, _, view in self.tensors.values()}

    def own(self, value: Any, is_per_member: bool) -> Any:
        """The member's own copy of a value. Under vmap, the tensors of n values are stacked."""
        if not is_per_member:
            return self.copier(value)
        return self.copier(*value) if self.index is None else self.copier(value[self.index])

    def _start_copying(self) -> None:
        self.copier, self.stacked = Copier(functools.partial(Views._leaf, weakref.proxy(self))), 0
        self.storages = None
        self.loading: list[tuple[Part, dict[str, Any]]] = []

    def _tensor(self, tensor: Tensor) -> Tensor:
        entry = self.tensors.get(id(tensor))
        if entry is None or entry[1] != facts_of(tensor):
            entry = self.tensors[id(tensor)] = tensor, facts_of(tensor), self.convert(tensor)
        return entry[2]

    def _load(self, node: nn.Module, view: nn.Module | None) -> nn.Module:
        state, record = view_state(node, self._tensor), record_of(node)
        if type(added := state.get("_added_hooks")) is PerMember:
            state["_added_hooks"] = () if self.index is None else added[self.index]
        cls = without_axis(None, [node] if id(node) in self.unhooked else ())(node, state)
        state.update({name: state[name].copy() for name in CALL_HOOKS})
        for weight in filter(torch.is_tensor, state["_parameters"].values()):
            _torch.pass_for_parameter(weight)
        view = object.__new__(cls) if view is None else view
        part = self.parts[id(node)] = Part(node, view)
        state["_modules"] = {name: None if c is None else self.view(c) for name, c in node._modules.items()}
        vars(view).clear()
        vars(view).update(state)
        link_weights(view)
        if isinstance(view, nn.RNNBase):  # it would move a member's weights out of the ensemble's
            vars(view)["flatten_parameters"] = _do_nothing
        if cls in VIEW_FORWARDS and "forward" not in state:
            vars(view)["forward"] = VIEW_FORWARDS[cls](weakref.proxy(view))
        # Our own layers keep no state in attributes, but these may refer to other nodes.
        names = [name for name in state if name in record.aliases or type(state[name]) is PerMember]
        if not (is_known(node) and is_ours(member_type(node))):
            names += [name for name in vars(node) if name not in NOT_STATE and not isinstance(state.get(name), _FIXED)]
        self.loading.append((part, {name: state[name] for name in names if _holds_state(name)}))
        return view

    def _finish_loading(self) -> None:
        """Copy the attributes, which may refer to any node, now that each has its view."""
        for part, values in self.loading:
            view, lazy = part.view, {}
            for name, value in values.items():
                can_wait = not (shape_of(view) or hasattr(type(view), name) or name in NOT_STATE)
                is_unread = type(value) is PerMember and not _lists_attributes(view)
                if can_wait and (is_unread or _is_costly(value[0] if type(value) is PerMember else value)):
                    lazy[name] = vars(view).pop(name)
                elif (own := self._copy_attribute(part, name, value)) is ABSENT:
                    del vars(view)[name]
                else:
                    vars(view)[name] = own
            if lazy:
                reveal = functools.partial(Views._reveal, weakref.proxy(self), weakref.proxy(part))
                vars(view)["_modules"] = LazyAttributes(view._modules, lazy, reveal)
            if self.prepare is not None:
                self.prepare(weakref.proxy(self), part.node(), view)
            part.settle()
        self.loading = []
        self._join_guards()

    def _copy_attribute(self, part: Part, name: str, value: Any) -> Any:
        stacked, self.storages, part.is_restless = self.stacked, None, True
        own = self.own(value, type(value) is PerMember)
        if name not in NOT_STATE:
            part.helpers[name] = own, Snapshot(own)
        part.originals.append(Snapshot(value if self.index is None else None))  # the loop's views last for one call
        part.is_stale |= self.stacked > stacked  # a stacked tensor does not follow its sources
        return own

    def _reveal(self, part: Part, name: str, value: Any) -> Any:
        try:
            if is_optimiser(value):
                raise Refusal(
                    f"the members cannot step an optimiser during a call, and this one uses {name!r}. "
                    "Return the loss, and call backward() and step() outside"
                )
            own = self._copy_attribute(part, name, value)
            self._join_guards()
            if type(own) is Differing:
                raise Unbatchable(f"it reads the attribute {name!r}, which differs between the members")
        except Exception as error:
            self.failure = error  # the member's own code may catch it
            raise
        return own

    def _buffer_behind(self, rows: Sequence[Any]) -> Tensor | None:
        """The buffer of which these are the members' own slices, as after ``self.last = self.mean``."""
        if type(rows[0]) is not Tensor or (storage := storage_of(rows[0])) is None or rows[0].is_meta:
            return None
        for tensor, _, _ in self.tensors.values():
            if storage_of(tensor) is storage and not tensor.requires_grad and not _torch.is_batched(tensor):
                slices = tensor.unbind(0) if self.index is None else [tensor[self.index]]
                if len(slices) == len(rows) and all(map(_is_same_memory, slices, rows)):
                    return tensor
        return None

    def _leaf(self, first: Any, *others: Any) -> Any:
        if (buffer := self._buffer_behind((first, *others))) is not None:
            return self._tensor(buffer)
        if all(other is first for other in others):
            if isinstance(first, nn.Module) and id(first) in self.parts:
                return self.view(first)
            if isinstance(first, nn.Module) and any(id(node) in self.parts for node in first.modules()):
                group = object.__new__(type(first))  # an unregistered container of registered parts
                children = {name: self._leaf(child) for name, child in first._modules.items()}
                vars(group).update(vars(first), _modules=children)
                return group
            if isinstance(first, Tensor):
                if id(first) in self.tensors:
                    return self._tensor(first)
                return first if self.index is None or first.requires_grad else first.clone()
            if is_generator(first):
                self.generators[id(first)] = first
        elif all(isinstance(other, Tensor) and isinstance(first, Tensor) for other in others):
            self.stacked += 1
            if self.stacked > _MAX_STACKED:
                raise Unbatchable("it keeps a great many tensors in its attributes")
            if all(facts_of(other)[:3] == facts_of(first)[:3] for other in others):
                return self.convert(torch.stack([first, *others]))
            return Differing((first, *others))
        elif is_generator(first) or not all(type(v) is type(first) and same(first, v, {}) for v in others):
            if any(type(v) is not type(first) or isinstance(v, _COMPARED_BY_IDENTITY) for v in (first, *others)):
                raise Unbatchable("it reads a setting that differs between the members")
            return Differing((first, *others))
        return shallow_copy(first) if is_array(first) or has_hidden_state(first) else first


def _is_same_memory(tensor: Tensor, other: Any) -> bool:
    return type(other) is Tensor and other.dtype == tensor.dtype and other.is_set_to(tensor)


def _do_nothing() -> None:
    pass


def _holds_state(name: str) -> bool:
    return name not in ("_record", "_added_hooks") and not name.startswith(FSDP_PREFIX)


def _lists_attributes(view: nn.Module) -> bool:
    """Whether a view's code may look for an attribute in a way that would miss one which is made only when read."""
    functions = [value for value in vars(view).values() if isinstance(value, types.FunctionType)]
    named = [names_in_method(type(view), "forward"), *[names_in(f.__code__, f.__globals__) for f in functions]]
    return any(not names.isdisjoint(("vars", "__dict__", "delattr")) for names in named)


def _is_costly(value: Any) -> bool:
    parts: Iterator[Any] = itertools.islice(walk(value), _MANY_PARTS)
    costs = [_MANY_PARTS if is_array(part) and part.nbytes > _MANY_BYTES else 1 for part in parts]
    return sum(costs) >= _MANY_PARTS or is_optimiser(value)
