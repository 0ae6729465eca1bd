"""Runs foreign code on one member after another: slow, and right for anything."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.core.graph import clone
from alf_lite.core.record import check_stacked, shape_of
from alf_lite.core.values import join, map_tensors
from alf_lite.foreign.arguments import Arguments, Call, deliver
from alf_lite.foreign.journal import FREEZERS, IS_LEAF, Journal, storage_of
from alf_lite.foreign.mutations import Outcome
from alf_lite.foreign.side_effects import check_not_saving
from alf_lite.foreign.views import Views
from alf_lite.kernels.context import is_eager, is_recording

_GET_GRAD, _SET_GRAD = Tensor.grad.__get__, Tensor.grad.__set__  # type: ignore[union-attr]


def run(call: Call) -> Any:
    """Call every member on its slice of the arguments, and keep what each writes. If one fails, none has changed."""
    shape, eager = shape_of(call.roots[0]), is_eager()
    rows: dict[Tensor, Sequence[Tensor]] = {}
    for root in call.roots:
        for path, tensor in (*root.named_parameters(), *root.named_buffers()):
            if eager:
                check_stacked(path, tensor, shape[0])
            rows[tensor] = _rows(tensor) if eager else [tensor[i] for i in range(shape[0])]
    histories = {tensor: [row.grad_fn for row in parts] for tensor, parts in rows.items()}
    views: list[Views] = []
    journal = _Member(rows, lambda storage: views[-1].is_watched(storage))
    columns: dict[Tensor, Sequence[Tensor]] = {}

    def enter(i: int, x: Tensor) -> Tensor:
        if x not in columns:
            columns[x] = x.unbind(call.axis)
        return clone(columns[x][i])

    given, results, outside = [], [], _torch.stack_depths()
    try:
        for i in range(shape[0]):
            views.append(Views(call.roots, lambda tensor, i=i: rows[tensor][i], i))  # type: ignore[misc]
            given.append(Arguments(call, views[i], functools.partial(enter, i)))
            _torch.forget_parametrised_values()
            if is_recording():
                results.append(call.invoke(views[i].roots[0], given[i].inputs))
                continue
            journal.arguments |= {storage_of(copy): None for _, copy, _ in given[i].tensors}
            with journal:
                results.append(call.invoke(views[i].roots[0], given[i].inputs))
            if (failure := views[i].failure) is not None:
                raise failure
        outcome = Outcome(shape[0], views, journal, lambda *parts: join(parts, 0))
        for node in dict.fromkeys(node for root in call.roots for node in root.modules()) if eager else ():
            _keep_tensors(node, rows, histories, journal)
        outcome.write_back()
        return deliver(outcome, given, results)
    except BaseException:
        _torch.unwind(outside)
        journal.undo()
        raise
    finally:
        _torch.forget_parametrised_values()


class _Member(Journal):
    """The mode in which one member runs. The ``grad`` of its weights is its row of the ensemble's."""

    def __init__(self, rows: dict[Tensor, Sequence[Tensor]], is_watched: Any) -> None:
        super().__init__(is_watched)
        self.places = {id(row): (tensor, i) for tensor, parts in rows.items() for i, row in enumerate(parts)}
        self.learning = [tensor for tensor in rows if tensor.is_leaf and tensor.requires_grad]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.backward, torch.autograd.backward):
            self._save_gradients()
        elif func in (_GET_GRAD, _SET_GRAD) and id(args[0]) in self.places:
            return self._gradient(*self.places[id(args[0])], *args[1:])
        elif func is Tensor.untyped_storage:
            check_not_saving()
        elif args and id(args[0]) in self.places and args[0].grad_fn and isinstance(args[0], nn.Parameter):
            if func in FREEZERS:
                return self.freeze(args[0], args[1:], kwargs or {})
            if func is Tensor.__deepcopy__:
                return nn.Parameter(args[0].detach().clone())
            if func == IS_LEAF:
                return True
        if self.frozen:
            args, kwargs = map_tensors(self.stand_in, (args, kwargs))
        return super().__torch_function__(func, types, args, kwargs)

    def _save_gradients(self) -> None:
        while self.learning:
            tensor = self.learning.pop()
            old = None if tensor.grad is None else tensor.grad.clone()
            self.steps.append(functools.partial(setattr, tensor, "grad", old))

    def _gradient(self, tensor: Tensor, i: int, *value: Tensor | None) -> Tensor | None:
        if not tensor.is_leaf:
            raise ValueError("under call_members and route a member cannot use .grad; use the ensemble's afterwards")
        self._save_gradients()
        if not value:
            return None if tensor.grad is None else tensor.grad[i]
        if tensor.grad is None and value[0] is not None:
            tensor.grad = torch.zeros_like(tensor)
        if tensor.grad is not None:
            tensor.grad[i] = 0 if value[0] is None else value[0]
        return None


class _Unbind(torch.autograd.Function):
    """``unbind`` into slices with a version counter each, so that a write into one spoils no other's graph."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> tuple[Tensor, ...]:
        return tuple(part.data for part in tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return torch.stack([grad.to_dense() for grad in grads])


def _rows(tensor: Tensor) -> Sequence[Tensor]:
    if isinstance(tensor, nn.Parameter) and not torch.is_grad_enabled():
        return [nn.Parameter(row.data, tensor.requires_grad) for row in tensor]
    return _Unbind.apply(tensor)


def _keep_tensors(node: nn.Module, rows: dict[Tensor, Sequence[Tensor]], histories: Any, journal: Journal) -> None:
    """Keep what was done to the rows of a node's tensors other than writing into their memory."""
    tensors: dict[str, Any] = {**node._parameters, **node._buffers}
    for name, tensor in tensors.items():
        parts = rows.get(tensor, ())
        for i, part in enumerate(parts):
            if type(part) in (Tensor, nn.Parameter) and storage_of(part) is not storage_of(tensor):
                if (part.shape, part.dtype, part.device) != (tensor.shape[1:], tensor.dtype, tensor.device):
                    raise ValueError(f"the members cannot change the shape, dtype or device of {name!r}")
                journal.save(tensor.data[i])  # the member assigned to its .data
                tensor.data[i] = part.detach()
        flags = {part.requires_grad and id(part) not in journal.frozen for part in parts}
        if name in node._buffers:
            if parts and [part.grad_fn for part in parts] != histories[tensor]:  # a gradient flows through it
                journal.assign(node._buffers, name, torch.stack(list(parts)))
        elif parts and flags != {tensor.requires_grad}:
            if len(flags) > 1:
                raise ValueError(f"{name!r} is one tensor for all members, so some cannot freeze it alone")
            journal.set_field(tensor, "requires_grad", flags.pop())
