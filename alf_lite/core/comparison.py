"""What a module's attributes refer to, and whether two modules have the same settings."""

import dis
import functools
import inspect
import numbers
import reprlib
import types
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from alf_lite.core.graph import DERIVED, STRUCTURE, all_tensors, own_tensors, tensor_attributes
from alf_lite.core.record import is_ours, member_type, needs_wrapper, record_of, shape_of
from alf_lite.core.values import SCALARS
from alf_lite.errors import type_name

Twins: TypeAlias = dict[object, object]
"""For each node and tensor of one module, its counterpart in another."""

# Attributes that say nothing about what a module computes.
BOOKKEEPING = {*STRUCTURE, *DERIVED, "_record", "_non_persistent_buffers_set", "_name", "_name_depth", "_placement"}
# Attributes that the ensemble reads itself, for all its members at once.
_FOR_ALL = {*vars(nn.Module()), "_record", "ensemble_shape", "forward", "batch_first", "_input_spec", "_state_spec"}
_ATOMS = (*SCALARS, type, types.ModuleType, types.CodeType)


def settings(node: nn.Module) -> dict[str, Any]:
    """The attributes of a node other than its tensors, its children and bookkeeping."""
    tensors, hooks = tensor_attributes(node), record_of(node).hooks
    found = {name: value for name, value in vars(node).items() if name not in BOOKKEEPING and name not in tensors}
    return found | {"_record": hooks} if hooks else found


def may_differ(node: nn.Module, name: str, value: object) -> bool:
    """Whether the members may each have their own value of this attribute, which otherwise is part of their structure.

    Our layers compute for all members at once, and the sizes and modes of a stock layer fix what it is.
    """
    if name in _FOR_ALL:
        return False
    if not (record_of(node).member_type or needs_wrapper(node)):
        return isinstance(value, Tensor)
    return name not in _sizes_and_modes(member_type(node))


@functools.lru_cache(1024)
def _sizes_and_modes(cls: type[nn.Module]) -> set[str]:
    """The arguments of a layer of torch's or ours, apart from rates such as ``p``, ``eps`` and ``momentum``."""
    if not (is_ours(cls) or cls.__module__.startswith("torch.nn.")):
        return set()
    inits = [vars(base)["__init__"] for base in cls.__mro__[:-1] if "__init__" in vars(base)]
    arguments = [p for init in inits for p in inspect.signature(init).parameters.values()]
    return {p.name for p in arguments} - {p.name for p in arguments if isinstance(p.default, float)}


def is_generator(value: object) -> bool:
    """Whether ``value`` is a random generator of torch, NumPy or Python."""
    kind = type(value)
    is_named = kind.__name__ in ("Generator", "RandomState", "Random")
    return is_named and kind.__module__.split(".")[0] in ("torch", "numpy", "random")


def reachable(value: object) -> Iterator[tuple[Any, bool]]:
    """The modules, tensors and generators in ``value``, and whether each is in a closure, which no copy follows."""
    pending, seen = [(value, False)], {}
    while pending:
        value, enclosed = pending.pop()
        if isinstance(value, (nn.Module, Tensor)) or is_generator(value):
            yield value, enclosed
        elif not isinstance(value, _ATOMS) and (id(value), enclosed) not in seen:
            seen[id(value), enclosed] = value
            parts = _contents(value)
            if parts is None:
                slots = [v for v in vars(type(value)).values() if isinstance(v, types.MemberDescriptorType)]
                parts = [getattr(value, "__dict__", None), *[getattr(value, slot.__name__, None) for slot in slots]]
            pending += [(part, enclosed or isinstance(value, types.FunctionType)) for part in parts]


def difference(a: nn.Module, b: nn.Module, modes: bool = True) -> str | None:
    """The first difference in structure between two modules, or None. ``may_differ`` says what is not structure.

    With ``modes=False``, train or eval mode, ``requires_grad`` and the device may differ.
    """
    left, right = (dict(module.named_modules(remove_duplicate=False)) for module in (a, b))
    twins = counterparts(a, b)
    for path in left | right:
        where = f"{type_name(a)}.{path}" if path else type_name(a)
        if path not in left or path not in right:
            return f"only one has {where}"
        first, second = (_facts(nodes[path], modes) for nodes in (left, right))
        for name in first | second:
            if name not in first or name not in second:
                return f"only one has {name} in {where}"
            if not same(first[name], second[name], twins):
                mine, theirs = (_brief.repr(facts[name]) for facts in (first, second))
                also = "another " if mine == theirs else ""
                return f"{name} of {where} is {mine} in one and {also}{theirs} in the other"
    if list(left) != list(right):
        return "their submodules come in a different order"
    paths = sorted(dict(all_tensors(a)).keys() & dict(all_tensors(b)).keys())
    return None if _ties(a, paths) == _ties(b, paths) else "their weights are tied differently"


def counterparts(a: nn.Module, b: nn.Module) -> dict[Any, Any]:
    """For each node and tensor of ``a``, the one that ``b`` has at its path."""
    left, right = (dict([*m.named_modules(remove_duplicate=False), *all_tensors(m)]) for m in (a, b))
    return {part: right.get(path) for path, part in left.items()}


