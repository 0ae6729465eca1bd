"""Runs foreign code that no kernel takes: under vmap, and where that fails, in the loop.

Every call tries vmap first, and undoes the attempt if it fails. So how a call runs, and which random numbers it
draws, never depends on the calls before it.
"""

import functools
import inspect
import itertools
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite._torch import CALL_HOOKS
from alf_lite.core.graph import differs_by_member
from alf_lite.core.record import Way, Writes, calling, is_hooked, is_ours, member_type, record_of, shape_of
from alf_lite.core.registry import KERNELS, is_known
from alf_lite.core.values import MemberList, leaves_in, map_tensors, tensors_in
from alf_lite.errors import label, type_name
from alf_lite.foreign import loop, vmap
from alf_lite.foreign.arguments import Call, Inputs
from alf_lite.foreign.fusion import Escaped
from alf_lite.foreign.journal import storage_of
from alf_lite.foreign.mentions import is_function_class, mentions, mentions_of_class, names_in, names_in_method
from alf_lite.foreign.mutations import Outcome
from alf_lite.foreign.objects import Snapshot, fill
from alf_lite.foreign.operators import Refusal, Unbatchable, escape
from alf_lite.foreign.side_effects import SEEDERS
from alf_lite.foreign.views import Views
from alf_lite.kernels.context import is_recording

_MAY_LOOP = (nn.LSTM, nn.GRU, nn.Embedding, nn.RReLU)


class LoopWarning(UserWarning):
    """A module could not be batched, so its members run one after another."""


def run(call: Call) -> Any:
    """Run a call under vmap if that is right, and otherwise in the loop."""
    module = call.roots[0]
    if is_recording():  # vmap does not survive export
        return loop.run(call)
    reason = reason_to_loop(module)
    if reason is None:
        try:
            result = vmap.run(call, _prepare)
        except Escaped:
            record_of(module).runs.fuses = False
            return run(call)
        except Exception as error:
            reason = _explain(error)
        else:
            record_of(module).runs.note(Way.VMAP)
            return result
    return _loop(call, reason)


def reason_to_loop(node: nn.Module) -> str | None:
    """What rules out vmap for a node before anything has run."""
    hooks = record_of(node).hooks
    if not _torch.HAS_VMAP:
        return "this version of torch has no vmap that can be used"
    if "forward" in hooks:
        return "its forward was replaced"
    # torch's own hooks only compute a weight. A user's may keep what it sees, which must be a real tensor.
    functions = [hook for name in CALL_HOOKS for hook in hooks.get(name, {}).values()] if hooks else []
    if "_added_hooks" in node.__dict__ or any(callable(f) and not f.__module__.startswith("torch.") for f in functions):
        return "it has hooks"
    return None


def _loop(call: Call, reason: str) -> Any:
    module = call.roots[0]
    if any(_torch.is_fully_sharded(node) for node in module.modules() if node is not module):
        raise ValueError(f"its members run in a loop, because {reason}; apply fully_shard to it whole, not to parts")
    result = loop.run(call)  # a bug in the module raises here, and is no reason to warn
    runs = record_of(module).runs
    runs.note(Way.LOOP, reason)
    runs.compiles_as_loop = True
    if not runs.warned:
        for node in module.modules():
            record_of(node).runs.warned = True
        _warn(module, reason)
    return result


def _prepare(views: Views, node: nn.Module, view: nn.Module) -> None:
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


def has_users_kernel(node: nn.Module) -> bool:
    """Whether a kernel from ``register_kernel`` serves a node."""
    kernel = KERNELS.get(member_type(node))
    return kernel is not None and not is_ours(kernel) and not record_of(node).hooks


def _call_child(views: Views, keys: list[int], /, *args: Any, **kwargs: Any) -> Any:
    """Call a child under vmap. If that fails, undo it and loop over this child alone."""
    family, mode = [views.parts[key] for key in keys], views.mode
    node = family[0].node()
    reason = reason_to_loop(node)
    mode.flush()
    if reason is None:
        can_undo = views.failure is None and not any(part.changes(mode.written) for part in family)
        given = Snapshot([value for value in (*args, *kwargs.values()) if not isinstance(value, Tensor)] or None)
        steps, writes = len(mode.steps), len(mode.targets)
        try:
            result = _torch.call_with_hooks(family[0].view, *args, **kwargs)
            mode.flush()
            if views.failure is None:
                record_of(node).runs.note(Way.VMAP)
                return result
            raise views.failure
        except Exception as error:
            if mode.fusion.steps:
                raise Escaped from error
            reason = _explain(error)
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
    return _outside(views, node, lambda *inputs: _loop(Call([node], _invoke, inputs, 0), reason), args, kwargs)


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


def _explain(error: BaseException) -> str:
    """Why ``error`` calls for the loop. It is raised again if it does not."""
    if isinstance(error, (MemoryError, torch.OutOfMemoryError, Refusal, Escaped)) or "can't allocate memory" in str(
        error
    ):
        raise error
    if isinstance(error, _torch.StopRecomputation):  # an enclosing checkpoint has all that it needs
        raise error
    if isinstance(error, Unbatchable):
        return str(error)
    text = str(error).strip().removeprefix("vmap: ")
    known = [reason for words, reason in _REASONS.items() if words in text]
    return known[0] if known else f"vmap cannot run it ({text.splitlines()[0].split('. ')[0] if text else error!r})"


def _warn(module: nn.Module, reason: str) -> None:
    """Warn from the line of the user's own code that led here, and name the module by its path."""
    frame, level, root, place = inspect.currentframe(), 1, module, 0
    while frame is not None:
        owner = frame.f_locals.get(_OWNERS[frame.f_code.co_name]) if frame.f_code.co_name in _OWNERS else None
        if isinstance(owner, nn.Module) and shape_of(owner) and any(node is module for node in owner.modules()):
            root, place = owner, 0
        if not place and frame.f_globals.get("__name__", "").split(".")[0] not in ("alf_lite", "torch"):
            place = level
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{label(root, module)} runs one member at a time, because {reason}", LoopWarning, place or 1)


_OWNERS = {"_call_impl": "self", "_dispatch": "module"}
_REASONS = {
    "dynamic shape": "it makes a tensor whose shape depends on the values of another",
    "data-dependent control flow": "it reads the values of a tensor",
    ".item()": "it reads the values of a tensor",
    "data pointer": "it reads a tensor's memory, as NumPy does",
    "storage": "it reads a tensor's memory, as NumPy does",
    "setup_context": "it calls an autograd.Function by another name than its class's",
    "inplace arithmetic": "it writes into a tensor that the members share",
    "Batching rule not implemented": "it uses an operator that vmap has no rule for",
}
