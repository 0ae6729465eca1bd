"""Runs foreign code on one member after another: slow, and right for anything."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from alf_lite.core.graph import PerMember, clone, rebuild, without_axis
from alf_lite.core.record import check_stacked, shape_of
from alf_lite.core.values import SCALARS, join, map_tensors, tensors_in
from alf_lite.foreign.mutations import Watch
from alf_lite.foreign.operators import Unbatchable
from alf_lite.foreign.vmap import Invoke
from alf_lite.kernels.context import is_eager


def run(module: nn.Module, invoke: Invoke, inputs: Any, deep: bool = False) -> Any:
    """Call every member on its slice of ``inputs``, and keep what each writes into itself. See ``Watch``."""
    n, eager = shape_of(module)[0], is_eager()
    for path, tensor in (*module.named_parameters(), *module.named_buffers()) if eager else ():
        check_stacked(path, tensor, n)
    weights = {t: _unbind(t, eager) for t in (*module.parameters(), *module.buffers())}
    columns = {x: x.unbind(1) if x.ndim else [x] * n for x in tensors_in(inputs)}
    written: dict[tuple[nn.Module, str], None] = {}
    members, results = [], []
    for i in range(n):
        views = rebuild(module, lambda t, i=i: weights[t][i], without_axis(i, [module]))  # type: ignore[misc]
        own = {x: clone(parts[i]) for x, parts in columns.items()}
        watch = Watch(views, deep)
        if parametrize._cache_enabled:  # it cannot tell a module from its copies
            parametrize._cache.clear()
        with watch:
            results.append(invoke(views[module], map_tensors(lambda x, own=own: own[x], inputs)))
        members.append(views)
        written.update(dict.fromkeys(watch.changes()))
    for node, name in written:
        _store(node, name, [views[node] for views in members])
    if eager:
        _keep_rebound_data(weights)
        for path, parameter in module.named_parameters() if torch.is_grad_enabled() else ():
            if weights[parameter][0].requires_grad and not parameter.requires_grad:
                raise ValueError(f"the members cannot unfreeze {path!r} during a call; do it on the ensemble")
    return join(results, 1, len(shape_of(module)) - 1)


class _Unbind(torch.autograd.Function):
    """``unbind`` into slices with a version counter each, so that a write into one spoils no other's graph."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> tuple[Tensor, ...]:
        return tuple(part.data for part in tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return torch.stack([grad.to_dense() for grad in grads])


def _unbind(tensor: Tensor, eager: bool) -> Sequence[Tensor]:
    if eager:
        return _Unbind.apply(tensor)
    return [tensor[i] for i in range(tensor.shape[0])]


def _store(node: nn.Module, name: str, views: list[nn.Module]) -> None:
    if any(name in view._parameters or name in view._modules for view in views):
        raise ValueError(f"the members set {name!r} during a call, but parameters and layers belong in __init__")
    values: list[Any] = [getattr(view, name, None) for view in views]
    first = values[0]
    alike = all(isinstance(value, Tensor) and value.shape == first.shape for value in values)
    if name in views[0]._buffers and not alike and any(value is not None for value in values):
        raise ValueError(f"the members gave the buffer {name!r} different shapes, so it cannot be stacked")
    if name in views[0]._buffers or (alike and name in node._buffers):
        node._buffers[name] = torch.stack(values) if alike else None
        return
    if torch.compiler.is_dynamo_compiling():
        raise Unbatchable(f"it changes the attribute {name!r}, which cannot be compiled")
    node._buffers.pop(name, None)
    agree = all(isinstance(value, SCALARS) and type(value) is type(first) and value == first for value in values)
    vars(node)[name] = first if agree else PerMember(values)


def _keep_rebound_data(weights: dict[Tensor, Sequence[Tensor]]) -> None:
    """Copy back what was assigned as ``self.weight.data = ...``."""
    for tensor, parts in weights.items():
        for i, part in enumerate(parts):
            if type(part) is Tensor and part.untyped_storage() is not tensor.untyped_storage():
                tensor.data[i] = part.detach()
