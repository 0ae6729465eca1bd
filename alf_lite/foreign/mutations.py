"""Finds out what foreign code writes into its own module while it runs."""

import copy
import operator
import types
from collections import deque
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from alf_lite.core.comparison import BOOKKEEPING, counterparts, is_generator, reachable, same
from alf_lite.core.graph import FSDP_PREFIX, STRUCTURE, PerMember, attributes, copy_attribute
from alf_lite.core.record import CALL_HOOKS, record_of
from alf_lite.core.values import SCALARS
from alf_lite.specs import TensorSpec

_CONTAINERS = (list, dict, set, deque)
_NOT_OWN = {*vars(nn.Module()), *BOOKKEEPING, "ensemble_shape", "forward"} - {"training"}


class Watch:
    """A context for one call. It gives a member's views containers of their own, and tells what changed in them.

    Args:
        views: The view of each node of the ensemble.
        deep: Also copy and compare nested containers and helper objects, which takes much longer.
    """

    def __init__(self, views: dict[nn.Module, Any], deep: bool = False) -> None:
        self.views = views
        self.tables = {node: [dict(getattr(view, name)) for name in STRUCTURE] for node, view in views.items()}
        self.attributes = {node: _own_attributes(view) for node, view in views.items()}
        self.originals: list[tuple[nn.Module, str, Any, Any]] = []
        memo: dict[int, Any] = {}
        for node, own in self.attributes.items():
            state = views[node].__dict__
            for name, value in list(own.items()):
                if deep and _may_hold_state(name, value) and type(vars(node).get(name)) is not PerMember:
                    parts, is_alias = [part for part, _ in reachable(value)], name in record_of(node).aliases
                    memo |= {id(p): p for p in parts if is_alias or not isinstance(p, torch.Tensor) or p.requires_grad}
                    own[name] = state[name] = copy_attribute(value, memo)
                    self.originals.append((node, name, value, _equal))
                elif isinstance(value, _CONTAINERS) and torch.compiler.is_compiling():  # it drops a failed trace
                    self.originals.append((node, name, len(value), _as_long))
                elif isinstance(value, _CONTAINERS):
                    own[name] = state[name] = copy.copy(value)
                    self.originals.append((node, name, value, _identical))
                if isinstance(value, torch.optim.Optimizer) and name in record_of(node).aliases:
                    own[name].register_step_pre_hook(_refuse_step)  # on the view's own copy
        # Compiled code has had no rehearsal, so this is the only look at its helper objects.
        nodes = views if torch.compiler.is_compiling() else ()
        helpers = [(node, name, v) for node in nodes for name, v in attributes(node).items() if _is_helper(name, v)]
        self.helpers = [(node, name, helper, _fields(helper)) for node, name, helper in helpers]

    def __enter__(self) -> None:
        self.first_hook = 0 if torch.compiler.is_compiling() else RemovableHandle.next_id

    def __exit__(self, *error: object) -> None:
        """Move new hooks to ``_added_hooks``, out of the tables that the views share with the ensemble."""
        if torch.compiler.is_compiling() or RemovableHandle.next_id == self.first_hook:
            return
        serials = range(self.first_hook, RemovableHandle.next_id)
        for view in self.views.values():
            state = vars(view)
            new = [(name, key) for name in CALL_HOOKS for key in state[name] if key in serials]
            if new:
                added = [(name, key, state[name].pop(key)) for name, key in new]
                state["_added_hooks"] = (*(state.get("_added_hooks") or ()), *added)

    def changes(self) -> list[tuple[nn.Module, str]]:
        """The nodes and names of the tensors, children and attributes that were assigned or altered."""
        found = [
            (node, name)
            for node, name, value, unchanged in self.originals
            if not unchanged(value, self.attributes[node][name])
        ]
        for node, name, helper, before in self.helpers:
            after = _fields(helper)
            found += [(node, name) for key in after if key not in before or before[key] is not after[key]]
        for node, view in self.views.items():
            for table, old in zip(STRUCTURE, self.tables[node], strict=True):
                found += [(node, name) for name, value in getattr(view, table).items() if old.get(name) is not value]
        for node, old in self.attributes.items():
            new = _own_attributes(self.views[node])
            found += [(node, name) for name, value in new.items() if name not in old or old[name] is not value]
        return found


def altered(module: nn.Module, used: nn.Module) -> list[str]:
    """The names of the attributes that differ between a module and a deep copy of it that has been run."""
    twins = counterparts(module, used)
    return [
        name
        for node in module.modules()
        for name, value in vars(node).items()
        if name not in _NOT_OWN and _may_hold_state(name, value) and not same(value, vars(twins[node])[name], twins)
    ]


def _own_attributes(view: nn.Module) -> dict[str, Any]:
    if not torch.compiler.is_compiling():
        return {name: value for name, value in view.__dict__.items() if name not in _NOT_OWN}
    traceable = (*SCALARS, torch.Tensor, *_CONTAINERS)
    return {name: v for name, v in attributes(view).items() if name not in _NOT_OWN and isinstance(v, traceable)}


def _is_helper(name: str, value: Any) -> bool:
    ordinary = isinstance(value, (*SCALARS, torch.Tensor, TensorSpec, tuple, *_CONTAINERS)) or callable(value)
    return name not in _NOT_OWN and not ordinary and not name.startswith(FSDP_PREFIX) and hasattr(value, "__dict__")


def _fields(helper: Any) -> dict[str, Any]:
    return {name: value for name, value in helper.__dict__.items() if isinstance(value, (*SCALARS, torch.Tensor))}


def _may_hold_state(name: str, value: Any) -> bool:
    """Generators do not count: members that each had a copy of one would all draw the same numbers."""
    is_fixed = isinstance(value, (*SCALARS, torch.Tensor, types.FunctionType))
    return not (is_fixed or is_generator(value) or name.startswith(FSDP_PREFIX))


def _refuse_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    raise ValueError(
        "the members cannot step an optimiser during a call, as their gradients are kept by the ensemble. "
        "Return the loss, and call backward() and step() outside"
    )


def _equal(old: Any, new: Any) -> bool:
    return same(old, new, {})


def _as_long(length: int, new: Any) -> bool:
    return len(new) == length


def _identical(old: Any, new: Any) -> bool:
    left, right = ([*c, *c.values()] if isinstance(c, dict) else list(c) for c in (old, new))
    return len(left) == len(right) and all(map(operator.is_, left, right))
