"""How containers hold their children and pass values between them. Layers and networks both use it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from torch import Tensor, nn
from typing_extensions import Self

from alf_lite import nest
from alf_lite.core.layer import Layer, as_module, input_spec
from alf_lite.core.plans import Planner
from alf_lite.core.stages import Run, Stage, stages_of
from alf_lite.errors import InputError
from alf_lite.kernels.linear import Block, chain
from alf_lite.nest import Nest

Step: TypeAlias = Callable[..., object] | Sequence[object]
"""A module or a function, ``(paths, callable)`` or ``(name, paths, callable)``."""
_LIST = "to pass a list of steps use steps="


class Steps(Layer):
    """Children that run in turn, each on the previous value or on values named by paths."""

    _takes_nests = _is_container = True

    def _wire(
        self, modules: Sequence[Step], named: dict[str, Step], steps: Sequence[Step] | None, output: Nest
    ) -> None:
        if steps is not None and (modules or named):
            raise ValueError("give the steps either as arguments or as steps=[...], not both")
        if steps is not None and not isinstance(steps, (list, tuple)):
            raise TypeError(f"steps must be a list, got {steps!r}")
        entries = [_parse(step, None) for step in steps or modules] + [_parse(s, name) for name, s in named.items()]
        known = ["input"]
        for position, (name, paths, module) in enumerate(entries):
            _check_paths(paths, known, f"step {name or position!r}")
            if name is not None:
                if not name.isidentifier() or name in known or hasattr(self, name):
                    raise ValueError(f"a step cannot be named {name!r}: it must be an identifier that is not in use")
                known.append(name)
            self.add_module(name or str(position), module)
        _check_paths(output, known, "output")
        self._paths = [paths or None for _, paths, _ in entries]
        self._output = output or None
        used = {path.split(".")[0] for path in nest.flatten([self._paths, self._output]) if path}
        # The name under which each step's result is needed later.
        self._kept = [name if name in used else None for name, _, _ in entries]

    def _stages(self, kernel: Callable[[Tensor, list[Block]], Tensor] = chain) -> list[Stage]:
        steps: list[Any] = list(self._modules.values())
        if len(steps) != len(self._paths):
            raise InputError(f"expected the {len(self._paths)} steps that it was built with, found {len(steps)}")
        return stages_of(steps, self._paths, self._kept, kernel)

    def _planned_parts(self) -> list[Any]:
        return [stage.target for stage in self._stages()]

    def _first_input_spec(self) -> Nest:
        """The input spec, if the first step takes the whole input and knows its own."""
        return input_spec(self[0]) if self._paths and self._paths[0] in (None, "input") else None

    def __getitem__(self, index: int) -> Any:
        return list(self)[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())


class Branches(Layer):
    """Children held in the shape of a nest."""

    _takes_nests = _is_container = True

    def _hold(self, modules: Sequence[Nest], named: dict[str, Nest], branches: Nest) -> None:
        if sum([bool(modules), bool(named), branches is not None]) != 1:
            raise ValueError("give the branches in one way: as arguments, as keywords, or as one nest")
        if branches is None:
            branches = named or (modules[0] if len(modules) == 1 and nest.is_nested(modules[0]) else tuple(modules))
        names = [path.replace(".", "_") or "0" for path in nest.paths(branches)]
        if len(set(names)) < len(names) or any(hasattr(self, name) for name in names):
            names = [f"{i}_{name}" for i, name in enumerate(names)]
        for name, module in zip(names, nest.flatten(branches), strict=True):
            self.add_module(name, as_module(module))
        self._names = nest.pack_sequence_as(branches, names)

    def _map(self, function: Callable[..., object], *nests: Nest) -> Nest:
        """Call ``function(child, *parts)`` for each child, with the matching part of each nest."""
        return nest.map_structure_up_to(
            self._names, lambda name, *parts: function(self._modules[name], *parts), self._names, *nests
        )

    def _prepare_branches(
        self, planner: Planner, x: Nest, call: Run, inputs: Callable[[Self, Nest], list[Nest]]
    ) -> tuple[Nest, Run]:
        """Prepare each child on its entry of ``inputs(self, x)``. ``call`` runs those that cannot be."""
        children, results = [self._modules[name] for name in nest.flatten(self._names)], []
        for child, part in zip(children, inputs(self, x), strict=True):
            is_prepared = planner.can_prepare(self, child)
            results.append(planner.prepare(child, part) if is_prepared else planner.opaque(call, child, part))

        runs = [run for _, run in results]

        def run(module: Self, x: Nest) -> Nest:
            outputs = [each(*pair) for each, *pair in zip(runs, children, inputs(module, x), strict=True)]
            return nest.map_structure(lambda _, rest=iter(outputs): next(rest), module._names)  # noqa: B008

        return nest.pack_sequence_as(self._names, [y for y, _ in results]), run

    def _planned_parts(self) -> list[Any]:
        return list(self.children())

    def _first_input_spec(self) -> Nest:
        return next((spec for spec in map(input_spec, self.children()) if spec is not None), None)


def _parse(step: Step, name: str | None) -> tuple[str | None, Nest, nn.Module]:
    if not isinstance(step, (list, tuple)):
        return name, None, as_module(step)
    if len(step) == 2:
        return name, step[0], as_module(step[1])
    if len(step) == 3 and name is None and isinstance(step[0], str):
        return step[0], step[1], as_module(step[2])
    raise TypeError(f"a step must be a callable, (paths, callable) or (name, paths, callable), got {step!r}; {_LIST}")


def _check_paths(paths: Nest, known: list[str], owner: str) -> None:
    for path in () if paths is None or paths == "" else nest.flatten(paths):
        if not isinstance(path, str):
            raise TypeError(f"the paths of {owner} must be strings, got {path!r}; {_LIST}")
        if path.split(".")[0] not in known or "" in path.split("."):
            raise ValueError(f"bad path {path!r} in {owner}: it must start with one of {known}")
