"""Runs foreign code on all members at once, under ``torch.vmap``."""

import functools
from typing import Any

import torch
from torch import Tensor

from alf_lite import _torch
from alf_lite.core.graph import clone
from alf_lite.core.guards import plans_of
from alf_lite.core.layer import Lambda
from alf_lite.core.record import member_type, record_of, shape_of
from alf_lite.foreign import functions, randomness
from alf_lite.foreign.arguments import Arguments, Call, deliver
from alf_lite.foreign.journal import storage_of
from alf_lite.foreign.mode import AsIfPlain
from alf_lite.foreign.mutations import Outcome
from alf_lite.foreign.operators import Refusal, Unbatchable
from alf_lite.foreign.side_effects import seedings, watching_calls
from alf_lite.foreign.views import Views


def run(call: Call, prepare: Any, fuses: bool, eager: bool) -> Any:
    """Call all members on their slices of the arguments, and keep what they write. If that fails, nothing has changed.

    ``prepare`` is as for ``Views``. The views are kept for the next call, and a call takes them for itself.
    """
    module = call.roots[0]
    shape = shape_of(module)
    plans = plans_of(module) if eager and len(call.roots) == 1 else None
    kind = Views, torch.is_inference_mode_enabled()
    outside, mode = _torch.stack_depths(), None
    try:
        try:
            level = outside[1] + 1
            views = None if plans is None else plans.pop(kind, None)
            if views is None or not views.refresh():
                views = Views(call.roots, functools.partial(_mapped, shape[0], level), None, prepare)
            mode = views.mode = AsIfPlain(views, shape[0], level, fuses and eager and _torch.CAN_FUSE_CALLS)
            result = _attempt(call, views, mode, eager)
        except Exception:
            _abandon(outside, mode)
            raise
        _torch.unwind(outside)
        views.mode = views.storages = None
        if plans is not None:
            plans[kind] = views
        return result
    except BaseException:
        _abandon(outside, mode)  # an interrupt can land anywhere, even in the first one
        raise


def _abandon(outside: tuple[int, int, object], mode: AsIfPlain | None) -> None:
    _torch.unwind(outside)
    if mode is not None and mode.steps:
        mode.undo()


def _attempt(call: Call, views: Views, mode: AsIfPlain, eager: bool) -> Any:
    module = call.roots[0]
    arguments = Arguments(call, views, functools.partial(_enter, mode, call.axis, eager))
    mode.generators = arguments.generators
    for _, copy, _ in arguments.tensors:
        mode.arguments[storage_of(copy)] = None
    if member_type(module) is Lambda:  # it keeps shared input shared, so that the next layer can do its work once
        mode.keeps_sharing = eager and any(_is_shared(x, call.axis) for x, _, own in arguments.tensors if own)
    random_states = randomness.states(*arguments.generators, *views.generators.values())
    _torch.forget_parametrised_values()
    seeded = seedings[0]
    # These are the steps of torch.vmap, without the 100 microseconds that it spends on walking nests.
    _torch.enter_vmap(mode.n)  # only now, as it slows every operator
    _torch.push_function_mode(mode)
    try:
        invoke = watching_calls()(call.invoke) if views.may_seed else call.invoke
        if views.functions:
            invoke = functools.partial(functions.batching, views, invoke)
        result = invoke(views.roots[0], arguments.inputs)
    except Exception as error:
        mode.fusion.abandon(error)
        raise
    finally:
        _torch.forget_parametrised_values()
    _torch.pop_function_mode()
    if mode.fusion.steps:
        mode.fusion.flush()
    if mode.frozen:
        raise Refusal("some members alone cannot freeze a weight for good; do that on the ensemble")
    if views.failure is not None:  # the code caught it, and went on in a way that a plain module would not
        raise views.failure
    if seedings[0] != seeded:
        raise Unbatchable("it seeds a random generator")
    if randomness.states(*arguments.generators, *views.generators.values()) != random_states:
        raise Unbatchable("it draws random numbers outside torch")
    if not arguments.containers and (type(result) is Tensor or _is_row_of_tensors(result)):
        _torch.leave_vmap()  # stacking anything else, such as a distribution, may compute with vmap's tensors
    outcome = Outcome(mode.n, [views], mode, mode.stacked, mode.current)
    outcome.write_back()
    if mode.has_mended or any(name not in part.view._buffers for part, names in outcome.adoptions for name in names):
        record_of(module).runs.compiles_as_loop = True
    result = deliver(outcome, [arguments], [result])
    outcome.finish()
    return result


def _enter(mode: AsIfPlain, axis: int, eager: bool, x: Tensor) -> Tensor:
    if eager and _is_shared(x, axis):
        return torch.select_copy(x, axis, 0)
    return _torch.add_batch_dim(clone(x.movedim(axis, 0)), 0, mode.level)


def _is_shared(x: Tensor, axis: int) -> bool:
    """An input that needs a gradient does not count: each member owes it one of its own."""
    return not x.stride(axis) and not (x.requires_grad and torch.is_grad_enabled())


def _is_row_of_tensors(value: object) -> bool:
    return type(value) is tuple and set(map(type, value)) == {Tensor}


def _mapped(n: int, level: int, tensor: Tensor) -> Tensor:
    if not tensor.ndim or tensor.shape[0] != n:
        raise Unbatchable("it has a tensor without the member axis")
    return _torch.add_batch_dim(tensor, 0, level)
