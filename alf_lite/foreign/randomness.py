"""Notices draws from the generators of Python and NumPy. Under vmap, all members would get the same number."""

import random
import sys
from collections.abc import Iterable
from typing import Any

import torch

from alf_lite.foreign.views import Views


class Watch:
    """The states of the global generators, of ``others``, and of those that the views hold or mention."""

    def __init__(self, views: Views, others: Iterable[object]) -> None:
        self.views = views
        generators = [random, sys.modules.get("numpy.random"), *others, *views.generators.values()]
        self.generators = [g for g in generators if g is not None and not isinstance(g, torch.Generator)]
        self.states, self.count = list(map(_state, self.generators)), len(views.generators)

    def have_drawn(self) -> bool:
        """Whether any has been used since. One that the views have only now come upon may have been."""
        return list(map(_state, self.generators)) != self.states or len(self.views.generators) != self.count


def _state(generator: Any) -> object:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "get_state"):
        _, key, *rest = generator.get_state()
        return key.tobytes(), rest
    return repr(generator.bit_generator.state)
