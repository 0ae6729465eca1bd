"""Running some of the members: the same few on every row, or a different one for each row."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.core import axes
from alf_lite.core.graph import PerMember, attributes, copy_attribute, rebuild, with_members
from alf_lite.core.record import HOLDERS, is_ours, member_type, record_of, shape_of
from alf_lite.core.registry import STOCK_TYPES
from alf_lite.core.stacking import as_ensemble, check_indices
from alf_lite.errors import InputError, label
from alf_lite.kernels.context import is_eager
from alf_lite.networks.independence import treats_rows_alone

# Padding this many rows costs about as much as one more call.
_SPARE_ROWS = 512


def call_members(ensemble: nn.Module, indices: Sequence[int] | Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Run only these m members, on the live weights. Inputs, state and outputs are ``[B, m, ...]``.

    Gradients and buffer updates reach only them. The others' gradients are zero rather than None, so an
    optimiser's momentum still moves them. If an index repeats, its gradients add up and its buffers keep the
    last update. Under ``torch.compile``, pass a tensor so that new indices do not recompile.

    >>> from alf_lite import make_parallel
    >>> call_members(make_parallel(nn.Linear(4, 1), 10), [7, 2], torch.ones(8, 2, 4)).shape
    torch.Size([8, 2, 1])
    """
    ensemble = as_ensemble(ensemble)
    index = _as_index(indices, shape_of(ensemble)[0])
    if not index.shape[0]:
        raise ValueError("call_members needs at least one index")
    # All of the call is compiled or none is, since a compiled part cannot see what an uncompiled one wrote.
    # A graph break inside a loop makes the compiler give up the whole frame.
    traced = []
    for _ in range(torch.compiler.is_compiling()):
        traced.append(_call(ensemble, index, args, kwargs))
    return traced[0] if traced else _uncompiled(_call)(ensemble, index, args, kwargs)


