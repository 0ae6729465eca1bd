"""Notices draws from the generators of Python and NumPy. Under vmap, all members would get the same number."""

import ctypes
import functools
import random
import sys
from collections.abc import Iterable
from typing import Any

import torch

_HEADER = object.__basicsize__


def states(others: Iterable[object]) -> list[object]:
    """The states of the global generators and of ``others``, to compare with later ones."""
    found = [_memories(g) for g in others if not isinstance(g, torch.Generator)]
    found += _global_memories(sys.modules.get("numpy.random"))
    return [(memory.raw, bits and bits.raw, getattr(owner, "gauss_next", None)) for owner, memory, bits in found]


@functools.cache
def _global_memories(numpy: Any) -> list[tuple[Any, ...]]:
    functions: list[Any] = [random.random, *([numpy.random_sample] if numpy else ())]
    return [_memories(function.__self__) for function in functions]


def _memories(generator: Any) -> tuple[Any, ...]:
    # Each keeps its state inside the object. Asking for it would take a third of the time of a small call.
    bits = getattr(generator, "_bit_generator", None)
    return generator, _memory(generator), bits and _memory(bits)


def _memory(value: object) -> Any:
    memory: Any = (ctypes.c_char * (type(value).__basicsize__ - _HEADER)).from_address(id(value) + _HEADER)
    memory.owner = value  # which then lives as long
    return memory
