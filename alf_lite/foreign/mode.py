"""Mends the places where code under ``torch.vmap`` would not behave as it does in a plain module."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _functorch

from alf_lite.core.values import map_tensors
from alf_lite.foreign.operators import OnKernels, Unbatchable, escape

# vmap splits these up before autocast sees them. Each maps to whether autocast lowers its precision or raises it.
_AUTOCAST = {getattr(home, name): True for home in (torch, Tensor) for name in ("addmm", "addbmm", "baddbmm", "prelu")}
_AUTOCAST |= {getattr(F, name): False for name in dir(F) if name.endswith(("_loss", "entropy", "_with_logits", "_div"))}
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_FREEZERS = {Tensor.requires_grad.__set__, Tensor.requires_grad_}  # type: ignore[attr-defined]


class AsIfPlain(OnKernels):
    """The mode in which the code of a member runs under vmap. ``token`` is any tensor that it maps over."""

    def __init__(self, token: Tensor) -> None:
        super().__init__()
        self.token, self.inside = token, True

    def escape(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """``intercept.escape`` for a whole module, during which this mode stands aside."""
        self.inside = False
        try:
            return escape(function, args, kwargs)
        finally:
            self.inside = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.inside:
            return func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            args, kwargs = _mend_arguments(func, args, kwargs)
        y = super().__torch_function__(func, types, args, kwargs)
        if func is torch.empty and not y.requires_grad:  # one for each member, so that rsample can fill it
            return self.token.new_empty(y.shape, dtype=y.dtype, device=y.device)
        return y


def _mend_arguments(func: Any, args: Any, kwargs: Any) -> Any:
    if func == _REQUIRES_GRAD:  # vmap always says no
        while _functorch.is_batchedtensor(args[0]):
            args = (_functorch.get_unwrapped(args[0]),)
    elif func in _FREEZERS:
        raise Unbatchable("it sets requires_grad")
    elif func in _AUTOCAST and args and torch.is_autocast_enabled(device := args[0].device.type):
        dtype = torch.get_autocast_dtype(device) if _AUTOCAST[func] else torch.float32

        def cast(x: Tensor) -> Tensor:
            return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

        return map_tensors(cast, (args, kwargs))
    return args, kwargs
