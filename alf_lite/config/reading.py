"""Reads gin files, and says in which file and on which line something is wrong."""

import contextlib
import io
import os
import re
import tokenize
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import gin
from gin import config_parser

from alf_lite.config import internals
from alf_lite.config.freezing import Reference
from alf_lite.config.internals import MACRO, Call, Key
from alf_lite.config.messages import plain_message, suggestion, syntax_problem
from alf_lite.config.parameters import annotations, mismatch

Files: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None
Bindings: TypeAlias = str | Iterable[str] | None
Origins: TypeAlias = dict[Key, str]
"""For each binding, the ``file:line`` that set it last."""

_LOADED: Origins = {}
MAX_BYTES = 10_000_000
_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
"""The folder of the configs that come with the library: inside an installed package, and beside it in a checkout."""


class ConfigError(ValueError):
    """A gin file or binding is wrong. The message starts with the file and line, where there is one."""


def load_config(files: Files, bindings: Bindings = ()) -> None:
    """Add the bindings of gin files to gin's state, for a script that has configurables of its own.

    A gin file can import modules, so load only files that you would run as code. After a ``ConfigError``,
    the bindings are as they were.

    Args:
        files: A path or a list of them. The name of a shipped config also serves. Later files override earlier ones.
        bindings: A statement such as ``"ensemble.n = 3"``, or a list of them. They override the files.

    >>> from alf_lite.layers import FC
    >>> load_config([], ["FC.output_size = 2"])
    >>> FC(4).weight.shape
    torch.Size([2, 4])
    >>> gin.clear_config()
    """
    restore = internals.snapshot()
    try:
        _LOADED.update(read(files, bindings, loaded()))
    except BaseException:
        restore()
        raise


def loaded() -> Origins:
    """The origins of what ``load_config`` has bound and is still bound."""
    return {key: _LOADED[key] for key in internals.bound_keys() if key in _LOADED}


def read(files: Files, bindings: Bindings, origins: Origins) -> Origins:
    """Bind what the files and bindings say, add it to ``origins``, and check the macros and types in all of that."""
    for name in [files] if isinstance(files, (str, os.PathLike)) else files or ():
        _read_file(_find(name, []), origins, ())
    for binding in [bindings] if isinstance(bindings, str) else bindings or ():
        if not isinstance(binding, str):
            raise TypeError(f"each binding must be a string such as 'ensemble.n = 3', got {binding!r}")
        _read_text(binding, None, origins, ())
    _check_macros(origins)
    _check_types(origins)
    return origins


def _find(name: str | os.PathLike[str], first: list[Path]) -> Path:
    path = Path(name).expanduser()
    folders = [*first, *map(Path, internals.search_path()), SHIPPED]
    for folder in folders:
        if os.path.exists(folder / path) and not (folder / path).is_dir():
            return folder / path
    nearby = [str(path.parent / other.name) for folder in folders for other in (folder / path).parent.glob("*.gin")]
    raise ConfigError(f"cannot find the gin file {name}" + suggestion(str(path), nearby))


def _read_file(path: Path, origins: Origins, parents: tuple[Path, ...]) -> None:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{path}: a gin file may be at most {MAX_BYTES // 10**6} MB, and this one is larger")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
    _read_text(text, path, origins, (*parents, path))


def _read_text(text: str, path: Path | None, origins: Origins, parents: tuple[Path, ...]) -> None:
    text = io.StringIO(text, newline=None).read()
    lines = text.split("\n")

    def place(line: int) -> str:
        return f"{path}:{line}" if path else f"binding {lines[line - 1].strip()!r}"

    with internals.file_imports() as run_import:
        for statement in _statements(text, place):
            where = place(statement.location.line_num)
            if isinstance(statement, config_parser.IncludeStatement):
                with _at(where):
                    included = _find(statement.filename, [path.parent] if path else [])
                    if any(included.samefile(parent) for parent in parents):
                        raise ConfigError("the includes form a cycle: " + " -> ".join(map(str, (*parents, included))))
                _read_file(included, origins, parents)
                continue
            with _at(where):
                if isinstance(statement, config_parser.ImportStatement):
                    run_import(statement)
                elif isinstance(statement, config_parser.BlockDeclaration):
                    _configurable(statement.selector)
                else:
                    origins[_bind(statement)] = where


@contextlib.contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ConfigError(f"{where}: {plain_message(error)}") from error


class _References(gin.config.ParserDelegate):
    def configurable_reference(self, scoped_selector: str, evaluate: bool) -> Reference:
        _configurable(scoped_selector.rpartition("/")[2])
        return Reference(scoped_selector, evaluate)


def _statements(text: str, place: Callable[[int], str]) -> Iterator[Any]:
    try:
        yield from (parser := internals.Parser(text, _References()))
    except (SyntaxError, tokenize.TokenError) as error:
        line, problem = syntax_problem(text, error)
        raise ConfigError(f"{place(line)}: {problem}") from None
    except Exception as error:
        found = re.search(r"\n  In .* line (\d+)\n", str(error))  # gin gives a reference's line in no other way
        line = int(found[1]) if found else parser.current_token.start[0]
        raise ConfigError(f"{place(line)}: {plain_message(error)}") from None


def _configurable(name: str) -> gin.config.Configurable:
    try:
        found = internals.look_up(name)
    except KeyError:
        raise ConfigError(f"{name} is ambiguous; write one of {', '.join(internals.selectors(name))}") from None
    if found is None:
        names = [".".join(selector.split(".")[-1 - name.count(".") :]) for selector in internals.selectors()]
        namesakes = internals.selectors(name.split(".")[-1])
        advice = f"; did you mean {' or '.join(namesakes)}?" if namesakes else suggestion(name, names)
        raise ConfigError(f"unknown name {name}" + (advice or "; import the module that registers it with gin"))
    return found


def _bind(statement: config_parser.BindingStatement) -> Key:
    scope, name, parameter, value, _ = statement
    if not parameter:
        key = Key(Call("/".join(filter(None, (scope, name))), MACRO), "value")
        name = MACRO
    else:
        found = _configurable(name)
        key = Key(Call(scope, found.selector), parameter)
        known = [name for name in found.allowlist or annotations(found.wrapped) if name != "self"]
        if parameter not in known and "**" not in known:
            advice = suggestion(parameter, known) or f"; it has {', '.join(known) or 'none'}"
            raise ConfigError(f"{name} has no parameter {parameter}{advice}")
    gin.bind_parameter((key.call.scope, name, key.parameter), value)
    return key


def _check_types(origins: Origins) -> None:
    for key, where in origins.items():
        if key.call.selector.startswith(("alf_lite.", "torch.")):
            annotation = annotations(_configurable(key.call.selector).wrapped).get(key.parameter, Any)
            if problem := mismatch(internals.value_of(key), annotation):
                raise ConfigError(f"{where}: {key} takes {problem}")


def _check_macros(origins: Origins) -> None:
    for key, where in origins.items():
        for call in internals.references(key):
            if call == ("gin.REQUIRED", "gin.constant"):
                raise ConfigError(f"{where}: {key} is %gin.REQUIRED, and nothing gives it a value")
            if call.selector == MACRO and not internals.keys_in_effect(call):
                advice = suggestion(f"%{call}", [f"%{other}" for other in origins if other.call.selector == MACRO])
                if call.scope.startswith("torch."):
                    advice = "; write a dtype as its name, such as 'int64'"
                raise ConfigError(f"{where}: the macro %{call} is not defined{advice}")
