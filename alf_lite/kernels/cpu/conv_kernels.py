"""A convolution as the product of an image's patches with the filters, which lie on the vector lanes.

An image is first copied with its channels innermost, so that each row of a patch is one run of floats. The patches of
a few images stay in the cache, and are cut again for the backward pass.
"""

from alf_lite.kernels.cpu.conv import Call
from alf_lite.kernels.cpu.loading import LANES
from alf_lite.kernels.cpu.product import ADD, PADDED, RELU, SET, copy, product
from alf_lite.kernels.cpu.sums import clear, gathered, share
from alf_lite.kernels.cpu.vector import get, inline, jit, lanes_below, load, put, reader, store, task, where

_read = reader(Call)


@inline
def _prepare(c: Call, worker: int) -> tuple[int, int, int, int]:
    """Places for a padded image, the first patch, the outputs by pixel, and the rest; with their zeros and ones."""
    image, rows = c.scratch + worker * c.each, c.images * c.out_height * c.out_width
    patches = image + c.image + LANES
    clear(image, c.image + rows * (c.stride + c.lanes) + LANES)
    for row in range(rows):
        put(patches + row * c.stride - 1, 1)
    return image, patches, patches + rows * c.stride, patches + rows * (c.stride + c.lanes)


@jit
def _cut(c: Call, member: int, row: int, image: int, patches: int) -> None:
    """Write the patches of one image."""
    line, x = (c.width + 2 * c.left) * c.channels, c.x + row * c.x_row + member * c.x_member
    inside = image + c.top * line + c.left * c.channels
    if c.x_channel == 1 and c.x_across == c.channels:
        copy(c.height, c.width * c.channels, x, c.x_down, 1, inside, line)
    elif c.left == 0 and c.x_down == c.width * c.x_across:
        copy(c.height * c.width, c.channels, x, c.x_across, c.x_channel, inside, c.channels)
    else:
        for u in range(c.height):
            copy(c.width, c.channels, x + u * c.x_down, c.x_across, c.x_channel, inside + u * line, c.channels)
    run, step = c.kernel_width * c.channels, c.across * c.channels
    for u in range(c.out_height):
        for k in range(c.kernel_height):
            for j in range(0, run, LANES):  # what overruns a run is overwritten by the next, or lands before the 1
                source, target = image + (u * c.down + k) * line + j, patches + k * run + j
                for v in range(c.out_width):
                    store(target + v * c.stride, load(source + v * step))
        patches += c.out_width * c.stride


@jit
def _paste(c: Call, patches: int, image: int, out: int) -> None:
    """The reverse of ``_cut``: add up the gradients of one image's patches."""
    line, run, step = (c.width + 2 * c.left) * c.channels, c.kernel_width * c.channels, c.across * c.channels
    clear(image, c.image)
    for v in range(c.out_width):
        for k in range(c.kernel_height):
            for j in range(0, run, LANES):
                source, target = patches + v * c.stride + k * run + j, image + k * line + v * step + j
                inside = lanes_below(run - j)
                for u in range(c.out_height):  # the places of one column do not overlap, so no load waits for a store
                    at = target + u * c.down * line
                    store(at, load(at) + where(inside, load(source + u * c.out_width * c.stride), 0))
    image, pixels = image + c.top * line + c.left * c.channels, c.height * c.width
    if c.left == 0:
        copy(c.channels, pixels, image, 1, c.channels, out, pixels)
    else:
        for u in range(c.height):
            copy(c.channels, c.width, image + u * line, 1, c.channels, out + u * c.width, pixels)


@jit
def _arrange(c: Call, member: int, out: int, out_filter: int, out_place: int) -> None:
    """Write a member's weights in the order of a patch, with the given strides."""
    taps = c.kernel_height * c.kernel_width
    for f in range(c.filters):
        for channel in range(c.channels):
            source = c.weight + (member * c.filters + f) * c.size + channel * taps
            for tap in range(taps):
                put(out + f * out_filter + (tap * c.channels + channel) * out_place, get(source + tap))


@task
def forward(worker: int, workers: int, arguments: int) -> None:
    c = _read(arguments, 0)
    start, stop = share(c.n * c.batch, worker, workers)
    image, patches, outputs, matrix = _prepare(c, worker)
    pixels, before, mode = c.out_height * c.out_width, -1, RELU if c.relu else SET
    clear(matrix, (c.size + 1) * c.lanes)
    while start < stop:
        member, first = divmod(start, c.batch)
        count = min(c.batch - first, stop - start, c.images)
        if member != before:
            _arrange(c, member, matrix + c.lanes, 1, c.lanes)
            if c.bias:
                copy(1, c.filters, c.bias + member * c.filters, 0, 1, matrix, 0)
        for i in range(count):
            _cut(c, member, first + i, image, patches + i * pixels * c.stride)
        product(
            count * pixels, c.size + 1, c.lanes, patches - 1, c.stride, 1, matrix, c.lanes, 1, outputs, c.lanes, 0, mode
        )
        for i in range(count):
            y = c.y + (start + i) * c.filters * pixels
            copy(c.filters, pixels, outputs + i * pixels * c.lanes, 1, c.lanes, y, pixels)
        start, before = start + count, member


@jit
def _through_relu(y: int, y_grad: int, count: int, out: int) -> None:
    whole = count - count % LANES
    for i in range(0, whole, LANES):
        store(out + i, where(load(y + i) <= 0, 0, load(y_grad + i)))
    for i in range(whole, count):
        put(out + i, 0.0 if get(y + i) <= 0 else get(y_grad + i))


@task
def backward(worker: int, workers: int, arguments: int) -> None:
    c = _read(arguments, 0)
    start, stop = share(c.n * c.batch, worker, workers)
    image, patches, grads, image_grad = _prepare(c, worker)
    pixels, before, matrix = c.out_height * c.out_width, -1, image_grad + c.image
    masked, size, columns = matrix + c.filters * c.stride, c.filters * pixels, c.stride - LANES
    clear(matrix, c.filters * c.stride)
    while start < stop:
        member, first = divmod(start, c.batch)
        count = min(c.batch - first, stop - start, c.images)
        rows = count * pixels
        for i in range(count):
            source = c.y_grad + (start + i) * size
            if c.relu:
                _through_relu(c.y + (start + i) * size, source, size, masked)
            copy(pixels, c.filters, masked if c.relu else source, 1, pixels, grads + i * pixels * c.lanes, c.lanes)
        if c.slots:
            for i in range(count):
                _cut(c, member, first + i, image, patches + i * pixels * c.stride)
            slot, mode = c.slots + (member + worker) * (c.size + 1) * c.lanes, ADD if member == before else SET
            product(c.size + 1, rows, c.lanes, patches - 1, 1, c.stride, grads, c.lanes, 1, slot, c.lanes, 0, mode)
        if c.x_grad:
            if member != before:
                _arrange(c, member, matrix, c.stride, 1)
            product(rows, c.filters, columns, grads, c.lanes, 1, matrix, c.stride, 1, patches, c.stride, 0, PADDED)
            for i in range(count):
                out = c.x_grad + (start + i) * c.channels * c.height * c.width
                _paste(c, patches + i * pixels * c.stride, image_grad, out)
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
