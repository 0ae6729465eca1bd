"""Classes and functions that build one member, and how an ensemble remembers them."""

import contextlib
import dataclasses
import functools
import inspect
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from alf_lite.core.graph import all_tensors
from alf_lite.core.record import describe, uncompiled
from alf_lite.errors import as_python, check_int, type_name

BINDERS: list[Callable[[Callable[..., object]], Callable[..., object]]] = []
"""Each ties a function to global settings as they are now, for calling it later. ``config`` adds one for gin's."""


class NotAModuleError(TypeError):
    """What was taken for a constructor did not build a module."""


class Separate:
    """Refuses a constructor that gives several members the same module or weights, which they cannot go on sharing."""

    def __init__(self) -> None:
        self.seen: WeakValueDictionary[int, nn.Module | Tensor] = WeakValueDictionary()

    def __call__(self, module: nn.Module) -> nn.Module:
        stateful = [(path, node) for path, node in module.named_modules() if list(node.buffers(recurse=False))]
        weights = [(path, t) for path, t in all_tensors(module) if isinstance(t, nn.Parameter) or t.requires_grad]
        parts: list[tuple[str, nn.Module | Tensor]] = [*weights, *stateful]
        for path, part in parts:
            if id(part) in self.seen:
                raise ValueError(
                    f"the constructor gave two members the same {type_name(module)}{'.' * bool(path)}{path}, but "
                    "members share no weights. Build that part inside the constructor, or give each a copy with "
                    "copy.deepcopy. To share a trunk, put it and layers.Replicate in front of the ensemble"
                )
        self.seen.update({id(part): part for _, part in parts})
        return module


@dataclasses.dataclass(eq=False)
class Remembered:
    """A constructor or an ``init``, kept for later resets. It never stops an ensemble from being pickled or loaded."""

    function: Callable[..., object] | None
    pickled: bytes | None = None
    loss: str = ""
    """Why the function is not here, as the end of a sentence about it."""
    separate: Separate = dataclasses.field(default_factory=Separate)

    @classmethod
    def of(cls, function: Callable[..., object]) -> "Remembered":
        """``function`` with the global settings that are in force."""
        return cls(functools.reduce(lambda inner, bind: bind(inner), BINDERS, function))

    def get(self) -> Callable[..., object] | None:
        """The function, or None if it is lost."""
        if self.function is None and self.pickled is not None:
            try:
                self.function = pickle.loads(self.pickled)
            except Exception as error:
                self.loss = f"could not be unpickled ({error})"
        return self.function

    def __call__(self, *args: object) -> object:
        function = self.get()
        if function is None:
            raise ValueError(f"the function {self.loss}")
        return function(*args)

    def __deepcopy__(self, memo: object) -> "Remembered":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        if self in _being_pickled.get():  # as when the constructor is a method of the object that holds the ensemble
            raise pickle.PicklingError("it refers to the ensemble")
        token = _being_pickled.set((*_being_pickled.get(), self))
        try:
            return Remembered, (None, pickle.dumps(self.function) if self.function else self.pickled, self.loss)
        except Exception as error:
            return Remembered, (None, None, f"could not be pickled ({error})")
        finally:
            _being_pickled.reset(token)


_being_pickled: ContextVar[tuple[Remembered, ...]] = ContextVar("being_pickled", default=())


def is_constructor(value: object) -> bool:
    """Whether ``value`` is a module's class, a partial of one, or a function that needs no input."""
    target = value.func if isinstance(value, functools.partial) else value
    if isinstance(target, (type, nn.Module)):
        return isinstance(target, type) and issubclass(target, nn.Module)
    signature = _signature(value)
    if signature is None or any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values()):
        return False
    return _needs_nothing(signature)


def may_be_constructor(value: object) -> bool:
    """Whether only a call can tell if ``value`` needs an input, as with ``*args`` or a decorator that adds some."""
    return not isinstance(value, (type, nn.Module)) and _needs_nothing(_signature(value, follow_wrapped=False))


def needs_input(function: object, error: Exception) -> bool:
    """Whether this error, from calling a function without arguments, shows that it is a function of an input."""
    if isinstance(error, NotAModuleError):
        return takes_input(function)
    if _needs_nothing(_signature(function)):
        return not is_constructor(function)  # it has *args, and may fail in any way when they are empty
    return isinstance(error, TypeError) and not is_constructor(function)


def takes_input(value: object) -> bool:
    """Whether ``value`` is a function that can be given an argument."""
    signature = _signature(value)
    return not isinstance(value, type) and (signature is None or bool(signature.parameters))


def check_seeds(seeds: Sequence[int] | Tensor | None, n: int) -> list[int | None]:
    """A seed for each member, or None for each."""
    if seeds is None:
        return [None] * n
    values = as_python(seeds)
    if not isinstance(values, (list, tuple, range)):
        raise TypeError(f"seeds must be a list with an integer for each member, such as range({n}); got {seeds!r}")
    if len(values) != n:
        raise ValueError(f"seeds has {len(values)} values for {n} members")
    return [check_int("each seed", seed, -(2**63), 2**64 - 1) for seed in values]


def construct(constructor: Callable[[], object]) -> nn.Module:
    """Call a constructor, and check that it gives a module."""
    module = constructor()
    if not isinstance(module, nn.Module):
        raise NotAModuleError(f"a constructor must return an nn.Module, but this one returned {describe(module)}")
    return uncompiled(module)


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """A context that starts from ``torch.manual_seed(seed)`` and then puts the generators back. None does neither."""
    accelerator = torch.accelerator.current_accelerator()
    devices = range(torch.accelerator.device_count() if seed is not None else 0)
    with torch.random.fork_rng(devices, seed is not None, device_type=accelerator.type if accelerator else "cuda"):
        if seed is not None:
            torch.manual_seed(seed)
        yield


def _signature(value: Any, follow_wrapped: bool = True) -> inspect.Signature | None:
    try:
        return inspect.signature(value, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):  # not callable, or written in C
        return None


def _needs_nothing(signature: inspect.Signature | None) -> bool:
    """Whether a call without arguments fits."""
    optional = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return signature is not None and all(
        p.default is not p.empty or p.kind in optional for p in signature.parameters.values()
    )
