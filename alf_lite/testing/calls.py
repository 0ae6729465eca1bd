"""Calls an ensemble or a member in the same way, and records what came of it."""

import inspect
from collections.abc import Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from alf_lite import nest
from alf_lite.core import axes
from alf_lite.core.graph import clone
from alf_lite.core.layer import Lambda, input_spec
from alf_lite.core.record import member_type, shape_of
from alf_lite.core.values import Shared, map_tensors, tensors_in
from alf_lite.nest import Nest
from alf_lite.networks.batches import random_input
from alf_lite.networks.network import Network

Arguments: TypeAlias = tuple[tuple[object, ...], dict[str, object]]
"""The positional and the keyword arguments of a call."""


def observe(module: nn.Module, inputs: Arguments, method: str) -> tuple[Nest, dict[str, Nest]]:
    """The outputs of a call, with its buffers and gradients, each as ``(like the inputs, by name)``."""
    leaves = map_tensors(lambda x: x.detach().requires_grad_(x.is_floating_point() and x.ndim > 0), inputs)
    # Plain foreign code may write into its input. Ours, and any ensemble, gets the caller's own tensors.
    protected = hasattr(module, "ensemble_shape")
    _allow_backward(module)
    outputs = plain_values(run(module, leaves if protected else map_tensors(clone, leaves), method))
    weights = {name: p for name, p in module.named_parameters() if p.requires_grad}
    sources = [*(x for x in tensors_in(leaves) if x.requires_grad), *weights.values()]

    def gradients(values: Iterable[Tensor], create_graph: bool = False) -> dict[Tensor, Tensor]:
        terms = [(y.sin() + y / 2).sum() for y in values if y.requires_grad]
        options: dict[str, Any] = {"retain_graph": True, "create_graph": create_graph, "allow_unused": True}
        grads = torch.autograd.grad(terms, sources, **options) if terms and sources else ()
        return {x: grad.to_dense() for x, grad in zip(sources, grads, strict=False) if grad is not None}

    def arrange(grads: dict[Tensor, Tensor]) -> Nest:
        return map_tensors(lambda x: grads.get(x, torch.zeros_like(x)).detach(), (leaves, weights))

    found: dict[str, Nest] = {"buffers": (((), {}), {key: t.detach().clone() for key, t in module.named_buffers()})}
    found["gradients"] = arrange(gradients(tensors_in(outputs)))
    try:
        found["second-order gradients"] = arrange(gradients(gradients(tensors_in(outputs), True).values()))
    except RuntimeError as error:
        if "not implemented" not in str(error) and "not supported" not in str(error):  # such as fused attention
            raise
    return outputs, found


def run(module: nn.Module, inputs: Arguments, method: str) -> Nest:
    """Call a module; a recurrent network four times, so that its state comes into play."""
    args, kwargs = inputs
    if not shape_of(module):
        args, kwargs = nest.map_structure(lambda leaf: leaf.value if isinstance(leaf, Shared) else leaf, inputs)
    if method != "forward":
        return getattr(module, method)(*args, **kwargs)
    if not (isinstance(module, Network) and module.is_rnn):
        return module(*args, **kwargs)
    x, *state = args
    results = [module(x, *(state or [module.initial_state(len(tensors_in(x)[0]))]), **kwargs)]
    for step in range(1, 4):
        results.append(module(map_tensors(lambda t, step=step: t.roll(step, 0), x), results[-1][1], **kwargs))
    return results


def _allow_backward(module: nn.Module) -> None:
    """cuDNN's recurrent layers have no backward pass in eval mode. Training without dropout computes the same."""
    for part in module.modules():
        if member_type(part) in (nn.RNN, nn.LSTM, nn.GRU) and not part.training:
            vars(part).update(training=True, dropout=0.0)


def generators_of(module: nn.Module, *tensors: Tensor) -> list[torch.Generator]:
    """The random generators that a module may use."""
    indices = {t.device.index for t in (*module.parameters(), *module.buffers(), *tensors) if t.is_cuda}
    return [torch.default_generator, *(torch.cuda.default_generators[i] for i in indices)]


def as_arguments(module: nn.Module, example: Nest, method: str) -> tuple[object, ...]:
    """The positional arguments that ``example`` stands for. Without one they are random, to fit the input spec."""
    if example is None:
        specs = input_spec(module)
        if specs is None:
            raise ValueError(f"{type(module).__name__} has no input spec; pass example_input")
        return (random_input(module, specs, 5),)
    kind: Any = member_type(module)
    function: Any = module.func if kind is Lambda else getattr(kind, method).__get__(module)
    if type(example) is not tuple or isinstance(module, Network) or inspect.isbuiltin(function):
        return (example,)
    parameters = inspect.signature(function).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return example if len(needed) > 1 else (example,)


def vary(x: Tensor, axis: int, n: int) -> Tensor:
    """A different input for each member, within the range of the example."""
    parts = [x.roll(i, axis) / (1 + i / 4) if x.is_floating_point() else x.roll(i, axis) for i in range(n)]
    return torch.stack(parts, axis + 1)


def slice_inputs(ensemble: nn.Module, inputs: Arguments, i: int) -> Arguments:
    """The arguments of member ``i``."""
    return axes.map_arguments(ensemble, lambda x, axis: x.select(axis + 1, i), *inputs)


def slice_outputs(ensemble: nn.Module, outputs: Nest, i: int) -> Nest:
    """The results of member ``i``."""
    depth = len(shape_of(ensemble))  # a member's scalar result has no batch axis
    return axes.map_results(ensemble, lambda y, axis: y.select(axis + 1 if y.ndim > depth else 0, i), outputs)


def plain_values(outputs: Nest) -> Nest:
    """The outputs, with the tensors of each distribution in its place."""
    return nest.map_structure(lambda y: tensors_in(y) if isinstance(y, Distribution) else y, outputs)
