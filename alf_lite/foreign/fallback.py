"""Falls back to the loop, and tells the user why."""

import inspect
import warnings
from typing import Any

import torch
from torch import nn

from alf_lite import _torch
from alf_lite._torch import CALL_HOOKS
from alf_lite.core.record import Way, record_of, shape_of
from alf_lite.errors import label
from alf_lite.foreign import loop
from alf_lite.foreign.arguments import Call
from alf_lite.foreign.fusion import Escaped
from alf_lite.foreign.operators import Refusal, Unbatchable


class LoopWarning(UserWarning):
    """A module could not be batched, so its members run one after another."""


def reason_to_loop(node: nn.Module) -> str | None:
    """What rules out vmap for a node before anything has run."""
    hooks = record_of(node).hooks
    if not _torch.HAS_VMAP:
        return "this version of torch has no vmap that can be used"
    if not hooks and "_added_hooks" not in node.__dict__:
        return None
    if "forward" in hooks:
        return "its forward was replaced"
    # torch's own hooks only compute a weight. A user's may keep what it sees, which must be a real tensor.
    functions = [hook for name in CALL_HOOKS for hook in hooks.get(name, {}).values()]
    if "_added_hooks" in node.__dict__ or any(callable(f) and not f.__module__.startswith("torch.") for f in functions):
        return "it has hooks"
    return None


def run_in_loop(call: Call, reason: str) -> Any:
    """Run a call in the loop, and warn the first time."""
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


def explain(error: BaseException) -> str:
    """Why ``error`` calls for the loop. It is raised again if it does not."""
    is_full = isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "can't allocate memory" in str(error)
    if is_full or isinstance(error, (Refusal, Escaped)):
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
