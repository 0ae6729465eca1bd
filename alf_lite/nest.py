"""Nested lists, tuples, namedtuples and mappings.

Everything else, ``None`` included, is a leaf. Mappings flatten by sorted key and namedtuples by sorted
field name. That order fixes the columns of ``NestConcat``, and with them the meaning of saved weights.

>>> flatten({"b": 1, "a": (2, 3)})
[2, 3, 1]
"""

import copy
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from alf_lite.errors import InputError

__all__ = ["flatten", "get_field", "is_nested", "map_structure", "map_structure_up_to", "pack_sequence_as"]

Nest: TypeAlias = Any

# The containers without keys. They take a short cut, as every call of a network walks a few nests.
_PLAIN = (tuple, list)


def is_nested(value: Any) -> bool:
    """Whether ``value`` is a container rather than a leaf."""
    if type(value) is Tensor:
        return False
    return isinstance(value, (tuple, list, dict)) or (hasattr(value, "keys") and isinstance(value, Mapping))


def flatten(nest: Nest) -> list[Any]:
    """The leaves of ``nest``, in order."""
    if not is_nested(nest):
        return [nest]
    leaves: list[Any] = []
    for child in nest if type(nest) in _PLAIN else _children(nest):
        leaves += [child] if type(child) is Tensor else flatten(child)
    return leaves


def pack_sequence_as(nest: Nest, flat_seq: Iterable[Any]) -> Nest:
    """The inverse of ``flatten``: put the values ``flat_seq`` into the structure of ``nest``."""
    leaves, expected = list(flat_seq), len(flatten(nest))
    if len(leaves) != expected:
        raise InputError(f"expected {expected} values for the nest {describe(nest)}, got {len(leaves)}")
    leaves.reverse()
    return map_structure(lambda _: leaves.pop(), nest)


def map_structure(func: Callable[..., Any], *nests: Nest) -> Nest:
    """Call ``func`` on the corresponding leaves of nests of one structure. A list matches a tuple.

    >>> map_structure(max, {"a": 1, "b": [5]}, {"a": 2, "b": [4]})
    {'a': 2, 'b': [5]}
    """
    first = nests[0]
    if type(first) in _PLAIN and len(nests) == 1:
        return type(first)([map_structure(func, child) for child in first])
    if is_nested(first):
        return _rebuild(first, [map_structure(func, *group) for group in _zip(first, nests)])
    for other in nests[1:]:
        if is_nested(other):
            raise InputError(f"expected a single value, got the nest {describe(other)}")
    return func(*nests)


def map_children(func: Callable[..., Any], *nests: Nest) -> Nest:
    """Like ``map_structure``, but only one level deep."""
    return _rebuild(nests[0], [func(*group) for group in _zip(nests[0], nests)])


def map_structure_up_to(shallow_nest: Nest, func: Callable[..., Any], *nests: Nest) -> Nest:
    """Like ``map_structure``, but ``func`` gets whole sub-nests wherever ``shallow_nest`` has a leaf."""
    if not is_nested(shallow_nest):
        return func(*nests)
    groups = _zip(shallow_nest, (shallow_nest, *nests))
    return _rebuild(shallow_nest, [map_structure_up_to(first, func, *rest) for first, *rest in groups])


def get_field(nest: Nest, field: str | None) -> Nest:
    """The part of ``nest`` at a dotted path. An empty path is the nest itself.

    >>> get_field({"a": [{"b": 7}]}, "a.0.b")
    7
    """
    for part in field.split(".") if field else ():
        if type(nest) is dict and part in nest:
            nest = nest[part]
            continue
        children = dict(_named_children(nest)) if is_nested(nest) else {}
        if isinstance(nest, (tuple, list)):
            children |= {str(i - shift): child for i, child in enumerate(nest) for shift in (0, len(nest))}
        if part not in children:
            raise InputError(f"bad path {field!r}: there is no {part!r} in {describe(nest)}")
        nest = children[part]
    return nest


def paths(nest: Nest) -> list[str]:
    """The dotted path of each leaf, in the order of ``flatten``."""
    if not is_nested(nest):
        return [""]
    return [f"{key}.{rest}" if rest else key for key, child in _named_children(nest) for rest in paths(child)]


def describe(nest: Nest, blank: str = "") -> str:
    """A nest as text for a message, with shapes for tensors and specs, and ``blank`` or the type for the rest."""
    if not is_nested(nest):
        shaped = isinstance(getattr(nest, "dtype", None), torch.dtype) and hasattr(nest, "shape")
        return str(list(nest.shape)) if shaped else blank or type(nest).__name__
    if _keys(nest) is None:
        return "(" + ", ".join(describe(child, blank) for child in nest) + ")"
    return "{" + ", ".join(f"{key}: {describe(child, blank)}" for key, child in _named_children(nest)) + "}"


def _keys(nest: Nest) -> list[Any] | None:
    if isinstance(nest, (tuple, list)):
        return sorted(nest._fields) if hasattr(nest, "_fields") else None
    return sorted(nest.keys())


def _children(nest: Nest) -> Sequence[Nest]:
    keys = _keys(nest)
    if keys is None:
        return nest
    return [getattr(nest, key) if isinstance(nest, tuple) else nest[key] for key in keys]


def _named_children(nest: Nest) -> Iterable[tuple[str, Nest]]:
    return zip(map(str, _keys(nest) or range(len(_children(nest)))), _children(nest), strict=True)


def _zip(first: Nest, nests: Sequence[Nest]) -> Iterable[tuple[Nest, ...]]:
    keys = None if type(first) in _PLAIN else _keys(first)
    for other in nests[1:]:
        if keys is None and type(other) in _PLAIN and len(other) == len(first):
            continue
        if not is_nested(other) or _keys(other) != keys or (keys is None and len(other) != len(first)):
            raise InputError(f"expected a nest like {describe(first, blank='_')}, got {describe(other)}")
    return zip(*(nests if keys is None else [_children(nest) for nest in nests]), strict=True)


def _rebuild(like: Nest, children: list[Nest]) -> Nest:
    keys = None if type(like) in _PLAIN else _keys(like)
    if keys is None:
        return type(like)(children)
    values = dict(zip(keys, children, strict=True))
    if isinstance(like, tuple):
        return type(like)(*[values[name] for name in like._fields])  # type: ignore[attr-defined]
    if type(like) is dict or not isinstance(like, MutableMapping):
        return type(like)({key: values[key] for key in like})
    # The constructors of other mappings differ (a defaultdict's takes its factory first).
    result = copy.copy(like)
    for key, value in values.items():
        result[key] = value
    return result
