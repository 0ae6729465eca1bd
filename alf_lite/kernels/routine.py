"""Runs a compiled kernel, under autograd and under ``torch.compile``.

A compiled backward pass cannot itself be differentiated. When a gradient of a gradient is wanted, the routine's
``reference`` is run again and differentiated.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from alf_lite import _torch
from alf_lite.kernels.context import is_ordinary, is_tunable
from alf_lite.kernels.cpu.launch import matmul
from alf_lite.kernels.cpu.loading import VERSION, ready

Tensors: TypeAlias = Sequence[Any]  # each a tensor or None


class Routine(NamedTuple):
    """One computation. Each function takes a text of options first, and the input tensors next."""

    outputs: Callable[[str], int]
    """How many outputs there are."""
    allocate: Callable[[str, Tensors, bool], list[Tensor]]
    """Empty tensors like those that ``forward`` returns, for ``torch.compile``. Sizes may be symbols."""
    forward: Callable[[str, Tensors, bool], list[Tensor]]
    """The outputs and then, if asked, a tape. None of them shares memory with an input or with another."""
    backward: Callable[[str, Tensors, list[Tensor], Tensors, Sequence[bool]], list[Tensor | None]]
    """From the tape and the outputs' gradients, those of the wanted inputs."""
    reference: Callable[[str, Tensors], list[Tensor]]
    """The outputs, by differentiable operators."""
    shortcut: Callable[[str, Tensors, list[Tensor], Tensors, Sequence[bool]], list[Tensor | None] | None] | None = None
    """A ``backward`` that can be differentiated, where there is a faster one than the reference's; otherwise None."""


ROUTINES: dict[str, Routine] = {}


def is_taped(inputs: Tensors) -> bool:
    """Whether a call on these has to keep what a backward pass needs."""
    return torch.is_grad_enabled() and True in [t is not None and t.requires_grad for t in inputs]


def run(name: str, options: str, inputs: Tensors) -> Sequence[Tensor]:
    """The outputs of the routine ``name``."""
    taped = is_taped(inputs)
    if torch.compiler.is_compiling():
        present, tensors = [t is not None for t in inputs], [t for t in inputs if t is not None]
        return (torch.ops.alf_lite.taped if taped else torch.ops.alf_lite.forward)(
            name, options, tensors, present, taped, VERSION
        )
    if taped:
        return _apply(name, options, *inputs)
    return ROUTINES[name].forward(options, inputs, False)


def option(value: float) -> str:
    """A number as text. ``torch.compile(dynamic=True)`` makes floats symbols, which this pins to their values."""
    if torch.compiler.is_compiling():
        value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return f"{value}"


