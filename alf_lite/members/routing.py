"""Running some of the members: the same few on every row, or a different one for each row."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.core import axes
from alf_lite.core.record import record_of, shape_of
from alf_lite.core.stacking import as_ensemble, check_indices
from alf_lite.core.values import MemberList, leaves_in
from alf_lite.errors import InputError, label
from alf_lite.foreign.journal import Journal
from alf_lite.foreign.mutations import store
from alf_lite.foreign.wrapper import split_method
from alf_lite.kernels.context import is_eager
from alf_lite.members import in_place
from alf_lite.members.subset import Spare, Subset
from alf_lite.networks.independence import treats_rows_alone
from alf_lite.optim.resting import pick
from alf_lite.optim.settings import upload

Target = nn.Module | Callable[..., Any]
"""An ensemble, or one of its members' methods, such as ``agents.get_value``."""

# Padding this many rows costs about as much as one more call.
_SPARE_ROWS = 512


def call_members(ensemble: Target, indices: Sequence[int] | Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Run only these m members, on the live weights. Inputs, state and outputs are ``[B, m, ...]``.

    For a method other than ``forward``, pass it in place of the ensemble: ``call_members(agents.act, [3], x)``.
    Gradients and buffer updates reach only these members. The others' gradients are zero rather than None: the
    optimisers of ``alf_lite.optim`` let them rest, and the momentum of a stock one still moves them. If an index
    repeats, its gradients add up and its buffers keep the last update. Under ``torch.compile``, pass a tensor so
    that new indices do not recompile.

    >>> from alf_lite import make_parallel
    >>> call_members(make_parallel(nn.Linear(4, 1), 10), [7, 2], torch.ones(8, 2, 4)).shape
    torch.Size([8, 2, 1])
    """
    owner, method = split_method(ensemble)
    ensemble = as_ensemble(owner)
    index = _as_index(indices, shape_of(ensemble)[0])
    if not index.shape[0]:
        raise ValueError("call_members needs at least one index")
    # All of the call is compiled or none is, since a compiled part cannot see what an uncompiled one wrote.
    # A graph break inside a loop makes the compiler give up the whole frame.
    traced = []
    for _ in range(torch.compiler.is_compiling()):
        traced.append(_call(ensemble, method, index, args, kwargs))
    return traced[0] if traced else _call_uncompiled(ensemble, method, index, args, kwargs)


def route(ensemble: Target, index: Sequence[int] | Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Send row b to member ``index[b]``. Inputs, state and outputs are ``[B, ...]``, with no member axis.

    Each member gets exactly what it would from its own rows, and memory is linear in B however uneven the
    routing is. The counts are read on the host, so this synchronises with a GPU and is not compiled.
    As for ``call_members``, ``ensemble`` may be one of its methods.

    >>> from alf_lite import make_parallel
    >>> route(make_parallel(nn.Linear(4, 1), 10), [7, 2, 7], torch.ones(3, 4)).shape
    torch.Size([3, 1])
    """
    return _route_uncompiled(*split_method(ensemble), index, args, kwargs)


def _route(ensemble: nn.Module, method: str, index: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ensemble = as_ensemble(ensemble)
    if method == "unroll":
        raise ValueError("route takes rows on axis 0, and unroll has time there; route each step")
    n = shape_of(ensemble)[0]
    index = _as_index(index.cpu() if isinstance(index, Tensor) else index, n)
    size, rows_alone = len(index), method == "forward" and treats_rows_alone(ensemble)
    result = (
        in_place.route(ensemble, index, args[0])
        if rows_alone and size and len(args) == 1 and not kwargs
        else NotImplemented
    )
    if result is not NotImplemented:
        return result
    counts = torch.bincount(index, minlength=n)
    order, starts = index.argsort(stable=True), counts.cumsum(0) - counts
    tables, heights, positions, done = [], [], torch.empty_like(index), 0
    for group, height in _groups(counts.tolist(), padding=rows_alone):
        members = torch.tensor(group, device="cpu")
        rank = torch.arange(height, device="cpu")
        real = rank < counts[members, None]
        rows = order[starts[members, None] + rank * real]  # a member's first row stands in for those it lacks
        positions[rows[real]] = done + real.flatten().nonzero()[:, 0]
        done += rows.numel()
        tables += [members, rows.flatten()]
        heights.append(height)
    on = _Uploads(*tables, positions)
    results = []
    for k, height in enumerate(heights):

        def gather(x: Tensor, axis: int, k: int = k, height: int = height) -> Tensor:
            if x.shape[axis] != size:
                raise InputError(f"route got {size} indices, so expected that many rows; got input {list(x.shape)}")
            picked = x.index_select(axis, on(x, 2 * k + 1))
            return picked.unflatten(axis, (len(tables[2 * k]), height)).transpose(axis, axis + 1)

        inputs = axes.map_arguments(ensemble, gather, args, kwargs)
        # With no rows, a member runs only for the shape of its output, and what it writes is dropped.
        results.append(_call(ensemble, method, tables[2 * k], *inputs, functools.partial(on, part=2 * k), size > 0))
    if any(isinstance(leaf, MemberList) for leaf in leaves_in(results)):
        raise ValueError("route needs a tensor with a row for each input row, but a member returned another object")

    def scatter(*parts: Any) -> Tensor:
        *outputs, axis = parts
        for y, height in zip(outputs, heights, strict=True):
            if y.ndim < axis + 2 or y.shape[axis] != height:
                shape = [*y.shape[: min(axis + 1, y.ndim - 1)], *y.shape[axis + 2 :]]
                raise ValueError(f"route needs an output for each row, but a member returned {shape} for {height} rows")
        flat = [y.transpose(axis, axis + 1).flatten(axis, axis + 1) for y in outputs]
        whole = flat[0] if len(flat) == 1 else torch.cat(flat, axis)
        return whole.index_select(axis, on(whole, -1))

    return axes.map_results(ensemble, scatter, *results)


class _Uploads:
    """Several tensors of indices, which go to a device together and only once."""

    def __init__(self, *parts: Tensor) -> None:
        self.given = parts
        self.parts: dict[torch.device, Sequence[Tensor]] = {parts[0].device: parts}

    def __call__(self, beside: Tensor, part: int = 0) -> Tensor:
        if beside.device not in self.parts:
            whole = torch.cat(self.given) if len(self.given) > 1 else self.given[0]
            self.parts[beside.device] = upload(whole, beside.device).split([len(each) for each in self.given])
        return self.parts[beside.device][part]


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
        is_plain = type(indices) is list and all(type(i) is int and 0 <= i < n for i in indices)
        return torch.tensor(indices if is_plain else check_indices(indices, n), dtype=torch.int64, device="cpu")
    if indices.ndim != 1 or indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"indices must be integers along one axis, got {list(indices.shape)} of {indices.dtype}")
    index = indices.long()
    # Reading the values would synchronise with a GPU. There, indexing checks them and takes negative ones.
    if index.is_cpu and type(index) is Tensor and is_eager() and len(index):
        low, high = index.aminmax()
        if check_indices([int(low), int(high)], n)[0] == int(low):
            return index
    return torch.where((index < 0) & (index >= -n), index + n, index) if index.is_cpu else index


def _call(
    ensemble: nn.Module, method: str, index: Tensor, args: Any, kwargs: Any, on: Any = None, keep: bool = True
) -> Any:
    """Call some members. ``on(tensor)`` is ``index`` on that tensor's device."""
    on = on or _Uploads(index)
    if method == "forward" and len(args) == 1 and not kwargs and not torch.compiler.is_compiling():
        result = in_place.call_members(ensemble, index, on, args[0])
        if result is not NotImplemented:
            return result
    members = index.shape[0], lambda: index.tolist(), lambda tensor: pick(tensor, on(tensor))
    result, subset = Spare.call(ensemble, *members, method, args, kwargs)
    if subset is None or not (keep and subset.writers):
        return result
    journal = Journal(bool) if is_eager() else None
    try:
        _write_back(ensemble, subset, on, journal)
    except BaseException:
        if journal is not None:
            journal.undo()
        raise
    return result


def _write_back(ensemble: nn.Module, subset: Subset, on: Callable[[Tensor], Tensor], journal: Journal | None) -> None:
    """Carry into the ensemble what the members wrote, and nothing else: another thread may be training it."""
    n, places = shape_of(ensemble)[0], {}

    def rows(live: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        if live.device not in places:
            # Each repeat of an index writes what the last one does, so the order of the writes does not matter.
            index = on(live) % n
            order = torch.arange(index.shape[0], device=index.device)
            places[live.device] = index, order.new_zeros(n).scatter_reduce(0, index, order, "amax")[index]
        index, last = places[live.device]
        return index, new.index_select(0, last)

    def merge(node: nn.Module, name: str, new: Tensor | None) -> Any:
        live = node._buffers.get(name)
        if new is not None and live is not None and live.shape[1:] == new.shape[1:]:
            return live.to(new.dtype).index_copy(0, *rows(live, new))
        if name in record_of(node).tensor_attributes:
            return NotImplemented
        raise ValueError(
            f"{label(ensemble, node)}: some members alone cannot give the buffer {name!r} a new shape "
            "or clear it; call them all"
        )

    written = subset.written_in_place()
    subset.write_back(merge, journal)
    for node, name, new in written:
        live = getattr(node, name)
        if new.requires_grad and not (live.is_leaf and live.requires_grad):  # a gradient flows through this buffer
            store(node, name, merge(node, name, new), True, journal)
            continue
        index, values = rows(live, new.detach())
        if journal is not None:  # through .data, so that a graph which saved this tensor stays valid
            live = live.data
            journal.steps.append(functools.partial(live.index_copy_, 0, index, live.index_select(0, index)))
        live.index_copy_(0, index, values)


_call_uncompiled, _route_uncompiled = map(_torch.hidden_from_compiler, (_call, _route))
