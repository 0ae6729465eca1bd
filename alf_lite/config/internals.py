"""All that we need from gin beyond its public interface. Written against gin-config 0.5."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import gin
from gin import config as core
from gin import config_parser

MACRO = "gin.macro"
Table: TypeAlias = dict[tuple[str, str], dict[str, object]]
"""For each scope and configurable, the values of its parameters."""


class Call(NamedTuple):
    """A configurable, by its full name, in a scope such as ``"a/b"``."""

    scope: str
    selector: str

    def __str__(self) -> str:
        if self.selector == MACRO:
            return self.scope
        return "/".join(filter(None, (self.scope, core._REGISTRY.minimal_selector(self.selector))))


class Key(NamedTuple):
    """The left side of a binding."""

    call: Call
    parameter: str

    def __str__(self) -> str:
        return str(self.call) if self.call.selector == MACRO else f"{self.call}.{self.parameter}"


class Parser(config_parser.ConfigParser):
    """gin's parser, which would otherwise read ``-%LIMIT`` as ``%LIMIT``."""

    def _maybe_parse_basic_type(self) -> tuple[bool, object]:
        negated = self.current_token.string == "-"
        found, value = super()._maybe_parse_basic_type()
        if negated and not found:
            self._raise_syntax_error("gin has no arithmetic, so a minus sign must be followed by a number")
        return found, value


def bindings() -> Table:
    """A copy of all the bindings, with their references not yet evaluated."""
    return {call: dict(values) for call, values in core._CONFIG.items()}


def is_configured() -> bool:
    """Whether anything is bound."""
    return bool(core._CONFIG)


def bound_keys() -> list[Key]:
    """The left side of every binding."""
    return [Key(Call(*call), parameter) for call, values in core._CONFIG.items() for parameter in values]


def value_of(key: Key) -> object:
    """What is bound to ``key``, with its references not yet evaluated."""
    return core._CONFIG[key.call][key.parameter]


def references(key: Key) -> list[Call]:
    """What each ``@name`` and ``%name`` in the value of ``key`` refers to."""
    return [Call(*reference.config_key) for reference in core.iterate_references(value_of(key))]


def keys_in_effect(call: Call) -> dict[str, Key]:
    """The binding that each parameter gets in ``call``: that of the longest leading part of its scope."""
    parts = call.scope.split("/")
    outer = [Call("/".join(parts[:end]), call.selector) for end in range(len(parts) + 1)]
    return {name: Key(owner, name) for owner in outer for name in core._CONFIG.get(owner, ())}


def used_parameters() -> dict[Call, dict[str, object]]:
    """The calls so far, each with the parameters that its caller left to gin."""
    return {Call(*call): values for call, values in core._OPERATIVE_CONFIG.items()}


def mark_used(call: Call, values: dict[str, object]) -> None:
    """Enter bindings in the operative config, as a call would."""
    with core._OPERATIVE_CONFIG_LOCK:
        core._OPERATIVE_CONFIG.setdefault(call, {}).update(values)


def look_up(name: str) -> core.Configurable | None:
    """gin's record of the configurable that ``name`` means in the file being read, or None."""
    return core._parse_context().get_configurable(name)


def selectors(ending: str = "") -> list[str]:
    """The full name of every configurable, or of those that ``ending`` is short for."""
    return [selector for selector, _ in core._REGISTRY.items() if not ending or selector.endswith(f".{ending}")]


def add_alias(alias: str, selector: str) -> None:
    """Let exactly ``alias`` mean the configurable ``selector``, without making any other name ambiguous."""
    core._REGISTRY._selector_map[alias] = core._REGISTRY[selector]


def search_path() -> list[str]:
    """The working directory, then the folders given to ``gin.add_config_file_search_path``."""
    return list(core._LOCATION_PREFIXES)


def unwrap(value: object) -> tuple[Callable[..., object], Call] | None:
    """For gin's wrapper of a function: that function, and the call that the wrapper would make now."""
    if not (inspect.isfunction(value) and value.__globals__ is vars(core)):
        return None
    inside = inspect.getclosurevars(value).nonlocals
    if "scope_components" in inside:
        with gin.config_scope(inside["scope_components"]):
            return unwrap(inside["fn_or_cls"])
    return (inside["fn_or_cls"], Call(gin.current_scope_str(), inside["selector"])) if "selector" in inside else None


def failed_calls(error: BaseException) -> list[Call]:
    """The calls of configurables that ``error`` passed through, innermost first."""
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_globals is vars(core)]
    return [Call(names["scope_str"], names["selector"]) for names in reversed(frames) if "scope_str" in names]


@contextlib.contextmanager
def file_imports() -> Iterator[Callable[[config_parser.ImportStatement], None]]:
    """The context for reading one file. It gives the function that runs an import statement."""
    with core._parse_scope() as context:
        yield context.process_import
        core._IMPORTS.update(context.imports)


def snapshot() -> Callable[[], None]:
    """A function that puts gin's bindings, and its record of their use, back as they are now."""
    tables = [(t, {call: dict(values) for call, values in t.items()}) for t in (core._CONFIG, core._OPERATIVE_CONFIG)]
    tables += [(table, table.copy()) for table in (core._SINGLETONS, core._IMPORTS)]
    locked = gin.config_is_locked()

    def restore() -> None:
        for table, content in tables:
            table.clear()
            table.update(content)
        core._set_config_is_locked(locked)

    return restore


@contextlib.contextmanager
def replaced(table: Table) -> Iterator[None]:
    """A context in which gin has only these bindings and no scope. Afterwards its state is as it was."""
    restore = snapshot()
    try:
        gin.clear_config()
        core._CONFIG.update(table)
        with gin.config_scope(None):
            yield
    finally:
        restore()
