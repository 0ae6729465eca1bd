"""Fuses the linear layers, norms, dropout and activations that hand-written code calls one after another.

Such a call is put off, and returns a placeholder. When the code does anything else, the whole run goes to one
kernel, and the placeholders that the code still holds turn into their results.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.core.guards import Plans, facts_of
from alf_lite.core.plans import kind_of
from alf_lite.core.registry import fuse_activation, fuse_dropout, fuse_norm
from alf_lite.foreign.operators import RULES, Refusal, Unbatchable, as_if_new, escape, fused
from alf_lite.kernels.activations import FUSED
from alf_lite.kernels.context import is_watched
from alf_lite.kernels.linear import Block, prepare

# A placeholder belongs to a level of vmap that does not exist, so any operator that gets one fails.
_NO_LEVEL, _NOTHING = 60, torch.empty(1, 0, device="cpu")


class Escaped(Exception):
    """A placeholder has reached code that no function mode sees. The call must be made again without fusing."""


class _Step(NamedTuple):
    func: Any
    args: tuple[Any, ...]
    """Those after the input."""
    kwargs: dict[str, Any]
    result: Callable[[], Tensor | None]


class Fusion:
    """The calls that have been put off at one ``level`` of vmap over ``n`` members."""

    def __init__(self, n: int, level: int, kernels: Plans) -> None:
        self.n, self.level, self.kernels = n, level, kernels
        self.steps: list[_Step] = []
        self.state: object = None
        self.inference = torch.is_inference_mode_enabled()

    def put_off(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """A placeholder for this call of one of ``FUSABLE``, or None if it has to run now."""
        steps, x = self.steps, args[0] if args else None
        if steps and (steps[-1].result() is not x or x is None or _torch.autograd_state() != self.state):
            self.flush()
        if not steps:
            if func not in _STARTS or type(x) is not Tensor or _torch.is_any_autocast_enabled():
                return None
            if torch.is_inference_mode_enabled() != self.inference:  # no function mode would see that block end
                return None
            self.input, self.state = x, _torch.autograd_state()
        if func is F.dropout and not (kwargs.get("training") and kwargs.get("p")):
            return x
        if kwargs.get("inplace") or func in _IN_PLACE:
            y, steps[-1] = x, steps[-1]._replace(result=lambda: None)
        else:
            y = _torch.add_batch_dim(_NOTHING, 0, _NO_LEVEL)
        steps.append(_Step(func, args[1:], kwargs, weakref.ref(y)))
        return y

    def flush(self) -> None:
        """Run what has been put off. No function mode of ours may be active."""
        if _torch.autograd_state() != self.state or _torch.is_any_autocast_enabled():
            raise Escaped
        steps, x, blocks = self.steps[:], self.input, []  # type: ignore[var-annotated]
        del self.steps[:], self.input
        for func, args, kwargs, result in steps:
            if not FUSABLE[func](self._whole, blocks, *args, **kwargs):
                x = self._run(x, blocks)
                y = escape(RULES[func], (x, *args), kwargs) if func in RULES else None
                x = func(x, *args, **kwargs) if y is None else y
            if (placeholder := result()) is not None:
                _torch.swap_tensors(placeholder, self._run(x, blocks))
                x = placeholder

    def abandon(self, error: Exception) -> None:
        """Drop what has been put off, after an error. If a placeholder may have caused that, raise ``Escaped``."""
        was_pending, self.steps = bool(self.steps), []
        if was_pending and not isinstance(error, (Unbatchable, Refusal)):
            raise Escaped from error

    def _run(self, x: Tensor, blocks: list[Block]) -> Tensor:
        """As ``escape`` with the rule for ``fused``, in fewer steps. Empties ``blocks``."""
        if not blocks:
            return x
        own, blocks[:] = blocks[:], []
        h, axis = _torch.unwrap_batched(x, self.level)
        if axis not in (None, 0) or x.ndim < 2:
            return escape(lambda x: RULES[fused](x, own), (x,), {})
        outside = _torch.pop_transform()
        try:
            h = h.transpose(0, 1) if axis == 0 else h.unsqueeze(1).expand([-1, self.n] + [-1] * (h.ndim - 1))
            y = as_if_new(self._kernel(h, own)(h).transpose(0, 1))
        finally:
            _torch.push_transform(outside)
        return _torch.add_batch_dim(y, 0, self.level)

    def _kernel(self, x: Tensor, blocks: list[Block]) -> Callable[[Tensor], Tensor]:
        """The prepared kernel, which is kept if all its weights are the ensemble's own."""
        tensors = [part for block in blocks for part in block[:4] if part is not None]
        weights = *[id(part) for block in blocks for part in block[:4]], *map(facts_of, tensors)
        key = kind_of(x), torch.is_grad_enabled(), is_watched(), *weights, *[block[4:] for block in blocks]
        kernel = self.kernels.get(key)
        if kernel is None:
            kernel = prepare(x, blocks)
            if all(type(part) is nn.Parameter for part in tensors):
                self.kernels.add(key, kernel)  # it holds the weights, so their ids stay theirs
        return kernel

    def _whole(self, weight: Tensor | None) -> Any:
        if weight is None:
            return None
        inner, axis = _torch.unwrap_batched(weight, self.level)
        return inner if axis == 0 else inner.expand(self.n, *inner.shape) if axis is None else inner.movedim(axis, 0)


def _linear(whole: Any, blocks: list[Block], weight: Tensor, bias: Tensor | None = None) -> bool:
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return False
    blocks.append(Block(whole(weight), whole(bias)))
    return True


def _blocks(whole: Any, blocks: list[Block], others: list[Block]) -> bool:
    blocks += [Block._make((*map(whole, block[:4]), *block[4:])) for block in others]
    return True


def _layer_norm(whole: Any, blocks: list[Block], shape: Any, weight: Any, bias: Any, eps: float) -> bool:
    return fuse_norm(blocks, shape, whole(weight), whole(bias), eps, False)


def _rms_norm(whole: Any, blocks: list[Block], shape: Any, weight: Any, eps: float | None) -> bool:
    return fuse_norm(blocks, shape, whole(weight), None, eps, True)


def _activation(name: str) -> Callable[..., bool]:
    def add(whole: Any, blocks: list[Block], *args: Any, **kwargs: Any) -> bool:
        is_usual = not args and all(key == "inplace" or _USUAL.get(key) == value for key, value in kwargs.items())
        return is_usual and fuse_activation(name, blocks)

    return add


_USUAL = {"alpha": 1.0, "negative_slope": 0.01, "approximate": "none"}
_STARTS = (F.linear, fused)
_FORMS = [
    (getattr(home, name + end, None), name, end) for name in FUSED for home in (torch, F, Tensor) for end in ("", "_")
]
_IN_PLACE = {func for func, _, end in _FORMS if func and end}
FUSABLE: dict[Any, Callable[..., bool]] = {
    F.linear: _linear,
    fused: _blocks,
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    F.dropout: lambda whole, blocks, p, training, inplace: fuse_dropout(blocks, p),
    **{func: _activation(name) for func, name, _ in _FORMS if func},
}
"""For each function that can be put off, what adds a call of it to a chain and says whether it could."""
