"""Plans for ``call_members`` and ``route`` on ensembles whose weights are all in fused chains, as an MLP's are.

Such a plan runs a view of the ensemble that keeps the whole weights, and tells the kernel which members to read.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.core.graph import rebuild, with_members
from alf_lite.core.plans import Kernel, Planner, run_planned
from alf_lite.core.registry import can_skip, fuse
from alf_lite.core.stages import Fused, Run
from alf_lite.core.values import map_tensors, tensors_in
from alf_lite.kernels.linear import Block, chain, prepare_members, routed
from alf_lite.nest import Nest
from alf_lite.networks.network import Network
from alf_lite.optim.resting import pick, take_rows

_current = threading.local()


class _Declined(Exception):
    """The kernel does not apply."""


class _StrictPlanner(Planner):
    """Declines where a plan would call a part as usual, since that would read the weights of all the members."""

    def can_prepare(self, parent: nn.Module, target: Any) -> bool:
        if not super().can_prepare(parent, target):
            raise _Declined
        return True

    def opaque(self, run: Run, target: Any, x: Nest) -> tuple[Nest, Run]:
        raise _Declined


def call_members(ensemble: nn.Module, index: Tensor, on: Callable[[Tensor], Tensor], x: Nest) -> Any:
    """Call some members. ``on(tensor)`` is ``index`` on that tensor's device. May return ``NotImplemented``."""
    _current.members, _current.on = index, on
    return run_planned(ensemble, x, _plan_members, index.shape[0])


def route(ensemble: nn.Module, index: Tensor, x: Nest) -> Any:
    """Send row b to member ``index[b]``, if a compiled kernel can. Otherwise return ``NotImplemented``."""
    if torch.is_grad_enabled() and any(p.requires_grad for p in ensemble.parameters()):
        return NotImplemented  # only `pick` marks the members that were left out
    _current.index = index
    try:
        return run_planned(ensemble, x, _plan_rows, len(index))
    except _Declined:
        return NotImplemented


def _plan_members(ensemble: nn.Module, planner: Planner, x: Nest, count: int) -> tuple[Any, Run]:
    def kernel(x: Tensor, blocks: list[Block]) -> Callable[[Tensor], Tensor]:
        weight = blocks[0].weight
        run = prepare_members(x, blocks, take_rows, lambda _: _current.on(weight))
        learns = torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for b in blocks for t in b)
        if not learns:
            return lambda x: run(x, _current.members)
        return lambda x: chain(x, [_picked(block, _current.on(weight)) for block in blocks])

    return _plan(ensemble, count, kernel, x)


def _plan_rows(ensemble: nn.Module, planner: Planner, x: Nest, rows: int) -> tuple[Any, Run]:
    """The view has one member, whose weights differ from row to row."""

    def kernel(x: Tensor, blocks: list[Block]) -> Tensor:
        # A pass with gradients takes another way, and checkpointing needs both to draw the same masks.
        y = None if any(block.dropout for block in blocks) else routed(x.squeeze(1), _current.index, blocks)
        if y is None:
            raise _Declined
        return y.unsqueeze(1)

    def widen(x: Nest) -> Nest:
        return map_tensors(lambda leaf: leaf.unsqueeze(1), x)

    def narrow(y: Nest) -> Nest:
        return map_tensors(lambda leaf: leaf.squeeze(1), y)

    if any(leaf.shape[:1] != (rows,) for leaf in tensors_in(x)):
        return NotImplemented, _decline
    y, run = _plan(ensemble, 1, lambda _, blocks: lambda x: kernel(x, blocks), widen(x))
    return (y, run) if run is _decline else (narrow(y), lambda module, x: narrow(run(module, widen(x))))


def _plan(ensemble: nn.Module, count: int, kernel: Kernel, x: Nest) -> tuple[Any, Run]:
    planner = _StrictPlanner(kernel)
    with contextlib.suppress(_Declined):
        if planner.can_prepare(ensemble, ensemble) and _is_all_fused(ensemble):
            view = rebuild(ensemble, lambda tensor: tensor, with_members(count, list))[ensemble]
            y, run = view._prepare_call(planner, x) if isinstance(view, Network) else planner.prepare(view, x)
            return y, lambda module, x: run(view, x)
    return NotImplemented, _decline


def _decline(module: nn.Module, x: Nest) -> Any:
    return NotImplemented


def _picked(block: Block, index: Tensor) -> Block:
    return Block._make([pick(part, index) if isinstance(part, Tensor) else part for part in block])


def _is_all_fused(target: Any) -> bool:
    if isinstance(target, Fused) or fuse(target, []):
        return True
    if not (hasattr(type(target), "_prepare") and can_skip(target)):
        return False
    parts = target._planned_parts()
    return not [*target.parameters(), *target.buffers()] if parts is None else all(map(_is_all_fused, parts))
