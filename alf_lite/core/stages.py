"""Runs a container's children in turn, with neighbours fused into one kernel. All our sequences use this loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from alf_lite import nest
from alf_lite._torch import has_global_hooks
from alf_lite.core.record import member_type, shape_of
from alf_lite.core.registry import PAIRS, can_skip, fuse
from alf_lite.errors import InputError
from alf_lite.kernels.composition import Composition, Function
from alf_lite.kernels.linear import Block, chain
from alf_lite.nest import Nest

Run = Callable[[Any, Nest], Nest]
"""Runs a module, or a ``Fused``, on an input."""


class Fused(NamedTuple):
    """Neighbouring modules, and the blocks that do their work in one kernel."""

    modules: Sequence[nn.Module]
    blocks: list[Block]


class Stage(NamedTuple):
    """One step of a sequence, or several that are fused."""

    position: int
    target: Any
    run: Run | None
    """None if the container calls the target itself."""
    paths: Nest = None
    """The earlier values that it takes in place of the previous one."""
    name: str | None = None
    """The name under which its result is needed later."""


def stages_of(
    modules: Sequence[nn.Module],
    paths: Sequence[Nest] = (),
    names: Sequence[str | None] = (),
    kernel: Callable[[Tensor, list[Block]], Tensor] = chain,
) -> list[Stage]:
    """The stages of a sequence, given each module's paths and name if there are any."""
    count, may_fuse = len(modules), not has_global_hooks()
    paths, names = paths or [None] * count, names or [None] * count
    stages: list[Stage] = []
    start = 0
    while start < count:
        shape, stop = shape_of(modules[start]), start + 1
        while stop < count and not (paths[stop] or names[stop - 1]) and shape_of(modules[stop]) == shape:
            stop += 1
        end, target, run = _fuse_first(modules[start:stop], kernel) if may_fuse and len(shape) < 2 else (1, None, None)
        stages.append(
            Stage(start, modules[start] if run is None else target, run, paths[start], names[start + end - 1])
        )
        start += end
    return stages


def run_stages(stages: Sequence[Stage], x: Nest, call: Callable[[int, Any, Nest], Nest], output: Nest = None) -> Nest:
    """Run the stages on ``x``. ``call(position, target, value)`` runs those that have no ``run``."""
    values = {"input": x}
    for position, target, run, paths, name in stages:
        if paths:
            x = _look_up(values, paths)
        x = call(position, target, x) if run is None else run(target, x)
        if name:
            values[name] = x
    return _look_up(values, output) if output else x


def straight_run(stages: Sequence[Stage], output: Nest = None) -> Run | None:
    """A quicker ``run_stages``, if each stage has a ``run`` and takes the previous value."""
    functions = [function_of(stage.run, stage.target) for stage in stages if stage.run is not None and not stage.paths]
    return Composition(*functions).run if len(functions) == len(stages) and not output else None


def preceded(run: Run, *functions: Function) -> Run:
    """``run`` on what some functions make of the input."""
    first, owner = Composition(*functions), getattr(run, "__self__", None)
    return Composition(first, owner).run if type(owner) is Composition else lambda module, x: run(module, first(x))


def function_of(run: Run, target: Any) -> Function:
    """A ``Run`` as a function of the input alone."""
    owner = getattr(run, "__self__", None)
    return owner if type(owner) is Composition else functools.partial(run, target)


def run_fused(kernel: Callable[[Tensor, list[Block]], Tensor], fused: Fused, x: Nest) -> Nest:
    """Run fused modules on a kernel."""
    if isinstance(x, Tensor):
        try:
            return kernel(x, fused.blocks)
        except InputError:
            pass
    for module in fused.modules:  # one of them raises an error that has its path
        x = module(x)
    return x


def _fuse_first(modules: Sequence[nn.Module], kernel: Any) -> tuple[int, Any, Run | None]:
    """How many of the first modules fuse, and the target and ``run`` of their stage."""
    blocks: list[Block] = []
    end = 0
    while end < len(modules) and fuse(modules[end], blocks):
        end += 1
    if end:
        return end, Fused(modules[:end], blocks), functools.partial(run_fused, kernel)
    run = PAIRS.get((member_type(modules[0]), member_type(modules[1]))) if len(modules) > 1 else None
    if run is not None and shape_of(modules[0]) and can_skip(modules[0]) and can_skip(modules[1]):
        return 2, modules[0], run
    return 1, None, None


def _look_up(values: dict[str, Nest], paths: Nest) -> Nest:
    return nest.map_structure(functools.partial(nest.get_field, values), paths)
