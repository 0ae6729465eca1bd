"""Refuses modules whose copies could not be independent members, and ensembles that would not fit."""

import contextlib
import os
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor, nn

from alf_lite._torch import accumulation_hooks, base_of, gradient_hooks
from alf_lite.core.comparison import reachable, settings
from alf_lite.core.graph import all_tensors, own_tensors
from alf_lite.core.record import record_of
from alf_lite.errors import label, type_name

_ADVICE = "Register it as a submodule (a step, an attribute or an nn.ModuleList) and call it from there"


def check_copyable(root: nn.Module) -> dict[nn.Module, tuple[str, ...]]:
    """Raise an error that names the part at fault, or return the aliases of each node."""
    for node in root.modules():
        if problem := _unsupported(node):
            raise ValueError(f"{label(root, node)} {problem}")
    _check_ties(root)
    inside = {*root.modules(), *dict(all_tensors(root)).values()}
    return {node: _aliases(root, node, inside) for node in root.modules()}


def check_memory(module: nn.Module, n: int) -> None:
    """Refuse ``n`` copies of a module where they are more than its device holds."""
    needed: Counter[torch.device] = Counter()
    for tensor in set(dict(all_tensors(module)).values()):
        needed[tensor.device] += n * tensor.numel() * tensor.element_size()
    for device, size in needed.items():
        capacity = _capacity(device)
        if capacity is not None and size > capacity:
            raise MemoryError(
                f"{n:,} members need {size / 2**30:,.1f} GiB for their weights alone, "
                f"but {device} has {capacity / 2**30:,.1f} GiB; use a smaller n"
            )


def _unsupported(node: nn.Module) -> str | None:
    if isinstance(node, torch.jit.ScriptModule):
        return "is a TorchScript module; pass the Python module that it was made from"
    if any(nn.parameter.is_lazy(tensor) for tensor in own_tensors(node).values()):
        return "is a lazy module with no weights yet; call it once on an example input first"
    if type(node).get_extra_state is not nn.Module.get_extra_state:
        return "has extra state, which cannot be stacked; keep that state in buffers"
    if any(map(accumulation_hooks, own_tensors(node).values())):
        return "has a post-accumulate-grad hook on a parameter; register it on the ensemble's parameter instead"
    return None


def _check_ties(root: nn.Module) -> None:
    """A tie is one ``Parameter`` in two places. Two tensors on the same memory would come apart."""
    first: dict[tuple[int, torch.device], str] = {}
    for path, tensor in root.named_parameters():
        if type(tensor) is nn.Parameter and tensor.layout == torch.strided and tensor.numel() and tensor.data_ptr():
            other = first.setdefault((tensor.data_ptr(), tensor.device), path)
            if other != path:
                raise ValueError(
                    f"{type_name(root)}.{path} shares its memory with {other}, and its copies would not. To tie "
                    "weights, use the same Parameter in both places, and transpose it in forward if need be"
                )
    for path, view in all_tensors(root):
        if base_of(view) is not view and isinstance(base_of(view), nn.Parameter):
            raise ValueError(f"{type_name(root)}.{path} is a view of a parameter; take that view in forward")


def _aliases(root: nn.Module, node: nn.Module, inside: set[object]) -> tuple[str, ...]:
    names = []
    hooks = {f"hook on {name}": gradient_hooks(tensor) for name, tensor in own_tensors(node).items()}
    for name, value in (settings(node) | hooks).items():
        is_hook = "hook" in name or name == "_record"
        for found, enclosed in reachable(value):
            if _is_inside(found, inside) and not enclosed and name not in hooks:
                names += [name, "_record"] if is_hook or name == "forward" else [name]
            elif _has_state(found, found in inside) and (found in inside or not is_hook):
                what = type_name(found) if isinstance(found, nn.Module) else type(found).__name__
                advice = "Use a method, or the module that a hook is given" if found in inside else _ADVICE
                raise ValueError(
                    f"{label(root, node)}: its {name!r} {'closes over' if enclosed else 'refers to'} a {what} "
                    f"that cannot be copied with it, so the members would share those weights. {advice}"
                )
    return tuple(dict.fromkeys([*names, *record_of(node).aliases]))


def _is_inside(value: object, inside: set[object]) -> bool:
    """Whether ``value`` is part of the graph, or is an unregistered module that only groups such parts."""
    if value in inside or not isinstance(value, nn.Module):
        return value in inside
    children = list(value.children())
    return bool(children) and not own_tensors(value) and all(_is_inside(child, inside) for child in children)


def _has_state(value: nn.Module | Tensor, registered: bool) -> bool:
    if isinstance(value, nn.Module):
        return bool([*value.parameters(), *value.state_dict()])
    return registered or isinstance(value, nn.Parameter)


def _capacity(device: torch.device) -> int | None:
    if device.type != "cpu":
        return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    limits = []
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no sysconf, and refuses at allocation
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):  # a container's limit, if there is one
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)
