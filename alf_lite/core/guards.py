"""What a module keeps between calls, and the guard that tells when that has gone stale."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.core.graph import STRUCTURE

MAX_PLANS = 32
facts_of = operator.attrgetter("shape", "dtype", "device", "requires_grad")
_flatten = itertools.chain.from_iterable


class Guard:
    """Tells whether some collections still hold the very same objects, and some tensors are still of the same kind."""

    _tensors_are_unchanged: Callable[[], bool] = bool
    _versions: list[int] | None = None
    _asked = 0

    def __init__(self, collections: Iterable[Collection[object]], tensors: Iterable[Tensor] = ()) -> None:
        """For a dictionary, it is the values that count."""
        everything = list(collections)
        self.empty, filled = [c for c in everything if not c], [c for c in everything if c]
        self.tables: list[Any] = [c for c in filled if type(c) is dict]
        # The end mark makes a collection that has grown or shrunk put the comparison out of step.
        self.table_views = [*map(dict.values, self.tables), (Guard,)]
        self.others = [c.values() if isinstance(c, dict) else c for c in filled if type(c) is not dict]
        self.others += [(Guard,)] if self.others else []
        self.renew(tensors)

    def renew(self, tensors: Iterable[Tensor] = ()) -> None:
        """Take what the collections hold now as unchanged, if they were not empty, and watch these tensors."""
        self.in_tables, self.in_others = list(_flatten(self.table_views)), list(_flatten(self.others))
        self.tensors = list(tensors)
        self.facts = list(map(facts_of, self.tensors))
        if self._asked:
            self._asked, self._tensors_are_unchanged = 0, bool

    @staticmethod
    def of_all(guards: Iterable["Guard"]) -> "Guard":
        """One guard that holds if all of these do."""
        total = Guard(())
        for guard in guards:
            for name, items in vars(total).items():
                items += getattr(guard, name)
        return total

    def holds(self, tensors: bool = True) -> bool:
        """Whether nothing has changed. This runs at every call, so all its loops are in C."""
        versions = _torch.dict_version and list(map(_torch.dict_version, self.tables))
        if not versions or versions != self._versions:
            if not all(map(operator.is_, _flatten(self.table_views), self.in_tables)):
                return False
            self._versions = versions
        if any(self.empty) or (self.others and not all(map(operator.is_, _flatten(self.others), self.in_others))):
            return False
        if tensors and self.tensors and not self._tensors_are_unchanged():
            if list(map(facts_of, self.tensors)) != self.facts:
                return False
            self._asked += 1
            if self._asked == 2:  # made only now, as many guards are asked once at most
                self._tensors_are_unchanged = functools.partial(_torch.tensor_check(self.tensors), *self.tensors)
        return True


def guard_of(nodes: Collection[nn.Module], tensors: bool = True, others: Iterable[Collection[object]] = ()) -> Guard:
    """A guard on the attributes, hooks, children and tensors of these modules, and on ``others``."""
    states = [node.__dict__ for node in nodes]
    tables = [*states, *[state[name] for state in states for name in (*STRUCTURE, *_torch.MAIN_HOOKS)]]
    return Guard([*tables, *others], tensors_of(nodes) if tensors else ())


def tensors_of(nodes: Iterable[nn.Module]) -> list[Tensor]:
    """The parameters and buffers of these modules, without their children's."""
    return [t for node in nodes for t in (*node._parameters.values(), *node._buffers.values()) if t is not None]


class Plans(dict[Any, Any]):
    """A module's ``_plans``, one for each kind of call. They are never copied or pickled."""

    owner: Any = staticmethod(lambda: None)

    def add(self, kind: object, plan: object) -> None:
        """Keep a plan, in place of the oldest if there are too many."""
        self[kind] = plan
        for old in list(self)[:-MAX_PLANS] if len(self) > MAX_PLANS else ():
            self.pop(old, None)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Plans, ()


def plans_of(module: nn.Module) -> Plans | None:
    """The plans of a module. None for a view that lasts for one call, which would never use them again."""
    plans = module.__dict__.get("_plans", _NO_PLANS)
    if plans is None or plans.owner() is module:
        return plans
    fresh = module.__dict__["_plans"] = Plans()
    # Guards refer to the module's tables. Dropping them with the module frees its weights at once.
    fresh.owner = weakref.ref(module, lambda _: fresh.clear())
    return fresh


_NO_PLANS = Plans()
