"""The two steps from which every ensemble is made and edited: ``replicate`` a module, then ``overwrite`` members."""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from alf_lite._torch import CALL_HOOKS, gradient_hooks
from alf_lite.core import axes
from alf_lite.core.comparison import Twins, counterparts, interchangeable, is_generator, may_differ, reachable, settings
from alf_lite.core.gradient_hooks import Hooks, add_hooks, member_hooks, set_member_hooks
from alf_lite.core.graph import (
    ABSENT,
    PerMember,
    State,
    all_tensors,
    clone,
    copy_attribute,
    own_tensors,
    rebuild,
    tensor_attributes,
    without_axis,
)
from alf_lite.core.origins import Origins, amend, origin_of
from alf_lite.core.record import WRAPPERS, Record, is_hooked, needs_wrapper, record_of, shape_of
from alf_lite.core.validation import check_copyable, check_memory
from alf_lite.errors import label

M = TypeVar("M", bound=nn.Module)


def replicate(module: M, n: int, origins: Callable[[], Origins]) -> M:
    """An ensemble of ``n`` exact copies of ``module``. ``origins`` is called once the module is known to be valid."""
    aliases = check_copyable(module)
    check_memory(module, n)
    origin = origins()

    def edit(node: nn.Module, state: State) -> type:
        shape, cls, inner = shape_of(node), type(node), record_of(node)
        bare = tuple(tensor_attributes(node))
        state["_buffers"].update({name: state.pop(name) for name in bare})
        state["_non_persistent_buffers_set"] = state["_non_persistent_buffers_set"] | set(bare)
        for name in [name for name, value in state.items() if type(value) is PerMember]:  # of an inner ensemble
            state[name] = PerMember([state[name]] * n)  # overwrite gives each member a copy
        record = Record(inner if shape else None, origin[node], (*inner.tensor_attributes, *bare), aliases[node])
        if needs_wrapper(node):
            hooks = {name: state.pop(name) for name in (*CALL_HOOKS, "forward") if name in state and is_hooked(node)}
            state.update({name: OrderedDict() for name in hooks if name in CALL_HOOKS})
            record = replace(record, member_type=cls, wraps=True, hooks=hooks)
            cls = next(WRAPPERS[base] for base in cls.__mro__ if base in WRAPPERS)
        else:
            record = replace(record, member_type=inner.member_type, hooks=inner.hooks, after_batch=inner.after_batch)
        if node is module and axes.time_major(node) and record.after_batch == len(shape):
            record = replace(record, after_batch=record.after_batch + 1)
        state.update(ensemble_shape=(n, *shape), _record=record)
        return cls

    copies = rebuild(module, lambda tensor: clone(tensor.detach().expand(n, *tensor.shape)), edit, deep=True)
    for node, new in copies.items():
        if not origin_of(new).constructor:
            amend(new, attributes={k: v for k, v in free_attributes(new).items() if type(v) is not PerMember})
        for name, tensor in own_tensors(node).items():
            if hooks := gradient_hooks(tensor):
                set_member_hooks(getattr(new, name), dict.fromkeys(range(n), hooks))
    return copies[module]


def extract(ensemble: nn.Module, i: int, unhooked: Container[nn.Module] = ()) -> dict[nn.Module, nn.Module]:
    """A deep copy of member ``i``, as a map from each node of the ensemble to its copy.

    The parameters of the nodes in ``unhooked`` come without the member's hooks.
    """
    edit = without_axis(i, unhook=set(ensemble.modules()))
    copies = rebuild(ensemble, lambda tensor: clone(tensor.detach()[i]), edit, deep=True)
    for node, plain in copies.items():
        for name, tensor in own_tensors(node).items():
            if (hooks := member_hooks(tensor)) and node not in unhooked and not gradient_hooks(getattr(plain, name)):
                add_hooks(getattr(plain, name), hooks[i])
    return copies


def own_copy(ensemble: nn.Module, i: int) -> nn.Module:
    """A copy of member ``i`` for ``overwrite``. It holds the very generators that all the members share."""
    copies = extract(ensemble, i)
    parts = counterparts(ensemble, copies[ensemble])
    for node, plain in copies.items():
        for name, value in free_attributes(node).items():
            if type(value) is not PerMember and memo_for({}, value):
                vars(plain)[name] = copy_attribute(value, memo_for(parts, value))
    return copies[ensemble]


def free_attributes(node: nn.Module) -> dict[str, object]:
    """The attributes of a node in which the members of an ensemble may differ."""
    return {name: v for name, v in settings(node).items() if type(v) is PerMember or may_differ(node, name, v)}


def memo_for(counterpart: Twins, *values: object) -> dict[int, object]:
    """A memo for ``copy_attribute`` that maps parts to their counterparts, and shares the generators in ``values``.

    Members that each had a copy of one generator would all get the same numbers from it.
    """
    generators = {id(part): part for part, _ in reachable(values) if is_generator(part)}
    return generators | {id(part): other for part, other in counterpart.items() if other is not None}