def product(a: Tensor, b: Tensor) -> Tensor:
    """``torch.bmm`` by the compiled product, with gradients of every order."""
    if not is_tunable(a, b) or _is_vectorised(a, b) or not ready("product"):
        return torch.bmm(a, b)
    return _Product.apply(a, b) if torch.is_grad_enabled() else matmul(a, b)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return matmul(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b = ctx.saved_tensors
        want_a, want_b = _wanted(ctx, (a, b))
        return product(grad, b.mT) if want_a else None, product(a.mT, grad) if want_b else None


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, options: str, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        routine = ROUTINES[name]
        results = routine.forward(options, inputs, True)
        ctx.call = routine, options, len(inputs)
        count = routine.outputs(options)
        outputs = tuple(y.detach() for y in results[:count])  # not views, so callers may write into them
        ctx.save_for_backward(*inputs, *results[count:])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        routine, options, count = ctx.call
        tape = list(ctx.saved_tensors)
        inputs = tape[:count]
        del tape[:count]
        wanted = _wanted(ctx, inputs)
        found = None
        if not any(wanted):
            found = [None] * count
        elif is_ordinary(*grads) and not _is_vectorised(*grads):
            backward = routine.shortcut if torch.is_grad_enabled() else routine.backward
            found = backward and backward(options, inputs, tape, grads, wanted)
        return None, None, *(found or _differentiate(routine, options, inputs, grads, wanted))


# Function.apply spends microseconds on torch.func, under which no routine runs.
_apply = super(torch.autograd.Function, _Eager).apply


def _differentiate(
    routine: Routine, options: str, inputs: Tensors, grads: Tensors, wanted: Sequence[bool]
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grads[0].device.type, enabled=False):
        # A fresh alias for each input keeps tied weights, and the history of the input, out of the result.
        inputs = [t.view_as(t) if want else t for t, want in zip(inputs, wanted, strict=True)]
        targets = [t for t, want in zip(inputs, wanted, strict=True) if want]
        outputs = routine.reference(options, inputs)
        found = torch.autograd.grad(outputs, targets, grads, create_graph=create_graph, materialize_grads=True)
    return _spread(found, wanted)


def _wanted(ctx: Any, inputs: Tensors) -> list[bool]:
    """Which gradients this backward pass will use. ``needs_input_grad`` tells only which it could."""
    edges = iter(ctx.next_functions)
    return [t is not None and _will_run(next(edges)[0]) for t in inputs]


def _will_run(node: Any) -> bool:
    try:
        return node is not None and (_torch.will_engine_execute_node or bool)(node)
    except RuntimeError:  # raised for a leaf that torch.autograd.grad was asked about
        return True


def _is_vectorised(*grads: Tensor) -> bool:
    """Whether these come from ``is_grads_batched=True``."""
    return _torch.is_legacy_batchedtensor is not None and any(map(_torch.is_legacy_batchedtensor, grads))


def _spread(values: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in mask]


# For torch.compile the two passes are opaque operators. The version keeps the compiler's own cache, which remembers
# the size of a tape, from outliving an upgrade.


def _forward(
    name: str, options: str, inputs: list[Tensor], present: list[bool], taped: bool, version: str
) -> list[Tensor]:
    return ROUTINES[name].forward(options, _spread(inputs, present), taped)


def _backward(
    name: str,
    options: str,
    inputs: list[Tensor],
    present: list[bool],
    tape: list[Tensor],
    grads: list[Tensor],
    wanted: list[bool],
) -> list[Tensor]:
    found = ROUTINES[name].backward(options, _spread(inputs, present), list(tape), grads, _spread(wanted, present))
    return [grad.contiguous() for grad in found if grad is not None]


def _fake_forward(
    name: str, options: str, inputs: list[Tensor], present: list[bool], taped: bool, version: str
) -> list[Tensor]:
    return ROUTINES[name].allocate(options, _spread(inputs, present), taped)


def _fake_backward(name: str, options: str, inputs: list[Tensor], *rest: Sequence[object]) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, want in zip(inputs, rest[-1], strict=True) if want]


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, options: str, present: list[bool], *inputs: Tensor) -> tuple[Tensor, ...]:
        results = torch.ops.alf_lite.forward(name, options, list(inputs), present, True, VERSION)
        count = ROUTINES[name].outputs(options)
        ctx.call = name, options, present
        ctx.save_for_backward(*inputs, *results[count:])
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (name, options, present), saved, wanted = ctx.call, list(ctx.saved_tensors), list(ctx.needs_input_grad[3:])
        inputs, tape = saved[: len(wanted)], saved[len(wanted) :]
        found = torch.ops.alf_lite.backward(name, options, inputs, present, tape, list(grads), wanted)
        return None, None, None, *_spread(found, wanted)


def _taped(
    name: str, options: str, inputs: list[Tensor], present: list[bool], taped: bool, version: str
) -> list[Tensor]:
    """An operator that dissolves into the other two. Dynamo would refuse tied weights if it saw the Function."""
    return list(_Traced.apply(name, options, present, *inputs))


# torch.library.custom_op would add Python of its own to every call.
_library = torch.library.Library("alf_lite", "FRAGMENT")
for _name, _real, _fake in (
    ("forward", _forward, _fake_forward),
    ("backward", _backward, _fake_backward),
    ("taped", _taped, None),
):
    _library.define(_name + torch.library.infer_schema(_real, mutates_args=()), tags=torch.Tag.pt2_compliant_tag)
    for _key in ("CPU", "CUDA") if _fake else ("CompositeImplicitAutograd",):
        _library.impl(_name, _real, _key)
    if _fake:
        torch.library.register_fake(f"alf_lite::{_name}", _fake, lib=_library)
