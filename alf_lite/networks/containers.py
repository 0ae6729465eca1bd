"""Containers of networks, layers and functions."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from alf_lite import nest
from alf_lite.core.graph import blank_member
from alf_lite.core.layer import input_spec
from alf_lite.core.plans import Planner
from alf_lite.core.registry import can_skip
from alf_lite.core.stages import Run, Stage, function_of, preceded, run_stages, straight_run
from alf_lite.core.values import make_parallel_input
from alf_lite.kernels.linear import Block, chain
from alf_lite.layers.wiring import Branches, Steps
from alf_lite.nest import Nest
from alf_lite.networks.batches import sharing
from alf_lite.networks.network import Network, is_empty, state_spec_of

RunChild = Callable[[nn.Module, Nest, Nest], tuple[Nest, Nest]]


class Container(Network):
    """A network in which data flows one way, so that it can unroll one child over all of time, then the next."""

    def _flow(self, x: Nest, state: Nest, run: RunChild) -> tuple[Nest, Nest]:
        """Compute the output and state, calling each child as ``run(child, x, state)``."""
        raise NotImplementedError

    def _step(self, x: Nest, state: Nest) -> tuple[Nest, Nest]:
        return self._flow(x, state, self._run_child)

    def _unroll(self, inputs: Nest, state: Nest, reset: Tensor | None) -> tuple[Nest, Nest]:
        tied = len(list(self.buffers())) < len(list(self.named_buffers(remove_duplicate=False)))
        if is_empty(state) or tied:  # a batch norm that is used twice must see its inputs in the order of time
            return super()._unroll(inputs, state, reset)
        return self._flow(inputs, state, functools.partial(self._unroll_child, reset=reset))


class Pipeline(Container, Steps):
    """``Sequential`` without its constructor: the base of the ready-made networks."""

    def __init__(self, steps: Sequence[Any], input_tensor_spec: Nest, name: str | None) -> None:
        super().__init__(input_tensor_spec, name=name)
        self._wire(steps, {}, None, "")

    @property
    def state_spec(self) -> Nest:
        return [state_spec_of(step) for step in self._modules.values()] if _has_state(self) else ()

    def _step(self, x: Nest, state: Nest) -> tuple[Nest, Nest]:
        return self._run_stages(self._stages(), x, state, self._run_child)

    def _flow(self, x: Nest, state: Nest, run: RunChild) -> tuple[Nest, Nest]:
        return self._run_stages(self._stages(_chain_over_time), x, state, run)

    def _run_stages(self, stages: list[Stage], x: Nest, state: Nest, run: RunChild) -> tuple[Nest, Nest]:
        call, new_state = _with_state(run, state)
        return run_stages(stages, x, call, self._output), new_state or ()

    def _prepare_step(self, planner: Planner, x: Nest, state: Nest) -> tuple[Nest, Callable[[Any, Nest, Nest], Nest]]:
        if type(self)._step is not Pipeline._step:
            return super()._prepare_step(planner, x, state)
        call, new_state = _with_state(self._run_child, state)
        y, stages = planner.stages(self, self._stages(), x, call, self._output)
        return (y, new_state), lambda net, x, state: net._run_stages(stages, x, state, net._run_child)

    def _prepare_checked(self, planner: Planner, x: Nest) -> tuple[Nest, Run]:
        if type(self)._step is not Pipeline._step:
            return super()._prepare_checked(planner, x)
        return self._prepare_stages(planner, self._stages(), x)

    def _prepare_shared(
        self, planner: Planner, given: Nest, x: Nest, share: Callable[[Nest], Nest]
    ) -> tuple[Nest, Run]:
        first, *rest = self._stages() or [Stage(0, None, None)]
        is_shared = all(a is not b for a, b in zip(nest.flatten(given), nest.flatten(x), strict=True))
        is_simple = type(self)._step is Pipeline._step and not any(self._paths) and not self._output
        if not (is_shared and is_simple and getattr(first.target, "_same_for_all", False) and can_skip(first.target)):
            return super()._prepare_shared(planner, given, x, share)
        # The first step, such as joining an observation and an action, is done once for all members.
        plain = blank_member(first.target)
        joined, join = planner.prepare(plain, given)
        wide = make_parallel_input(joined, self.ensemble_shape[0])
        y, run = self._prepare_stages(planner, rest, wide)
        return y, preceded(run, function_of(join, plain), sharing(joined, wide))

    def _prepare_stages(self, planner: Planner, stages: list[Stage], x: Nest) -> tuple[Nest, Run]:
        y, stages = planner.stages(self, stages, x, self._call_stateless, self._output)
        run = straight_run(stages, self._output)
        return y, run or (lambda net, x: run_stages(stages, x, net._call_stateless, net._output))

    def _call_stateless(self, position: int, step: nn.Module, x: Nest) -> Nest:
        return self._run_child(step, x, ())[0]


class Sequential(Pipeline):
    """Runs its steps in turn. The state is a list with an entry for each step, or ``()`` if none has state.

    A step is a network, layer, ``nn.Module`` or function, or ``(paths, step)``. Paths are a string or a nest
    of strings that name ``"input"`` or an earlier named step, with dots to go inside, as in ``"input.0"``.
    A step without paths gets the previous value. ``net[i]`` is step i.

    Args:
        *modules: The steps.
        output: The paths of the values to return. The default is the last value.
        input_tensor_spec: The default is that of the first step, if it has one.
        name: The network's name.
        steps: All the steps as one list, where each may also be ``(name, paths, step)``.
        **named_modules: Further steps, whose results later paths can name.

    >>> import torch
    >>> from alf_lite.layers import FC, NestConcat
    >>> net = Sequential(hidden=FC(4, 8, torch.relu), both=(("input", "hidden"), NestConcat()))
    >>> net.make_parallel(3)(torch.ones(5, 4))[0].shape
    torch.Size([5, 3, 12])
    """

    def __init__(
        self,
        *modules: Any,
        output: Nest = "",
        input_tensor_spec: Nest = None,
        name: str | None = None,
        steps: Sequence[Any] | None = None,
        **named_modules: Any,
    ) -> None:
        super().__init__((), input_tensor_spec, name)
        self._wire(modules, named_modules, steps, output)
        if input_tensor_spec is None:
            self._take(self._first_input_spec())
        for path in () if self._input_spec is None else nest.flatten([self._paths, self._output]):
            if path and path.startswith("input."):
                nest.get_field({"input": self._input_spec}, path)  # raises unless the input has that part


class _Fork(Container, Branches):
    @property
    def networks(self) -> Nest:
        """The modules, in their nest."""
        return self._map(lambda child: child)

    @property
    def state_spec(self) -> Nest:
        return self._map(state_spec_of) if _has_state(self) else ()

    def _inputs(self, x: Nest) -> Nest:
        """Each child's input, in the children's nest."""
        raise NotImplementedError

    def _prepare_checked(self, planner: Planner, x: Nest) -> tuple[Nest, Run]:
        view = weakref.proxy(self)  # the plan belongs to this module
        return self._prepare_branches(planner, x, lambda child, x: view._run_child(child, x, ())[0], _listed_inputs)

    def _flow(self, x: Nest, state: Nest, run: RunChild) -> tuple[Nest, Nest]:
        inputs = self._inputs(x)
        if is_empty(state):
            return self._map(lambda child, x: run(child, x, ())[0], inputs), ()
        pairs = self._map(run, inputs, state)
        return self._map(lambda _, pair: pair[0], pairs), self._map(lambda _, pair: pair[1], pairs)


class Branch(_Fork):
    """Runs each module on the same input. Outputs and state are in the modules' nest.

    Args:
        *modules: The branches, for a tuple of results; or one nest of them.
        input_tensor_spec: The default is that of the first branch that has one.
        name: The network's name.
        branches: A nest of branches.
        **named_modules: The branches, for a dict of results.

    >>> from alf_lite.layers import FC
    >>> Branch(mean=FC(4, 2), scale=FC(4, 1)).output_spec["scale"].shape
    (1,)
    """

    def __init__(
        self,
        *modules: Any,
        input_tensor_spec: Nest = None,
        name: str | None = None,
        branches: Nest = None,
        **named_modules: Any,
    ) -> None:
        super().__init__(input_tensor_spec, name=name)
        self._hold(modules, named_modules, branches)
        if input_tensor_spec is None:
            self._take(self._first_input_spec())

    def _inputs(self, x: Nest) -> Nest:
        return self._map(lambda _: x)


class Parallel(_Fork):
    """Runs each module on its own part of the input nest. Outputs and state are in the same nest.

    Args:
        modules: A nest of networks, layers, modules or functions.
        input_tensor_spec: The default is the nest of the modules' specs, if they all have one.
        name: The network's name.

    >>> from alf_lite.layers import FC
    >>> [spec.shape for spec in Parallel((FC(4, 2), FC(3, 1))).output_spec]
    [(2,), (1,)]
    """

    def __init__(self, modules: Nest, input_tensor_spec: Nest = None, name: str | None = None) -> None:
        super().__init__(input_tensor_spec, name=name)
        self._hold((), {}, modules)
        if input_tensor_spec is not None:
            self._map(lambda child, spec: None, input_tensor_spec)  # raises unless the nests match
        elif None not in nest.flatten(self._map(input_spec)):
            self._take(self._map(input_spec))

    def _inputs(self, x: Nest) -> Nest:
        return x


def _listed_inputs(fork: _Fork, x: Nest) -> list[Nest]:
    parts: list[Nest] = []
    fork._map(lambda child, part: parts.append(part), fork._inputs(x))
    return parts


def _has_state(container: Container) -> bool:
    for child in container._modules.values():  # noqa: SIM110 (a generator would slow every call)
        if isinstance(child, Network) and not is_empty(child.state_spec):
            return True
    return False


def _with_state(run: RunChild, state: Nest) -> tuple[Callable[[int, nn.Module, Nest], Nest], list[Nest]]:
    """A function that runs a step on its part of ``state``, and the list in which it puts the new state."""
    new_state = list(state)

    def call(position: int, step: nn.Module, x: Nest) -> Nest:
        if not state:
            return run(step, x, ())[0]
        y, new_state[position] = run(step, x, state[position])
        return y

    return call, new_state


def _chain_over_time(x: Tensor, blocks: list[Block]) -> Tensor:
    return chain(x.flatten(0, 1), blocks).unflatten(0, x.shape[:2])
