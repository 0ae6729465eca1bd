"""How ``mode.AsIfPlain`` runs each torch function that vmap would get wrong, refuse or run slowly."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.core.values import map_tensors, tensors_in
from alf_lite.foreign import autocast
from alf_lite.foreign.journal import (
    FREEZERS,
    IS_LEAF,
    LISTENER,
    SIZES,
    may_write,
    storage_of,
    targets,
    unwrapped,
)
from alf_lite.foreign.operators import RULES, Unbatchable, escape
from alf_lite.foreign.side_effects import check_not_saving

if TYPE_CHECKING:
    from alf_lite.foreign.mode import AsIfPlain

Handler = Callable[["AsIfPlain", Any, Any, dict[str, Any]], Any]
"""Runs a torch function, given the mode, the function and its arguments."""

RANDOM_FILLS = {"normal_", "uniform_", "bernoulli_", "exponential_", "cauchy_", "log_normal_", "geometric_", "random_"}
CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)
_FIELDS: Any = Tensor


def write(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Record a write, and give each member its own copy of a common target where their values may differ."""
    mode.note(func, args, kwargs)
    unmapped = [t for t in targets(func, args, kwargs) if not _torch.is_batched(t)]
    # Under call_members, the members that were left out must not see the write either.
    differs = func.__name__ in RANDOM_FILLS or LISTENER.get() is not None
    if unmapped and (differs or any(map(_torch.is_batched, tensors_in((args, kwargs))))):
        for target in unmapped:
            mode.promote(target)
        args, kwargs = map_tensors(mode.current, (args, kwargs))
    if kwargs.get("out") is not None:  # vmap has no out=
        out = kwargs.pop("out")
        result = func(*args, **kwargs)
        if not isinstance(out, Tensor) or out.shape != result.shape:
            raise Unbatchable("it resizes a tensor with out=")
        return out.copy_(result)
    if func in _WITHOUT_RULE and _torch.is_batched(args[0]):
        return args[0].copy_(_WITHOUT_RULE[func](args[0].clone(), *args[1:], **kwargs))
    return _on_kernel(mode, func, args, kwargs) if func in RULES else func(*args, **kwargs)


