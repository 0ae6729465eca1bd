"""What every part of an ensemble knows about itself."""

import contextvars
import dataclasses
import enum
import sys
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.errors import type_name

# Modules that only hold others. They keep their class in an ensemble.
HOLDERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
WRAPPERS: dict[type, Any] = {}
"""For each base class, the class that stands for an ensemble of other people's subclasses of it."""
# Code in these modules rebuilds a layer around its weights, and would take the member axis for one of the layer's own.
_REBUILDERS = {f"torch.nn.utils.{name}" for name in ("parametrize", "parametrizations", "prune")}
_REBUILDERS |= {"torch.nn.utils.spectral_norm", "torch.nn.utils.weight_norm", "torch.nn.modules.batchnorm"}

Self = TypeVar("Self", bound="Batched")


class Way(enum.Enum):
    """How foreign code runs."""

    KERNEL = "kernel"
    VMAP = "vmap"
    LOOP = "loop"


class Writes(enum.Enum):
    """Which of the writes that foreign code makes into its arguments reach the caller."""

    NONE = enum.auto()
    """Our containers give each step a copy."""
    STORES = enum.auto()
    """For a user: ``cache[:, t] = h`` does, and ``x += 1`` on the way to the result does not."""
    ALL = enum.auto()
    """For a foreign parent, whose own tensors they are."""


WRITES = contextvars.ContextVar("writes", default=Writes.STORES)


class Runs:
    """How a wrapper last ran. Views of it share this, and copies start afresh."""

    way: Way | None = None
    reason = ""
    warned = False
    compiles_as_loop = False
    """Whether it has needed help under vmap that compiled code does not get."""

    def note(self, way: Way, reason: str = "") -> None:
        """Record a call."""
        self.way, self.reason = way, reason

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Runs, ()


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """What one node of an ensemble knows about its outermost member axis. It is the node's ``_record``."""

    inner: Any = None
    """The record that a member has, if the members are ensembles themselves."""
    origin: Any = None
    """How to initialise a member again; see ``initialisation``."""
    tensor_attributes: tuple[str, ...] = ()
    """The members' bare tensor attributes, which the ensemble keeps as non-persistent buffers."""
    aliases: tuple[str, ...] = ()
    """The attributes that refer to other parts of the graph, and so must follow a copy or a view of it."""
    member_type: Any = None
    """The members' class, if a wrapper stands in for it."""
    wraps: bool = False
    """Whether that wrapper came with this axis, and so goes with it."""
    hooks: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The members' own hook tables and instance ``forward``. Those on the node itself see the whole ensemble."""
    after_batch: int = 0
    """How many member axes follow a batch axis that is not the first; see ``axes``."""
    runs: Runs = dataclasses.field(default_factory=Runs)


PLAIN = Record()


