"""Looks inside the containers and helper objects that foreign code keeps, takes and returns."""

import contextlib
import copy
import functools
import sys
import traceback
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from alf_lite.core.guards import Guard
from alf_lite.core.values import SCALARS, batch_of, is_tensor_dict, with_entries
from alf_lite.foreign.operators import Unbatchable
from alf_lite.specs import TensorSpec

ATOMS = (*SCALARS, torch.Size, type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, TensorSpec)
"""Values that hold no state of a member's."""
_FROZEN = (tuple, types.MethodType, functools.partial)


class Differing:
    """Under vmap, stands for a value that differs between the members. Any use of it calls for the loop."""

    __slots__ = ("by_member",)
    by_member: tuple[Any, ...]

    def __init__(self, values: tuple[Any, ...]) -> None:
        object.__setattr__(self, "by_member", values)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unbatchable("it reads a value that differs between the members")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """``isinstance`` reads this, and only the library's own code may get an answer."""
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
        return Differing if next(name for name in callers if name != "abc").startswith("alf_lite.") else self._refuse()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __repr__ = __array__ = __setattr__ = _refuse
    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __format__ = __float__ = __index__ = __call__ = _refuse
    __lt__ = __gt__ = __le__ = __ge__ = __mul__ = __rmul__ = __add__ = __radd__ = __iter__ = __getitem__ = _refuse


def is_array(value: object) -> bool:
    """Whether ``value`` is a NumPy array."""
    return isinstance(value, np.ndarray)


def has_hidden_state(value: object) -> bool:
    """Whether ``value`` may change in a way that cannot be seen, as ``itertools.count()`` does."""
    return isinstance(value, bytearray) or (
        type(value).__module__ in ("itertools", "builtins") and isinstance(value, Iterator)
    )


