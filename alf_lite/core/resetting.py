"""Initialises the weights of one plain module again, by its own ``reset_parameters``."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from alf_lite._torch import forward_pre_hooks
from alf_lite.core.record import shape_of


def children_first(module: nn.Module, reverse: bool = False) -> list[nn.Module]:
    """The nodes of a graph in the order in which to reset them. An ensemble inside it counts as one node."""

    def visit(node: nn.Module) -> Iterator[nn.Module]:
        if not shape_of(node):
            for child in list(node.children())[:: -1 if reverse else 1]:
                yield from visit(child)
        yield node

    return list(dict.fromkeys(visit(module)))


def resetter(node: nn.Module) -> Callable[[], object] | None:
    """The method by which a node initialises its weights, if it has one that needs no arguments."""
    method = getattr(node, "reset_parameters", None) or getattr(node, "_reset_parameters", None)
    code = getattr(method, "__code__", None)
    return None if code and code.co_argcount - len(getattr(method, "__defaults__", None) or ()) > 1 else method


def reset(node: Any) -> None:
    """Run the node's reset, and carry it through to the tensors that its weights are computed from."""
    method = resetter(node)
    if method is None:
        return
    if not parametrize.is_parametrized(node):
        method()
        for hook in weight_hooks(node):
            _follow_hook(node, hook)
        return
    with parametrize.cached():
        method()
        fresh = {name: getattr(node, name) for name in node.parametrizations}
    for name, value in fresh.items():
        steps = node.parametrizations[name]
        if all(hasattr(step, "right_inverse") for step in steps):
            setattr(node, name, value)
        else:
            steps.original.copy_(value)
        for step in steps:
            if hasattr(step, "n_power_iterations"):  # spectral norm; in training, each call refines its vectors
                mode = step.training
                for vector in step.buffers():
                    vector.normal_()
                for _ in range(15):  # as many as its constructor makes
                    step.train()(steps.original)
                step.train(mode)


def weight_hooks(node: nn.Module) -> list[SpectralNorm | WeightNorm]:
    """The hooks in which the older ``spectral_norm`` and ``weight_norm`` compute a node's weights."""
    return [hook for hook in forward_pre_hooks(node) if isinstance(hook, (SpectralNorm, WeightNorm))]


def _follow_hook(node: nn.Module, hook: SpectralNorm | WeightNorm) -> None:
    if isinstance(hook, SpectralNorm):
        getattr(node, f"{hook.name}_orig").copy_(getattr(node, hook.name))
        for vector in (getattr(node, f"{hook.name}_u"), getattr(node, f"{hook.name}_v")):
            vector.div_(vector.normal_().norm())
    else:
        weight = getattr(node, hook.name)
        getattr(node, f"{hook.name}_v").copy_(weight)
        getattr(node, f"{hook.name}_g").copy_(torch.norm_except_dim(weight, 2, hook.dim))
