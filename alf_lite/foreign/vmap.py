"""Runs foreign code on all members at once, under ``torch.vmap``."""

import contextlib
import functools
import random
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch._functorch import vmap
from torch.distributions import Distribution

from alf_lite.core.comparison import is_generator, reachable, same, settings
from alf_lite.core.graph import clone, rebuild, same_generators, scratch_copy, without_axis
from alf_lite.core.record import CALL_HOOKS, is_hooked, is_ours, member_type, shape_of
from alf_lite.core.registry import KERNELS, STOCK_TYPES
from alf_lite.core.values import SCALARS, Shared, leaves_in, map_shared, map_tensors, tensors_in
from alf_lite.foreign.mode import AsIfPlain
from alf_lite.foreign.mutations import Watch, altered
from alf_lite.foreign.operators import Unbatchable
from alf_lite.foreign.torch_nn import sequential
from alf_lite.kernels.context import is_shared
from alf_lite.kernels.linear import Block, chain

Invoke: TypeAlias = Callable[[Any, Any], Any]
"""Calls a member, given the member and ``(args, kwargs)``."""


def run(module: nn.Module, invoke: Invoke, inputs: Any, share: bool) -> Any:
    """Call every member on its slice of ``inputs``. With ``share``, a shared input is not mapped over."""
    shape, leaves = shape_of(module), leaves_in(inputs)
    if any(isinstance(leaf, Distribution) for leaf in leaves):
        raise Unbatchable("it takes a distribution")
    # The copies keep in-place operations off the caller's tensors, and let .view work.
    own, common = {}, {}
    for x in dict.fromkeys([leaf for leaf in leaves if isinstance(leaf, Tensor)]):
        if x.ndim and not (share and is_shared(x)):
            own[x] = clone(x.transpose(0, 1))
        else:
            common[x] = clone(x.select(1, 0) if x.ndim else x)
    token = torch.empty(shape[0], device="cpu")
    # These are the steps of torch.vmap, without the 100 microseconds that it spends on walking nests.
    vmap.lazy_load_decompositions()
    with vmap.vmap_increment_nesting(shape[0], "different") as level:

        def mapped(tensor: Tensor) -> Tensor:
            if not tensor.ndim or tensor.shape[0] != shape[0]:
                raise Unbatchable("it has a tensor without the member axis")
            return vmap._add_batch_dim(tensor, 0, level)

        given = common | {x: mapped(whole) for x, whole in own.items()}
        views = rebuild(module, mapped, without_axis(None, [module]))
        result = _run_views(module, views, invoke, map_tensors(lambda x: given[x], inputs), AsIfPlain(mapped(token)))
        result = map_tensors(lambda y: vmap._remove_batch_dim(y, level, shape[0], 0), result)
    return map_tensors(lambda y: y.transpose(0, 1) if y.ndim > len(shape) else y, result)


def _run_views(module: nn.Module, views: dict[nn.Module, Any], invoke: Invoke, inputs: Any, mode: AsIfPlain) -> Any:
    """Inside vmap, call the view that stands for every member."""
    for node, view in () if torch.compiler.is_compiling() else views.items():
        if node is not module and (is_hooked(node) or _has_own_kernel(node)):
            vars(view).update({name: {} for name in CALL_HOOKS})
            vars(view)["forward"] = functools.partial(_call_whole, node, view.forward, mode)
        elif type(view) is nn.Sequential and not is_hooked(view):
            vars(view)["forward"] = functools.partial(
                sequential, weakref.proxy(view), run=functools.partial(_chain, mode)
            )
    watch = Watch(views)
    with watch, mode:
        result = invoke(views[module], inputs)
    for node, name in watch.changes():
        action = "rebinds the buffer" if name in node._buffers else "changes the attribute"
        raise Unbatchable("it registers hooks" if name == "_added_hooks" else f"it {action} {name!r}")
    for leaf in leaves_in(result):
        if not isinstance(leaf, (Tensor, *SCALARS)):
            raise Unbatchable(f"it returns a {type(leaf).__name__}")
    return result


def rehearse(module: nn.Module, invoke: Invoke, inputs: Any, share: bool) -> None:
    """Raise whatever ``run`` or its backward pass would, leaving no trace on the module or the generators."""
    tensors = []

    def detached(x: Tensor) -> Tensor:
        tensors.append(x.detach().requires_grad_(x.requires_grad))
        return tensors[-1]

    inputs = map_shared(lambda value: Shared(map_tensors(detached, value)), map_tensors(detached, inputs))
    scratch = scratch_copy(module, hooks=False)
    with _undisturbed(scratch, tensors):
        outputs = [y for y in tensors_in(run(scratch, invoke, inputs, share)) if y.requires_grad]
        sources = [t for t in (*scratch.parameters(), *tensors) if t.requires_grad]
        if outputs and sources:
            torch.autograd.grad(outputs, sources, [torch.ones_like(y) for y in outputs], allow_unused=True)
    for name in altered(module, scratch):
        raise Unbatchable(f"it changes the attribute {name!r}")


def _chain(mode: AsIfPlain, x: Tensor, blocks: list[Block]) -> Any:
    """From inside vmap, run the neighbours in an ``nn.Sequential`` as one kernel."""
    if blocks[0][0].ndim > 2:  # they are ensembles themselves
        return chain(x, blocks)
    return mode.escape(lambda h, stacked: chain(h.unsqueeze(0), stacked)[0], (x, blocks), {})


def _has_own_kernel(node: nn.Module) -> bool:
    kind = member_type(node)
    return kind in KERNELS and kind not in STOCK_TYPES and not is_ours(kind)


def _call_whole(node: nn.Module, forward: Callable[..., Any], mode: AsIfPlain, /, *args: Any, **kwargs: Any) -> Any:
    """From inside vmap, give a user's kernel, or a hook on the ensemble, the whole ``[B, n, ...]``."""

    def swap(x: Tensor) -> Tensor:
        return x.transpose(0, 1) if x.ndim > 1 else x

    def call(*args: Any, **kwargs: Any) -> Any:
        return map_tensors(swap, node(*map_tensors(swap, args), **map_tensors(swap, kwargs)))

    batches = {x.shape[:1] for x in tensors_in((args, kwargs))}
    if not is_hooked(node) and (len(batches) != 1 or () in batches):  # some argument has no batch axis
        return forward(*args, **kwargs)
    return mode.escape(call, args, kwargs)


@contextlib.contextmanager
def _undisturbed(module: nn.Module, tensors: list[Tensor]) -> Iterator[None]:
    """Hide a rehearsal from the random generators, the warning filters and an enclosing checkpoint."""
    held = reachable([settings(node) for node in module.modules()])
    generators = [random, *filter(None, [sys.modules.get("numpy.random")])]
    generators += [found for found, _ in held if is_generator(found) and not isinstance(found, torch.Generator)]
    states = [_get_state(generator) for generator in generators]
    with (
        same_generators(module, *tensors),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        try:
            yield
        finally:
            drew = not same(states, [_get_state(generator) for generator in generators], {})
            for generator, state in zip(generators, states, strict=True):
                _set_state(generator, state)
    if drew:
        raise Unbatchable("it draws random numbers outside torch")


def _get_state(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state() if hasattr(generator, "set_state") else generator.bit_generator.state


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "getstate"):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
