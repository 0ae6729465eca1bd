"""Holds the bindings under which an ensemble's constructor first ran, so that later members get the same ones."""

import contextlib
import functools
import importlib
import io
import pickle
from collections.abc import Callable
from typing import Any

import gin

from alf_lite.config import internals
from alf_lite.config.freezing import Reference


class Configured(functools.partial[object]):
    """A function that runs under fixed bindings and a fixed scope, whatever gin's state is by then."""

    @classmethod
    def now(cls, function: Callable[..., object]) -> "Configured":
        """``function`` with the bindings and the scope that are in force."""
        return cls(_call, internals.bindings(), gin.current_scope(), function)

    def __reduce__(self) -> tuple[object, ...]:
        file = io.BytesIO()
        _Pickler(file, self.args[0]).dump(self.args)
        return _load, (file.getvalue(),)


class _Pickler(pickle.Pickler):
    """Pickles gin's references, and the wrappers that they stand for, by their names in gin."""

    def __init__(self, file: io.BytesIO, bindings: internals.Table) -> None:
        super().__init__(file)
        self.wrappers = {id(each.scoped_configurable_fn): each for each in gin.config.iterate_references(bindings)}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, gin.config.ConfigurableReference):
            return _reference, (value.configurable.wrapped.__module__, value.scoped_selector, value.evaluate)
        if id(value) in self.wrappers:
            return getattr, (self.wrappers[id(value)], "scoped_configurable_fn")
        return NotImplemented


def _call(bindings: internals.Table, scope: list[str], function: Callable[..., object], *args: object) -> object:
    is_idle = not bindings and not internals.is_configured()  # so a program without gin never has its state touched
    with contextlib.nullcontext() if is_idle else internals.replaced(bindings), gin.config_scope(scope):
        return function(*args)


def _load(data: bytes) -> Configured:
    return Configured(_call, *pickle.loads(data))


def _reference(module: str, name: str, evaluate: bool) -> Reference:
    importlib.import_module(module)  # which registers it
    return Reference(name, evaluate)
