"""Moving a target network towards the one that learns."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.core.comparison import difference
from alf_lite.core.graph import STRUCTURE
from alf_lite.core.guards import Guard, Plans, plans_of
from alf_lite.core.record import Batched, describe, member_type, uncompiled
from alf_lite.optim.settings import check_number

_UNSAVED = "_non_persistent_buffers_set"
_lerp = _torch.on_lists("lerp_")


def polyak_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """``target += tau * (source - target)`` for each parameter, tied ones once. Buffers are copied.

    A buffer that is not in the ``state_dict`` and does not match its like, such as a cache, is left alone.

    Args:
        target: Any module, plain or an ensemble.
        source: A module of the same classes, with tensors of the same names, shapes, dtypes and devices.
        tau: From 0, which keeps the target's parameters, to 1, which copies the source's.

    >>> from alf_lite import make_parallel
    >>> critics, targets = make_parallel(nn.Linear(4, 1), 10), make_parallel(nn.Linear(4, 1), 10)
    >>> polyak_update(targets, critics, 0.005)
    """
    if not (type(tau) is float and 0 <= tau <= 1):
        tau = check_number("tau", tau)
        if tau > 1:
            raise ValueError(f"tau must be from 0 to 1, got {tau}")
    if not (isinstance(target, nn.Module) and isinstance(source, nn.Module)):
        raise TypeError(f"polyak_update expected two modules, got {describe(target)} and {describe(source)}")
    plans = plans_of(target) if not torch.compiler.is_compiling() and isinstance(target, Batched) else None
    plan = None if plans is None else plans.get(_Pairs)
    if plan is None or plan.source() is not source or not plan.guard.holds():
        plan = _find_pairs(target, source, plans)
    with torch.no_grad():
        if plan.targets and tau != 1:
            _lerp(plan.targets, plan.sources, tau)
        for old, new in [*plan.copied, *zip(plan.targets, plan.sources, strict=True)] if tau == 1 else plan.copied:
            old.copy_(new)


class _Pairs(NamedTuple):
    """Which tensors to average and which to copy, for as long as the guard holds."""

    targets: list[Tensor]
    sources: list[Tensor]
    copied: list[tuple[Tensor, Tensor]]
    source: Any = None
    guard: Any = None


def _find_pairs(target: nn.Module, source: nn.Module, plans: Plans | None) -> _Pairs:
    averaged: dict[Tensor, Tensor] = {}
    copied: dict[Tensor, Tensor] = {}
    if not _pair(target, source, averaged, copied):
        found = difference(uncompiled(target), uncompiled(source), modes=False) or "they are on different devices"
        raise ValueError(f"polyak_update needs like modules, got {describe(target)} and {describe(source)}: {found}")
    pairs = _Pairs(list(averaged), list(averaged.values()), list(copied.items()))
    if plans is not None:
        nodes = [*target.modules(), *source.modules()]
        tables = [vars(node)[name] for node in nodes for name in STRUCTURE]
        guard = Guard(tables, [*averaged, *pairs.sources, *copied, *copied.values()])
        plans.add(_Pairs, pairs._replace(source=weakref.ref(source), guard=guard))
    return pairs


def _pair(target: Any, source: Any, averaged: dict[Tensor, Tensor], copied: dict[Tensor, Tensor]) -> bool:
    """Map each tensor of ``target`` to its like in ``source``. False if the modules differ."""
    mine, theirs = target.__dict__, source.__dict__
    kind, other = member_type(target), member_type(source)
    if kind is not other:
        if "_orig_mod" in mine["_modules"] or "_orig_mod" in theirs["_modules"]:
            return _pair(uncompiled(target), uncompiled(source), averaged, copied)
        if kind.__name__ != other.__name__:  # each parametrised module has a class of its own
            return False
    if mine.get("ensemble_shape") != theirs.get("ensemble_shape"):
        return False
    for table, pairs in (("_parameters", averaged), ("_buffers", copied), ("_modules", None)):
        left, right = mine[table], theirs[table]
        for name in left if len(left) >= len(right) else right | left:
            a, b = left.get(name), right.get(name)
            if a is b:
                continue
            if a is None or b is None:
                alike = False
            elif pairs is None:
                alike = _pair(a, b, averaged, copied)
            else:
                dtype = a.dtype
                alike = a.shape == b.shape and dtype == b.dtype and a.device == b.device
                into = pairs if dtype.is_floating_point or dtype.is_complex else copied
                alike = alike and into.setdefault(a, b) is b
            if not alike and not (name in mine[_UNSAVED] or name in theirs[_UNSAVED]):
                return False
    return True
