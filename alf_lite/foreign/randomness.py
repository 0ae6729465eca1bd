"""Notices draws from the generators of Python and NumPy. Under vmap, all members would get the same number."""

import ctypes
import operator
import random
from typing import Any

import numpy.random
import torch

_HEADER, _raw, _spare_normal = object.__basicsize__, operator.attrgetter("raw"), operator.attrgetter("gauss_next")


def states(*others: object) -> list[object]:
    """The states of the global generators and of ``others``, to compare with later ones."""
    memories, generators = _GLOBAL
    if others:
        own = _memories([other for other in others if not isinstance(other, torch.Generator)])
        memories, generators = memories + own[0], generators + own[1]
    return [*map(_raw, memories), *map(_spare_normal, generators)]


def _memories(generators: list[Any]) -> tuple[list[Any], list[Any]]:
    """Each keeps its state inside the object. Asking for it would take a third of the time of a small call."""
    bits = [generator._bit_generator for generator in generators if hasattr(generator, "_bit_generator")]
    return list(map(_memory, generators + bits)), [g for g in generators if hasattr(g, "gauss_next")]


def _memory(value: object) -> Any:
    memory: Any = (ctypes.c_char * (type(value).__basicsize__ - _HEADER)).from_address(id(value) + _HEADER)
    memory.owner = value  # which then lives as long
    return memory


_FUNCTIONS: list[Any] = [random.random, numpy.random.random_sample]
_GLOBAL = _memories([function.__self__ for function in _FUNCTIONS])
