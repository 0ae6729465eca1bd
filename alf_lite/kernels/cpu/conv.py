"""Launches a convolution in two dimensions, as the passes of a ``Routine``.

The options are the strides, the paddings and whether ReLU follows, as five integers. The inputs are ``x`` as
``[B, n, C, H, W]``, the weight and the bias. None of them is empty, and the filters fit the padded image.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from alf_lite.kernels.cpu import launch
from alf_lite.kernels.cpu.launch import address, padded
from alf_lite.kernels.cpu.loading import LANES
from alf_lite.kernels.memory import dense, readable
from alf_lite.kernels.routine import Tensors

KERNELS = "conv_kernels"
ROWS = 128
"""About how many patches go into one product."""


class Call(NamedTuple):
    """The arguments of the tasks. What a task does not use is 0.

    Members that share their images are merged into one, with all their filters, so that patches are cut once.
    """

    batch: int
    n: int
    channels: int
    height: int
    width: int
    merged: int
    own: int
    """The filters of one member."""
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
    """From one patch to the next. Two vectors come before each, and end in the 1 that meets the bias."""
    images: int
    band: int
    """How many images, and how many of the output's lines in each, go into one product."""
    image: int
    """The floats of scratch space for a padded image."""
    each: int
    """The floats of scratch space for each worker."""
    weight: int = 0
    bias: int = 0
    x: int = 0
    x_row: int = 0
    x_member: int = 0
    x_channel: int = 0
    x_down: int = 0
    x_across: int = 0
    y: int = 0
    """``[n, B, filters, pixels]``, as is its gradient."""
    scratch: int = 0
    slots: int = 0
    y_grad: int = 0
    x_grad: int = 0
    weight_grad: int = 0
    bias_grad: int = 0


def allocate(options: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    shape, weight, (down, across, top, left, _) = inputs[0].shape, inputs[1].shape, map(int, options.split())
    height, width = (shape[3] + 2 * top - weight[3]) // down + 1, (shape[4] + 2 * left - weight[4]) // across + 1
    return [_by_member(shape[0], shape[1], weight[1], height, width)]


def forward(options: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    (y,) = allocate(options, inputs, taped)
    c = _launch(options, ["forward"], inputs, y)
    # ReLU's backward pass reads the output, as torch's does, so it is fused only outside torch.compile.
    return [y, y] if taped and c.relu else [y]


def backward(
    options: str, inputs: Tensors, tape: list[Tensor], grads: Tensors, wanted: Sequence[bool]
) -> list[Tensor | None]:
    found = [_by_member(*inputs[0].shape) if wanted[0] else None]
    found += [launch.empty(*t.shape) if want else None for t, want in zip(inputs[1:], wanted[1:], strict=True)]
    y_grad, *y = [dense(t.transpose(0, 1)).transpose(0, 1) for t in (*grads, *tape)]
    tasks = ["backward", "gather"] if any(wanted[1:]) else ["backward"]
    _launch(options, tasks, inputs, y[0] if y else None, y_grad, *found)
    return found


@functools.lru_cache(256)
def _sizes(options: str, shape: Sequence[int], weight: Sequence[int], shared: bool) -> Call:
    """The arguments that follow from the shapes of ``x`` and the weight."""
    down, across, top, left, relu = map(int, options.split())
    (batch, n, channels, height, width), (_, own, _, rows, columns) = shape, weight
    sides = (height + 2 * top - rows) // down + 1, (width + 2 * left - columns) // across + 1
    merged = n if shared else 1
    size, lanes, pixels = channels * rows * columns, padded(merged * own), sides[0] * sides[1]
    stride, images = padded(size) + 2 * LANES, max(ROWS // max(pixels, 1), 1)
    image = padded((height + 2 * top) * (width + 2 * left) * channels) + 2 * LANES
    band = math.ceil(sides[0] / max(round(pixels / ROWS), 1))
    each = 2 * (image + lanes * stride + LANES) + images * band * sides[1] * (stride + lanes + padded(own))
    given = (
        batch,
        n // merged,
        channels,
        height,
        width,
        merged,
        own,
        merged * own,
        rows,
        columns,
        down,
        across,
        top,
        left,
        relu,
    )
    return Call(*given, *sides, size, lanes, stride, images, band, image, each)


def _launch(
    options: str,
    tasks: list[str],
    inputs: Tensors,
    y: Tensor | None,
    y_grad: Tensor | None = None,
    *grads: Tensor | None,
) -> Call:
    """Check every tensor against the sizes of ``x`` and the weight, and run the tasks."""
    x, weight, bias = readable(inputs[0]), dense(inputs[1]), None if inputs[2] is None else dense(inputs[2])
    (batch, n, *_), x_grad = x.shape, grads[0] if grads else None
    c = _sizes(options, x.shape, weight.shape, x.stride(1) == 0 and x_grad is None and batch >= torch.get_num_threads())
    out, shapes = (batch, n, c.own, c.out_height, c.out_width), ((n, c.own, c.channels, *weight.shape[3:]), (n, c.own))
    workers = min(launch.workers_for(batch * c.n * c.out_height * c.out_width * (c.size + 8) * c.lanes), batch * c.n)
    scratch = launch.empty(workers * c.each)
    slots = launch.empty((c.n + workers - 1) * (c.size + 1) * c.lanes) if "gather" in tasks else None
    arguments = [
        *c[: Call._fields.index("weight")],
        *(address(weight, shapes[0]), address(bias, shapes[1]), address(x), *x.stride(), address(y, out)),
        *(address(scratch), address(slots), address(y_grad, out)),
        *(map(address, grads, (x.shape, *shapes)) if grads else (0, 0, 0)),
    ]
    for task in tasks:
        launch.launch(KERNELS, task, workers, arguments)
    return c


def _by_member(batch: int, n: int, channels: int, height: int, width: int) -> Tensor:
    """An empty tensor in which each member's images lie together, in torch's usual layout."""
    image = channels * height * width
    return launch.empty(batch, n, channels, height, width, strides=(image, batch * image, height * width, width, 1))
