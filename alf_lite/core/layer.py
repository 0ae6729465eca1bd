"""``Layer``, the base of our modules, and ``Lambda``, a function as a layer."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from alf_lite.core import stacking
from alf_lite.core.graph import clone, merged
from alf_lite.core.initialisation import Init
from alf_lite.core.plans import Planner, run_planned
from alf_lite.core.record import Batched, Writes, calling, describe, is_hooked, member_type
from alf_lite.core.registry import FUSERS, KERNELS, fuse_activation, is_known
from alf_lite.core.stages import Run
from alf_lite.core.values import check_members, map_tensors
from alf_lite.errors import InputError, locate
from alf_lite.kernels import activations
from alf_lite.nest import Nest
from alf_lite.nest import describe as describe_nest
from alf_lite.specs import TensorSpec

Self = TypeVar("Self", bound="Layer")
T = TypeVar("T")


class Layer(Batched):
    """A module that maps ``x`` to ``y``, written once for plain use and for ensembles.

    ``ensemble_shape`` is empty when it is plain, and ``(n,)`` in an ensemble, where its tensors are
    ``[n, ...]`` and its inputs ``[B, n, ...]``. A subclass that overrides ``forward`` is foreign code, and
    sees one member at a time, unless it sets ``batched = True`` to say that it handles those axes itself.
    """

    batched: ClassVar[bool]
    _takes_nests: ClassVar[bool] = False
    _is_container: ClassVar[bool] = False
    _same_for_all: ClassVar[bool] = False
    """Whether it has no weights and draws nothing, so that a plan may run it once on an input that is shared."""
    _one_axis: ClassVar[bool] = False
    """Whether ``_compute`` calls kernels, and so needs the axes of nested ensembles merged into one."""

    def forward(self, x: Nest) -> Nest:
        shape = self.ensemble_shape
        try:
            y = run_planned(self, x, type(self)._prepare) if self._is_container else NotImplemented
            if y is not NotImplemented:
                return y
            self._check(x)
            if len(shape) > 1 and self._one_axis:
                return merged(self)._compute(x.flatten(1, len(shape))).unflatten(1, shape)
            return self._compute(x)
        except Exception as error:
            locate(error, self)
            raise

    def _check(self, x: Nest) -> None:
        if not (isinstance(x, Tensor) or self._takes_nests):
            raise InputError(f"expected a tensor, got {describe_nest(x)}")
        if self.ensemble_shape:
            check_members(x, self.ensemble_shape)

    def _compute(self, x: Nest) -> Nest:
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def _prepare(self, planner: Planner, x: Nest) -> tuple[Nest, Run]:
        """Run as part of a plan. Returns the result, and how to run on later inputs of this kind."""
        if type(self).forward is not Layer.forward and not self._is_container:
            return self.forward(x), type(self).forward
        self._check(x)
        return self._prepare_checked(planner, x)

    def _prepare_checked(self, planner: Planner, x: Nest) -> tuple[Nest, Run]:
        return self._compute(x), type(self)._compute

    def _planned_parts(self) -> list[Any] | None:
        """What ``_prepare`` hands to the planner, if it is a container."""
        return None

    def make_parallel(self: Self, n: int, init: Init | None = None) -> Self:
        """``n`` freshly initialised copies of this module, as one that runs on ``[B, n, ...]``."""
        return stacking.make_parallel(self, n, init)

    def axis(self, dim: int, x: Tensor) -> int:
        """The real axis of ``x`` for ``dim``, which counts neither the batch nor the members."""
        leading = 1 + len(self.ensemble_shape)
        if not leading - x.ndim <= dim < x.ndim - leading:
            raise InputError(
                f"dim {dim} is out of range: input {list(x.shape)} has {max(x.ndim - leading, 0)} feature axes"
            )
        return dim + (x.ndim if dim < 0 else leading)

    def _each_member(self, tensor: Tensor) -> Iterable[Tensor]:
        """One slice of ``tensor`` for each member, so that an initialiser never sees a member axis."""
        return tensor.detach().flatten(0, len(self.ensemble_shape) - 1) if self.ensemble_shape else [tensor]


class Lambda(Layer):
    """A function as a layer. In an ensemble it sees one member's ``[B, ...]`` at a time.

    Args:
        func: Any function of a tensor or nest. It gets a copy, so it may work in place.

    >>> import torch
    >>> Lambda(lambda x: x.mean(1)).make_parallel(3)(torch.ones(8, 3, 4)).shape
    torch.Size([8, 3])
    """

    batched = False

    def __init__(self, func: Callable[..., Any]) -> None:
        super().__init__()
        if not callable(func) or isinstance(func, type):
            raise TypeError(f"expected a module or a function, got {describe(func)}" + _call_advice(func))
        self.func = func
        self._elementwise = activations.name_of(func)

    def forward(self, *args: Any, **kwargs: Any) -> Nest:
        if self._elementwise and len(args) == 1 and not kwargs:
            return activations.activate(self._elementwise, args[0])
        try:
            return self.func(*map_tensors(clone, args), **kwargs)
        except Exception as error:
            locate(error, self)
            raise

    def _settings(self) -> str:
        return "" if isinstance(self.func, nn.Module) else getattr(self.func, "__name__", repr(self.func))


def _lambda_kernel(m: Any, *args: Any, **kwargs: Any) -> Any:
    return Lambda.forward(m, *args) if m._elementwise and len(args) == 1 and not kwargs else NotImplemented


KERNELS[Lambda] = _lambda_kernel
FUSERS[Lambda] = lambda m, blocks: fuse_activation(m._elementwise, blocks)


def as_module(step: Any) -> nn.Module:
    """A module as it is, and a function as a ``Lambda``."""
    return step if isinstance(step, nn.Module) else unbound(Lambda)(step)


def unbound(cls: Callable[..., T]) -> Callable[..., T]:
    """The constructor of ``cls`` without its gin bindings, for the parts that a module builds for itself."""
    return functools.partial(_construct, cls)


def call_child(child: nn.Module, x: Nest, *rest: Any) -> Any:
    """Call a container's child. Plain foreign code gets a copy of ``x``, as it does in an ensemble."""
    if not isinstance(child, Batched):
        if not is_known(child) or type(child) is nn.Sequential or vars(child).get("inplace") or is_hooked(child):
            x = map_tensors(clone, x)
    elif child._record.member_type is not None and not torch.compiler.is_compiling():
        return calling(Writes.NONE, child, x, *rest)
    return child(x, *rest)


def input_spec(module: nn.Module) -> Nest:
    """The spec of the input of ``module`` with its member axes, or None if that cannot be told."""
    kind, state = member_type(module), vars(module)
    if kind is nn.Sequential and module._modules:
        return input_spec(next(module.children()))
    if kind is nn.Linear:
        return TensorSpec((*state.get("ensemble_shape", ()), state["in_features"]), "float32")
    return getattr(module, "input_tensor_spec", None) if isinstance(module, Layer) else None


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = cls.__new__(cls)
    inspect.unwrap(cls.__init__)(instance, *args, **kwargs)
    return instance


def _call_advice(value: Any) -> str:
    return f"; write {value.__name__}(...) to build one" if isinstance(value, type) else ""
