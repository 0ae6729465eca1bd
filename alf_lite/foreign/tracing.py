"""Runs foreign code under ``torch.compile``: vmap and the loop again, in the plain Python that the compiler can follow.

Whatever needs more than this breaks the graph. The compiler then gives the call up, and it runs uncompiled.
"""

import functools
import inspect
import operator
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from alf_lite import _torch
from alf_lite.core.graph import FSDP_PREFIX, attributes, clone, differs_by_member, rebuild, without_axis
from alf_lite.core.record import record_of, shape_of
from alf_lite.core.values import SCALARS, MemberList, Shared, join, leaves_in, map_shared, map_tensors, tensors_in
from alf_lite.foreign.arguments import Call
from alf_lite.foreign.handlers import CHANNELS_LAST, RANDOM_FILLS
from alf_lite.foreign.journal import IN_PLACE, STORES
from alf_lite.foreign.operators import RULES, Unbatchable, escape
from alf_lite.foreign.parts import NOT_STATE
from alf_lite.specs import TensorSpec

_NO_TENSOR: Any = None
_CONTAINERS = (list, dict, set, deque)
_NO_HELPERS = (*SCALARS, Tensor, TensorSpec, Distribution, tuple, *_CONTAINERS, np.ndarray, np.generic)


def run(call: Call) -> Any:
    """Trace a call under vmap if that is right, and otherwise as a loop."""
    _admit_rules()
    module, leaves = call.roots[0], leaves_in(call.inputs)
    if len(call.roots) > 1 or call.axis != 1 or not all(map(_is_traceable, leaves)):
        _torch.break_graph("an ensemble's arguments cannot be compiled")
    is_simple = not any(map(_needs_loop, module.modules())) and not any(isinstance(x, Distribution) for x in leaves)
    if is_simple:
        saved = [(buffer, buffer.clone()) for buffer in module.buffers()]  # the compiler drops unused copies
        try:
            return _vmapped(module, call)
        except Unbatchable:
            for buffer, value in saved:
                buffer.copy_(value)
    return _looped(module, call)


def _needs_loop(node: nn.Module) -> bool:
    record, state = record_of(node), attributes(node)
    is_altered = bool(record.hooks) or "parametrizations" in node._modules or state.get("max_norm") is not None
    has_no_rule = record.member_type in (nn.RNN, nn.RNNCell, nn.RReLU) or bool(state.get("proj_size"))
    return is_altered or has_no_rule or record.runs.compiles_as_loop or differs_by_member(state)


def _vmapped(module: nn.Module, call: Call) -> Any:
    shape, vmap = shape_of(module), _torch.traceable_vmap
    own = {x: clone(x.transpose(0, 1) if x.ndim else x) for x in dict.fromkeys(tensors_in(call.inputs))}
    token = torch.empty(shape[0], device="cpu")
    vmap.lazy_load_decompositions()
    with vmap.vmap_increment_nesting(shape[0], "different") as level:
        given = {x: vmap._add_batch_dim(copy, 0, level) if x.ndim else copy for x, copy in own.items()}
        views = rebuild(module, lambda t: vmap._add_batch_dim(t, 0, level), without_axis(None, [module]))
        result, rebound = _invoke(call, views, given, vmap._add_batch_dim(token, 0, level))
        if not all(isinstance(leaf, (Tensor, *SCALARS)) for leaf in leaves_in(result)):
            raise Unbatchable("it returns an object")
        found = dict.fromkeys([*tensors_in(result), *[views[node]._buffers[name] for node, name in rebound]])
        wholes = {y: vmap._remove_batch_dim(y, level, shape[0], 0).contiguous() for y in found}
    for node, name in rebound:
        node._buffers[name] = wholes[views[node]._buffers[name]]
    result = map_tensors(lambda y: wholes[y], result)
    return map_tensors(lambda y: y.transpose(0, 1) if y.ndim > len(shape) else y, result)


def _looped(module: nn.Module, call: Call) -> Any:
    shape, members, results, rebound = shape_of(module), [], [], []
    for i in range(shape[0]):
        members.append(rebuild(module, lambda t, i=i: t[i], without_axis(i, [module])))  # type: ignore[misc]
        if i == 0:
            views = members[0].items()
            wholes = {view._buffers[k]: t for node, view in views for k, t in node._buffers.items() if t is not None}
        given = {x: clone(x.select(1, i) if x.ndim else x) for x in tensors_in(call.inputs)}
        result, names = _invoke(call, members[i], given, None)
        results.append(result)
        rebound += names
    for node, name in dict.fromkeys(rebound):  # one tensor under two names stays one
        parts = [getattr(own[node], name) for own in members]
        node._buffers[name] = wholes[parts[0]] = wholes[parts[0]] if parts[0] in wholes else join(parts, 0)
    return join(results, 1, len(shape) - 1)


