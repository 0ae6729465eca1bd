"""Batches for a network: making them from specs, and running them over time."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from alf_lite import nest
from alf_lite.core.values import join, map_tensors, tensors_in
from alf_lite.kernels.composition import Composition, Strided
from alf_lite.nest import Nest
from alf_lite.specs import BoundedTensorSpec, TensorSpec


def placement(module: nn.Module, fallback: Tensor | None = None) -> tuple[torch.device, torch.dtype]:
    """The device and floating-point dtype that a module works in."""
    for tensor in itertools.chain(module.parameters(), module.buffers(), [] if fallback is None else [fallback]):
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    device, dtype = vars(module).get("_placement", (torch.get_default_device(), torch.get_default_dtype()))
    return device if fallback is None else fallback.device, dtype


def zeros(specs: Nest, batch_size: int, device: torch.device, dtype: torch.dtype) -> Nest:
    """Zeros for a nest of specs. Those of float32, the default, take ``dtype``."""

    def build(spec: TensorSpec) -> Tensor:
        kind = dtype if spec.dtype == torch.float32 else spec.dtype
        return torch.zeros(batch_size, *spec.shape, dtype=kind, device=device)

    return nest.map_structure(build, specs)


def example_input(module: nn.Module, specs: Nest) -> Nest:
    """Two rows for ``module`` that fit ``specs``: zeros, or the nearest values within their bounds."""

    def within(spec: TensorSpec, x: Tensor) -> Tensor:
        if isinstance(spec, BoundedTensorSpec) and x.dtype != torch.bool:
            return x.clamp(spec.minimum.to(x), spec.maximum.to(x))
        return x

    return nest.map_structure(within, specs, zeros(specs, 2, *placement(module)))


def random_input(module: nn.Module, specs: Nest, batch_size: int) -> Nest:
    """An input for ``module``: normal noise, or integers within their spec's bounds."""

    def sample(spec: TensorSpec, like: Tensor) -> Tensor:
        if like.is_floating_point():
            return like.normal_()
        return spec.sample((batch_size,)).to(like) if isinstance(spec, BoundedTensorSpec) else like.random_(2)

    return nest.map_structure(sample, specs, zeros(specs, batch_size, *placement(module)))


def sharing(given: Nest, valid: Nest) -> Callable[[Nest], Nest]:
    """The quickest function that gives inputs like ``given`` the member axis which they have in ``valid``."""

    def expansion(leaf: Tensor, wide: Tensor) -> Callable[[Tensor], Tensor]:
        if leaf is wide:
            return Composition()
        size, stride = wide.shape, wide.stride()
        if leaf.requires_grad:  # the backward pass of as_strided is slow
            return lambda leaf: leaf.unsqueeze(1).expand(size)
        return Strided(size, stride)

    if not nest.is_nested(given) or given is valid:
        return expansion(given, valid)
    functions = nest.pack_sequence_as(valid, map(expansion, nest.flatten(given), nest.flatten(valid)))
    if type(valid) is tuple and not any(map(nest.is_nested, valid)):
        return lambda x: tuple([function(leaf) for function, leaf in zip(functions, x, strict=False)])
    return lambda x: nest.map_structure(lambda function, leaf: function(leaf), functions, x)


def step_by_step(
    step: Callable[[Nest, Nest], tuple[Nest, Nest]], inputs: Nest, state: Nest, reset: Tensor | None
) -> tuple[Nest, Nest]:
    """``unroll`` as a loop."""
    outputs, sequences = [], [x.unbind(0) for x in tensors_in(inputs)]
    for t, leaves in enumerate(zip(*sequences, strict=True)):
        if reset is not None:
            state = map_tensors(lambda s, t=t: s.masked_fill(reset[t].view(-1, *[1] * (s.ndim - 1)), 0), state)
        y, state = step(map_tensors(lambda _, rest=iter(leaves): next(rest), inputs), state)  # noqa: B008
        outputs.append(y)
    return join(outputs, 0), state


def over_time(function: Callable[[Nest], Nest], inputs: Nest) -> Nest:
    """Apply a function of ``[B, ...]`` to ``[T, B, ...]``, with time as more of the batch."""
    sizes = tensors_in(inputs)[0].shape[:2]
    return map_tensors(lambda y: y.unflatten(0, sizes), function(map_tensors(lambda x: x.flatten(0, 1), inputs)))
