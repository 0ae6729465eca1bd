"""Calls the children of a module that runs under vmap. One that vmap cannot run loops alone."""

import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.core.graph import differs_by_member
from alf_lite.core.record import Way, Writes, calling, is_hooked, is_ours, member_type, record_of, shape_of
from alf_lite.core.registry import KERNELS, is_known, is_patched
from alf_lite.core.values import MemberList, leaves_in, map_tensors, tensors_in
from alf_lite.errors import type_name
from alf_lite.foreign.arguments import Call, Inputs
from alf_lite.foreign.fallback import explain, reason_to_loop, run_in_loop
from alf_lite.foreign.journal import storage_of
from alf_lite.foreign.mentions import is_function_class, mentions, mentions_of_class, names_in, names_in_method
from alf_lite.foreign.mutations import Outcome
from alf_lite.foreign.objects import Snapshot, fill
from alf_lite.foreign.operators import Unbatchable, escape
from alf_lite.foreign.side_effects import SEEDERS
from alf_lite.foreign.views import Views

_MAY_LOOP = (nn.LSTM, nn.GRU, nn.Embedding, nn.RReLU)
_NOTHING = Snapshot(None)


def prepare(views: Views, node: nn.Module, view: nn.Module) -> None:
    """Note what a view's code names, and decide how it is called if it is a child."""
    codes = [v for v in vars(node).values() if isinstance(v, types.FunctionType) or is_function_class(v)]
    for found in itertools.chain(mentions_of_class(type(view)), *map(mentions, codes)):
        if is_function_class(found):
            views.functions.add(found)
        else:
            views.generators[id(found)] = found
    named = [names_in(f.__code__, f.__globals__) for f in codes if isinstance(f, types.FunctionType)]
    views.may_seed |= any(SEEDERS & names for names in (*named, names_in_method(type(view), "forward")))
    kind = member_type(node)
    if shape_of(view) and "_added_hooks" in vars(node):
        raise Unbatchable("it has hooks")
    if id(node) in views.unhooked:
        return
    if is_hooked(node) or has_users_kernel(node):
        _torch.redirect_calls(view, functools.partial(_call_whole, views, id(node)))
    elif not shape_of(view) and (not is_known(node) or kind in _MAY_LOOP or differs_by_member(vars(node))):
        _torch.redirect_calls(view, functools.partial(_call_child, views, list(map(id, node.modules()))))
    elif type(view) is nn.Linear and not is_hooked(view):
        _torch.redirect_calls(view, functools.partial(_call_linear, views, id(node)), is_alike=True)


def has_users_kernel(node: nn.Module) -> bool:
    """Whether a kernel from ``register_kernel`` serves a node."""
    kernel = KERNELS.get(member_type(node))
    return kernel is not None and not is_ours(kernel) and not record_of(node).hooks


def _call_linear(views: Views, key: int, /, input: Any) -> Any:
    """The commonest call of all is put off at once, without the way through ``forward`` and torch's dispatch."""
    view = views.parts[key].view
    weights, y, is_altered = view._parameters, None, _torch.has_global_hooks() or is_patched(nn.Linear)
    if "weight" in weights and "bias" in weights and not (is_hooked(view) or is_altered):
        y = views.mode.put_off(F.linear, input, weights["weight"], weights["bias"])
    return _torch.call_with_hooks(view, input) if y is None else y


def _call_child(views: Views, keys: list[int], /, *args: Any, **kwargs: Any) -> Any:
    """Call a child under vmap. If that fails, undo it and loop over this child alone."""
    family, mode = [views.parts[key] for key in keys], views.mode
    node = family[0].node()
    reason = reason_to_loop(node)
    mode.flush()
    if reason is None:
        can_undo = views.failure is None and not any(part.changes(mode.written) for part in family)
        others = [value for value in (*args, *kwargs.values()) if not isinstance(value, Tensor)]
        given = Snapshot(others) if others else _NOTHING
        steps, writes = len(mode.steps), len(mode.targets)
        try:
            result = _torch.call_with_hooks(family[0].view, *args, **kwargs)
            mode.flush()
            if views.failure is None:
                record_of(node).runs.note(Way.VMAP)
                return result
            raise views.failure
        except Exception as error:
            mode.fusion.abandon(error)
            reason = explain(error)
            with mode.aside():
                storages = {id(storage_of(x)) for x in (*tensors_in((args, kwargs)), *given.tensors)}
            if not (can_undo and given.holds() and storages.isdisjoint(mode.targets[writes:])):
                raise  # its parent loops with it
        mode.undo(steps)
        views.failure = None
        for part in family:
            part.is_stale = True
        with mode.aside():
            views.refresh(list(node.modules()))
    return _outside(views, node, lambda *inputs: run_in_loop(Call([node], _invoke, inputs, 0), reason), args, kwargs)


def _invoke(member: nn.Module, inputs: Inputs) -> Any:
    return member(*inputs[0], **inputs[1])


def _call_whole(views: Views, key: int, /, *args: Any, **kwargs: Any) -> Any:
    """Give a user's kernel, or a hook on the ensemble, the whole ``[B, n, ...]``."""
    part = views.parts[key]
    views.mode.flush()
    node, batches = part.node(), {x.shape[:1] for x in tensors_in((args, kwargs))}
    if not is_hooked(node) and (len(batches) != 1 or () in batches):  # some argument has no batch axis
        return part.view.forward(*args, **kwargs)
    return _outside(views, node, lambda *inputs: _swap(_invoke(node, _swap(inputs))), args, kwargs)


def _outside(views: Views, node: nn.Module, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """From inside vmap, call ``function(args, kwargs)`` on tensors ``[n, ...]``, to work on the ensemble's own node."""
    mode, family = views.mode, list(node.modules())
    problem = Unbatchable(f"its {type_name(node)} cannot run under vmap, and shares more than tensors with it")

    def call(*args: Any, **kwargs: Any) -> Any:
        before = Snapshot((args, kwargs))
        if any(_torch.unwrap_batched(x, mode.level)[1] is not None for x in before.tensors):
            raise problem
        result = calling(Writes.ALL, function, args, kwargs)
        if not before.holds() or any(isinstance(leaf, MemberList) for leaf in leaves_in(result)):
            raise problem
        return result

    with mode.aside():
        outcome = Outcome(mode.n, [views], mode, mode.stacked, mode.current)
        outcome.write_back(family)
        outcome.finish()
        for table in [table for each in family for table in (vars(each), each._buffers)]:
            mode.steps.append(functools.partial(fill, table, dict(table)))
        result = escape(call, *map_tensors(mode.current, (args, kwargs)))
        if not views.refresh(family):
            raise problem
    return result


def _swap(value: Any) -> Any:
    return map_tensors(lambda x: x.transpose(0, 1) if x.ndim > 1 else x, value)
