"""Launches a convolution in two dimensions, as the passes of a ``Routine``.

The options are the strides, the paddings and whether ReLU follows, as five integers. The inputs are ``x`` as
``[B, n, C, H, W]``, the weight and the bias. None of them is empty, and the filters fit the padded image.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from alf_lite.kernels.cpu import launch
from alf_lite.kernels.cpu.launch import address, dense, padded, readable
from alf_lite.kernels.cpu.loading import LANES
from alf_lite.kernels.routine import Tensors

KERNELS = "conv_kernels"
ROWS = 64
"""About how many patches go into one product."""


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
    patches: int = 0
    """Those of all the images, if the members share them."""
    slots: int = 0
    y_grad: int = 0
    x_grad: int = 0
    weight_grad: int = 0
    bias_grad: int = 0


def allocate(options: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    shape, weight, (down, across, top, left, _) = inputs[0].shape, inputs[1].shape, map(int, options.split())
    height, width = (shape[3] + 2 * top - weight[3]) // down + 1, (shape[4] + 2 * left - weight[4]) // across + 1
    return [_by_member(*shape[:2], weight[1], height, width)]


def forward(options: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    c = _sizes(options, inputs[0].shape, inputs[1].shape)
    y = _by_member(c.batch, c.n, c.filters, c.out_height, c.out_width)
    _launch(c, ["cut", "forward"], inputs, y)
    # ReLU's backward pass reads the output, as torch's does, so it is fused only outside torch.compile.
    return [y, y] if taped and c.relu else [y]


def backward(
    options: str, inputs: Tensors, tape: list[Tensor], grads: Tensors, wanted: Sequence[bool]
) -> list[Tensor | None]:
    found = [_by_member(*inputs[0].shape) if wanted[0] else None]
    found += [launch.empty(*t.shape) if want else None for t, want in zip(inputs[1:], wanted[1:], strict=True)]
    y_grad, *y = [dense(t.transpose(0, 1)).transpose(0, 1) for t in (*grads, *tape)]
    tasks = ["cut", "backward", "gather"] if any(wanted[1:]) else ["backward"]
    _launch(_sizes(options, inputs[0].shape, inputs[1].shape), tasks, inputs, y[0] if y else None, y_grad, *found)
    return found


@functools.lru_cache(256)
def _sizes(options: str, shape: Sequence[int], weight: Sequence[int]) -> Call:
    """The arguments that follow from the shapes of ``x`` and the weight."""
    settings = down, across, top, left, _ = [*map(int, options.split())]
    (_, _, channels, height, width), (_, filters, _, *kernel) = shape, weight
    sides = (height + 2 * top - kernel[0]) // down + 1, (width + 2 * left - kernel[1]) // across + 1
    size, lanes, pixels = channels * kernel[0] * kernel[1], padded(filters), sides[0] * sides[1]
    stride, images = padded(size) + 2 * LANES, max(ROWS // max(pixels, 1), 1)
    image = padded((height + 2 * top) * (width + 2 * left) * channels) + 2 * LANES
    band = math.ceil(sides[0] / max(round(pixels / ROWS), 1))
    each = 2 * (image + lanes * stride + LANES) + images * (band * sides[1] * (stride + lanes) + pixels * lanes)
    return Call(*shape, filters, *kernel, *settings, *sides, size, lanes, stride, images, band, image, each)


def _launch(c: Call, tasks: list[str], inputs: Tensors, y: Tensor | None, *grads: Tensor | None) -> None:
    """Check every tensor against the sizes, and run the tasks."""
    x, weight, bias = readable(inputs[0]), dense(inputs[1]), None if inputs[2] is None else dense(inputs[2])
    rows, out = c.batch * c.out_height * c.out_width, (c.batch, c.n, c.filters, c.out_height, c.out_width)
    shapes = (c.n, c.filters, c.channels, c.kernel_height, c.kernel_width), (c.n, c.filters)
    workers = min(launch.workers_for(rows * c.n * (c.size + 8) * c.lanes), c.batch * c.n)
    # Shared images are cut once, unless their patches would take more memory than twice the output.
    once = "cut" in tasks and c.n > 1 and x.stride(1) == 0 and c.size <= 2 * c.n * c.filters
    scratch, patches = launch.empty(workers * c.each), launch.empty(LANES + rows * c.stride) if once else None
    slots = launch.empty((c.n + workers - 1) * (c.size + 1) * c.lanes) if "gather" in tasks else None
    arguments = [
        *c[: Call._fields.index("weight")],
        *(address(weight, shapes[0]), address(bias, shapes[1]), address(x), *x.stride(), address(y, out)),
        *(address(scratch), once and address(patches) + LANES, address(slots)),
        *(map(address, grads, (out, x.shape, *shapes)) if grads else (0, 0, 0, 0)),
    ]
    for task in tasks:
        if once or task != "cut":
            launch.launch(KERNELS, task, workers, arguments)


def _by_member(batch: int, n: int, channels: int, height: int, width: int) -> Tensor:
    """An empty tensor in which each member's images lie together, in torch's usual layout."""
    image = channels * height * width
    return launch.empty(batch, n, channels, height, width, strides=(image, batch * image, height * width, width, 1))
