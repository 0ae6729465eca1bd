"""Which kernel runs which type of module, and which types fuse with their neighbours."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from alf_lite import _torch
from alf_lite.core.graph import attributes, differs_by_member
from alf_lite.core.record import HOLDERS, is_hooked, is_ours, member_type, record_of
from alf_lite.kernels.activations import FUSED
from alf_lite.kernels.linear import Block

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

KERNELS: dict[type, Callable[..., Any]] = {}
STOCK_TYPES: dict[type, Any] = {}
"""The types of ``torch.nn`` that have a kernel of ours, each with the ``forward`` of torch's that it stands for."""
FUSERS: dict[type, Callable[[Any, list[Block]], bool]] = {}
"""For each type that can, a function that adds a module to a chain of linear layers and says whether it did."""
PAIRS: dict[tuple[type, type], Callable[[Any, Any], Any]] = {}
"""For two types that one kernel runs together, that kernel. It gets the first module."""
REGISTERED: list[type] = []
"""The types that users have registered a kernel for. Plans made before a registration are stale."""


def register_kernel(module_type: type[nn.Module]) -> Callable[[Kernel], Kernel]:
    """Decorator: run ensembles of exactly ``module_type`` with this function, in place of vmap or the loop.

    The kernel gets the ensemble, which has the member's attributes with every tensor ``[n, ...]``, and then
    the arguments of the call, ``[B, n, ...]``. It must not write into them. It may return
    ``NotImplemented`` to decline a call.

    >>> import torch
    >>> class Gain(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.gain = nn.Parameter(torch.ones(4))
    ...     def forward(self, x):
    ...         return x * self.gain
    >>> @register_kernel(Gain)
    ... def gain(ensemble, x):
    ...     return x * ensemble.gain  # [B, n, 4] * [n, 4]
    """
    if not (isinstance(module_type, type) and issubclass(module_type, nn.Module)):
        raise TypeError(f"register_kernel expected a subclass of nn.Module, got {module_type!r}")

    def register(kernel: Kernel) -> Kernel:
        KERNELS[module_type] = kernel
        REGISTERED.append(module_type)
        return kernel

    return register


def is_known(node: nn.Module) -> bool:
    """Whether a node's own code is ours, or stock code that has a kernel of ours. Its children may not be."""
    record = record_of(node)
    kind = record.member_type or type(node)
    is_function = node.__dict__.get("_elementwise", "") is None
    is_listed = kind in HOLDERS or is_ours(KERNELS.get(kind, kind))
    return is_listed and not (record.hooks or is_function or is_patched(kind))


def is_patched(kind: Any) -> bool:
    """Whether the program has replaced the ``forward`` of a stock type, so that our kernel would not follow it."""
    return kind in STOCK_TYPES and kind.forward is not STOCK_TYPES[kind]


def stock_forwards(nodes: Iterable[nn.Module]) -> list[Any]:
    """What a ``Guard`` must hold to notice that a stock type among these nodes gets patched."""
    kinds = list(STOCK_TYPES.keys() & map(member_type, nodes))
    return [_Forwards(kinds)] if kinds else []


class _Forwards:
    def __init__(self, kinds: list[type]) -> None:
        self.kinds = kinds

    def __iter__(self) -> Iterator[object]:
        return map(operator.attrgetter("forward"), self.kinds)


def can_skip(node: nn.Module) -> bool:
    """Whether a node's work may be done without calling it: its code is known, and nothing was added to it."""
    is_altered = is_hooked(node) or _torch.is_redirected(node) or differs_by_member(attributes(node))
    return is_known(node) and not is_altered


def fuse(module: nn.Module, blocks: list[Block]) -> bool:
    """Add ``module`` to a chain if it can be run as part of one, and say whether it was added."""
    add = FUSERS.get(member_type(module))
    return add is not None and can_skip(module) and add(module, blocks)


def fuse_dropout(blocks: list[Block], p: float) -> bool:
    """Add dropout to the last block of a chain, if that can be done."""
    # Dropout comes before the activation in a block. For these two the order makes no difference.
    if not blocks or blocks[-1].activation not in (None, "relu", "leaky_relu") or blocks[-1].eps is not None:
        return False
    if blocks[-1].dropout or not 0 < p < 1:
        return False
    blocks[-1] = blocks[-1]._replace(dropout=p)
    return True


def fuse_norm(blocks: list[Block], shape: Sequence[int], gain: Any, offset: Any, eps: float | None, rms: bool) -> bool:
    """Add layer norm or RMS norm to the last block of a chain, if that can be done."""
    if not blocks or blocks[-1].eps is not None or blocks[-1].activation is not None:
        return False
    weight = blocks[-1].weight
    if eps is None and weight.element_size() >= 4 and not _torch.is_any_autocast_enabled():
        eps = torch.finfo(weight.dtype).eps
    if eps is None or tuple(shape) != weight.shape[-2:-1]:
        return False
    blocks[-1] = blocks[-1]._replace(gain=gain, offset=offset, eps=eps, rms=rms)
    return True


def fuse_activation(name: str | None, blocks: list[Block]) -> bool:
    """End the last block of a chain with the activation ``name``, if that can be done."""
    if blocks and name in FUSED and blocks[-1].activation is None:
        blocks[-1] = blocks[-1]._replace(activation=name)
        return True
    return len(blocks) > 0 and name == "identity"