def overwrite(
    ensemble: nn.Module, indices: Sequence[int], members: Iterable[nn.Module], new: bool = False
) -> Callable[[], None]:
    """Prepare to write plain modules of the right structure over these members, and return the function that does it.

    Nothing changes before that function is called, and it may be called again. ``members`` may give one module
    several times in a row, with other values in its tensors.

    Args:
        ensemble: The ensemble to change.
        indices: The members to overwrite.
        members: A module for each index.
        new: Nobody holds the ensemble yet, so its tensors are written at once, which saves memory.
    """
    stacked = set(dict(all_tensors(ensemble)).values())
    rows = {t: t.data if new else t.detach()[list(indices)] for t in stacked}
    hooks: dict[Tensor, dict[int, Hooks]] = {t: {} for t in stacked}
    changes: dict[tuple[nn.Module, str], dict[int, object]] = {}
    generators = memo_for({}, *[settings(node) for node in ensemble.modules()])
    previous, seen = None, []
    for position, (i, module) in enumerate(zip(indices, members, strict=True)):
        if module is not previous:
            previous, twins = module, counterparts(module, ensemble)
            pairs = [(plain, twins[plain]) for plain in module.modules()]
            fitting, differing = _compare(pairs, twins)
        for tensor, (plain, name) in fitting.items():
            value = getattr(plain, name)
            rows[tensor][i if new else position].copy_(value.detach())
            hooks[tensor][i] = gradient_hooks(value)
        memo = memo_for(twins) | generators if differing else {}
        for (node, name), value in differing.items():
            try:
                changes.setdefault((node, name), {})[i] = copy_attribute(value, memo)
            except TypeError as error:
                raise TypeError(f"cannot copy the attribute {name!r} of {label(ensemble, node)}: {error}") from error
            found = [part for part, _ in reachable(value) if is_generator(part) and id(part) in memo]
            generators |= {id(generator): memo[id(generator)] for generator in found}
            seen += found  # held, so that their ids are not used again
    itself = {part: part for part in (*ensemble.modules(), *stacked)}
    staged = {} if new else {t: dict(zip(indices, values, strict=True)) for t, values in rows.items() if changes}
    entries = [_entry(ensemble, node, name, values, staged, itself) for (node, name), values in changes.items()]

    @torch.no_grad()
    def commit() -> None:
        for tensor, values in rows.items():
            if not new:
                tensor[list(indices)] = values
            set_member_hooks(tensor, hooks[tensor])
        for store in entries:
            store()

    return commit


def _compare(
    pairs: list[tuple[nn.Module, nn.Module]], twins: Twins
) -> tuple[dict[Tensor, tuple[nn.Module, str]], dict[tuple[nn.Module, str], object]]:
    """Sort what a plain module has into the rows of stacked tensors, and the values that are kept for it alone."""
    fitting, differing = {}, {}
    for plain, node in pairs:
        stacked, tensors = own_tensors(node), own_tensors(plain)
        old, given = free_attributes(node) | dict.fromkeys(node._buffers), settings(plain) | plain._buffers | tensors
        for name in {**old, **stacked, **tensors, **plain._buffers, **free_attributes(plain)}:
            before, value = old.get(name, vars(node).get(name, ABSENT)), given.get(name, ABSENT)
            value = () if value is ABSENT and name == "_added_hooks" else value
            if name in stacked and _fits(stacked[name], value, name in record_of(node).tensor_attributes):
                fitting[stacked[name]] = plain, name
                continue
            is_separate = name in stacked or PerMember in (type(before), type(value))
            stays = value is ABSENT and name in origin_of(node).assigned
            if is_separate or not (stays or interchangeable(value, before, twins)):
                differing[node, name] = value
    return fitting, differing


def _fits(stacked: Tensor, value: object, is_attribute: bool) -> bool:
    if not isinstance(value, Tensor) or value.shape != stacked.shape[1:]:
        return False
    return not is_attribute or value.is_floating_point() == stacked.is_floating_point()


def _entry(
    ensemble: nn.Module,
    node: nn.Module,
    name: str,
    given: dict[int, object],
    staged: dict[Tensor, dict[int, Tensor]],
    itself: Twins,
) -> Callable[[], None]:
    """The function that stores one attribute or buffer of a node, given the new values of some members."""
    n, record, buffer = shape_of(node)[0], record_of(node), node._buffers.get(name)
    old = vars(node).get(name, node._buffers.get(name, ABSENT))
    if buffer is not None:
        current = dict(enumerate(buffer.detach())) | staged.get(buffer, {})
        values: list[Any] = [given[i] if i in given else clone(current[i]) for i in range(n)]
    elif type(old) is PerMember:
        values = [given.get(i, value) for i, value in enumerate(old)]
    else:
        memo = memo_for(itself, old)
        values = [given[i] if i in given else copy_attribute(old, dict(memo)) for i in range(n)]
    first = values[0]
    agree = not isinstance(first, (Tensor, PerMember)) and all(interchangeable(first, v, {}) for v in values[1:])
    is_buffer = name in node._buffers and name not in record.tensor_attributes
    if is_buffer and not agree and any(not isinstance(v, Tensor) or v.shape != first.shape for v in values):
        raise ValueError(
            f"the buffer {name!r} of {label(ensemble, node)} would have another shape in some members than in "
            "others, or be None in some. Register it with its full shape in __init__, or replace all the members"
        )
    value: Any = first if agree else torch.stack(values) if is_buffer else PerMember(values)
    aliases = (name,) if any(part in itself for part, _ in reachable(list(given.values()))) else ()

    def store() -> None:
        if not is_buffer or value is ABSENT:
            node._buffers.pop(name, None)
            vars(node).pop(name, None)
        if value is not ABSENT:
            (node._buffers if is_buffer else vars(node))[name] = value
        now = record_of(node)
        vars(node)["_record"] = replace(now, aliases=tuple(dict.fromkeys(now.aliases + aliases)))

    return store
