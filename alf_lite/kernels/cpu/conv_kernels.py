"""A convolution as the product of an image's patches with the filters, which lie on the vector lanes.

An image is first copied with its channels innermost, so that each row of a patch is one run of floats. One product
takes a few small images, or a band of a large one's output lines, so the patches stay in the cache. They are cut again
for the backward pass.
"""

from alf_lite.kernels.cpu.conv import Call
from alf_lite.kernels.cpu.loading import LANES
from alf_lite.kernels.cpu.panels import multiply, pack
from alf_lite.kernels.cpu.product import ADD, RELU, SET, copy, product
from alf_lite.kernels.cpu.sums import clear, gathered, share
from alf_lite.kernels.cpu.vector import get, inline, jit, lanes_below, load, put, reader, store, task, where

_read = reader(Call)


@inline
def _prepare(c: Call, worker: int) -> tuple[int, int, int, int]:
    """Places for a padded image, the first patch, the outputs by pixel, and the rest."""
    image, rows = c.scratch + worker * c.each, c.images * c.band * c.out_width
    patches = image + c.image + LANES
    clear(image, c.image + rows * (c.stride + c.lanes) + LANES)
    return image, patches, patches + rows * c.stride, patches + rows * (c.stride + c.lanes)


@jit
def _stage(c: Call, member: int, row: int, image: int) -> None:
    """Copy an image inside its padding."""
    line, x = (c.width + 2 * c.left) * c.channels, c.x + row * c.x_row + member * c.x_member
    inside = image + c.top * line + c.left * c.channels
    if c.x_channel == 1 and c.x_across == c.channels:
        copy(c.height, c.width * c.channels, x, c.x_down, 1, inside, line)
    else:
        lines = max(64 // c.width, 1) if c.left == 0 and c.x_down == c.width * c.x_across else 1
        for u in range(0, c.height, lines):
            pixels = min(lines, c.height - u) * c.width
            copy(pixels, c.channels, x + u * c.x_down, c.x_across, c.x_channel, inside + u * line, c.channels)


@jit
def _cut(c: Call, image: int, start: int, stop: int, patches: int) -> None:
    """Write the patches of the output's lines from ``start`` to ``stop``."""
    line, run, step = (c.width + 2 * c.left) * c.channels, c.kernel_width * c.channels, c.across * c.channels
    for u in range(start, stop):
        for v in range(c.out_width):
            source, target = image + u * c.down * line + v * step, patches
            for _ in range(c.kernel_height):
                j = 0
                while True:  # what overruns a run is overwritten by the next, or lands between the patches
                    store(target + j, load(source + j))
                    store(target + j + LANES, load(source + j + LANES))
                    j += 2 * LANES
                    if j >= run:
                        break
                source, target = source + line, target + run
            put(patches - 1, 1)
            patches += c.stride


@jit
def _patches(c: Call, member: int, first: int, count: int, start: int, stop: int, image: int, out: int) -> None:
    """Write the patches for these lines of ``count`` images."""
    for i in range(count):
        if start == 0:
            _stage(c, member, first + i, image)
        _cut(c, image, start, stop, out + i * c.out_height * c.out_width * c.stride)


@jit
def _paste(c: Call, patches: int, start: int, stop: int, image: int, out: int) -> None:
    """The reverse of ``_cut``: add up the patches' gradients. After an image's last line, write it to ``out``."""
    line, run, step = (c.width + 2 * c.left) * c.channels, c.kernel_width * c.channels, c.across * c.channels
    clear(image, c.image if start == 0 else 0)
    for u in range(start, stop):
        for k in range(c.kernel_height):
            for j in range(0, run, LANES):
                source, target, inside = (
                    patches + k * run + j,
                    image + (u * c.down + k) * line + j,
                    lanes_below(run - j),
                )
                for v in range(c.out_width):
                    store(target + v * step, load(target + v * step) + where(inside, load(source + v * c.stride), 0))
        patches += c.out_width * c.stride
    image, lines = image + c.top * line + c.left * c.channels, max(64 // c.width, 1) if c.left == 0 else 1
    for u in range(0, c.height if stop == c.out_height else 0, lines):
        pixels = min(lines, c.height - u) * c.width
        copy(c.channels, pixels, image + u * line, 1, c.channels, out + u * c.width, c.height * c.width)


@jit
def _arrange(c: Call, member: int, out: int) -> None:
    """Write a member's filters, each in the order of a patch."""
    taps = c.kernel_height * c.kernel_width
    for f in range(c.filters):
        copy(taps, c.channels, c.weight + (member * c.filters + f) * c.size, 1, taps, out + f * c.size, c.channels)


@task
def forward(worker: int, workers: int, arguments: int) -> None:
    c = _read(arguments, 0)
    start, stop = share(c.n * c.batch, worker, workers)
    image, patches, outputs, matrix = _prepare(c, worker)
    pixels, height, before, mode = c.out_height * c.out_width, c.size + 1, -1, RELU if c.relu else SET
    filters = matrix + height * c.lanes
    while start < stop:
        member, first = divmod(start, c.batch)
        count = min(c.batch - first, stop - start, c.images)
        if member != before:
            clear(filters, c.filters)
            pack(1, c.filters, c.bias + member * c.filters if c.bias else filters, 0, 1, matrix, 0, height)
            _arrange(c, member, filters)
            pack(c.size, c.filters, filters, 1, c.size, matrix, 1, height)
        for u in range(0, c.out_height, c.band):
            end = min(u + c.band, c.out_height)
            some = (end - u) * c.out_width
            _patches(c, member, first, count, u, end, image, patches)
            multiply(count * some, height, c.lanes, patches - 1, c.stride, matrix, 0, height, outputs, c.lanes, mode)
            for m in range(c.merged):
                for i in range(count):
                    y = c.y + (m * c.batch + start + i) * c.own * pixels + u * c.out_width
                    copy(c.own, some, outputs + i * some * c.lanes + m * c.own, 1, c.lanes, y, pixels)
        start, before = start + count, member


@jit
def _by_pixel(c: Call, at: int, some: int, spare: int, out: int) -> None:
    """Write the gradient of ``some`` pixels of one output, from before its ReLU, with the filters innermost."""
    pixels = c.out_height * c.out_width
    if not c.relu:
        copy(some, c.own, c.y_grad + at, 1, pixels, out, c.lanes)
        return
    runs, size = (1, c.own * some) if some == pixels else (c.own, some)
    for run in range(runs):
        y, y_grad, masked = c.y + at + run * pixels, c.y_grad + at + run * pixels, spare + run * size
        for step in range(0, size if size >= LANES else 0, LANES):
            j = min(step, size - LANES)
            store(masked + j, where(load(y + j) <= 0, 0, load(y_grad + j)))
        for j in range(size if size < LANES else 0):
            put(masked + j, 0.0 if get(y + j) <= 0 else get(y_grad + j))
    copy(some, c.own, spare, 1, some, out, c.lanes)


@task
def backward(worker: int, workers: int, arguments: int) -> None:
    c = _read(arguments, 0)
    start, stop = share(c.n * c.batch, worker, workers)
    image, patches, grads, image_grad = _prepare(c, worker)
    pixels, before, matrix, mode = c.out_height * c.out_width, -1, image_grad + c.image, SET
    spare, columns = matrix + c.filters * c.stride, c.stride - 2 * LANES
    while start < stop:
        member, first = divmod(start, c.batch)
        count = min(c.batch - first, stop - start, c.images)
        if member != before:
            mode = SET
            if c.x_grad:
                _arrange(c, member, spare)
                pack(c.filters, c.size, spare, c.size, 1, matrix, 0, c.filters)
        for u in range(0, c.out_height, c.band):
            end = min(u + c.band, c.out_height)
            some = (end - u) * c.out_width
            for m in range(c.merged):
                for i in range(count):
                    at = (m * c.batch + start + i) * c.own * pixels + u * c.out_width
                    _by_pixel(c, at, some, spare, grads + i * some * c.lanes + m * c.own)
            if c.slots:
                _patches(c, member, first, count, u, end, image, patches)
                slot = c.slots + (member + worker) * (c.size + 1) * c.lanes
                product(
                    c.size + 1,
                    count * some,
                    c.lanes,
                    patches - 1,
                    1,
                    c.stride,
                    grads,
                    c.lanes,
                    1,
                    slot,
                    c.lanes,
                    0,
                    mode,
                )
                mode = ADD
            if c.x_grad:
                multiply(count * some, c.filters, columns, grads, c.lanes, matrix, 0, c.filters, patches, c.stride, SET)
                for i in range(count):
                    out = c.x_grad + (start + i) * c.channels * c.height * c.width
                    _paste(c, patches + i * some * c.stride, u, end, image_grad, out)
        start, before = start + count, member


@task
def gather(worker: int, workers: int, arguments: int) -> None:
    """Add up the workers' gradients of each member's weights, and put them in torch's order."""
    c = _read(arguments, 0)
    start, stop = share(c.n, worker, workers)
    size, taps = (c.size + 1) * c.lanes, c.kernel_height * c.kernel_width
    for member in range(start, stop):
        found = gathered(c.slots, size, size, member, c.n, c.batch, workers)
        if c.bias_grad:
            copy(1, c.filters, found, 0, 1, c.bias_grad + member * c.filters, 0)
        for channel in range(c.channels if c.weight_grad else 0):
            out = c.weight_grad + member * c.filters * c.size + channel * taps
            copy(c.filters, taps, found + (1 + channel) * c.lanes, 1, c.channels * c.lanes, out, c.size)