def _on_kernel(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = escape(RULES[func], args, kwargs)
    if result is None and _torch.is_any_autocast_enabled() and autocast.hides_operators(func):
        return look_inside(mode, func, args, kwargs)
    return func(*args, **kwargs) if result is None else result


def _keep_dtype(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """A norm of half-precision input with float32 weights, which vmap refuses or answers in float32."""
    x, run = args[0], functools.partial(write, mode, func) if may_write(func) else lambda a, k: func(*a, **k)
    if x.element_size() == 2 and any(t.dtype == torch.float32 for t in tensors_in((args, kwargs))):
        return run((x.float(), *args[1:]), kwargs).to(x.dtype)
    return run(args, kwargs)


def _read(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Python gets a tensor's values if all members have the same."""
    whole, axis = _torch.unwrap_batched(args[0], mode.level)
    if axis is None:
        return func(*args, **kwargs)
    mode.has_mended = True
    whole = whole.detach().movedim(axis, 0).cpu()
    first = whole[0]
    if not ((whole == first) | ((whole != whole) & (first != first))).all():
        action = "branches on the values of a tensor" if func is Tensor.__bool__ else "reads the values of a tensor"
        raise Unbatchable(f"it {action}, and they differ between the members")
    return func(first, *args[1:], **kwargs)


def _compare(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func.__name__ == "equal" and args[0].shape != args[1].shape:
        return False
    alike = torch.eq(*args) if func.__name__ == "equal" else torch.isclose(*args, **kwargs)
    return bool(_read(mode, Tensor.__bool__, (alike.all(),), {}))


def describe(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Fields such as ``shape`` need no help."""
    return func(*args, **kwargs)


def _ask_real_tensor(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """vmap's own tensors never require a gradient."""
    return (func == IS_LEAF and isinstance(args[0], nn.Parameter)) or func(unwrapped(args[0]))


def _get_data(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    mode.has_mended = True
    whole, axis = _torch.unwrap_batched(args[0], mode.level)
    return whole.data if axis is None else _torch.add_batch_dim(whole.data, axis, mode.level)


def _set_data(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    target, new = mode.live(args[0], "the data of a new tensor"), mode.stacked(args[1]).detach().contiguous()
    if (new.shape, new.dtype, new.device) != (target.shape, target.dtype, target.device):
        raise Unbatchable("it changes the shape, dtype or device of a weight")
    mode.set_field(target, "data", new)
    mode.views.storages = None


def _set_requires_grad(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    weight = mode.live(args[0], "requires_grad")
    if not weight.is_leaf:  # as under call_members
        return mode.freeze(args[0], args[1:], kwargs)
    flag = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
    escape(functools.partial(mode.set_field, weight, "requires_grad", flag), (), {})
    return args[0]


def _channels_last(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not (args and isinstance(args[0], Tensor) and _torch.is_batched(args[0])):
        return func(*args, **kwargs)
    mode.has_mended = True
    if func is Tensor.is_contiguous:
        return args[0].movedim(1, -1).is_contiguous()
    y = func(*args, **{name: value for name, value in kwargs.items() if name != "memory_format"})
    return y.movedim(1, -1).contiguous().movedim(-1, 1)


def look_inside(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a function that torch wrote in Python with this mode on, which torch would otherwise turn off."""
    if _torch.redispatch is None:
        return func(*args, **kwargs)
    with mode:
        return _torch.redispatch(func, (), args, kwargs)


def _needs_autograd(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    raise Unbatchable("it works with gradients")


def _get_storage(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    check_not_saving()
    return func(*args, **kwargs)


def _draw(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Members that each make and seed a generator draw the same numbers. Under vmap they would not."""
    if not any(kwargs["generator"] is known for known in (*mode.generators, *mode.views.generators.values())):
        raise Unbatchable("it makes a random generator")
    return write(mode, func, args, kwargs)


def _share_memory(mode: AsIfPlain, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An array would not follow a tensor that is promoted later."""
    mode.fresh.discard(storage_of(args[0]))
    return func(*args, **kwargs)


def by_keyword(kwargs: dict[str, Any]) -> Handler | None:
    """The handler that these keywords call for, whatever the function."""
    if kwargs.get("generator") is not None:
        return _draw
    if kwargs.get("inplace") or kwargs.get("out") is not None:
        return write
    return _channels_last if kwargs.get("memory_format") in CHANNELS_LAST else None


@functools.cache
def handler_of(func: Any) -> Handler | None:
    """The handler of a torch function, or None if vmap runs it as it should."""
    if func in _HANDLERS:
        return _HANDLERS[func]
    if may_write(func):
        return write
    if func in RULES:
        return _on_kernel
    return _needs_autograd if autocast.hides_operators(func) and "requires_grad" in func.__code__.co_names else None


def _methods(names: str) -> list[Any]:
    return [getattr(home, name) for name in names.split() for home in (Tensor, torch) if hasattr(home, name)]


def _getters(names: str) -> list[Any]:
    return [getattr(Tensor, name).__get__ for name in names.split()]


_HANDLERS: dict[Any, Handler] = {
    **dict.fromkeys(_getters("shape dtype device ndim is_cuda is_cpu is_meta is_nested"), describe),
    **dict.fromkeys(_methods(" ".join(SIZES)), describe),
    **dict.fromkeys(_getters("requires_grad grad_fn is_leaf"), _ask_real_tensor),
    **dict.fromkeys(_methods("__bool__ __int__ __float__ __index__ __complex__ item tolist is_nonzero"), _read),
    **dict.fromkeys(_methods("equal allclose"), _compare),
    **dict.fromkeys(FREEZERS, _set_requires_grad),
    **dict.fromkeys([_FIELDS.grad.__get__, _FIELDS.grad.__set__, torch.autograd.grad], _needs_autograd),
    **dict.fromkeys(_methods("backward register_hook retain_grad detach_"), _needs_autograd),
    **dict.fromkeys([F.group_norm, F.batch_norm, F.instance_norm], _keep_dtype),
    torch.autograd.backward: _needs_autograd,
    _FIELDS.data.__get__: _get_data,
    _FIELDS.data.__set__: _set_data,
    **dict.fromkeys([Tensor.numpy, Tensor.__array__], _share_memory),
    Tensor.untyped_storage: _get_storage,
    # Asked only to choose nn.TransformerEncoder's fused path, which no function mode lets it take.
    _torch.is_left_aligned: lambda mode, func, args, kwargs: False,
}
# vmap would loop over the members for these, so they are done out of place.
_WITHOUT_RULE = {
    getattr(Tensor, f"{name}_"): getattr(Tensor, name)
    for name in ("scatter", "scatter_add", "index_add", "index_copy", "clamp", "clip", "lerp", "addcmul", "addcdiv")
}
