"""Makes code under ``torch.vmap`` behave as it does in a plain module, or else call for the loop."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from alf_lite import _torch
from alf_lite.core.graph import clone
from alf_lite.core.values import map_tensors, tensors_in
from alf_lite.foreign import autocast
from alf_lite.foreign.fusion import FUSABLE, Fusion
from alf_lite.foreign.handlers import by_keyword, describe, handler_of, look_inside, write
from alf_lite.foreign.journal import (
    FREEZERS,
    Journal,
    storage_of,
)
from alf_lite.foreign.operators import Unbatchable
from alf_lite.foreign.views import Views


class AsIfPlain(Journal):
    """The mode in which the code of ``n`` members runs at one ``level`` of vmap.

    A tensor that vmap does not map over is the same for all members. If they write different values into a new one,
    it is *promoted*: its storage is copied for each member, and that copy is used wherever the tensor comes up again.
    """

    stands_aside = has_mended = keeps_sharing = False

    def __init__(self, views: Views, n: int, level: int, fuses: bool) -> None:
        super().__init__(views.is_watched)
        self.views, self.n, self.level = views, n, level
        self.fusion, self.fusable = Fusion(n, level, views.kernels), FUSABLE if fuses else {}
        self.fresh: set[object] = set()
        self.generators: list[object] = []
        self.promoted: dict[object, Tensor] = {}
        self.saving_hooks = _torch.saved_tensor_hooks()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler, kwargs = handler_of(func), kwargs or {}
        if handler is describe and not self.fusion.steps:
            return func(*args, **kwargs)
        if self.stands_aside:
            return super().__torch_function__(func, types, args, kwargs)
        try:
            if _torch.saved_tensor_hooks() != self.saving_hooks:
                raise Unbatchable("it uses activation checkpointing")
            if func in self.fusable and not (self.unread or self.promoted or self.frozen) and "out" not in kwargs:
                y = self.fusion.put_off(func, args, kwargs)
                if y is not None:
                    return y
            if self.fusion.steps:
                self.fusion.flush()
            if self.promoted or (self.frozen and func not in FREEZERS):
                args, kwargs = map_tensors(self.current, (args, kwargs))
            if _torch.is_any_autocast_enabled():
                args, kwargs = autocast.cast_arguments(func, args, kwargs)
                handler = handler or (look_inside if autocast.hides_operators(func) else None)
            if kwargs:
                handler = by_keyword(kwargs) or handler
            if self.unread and handler is not write:
                self.note_reading(tensors_in((args, kwargs)))
            y = func(*args, **kwargs) if handler is None else handler(self, func, args, kwargs)
        except Exception as error:
            self.views.failure = error
            raise
        if type(y) is Tensor and not _torch.is_batched(y) and _torch.base_of(y) is y and not (args and y is args[0]):
            self.fresh.add(storage_of(y))
        return y

    def put_off(self, func: Any, *args: Any) -> Tensor | None:
        """A placeholder for a linear layer's call, without the way through torch's dispatch. None if it needs that."""
        is_usual = self.fusable and not (self.stands_aside or self.unread or self.promoted or self.frozen)
        is_seen = is_usual and _torch.top_function_mode() is self and _torch.saved_tensor_hooks() == self.saving_hooks
        return self.fusion.put_off(func, args, {}, may_flush=False) if is_seen else None

    def flush(self) -> None:
        """Run the calls that have been put off, from code that this mode is watching."""
        if self.fusion.steps:
            with _torch.without_function_modes():
                self.fusion.flush()

    @contextlib.contextmanager
    def aside(self, value: bool = True) -> Iterator[None]:
        """A context for code that works on all members itself. Its writes are still recorded."""
        old, self.stands_aside = self.stands_aside, value
        try:
            yield
        finally:
            self.stands_aside = old

    def current(self, x: Tensor) -> Tensor:
        """``x``, or what has taken its place if it was promoted."""
        whole = self.promoted.get(storage_of(x)) if self.promoted and not _torch.is_batched(x) else None
        if whole is None:
            return self.stand_in(x)
        if whole.dtype != x.dtype:
            raise Unbatchable("it writes into a tensor that it also reads as another dtype")
        view = whole.as_strided((self.n, *x.shape), (whole.shape[1], *x.stride()), x.storage_offset())
        return _torch.add_batch_dim(view, 0, self.level)

    def stacked(self, y: Tensor) -> Tensor:
        """All the members' ``y`` as ``[n, ...]``, each with memory of its own."""
        whole = _torch.remove_batch_dim(self.current(y) if self.promoted or self.frozen else y, self.level, self.n, 0)
        return clone(whole) if whole.stride(0) == 0 and not self.keeps_sharing else whole

    def promote(self, target: Tensor) -> None:
        """Give each member its own copy of an unmapped tensor, if nothing outside the call can hold it."""
        storage = storage_of(target)
        is_known = storage in self.fresh or storage in self.arguments or self.is_watched(storage)
        if storage is not None and is_known and not target.requires_grad:
            whole = self.promoted[storage] = clone(target.new_empty(0).set_(storage).expand(self.n, -1))
            if storage in self.arguments:
                self.arguments[storage_of(whole)] = self.arguments[storage]
                self.unread = {storage_of(whole) if other is storage else other for other in self.unread}
            self.has_mended = True
            self.mark(storage)

    def live(self, x: Tensor, what: str) -> Tensor:
        """The ensemble's own tensor behind a view's."""
        if id(x) not in (originals := self.views.originals()):
            raise Unbatchable(f"it sets {what}")
        self.has_mended = True
        self.views.kernels.clear()
        return originals[id(x)]
