"""The wrapper that makes any ``nn.Module`` an ensemble, and runs it on a kernel if there is one."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from alf_lite.core import axes
from alf_lite.core.graph import blank_member, clone, merged, rebuild, without_axis
from alf_lite.core.layer import Layer
from alf_lite.core.record import Batched, Runs, is_hooked, shape_of
from alf_lite.core.registry import KERNELS, WRAPPERS
from alf_lite.core.values import check_members, map_shared, map_tensors
from alf_lite.errors import locate
from alf_lite.foreign import dispatch, loop, torch_nn
from alf_lite.foreign.mutations import Watch

Self = TypeVar("Self", bound="Foreign")


class Foreign(Batched):
    """An ensemble of any module. It has the member's children, tensors, attributes and methods."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call(self, "forward", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__
        for table in ("_parameters", "_buffers", "_modules"):
            if name in state.get(table, ()):
                return state[table][name]
        if "_record" in state and not name.startswith("__") and hasattr(state["_record"].member_type, name):
            found = getattr(state["_record"].member_type, name)
            if inspect.isfunction(found):
                return functools.partial(call, self, name)
            if not isinstance(found, (property, functools.cached_property)):
                return found
            raise AttributeError(f"{name!r} is a property of each member; read member(ensemble, i).{name}")
        raise AttributeError(f"this ensemble of {self._get_name()} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(self._record.member_type, name, None), property):
            raise AttributeError(f"{name!r} is a property of each member; set the attribute behind it, or use a method")
        super().__setattr__(name, value)

    def train(self: Self, mode: bool = True) -> Self:
        if self._record.member_type.train is nn.Module.train:
            return super().train(mode)
        _switch_mode(self, lambda member: member.train(mode))
        return self

    def eval(self: Self) -> Self:
        if self._record.member_type.eval is nn.Module.eval:
            return super().eval()
        _switch_mode(self, lambda member: member.eval())
        return self

    def _get_name(self) -> str:
        return str((self._record.member_type or Foreign).__name__)

    def _settings(self) -> str:
        member = blank_member(self)
        return str(member._settings() if shape_of(member) else member.extra_repr())


class ForeignSequential(Foreign):
    """An ensemble of ``nn.Sequential``, which can be indexed like one."""

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return list(self)[index]
        part = copy.copy(self)
        vars(part).update(_modules=dict(list(self._modules.items())[index]), _record=replace(self._record, runs=Runs()))
        return part

    def __setitem__(self, index: int, module: nn.Module) -> None:
        setattr(self, list(self._modules)[index], module)


class ForeignLayer(Foreign, Layer):
    """An ensemble of a subclass of ``Layer`` that has a ``forward`` of its own."""


WRAPPERS.update({nn.Module: Foreign, nn.Sequential: ForeignSequential, Layer: ForeignLayer})


def call(module: Foreign, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call ``method`` on every member, with arguments and results ``[B, n, ...]``."""
    shape = module.ensemble_shape
    try:
        if not (module._record.after_batch and method == "forward"):
            for value in (*args, *kwargs.values()):
                check_members(value, shape)
            return _dispatch(module, method, args, kwargs)
        batch, end = 1 + len(shape) - module._record.after_batch, 1 + len(shape)

        def enter(x: Tensor, late: int) -> Tensor:
            check_members(x, shape[batch - 1 :] if late else shape, 1 + late * batch)
            return check_members(x.movedim(batch, end), shape) if late else x

        result = _dispatch(module, method, *axes.map_arguments(module, enter, args, kwargs))
        return axes.map_results(module, lambda y, late: y.movedim(end, batch) if late else y, result)
    except Exception as error:
        locate(error, module)
        raise


def kernel_for(module: Foreign) -> Callable[..., Any] | None:
    """The kernel for the exact type of the members, unless hooks make them do something else."""
    return None if module._record.hooks else KERNELS.get(module._record.member_type)


def _dispatch(module: Foreign, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kernel = kernel_for(module) if method == "forward" else None
    result = NotImplemented if kernel is None else _on_kernel(module, kernel, args, kwargs)
    if result is NotImplemented:
        return dispatch.run(module, functools.partial(_invoke, method), method, (args, kwargs))
    if not torch.compiler.is_compiling():
        module._record.runs.last = "kernel"
    return result


def _on_kernel(module: Foreign, kernel: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    shape = module.ensemble_shape
    if kernel is torch_nn.sequential:
        return kernel(module, *args, **kwargs)
    if len(shape) == 1:
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            args, kwargs = _unmark((args, kwargs))
        return kernel(module, *args, **kwargs)
    args, kwargs = _unmark(map_tensors(lambda x: x.flatten(1, len(shape)) if x.ndim else x, (args, kwargs)))
    result = kernel(merged(module), *args, **kwargs)
    return map_tensors(lambda y: y.unflatten(min(1, y.ndim - 1), shape), result)


def _invoke(method: str, member: Any, inputs: Any) -> Any:
    if isinstance(member, Foreign) and not is_hooked(member):  # an ensemble of ensembles, one axis at a time
        return _dispatch(member, method, *inputs)
    args, kwargs = inputs if shape_of(member) else map_shared(lambda value: map_tensors(clone, value), inputs)
    return (member if method == "forward" else getattr(member, method))(*args, **kwargs)


@torch.no_grad()
def _switch_mode(module: Foreign, switch: Callable[[Any], Any]) -> None:
    """Follow the members' own ``train`` or ``eval``, which may keep a part frozen or turn off their noise."""

    def on_member(member: Any, inputs: Any) -> None:
        switch(member)

    blanks: dict[Tensor, Tensor] = {}

    def blank(t: Tensor) -> Tensor:
        return blanks.setdefault(
            t, torch.empty(t.shape[1:], dtype=t.dtype, device="meta").requires_grad_(t.requires_grad)
        )

    with torch.inference_mode(False), torch.no_grad():  # so that writes are counted
        views = rebuild(module, blank, without_axis(0))
        watch = Watch(views)
        switch(views[module])
    written = [tensor for tensor, stand_in in blanks.items() if stand_in._version]
    if written or any(name != "training" for _, name in watch.changes()):
        loop.run(module, on_member, ())  # it does more than set flags, so it needs each member's data
        torch.autograd.graph.increment_version(written)  # for an enclosing ensemble to see
    for node, view in views.items():
        node.training = view.training
    for parameter in module.parameters():
        if parameter.requires_grad != blanks[parameter].requires_grad:
            parameter.requires_grad_(not parameter.requires_grad)


def _unmark(inputs: Any) -> Any:
    return map_shared(lambda value: value, inputs)
