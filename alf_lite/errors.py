"""Errors that say where in a model they happened."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

T = TypeVar("T")


class InputError(ValueError):
    """A module got an input or a state that it cannot take. The message starts with the module's path."""

    where = ""

    def __str__(self) -> str:
        return f"{self.where}: {super().__str__()}" if self.where else super().__str__()


def type_name(module: nn.Module) -> str:
    """The class name of a plain module, or of an ensemble's members."""
    return module._get_name()


def label(root: nn.Module, module: nn.Module) -> str:
    """Name a module as ``Root.path (Type)``."""
    return _label(root, _path(root, module), type_name(module))


def locate(error: Exception, module: nn.Module) -> None:
    """Put ``module`` in front of the path of an error that is leaving it.

    Inner code raises briefly, and each enclosing module calls this. Errors that are not ours keep
    their type and message, and get the path as a note.
    """
    if torch.compiler.is_dynamo_compiling():  # the compiler cannot follow this, and the error comes again uncompiled
        return
    state = vars(error)
    child, tail, kind, old_note = state.get("_trail", (id(module), "", type_name(module), None))
    head = next((name for name, other in module.named_modules() if id(other) == child), "")
    path = ".".join(filter(None, (head, tail)))
    where = _label(module, path, kind)
    note = f"raised in {where}"
    state["_trail"] = (id(module), path, kind, note)
    if isinstance(error, InputError):
        error.where = where
    else:
        state["__notes__"] = [*(other for other in state.get("__notes__", ()) if other != old_note), note]


def as_python(value: object) -> object:
    """A tensor or an array as a number or a list, and anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def check_int(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    """Return ``value`` as an int, or raise an error that names the argument and its range."""
    rule = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer {rule}, got {value!r}")
    number = int(value)
    if number < minimum or (maximum is not None and number > maximum):
        raise ValueError(f"{name} must be an integer {rule}, got {number}")
    return number


def check_bool(name: str, value: object) -> bool:
    """Return ``value`` as a bool, or raise an error that names the argument. ``'False'`` would count as true."""
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def check_float(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Return ``value`` as a finite float, or raise an error that names the argument and its range."""
    rule = "" if minimum == -math.inf else f" of at least {minimum:g}"
    rule = rule if maximum == math.inf else f" from {minimum:g} to {maximum:g}"
    if isinstance(value, (bool, str)) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number{rule}, got {value!r}")
    if not (math.isfinite(value) and minimum <= value <= maximum):
        raise ValueError(f"{name} must be a finite number{rule}, got {value}")
    return float(value)


def check_choice(name: str, value: str, choices: Sequence[str]) -> str:
    """Return ``value``, or raise an error that names the argument and its choices."""
    if value not in choices:
        raise ValueError(f"{name} must be {', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}, got {value!r}")
    return value


def check_constructor(name: str, value: Callable[..., T]) -> Callable[..., T]:
    """Return a class or function that builds a part, or raise an error that names the argument."""
    if not callable(value) or isinstance(value, nn.Module):
        got = f"a {type_name(value)} that is built already" if isinstance(value, nn.Module) else repr(value)
        raise TypeError(f"{name} must be a class, or a function such as a functools.partial of one; got {got}")
    return value


def _path(root: nn.Module, module: nn.Module) -> str:
    return next((name for name, other in root.named_modules() if other is module), "")


def _label(root: nn.Module, path: str, kind: str) -> str:
    return f"{type_name(root)}.{path} ({kind})" if path else kind
