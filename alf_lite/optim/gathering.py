"""A new optimiser for members that were selected from one ensemble, or joined from several."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from alf_lite.optim.adam import Adam
from alf_lite.optim.per_member import Member, PerMember
from alf_lite.optim.settings import Group, Settings, Value, of_member, read_settings, varies
from alf_lite.optim.state import member_entries

Opt = TypeVar("Opt", bound=Optimizer)


class _Part(NamedTuple):
    optimizer: Any
    successors: dict[Tensor, Tensor]
    """For each tensor of the ensemble, the new ensemble's."""
    indices: list[int]


@torch.no_grad()
def gather_optimizer(parts: Sequence[tuple[Opt, nn.Module, list[int]]], result: nn.Module) -> Opt:
    """An optimiser for ``result``, whose members are these indices of each ensemble in turn. The old ones stay.

    Parameters that belong to no ensemble, such as a shared trunk, are in the new optimiser too.
    """
    kind, new = type(parts[0][0]), {**dict(result.named_parameters()), **dict(result.named_buffers())}
    found = []
    for optimizer, ensemble, indices in parts:
        if type(optimizer) is not kind:
            raise ValueError(f"cannot join a {kind.__name__} and a {type(optimizer).__name__}; use one kind")
        old = (*ensemble.named_parameters(), *ensemble.named_buffers())
        found.append(_Part(optimizer, {tensor: new[path] for path, tensor in old if path in new}, indices))
    state = {"members": _members(found)} if issubclass(kind, PerMember) else _stacked(found)
    gathered = object.__new__(kind)
    gathered.__setstate__(state)
    return gathered


def _members(parts: list[_Part]) -> list[Member]:
    members: list[Member] = []
    for optimizer, successors, indices in parts:
        for old in (optimizer.members[i] for i in indices):
            if not old.views.keys() <= successors.keys():
                raise ValueError("this PerMember trains more than these weights; pass the ensemble it was built on")
            memo: dict[int, object] = {}
            for tensor, view in old.views.items():
                row = successors[tensor].detach()[len(members)]
                memo |= {id(tensor): successors[tensor], id(view): nn.Parameter(row, view.requires_grad)}
            members.append(copy.deepcopy(old, memo))
    return members


def _stacked(parts: list[_Part]) -> dict[str, Any]:
    """What ``__setstate__`` needs, for an optimiser of stacked tensors."""
    first = parts[0]
    layouts = [[[id(p.successors.get(t, t)) for t in g["params"]] for g in p.optimizer.param_groups] for p in parts]
    if any(layout != layouts[0] for layout in layouts):
        raise ValueError("cannot join optimisers whose groups hold different parameters; build them in the same way")
    groups, state = [], defaultdict[Tensor, dict[str, object]](dict)
    for alike in zip(*[part.optimizer.param_groups for part in parts], strict=True):
        groups.append(_group(parts, alike))
        for new, *olds in zip(groups[-1]["params"], *[group["params"] for group in alike], strict=True):
            owns = [part.optimizer.state.get(old, {}) for part, old in zip(parts, olds, strict=True)]
            rows = member_entries(first.optimizer, olds[0]) if new is not olds[0] else {}
            for name in dict.fromkeys(name for own in owns for name in own):
                if name in rows and all(name in own for own in owns):
                    state[new][name] = torch.cat([own[name][p.indices] for own, p in zip(owns, parts, strict=True)])
                else:
                    state[new][name] = _shared(name, [own.get(name) for own in owns])
    new_entries = {"state": state, "param_groups": groups}
    return copy.deepcopy(first.optimizer.__getstate__() | dict.fromkeys(new_entries)) | new_entries


def _group(parts: list[_Part], alike: Sequence[Group]) -> Group:
    first, optimizer = alike[0], parts[0].optimizer
    group = {name: copy.deepcopy(value) for name, value in first.items() if name != "params"}
    group["params"] = [parts[0].successors.get(p, p) for p in first["params"]]
    inside, own = [p in parts[0].successors for p in first["params"]], {}
    if isinstance(optimizer, Adam) and any(inside):
        settings = _settings(parts, [read_settings(other) for other in alike])
        if not all(inside) and any(map(varies, settings)):
            raise ValueError("a group with settings for each member also holds other parameters; give those their own")
        own = settings.entries()
    for name in (optimizer.defaults.keys() & first.keys()) - own.keys():
        _shared(name, [other[name] for other in alike])
    return group | own


def _settings(parts: list[_Part], each: list[Settings]) -> Settings:
    """The chosen members' settings in one group, whose ``lr`` is the first that is not zero."""
    lr = next((own.lr for own in each if own.lr), each[0].lr)
    each = [own._replace(lr=lr, lr_scale=own.lr_scale * (float(own.lr / lr) if lr else 1)) for own in each]

    def join(values: Sequence[Value]) -> Value:
        if not any(map(varies, values)) and all(value == values[0] for value in values):
            return copy.deepcopy(values[0])
        chosen = [(value, i) for value, part in zip(values, parts, strict=True) for i in part.indices]
        numbers = [of_member(value, i) for value, i in chosen]
        return torch.tensor(numbers, dtype=torch.float64, device="cpu")

    return Settings(*map(join, zip(*each, strict=True)))


def _shared(name: str, values: list[Any]) -> object:
    """A copy of something that an optimiser has once for all its members, so that all the parts must agree on it."""
    first = values[0]
    for other in values[1:]:
        tensors = isinstance(first, Tensor), isinstance(other, Tensor)
        if not (torch.equal(first, other) if all(tensors) else not any(tensors) and first == other):
            raise ValueError(
                f"cannot join optimisers that differ in {name!r}, which they hold once for all members; "
                "optim.Adam and optim.PerMember hold their counts and settings for each"
            )
    return copy.deepcopy(first)
