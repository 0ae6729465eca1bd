"""Decides whether resetting a module is what its constructor did. Where it may not be, new members are refused.

The module is compared with two copies that were just reset. ``docs/initialisation.md`` lists the rules.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from alf_lite._torch import is_saved, write_count
from alf_lite.core.comparison import is_generator, same, settings
from alf_lite.core.evidence import arrays_in, as_real, holds, is_constant, is_inexact, is_orderly, unlike
from alf_lite.core.graph import all_tensors, clone, own_tensors, rebuild, same_generators
from alf_lite.core.origins import Origin, Origins
from alf_lite.core.record import is_ours, member_type, shape_of
from alf_lite.core.resetting import children_first, reset, resetter, weight_hooks

# Written into parameters before a reset, to see which entries it sets. Exact in every floating-point dtype.
_MARK = 12288.0


class _Trial(NamedTuple):
    """One parameter of the module, and what two resets made of it."""

    given: Tensor
    first: Tensor
    second: Tensor
    writes: int
    """How many in-place writes a reset takes."""
    is_random: bool


@torch.no_grad()
def examine(module: nn.Module, trust_ours: bool = False) -> Origins:
    """The origin of each node of a plain module. With ``trust_ours``, our layers may hold any weights."""
    origins = {node: Origin(tensors=_first_values(node), kept=tuple(node._parameters)) for node in module.modules()}
    nodes = list(dict.fromkeys(_doubtful(module, not trust_ours)))
    if any(tensor.is_meta for _, tensor in all_tensors(module)):  # there are no values to judge, or to go back to
        unset = [node for node in origins if own_tensors(node) and not resetter(node)]
        problem = "was built on the meta device, and has no reset_parameters()"
        return origins | {node: replace(origins[node], problem=problem) for node in unset}
    if not any(map(own_tensors, nodes)):
        return origins
    with same_generators(module), torch.inference_mode(False), torch.no_grad():  # so that writes are counted
        found = _judge(module, {node: origins[node] for node in nodes}, reverse=False)
        if any(origin.problem for origin in found.values()) and _tied(module):
            other = _judge(module, {node: origins[node] for node in nodes}, reverse=True)
            if not any(origin.problem for origin in other.values()):
                found = other | {module: replace(other.get(module, origins[module]), reverse=True)}
    return origins | found


def _first_values(node: nn.Module) -> dict[str, Tensor | None]:
    tensors = {name: t for name, t in own_tensors(node).items() if name not in node._parameters}
    return dict.fromkeys(node._buffers) | {name: clone(tensor.detach()) for name, tensor in tensors.items()}


def _doubtful(node: nn.Module, doubt: bool) -> Iterator[nn.Module]:
    """All nodes, or without ``doubt`` those whose weights other people's code may have set."""
    doubt = doubt or not (is_ours(type(node)) or shape_of(node))
    if doubt:
        yield node
    for name, child in node.named_children():
        if doubt or name not in getattr(node, "_parts", ()):
            yield from _doubtful(child, doubt)


def _judge(module: nn.Module, origins: Origins, reverse: bool) -> Origins:
    marked = _reset_copy(module, reverse, None)
    plain = _reset_copy(module, reverse, marked)
    trials: dict[nn.Module, dict[str, _Trial]] = {node: {} for node in origins}
    random: dict[nn.Module, dict[str, Tensor]] = {}
    for node, origin in origins.items():
        if shape_of(node):  # an ensemble knows how to initialise itself
            random[node] = {name: p for name, p in node.named_parameters(recurse=False) if not is_constant(p)}
            if trained := [name for name, p in random[node].items() if (write_count(p) or 0) > 1]:
                origins[node] = replace(origin, problem=_changed(trained[0], "it was written to"))
        else:
            origins[node], trials[node] = _sort_tensors(node, marked[node], plain[node], origin)
            random[node] = {name: trial.given for name, trial in trials[node].items() if trial.is_random}
    copied, overridden = _copied(module, trials), _overridden(module)
    for group in _twins(random):
        doubts = [_doubt(node, trials[node], copied, overridden) for node in group]
        token = object() if len(group) > 1 else None
        for node, doubt in zip(group, doubts, strict=True):  # a copy of a good node is good
            problem = origins[node].problem or (doubt if all(doubts) else None)
            origins[node] = replace(origins[node], twins=token, problem=problem)
    return origins


def _sort_tensors(
    node: nn.Module, marked: nn.Module, plain: nn.Module, origin: Origin
) -> tuple[Origin, dict[str, _Trial]]:
    """Return the parameters that a reset sets, and note of each other tensor whether it is a constant."""
    trials, is_known = {}, {}
    for name, given in own_tensors(node).items():
        first, second = getattr(marked, name), getattr(plain, name)
        if name in node._parameters and is_inexact(given) and given.numel():
            if (first == _MARK).any():
                is_known[name] = is_constant(given[first == _MARK])
            else:
                writes = max(write_count(tensor) or 0 for tensor in (first, second))
                trials[name] = _Trial(given, first, second, writes, not torch.equal(first, second))
        elif not (is_ours(type(node)) or write_count(second) or not holds(given, second)):
            # What no checkpoint holds had better be the same in every module, so it gets the benefit of the doubt.
            is_known[name] = (is_orderly if name in vars(node) or not is_saved(node, name) else is_constant)(given)
    missed = [name for name, known in is_known.items() if not known]
    for name, value in {} if is_ours(type(node)) else settings(node).items():
        if not all(map(is_orderly, arrays_in(value))) and same(value, vars(plain).get(name), {}):
            is_known[name] = False
    problems = [
        f"has the {'parameter' if name in node._parameters else 'possibly random tensor'} {name!r}, "
        "which no reset_parameters() sets"
        for name, known in is_known.items()
        if not known
    ]
    origin = replace(
        origin,
        tensors=origin.tensors | {k: clone(t.detach()) for k, t in own_tensors(node).items() if k not in trials},
        constants=tuple(name for name, known in is_known.items() if known),
        missed=tuple(missed),
        problem=next(iter(problems), None),
    )
    return origin, trials


