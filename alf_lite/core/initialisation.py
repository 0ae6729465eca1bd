"""Draws new members, each from the plain module's own initial distribution."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from alf_lite.core import handmade
from alf_lite.core.graph import all_tensors, clone, own_tensors, rebuild, same_generators, without_axis
from alf_lite.core.record import is_ours, member_type, record_of, shape_of
from alf_lite.core.resetting import children_first, reset, resetter
from alf_lite.errors import label

Init: TypeAlias = Callable[[Any], Any]

# Written into parameters, to see which ones nothing draws. Exact in every floating-point dtype.
_MARK = 12288.0
_WAY_OUT = "Pass init=, a function that initialises one member, or use stack([build() for _ in range(n)])"
_NEEDS_INIT = "was drawn with init=, which is not available here. Pass init= again"


@dataclasses.dataclass
class Origin:
    """What one node of an ensemble needs in order to draw a member again, long after training began."""

    initial: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    """The first values of the buffers and constant parameters."""
    undrawn: tuple[str, ...] = ()
    """The parameters that only ``init`` can draw."""
    problem: str | None = None
    """Why resetting alone would be wrong."""
    init: Init | None = None
    reverse: bool = False
    """Whether later children are reset first, so that a tied weight is drawn by its first owner."""
    twins: object = None
    """Shared by nodes that were copies of one another, as a target network is. They start alike in each member."""

    def __deepcopy__(self, memo: Any) -> "Origin":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"init": None}  # it may be a closure


Origins: TypeAlias = dict[nn.Module, Origin]


@torch.no_grad()
def survey(module: nn.Module, init: Init | None = None) -> Origins:
    """Find out what resetting each node of a plain module would do, without using up random numbers."""
    origins = {node: Origin() for node in module.modules()}
    doubtful = [node for node in _foreign_nodes(module) if own_tensors(node)]
    has_values = not any(tensor.is_meta for _, tensor in all_tensors(module))
    if doubtful and has_values:
        with same_generators(module):
            origins |= _inspect(module, doubtful, reverse=False)
            if _has_problem(origins) and _tied(module):
                other = _inspect(module, doubtful, reverse=True)
                if not _has_problem(other):
                    origins |= other
                    origins[module].reverse = True
    if has_values:
        _mark_twins(module, origins)
    if init is not None:
        for node, origin in origins.items():
            origin.problem = _NEEDS_INIT if node is module or own_tensors(node) else None
        origins[module].init = init
    return origins


@torch.no_grad()
def draw(module: nn.Module, origins: Origins, init: Init | None, out: dict[Tensor, Tensor], count: int) -> None:
    """Fill ``out``, which has ``[count, ...]`` for each tensor of ``module`` and comes with its buffers set."""
    if init is not None and not callable(init):
        raise TypeError(f"init must be a function that initialises one member, got {init!r}")
    init = init or origins[module].init
    for node, origin in origins.items():
        if origin.problem and init is None:
            raise ValueError(f"cannot draw new members: {label(module, node)} {origin.problem}")
    if not out or all(tensor.is_meta for tensor in out):
        return
    copies = rebuild(module, clone, deep=True)
    scratch = copies[module]
    order, layout = children_first(scratch, origins[module].reverse), _layout(scratch)
    slots = [(node, name, out[t]) for node in copies for name, t in own_tensors(node).items() if t in out]
    mirrored = _mirrored(copies, origins)
    for i in range(count):
        for node, name, stacked in slots:
            if name in origins[node].initial or name not in node._parameters:
                getattr(copies[node], name).copy_(origins[node].initial.get(name, stacked[i]))
            elif name in origins[node].undrawn:
                getattr(copies[node], name).fill_(torch.nan)
        _reset_all(order)
        for target, source in mirrored:
            target.copy_(source)
        if init is not None:
            init(scratch)
            if i == 0:
                _check_init(module, copies, origins, layout)
        for node, name, stacked in slots:
            stacked[i] = getattr(copies[node], name)


@torch.no_grad()
def redraw(ensemble: nn.Module, indices: Sequence[int], init: Init | None = None) -> None:
    """Draw these members of an ensemble again, in place. If that fails, nothing has changed."""
    if not indices:
        return
    copies = rebuild(ensemble, lambda t: clone(t[0]), without_axis(0, set(ensemble.modules())), deep=True)
    live = {own_tensors(copies[node])[name]: t for node in copies for name, t in own_tensors(node).items()}
    fresh = {plain: tensor[list(indices)] for plain, tensor in live.items()}
    origins = {plain: record_of(node).origin for node, plain in copies.items()}
    draw(copies[ensemble], origins, init, fresh, len(indices))
    for plain, tensor in live.items():
        tensor[list(indices)] = fresh[plain]


def _reset_all(order: Sequence[nn.Module]) -> None:
    for node in order:
        if shape_of(node):
            redraw(node, range(shape_of(node)[0]))
        else:
            reset(node)


def _foreign_nodes(node: nn.Module, under_foreign: bool = False) -> list[nn.Module]:
    """The nodes whose weights other people's code may have set. Ensembles look after themselves."""
    if shape_of(node):
        return []
    foreign = under_foreign or not is_ours(type(node))
    children = [child for name, child in node.named_children() if foreign or name not in getattr(node, "_parts", ())]
    return [node] * foreign + [found for child in children for found in _foreign_nodes(child, foreign)]