def contents(value: Any) -> dict[Any, Any] | None:
    """What a container or an ordinary object holds, by key. None for anything else."""
    if isinstance(value, (*ATOMS, Tensor, nn.Module, Differing)):
        return None
    if isinstance(value, (list, tuple, deque, set)):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping) or is_tensor_dict(value):
        return {key: value[key] for key in list(value.keys())}
    if isinstance(value, types.MethodType):
        return {"self": value.__self__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    kind: Any = type(value)
    if not _is_ordinary(kind):
        return None
    slots = {name: getattr(value, name) for name in _slots(kind) if hasattr(value, name)}
    state = slots | getattr(value, "__dict__", {})
    return {name: part for name, part in state.items() if not isinstance(part, weakref.ref)}


def fill(target: Any, parts: dict[Any, Any]) -> None:
    """Give a container or an object these contents, in place."""
    old = contents(target) or {}
    if isinstance(target, (list, deque, set)):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(parts.values())
        return
    is_mapping = isinstance(target, MutableMapping)
    for key in old.keys() - parts.keys():
        target.__delitem__(key) if is_mapping else object.__delattr__(target, key)
    for key, part in parts.items():
        if old.get(key, old) is not part:
            target.__setitem__(key, part) if is_mapping else object.__setattr__(target, key, part)


def walk(value: Any) -> Iterator[Any]:
    """``value`` and everything inside it, each once."""
    pending, seen = [value], {}
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            yield value
            pending += (contents(value) or {}).values()


class Copier:
    """Copies containers and objects, with ``convert(*leaves)`` in place of each leaf. Ties and cycles are kept.

    Given several values of one structure it makes one, and ``convert`` gets their corresponding leaves.
    Instances of ``whole`` count as leaves.
    """

    def __init__(self, convert: Callable[..., Any], whole: tuple[type, ...] = ()) -> None:
        self.convert, self.whole = convert, whole
        self.copies: dict[tuple[int, ...], Any] = {}
        self.sources: dict[int, tuple[Any, ...]] = {}
        """What each copy was made from, by the id of the copy."""

    def __call__(self, *values: Any) -> Any:
        if len(values) == 1 and isinstance(values[0], SCALARS):
            return values[0]
        key = tuple(map(id, values))
        return self.copies[key] if key in self.copies else self._copy(values)

    def _copy(self, values: tuple[Any, ...]) -> Any:
        first = values[0]
        tables = [contents(v) if type(v) is type(first) and not isinstance(v, self.whole) else None for v in values]
        old = tables[0]
        if old is None or any(table is None or table.keys() != old.keys() for table in tables):
            return self._keep(values, self.convert(*values))
        is_frozen = isinstance(first, _FROZEN) or is_tensor_dict(first)
        result = first if is_frozen else self._keep(values, shallow_copy(first))
        new = {key: self(*[table[key] for table in tables if table]) for key in old}
        if is_tensor_dict(first):
            size = self.convert(*map(batch_of, values)).shape if first.batch_size else first.batch_size
            return self._keep(values, with_entries(first, new, size))
        if is_frozen:
            return self._keep(values, first if all(new[key] is old[key] for key in old) else _rebuilt(first, new))
        if result is not first:
            fill(result, new)
        return result

    def _keep(self, values: tuple[Any, ...], result: Any) -> Any:
        self.copies[tuple(map(id, values))] = result
        self.sources[id(result)] = values  # which also keeps their ids from being used again
        return result


class Snapshot:
    """Tells whether anything inside a value has been replaced, or an array in it has been written into."""

    def __init__(self, value: Any) -> None:
        self.parts = list(walk(value))
        self.tensors = [part for part in self.parts if isinstance(part, Tensor)]
        self.arrays = [(part, part.tobytes()) for part in self.parts if is_array(part)]
        self.is_certain = not any(map(has_hidden_state, self.parts))
        self.guard = Guard([_Contents.of(p) for p in self.parts if not isinstance(p, _FROZEN) and _opens(p)])

    def holds(self) -> bool:
        """Whether nothing has changed."""
        return self.is_certain and self.guard.holds() and all(array.tobytes() == old for array, old in self.arrays)


class _Contents:
    """The current contents of an object, as a collection."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @staticmethod
    def of(value: Any) -> Any:
        """The same by a built-in collection, which is much faster, if there is one."""
        if isinstance(value, (list, deque, set)):
            return value
        if isinstance(value, dict):
            return value.values()
        kind: Any = type(value)
        is_simple = not (isinstance(value, MutableMapping) or _slots(kind)) and hasattr(value, "__dict__")
        return vars(value).values() if is_simple else _Contents(value)

    def __iter__(self) -> Iterator[Any]:
        return iter((contents(self.value) or {}).values())

    def __bool__(self) -> bool:
        return bool(contents(self.value))


def _opens(value: Any) -> bool:
    return contents(value) is not None


def shallow_copy(value: Any) -> Any:
    """``copy.copy``, where that is allowed."""
    with contextlib.suppress(TypeError, RuntimeError):  # it forbids copies, so it stays one object
        return copy.copy(value)
    return value


def _rebuilt(like: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(like, types.MethodType):
        return types.MethodType(like.__func__, parts["self"])
    if isinstance(like, functools.partial):
        return type(like)(parts["func"], *parts["args"], **parts["keywords"])
    return type(like)(*parts.values()) if hasattr(like, "_fields") else type(like)(list(parts.values()))


@functools.lru_cache(1024)
def _is_ordinary(kind: type) -> bool:
    """Not one of Python's own types, such as a logger or a queue, nor one that owns a resource or hides its state."""
    if kind.__name__ in ("SimpleNamespace", "Namespace"):
        return True
    home = (kind.__module__ or "").split(".")[0]
    is_python = bool(kind.__dictoffset__ or hasattr(kind, "__slots__"))
    return is_python and home not in sys.stdlib_module_names and home != "numpy" and not hasattr(kind, "__del__")


@functools.lru_cache(1024)
def _slots(kind: type) -> list[str]:
    fields = [field for base in kind.__mro__ for field in vars(base).values()]
    return [f.__name__ for f in fields if isinstance(f, types.MemberDescriptorType) and not f.__name__.startswith("__")]
