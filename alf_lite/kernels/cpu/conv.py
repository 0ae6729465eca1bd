"""Launches a small convolution in two dimensions, as the passes of a ``Routine``.

The options are the strides, the paddings and whether ReLU follows, as five integers. The inputs are ``x`` as
``[B, n, C, H, W]``, the weight and the bias. None of them is empty, and the filters fit the padded image.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from alf_lite.kernels.cpu import launch
from alf_lite.kernels.cpu.launch import address, dense, padded, readable
from alf_lite.kernels.cpu.loading import LANES
from alf_lite.kernels.routine import Tensors

KERNELS = "conv_kernels"
ROWS = 96
"""Small images go into one product together, up to this many patches."""


class Call(NamedTuple):
    """The arguments of the tasks. What a task does not use is 0."""

    batch: int
    n: int
    channels: int
    height: int
    width: int
    filters: int
    kernel_height: int
    kernel_width: int
    down: int
    across: int
    top: int
    left: int
    relu: int
    out_height: int
    out_width: int
    size: int
    """The floats in a patch."""
    lanes: int
    """``filters`` in whole vectors."""
    stride: int
    """From one patch to the next. A vector comes before each, and ends in the 1 that meets the bias."""
    images: int
    """How many go into one product."""
    image: int
    """The floats of scratch space for a padded image."""
    weight: int
    bias: int
    x: int
    x_row: int
    x_member: int
    x_channel: int
    x_down: int
    x_across: int
    y: int
    """``[n, B, filters, pixels]``, as is its gradient."""
    scratch: int
    each: int
    slots: int
    y_grad: int = 0
    x_grad: int = 0
    weight_grad: int = 0
    bias_grad: int = 0


def allocate(options: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    shape, weight, (down, across, top, left, _) = inputs[0].shape, inputs[1].shape, map(int, options.split())
    height, width = (shape[3] + 2 * top - weight[3]) // down + 1, (shape[4] + 2 * left - weight[4]) // across + 1
    return [_by_member(*shape[:2], weight[1], height, width)]


def forward(options: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    (y,) = allocate(options, inputs, taped)
    _launch(options, ["forward"], inputs, y)
    # ReLU's backward pass reads the output, as torch's does, so it is fused only outside torch.compile.
    return [y, y] if taped and options.endswith("1") else [y]


def backward(
    options: str, inputs: Tensors, tape: list[Tensor], grads: Tensors, wanted: Sequence[bool]
) -> list[Tensor | None]:
    y, y_grad = (t if t is None else dense(t.transpose(0, 1)).transpose(0, 1) for t in (*tape, None)[:1] + tuple(grads))
    found = [_by_member(*inputs[0].shape) if wanted[0] else None]
    found += [launch.empty(*t.shape) if want else None for t, want in zip(inputs[1:], wanted[1:], strict=True)]
    _launch(options, ["backward", "gather"] if any(wanted[1:]) else ["backward"], inputs, y, y_grad, *found)
    return found


def _launch(options: str, tasks: list[str], inputs: Tensors, y: Tensor | None, *grads: Tensor | None) -> None:
    """Check every tensor against the sizes of ``x`` and the weight, and run the tasks."""
    x, weight, bias = readable(inputs[0]), dense(inputs[1]), None if inputs[2] is None else dense(inputs[2])
    settings = down, across, top, left, _ = [*map(int, options.split())]
    (batch, n, channels, height, width), (_, filters, _, *kernel) = x.shape, weight.shape
    sides = (height + 2 * top - kernel[0]) // down + 1, (width + 2 * left - kernel[1]) // across + 1
    size, lanes, pixels = channels * kernel[0] * kernel[1], padded(filters), sides[0] * sides[1]
    stride, images = LANES + padded(size), max(ROWS // pixels, 1)
    image = padded((height + 2 * top) * (width + 2 * left) * channels) + LANES
    each = 2 * image + (size + 1) * lanes + filters * stride + images * pixels * (stride + 2 * lanes) + 2 * LANES
    workers = min(launch.workers_for(batch * n * pixels * (size + 8) * lanes), batch * n)
    scratch = launch.empty(workers * each)
    slots = launch.empty((n + workers - 1) * (size + 1) * lanes) if "gather" in tasks else None
    out = batch, n, filters, *sides
    call = Call(
        *(batch, n, channels, height, width, filters, *kernel, *settings, *sides, size, lanes, stride, images, image),
        *(address(weight, (n, filters, channels, *kernel)), address(bias, (n, filters)), address(x), *x.stride()),
        *(address(y, out), address(scratch), each, address(slots)),
        *map(address, grads, (out, x.shape, weight.shape, (n, filters))),
    )
    for task in tasks:
        launch.launch(KERNELS, task, workers, call)


def _by_member(batch: int, n: int, channels: int, height: int, width: int) -> Tensor:
    """An empty tensor in which each member's images lie together, in torch's usual layout."""
    image = channels * height * width
    return launch.empty(batch, n, channels, height, width, strides=(image, batch * image, height * width, width, 1))
