"""Decides whether resetting a module is what its constructor did. Where it may not be, new members are refused.

The module is compared with two copies that were just reset. ``docs/initialisation.md`` lists the rules.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from alf_lite._torch import is_saved, write_count
from alf_lite.core.comparison import is_generator
from alf_lite.core.graph import all_tensors, clone, own_tensors, rebuild, same_generators
from alf_lite.core.origins import Origin, Origins
from alf_lite.core.record import is_ours, member_type, shape_of
from alf_lite.core.resetting import children_first, reset, resetter, weight_hooks

# Written into parameters before a reset, to see which entries it sets. Exact in every floating-point dtype.
_MARK = 12288.0
# How often the one rule that rests on chance refuses a tensor that did come from its reset.
_FALSE_ALARMS = 1e-9


class _Trial(NamedTuple):
    """One parameter of the module, and what two resets made of it."""

    given: Tensor
    first: Tensor
    second: Tensor
    writes: int
    """How many in-place writes a reset takes."""


@torch.no_grad()
def examine(module: nn.Module, trust_ours: bool = False) -> Origins:
    """The origin of each node of a plain module. With ``trust_ours``, our layers may hold any weights."""
    origins = {node: Origin(tensors=_first_values(node), kept=tuple(node._parameters)) for node in module.modules()}
    nodes = list(dict.fromkeys(_doubtful(module, not trust_ours)))
    if not any(map(own_tensors, nodes)) or any(tensor.is_meta for _, tensor in all_tensors(module)):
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
    trials: dict[nn.Module, dict[str, _Trial]] = {node: {} for node in origins if not shape_of(node)}
    for node, own in trials.items():
        origin = origins[node]
        for name, given in own_tensors(node).items():
            first, second = getattr(marked[node], name), getattr(plain[node], name)
            is_weight = name in node._parameters and given.is_floating_point() and given.numel() > 0
            if is_weight and not (first == _MARK).any():
                own[name] = _Trial(given, first, second, max(write_count(t) or 0 for t in (first, second)))
                continue
            origin = replace(origin, tensors=origin.tensors | {name: clone(given.detach())})
            if not is_weight and (is_ours(type(node)) or write_count(second) or not _equal(given, second)):
                continue
            if _is_constant(given[first == _MARK]) if is_weight else _is_fixed(node, name, given):
                origin = replace(origin, constants=(*origin.constants, name))
            else:
                what = "parameter" if name in node._parameters else "possibly random tensor"
                problem = f"has the {what} {name!r}, which no reset_parameters() sets"
                origin = replace(origin, missed=(*origin.missed, name), problem=origin.problem or problem)
        origins[node] = origin
    random = {
        node: {k: t for k, t in own.items() if not torch.equal(t.first, t.second)} for node, own in trials.items()
    }
    copied, overridden = _copied(module, random), _overridden(module)
    for group in _twins(random):
        doubts = [_doubt(node, trials[node], copied, overridden) for node in group]
        token = object() if len(group) > 1 else None
        for node, doubt in zip(group, doubts, strict=True):  # a copy of a good node is good
            problem = origins[node].problem or (doubt if all(doubts) else None)
            origins[node] = replace(origins[node], twins=token, problem=problem)
    for node in origins.keys() - trials.keys():  # an ensemble knows how to initialise itself
        trained = [name for name, p in node.named_parameters(recurse=False) if (write_count(p) or 0) > 1]
        if trained:
            origins[node] = replace(origins[node], problem=_changed(trained[0], "it was written to"))
    return origins


def _reset_copy(
    module: nn.Module, reverse: bool, earlier: dict[nn.Module, nn.Module] | None
) -> dict[nn.Module, nn.Module]:
    """A copy after a reset. Each tensor has counted the reset's writes alone, and none is in half precision.

    The first copy starts from marked parameters. The second goes on with the ``earlier`` one's own generators.
    """

    def convert(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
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
    for name, (given, first, second, writes) in trials.items():
        count = None if moves_weights or (isinstance(node, nn.RNNBase) and given.is_cuda) else write_count(given)
        if torch.equal(first, second):
            sign = None if _equal(given, first) else "it does not hold its initial value"
        elif count is not None and count > writes:
            sign = "it was written to"
        elif count == 0 < writes and given not in copied:
            sign = "it was replaced" if given.requires_grad else "it was replaced or copied, and is frozen"
        else:
            sign = _unlike(given, torch.cat([_sample(first), _sample(second)]))
            bound = None if given in overridden else _stock_bound(node)
            if bound is not None and given.abs().max() > bound * (1 + torch.finfo(torch.bfloat16).eps):
                sign = "it is out of range"
        if sign:
            return _changed(name, sign)
    return None


def _changed(name: str, sign: str) -> str:
    return f"has a {name!r} that was set by hand or trained ({sign}), and reset_parameters() would discard that"


def _unlike(given: Tensor, reference: Tensor) -> str | None:
    """Look at the values too, since a write through ``.data`` is not counted and a copy forgets the count."""
    sample = _sample(given)
    if (sample == sample[0]).all():
        is_round = sample[0] == 0 or (sample[0] % 0.25 and sample[0] == sample[0].round(decimals=2))
        if len(sample) > 3 or (is_round and given.element_size() >= 4):
            return "it is constant"
    # The Kolmogorov-Smirnov test, on the values and on their sizes.
    limit = math.sqrt(math.log(4 / _FALSE_ALARMS) / 2 * (1 / len(sample) + 1 / len(reference)))
    for a, b in ((sample, reference), (sample.abs(), reference.abs())) if limit < 1 else ():
        points = torch.cat([a, b]).bfloat16()  # so that having been in half precision does not matter
        left, right = (torch.searchsorted(v.bfloat16().sort().values, points, right=True) / len(v) for v in (a, b))
        if (left - right).abs().max() > limit:
            return "its values are distributed differently"
    return None


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:: 1 + tensor.numel() // 8192].to("cpu", torch.float32)


def _stock_bound(node: nn.Module) -> float | None:
    """The bound of the uniform distribution from which a stock module takes all its parameters."""
    method, weight = getattr(type(node), "reset_parameters", None), node._parameters.get("weight")
    if method in (nn.Linear.reset_parameters, nn.Conv2d.reset_parameters) and weight is not None:
        return max(weight[0].numel(), 1) ** -0.5
    if method in (nn.RNNBase.reset_parameters, nn.RNNCellBase.reset_parameters):
        return float(vars(node)["hidden_size"] ** -0.5)
    return None


def _equal(given: Tensor, value: Tensor) -> bool:
    """Whether ``given`` holds ``value``, perhaps after a time in another precision."""
    dtypes = (given.dtype, torch.float32, torch.float16, torch.bfloat16) if given.is_floating_point() else ()
    forms = [value, *(value.to(dtype) for dtype in dtypes)]
    return given.shape == value.shape and any(torch.equal(given, form.to(given)) for form in forms)


def _is_constant(tensor: Tensor) -> bool:
    """Whether a tensor repeats one value, or is one number that somebody chose, such as 1e-5 or log(0.1)."""
    if tensor.numel() != 1:
        return bool((tensor == tensor.flatten()[:1]).all())
    value = abs(tensor.item())
    forms = [value, math.exp(value), math.exp(-value), value**-2] if 0 < value < 20 else [value]
    tolerance = 2 * torch.finfo(torch.float32).eps * (1 + value)
    return not tensor.is_floating_point() or any(
        math.isclose(form, float(f"{form:.2g}"), rel_tol=tolerance) for form in forms
    )


def _is_fixed(node: nn.Module, name: str, tensor: Tensor) -> bool:
    """Whether a buffer or tensor attribute is the same in every module that the constructor builds.

    One that no checkpoint holds had better be, so it passes if it is orderly, as a window, a range or a mask is.
    """
    if _is_constant(tensor) or (name in node._buffers and is_saved(node, name)) or tensor.is_complex():
        return _is_constant(tensor)
    values = tensor.detach().to("cpu", torch.float64)
    if values.numel() < 8:  # too few to show an order, so they must look typed in
        return all(math.isclose(v, float(f"{v:.4g}"), rel_tol=2e-7) for v in values.flatten().tolist())
    for line in (values.flatten(), values.transpose(0, -1).flatten()):
        directions = line.diff().sign()
        if 4 * directions[directions != 0].diff().count_nonzero() <= len(line):  # noise turns at two steps in three
            return True
    return False


def _copied(module: nn.Module, random: dict[nn.Module, dict[str, _Trial]]) -> set[Tensor]:
    """The parameters that lack their writes because ``deepcopy`` forgot them, which it does for a whole module."""
    fewer = {t.given: (write_count(t.given) or 0) < t.writes for own in random.values() for t in own.values()}
    found: set[Tensor] = set()
    for node in module.modules():
        own = [p for p in node.parameters() if p in fewer]
        is_whole = len(own) > 1 or (node is module and not isinstance(node, (nn.Embedding, nn.EmbeddingBag)))
        if is_whole and all(fewer[p] for p in own):
            found.update(p for p in own if p.requires_grad)
        for name in getattr(node, "_frozen_copies", ()):  # such as the prior of WithPrior
            found.update(node.get_submodule(name).parameters())
    return found


def _twins(random: dict[nn.Module, dict[str, _Trial]]) -> list[list[nn.Module]]:
    """The nodes in groups that have the same random weights, which only copying can have caused."""
    alike: dict[object, list[list[nn.Module]]] = {}
    for node, own in random.items():
        glance = [(name, t.given.shape, t.given.device, *t.given.flatten()[:4].tolist()) for name, t in own.items()]
        groups = alike.setdefault((member_type(node), *glance) if own else node, [])
        for group in groups:
            if all(torch.equal(t.given, random[group[0]][name].given) for name, t in own.items()):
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
    owned = [parameter for node in module.modules() for parameter in node.parameters(recurse=False)]
    first = {parameter: i for i, parameter in reversed(list(enumerate(owned)))}
    return {parameter for i, parameter in enumerate(owned) if first[parameter] != i}
