"""Finds the global objects that some code names, without running it."""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from alf_lite.core.comparison import is_generator

_DEPTH = 3


def mentions(code: Any) -> tuple[Any, ...]:
    """The random generators and ``autograd.Function`` classes that a class or function names, or its helpers do."""
    found: dict[int, Any] = {}
    level = [code]
    for _ in range(_DEPTH):
        level = list({id(v): v for each in level for v in _named(each) if id(v) not in found}.values())
        found |= {id(value): value for value in level}
    return tuple(v for v in (code, *found.values()) if is_generator(v) or is_function_class(v))


mentions_of_class: Callable[[type], tuple[Any, ...]] = functools.lru_cache(1024)(mentions)


def _names_in_method(cls: type, method: str) -> set[str]:
    """``names_in`` for a method, which may call the class's other methods."""
    function = inspect.unwrap(getattr(cls, method, None))  # type: ignore[arg-type]
    is_users = isinstance(function, types.FunctionType) and _is_users(function)
    return names_in(function.__code__, function.__globals__, cls) if is_users else set()


names_in_method: Callable[[type, str], set[str]] = functools.lru_cache(4096)(_names_in_method)


def names_in(code: types.CodeType, scope: dict[str, Any], cls: type = object) -> set[str]:
    """The names that some code uses, with those of the users' functions that it names."""
    names: set[str] = set()
    level = [(code, scope)]
    for _ in range(_DEPTH):
        new = [(name, scope) for code, scope in level for name in _names(code) - names]
        names.update(name for name, _ in new)
        named = [found for name, scope in new for found in (scope.get(name), inspect.getattr_static(cls, name, None))]
        functions = [inspect.unwrap(found) for found in named if type(found) is types.FunctionType]
        level = [(f.__code__, f.__globals__) for f in functions if hasattr(f, "__code__") and _is_users(f)]
    return names


def is_users_module(name: str) -> bool:
    """Whether the module of this name is none of Python's, torch's, NumPy's or ours."""
    home = name.split(".")[0]
    return home not in ("torch", "alf_lite", "numpy") and home not in sys.stdlib_module_names


def is_function_class(value: Any) -> bool:
    """Whether ``value`` is somebody's subclass of ``autograd.Function``."""
    return isinstance(value, type) and issubclass(value, torch.autograd.Function) and _is_users(value)


def _named(value: Any) -> Iterator[Any]:
    if isinstance(value, type):
        for base in filter(_is_users, value.__mro__):
            for field in vars(base).values():
                yield field
                yield from _named(field) if not isinstance(field, type) else ()
    elif isinstance(value, (staticmethod, classmethod, types.MethodType)):
        yield from _named(value.__func__)
    elif isinstance(value, types.FunctionType):
        yield from (cell.cell_contents for cell in value.__closure__ or () if types.CellType() != cell)
        names = _names(value.__code__) if _is_users(value) else set()
        for named in (value.__globals__[name] for name in names & value.__globals__.keys()):
            yield named
            if isinstance(named, types.ModuleType):
                yield from (vars(named)[name] for name in names & vars(named).keys())


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> set[str]:
    deletes = {"delattr"} if dis.opmap["DELETE_ATTR"] in code.co_code[::2] else set()
    return deletes.union(
        code.co_names, *[_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)]
    )


def _is_users(definition: Any) -> bool:
    return is_users_module(definition.__module__ or "")
