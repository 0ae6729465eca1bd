"""Launches normalisation over the batch, as the passes of a ``Routine``.

The option is epsilon. The inputs are ``x`` as ``[rows, n, d]``, and as ``[n, d]`` its ``moments``, the gain and the
offset. There is at least one row, and ``d`` is at least ``LANES``.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from alf_lite.kernels.cpu import launch
from alf_lite.kernels.cpu.launch import address
from alf_lite.kernels.memory import dense, readable
from alf_lite.kernels.routine import Tensors

KERNELS = "batch_norm_kernels"
BLOCK = 128
"""The features that one job takes through all of a member's rows."""


class Call(NamedTuple):
    """The arguments of the tasks. What a task does not use is 0."""

    rows: int
    n: int
    size: int
    eps: float
    x: int
    x_row: int
    x_member: int
    y: int
    """The output or its gradient."""
    y_row: int
    y_member: int
    x_grad: int
    mean: int
    variance: int
    gain: int
    offset: int
    """In a backward pass, its gradient."""
    gain_grad: int


def moments(x: Tensor) -> list[Tensor]:
    """The mean and the biased variance over the rows, outside autograd."""
    found = [launch.empty(*x.shape[1:]) for _ in range(2)]
    _launch("moments", "0", x, x, None, *found, None, None, None)
    return found


def allocate(eps: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    rows, n, size = inputs[0].shape
    return [launch.empty(rows, n, size, strides=(size, rows * size, 1))]


def forward(eps: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    results = allocate(eps, inputs, taped)
    _launch("forward", eps, inputs[0], results[0], None, *inputs[1:], None)
    return results


def backward(
    eps: str, inputs: Tensors, tape: list[Tensor], grads: Tensors, wanted: Sequence[bool]
) -> list[Tensor | None]:
    x_grad = allocate(eps, inputs, False)[0] if wanted[0] else None
    gain_grad, offset_grad = (launch.empty(*inputs[0].shape[1:]) for _ in range(2))
    _launch("backward", eps, inputs[0], grads[0], x_grad, *inputs[1:4], offset_grad, gain_grad)
    return [x_grad, None, None, gain_grad if wanted[3] else None, offset_grad if wanted[4] else None]


def _launch(task: str, eps: str, x: Tensor, y: Tensor, x_grad: Tensor | None, *vectors: Tensor | None) -> None:
    """Check every tensor against the sizes of ``x``, and run the task."""
    x, y = (readable(t if t.stride(-1) == 1 else t.contiguous()) for t in (x, y))
    (rows, n, size), kept = x.shape, [t if t is None else dense(t) for t in vectors]
    arguments = [
        *(rows, n, size, launch.bits(float(eps))),
        *(address(x), *x.stride()[:2], address(y, x.shape), *y.stride()[:2], address(x_grad)),
        *[address(t, (n, size)) for t in kept],
    ]
    launch.launch(KERNELS, task, min(launch.workers_for(16 * x.numel()), n * -(-size // BLOCK)), arguments)