def _invoke(call: Call, views: dict[nn.Module, Any], given: dict[Tensor, Tensor], token: Tensor | None) -> Any:
    """A member's result, and the node and name of each buffer that it rebinds. Any other change is refused."""
    member = views[call.roots[0]]
    for view in views.values():
        if view._buffers and type(view).register_buffer is nn.Module.register_buffer:
            view.__dict__["register_buffer"] = _RegisterBuffer(view)
    inputs = map_tensors(lambda x: given[x], call.inputs)
    if not shape_of(member):
        inputs = map_shared(lambda value: map_tensors(clone, value), inputs)
    before, arguments = {node: _state(node, view) for node, view in views.items()}, _fields(leaves_in(inputs))
    mode = _Mode(token, tensors_in(inputs))
    with mode:
        result = call.invoke(member, inputs)
    mode.note_reading(tensors_in(result))
    rebound, after = [], _fields(leaves_in(inputs))
    is_changed = bool(mode.unread) or mode.has_stored or len(after) != len(arguments)
    is_changed = is_changed or any(a is not b for a, b in zip(after, arguments, strict=False))
    for node, view in views.items():
        state = _state(node, view)
        is_changed = is_changed or any(name not in state for name in before[node])
        for name, new in state.items():
            old = before[node].get(name, [])
            if len(new) != len(old) or any(a is not b for a, b in zip(new, old, strict=False)):
                rebound.append((node, name))
                is_changed = is_changed or name not in node._buffers
    if is_changed:
        _torch.break_graph("an ensemble's members change an attribute or an argument")
    return result, rebound


