"""Fuses the linear layers, norms, dropout and activations that hand-written code calls one after another.

Such a call is put off, and returns a placeholder. When the code does anything else, the whole run goes to one
kernel, and the placeholders that the code still holds turn into their results.
"""

import weakref
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.core.guards import Plans
from alf_lite.core.plans import kind_of
from alf_lite.core.registry import fuse_activation, fuse_dropout, fuse_norm
from alf_lite.core.values import SCALARS, make_parallel_input, tensors_in
from alf_lite.foreign.operators import RULES, Refusal, Unbatchable, escape, fused
from alf_lite.kernels.activations import FUSED
from alf_lite.kernels.composition import Axes, Composition, Strided
from alf_lite.kernels.context import is_watched
from alf_lite.kernels.linear import Block, prepare

# A placeholder belongs to a level of vmap that does not exist, so any operator that gets one fails.
_NO_LEVEL, _NOTHING = 60, torch.empty(1, 0, device="cpu")


class Escaped(Exception):
    """A placeholder has reached code that no function mode sees. The call must be made again without fusing."""


_Step = tuple[Any, tuple[Any, ...], dict[str, Any]]
"""A function, its arguments after the input, and its keywords."""


class _Chain(NamedTuple):
    blocks: list[Block]
    kernels: Plans
    """As prepared for each kind of input."""


class Fusion:
    """The calls that have been put off at one ``level`` of vmap over ``n`` members."""

    state: object = None

    def __init__(self, n: int, level: int, kernels: Plans) -> None:
        self.n, self.level, self.kernels = n, level, kernels
        self.steps: list[_Step] = []
        self.inference = torch.is_inference_mode_enabled()

    def put_off(self, func: Any, args: Any, kwargs: dict[str, Any], may_flush: bool = True) -> Tensor | None:
        """A placeholder for this call of one of ``FUSABLE``, or None if it has to run now."""
        steps, x, state = self.steps, args[0] if args else None, _torch.autograd_state()
        if steps and (self.results[-1]() is not x or x is None or state != self.state):
            if not may_flush:
                return None
            self.flush()
        if not steps:
            if func not in _STARTS or type(x) is not Tensor or _torch.is_any_autocast_enabled():
                return None
            if torch.is_inference_mode_enabled() != self.inference:  # no function mode would see that block end
                return None
            self.input, self.state = x, state
            self.results: list[Callable[[], Tensor | None]] = []  # each step's placeholder, while the code holds it
        if func is F.dropout and not (kwargs.get("training") and kwargs.get("p")):
            return x
        if kwargs.get("inplace") or func in _IN_PLACE:
            y, self.results[-1] = x, lambda: None
        else:
            y = _torch.add_batch_dim(_NOTHING, 0, _NO_LEVEL)
        steps.append((func, args[1:], kwargs))
        self.results.append(weakref.ref(y))
        return y

    def flush(self) -> None:
        """Run what has been put off. No function mode of ours may be active."""
        if _torch.autograd_state() != self.state or _torch.is_any_autocast_enabled():
            raise Escaped
        steps, x, start = self.steps[:], self.input, 0
        del self.steps[:], self.input
        for stop, result in enumerate(self.results, 1):
            if (placeholder := result()) is None:
                continue
            for part in self._parts(steps[start:stop]):
                x = self._run_chain(x, part) if type(part) is _Chain else _run_alone(x, *part)
            _torch.swap_tensors(placeholder, x)
            x, start = placeholder, stop

    def abandon(self, error: Exception) -> None:
        """Drop what has been put off, after an error. If a placeholder may have caused that, raise ``Escaped``."""
        was_pending, self.steps = bool(self.steps), []
        if was_pending and not isinstance(error, (Unbatchable, Refusal)):
            raise Escaped from error

    def _parts(self, steps: list[_Step]) -> list[Any]:
        """These steps as chains, and those that do not fuse. That is kept if all weights are the ensemble's own."""
        found: list[object] = []
        for func, args, kwargs in steps:
            found += func, *map(id if func in _STARTS else _identity, args), *kwargs, *map(_identity, kwargs.values())
        key = tuple(found)
        if (known := self.kernels.get(key)) is not None:
            return known[0]
        parts: list[Any] = [_Chain([], Plans())]
        for step in steps:
            if not FUSABLE[step[0]](self._whole, parts[-1].blocks, *step[1], **step[2]):
                parts += step, _Chain([], Plans())
        parts = [part for part in parts if type(part) is not _Chain or part.blocks]
        weights = [t for step in steps for t in tensors_in(step[1:])]
        if all(isinstance(t, nn.Parameter) and _torch.unwrap_batched(t, self.level)[1] == 0 for t in weights):
            self.kernels.add(key, (parts, steps))  # with the steps, so that their arguments' ids stay theirs
        return parts

    def _run_chain(self, x: Tensor, chain: _Chain) -> Tensor:
        """As ``escape`` with the rule for ``fused``, in fewer steps."""
        h, axis = _torch.unwrap_batched(x, self.level)
        if axis not in (None, 0) or h.ndim < (2 if axis is None else 3):
            return escape(lambda x: RULES[fused](x, chain.blocks), (x,), {})
        outside = _torch.pop_transform()
        try:
            kind = axis, kind_of(h), torch.is_grad_enabled(), is_watched()
            if (kernel := chain.kernels.get(kind)) is None:
                chain.kernels.add(kind, kernel := self._prepare(h, axis, chain.blocks))
            y = kernel(h)
        finally:
            _torch.push_transform(outside)
        return _torch.add_batch_dim(y, 0, self.level)

    def _prepare(self, h: Tensor, axis: int | None, blocks: list[Block]) -> Composition:
        """From ``[n, B, ...]``, or from ``[B, ...]`` that all members share, to ``[n, B, ...]``."""
        swap = Axes((1, 0, *range(2, h.ndim + (axis is None))), methodcaller("transpose", 0, 1))
        enter: Any = swap if axis == 0 else partial(make_parallel_input, n=self.n)
        x = enter(h)
        if type(h) is Tensor and not (h.requires_grad or is_watched()):
            enter = Strided(x.shape, x.stride())
        fresh = [] if torch.is_grad_enabled() else [methodcaller("detach")]
        return Composition(enter, prepare(x, blocks), swap, methodcaller("contiguous"), *fresh)

    def _whole(self, weight: Tensor | None) -> Any:
        if weight is None:
            return None
        inner, axis = _torch.unwrap_batched(weight, self.level)
        return inner if axis == 0 else inner.expand(self.n, *inner.shape) if axis is None else inner.movedim(axis, 0)


def _identity(value: Any) -> object:
    if type(value) in SCALARS:
        return type(value), value
    return tuple(map(_identity, value)) if isinstance(value, (tuple, list)) else id(value)


def _run_alone(x: Tensor, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    y = escape(RULES[func], (x, *args), kwargs) if func in RULES else None
    return func(x, *args, **kwargs) if y is None else y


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
