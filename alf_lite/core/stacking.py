"""``stack``, its inverse ``member``, and ``make_parallel``, which stacks freshly drawn copies."""

import contextlib
import operator
import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.core import axes
from alf_lite.core.comparison import difference
from alf_lite.core.graph import (
    PerMember,
    State,
    all_tensors,
    clone,
    copy_attribute,
    rebuild,
    scratch_copy,
    tensor_attributes,
    without_axis,
)
from alf_lite.core.initialisation import Init, Origin, Origins, draw, redraw, survey
from alf_lite.core.record import CALL_HOOKS, Record, describe, is_hooked, needs_wrapper, record_of, shape_of, uncompiled
from alf_lite.core.registry import WRAPPERS
from alf_lite.core.validation import check_copyable
from alf_lite.core.values import MAX_MEMBERS
from alf_lite.errors import check_int


def make_parallel(module: nn.Module, n: int, init: Init | None = None) -> Any:
    """``n`` freshly drawn copies of a module. The public form, in ``ensembles``, also takes functions."""
    n = check_int("n", n, 1, MAX_MEMBERS)
    aliases = check_copyable(module)
    tensors = set(dict(all_tensors(module)).values())
    _check_memory(tensors, n)
    origins = survey(module, init)
    stacked = {t: t.new_empty(n, *t.shape) for t in tensors}
    for tensor in tensors:
        if not isinstance(tensor, nn.Parameter):
            stacked[tensor].copy_(tensor.detach())
    draw(module, origins, init, stacked, n)
    return _assemble(module, n, stacked, origins, aliases)


def stack(modules: list[nn.Module]) -> Any:
    """An ensemble with copies of these modules' weights. The public form, in ``ensembles``, also takes functions."""
    n = check_int("the number of modules", len(modules), 1, MAX_MEMBERS)
    first = modules[0]
    aliases = check_copyable(first)
    for i, other in enumerate(modules[1:], 1):
        found = difference(first, other)
        if found:
            raise ValueError(f"cannot stack modules 0 and {i}, which must be alike but for their weights: {found}")
    tensors = [dict(all_tensors(module)) for module in modules]
    paths = {tensor: path for path, tensor in tensors[0].items()}
    _check_memory(paths, n)
    stacked = {t: torch.stack([own[path].detach() for own in tensors]).contiguous() for t, path in paths.items()}
    try:
        origins = survey(first)
    except Exception as error:  # stacking draws nothing, so this matters only to a later reset
        origins = {node: Origin(problem=f"cannot be reset: {error!r}") for node in first.modules()}
    for node, origin in origins.items():
        for name in list(origin.initial):
            values = stacked[getattr(node, name)]
            if not (values == values[0]).all():  # each member has its own, so there is no first value to go back to
                del origin.initial[name]
                if name in node._parameters:
                    origin.problem = f"has the parameter {name!r}, which no reset_parameters() draws. Pass init="
    return _assemble(first, n, stacked, origins, aliases)


def fresh_copy(module: nn.Module, init: Init | None = None) -> Any:
    """A module or an ensemble with the same structure and new weights."""
    if not shape_of(module):
        return member(make_parallel(module, 1, init), 0)
    twin = scratch_copy(module)
    redraw(twin, range(shape_of(module)[0]), init)
    return twin


def member(ensemble: nn.Module, index: int) -> Any:
    """A copy of one member, as a plain module of its own class. Negative indices count from the end.

    >>> member(make_parallel(nn.Linear(4, 2), 3), 0)
    Linear(in_features=4, out_features=2, bias=True)
    """
    ensemble = as_ensemble(ensemble)
    i = check_index(index, ensemble_size(ensemble))
    edit = without_axis(i, unhook=set(ensemble.modules()))
    plain = rebuild(ensemble, lambda tensor: clone(tensor[i]), edit, deep=True)[ensemble]
    for node in plain.modules():
        if not shape_of(node):
            vars(node).pop("_added_hooks", None)  # they are ordinary hooks now
    return plain


def ensemble_size(ensemble: nn.Module) -> int:
    """The number of members. For an ensemble of ensembles, the outer number."""
    return shape_of(as_ensemble(ensemble))[0]