class _RegisterBuffer:
    """A view's own method. Assigning a buffer inspects that, which the compiler cannot do for a module that it made."""

    __func__ = staticmethod(nn.Module.register_buffer)

    def __init__(self, view: nn.Module) -> None:
        self.view = view

    def __call__(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name in self.view._buffers and isinstance(tensor, Tensor) and persistent == _torch.is_saved(self.view, name):
            self.view._buffers[name] = tensor
        else:
            _torch.break_graph("an ensemble's members add or remove a buffer")


def _state(node: nn.Module, view: nn.Module) -> dict[str, list[Any]]:
    """For each name in a view, the objects by which a change to it shows."""
    # Helper objects are read from the node, as the compiler of torch 2.11 cannot reach them through a view.
    simple = {name: v for name, v in attributes(view).items() if isinstance(v, (*SCALARS, Tensor, *_CONTAINERS))}
    helpers = {name: v for name, v in attributes(node).items() if _is_helper(v) and not name.startswith(FSDP_PREFIX)}
    values = {**helpers, **simple, **view._parameters, **view._buffers, **view._modules}
    return {name: _fields([value]) for name, value in values.items() if name not in NOT_STATE}


def _fields(values: list[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, _CONTAINERS):
            found += [None, *_fields(list(value.values() if isinstance(value, dict) else value))]
        elif _is_helper(value):
            found += _fields([v for v in value.__dict__.values() if isinstance(v, (*SCALARS, Tensor, *_CONTAINERS))])
        elif isinstance(value, (*SCALARS, Tensor, nn.Module)):
            found.append(value)
    return found


def _is_helper(value: Any) -> bool:
    return not (isinstance(value, _NO_HELPERS) or callable(value)) and hasattr(value, "__dict__")


def _is_traceable(leaf: Any) -> bool:
    if isinstance(leaf, (Tensor, *SCALARS, Shared, Distribution)):
        return True
    if isinstance(leaf, MemberList) or hasattr(leaf, "shape") or shape_of(leaf):
        return False
    return not _is_helper(leaf) or all(isinstance(value, SCALARS) for value in leaf.__dict__.values())


class _Mode(TorchFunctionMode):
    """Notices writes into ``arguments``. Under vmap, where ``token`` is any mapped tensor, it also applies rules."""

    def __init__(self, token: Tensor | None, arguments: list[Tensor]) -> None:
        super().__init__()
        self.token, self.arguments, self.has_stored = token, arguments, False
        self.parts: list[Tensor] = []
        self.unread: list[Tensor] = []

    def note_reading(self, tensors: list[Any]) -> None:
        self.unread = [x for x in self.unread if not _among(x, tensors)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = _WRITERS.get(func), args[0] if args else _NO_TENSOR
        if name is None and self.unread:
            self.note_reading(tensors_in(list(args)))
        elif name is not None and (_among(first, self.parts) or _among(first, self.arguments)):
            self.has_stored = self.has_stored or name.startswith(STORES) or _among(first, self.parts)
            self.arguments, self.unread = [x for x in self.arguments if x is not first], [*self.unread, first]
        if self.token is not None and _is_refused(func, name, args, kwargs or {}):
            raise Unbatchable("vmap cannot run it")
        rule = None if self.token is None else _POSITIONS.get(func)
        y = None if rule is None else _apply_rule(rule, args, kwargs or {})
        y = func(*args, **(kwargs or {})) if y is None else y
        if func in _SLICERS and (_among(first, self.arguments) or _among(first, self.parts)):
            self.parts.append(y)
        if func is torch.empty and self.token is not None and not y.requires_grad:  # so that rsample can fill it
            return self.token.new_empty(y.shape, dtype=y.dtype, device=y.device)
        return y


def _is_refused(func: Any, name: str | None, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether vmap would fail on a call, which the compiler turns into an error that cannot be caught.

    ``name`` is that of a function that writes. An eager call finds the rarer cases, and sets ``compiles_as_loop``.
    """
    if kwargs.get("out") is not None or kwargs.get("memory_format") in CHANNELS_LAST:
        return True
    if name is None and func not in _SLICERS:
        return False
    parts = [part for value in args[1:] for part in (value if isinstance(value, (tuple, list)) else [value])]
    mapped = [x for x in parts if isinstance(x, Tensor) and _torch.is_batched(x)]
    if name in (None, "__setitem__", "index_put_") and any(x.dtype == torch.bool for x in mapped[:1]):
        return True
    return name is not None and (len(mapped) > 0 or name in RANDOM_FILLS) and not _torch.is_batched(args[0])


def _among(x: Any, tensors: list[Any]) -> bool:
    return any(x is other for other in tensors)


@_torch.constant_when_compiled
def _admit_rules() -> bool:
    """Runs while the compiler traces. As a decorator, this would cost every program the compiler's import."""
    return bool(torch.compiler.allow_in_graph(_apply_rule))


def _apply_rule(position: int, args: Any, kwargs: dict[str, Any]) -> Any:
    return escape(_RULES[position], args, dict(kwargs))  # a compiled graph passes an immutable dict


def _cat(tensors: Any, dim: int = 0, **rest: Any) -> Tensor | None:
    if rest or len({t.ndim for t in tensors}) != 1:
        return None
    return torch.cat(tensors, dim + 1 if dim >= 0 else dim)


def _dropout(function: Callable[..., Tensor], ndim: int | None, *args: Any, **kwargs: Any) -> Tensor | None:
    """``ndim`` is the number of axes that the input has with a batch and the members, if that is fixed."""
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    x, p, training, inplace = call.args
    if not (p and training) or x.ndim < 2 or ndim not in (None, x.ndim):
        return None
    y = function(x.flatten(0, 1), p, True).unflatten(0, x.shape[:2])
    return x.copy_(y) if inplace else y


# For these, vmap's own rules would pin the batch size, or fail when it changes.
_DROPOUTS = {F.dropout: None, F.alpha_dropout: None, F.feature_alpha_dropout: None}
_DROPOUTS |= {F.dropout1d: 4, F.dropout2d: 5, F.dropout3d: 6}  # type: ignore[dict-item]
_ALL = RULES | {torch.cat: _cat} | {f: functools.partial(_dropout, f, ndim) for f, ndim in _DROPOUTS.items()}
_RULES, _POSITIONS = list(_ALL.values()), {func: position for position, func in enumerate(_ALL)}
_NAMES = [name for name in dir(Tensor) if name in IN_PLACE or (name.endswith("_") and not name.startswith("_"))]
_WRITERS = {getattr(Tensor, name): name for name in _NAMES if name != "requires_grad_"}
_WRITERS |= {operator.setitem: "__setitem__", operator.iadd: "__iadd__", operator.isub: "__isub__"}
_SLICERS = {Tensor.__getitem__, operator.getitem, Tensor.narrow, Tensor.select}
