"""The wrapper that makes any ``nn.Module`` an ensemble, and runs it on a kernel if there is one."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.core import axes
from alf_lite.core.graph import attributes, blank_member, differs_by_member, merged
from alf_lite.core.layer import Layer, call_child
from alf_lite.core.origins import note_setting
from alf_lite.core.plans import Planner
from alf_lite.core.record import WRAPPERS, Batched, Runs, Way, is_hooked, shape_of
from alf_lite.core.registry import KERNELS, is_patched
from alf_lite.core.stages import Run, stages_of
from alf_lite.core.values import check_members, map_shared, map_tensors
from alf_lite.errors import locate
from alf_lite.foreign import dispatch, torch_nn, tracing
from alf_lite.foreign.apply import apply_to_members
from alf_lite.foreign.arguments import Call, Inputs, ensembles_in
from alf_lite.foreign.mentions import names_in_method
from alf_lite.foreign.side_effects import SAVERS, SEEDERS, watching_calls

Self = TypeVar("Self", bound="Foreign")
_WATCHED = SAVERS | SEEDERS


class Foreign(Batched):
    """An ensemble of any module. It has the member's children, tensors, attributes and methods."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call(self, "forward", *args, **kwargs)

    def _missing(self, name: str) -> Any:
        kind = self._record.member_type
        if kind is None or name.startswith("__") or not hasattr(kind, name):
            raise AttributeError(f"this ensemble of {self._get_name()} has no attribute {name!r}")
        found = getattr(kind, name)
        if isinstance(found, (property, functools.cached_property)):
            return _run(self, lambda member, _: getattr(member, name), ((), {}), axis=0)
        return Method(self, name) if inspect.isfunction(found) else found

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(self._record.member_type, name, None), property):
            raise AttributeError(f"{name!r} is a property of each member; set the attribute behind it, or use a method")
        super().__setattr__(name, value)
        note_setting(self, name, value)

    def train(self: Self, mode: bool = True) -> Self:
        if self._record.member_type.train is nn.Module.train:
            return super().train(mode)
        return _for_each_member(self, lambda member: member.train(mode))

    def eval(self: Self) -> Self:
        if self._record.member_type.eval is nn.Module.eval:
            return super().eval()
        return _for_each_member(self, lambda member: member.eval())

    def apply(self: Self, fn: Callable[[nn.Module], object]) -> Self:
        apply_to_members(self, fn)
        return self

    def _prepare(self, planner: Planner, x: Any) -> tuple[Any, Run]:
        """A plan calls the kernel of known code directly."""
        kernel = kernel_for(self)
        if kernel is torch_nn.sequential:
            return torch_nn.prepare_sequential(self, planner, check_members(x, self.ensemble_shape))
        is_direct = kernel is not None and isinstance(x, Tensor) and not self._record.after_batch
        y = kernel(self, check_members(x, self.ensemble_shape)) if kernel and is_direct else NotImplemented
        return planner.opaque(call_child, self, x) if y is NotImplemented else (y, kernel)  # type: ignore[return-value]

    def _planned_parts(self) -> list[Any] | None:
        steps: list[Any] = list(self._modules.values())
        return [stage.target for stage in stages_of(steps)] if kernel_for(self) is torch_nn.sequential else None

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


class Method:
    """A method of the members, bound to their ensemble."""

    def __init__(self, ensemble: Foreign, name: str) -> None:
        self.__self__, self.__name__ = ensemble, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call(self.__self__, self.__name__, *args, **kwargs)


def split_method(value: Any) -> tuple[Any, str]:
    """The module and the name of a bound method. Anything else goes with ``"forward"``."""
    is_method = isinstance(value, (Method, MethodType)) and isinstance(value.__self__, nn.Module)
    return (value.__self__, value.__name__) if is_method else (value, "forward")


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
    """The kernel for the exact type of the members, unless hooks or their own settings make them do something else."""
    record = module._record
    kernel = None if record.hooks or is_patched(record.member_type) else KERNELS.get(record.member_type)
    return None if kernel is None or differs_by_member(attributes(module)) else kernel


def _dispatch(module: Foreign, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kernel = kernel_for(module) if method == "forward" else None
    result = NotImplemented if kernel is None else _on_kernel(module, kernel, args, kwargs)
    if result is NotImplemented:
        return _run(module, functools.partial(_invoke, method), (args, kwargs))
    if not torch.compiler.is_compiling():
        module._record.runs.note(Way.KERNEL)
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


def _run(module: Foreign, invoke: Callable[[Any, Inputs], Any], inputs: Inputs, axis: int = 1) -> Any:
    call = Call([module, *ensembles_in(inputs, module.ensemble_shape[0])], invoke, inputs, axis)
    # A graph break inside a loop makes torch.compile give up this whole frame, which then runs uncompiled.
    traced = []
    for _ in range(torch.compiler.is_dynamo_compiling()):
        traced.append(tracing.run(call))
    return traced[0] if traced else _run_uncompiled(call)


_run_uncompiled = _torch.hidden_from_compiler(dispatch.run)


def _invoke(method: str, member: Any, inputs: Inputs) -> Any:
    if isinstance(member, Foreign) and not is_hooked(member):  # an ensemble of ensembles, one axis at a time
        return _dispatch(member, method, *inputs)
    function = member if method == "forward" else getattr(member, method)
    if torch.compiler.is_compiling() or not _needs_watching(type(member), method, inputs):
        return function(*inputs[0], **inputs[1])
    with watching_calls():
        return function(*inputs[0], **inputs[1])


def _needs_watching(cls: type, method: str, inputs: Inputs) -> bool:
    has_path = method != "forward" and any(map(_is_path, (*inputs[0], *inputs[1].values())))
    return has_path or not _WATCHED.isdisjoint(names_in_method(cls, method))


def _is_path(value: object) -> bool:
    return isinstance(value, str) or hasattr(type(value), "__fspath__")


def _for_each_member(module: Self, switch: Callable[[Any], Any]) -> Self:
    """Follow the members' own ``train`` or ``eval``, which may keep a part frozen or turn off their noise."""
    with torch.no_grad():
        _run_uncompiled(Call([module], lambda member, _: switch(member), ((), {})))
    return module


def _unmark(inputs: Any) -> Any:
    return map_shared(lambda value: value, inputs)
