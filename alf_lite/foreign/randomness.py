"""Notices draws from the generators of Python and NumPy. Under vmap, all members would get the same number."""

import ctypes
import random
import sys
from collections.abc import Iterable
from typing import Any

import torch

_HEADER = object.__basicsize__


def states(others: Iterable[object]) -> list[object]:
    """The states of the global generators and of ``others``, to compare with later ones."""
    numpy = sys.modules.get("numpy.random")
    generators = [random.random.__self__, *([numpy.random_sample.__self__] if numpy else ()), *others]  # type: ignore[attr-defined]
    return [_state(generator) for generator in generators if not isinstance(generator, torch.Generator)]


def _state(generator: Any) -> object:
    # Each keeps its state inside the object. Asking for it would take a third of the time of a small call.
    bits = getattr(generator, "_bit_generator", None)
    return _memory(generator), bits and _memory(bits), getattr(generator, "gauss_next", None)


def _memory(value: object) -> bytes:
    return ctypes.string_at(id(value) + _HEADER, type(value).__basicsize__ - _HEADER)
