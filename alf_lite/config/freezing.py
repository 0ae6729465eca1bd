"""Replaces gin's wrappers of functions by plain values, so that a built module never consults gin again."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable

import gin

from alf_lite import nest
from alf_lite.config import internals


class Decorated(functools.partial[object]):
    """A function under ``@gin.configurable``, with fixed bindings. Its name belongs to gin's wrapper."""

    def __reduce__(self) -> tuple[object, ...]:
        return _from_wrapper, (_owner_of_name(self.func), self.keywords)


class Reference(gin.config.ConfigurableReference):
    """An ``@name`` that hands over a function of torch's already frozen, since a user's own module would keep it."""

    def __deepcopy__(self, memo: dict[int, object]) -> object:  # this is how gin evaluates a reference
        value, selector = super().__deepcopy__(memo), self.configurable.selector
        if self.evaluate or not selector.startswith(("torch.", "alf_lite.initializers.")):
            return value
        # Without a scope of its own, the function may yet be passed on to a layer in one that has bindings for it.
        undecided = not self.scopes and any(k.call.scope for k in internals.bound_keys() if k.call.selector == selector)
        return value if undecided else freeze(value)

    def __eq__(self, other: object) -> bool:  # gin leaves out of the operative config what differs from its own parse
        return isinstance(other, gin.config.ConfigurableReference) and repr(self) == repr(other)

    __hash__ = gin.config.ConfigurableReference.__hash__


def freezing(function: Callable[..., object]) -> Callable[..., object]:
    """``function``, with its arguments frozen first."""

    @functools.wraps(function)
    def wrapper(*args: object, **kwargs: object) -> object:
        return function(*map(freeze, args), **{name: freeze(value) for name, value in kwargs.items()})

    vars(wrapper)["__signature__"] = inspect.signature(function)  # gin does not follow __wrapped__
    return wrapper


def freeze(value: nest.Nest) -> nest.Nest:
    """A nest with each configurable function as the raw function, or as a partial of it if it has bindings."""
    return nest.map_structure(_freeze_leaf, value) if any(map(internals.unwrap, nest.flatten(value))) else value


def _freeze_leaf(leaf: object) -> object:
    found = internals.unwrap(leaf)
    if found is None:
        return leaf
    function, call = found
    bound = {name: internals.value_of(key) for name, key in internals.keys_in_effect(call).items()}
    internals.mark_used(call, bound)
    keywords = {name: freeze(copy.deepcopy(value)) for name, value in bound.items()}  # a copy evaluates references
    if internals.unwrap(_owner_of_name(function)):
        return Decorated(function, **keywords)
    return functools.partial(function, **keywords) if keywords else function


def _owner_of_name(function: object) -> object:
    """What pickle would find under the name of ``function``."""
    module, path = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__qualname__", "")
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), module)


def _from_wrapper(wrapper: Callable[..., object], keywords: dict[str, object]) -> Decorated:
    found = internals.unwrap(wrapper)
    return Decorated(found[0] if found else wrapper, **keywords)
