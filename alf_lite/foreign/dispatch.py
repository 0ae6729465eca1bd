"""Chooses between vmap and the loop for foreign code that no kernel takes."""

import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import _StopRecomputationError

from alf_lite.core.graph import PerMember, attributes, differs_by_member
from alf_lite.core.record import member_type, record_of, shape_of
from alf_lite.core.values import leaves_in, tensors_in
from alf_lite.errors import type_name
from alf_lite.foreign import loop, vmap
from alf_lite.foreign.operators import Unbatchable
from alf_lite.kernels.context import is_eager, is_recording, is_shared

# Buffers up to this size for each member are saved before vmap runs, in case it fails halfway.
_SMALL = 1 << 16

Nodes: TypeAlias = list[tuple[str, nn.Module]]


class LoopWarning(UserWarning):
    """A module could not be batched, so its members run one after another."""


def reason_to_loop(nodes: Nodes) -> str | None:
    """What rules out vmap before anything has run, given the ``named_modules`` of a wrapper."""
    for path, node in nodes:
        state, problem = node.__dict__, ""
        if "parametrizations" in node._modules:
            problem = "is parametrised"
        elif record_of(node).hooks:
            problem = "has hooks"
        elif state.get("max_norm") is not None and issubclass(member_type(node), nn.Embedding):
            problem = "is an embedding with max_norm, which writes into its weights"
        elif differs_by_member(attributes(node)):
            problem = "keeps attributes that differ between members"
        if problem:
            return f"its {path} {problem}" if path else f"it {problem}"
    return None


def run(module: Any, invoke: vmap.Invoke, method: str, inputs: Any) -> Any:
    """Call ``method`` on the members of a wrapper: under vmap if that is right, and otherwise in the loop."""
    if is_recording():  # vmap does not survive export
        return loop.run(module, invoke, inputs)
    # A graph break inside a loop makes torch.compile give up this whole frame, which then runs uncompiled.
    traced = []
    for _ in range(torch.compiler.is_compiling()):
        traced.append(_trace(module, invoke, method, inputs))
    if traced:
        return traced[0]
    return (_never_compiled if "torch._dynamo" in sys.modules else _run)(module, invoke, method, inputs)


def _trace(module: Any, invoke: vmap.Invoke, method: str, inputs: Any) -> Any:
    nodes = list(module.named_modules())
    plan = reason_to_loop(nodes) or module._record.runs.plans.get(_kind_of_call(nodes, method, inputs))
    if not isinstance(plan, str):
        saved = [(buffer, buffer.clone()) for buffer in module.buffers()]  # the compiler drops unused copies
        try:
            return vmap.run(module, invoke, inputs, bool(plan))
        except Unbatchable:
            for buffer, value in saved:
                buffer.copy_(value)
    return loop.run(module, invoke, inputs)


def _run(module: Any, invoke: vmap.Invoke, method: str, inputs: Any) -> Any:
    nodes = list(module.named_modules())
    runs, key = module._record.runs, _kind_of_call(nodes, method, inputs)
    plan = reason_to_loop(nodes) or runs.plans.get(key)
    if plan is None:
        plan = _settle(module, invoke, inputs) if is_eager() else False
    if not isinstance(plan, str):
        undo = _undo(nodes)
        try:
            result = vmap.run(module, invoke, inputs, plan)
        except Exception as error:
            plan = _reason(error)
            if not undo():
                raise  # running it again would update the buffers twice
        else:
            runs.last = "vmap"
            if is_eager():
                runs.plans[key] = plan
            return result
    if key not in runs.examined and _has_sharded_parts(module):
        raise ValueError(f"its members run in a loop, because {plan}; apply fully_shard to it whole, not to its parts")
    kept = None if key in runs.examined else _count_kept(module)
    result = loop.run(module, invoke, inputs, kept is not None)  # a user's bug raises here, and settles nothing
    if kept is not None and kept == _count_kept(module):
        runs.examined.add(key)
    runs.last = f"loop: {plan}"
    if is_eager():
        runs.plans[key] = plan
    if not runs.warned:
        runs.warned = True
        _warn(f"{type_name(module)} runs one member at a time, because {plan}")
    return result


_never_compiled = torch._disable_dynamo(_run)


def _has_sharded_parts(module: Any) -> bool:
    """Only FSDP2's hooks on the live children can fetch their weights, so neither a copy nor the loop can run."""
    return any(hasattr(type(node), "_get_fsdp_state") for node in module.modules() if node is not module)


def _count_kept(module: Any) -> int:
    return sum(type(value) is PerMember for node in module.modules() for value in vars(node).values())


def _undo(nodes: Nodes) -> Callable[[], bool]:
    """A function that puts the buffers back as they are now, and says whether it could."""
    buffers = [b for _, node in nodes for b in node._buffers.values() if b is not None]
    saved = {b: b.detach().clone() for b in buffers if is_eager() and b.numel() <= _SMALL * len(b)}
    versions = {b: b._version for b in buffers if b not in saved and not b.is_inference()}

    def undo() -> bool:
        for buffer, value in saved.items():
            buffer.data.copy_(value)
        return all(tensor._version == version for tensor, version in versions.items())

    return undo


def _warn(message: str) -> None:
    """Warn from the line of the user's own code that led here."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("alf_lite", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LoopWarning, stacklevel=level)


def _settle(module: Any, invoke: vmap.Invoke, inputs: Any) -> bool | str:
    if _has_sharded_parts(module):
        return False
    reason = ""
    for share in (True, False) if any(x.ndim and is_shared(x) for x in tensors_in(inputs)) else (False,):
        try:
            vmap.rehearse(module, invoke, inputs, share)
        except Exception as error:
            reason = _reason(error)
        else:
            return share
    return reason


def _reason(error: Exception) -> str:
    """Why ``error`` calls for the loop. It is raised again if it does not."""
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "can't allocate memory" in str(error):
        raise error
    if isinstance(error, _StopRecomputationError):  # an enclosing checkpoint has all that it needs
        raise error
    if isinstance(error, Unbatchable):
        return str(error)
    text = str(error).strip() or type(error).__name__
    if "data-dependent control flow" in text or ".item()" in text:
        return "it branches on the values of a tensor, or reads them"
    return "vmap cannot run it: " + text.removeprefix("vmap: ").split("\n")[0].split(". ")[0]


def _kind_of_call(nodes: Nodes, method: str, inputs: Any) -> tuple[Any, ...]:
    """What may send foreign code down another branch."""

    def kind(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.ndim, leaf.ndim > 0 and is_shared(leaf), leaf.requires_grad
        is_option = isinstance(leaf, bool) or (isinstance(leaf, str) and leaf.isidentifier())  # and not free text
        return leaf if is_option else type(leaf).__name__

    modes = tuple([node.training for _, node in nodes])
    leaves = tuple([kind(leaf) for leaf in leaves_in(inputs)])
    learning = any(p is not None and p.requires_grad for _, node in nodes for p in node._parameters.values())
    return method, len(shape_of(nodes[0][1])), torch.is_grad_enabled(), learning, modes, leaves, tuple(inputs[1])
