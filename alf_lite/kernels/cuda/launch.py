"""Says whether the Triton kernels can run on a device, compiles them, and launches them."""

import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alf_lite import _torch
from alf_lite.kernels.context import is_ordinary
from alf_lite.kernels.cpu.loading import CHOICE
from alf_lite.kernels.memory import readable, start_of

FLOATS, ALIGNED_FLOATS, INTEGER = "*fp32", "*fp32:16", "i64"
"""Types of arguments. A number after a colon is one that the argument is always a multiple of."""
_OLDEST = (8, 0)  # the first with TF32


@dataclass(frozen=True)
class Tiles:
    """How a product is cut up: the most rows and features in a result, and the terms summed at a time."""

    rows: int
    features: int
    depth: int
    warps: int
    stages: int
    precision: str


class Matrix(NamedTuple):
    """An argument that is ``[slots, rows, features]``, with the features side by side in memory."""

    start: Any
    slot: Any
    row: Any


def matrix(x: Tensor, device: int, copies: list[Tensor]) -> tuple[tuple[int, int, int], bool]:
    """``[rows, slots, features]`` as a ``Matrix``, and whether all its rows are aligned."""
    start, (row, slot, step) = start_of(x := readable(x), device), x.stride()
    if step != 1 and x.shape[2] != 1:
        x = x.contiguous()
        start, (row, slot, _) = x.data_ptr(), x.stride()
    copies.append(x)
    return (start, slot, row), not (start & 15 or (slot | row) & 3)


def matrix_type(aligned: bool) -> Matrix:
    return Matrix(ALIGNED_FLOATS, "i64:4", "i64:4") if aligned else Matrix(FLOATS, INTEGER, INTEGER)


def takes(first: Tensor, *others: Tensor) -> bool:
    """Whether these tensors are of a kind that the kernels take: ordinary float32 on one GPU that can run them."""
    device = first.device
    if device.type != "cuda" or any(t.device != device for t in others) or torch.is_autocast_enabled("cuda"):
        return False
    return is_ordinary(first, *others) and obstacle(device.index) is None


@_torch.constant_when_compiled
def obstacle(device: int) -> str | None:
    """Why the kernels cannot run on this GPU, or None."""
    return _obstacle(device)


@functools.cache
def _obstacle(device: int) -> str | None:
    if CHOICE == "portable":
        return "ALF_LITE_KERNELS=portable"
    if torch.version.hip or torch.cuda.get_device_capability(device) < _OLDEST:
        return "the kernels need an NVIDIA GPU of compute capability 8.0 or more"
    if CHOICE != "triton":
        return "a GPU gets the kernels only with ALF_LITE_KERNELS=triton"
    try:
        Kernel("tiles.nothing", {}, None, 1, 1, device)
    except ImportError:
        return "Triton is not installed"
    except Exception as error:  # it needs a C compiler, Python's headers and a folder for its cache
        warnings.warn(f"alf_lite uses torch's operators, as Triton does not work here: {error}", stacklevel=2)
        return f"Triton does not work ({type(error).__name__})"
    return None


def precision() -> str:
    """That of the products: TF32 where the user allows it to torch's, and otherwise as good as float32."""
    return "tf32" if _torch.gpu_precision() == "tf32" else "tf32x3"


@functools.cache
def processors(device: int) -> int:
    """How many programs it takes to keep a GPU busy."""
    return torch.cuda.get_device_properties(device).multi_processor_count


def power_of_two(size: int) -> int:
    """The smallest side of a tile that holds ``size``."""
    return max(1 << (size - 1).bit_length(), 16)


def empty(like: Tensor, *shape: int, strides: tuple[int, ...] | None = None) -> Tensor:
    """Memory for a kernel to write. All of it comes from here, so that tests can put guards around it."""
    return like.new_empty(shape) if strides is None else like.new_empty_strided(shape, strides)


def kernel(name: str, types: dict[str, Any], plan: object, tiles: Tiles, device: int) -> "Kernel":
    """A ``Kernel``, which is made only once."""
    return compiled(name, tuple(types.items()), plan, tiles.warps, tiles.stages, device)


@functools.lru_cache(512)
def compiled(name: str, types: tuple[tuple[str, Any], ...], *rest: Any) -> "Kernel":
    return Kernel(name, dict(types), *rest)


class Kernel:
    """A function compiled for one GPU and one ``plan``, which is its last argument.

    Calling a ``triton.jit`` function would work out the types of its arguments each time, which takes longer than
    the launch. So ``types`` states them, in tuples nested as the arguments are.
    """

    def __init__(self, name: str, types: dict[str, Any], plan: object, warps: int, stages: int, device: int) -> None:
        self.plan: Any = plan
        self.device = device
        with torch.cuda.device(device):
            self.compiled = build(name, types, plan, warps, stages)
            self.compiled[1, 1, 1]  # loads it

    def __call__(self, programs: int, *arguments: Any) -> None:
        """Start on the current stream. The caller keeps alive every tensor whose address is among the arguments."""
        if _torch.current_gpu() != self.device:
            with torch.cuda.device(self.device):
                return self(programs, *arguments)
        self.compiled[programs, 1, 1](*arguments, self.plan, stream=_torch.current_stream(self.device))


def function(name: str) -> Callable[..., Any]:
    """The Triton function ``module.name``."""
    module, _, name = name.partition(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def build(name: str, types: dict[str, Any], plan: object, warps: int, stages: int, target: object = None) -> Any:
    """Compile for the current GPU or for ``target``, or fetch the result from Triton's cache."""
    compiler = importlib.import_module("triton.compiler")
    signature = {key: _without_multiples(kind) for key, kind in types.items()} | {"plan": "constexpr"}
    hints = {path: [["tt.divisibility", multiple]] for path, multiple in _multiples(tuple(types.values()), ())}
    source = compiler.ASTSource(function(name), signature, {"plan": _constant(plan)}, hints)
    options = {"num_warps": warps, "num_stages": stages, "debug": True, "sanitize_overflow": False}  # keeps asserts
    return compiler.compile(source, target, options)


def _constant(value: Any) -> Any:
    """Triton takes a field of a constant for a constant only if it is marked as one too."""
    if is_dataclass(value) and not isinstance(value, type):
        value = replace(value, **{name: _constant(field) for name, field in vars(value).items()})
    elif isinstance(value, tuple):
        return tuple(map(_constant, value))
    return importlib.import_module("triton.language").constexpr(value)


def _without_multiples(kind: Any) -> Any:
    if isinstance(kind, str):
        return kind.partition(":")[0]
    return getattr(kind, "_make", tuple)(map(_without_multiples, kind))


def _multiples(kind: Any, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], int]]:
    if not isinstance(kind, str):
        for i, part in enumerate(kind):
            yield from _multiples(part, (*path, i))
    elif ":" in kind:
        yield path, int(kind.partition(":")[2])