class Batched(nn.Module):
    """A module that knows its member axes. Each of its tensors is ``[*ensemble_shape, ...]``."""

    ensemble_shape: tuple[int, ...] = ()
    _record: Record = PLAIN
    _parts: ClassVar[tuple[str, ...]] = ()
    """The names of the stock modules that this one builds for itself."""

    _attribute_table: ClassVar[Any] = vars(nn.Module)["__dict__"]
    """``__dict__`` by another name. The compiler of torch 2.11 can list this one."""

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__
        for table in ("_parameters", "_buffers"):
            if name in state.get(table, ()):
                if "_record" in state and not torch.compiler.is_compiling():
                    self._check_caller(name)
                return state[table][name]
        if name in state.get("_modules", ()):
            return state["_modules"][name]
        return self._missing(name)

    def _missing(self, name: str) -> Any:
        return super().__getattr__(name)

    def __delattr__(self, name: str) -> None:
        if self.ensemble_shape:
            self._check_caller(name)
        super().__delattr__(name)

    def _check_caller(self, name: str) -> None:
        """These functions of torch's have changed the module by the time that they call anything else of ours."""
        caller = sys._getframe(2)
        if caller.f_globals.get("__name__") in _REBUILDERS:
            raise ValueError(
                f"{caller.f_globals['__name__']} cannot work on {describe(self)}, whose {name!r} holds all members. "
                "Apply it to the plain module, or in the constructor, before make_parallel"
            )

    def apply(self: Self, fn: Callable[[nn.Module], object]) -> Self:
        """Call ``fn`` on each submodule. In an ensemble it gets each member's, with its plain class and shapes."""
        return WRAPPERS[nn.Module].apply(self, fn) if self.ensemble_shape else super().apply(fn)  # type: ignore[arg-type]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_layout(tensor: Tensor) -> Tensor:
            """A memory format describes one member's tensor. Stacked ones stay contiguous, and kernels lay them out."""
            if tensor.ndim not in (4, 5) or not tensor.is_contiguous():
                return fn(tensor)
            try:
                return fn(tensor).contiguous()
            except RuntimeError:  # the format is for another number of axes
                return fn(tensor.flatten()).view(tensor.shape)

        return super()._apply(keeping_layout if self.ensemble_shape else fn, recurse)

    def __setattr__(self, name: str, value: Any) -> None:
        self._check_child(name, value)
        if (
            self.ensemble_shape
            and isinstance(value, Tensor)
            and (isinstance(value, nn.Parameter) or name in self._buffers)
        ):
            check_stacked(name, value, self.ensemble_shape[0])
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._check_child(name, module)
        super().add_module(name, module)

    def _check_child(self, name: str, child: Any) -> None:
        shape = self.ensemble_shape
        if isinstance(child, nn.Module) and shape_of(child)[: len(shape)] != shape:
            raise ValueError(
                f"{type_name(self)}.{name} must be an ensemble of {shape[0]} like its parent, got "
                f"{describe(child)}; pass make_parallel(module, {shape[0]})"
            )

    def extra_repr(self) -> str:
        size = ["n=" + "x".join(map(str, self.ensemble_shape))] if self.ensemble_shape else []
        return ", ".join(filter(None, [self._settings(), *size]))

    def _settings(self) -> str:
        return ""


def shape_of(module: Any) -> tuple[int, ...]:
    """The member axes of a module; empty if it is plain."""
    return getattr(module, "ensemble_shape", ())


def record_of(module: nn.Module) -> Record:
    """The record of a node of an ensemble. That of a plain module is blank."""
    return module.__dict__.get("_record", PLAIN)


def calling(writes: Writes, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call ``function`` with ``WRITES`` set."""
    context = contextvars.copy_context()
    context.run(WRITES.set, writes)
    return context.run(function, *args, **kwargs)


def check_stacked(path: str, tensor: Tensor, n: int) -> None:
    """Refuse a parameter or buffer without its member axis, whose entries would be dealt out to the members."""
    if tensor.shape[:1] != (n,):
        raise ValueError(
            f"each tensor of an ensemble must be [{n}, ...], but {path!r} is {list(tensor.shape)}; "
            "to give all members one value, write it into the existing tensor with copy_"
        )


def member_type(module: nn.Module) -> type:
    """The class of a plain module, or of an ensemble's members."""
    return module.__dict__.get("_record", PLAIN).member_type or type(module)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside what ``torch.compile`` returns, and any other module as it is."""
    return module._modules.get("_orig_mod", module)  # type: ignore[return-value]


def describe(value: Any) -> str:
    """A module or other object as a phrase for a message."""
    if not isinstance(value, nn.Module):
        return f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
    shape = shape_of(value)
    return f"an ensemble of {shape[0]} {type_name(value)}" if shape else f"a plain {type_name(value)}"


def is_hooked(module: nn.Module) -> bool:
    """Whether calling ``module`` does more than run the ``forward`` of its class."""
    state = module.__dict__
    is_parametrised = "parametrizations" in state["_modules"] and "_record" not in state
    return _torch.has_call_hooks(state) or "forward" in state or is_parametrised


def is_ours(definition: Any) -> bool:
    """Whether this library defines a class or function."""
    return (definition.__module__ or "").startswith("alf_lite.")


def needs_wrapper(module: nn.Module) -> bool:
    """Whether ``module`` is foreign code, which cannot be trusted with member axes."""
    if is_hooked(module):
        return True
    for cls in type(module).__mro__:
        if "batched" in vars(cls) and isinstance(module, Batched):
            return not vars(cls)["batched"]
        if "forward" in vars(cls) or "__call__" in vars(cls):
            return not is_ours(cls) and type(module) not in HOLDERS
    return True
