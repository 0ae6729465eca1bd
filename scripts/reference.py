"""Writes docs/api.md from the docstrings. Run it with .venv/bin/python after changing one."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import alf_lite
from alf_lite import distributed, initializers, layers, nest, networks, optim, specs, testing


def render() -> str:
    """The text of the reference."""
    parts = ["# API reference", "Made from the docstrings by `scripts/reference.py`."]
    seen: dict[Any, str] = {}
    for module in (alf_lite, layers, networks, optim, distributed, testing, nest, specs, initializers):
        parts += [f"## {module.__name__}", *_paragraphs(inspect.getdoc(module) or "")]
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.ismodule(value):
                continue
            if value in seen:
                parts += [f"### {module.__name__.split('.')[-1]}.{name}", f"The same as `{seen[value]}`."]
                continue
            seen[value] = f"{module.__name__}.{name}"
            title = name if module is alf_lite else f"{module.__name__.split('.')[-1]}.{name}"
            parts += [f"### {title}", f"`{name}{_signature(value)}`", *_paragraphs(inspect.getdoc(value) or "")]
            parts += filter(None, ["\n".join(_members(value))] if inspect.isclass(value) else [])
    return "\n\n".join(parts) + "\n"


def _signature(value: Any) -> str:
    """The parameters as the source has them, without annotations."""
    function = inspect.unwrap(value.__init__ if inspect.isclass(value) else value)
    if not getattr(function, "__module__", "").startswith("alf_lite"):
        return "" if issubclass(value, BaseException) else "()"
    if "__signature__" in vars(function):  # a ready-made network, whose source says only **options
        parameters = list(inspect.signature(function).parameters.values())[1:]
        bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
        return re.sub(r"<built-in method (\w+) [^>]*>", r"torch.\1", str(bare))
    arguments = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return "(" + re.sub(r"^self(, )?", "", ast.unparse(arguments)) + ")"


def _members(cls: type) -> Iterator[str]:
    for name, value in vars(cls).items():
        value = value.__func__ if isinstance(value, staticmethod) else value
        if not name.startswith("_") and (isinstance(value, property) or inspect.isfunction(value)) and value.__doc__:
            signature = "" if isinstance(value, property) else _signature(value)
            text = re.sub(r"\s*Args:\n", " ", inspect.cleandoc(value.__doc__).split("\n\n>>>")[0])
            yield f"- `{name}{signature}`: " + " ".join(text.replace("``", "`").split())


def _paragraphs(doc: str) -> Iterator[str]:
    for paragraph in filter(None, doc.split("\n\n")):
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif paragraph.startswith("Args:"):
            entries = re.split(r"\n    (?=\S)", paragraph.replace("``", "`"))[1:]
            yield "\n".join("- `{}`: {}".format(*" ".join(entry.split()).split(": ", 1)) for entry in entries)
        else:
            yield paragraph.replace("``", "`")


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs" / "api.md").write_text(render(), encoding="utf-8")
