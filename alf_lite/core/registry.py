"""Which kernel runs which type of module, and the fusing of neighbours in a container."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.core.graph import attributes, differs_by_member
from alf_lite.core.record import HOLDERS, has_global_hooks, is_hooked, is_ours, record_of
from alf_lite.errors import InputError
from alf_lite.kernels.activations import FUSED
from alf_lite.kernels.linear import Block, chain

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

KERNELS: dict[type, Callable[..., Any]] = {}
STOCK_TYPES: set[type] = set()
"""The types of ``torch.nn`` that have a kernel of ours."""
LINKS: dict[type, Callable[[Any, list[Block]], bool]] = {}
"""For each type that can, a function that adds a module to a chain of linear layers and says whether it did."""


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
        LINKS.pop(module_type, None)
        return kernel

    return register


def is_known(node: nn.Module) -> bool:
    """Whether a node's own code is ours, or stock code that has a kernel of ours. Its children may not be."""
    record = record_of(node)
    kind = record.member_type or type(node)
    is_function = node.__dict__.get("_elementwise", "") is None
    return not record.hooks and not is_function and (kind in HOLDERS or is_ours(KERNELS.get(kind, kind)))


def link(module: nn.Module, blocks: list[Block]) -> bool:
    """Add ``module`` to a chain if it can be run without calling it, and say whether it was added."""
    record = record_of(module)
    add = LINKS.get(record.member_type or type(module))
    is_altered = record.hooks or is_hooked(module) or _torch.is_redirected(module)
    if add is None or is_altered or differs_by_member(attributes(module)):
        return False
    return add(module, blocks)


def run_chain(steps: Sequence[nn.Module], start: int, stop: int, x: Any, run: Any = chain) -> tuple[Any, int]:
    """Run as many of ``steps[start:stop]`` as fuse into one kernel. Returns the value and the next step."""
    blocks: list[Block] = []
    end = start
    shape = steps[start].__dict__.get("ensemble_shape", ())
    while end < stop and len(shape) < 2 and steps[end].__dict__.get("ensemble_shape", ()) == shape:
        if not link(steps[end], blocks):
            break
        end += 1
    if end > start + 1 and isinstance(x, Tensor) and not has_global_hooks():
        try:
            return run(x, blocks), end
        except InputError:
            pass  # calling the steps one by one raises it again, with the path of the step at fault
    return x, start


def link_activation(name: str | None, blocks: list[Block]) -> bool:
    """End the last block of a chain with the activation ``name``, if that can be done."""
    if blocks and name in FUSED and blocks[-1].activation is None:
        blocks[-1] = blocks[-1]._replace(activation=name)
        return True
    return len(blocks) > 0 and name == "identity"