def as_ensemble(value: Any) -> nn.Module:
    """``value`` without the wrapper of ``torch.compile``, or an error if it is not an ensemble."""
    if not isinstance(value, nn.Module) or not shape_of(value):
        inside = (
            [path for path, part in value.named_modules() if shape_of(part)] if isinstance(value, nn.Module) else []
        )
        advice = f"its {inside[0]!r} is one" if inside else "make_parallel and stack make one"
        raise TypeError(f"expected an ensemble, got {describe(value)}; {advice}")
    return uncompiled(value)


def check_index(index: Any, n: int) -> int:
    """A member's index as an int from 0 to ``n - 1``."""
    is_bool = isinstance(index, bool) or str(getattr(index, "dtype", "")).endswith("bool")
    try:
        i = operator.index(None if is_bool or getattr(index, "ndim", 0) else index)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"a member index must be an integer, got {index!r}") from None
    if not -n <= i < n:
        raise IndexError(f"member index {i} is out of range for an ensemble of {n}")
    return i % n


def check_indices(indices: Any, n: int) -> list[int]:
    """A list, tuple, range, array or tensor of member indices as a list of ints from 0 to ``n - 1``."""
    values = indices.tolist() if hasattr(indices, "tolist") else indices
    if not isinstance(values, (list, tuple, range)):
        raise TypeError(f"indices must be a sequence of integers, such as [0, 2]; got {indices!r}")
    return [check_index(index, n) for index in values]


def _assemble(
    module: nn.Module,
    n: int,
    stacked: dict[Tensor, Tensor],
    origins: Origins,
    aliases: dict[nn.Module, tuple[str, ...]],
) -> Any:
    def edit(node: nn.Module, state: State) -> type:
        shape, cls, inner = shape_of(node), type(node), record_of(node)
        bare = tuple(tensor_attributes(node))
        state["_buffers"].update({name: state.pop(name) for name in bare})
        state["_non_persistent_buffers_set"] = state["_non_persistent_buffers_set"] | set(bare)
        for name in [name for name, value in state.items() if type(value) is PerMember]:  # of an inner ensemble
            state[name] = PerMember(copy_attribute(state[name], {}) for _ in range(n))
        record = Record(inner if shape else None, origins[node], (*inner.tensor_attributes, *bare), aliases[node])
        if needs_wrapper(node):
            hooks = {name: state.pop(name) for name in (*CALL_HOOKS, "forward") if name in state and is_hooked(node)}
            state.update({name: OrderedDict() for name in hooks if name in CALL_HOOKS})
            record = replace(record, member_type=cls, wraps=True, hooks=hooks)
            cls = next(WRAPPERS[base] for base in cls.__mro__ if base in WRAPPERS)
        else:
            record = replace(record, member_type=inner.member_type, hooks=inner.hooks, after_batch=inner.after_batch)
        if node is module and axes.time_major(node) and record.after_batch == len(shape):
            record = replace(record, after_batch=record.after_batch + 1)
        state.update(ensemble_shape=(n, *shape), _record=record)
        return cls

    return rebuild(module, stacked.__getitem__, edit, deep=True)[module]


def _check_memory(tensors: Iterable[Tensor], n: int) -> None:
    needed: Counter[torch.device] = Counter()
    for tensor in tensors:
        needed[tensor.device] += n * tensor.numel() * tensor.element_size()
    for device, size in needed.items():
        capacity = _CAPACITY.get(device.type, lambda _: None)(device)
        if capacity is not None and size > capacity:
            raise MemoryError(
                f"{n:,} members need {size / 2**30:,.1f} GiB for their weights alone, "
                f"but {device} has {capacity / 2**30:,.1f} GiB; use a smaller n"
            )


def _host_memory(device: torch.device) -> int | None:
    limits = []
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no sysconf, and refuses at allocation
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):  # a container's limit, if there is one
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)


_CAPACITY: dict[str, Callable[[torch.device], int | None]] = {
    "cpu": _host_memory,
    "cuda": lambda device: torch.cuda.get_device_properties(device).total_memory,
}
