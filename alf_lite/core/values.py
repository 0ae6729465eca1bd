"""Arguments and results: the tensors inside them, and their member axes."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from alf_lite import nest
from alf_lite.errors import InputError, check_int
from alf_lite.nest import Nest
from alf_lite.specs import check_specs

MAX_MEMBERS = 1_000_000
SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, enum.Enum)
_USUAL_LEAVES = (Tensor, torch.nn.Parameter, *SCALARS)


class Shared:
    """Marks a tensor that has no batch axis, such as an attention mask, so that every member gets it whole.

    >>> mask = Shared(torch.ones(5, 5, dtype=torch.bool).triu(1))
    """

    def __init__(self, value: Nest) -> None:
        self.value = value


class MemberList(list[Any]):
    """A result that is no tensor, with an entry for each member. As an argument, it gives each member its entry."""


def make_parallel_input(inputs: Nest, n: int) -> Nest:
    """Give all ``n`` members the same input: ``[B, ...]`` to ``[B, n, ...]`` for each leaf, without copying.

    >>> make_parallel_input(torch.zeros(8, 4), 3).shape
    torch.Size([8, 3, 4])
    """
    if type(n) is not int or not 1 <= n <= MAX_MEMBERS:
        n = check_int("n", n, 1, MAX_MEMBERS)

    def expand(x: Tensor) -> Tensor:
        if x.ndim == 0:
            raise InputError("expected input [B, ...], got a tensor with no batch axis")
        return x.unsqueeze(1).expand([-1, n] + [-1] * (x.ndim - 1))

    def check(leaf: Any) -> Any:
        if hasattr(leaf, "shape") and not isinstance(leaf, Tensor):
            raise TypeError(f"make_parallel_input expected tensors, got a {type(leaf).__name__}")
        return map_tensors(expand, leaf)

    return expand(inputs) if type(inputs) is Tensor else nest.map_structure(check, inputs)


def make_parallel_spec(specs: Nest, n: int) -> Nest:
    """Put ``n`` in front of each spec's shape. Dtypes and bounds are kept."""
    n = check_int("n", n, 1, MAX_MEMBERS)
    return nest.map_structure(lambda spec: spec.with_leading((n,)), check_specs("specs", specs))


def check_members(value: Any, shape: tuple[int, ...], axis: int = 1) -> Any:
    """Check that each tensor in ``value`` has the member axes ``shape`` at ``axis``. Scalars pass."""
    if not isinstance(value, Tensor):
        for part in value if type(value) is tuple else tensors_in(value):
            check_members(part, shape, axis)
    elif tuple(value.shape)[axis : axis + len(shape)] != shape and value.ndim:  # a torch.Size slices slowly
        wanted = ", ".join([*("T", "B")[2 - axis :], *map(str, shape), "..."])
        raise InputError(
            f"expected input {f'[{wanted}]'} with one slice for each member, got {list(value.shape)}. To give "
            f"all members the same batch use make_parallel_input(x, {shape[0]}), or Shared(x) if it has no batch axis"
        )
    return value


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors that ``map_tensors`` would visit."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def leaves_in(value: Any) -> list[Any]:
    """The leaves that ``map_leaves`` would visit."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, value)
    return found


def map_leaves(function: Callable[..., Any], *values: Any) -> Any:
    """Call ``function`` on the corresponding leaves of nests, dataclasses and namespaces."""
    first = values[0]
    kind = type(first)
    if kind in _USUAL_LEAVES or kind is MemberList:
        return function(*values)
    if len(values) == 1 and (kind is tuple or kind is list or (kind is dict and not first)):  # the usual arguments
        return kind([map_leaves(function, part) for part in first])
    if kind is dict and any(not isinstance(key, str) for key in first):  # a nest's keys have to sort
        keys = {repr(key): key for key in first}
        parts = map_leaves(function, *[{repr(key): part for key, part in other.items()} for other in values])
        return {keys[name]: part for name, part in parts.items()}
    if is_tensor_dict(first):
        entries = {key: map_leaves(function, *[value[key] for value in values]) for key in list(first.keys())}
        return with_entries(first, entries, function(*map(batch_of, values)).shape if first.batch_size else ())
    if nest.is_nested(first):
        return nest.map_children(lambda *children: map_leaves(function, *children), *values)
    if isinstance(first, SimpleNamespace) or (dataclasses.is_dataclass(first) and not isinstance(first, type)):
        names = vars(first) if isinstance(first, SimpleNamespace) else [f.name for f in dataclasses.fields(first)]
        result = copy.copy(first)
        for name in names:
            object.__setattr__(result, name, map_leaves(function, *[getattr(v, name) for v in values]))
        return result
    return function(*values)


def is_tensor_dict(value: Any) -> bool:
    """Whether ``value`` is a mapping of tensors that knows their batch axes, such as a ``TensorDict``."""
    return hasattr(type(value), "batch_dims") and hasattr(type(value), "empty") and hasattr(type(value), "keys")


def batch_of(value: Any) -> Tensor:
    """A tensor in the shape of such a mapping's batch. What a function does to it, it does to the batch size."""
    return torch.zeros((), dtype=torch.bool, device="cpu").expand(value.batch_size)


