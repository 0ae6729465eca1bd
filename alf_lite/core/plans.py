"""Plans: a container checks its input and chooses its kernels once for each kind of call, and then only runs them.

A plan is made while its first call runs, so each step is prepared on the very value that it gets. A module takes
part through ``_prepare(planner, x)``, which runs it and returns the result with a ``Run`` for later calls.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite._torch import has_global_hooks
from alf_lite.core.guards import Guard, guard_of, plans_of
from alf_lite.core.record import shape_of
from alf_lite.core.registry import REGISTERED, can_skip, fuse, is_known, stock_forwards
from alf_lite.core.stages import Fused, Run, Stage, run_fused, run_stages
from alf_lite.core.values import SCALARS
from alf_lite.errors import InputError, locate
from alf_lite.kernels.composition import Composition
from alf_lite.kernels.context import is_eager, is_watched
from alf_lite.kernels.linear import Block, chain, prepare
from alf_lite.nest import Nest

Kernel = Callable[[Tensor, list[Block]], Callable[[Tensor], Tensor]]
"""Prepares fused blocks for an input."""


class Plan(NamedTuple):
    """What to run, for as long as the guard holds."""

    guard: Guard
    run: Run
    fits: Callable[[Nest], bool]
    """A quick test that the call and the guard's tensors are of the kinds planned for. It may say no anyway."""


class Planner:
    """Prepares the steps of one call."""

    def __init__(self, kernel: Kernel = prepare) -> None:
        self.kernel = kernel
        self.is_certain = True
        """Whether values are sure to be of the same kind in later calls. After foreign code they are not."""

    def can_prepare(self, parent: nn.Module, target: Any) -> bool:
        """Whether a plan of ``parent`` may run a child, or a ``Fused``, without calling it."""
        if isinstance(target, Fused):
            return self.is_certain
        is_alike = shape_of(target) == shape_of(parent) and not getattr(target, "is_rnn", False)
        return (
            self.is_certain and is_alike and hasattr(type(target), "_prepare") and all(map(can_skip, target.modules()))
        )

    def prepare(self, target: Any, x: Nest) -> tuple[Nest, Run]:
        """Run a child or a ``Fused``. Returns the result, and how to run it again."""
        blocks: list[Block] = []
        fused = target if isinstance(target, Fused) else Fused([target], blocks) if fuse(target, blocks) else None
        if fused is None:
            try:
                return target._prepare(self, x)
            except Exception as error:
                locate(error, target)
                raise
        try:
            kernel = self.kernel(x, fused.blocks) if isinstance(x, Tensor) else None
        except InputError:
            kernel = None
        if kernel is None:
            return self.opaque(lambda _, x: run_fused(chain, fused, x), target, x)
        return kernel(x), Composition(kernel).run

    def opaque(self, run: Run, target: Any, x: Nest) -> tuple[Nest, Run]:
        """Run something whose result may be of another kind next time."""
        self.is_certain = False
        return run(target, x), run

    def stages(
        self, parent: nn.Module, stages: Sequence[Stage], x: Nest, call: Callable[..., Nest], output: Nest = None
    ) -> tuple[Nest, list[Stage]]:
        """``run_stages``, which also returns the stages as prepared."""
        prepared: list[Stage] = []

        def first_call(position: int, target: Any, x: Nest) -> Nest:
            stage = stages[len(prepared)]
            if (stage.run is None or isinstance(target, Fused)) and self.can_prepare(parent, target):
                y, run = self.prepare(target, x)
                prepared.append(stage._replace(run=run))
                return y
            self.is_certain = False
            prepared.append(stage)
            return call(position, target, x) if stage.run is None else stage.run(target, x)

        return run_stages([stage._replace(run=None) for stage in stages], x, first_call, output), prepared


def run_planned(module: nn.Module, x: Nest, make: Callable[..., tuple[Nest, Run]], *settings: Hashable) -> Nest:
    """Run ``module`` by its plan for such an ``x``, or else by ``make(module, planner, x, *settings)``, which makes it.

    Returns ``NotImplemented`` where there can be no plan, as under ``torch.compile``.
    """
    if torch.compiler.is_dynamo_compiling():
        return NotImplemented
    plans, latest = module.__dict__.get("_plans"), (make, settings, torch.is_grad_enabled())
    plan = plans.get(latest) if plans and plans.owner() is module else None
    if plan is not None and plan.fits(x) and plan.guard.holds(tensors=False):
        return plan.run(module, x)
    if not is_eager() or has_global_hooks() or (plans := plans_of(module)) is None or (kind := kind_of(x)) is None:
        return NotImplemented
    plan = plans.get(key := (latest, kind, module.training, _casts(), is_watched()))
    if plan is not None and plan.guard.holds():
        y = plan.run(module, x)
    elif len(shape_of(module)) > 1:
        return NotImplemented
    else:
        nodes = list(dict.fromkeys(_planned_nodes(module)))
        guard = guard_of(nodes, others=[REGISTERED, *_torch.GLOBAL_HOOKS, *stock_forwards(nodes)])
        fits = _quick_test(x, list(dict.fromkeys(guard.tensors)))
        y, run = make(module, Planner(), x, *settings)
        plans.add(key, plan := Plan(guard, run, fits))
    plans.add(latest, plan)
    return y


def kind_of(value: Nest) -> Any:
    """All that a plan may assume about a nest of tensors. None for anything else."""
    kind = type(value)
    if kind is Tensor or kind is nn.Parameter:
        try:
            return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
        except RuntimeError:  # it is sparse or nested
            return None
    if kind is tuple or isinstance(value, (list, tuple)):
        parts = kind, *map(kind_of, value)
        return parts if all(parts) else None
    if isinstance(value, dict):
        parts = kind, *map(kind_of, value.values())
        return (parts, *value) if all(parts) else None
    return kind if isinstance(value, SCALARS) else None


def _quick_test(given: Nest, weights: list[Tensor]) -> Callable[[Nest], bool]:
    """``Plan.fits`` for one tensor or a row of them.

    ``tensor_check`` also fails under autocast, tracing, ``torch.func`` or a dispatch mode that has begun since.
    """
    kind = type(given)
    is_row = kind is tuple or kind is list
    leaves = list(given) if is_row else [given]
    if not leaves or _casts() or is_watched():
        return lambda x: False
    check, count = _torch.tensor_check([*leaves, *weights]), len(leaves)

    def fits(x: Nest) -> bool:
        if type(x) is not kind or (is_row and len(x) != count) or _torch.is_forward_mode():
            return False
        for leaf in x if is_row else (x := (x,)):
            if type(leaf) is not Tensor or leaf.is_nested:  # which would crash the check
                return False
        return check(*x, *weights)

    return fits


def _casts() -> Any:
    if not _torch.is_any_autocast_enabled():
        return None
    devices = ("cpu", "cuda", "xpu", "mps")
    return tuple(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None for device in devices)


def _planned_nodes(node: nn.Module) -> Iterator[nn.Module]:
    """A module and the known code below it. Foreign code is called as usual, so it may change freely."""
    yield node
    for child in node.children():
        if is_known(child):
            yield from _planned_nodes(child)
