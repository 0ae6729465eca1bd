"""Launches a layer norm that stands alone, as the passes of a ``Routine``.

The option is epsilon. The inputs are ``x`` as ``[n, rows, d]``, and the gain and the offset as ``[n, d]``. There is
at least one row, and ``d`` is at least ``LANES``.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from alf_lite.kernels.cpu import launch
from alf_lite.kernels.cpu.launch import address, padded
from alf_lite.kernels.memory import dense, readable
from alf_lite.kernels.routine import Tensors

KERNELS = "norm_kernels"


class Call(NamedTuple):
    """The arguments of the tasks. What a task does not use is 0."""

    n: int
    rows: int
    size: int
    width: int
    """``size`` in whole vectors."""
    eps: float
    x: int
    x_member: int
    x_row: int
    y: int
    """The output or its gradient."""
    y_member: int
    y_row: int
    gain: int
    offset: int
    slots: int
    x_grad: int
    gain_grad: int
    offset_grad: int


def allocate(eps: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    return [launch.empty(*inputs[0].shape)]


def forward(eps: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    results = allocate(eps, inputs, taped)
    _launch(eps, ["forward"], inputs, results[0], [None] * 3)
    return results


def backward(
    eps: str, inputs: Tensors, tape: list[Tensor], grads: Tensors, wanted: Sequence[bool]
) -> list[Tensor | None]:
    found = [launch.empty(*t.shape) if want else None for t, want in zip(inputs, wanted, strict=True)]
    _launch(eps, ["backward", "gather"], inputs, grads[0], found)
    return found


def _launch(eps: str, tasks: list[str], inputs: Tensors, y: Tensor, grads: Tensors) -> None:
    """Check every tensor against the sizes of ``x``, and run the tasks."""
    x, y = (readable(t if t.stride(-1) == 1 else t.contiguous()) for t in (inputs[0], y))
    (n, rows, size), gain, offset = x.shape, dense(inputs[1]), dense(inputs[2])
    workers = min(launch.workers_for(16 * x.numel()), n * rows)
    slots = launch.empty((n + workers - 1) * 2 * padded(size)) if "gather" in tasks else None
    arguments = [
        *(n, rows, size, padded(size), launch.bits(float(eps))),
        *(address(x), *x.stride()[:2], address(y, x.shape), *y.stride()[:2]),
        *(address(gain, (n, size)), address(offset, (n, size)), *map(address, (slots, *grads))),
    ]
    for task in tasks:
        launch.launch(KERNELS, task, workers, arguments)