def with_entries(like: Any, entries: dict[Any, Any], batch_size: Sequence[int]) -> Any:
    """A new mapping of that kind."""
    result = like.empty(batch_size=batch_size)
    for key, entry in entries.items():
        result[key] = entry
    return result


def map_tensors(function: Callable[..., Tensor], *values: Any) -> Any:
    """Call ``function`` on the corresponding tensors of nests, dataclasses and distributions.

    Any other leaf stays if all ``values`` agree on it, and otherwise becomes a list.
    """
    if isinstance(values[0], Tensor):
        return function(*values)

    def convert(first: Any, *others: Any) -> Any:
        if isinstance(first, Tensor):
            return function(first, *others)
        if isinstance(first, Distribution):
            return _map_distribution(function, (first, *others))
        if not others:
            return first
        agree = all(other is first or (isinstance(first, SCALARS) and other == first) for other in others)
        return first if agree else [first, *others]

    return map_leaves(convert, *values)


def map_shared(function: Callable[[Any], Any], value: Any) -> Any:
    """Replace each ``Shared(x)`` in ``value`` with ``function(x)``."""
    return map_leaves(lambda leaf: function(leaf.value) if isinstance(leaf, Shared) else leaf, value)


def join(values: Sequence[Any], axis: int, depth: int = 0) -> Any:
    """Stack like results along a new axis. It comes first for a scalar, which has only its ``depth`` member axes."""

    def stack(*parts: Any) -> Tensor:
        for part in parts:
            if not isinstance(part, Tensor) or part.shape != parts[0].shape:
                raise ValueError(f"cannot stack the results {nest.describe(parts[0])} and {nest.describe(part)}")
        return torch.stack(parts, axis if parts[0].ndim > depth else 0)

    return map_tensors(stack, *values)


def _map_distribution(function: Callable[..., Tensor], values: Sequence[Distribution]) -> Distribution:
    def widen(owner: Distribution, name: str) -> Any:
        """An attribute of ``owner``, with the batch axes that torch leaves out to save memory."""
        value = vars(owner)[name]
        if isinstance(value, Tensor) and name.startswith(("_unbroadcasted", "_capacitance")):
            return value.expand(*owner.batch_shape, *value.shape[-1 if name.endswith("diag") else -2 :])
        return value.expand(owner.batch_shape) if name == "_mixture_distribution" else value

    first = values[0]
    result = copy.copy(first)
    for name, value in vars(first).items():
        if name == "transforms":
            shapes = [v.base_dist._extended_shape() for v in values]  # type: ignore[attr-defined]
            vars(result)[name] = _map_transforms(function, [vars(v)[name] for v in values], shapes)
        elif name == "temperature":  # one for the whole batch
            if any(not torch.equal(vars(v)[name], value) for v in values[1:]):
                raise ValueError(f"one {type(first).__name__} cannot have several temperatures; return its logits")
        elif isinstance(value, (Distribution, Tensor)):
            if all(name in vars(v) for v in values):
                vars(result)[name] = map_tensors(function, *[widen(v, name) for v in values])
            else:
                del vars(result)[name]  # a lazy property that only some have worked out
    name, inner = next(
        (name, v) for name, v in vars(result).items() if isinstance(v, (Distribution, Tensor)) and name != "temperature"
    )
    old, new = (v.batch_shape if isinstance(v, Distribution) else v.shape for v in (widen(first, name), inner))
    result._batch_shape = new[: len(new) - len(old) + len(first.batch_shape)]
    return result


def _map_transforms(function: Callable[..., Tensor], values: Sequence[Any], shapes: Sequence[torch.Size]) -> Any:
    first = values[0]
    if isinstance(first, list):
        return [_map_transforms(function, parts, shapes) for parts in zip(*values, strict=True)]
    if isinstance(first, Tensor):  # such as the bounds of an AffineTransform, which have no batch axis
        pairs = zip(values, shapes, strict=True)
        return function(*[t.expand(torch.broadcast_shapes(t.shape, shape)) for t, shape in pairs])
    if not isinstance(first, Transform):
        return first
    result = copy.copy(first)
    for name in vars(first):
        if name == "_cached_x_y":
            vars(result)[name] = None, None
        elif name == "_inv" and type(first).__name__ != "_InverseTransform":  # a cache
            vars(result)[name] = None
        else:
            vars(result)[name] = _map_transforms(function, [vars(v)[name] for v in values], shapes)
    return result
