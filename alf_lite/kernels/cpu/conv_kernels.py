"""A convolution as the product of an image's patches with the filters, which lie on the vector lanes.

An image is first copied with its channels innermost, so that each row of a patch is one run of floats. The patches of
a few images stay in the cache, and are cut again for the backward pass.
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
    image, rows = c.scratch + worker * c.each, c.images * c.out_height * c.out_width
    patches = image + c.image + LANES
    clear(image, c.image + rows * (c.stride + c.lanes) + LANES)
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
def _arrange(c: Call, member: int, out: int) -> None:
    """Write a member's filters, each in the order of a patch."""
    taps = c.kernel_height * c.kernel_width
    for f in range(c.filters):
        copy(taps, c.channels, c.weight + (member * c.filters + f) * c.size, 1, taps, out + f * c.size, c.channels)


@task
def cut(worker: int, workers: int, arguments: int) -> None:
    """Write the patches of all the images, where the members share them."""
    c = _read(arguments, 0)
    (start, stop), image = share(c.batch, worker, workers), _prepare(c, worker)[0]
    for row in range(start, stop):
        _cut(c, 0, row, image, c.patches + row * c.out_height * c.out_width * c.stride)


@inline
def _patches(c: Call, member: int, first: int, count: int, image: int, space: int) -> int:
    """Where the 1 of the first patch of these images lies, once they are cut."""
    size = c.out_height * c.out_width * c.stride
    for i in range(0 if c.patches else count):
        _cut(c, member, first + i, image, space + i * size)
    return (c.patches + first * size if c.patches else space) - 1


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
        own = _patches(c, member, first, count, image, patches)
        multiply(count * pixels, height, c.lanes, own, c.stride, matrix, 0, height, outputs, c.lanes, mode)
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
    spare, size, columns = matrix + c.filters * c.stride, c.filters * pixels, c.stride - 2 * LANES
    while start < stop:
        member, first = divmod(start, c.batch)
        count = min(c.batch - first, stop - start, c.images)
        rows = count * pixels
        for i in range(count):
            source = c.y_grad + (start + i) * size
            if c.relu:
                _through_relu(c.y + (start + i) * size, source, size, spare)
            copy(pixels, c.filters, spare if c.relu else source, 1, pixels, grads + i * pixels * c.lanes, c.lanes)
        if c.slots:
            own = _patches(c, member, first, count, image, patches)
            slot, mode = c.slots + (member + worker) * (c.size + 1) * c.lanes, ADD if member == before else SET
            product(c.size + 1, rows, c.lanes, own, 1, c.stride, grads, c.lanes, 1, slot, c.lanes, 0, mode)
        if c.x_grad:
            if member != before:
                _arrange(c, member, spare)
                pack(c.filters, c.size, spare, c.size, 1, matrix, 0, c.filters)
            multiply(rows, c.filters, columns, grads, c.lanes, matrix, 0, c.filters, patches, c.stride, SET)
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