def _reset_copy(
    module: nn.Module, reverse: bool, earlier: dict[nn.Module, nn.Module] | None
) -> dict[nn.Module, nn.Module]:
    """A copy after a reset. Each tensor has counted the reset's writes alone, and none is in half precision.

    The first copy starts from marked parameters. The second goes on with the ``earlier`` one's own generators.
    """

    def convert(tensor: Tensor) -> Tensor:
        if not is_inexact(tensor):
            return clone(tensor)
        wide = torch.promote_types(tensor.dtype, torch.float32)
        marked = not earlier and isinstance(tensor, nn.Parameter)
        return (torch.full_like(tensor, _MARK, dtype=wide) if marked else tensor.to(wide, copy=True)).data

    copies = rebuild(module, convert, deep=True)
    for node, other in (earlier or {}).items():
        vars(copies[node]).update({name: value for name, value in vars(other).items() if is_generator(value)})
    for node in children_first(copies[module], reverse):
        if not shape_of(node):
            reset(node)
    return copies


def _doubt(node: nn.Module, trials: dict[str, _Trial], copied: set[Tensor], overridden: set[Tensor]) -> str | None:
    """Why the parameters of a node may not come from its reset, or None."""
    # These write to their weights or replace them, without changing what they stand for.
    moves_weights = isinstance(node, ParametrizationList) or weight_hooks(node)
    for name, (given, first, second, writes, is_random) in trials.items():
        count = None if moves_weights or (isinstance(node, nn.RNNBase) and given.is_cuda) else write_count(given)
        if not is_random:
            sign = None if holds(given, first) else "it does not hold its initial value"
        elif count is not None and count > writes:
            sign = "it was written to"
        elif count == 0 < writes and given not in copied:
            sign = "it was replaced" if given.requires_grad else "it was replaced or copied, and is frozen"
        else:  # a write through .data is not counted, and a copy forgets the count
            sign = unlike(given, first, second)
            bound = None if given in overridden else _stock_bound(node)
            if bound is not None and as_real(given).abs().max() > bound * (1 + torch.finfo(torch.bfloat16).eps):
                sign = "it is out of range"
        if sign:
            return _changed(name, sign)
    return None


def _changed(name: str, sign: str) -> str:
    return f"has a {name!r} that was set by hand or trained ({sign}), and reset_parameters() would discard that"


def _stock_bound(node: nn.Module) -> float | None:
    """The bound of the uniform distribution from which a stock module takes all its parameters."""
    method, weight = getattr(type(node), "reset_parameters", None), node._parameters.get("weight")
    if method in (nn.Linear.reset_parameters, nn.Conv2d.reset_parameters) and weight is not None:
        return max(weight[0].numel(), 1) ** -0.5
    if method in (nn.RNNBase.reset_parameters, nn.RNNCellBase.reset_parameters):
        return float(vars(node)["hidden_size"] ** -0.5)
    return None


def _copied(module: nn.Module, trials: dict[nn.Module, dict[str, _Trial]]) -> set[Tensor]:
    """The parameters that lack their writes because ``deepcopy`` forgot them, which it does for a whole module."""
    random = [trial for own in trials.values() for trial in own.values() if trial.is_random]
    fewer = {trial.given: (write_count(trial.given) or 0) < trial.writes for trial in random}
    found: set[Tensor] = set()
    for node in module.modules():
        own = [p for p in node.parameters() if p in fewer]
        is_whole = len(own) > 1 or (node is module and not isinstance(node, (nn.Embedding, nn.EmbeddingBag)))
        if is_whole and all(fewer[p] for p in own):
            found.update(p for p in own if p.requires_grad)
        for name in getattr(node, "_frozen_copies", ()):  # such as the prior of WithPrior
            found.update(node.get_submodule(name).parameters())
    return found


def _twins(random: dict[nn.Module, dict[str, Tensor]]) -> list[list[nn.Module]]:
    """The nodes in groups that have the same random weights, which only copying can have caused."""
    alike: dict[object, list[list[nn.Module]]] = {}
    for node, own in random.items():
        glance = [(name, t.shape, t.device, *t.flatten()[:4].tolist()) for name, t in own.items()]
        groups = alike.setdefault((member_type(node), *glance) if own else node, [])
        for group in groups:
            if all(torch.equal(t, random[group[0]][name]) for name, t in own.items()):
                group.append(node)
                break
        else:
            groups.append([node])
    return [group for groups in alike.values() for group in groups]


def _overridden(module: nn.Module) -> set[Tensor]:
    """The parameters that a reset other than their own layer's may set."""
    parents = [node for node in module.modules() if resetter(node)]
    return _tied(module) | {p for node in parents for child in node.children() for p in child.parameters()}


def _tied(module: nn.Module) -> set[Tensor]:
    owners = Counter(parameter for node in module.modules() for parameter in node.parameters(recurse=False))
    return {parameter for parameter, count in owners.items() if count > 1}