def route(ensemble: nn.Module, index: Sequence[int] | Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Send row b to member ``index[b]``. Inputs, state and outputs are ``[B, ...]``, with no member axis.

    Each member gets exactly what it would from its own rows, and memory is linear in B however uneven the
    routing is. The counts are read on the host, so this synchronises with a GPU and is not compiled.

    >>> from alf_lite import make_parallel
    >>> route(make_parallel(nn.Linear(4, 1), 10), [7, 2, 7], torch.ones(3, 4)).shape
    torch.Size([3, 1])
    """
    return _uncompiled(_route)(ensemble, index, args, kwargs)


def _route(ensemble: nn.Module, index: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ensemble = as_ensemble(ensemble)
    n = shape_of(ensemble)[0]
    index = _as_index(index.cpu() if isinstance(index, Tensor) else index, n)
    size = len(index)
    counts = torch.bincount(index, minlength=n)
    order, starts = index.argsort(stable=True), counts.cumsum(0) - counts
    results, heights, positions, done = [], [], torch.empty_like(index), 0
    for group, height in _groups(counts.tolist(), padding=treats_rows_alone(ensemble)):
        members = torch.tensor(group, device="cpu")
        rank = torch.arange(height, device="cpu")
        real = rank < counts[members, None]
        rows = order[starts[members, None] + rank * real]  # a member's first row stands in for those it lacks
        positions[rows[real]] = done + real.flatten().nonzero()[:, 0]
        done += rows.numel()

        def gather(x: Tensor, axis: int, rows: Tensor = rows) -> Tensor:
            if x.shape[axis] != size:
                raise InputError(f"route got {size} indices, so expected that many rows; got input {list(x.shape)}")
            picked = x.index_select(axis, _beside(rows.flatten(), x))
            return picked.unflatten(axis, rows.shape).transpose(axis, axis + 1)

        own_args, own_kwargs = axes.map_arguments(ensemble, gather, args, kwargs)
        # With no rows, a member runs only for the shape of its output, and what it writes is dropped.
        run = functools.partial(call_members, ensemble, members) if size else _views(ensemble, members)[ensemble]
        results.append(run(*own_args, **own_kwargs))
        heights.append(height)

    def scatter(*parts: Any) -> Tensor:
        *outputs, axis = parts
        for y, height in zip(outputs, heights, strict=True):
            if y.ndim < axis + 2 or y.shape[axis] != height:
                shape = [*y.shape[: min(axis + 1, y.ndim - 1)], *y.shape[axis + 2 :]]
                raise ValueError(f"route needs an output for each row, but a member returned {shape} for {height} rows")
        flat = [y.transpose(axis, axis + 1).flatten(axis, axis + 1) for y in outputs]
        whole = flat[0] if len(flat) == 1 else torch.cat(flat, axis)
        return whole.index_select(axis, _beside(positions, whole))

    return axes.map_results(ensemble, scatter, *results)


def separate_repeats(copies: dict[nn.Module, Any], indices: Callable[[], list[int]]) -> None:
    """In a copy of some members, give each that comes again later its own copy of what its attributes hold."""
    for node in copies.values():
        for name, values in vars(node).items():
            if type(values) is PerMember:
                last = set({i: position for position, i in enumerate(indices())}.values())
                vars(node)[name] = PerMember(v if k in last else copy_attribute(v, {}) for k, v in enumerate(values))


def _groups(counts: list[int], padding: bool) -> Iterator[tuple[list[int], int]]:
    """The members to call together, and the rows that each then gets."""
    members = sorted((i for i, count in enumerate(counts) if count), key=lambda i: -counts[i]) or [0]
    group: list[int] = []
    real = 0
    for i in members:
        padded = (len(group) + 1) * counts[group[0] if group else i]
        if padded > (1.1 * (real + counts[i]) + _SPARE_ROWS if padding else real + counts[i]):
            yield group, counts[group[0]]
            group, real = [], 0
        group.append(i)
        real += counts[i]
    yield group, counts[group[0]]


def _as_index(indices: Any, n: int) -> Tensor:
    if not isinstance(indices, Tensor):
        return torch.tensor(check_indices(indices, n), dtype=torch.int64, device="cpu")
    if indices.ndim != 1 or indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"indices must be integers along one axis, got {list(indices.shape)} of {indices.dtype}")
    index = indices.long()
    # Reading the values would synchronise with a GPU. There, index_select checks them on the device.
    if index.is_cpu and type(index) is Tensor and is_eager() and len(index):
        low, high = index.aminmax()
        if check_indices([low.item(), high.item()], n)[0] == low.item():
            return index
    return torch.where((index < 0) & (index >= -n), index + n, index)


def _call(ensemble: nn.Module, index: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    views = _views(ensemble, index)
    # Known code writes only the statistics of its norms. Other code may write anything, in its children too.
    foreign = not all(map(_is_known, views))
    if foreign and is_eager():
        separate_repeats(views, index.tolist)
    writers = [node for node in views if foreign or (node.training and "running_mean" in node._buffers)]
    before = {node: (attributes(views[node]), dict(views[node]._buffers)) for node in writers}
    result = views[ensemble](*args, **kwargs)
    if before:
        _write_back(ensemble, views, index, before)
    return result


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, hidden from ``torch.compile``. If the compiler is not loaded, this does not load it."""
    return _HIDDEN[function] if "torch._dynamo" in sys.modules else function


def _views(ensemble: nn.Module, index: Tensor) -> dict[nn.Module, Any]:
    def pick(tensor: Tensor) -> Tensor:
        return tensor.index_select(0, _beside(index, tensor))

    return rebuild(ensemble, pick, with_members(index.shape[0], lambda: index.tolist()))


def _beside(index: Tensor, tensor: Tensor) -> Tensor:
    # A blocking copy to a GPU waits for it. One from a GPU must block, as the host reads it at once.
    return index if index.device == tensor.device else index.to(tensor.device, non_blocking=index.is_cpu)


def _is_known(node: nn.Module) -> bool:
    kind, state = member_type(node), node.__dict__
    if record_of(node).hooks or state.get("max_norm") is not None:
        return False
    return kind in STOCK_TYPES or is_ours(kind) or kind in HOLDERS


def _write_back(ensemble: nn.Module, views: dict[nn.Module, Any], index: Tensor, before: dict[nn.Module, Any]) -> None:
    """Carry into the ensemble what the members at ``index`` wrote into their views."""
    eager, compiling = is_eager(), torch.compiler.is_compiling()
    looped = eager and any(record_of(node).runs.last.startswith("loop") for node in views.values())
    writes, changes = [], []
    for node, (old_attributes, old_buffers) in before.items():
        view = views[node]
        for name, new in view._buffers.items():
            live, rebound = node._buffers.get(name), new is not old_buffers.get(name)
            if new is None and live is None:
                continue
            if new is not None and live is not None and live.shape[1:] == new.shape[1:]:
                if rebound or eager or compiling or new._version:
                    writes.append((node, name, new, rebound))
            elif name in record_of(node).tensor_attributes:
                changes.append((node, name, None if new is None else PerMember(new.unbind(0))))
            else:
                raise ValueError(
                    f"{label(ensemble, node)}: some members alone cannot give the buffer {name!r} a new shape "
                    "or clear it; call them all"
                )
        for name, new in view._parameters.items() if eager else ():
            if new is not None and (looped or (not new.is_inference() and new._version)):
                writes.append((node, name, new, False))
        if looped:  # code that sets attributes always runs in the loop
            changes += [(node, k, v) for k, v in vars(view).items() if v is not old_attributes.get(k, views)]
    if writes:
        # Each repeat of an index writes what the last one does, so the order of the writes does not matter.
        order = torch.arange(index.shape[0], device=index.device)
        last = order.new_zeros(shape_of(ensemble)[0]).scatter_reduce(0, index, order, "amax").index_select(0, index)
    for node, name, new, rebound in writes:
        live = getattr(node, name)
        where, new = _beside(index, live), new.index_select(0, _beside(last, new))
        if rebound:
            node._buffers[name] = live.to(new.dtype).index_copy(0, where, new)
        else:  # through .data, so that a graph which saved this tensor for other members stays valid
            (live.data if eager else live).index_copy_(0, where, new.detach())
    for node, name, new in changes:
        _set_attribute(node, name, index.tolist(), new)


def _set_attribute(node: nn.Module, name: str, indices: list[int], new: Any) -> None:
    buffer = node._buffers.pop(name, None)
    old = vars(node).get(name) if buffer is None else PerMember(buffer.unbind(0))
    values = list(old) if type(old) is PerMember else [copy_attribute(old, {}) for _ in range(shape_of(node)[0])]
    for position, i in enumerate(indices):
        values[i] = new[position] if type(new) is PerMember else new
    vars(node)[name] = PerMember(values)


_HIDDEN: dict[Any, Any] = {function: torch._disable_dynamo(function) for function in (_call, _route)}