def interchangeable(a: object, b: object, twins: Twins) -> bool:
    """Whether one value can serve two members. It is ``same``, except that each generator equals only itself."""
    return same(a, b, twins, generators_differ=True)


def same(a: object, b: object, twins: Twins, generators_differ: bool = False) -> bool:
    """Whether two settings are equal, looking inside containers, closures and objects.

    A part of a module equals only its twin, whatever their weights are. Random generators count as equal.
    """
    pending, seen = [(a, b)], {}
    while pending:
        a, b = pending.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        seen[id(a), id(b)] = a, b  # held, so that their ids are not used again
        pairs = None if generators_differ and is_generator(a) else _to_compare(a, b, twins)
        if pairs is None:
            return False
        pending += pairs
    return True


def _to_compare(a: Any, b: Any, twins: Twins) -> list[tuple[Any, Any]] | None:
    """The pairs of parts on which the equality of two objects depends, or None if they plainly differ."""
    if isinstance(a, (nn.Module, Tensor)) and a in twins:
        equal = twins[a] is b
    elif isinstance(a, numbers.Number) and isinstance(b, numbers.Number):
        equal = a == b or (a != a and b != b)
    elif type(a) is not type(b) and not (isinstance(a, (list, tuple)) and isinstance(b, (list, tuple))):
        equal = False
    elif isinstance(a, Tensor):
        equal = (a.shape, a.dtype, a.is_meta) == (b.shape, b.dtype, b.is_meta)
        equal = equal and (a.is_meta or torch.allclose(a.to_dense(), b.to_dense().to(a.device), 0, 0, True))
    elif isinstance(a, types.CodeType):  # wherever it was written
        return [(getattr(a, name), getattr(b, name)) for name in ("co_code", "co_consts", "co_names", "co_argcount")]
    elif isinstance(a, (*_ATOMS, set, frozenset)) or is_generator(a):
        equal = is_generator(a) or a == b
    elif isinstance(a, Mapping):
        keys = {twins.get(key, key): key for key, _ in a.items()}  # an optimiser's state is keyed by parameter
        return [(a[own], b[key]) for key, own in keys.items()] if keys.keys() == set(b.keys()) else None
    else:
        left, right = _state(a), _state(b)
        return list(zip(left, right, strict=True)) if len(left) == len(right) else None
    return [] if equal else None


def _state(value: object) -> list[object]:
    """All that makes an object what it is: its contents, or else what ``deepcopy`` would build it from."""
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, types.FunctionType):
        named = [value.__globals__.get(name) for name in _global_names(value.__code__)]
        return [*named, *(_contents(value) or ())]
    parts = _contents(value)
    if parts is not None:
        return parts
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:
        recipe = ""
    return [id(value)] if isinstance(recipe, str) else [list(p) if isinstance(p, Iterator) else p for p in recipe]


def _facts(node: nn.Module, modes: bool) -> dict[str, object]:
    found: dict[str, object] = {
        "the class": member_type(node).__mro__[nn.utils.parametrize.is_parametrized(node)],
        "the ensemble shape": shape_of(node),
    }
    for name, tensor in own_tensors(node).items():
        if name in vars(node) and not (tensor.requires_grad and tensor.is_leaf):  # it may be a cache of any shape
            continue
        kind = "parameter" if name in node._parameters else "buffer" if name in node._buffers else "tensor"
        found[name] = (kind, list(tensor.shape), tensor.dtype, *((tensor.device,) if modes else ()))
        if modes and name in node._parameters:
            found[f"{name}.requires_grad"] = tensor.requires_grad
    fixed = {name: value for name, value in settings(node).items() if not may_differ(node, name, value)}
    return found | {name: value for name, value in _comparable(fixed).items() if modes or name != "training"}


def _comparable(state: dict[str, Any]) -> dict[str, Any]:
    """Attributes without bookkeeping, such as the serial numbers of hooks."""
    found = {name: value for name, value in state.items() if name != "_record"}
    found |= {name: list(value.values()) for name, value in found.items() if "hook" in name and isinstance(value, dict)}
    return found | ({"the members' hooks": _comparable(state["_record"])} if "_record" in state else {})


def _ties(module: nn.Module, paths: list[str]) -> list[str]:
    tensors = dict(all_tensors(module))
    first: dict[Tensor, str] = {}
    return [first.setdefault(tensors[path], path) for path in paths]


def _contents(value: object) -> list[object] | None:
    """What a container or a function holds. None for any other object."""
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if types.CellType() != cell]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *_globals(value)]
    return None


def _globals(function: types.FunctionType) -> list[object]:
    if is_ours(function) or (function.__module__ or "").startswith("torch."):
        return []
    values = [function.__globals__.get(name) for name in _global_names(function.__code__)]
    # Helpers in the same file are followed, and other libraries are not.
    return [v for v in values if not isinstance(v, types.FunctionType) or v.__module__ == function.__module__]


@functools.lru_cache(1024)
def _global_names(code: types.CodeType) -> list[str]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    return names + [name for c in code.co_consts if isinstance(c, types.CodeType) for name in _global_names(c)]


_brief = reprlib.Repr()
_brief.maxother = _brief.maxstring = 100