def _inspect(module: nn.Module, nodes: list[nn.Module], reverse: bool) -> Origins:
    draws = []
    for marked in (True, False):
        copies = rebuild(module, clone, deep=True)
        for node in nodes if marked else ():
            for parameter in copies[node].parameters(recurse=False):
                if parameter.is_floating_point():
                    parameter.fill_(_MARK)
        for part in children_first(copies[module], reverse):
            if not shape_of(part):
                reset(part)
        draws.append(copies)
    tied = _tied(module)
    overridden = {below for node in module.modules() if resetter(node) for below in list(node.modules())[1:]}
    origins = {}
    for node in nodes:
        origin = origins[node] = Origin()
        for name, given in own_tensors(node).items():
            first, second = (getattr(copies[node], name) for copies in draws)
            drawn = name in node._parameters and given.is_floating_point() and given.numel() > 0
            missed = given[first == _MARK] if drawn else given
            if not drawn or (missed.numel() and handmade.looks_chosen(missed)):
                origin.initial[name] = clone(given.detach())
                if not drawn and handmade.looks_like_noise(given) and torch.equal(given, second):
                    origin.problem = f"has the random tensor {name!r}, which no reset_parameters() draws. {_WAY_OUT}"
            elif missed.numel():
                origin.undrawn += (name,)
                origin.problem = f"has the parameter {name!r}, which no reset_parameters() draws. {_WAY_OUT}"
            else:
                bound = None if node in overridden or given in tied else handmade.stock_bound(node)
                sign = handmade.evidence(given, first, second, bound)
                if sign and not origin.problem:
                    origin.problem = (
                        f"has a {name!r} that was set by hand or trained ({sign}), and reset_parameters() would "
                        f"draw something else. {_WAY_OUT}. init=lambda member: None accepts the default"
                    )
    return origins


def _mark_twins(module: nn.Module, origins: Origins) -> None:
    """Find the parts of foreign code that have the same random weights, which only copying can have caused."""
    alike: dict[Any, list[nn.Module]] = {}
    for node in dict.fromkeys(part for foreign in _foreign_nodes(module) for part in foreign.modules()):
        own = {name: p for name, p in node.named_parameters(recurse=False) if p.numel()}
        if origins[node].undrawn or all(map(handmade.is_constant, own.values())):
            continue
        glance = [(name, p.shape, p.device, *p.flatten()[:4].tolist()) for name, p in own.items()]
        earlier = alike.setdefault((member_type(node), *glance), [])
        for other in earlier:
            if all(torch.equal(p, getattr(other, name)) for name, p in own.items()):
                origins[node].twins = origins[other].twins = origins[other].twins or object()
        earlier.append(node)


def _mirrored(copies: dict[nn.Module, Any], origins: Origins) -> list[tuple[Tensor, Tensor]]:
    """Each parameter of a later twin, with that of the first twin."""
    first: dict[object, nn.Module] = {}
    pairs = []
    for node, origin in origins.items():
        if origin.twins and first.setdefault(origin.twins, node) is not node:
            source = copies[first[origin.twins]]
            pairs += [(p, getattr(source, name)) for name, p in copies[node].named_parameters(recurse=False)]
    return pairs


def _layout(module: nn.Module) -> list[Any]:
    """What ``init`` must leave as it is."""
    tensors = module.state_dict(keep_vars=True).items()
    weights = [(name, p.dtype, p.requires_grad) for name, p in module.named_parameters()]
    return [*module.modules(), *weights, *[(name, tensor.shape) for name, tensor in tensors]]


def _check_init(module: nn.Module, copies: dict[nn.Module, Any], origins: Origins, layout: list[Any]) -> None:
    if _layout(copies[module]) != layout:
        raise ValueError(
            "init must only set the values of a member's tensors, but it changed its layers, or a parameter's "
            "shape, dtype, ties or requires_grad. Make that change in the module before make_parallel"
        )
    for node, origin in origins.items():
        for name in origin.undrawn:
            if getattr(copies[node], name).isnan().any():
                raise ValueError(
                    f"cannot draw new members: neither reset_parameters() nor init draws {name!r} of "
                    f"{label(module, node)}. Set it in init, or use stack([build() for _ in range(n)])"
                )


def _has_problem(origins: Origins) -> bool:
    return any(origin.problem for origin in origins.values())


def _tied(module: nn.Module) -> set[Tensor]:
    owned = [parameter for node in module.modules() for parameter in node.parameters(recurse=False)]
    first = {parameter: i for i, parameter in reversed(list(enumerate(owned)))}
    return {parameter for i, parameter in enumerate(owned) if first[parameter] != i}
