"""Batches an ``autograd.Function`` of the classic kind, whose ``forward`` takes ``ctx``. vmap refuses those."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from alf_lite import _torch
from alf_lite.core.values import join, map_tensors, tensors_in
from alf_lite.foreign.operators import Unbatchable, escape
from alf_lite.foreign.views import Views

_USUAL_SETUP = torch.autograd.Function.setup_context


def batching(views: Views, function: Callable[..., Any], *args: Any) -> Any:
    """Call ``function``. Meanwhile the classic Functions that the views' code names can run under vmap.

    torch refuses them before any hook could step in, so each class has an ``apply`` of its own until the call ends.
    """
    classes = [c for c in views.functions if c.setup_context == _USUAL_SETUP and "apply" not in vars(c)]
    try:
        for cls in classes:
            cls.apply = classmethod(_apply)
        return function(*args)
    finally:
        for cls in classes:
            if "apply" in vars(cls):
                del cls.apply


def _apply(cls: Any, *args: Any) -> Any:
    mode = _torch.top_function_mode()
    if not hasattr(mode, "has_mended") or mode.stands_aside or _torch.current_vmap() is None:  # as in another thread
        return torch.autograd.Function.apply.__func__(cls, *args)  # type: ignore[attr-defined]
    mode.has_mended = True
    mode.flush()
    args = map_tensors(mode.current, args)
    with mode.aside():
        return escape(functools.partial(_Batched.apply, cls, mode), args, {})


class _Context:
    """What one member's ``forward`` and ``backward`` get as ``ctx``."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad, self.materialises = needs_input_grad, True
        self.saved_tensors: tuple[Tensor, ...] = ()
        self.constants: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.constants = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialises = value

    def mark_dirty(self, *tensors: Tensor) -> None:
        raise Unbatchable("it calls an autograd.Function that works in place")


class _Batched(torch.autograd.Function):
    """A classic Function on tensors ``[n, ...]``."""

    @staticmethod
    def forward(ctx: Any, cls: Any, mode: Any, *args: Any) -> Any:
        own, ctx.n = _Context(ctx.needs_input_grad[2:]), mode.n

        def forward(*args: Any) -> Any:
            with mode.aside(False):
                outputs = cls.forward(own, *args)
                mode.flush()
            return outputs, vars(own)

        outputs, state = _for_all(mode.n, forward, args, mode.current)
        outputs = map_tensors(lambda y: y if 0 not in y.stride() else y.contiguous(), outputs)
        ctx.mark_non_differentiable(*state.pop("constants"))
        ctx.set_materialize_grads(state["materialises"])
        ctx.save_for_backward(*state.pop("saved_tensors"))
        ctx.cls, ctx.state = cls, state
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        def backward(state: dict[str, Any], *grads: Any) -> Any:
            own = _Context(())
            vars(own).update(state)
            found = ctx.cls.backward(own, *grads)
            return found if isinstance(found, tuple) else (found,)

        args = {**ctx.state, "saved_tensors": ctx.saved_tensors}, *grads
        try:
            return None, None, *_for_all(ctx.n, backward, args)
        except RuntimeError:  # it is too late to run the call again, so this pass alone loops
            each = [backward(*map_tensors(lambda t, i=i: t[i], args)) for i in range(ctx.n)]
            return None, None, *join(each, 0)


def _for_all(n: int, function: Callable[..., Any], args: Any, current: Callable[[Tensor], Tensor] = lambda t: t) -> Any:
    """``torch.vmap`` over axis 0. A tensor that comes twice, or is passed through, stays one tensor."""
    outside = _torch.stack_depths()
    try:
        level = _torch.enter_vmap(n)
        given = {x: _torch.add_batch_dim(x, 0, level) for x in tensors_in(args)}
        result = function(*map_tensors(given.__getitem__, args))
        wholes = {y: _torch.remove_batch_dim(current(y), level, n, 0) for y in tensors_in(result)}
        wholes |= {mapped: x for x, mapped in given.items()}
        return map_tensors(wholes.__getitem__, result)
    finally:
        _torch.unwind(outside)
