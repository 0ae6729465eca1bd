"""Containers of layers. Those in ``alf_lite.networks`` also carry state and specs."""

from collections.abc import Sequence

from torch import nn

from alf_lite.core.layer import Layer, call_child
from alf_lite.core.plans import Planner
from alf_lite.core.stages import Run, run_stages, straight_run
from alf_lite.layers.wiring import Branches, Step, Steps
from alf_lite.nest import Nest


class Sequential(Steps):
    """Runs its steps in turn. It is wired like ``networks.Sequential``, and has no state.

    Args:
        *modules: Steps, each a callable or ``(paths, callable)``.
        output: The paths of the values to return. The default is the last value.
        steps: All the steps as one list, where each may also be ``(name, paths, callable)``.
        **named_modules: Further steps, whose results later paths can name.

    >>> import torch
    >>> from alf_lite.layers import FC, AddN
    >>> block = Sequential(a=FC(4, 4, torch.relu), b=(("input", "a"), AddN()))
    >>> block(torch.ones(8, 4)).shape
    torch.Size([8, 4])
    """

    def __init__(
        self, *modules: Step, output: Nest = "", steps: Sequence[Step] | None = None, **named_modules: Step
    ) -> None:
        super().__init__()
        self._wire(modules, named_modules, steps, output)
        _refuse_networks(self)

    @property
    def input_tensor_spec(self) -> Nest:
        """The spec of the first step's input, or None."""
        return self._first_input_spec()

    def _compute(self, x: Nest) -> Nest:
        return run_stages(self._stages(), x, _call_step, self._output)

    def _prepare_checked(self, planner: Planner, x: Nest) -> tuple[Nest, Run]:
        y, stages = planner.stages(self, self._stages(), x, _call_step, self._output)
        output = self._output
        return y, straight_run(stages, output) or (lambda _, x: run_stages(stages, x, _call_step, output))


class Branch(Branches):
    """Runs each module on the same input, and returns the results in the modules' nest.

    Args:
        *modules: The branches, for a tuple of results; or one nest of them.
        branches: A nest of branches.
        **named_modules: The branches, for a dict of results.

    >>> import torch
    >>> Branch(size=torch.abs, negative=torch.neg)(torch.tensor([[1, -5]]))
    {'size': tensor([[1, 5]]), 'negative': tensor([[-1,  5]])}
    """

    def __init__(self, *modules: Nest, branches: Nest = None, **named_modules: Nest) -> None:
        super().__init__()
        self._hold(modules, named_modules, branches)
        _refuse_networks(self)

    @property
    def input_tensor_spec(self) -> Nest:
        """The input spec of the first branch that has one, or None."""
        return self._first_input_spec()

    def _compute(self, x: Nest) -> Nest:
        return self._map(lambda child: call_child(child, x))

    def _prepare_checked(self, planner: Planner, x: Nest) -> tuple[Nest, Run]:
        return self._prepare_branches(planner, x, call_child, lambda module, x: [x] * len(module._modules))


def _call_step(position: int, step: nn.Module, x: Nest) -> Nest:
    return call_child(step, x)


def _refuse_networks(container: Layer) -> None:
    for name, child in container.named_children():
        if isinstance(child, Layer) and hasattr(type(child), "state_spec"):
            kind = type(container).__name__
            raise TypeError(f"{name!r} is a network, which layers.{kind} cannot run; use networks.{kind}")
