"""The parameters of a configurable, and whether a value from a gin file has the type that one is annotated with."""

import inspect
import types
import typing
from collections.abc import Callable
from typing import Any

import gin
from torch import nn

from alf_lite.config import internals
from alf_lite.config.internals import MACRO, Call

_C_KEYWORDS: dict[str, dict[str, type]] = {
    "celu": {"alpha": float},
    "clamp": {"min": float, "max": float},
    "elu": {"alpha": float},
    "gelu": {"approximate": str},
    "hardtanh": {"min_val": float, "max_val": float},
    "leaky_relu": {"negative_slope": float},
    "log_softmax": {"dim": int},
    "softmax": {"dim": int},
    "softplus": {"beta": float, "threshold": float},
}
"""The keywords of torch's functions that are written in C, and so have no signature."""


def annotations(function: Callable[..., object]) -> dict[str, object]:
    """The type of each named parameter: its annotation, or else the type of its default. ``"**"`` is any other."""
    if inspect.isbuiltin(function) and (function.__module__ or "").startswith("torch"):
        return {"input": Any, **_C_KEYWORDS.get(function.__name__.rstrip("_"), {})}
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a class written in C
        return {"**": Any}
    found: dict[str, object] = {}
    for p in parameters:
        if p.kind is p.VAR_KEYWORD:
            base = getattr(function, "__base__", None)  # nn.LSTM and nn.GRU pass them on to it
            found = (annotations(base) if base is nn.RNNBase else {"**": Any}) | found
        elif p.kind is not p.VAR_POSITIONAL:
            found[p.name] = type(p.default) if p.annotation is p.empty else p.annotation
    return found


def mismatch(value: object, annotation: object) -> str | None:
    """What a flag or a number should have been, or None if it is fine.

    Python would take ``'False'`` as true and ``True`` as 1. Constructors refuse other wrong types by themselves.
    """
    value, options = _resolved(value), _options(annotation)
    if value is None or Any in options or object in options or getattr(value, "evaluate", False):
        return None
    if isinstance(value, (list, tuple)):
        generics = [option for option in options if typing.get_origin(option) not in (None, typing.Literal)]
        parts = tuple(part for option in generics for part in typing.get_args(option) if part is not ...)
        if generics or list in options or tuple in options:
            return next(filter(None, (mismatch(item, parts) for item in value)), None)
    if str in options and isinstance(value, str):
        return None
    if not isinstance(value, (int, float, str, list, tuple, dict)) and set(options) - {bool, int, float, type(None)}:
        return None
    fits = {"True or False": value in (True, False)} if bool in options else {}
    if float in options or int in options:
        fits["a number"] = type(value) is not bool and hasattr(value, "real")
    return f"{' or '.join(fits)}, not {value!r}" if fits and not any(fits.values()) else None


def _options(annotation: object) -> list[object]:
    """The alternatives of a union, or of a tuple of annotations."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    parts = typing.get_args(annotation) if is_union else annotation
    if isinstance(parts, (tuple, list)):
        return [option for part in parts for option in _options(part)]
    return [annotation]


def _resolved(value: object) -> object:
    """The value of a macro or a constant, and anything else as it is."""
    seen = set()
    while isinstance(value, gin.config.ConfigurableReference) and value.config_key not in seen:
        call = Call(*value.config_key)
        seen.add(call)
        if call.selector == "gin.constant":
            return gin.query_parameter(call.scope)
        if call.selector == MACRO:
            value = internals.value_of(internals.keys_in_effect(call)["value"])
    return value
