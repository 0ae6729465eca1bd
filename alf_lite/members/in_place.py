"""Plans for ``call_members`` and ``route`` on ensembles whose weights are all in fused chains, as an MLP's are.

Such a plan runs a view of the ensemble that keeps the whole weights, and tells the kernel which members to read.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite.core.graph import Edit, rebuild, with_members, without_axis
from alf_lite.core.plans import Planner, run_planned
from alf_lite.core.registry import can_skip, fuse
from alf_lite.core.stages import Fused, Run
from alf_lite.kernels.linear import Block, chain, prepare_members, routed
from alf_lite.nest import Nest
from alf_lite.networks.network import Network
from alf_lite.optim.resting import pick

_current = threading.local()


class _Declined(Exception):
    """The kernel does not apply."""


def call_members(ensemble: nn.Module, count: int, on: Callable[[Tensor], Tensor], x: Nest) -> Any:
    """Call ``count`` members, whose indices on a tensor's device are ``on(tensor)``. May return ``NotImplemented``."""
    _current.on = on
    return run_planned(ensemble, (x, (None,) * count), _plan_members)


def route(ensemble: nn.Module, index: Tensor, x: Nest) -> Any:
    """Send row b to member ``index[b]``, if a compiled kernel can. Otherwise return ``NotImplemented``."""
    if torch.is_grad_enabled() and any(p.requires_grad for p in ensemble.parameters()):
        return NotImplemented  # only `pick` marks the members that were left out
    _current.index = index
    try:
        return run_planned(ensemble, x, _plan_rows)
    except _Declined:
        return NotImplemented


def _plan_members(ensemble: nn.Module, planner: Planner, inputs: Nest) -> tuple[Any, Run]:
    def kernel(x: Tensor, blocks: list[Block]) -> Callable[[Tensor], Tensor]:
        run, weight = prepare_members(x, blocks), blocks[0].weight
        learns = torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for b in blocks for t in b)
        if not learns and weight.is_cpu:
            return lambda x: run(x, _current.on(weight))
        return lambda x: chain(x, [_picked(block, _current.on(weight)) for block in blocks])

    y, run = _plan(ensemble, with_members(len(inputs[1]), list), kernel, inputs[0])
    return y, lambda module, inputs: run(module, inputs[0])


def _plan_rows(ensemble: nn.Module, planner: Planner, x: Nest) -> tuple[Any, Run]:
    def run(x: Tensor, blocks: list[Block]) -> Tensor:
        y = routed(x, _current.index, blocks) if len(x) == len(_current.index) else None
        if y is None:
            raise _Declined
        return y

    return _plan(ensemble, without_axis(None), lambda _, blocks: lambda x: run(x, blocks), x)


def _plan(ensemble: nn.Module, edit: Edit, kernel: Any, x: Nest) -> tuple[Any, Run]:
    planner, is_network = Planner(kernel), isinstance(ensemble, Network)
    if not (planner.can_prepare(ensemble, ensemble) and _is_all_fused(ensemble)):
        return NotImplemented, lambda module, x: NotImplemented
    view = rebuild(ensemble, lambda tensor: tensor, edit)[ensemble]
    if is_network:
        y, run = view._prepare_call(planner, (x, None))
        return y, lambda module, x: run(view, (x, None))
    y, run = planner.prepare(view, x)
    return y, lambda module, x: run(view, x)


def _picked(block: Block, index: Tensor) -> Block:
    return Block._make([pick(part, index) if isinstance(part, Tensor) else part for part in block])


def _is_all_fused(target: Any) -> bool:
    if isinstance(target, Fused) or fuse(target, []):
        return True
    if not (hasattr(type(target), "_prepare") and can_skip(target)):
        return False
    parts = target._planned_parts()
    return not [*target.parameters(), *target.buffers()] if parts is None else all(map(_is_all_fused, parts))
