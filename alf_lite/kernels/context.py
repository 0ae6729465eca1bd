"""What a kernel may assume about its inputs and about how it is being run."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.errors import InputError

# Slicing and expanding cost more than they save on fewer elements than this.
_WORTH_SHARING = 4096
# Other subclasses, such as a DTensor, may have no memory for a compiled kernel to read.
_ORDINARY = (Tensor, nn.Parameter)


def is_recording() -> bool:
    """Whether the operators are being saved for use elsewhere, so must be stock ones and fit any batch."""
    return _torch.is_exporting() or torch.jit.is_tracing()


def is_transformed() -> bool:
    """Whether a ``torch.func`` transform or forward-mode differentiation is active."""
    active = _torch.are_functorch_transforms_active
    return active is None or active() or _torch.is_forward_mode()


def is_eager() -> bool:
    """Whether operators simply run: nothing compiles, records or transforms them."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transformed())


def is_watched() -> bool:
    """Whether something such as ``make_fx`` or a FLOP counter must see every operator, outside ``torch.compile``."""
    return not torch.compiler.is_compiling() and _torch.dispatch_mode_count() > 0


def is_ordinary(*tensors: Tensor) -> bool:
    """Whether these tensors are float32 with memory of their own, and nothing needs to see the operators on them."""
    for tensor in tensors:
        if tensor.dtype is not torch.float32 or tensor.layout is not torch.strided:
            return False
        if type(tensor) not in _ORDINARY and not (
            type(tensor) in _torch.TRACED_TENSORS and torch.compiler.is_compiling()
        ):
            return False
    return not (is_recording() or is_transformed() or is_watched())


def is_tunable(*tensors: Tensor) -> bool:
    """Whether these tensors are of a kind that the compiled CPU kernels take."""
    return False not in [t.is_cpu for t in tensors] and not torch.is_autocast_enabled("cpu") and is_ordinary(*tensors)


def is_shared(x: Tensor, axis: int = 1) -> bool:
    """Whether all members see the same data in ``x``, so that work on it can be done once.

    An input that needs a gradient does not count: each member owes it a gradient of its own.
    """
    return (
        x.stride(axis) == 0
        and not (x.requires_grad and torch.is_grad_enabled())
        and not (is_recording() or is_transformed())
    )


def once(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Apply a deterministic function without weights to ``[B, n, ...]``, keeping shared inputs shared."""
    first = inputs[0]
    if not is_recording() and first.numel() >= _WORTH_SHARING and all(is_shared(x) for x in inputs):
        y = function(*[x[:, :1] for x in inputs])
        return y.expand(-1, first.shape[1], *y.shape[2:])
    return function(*inputs)


def with_contiguous_grad(weight: Tensor) -> Tensor:
    """A contiguous tensor, such that its gradient is too. Fused optimisers are wrong when the strides differ."""
    if torch.is_grad_enabled() and weight.requires_grad and not is_recording():
        return weight.reshape(-1).view(weight.shape)
    return weight


def check_features(x: Tensor, sizes: tuple[int, ...], leading: int = 2) -> None:
    """Check that ``x`` ends in ``sizes``, after at least ``leading`` batch and member axes."""
    if x.ndim < leading + len(sizes) or x.shape[-len(sizes) :] != sizes:
        wanted = ", ".join([*("B", "n")[:leading], "...", *map(str, sizes)])
        raise InputError(f"expected input [{wanted}], got {list(x.shape)}")


def check_channels(x: Tensor, channels: int, spatial: tuple[int, ...] | None, leading: int = 2) -> None:
    """Check that ``x`` is ``[B, n, channels, ...]``, with one of the allowed numbers of ``spatial`` axes."""
    extra = x.ndim - leading - 1
    if extra < 0 or x.shape[leading] != channels or (spatial is not None and extra not in spatial):
        rest = ["..."] if spatial is None or len(spatial) > 1 else "DHW"[3 - spatial[0] :]
        wanted = ", ".join([*("B", "n")[:leading], str(channels), *rest])
        raise InputError(f"expected input [{wanted}], got {list(x.shape)}")
