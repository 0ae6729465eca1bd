"""Functions of one value as one flat sequence, in which views that follow each other cost a single operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

Function = Callable[[Any], Any]


@dataclass(frozen=True)
class Strided:
    """A view with these sizes and strides, from where the tensor starts. Its backward pass would be slow."""

    size: tuple[int, ...]
    stride: tuple[int, ...]

    def __call__(self, x: Any) -> Any:
        return x.as_strided(self.size, self.stride)


@dataclass(frozen=True)
class Axes:
    """A view that keeps some axes in some order, and the function that takes it."""

    kept: Sequence[int]
    function: Function

    def __call__(self, x: Any) -> Any:
        return self.function(x)


class Composition:
    """The functions in turn."""

    def __init__(self, *functions: Function) -> None:
        self.parts: list[Function] = []
        for function in functions:
            for part in function.parts if type(function) is Composition else [function]:
                if type(part) is Axes and self.parts and type(last := self.parts[-1]) is Strided:
                    size, stride = (tuple(numbers[axis] for axis in part.kept) for numbers in (last.size, last.stride))
                    self.parts[-1] = Strided(size, stride)
                else:
                    self.parts.append(part)
        self.calls = list(map(_without_python, self.parts))

    def __call__(self, x: Any) -> Any:
        return self.run(None, x)

    def run(self, module: object, x: Any) -> Any:
        """The same for a plan, which passes its module too."""
        for call in self.calls:
            x = call(x)
        return x


def _without_python(part: Function) -> Function:
    if type(part) is Strided:
        return methodcaller("as_strided", part.size, part.stride)
    return part.function if type(part) is Axes else part
