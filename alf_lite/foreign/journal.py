"""Records what foreign code writes into existing tensors, so that a call which fails can be undone."""

import contextvars
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from alf_lite import _torch
from alf_lite.core.values import tensors_in

LISTENER: contextvars.ContextVar[set[object] | None] = contextvars.ContextVar("listener", default=None)
"""A set to which journals add each storage that is written. ``call_members`` learns from it what to keep."""

_FIELDS: Any = Tensor
FREEZERS, IS_LEAF = (_FIELDS.requires_grad.__set__, Tensor.requires_grad_), _FIELDS.is_leaf.__get__
_OPERATORS = "iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift setitem"
IN_PLACE = {f"__{name}__" for name in _OPERATORS.split()}
_NO_WRITES = {"requires_grad_", "detach_", "share_memory_"}
SIZES = ("dim", "ndimension", "size", "numel", "__len__")
STORES = ("__setitem__", "copy_", "fill_", "zero_", "put_", "index_", "scatter_", "masked_scatter_")


class Journal(TorchFunctionMode):
    """While active, saves each tensor that ``is_watched`` before an operator writes into it."""

    def __init__(self, is_watched: Callable[[object], bool]) -> None:
        self.is_watched = is_watched
        self.steps: list[Callable[[], object]] = []
        """The functions that undo what has been done, oldest first."""
        self.written: set[object] = set()
        self.targets: list[int] = []
        """The id of the storage behind each write so far, watched or not."""
        self.arguments: dict[object, bool | None] = {}
        """The storage of each copy of an argument: None until it is written, and then whether the caller is meant."""
        self.unread: set[object] = set()
        self.frozen: dict[int, Tensor] = {}
        """A detached stand-in for each weight that the code has frozen, but that is no leaf. By the weight's id."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.note(func, args, kwargs)
        return func(*args, **kwargs)

    def note(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Prepare for this call of an operator."""
        written = targets(func, args, kwargs)
        if self.unread and func.__name__ not in ("__get__", *SIZES):
            self.note_reading([x for x in tensors_in((args, kwargs)) if storage_of(x) not in storages_of(written)])
        for target in written:
            storage = storage_of(target)
            self.targets.append(id(storage))
            if storage is not None and self.arguments.get(storage, False) is None:
                self._note_argument(func, target, storage)
            elif self.is_watched(storage):
                if func is Tensor.__setitem__ and _is_basic(args[1]):  # a replay buffer is not saved whole
                    target = target[args[1]]
                self.save(unwrapped(target))

    def note_reading(self, tensors: list[Tensor]) -> None:
        """An argument that is changed by arithmetic and then used was only working space."""
        for storage in self.unread.intersection(map(storage_of, tensors)):
            self.unread.remove(storage)
            self.arguments[storage] = False

    def save(self, tensor: Tensor) -> None:
        """Remember the values of a tensor that is about to be written."""
        self.mark(storage_of(tensor))
        has_history = tensor.grad_fn is not None and torch.is_grad_enabled()
        old = tensor.clone() if has_history else tensor.detach().clone()
        self.steps.append(functools.partial(_restore, tensor, old, tensor.requires_grad))

    def mark(self, storage: object) -> None:
        """Count a storage as written."""
        self.written.add(storage)
        listener = LISTENER.get()
        if listener is not None:
            listener.add(storage)

    def assign(self, table: dict[str, Any], name: str, *value: Any) -> None:
        """Set an entry of one of a module's tables, or without a value remove it."""
        old = [table[name]] if name in table else []
        self.steps.append(functools.partial(_assign, table, name, *old))
        _assign(table, name, *value)

    def set_field(self, tensor: Tensor, name: str, value: Any) -> None:
        """Set the ``data``, ``grad`` or ``requires_grad`` of a tensor."""
        self.steps.append(functools.partial(setattr, tensor, name, getattr(tensor, name)))
        setattr(tensor, name, value)
        if name == "data":
            self.mark(storage_of(tensor))

    def freeze(self, weight: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """``requires_grad_`` for a weight that is a slice of the ensemble's."""
        if args[0] if args else kwargs.get("requires_grad", True):
            self.frozen.pop(id(weight), None)
        else:
            self.frozen[id(weight)] = weight.detach()
        return weight

    def stand_in(self, x: Tensor) -> Tensor:
        """The stand-in for ``x`` if it is frozen, and otherwise ``x``."""
        return self.frozen.get(id(x), x)

    def undo(self, kept: int = 0) -> None:
        """Take back all but the first ``kept`` steps."""
        with _torch.without_function_modes():
            while len(self.steps) > kept:
                self.steps[-1]()
                self.steps.pop()

    def _note_argument(self, func: Any, target: Tensor, storage: Any) -> None:
        self.arguments[storage] = True
        is_whole = unwrapped(target).nbytes == storage.nbytes()
        if is_whole and not func.__name__.startswith(STORES):
            self.unread.add(storage)


def targets(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call of a torch function writes into."""
    found: Any = kwargs.get("out")
    if func in _HIDDEN_WRITES:
        found = _HIDDEN_WRITES[func](args, kwargs)
    elif is_in_place(func) or kwargs.get("inplace"):
        found = args[0] if args else next(iter(kwargs.values()))
    return [] if found is None else tensors_in(found)


@functools.cache
def is_in_place(func: Any) -> bool:
    """Whether a torch function writes into its first argument."""
    name = getattr(func, "__name__", "").split(".")[0]
    return name in IN_PLACE or (name.endswith("_") and not name.endswith("__") and name not in _NO_WRITES)


def may_write(func: Any) -> bool:
    """Whether a torch function can write without ``out=`` or ``inplace=``."""
    return func in _HIDDEN_WRITES or is_in_place(func)


def unwrapped(tensor: Tensor) -> Tensor:
    """The real tensor, with all its member axes, behind one that vmap maps over."""
    while _torch.is_batched(tensor):
        tensor = _torch.get_unwrapped(tensor)
    return tensor


def storage_of(tensor: Tensor) -> Any:
    """What a tensor has in common with its views. None if it has no storage."""
    while _torch.is_wrapped(tensor):
        tensor = _torch.get_unwrapped(tensor)
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return None


def storages_of(tensors: Iterable[Tensor]) -> set[object]:
    """The storages of those tensors that have one."""
    return set(map(storage_of, tensors)) - {None}


def _restore(tensor: Tensor, old: Tensor, required_grad: bool) -> None:
    if old.grad_fn is not None:
        tensor.copy_(old)
        return
    tensor.data.copy_(old)
    if tensor.requires_grad and not required_grad:
        _torch.base_of(tensor).detach_()


def _assign(table: dict[str, Any], name: str, *value: Any) -> None:
    if value:
        table[name] = value[0]
    else:
        table.pop(name, None)


def _is_basic(index: Any) -> bool:
    """Whether indexing with this gives a view."""
    parts = index if type(index) is tuple else (index,)
    return all(part is None or part is ... or type(part) in (int, slice) for part in parts)


# Functions that write although their names do not say so, each with the way to find what it writes into.
_HIDDEN_WRITES: dict[Any, Callable[[Any, dict[str, Any]], Any]] = {
    F.batch_norm: lambda args, kwargs: args[1:3] if kwargs.get("training") else None,
    F.instance_norm: lambda args, kwargs: (kwargs.get("running_mean"), kwargs.get("running_var")),
    **dict.fromkeys((torch.batch_norm, torch.native_batch_norm, torch.instance_norm), lambda args, kwargs: args[3:5]),
    **dict.fromkeys((F.embedding, F.embedding_bag), lambda args, kwargs: args[1] if kwargs.get("max_norm") else None),
}
