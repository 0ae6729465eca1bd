"""Layer norm, a row at a time, with the features on the vector lanes.

A row's last vector overlaps the one before it, so sums leave out the lanes that the two have in common.
"""

from alf_lite.kernels.cpu.loading import LANES
from alf_lite.kernels.cpu.norm import Call
from alf_lite.kernels.cpu.product import copy
from alf_lite.kernels.cpu.sums import clear, gathered, share
from alf_lite.kernels.cpu.vector import (
    Vector,
    inline,
    lanes_below,
    load,
    reader,
    splat,
    sqrt,
    store,
    task,
    total,
    where,
)

_read = reader(Call)


@inline
def _new_lanes(c: Call, last: Vector) -> Vector:
    return where(lanes_below(c.width - c.size), 0, last)


@inline
def _statistics(c: Call, x: int) -> tuple[Vector, Vector]:
    """A row's mean and the reciprocal of its deviation, in every lane."""
    last = c.size - LANES
    sums = _new_lanes(c, load(x + last))
    for j in range(0, last, LANES):
        sums += load(x + j)
    mean = splat(total(sums)) / c.size
    sums = _new_lanes(c, (load(x + last) - mean) * (load(x + last) - mean))
    for j in range(0, last, LANES):
        sums += (load(x + j) - mean) * (load(x + j) - mean)
    return mean, 1 / sqrt(splat(total(sums)) / c.size + c.eps)


@task
def forward(worker: int, workers: int, arguments: int) -> None:
    c = _read(arguments, 0)
    start, stop = share(c.n * c.rows, worker, workers)
    for job in range(start, stop):
        member, row = divmod(job, c.rows)
        x, y, own = c.x + member * c.x_member + row * c.x_row, c.y + job * c.size, member * c.size
        mean, scale = _statistics(c, x)
        for step in range(0, c.size, LANES):
            j = min(step, c.size - LANES)
            store(y + j, (load(x + j) - mean) * scale * load(c.gain + own + j) + load(c.offset + own + j))


@task
def backward(worker: int, workers: int, arguments: int) -> None:
    c = _read(arguments, 0)
    (start, stop), last = share(c.n * c.rows, worker, workers), c.size - LANES
    for job in range(start, stop):
        member, row = divmod(job, c.rows)
        x, y = c.x + member * c.x_member + row * c.x_row, c.y + member * c.y_member + row * c.y_row
        gain, slot = c.gain + member * c.size, c.slots + (member + worker) * 2 * c.width
        if row == 0 or job == start:
            clear(slot, 2 * c.width)
        (mean, scale), plain, along = _statistics(c, x), splat(0), splat(0)
        for step in range(c.width - LANES, -1, -LANES):  # in a slot, the last vector has a place of its own
            j = min(step, last)
            grad, normal = load(y + j), (load(x + j) - mean) * scale
            store(slot + step, load(slot + step) + grad * normal)
            store(slot + c.width + step, load(slot + c.width + step) + grad)
            plain, along = plain + grad * load(gain + j), along + grad * load(gain + j) * normal
            if step > last:
                plain, along = _new_lanes(c, plain), _new_lanes(c, along)
        plain, along = splat(total(plain)) / c.size, splat(total(along)) / c.size * scale
        for step in range(0, c.size if c.x_grad else 0, LANES):
            j = min(step, last)
            store(
                c.x_grad + job * c.size + j,
                (load(y + j) * load(gain + j) - plain - (load(x + j) - mean) * along) * scale,
            )


@task
def gather(worker: int, workers: int, arguments: int) -> None:
    """Add up the workers' gradients of each member's gain and offset."""
    c = _read(arguments, 0)
    start, stop = share(c.n, worker, workers)
    for member in range(start, stop):
        found = gathered(c.slots, 2 * c.width, 2 * c.width, member, c.n, c.rows, workers)
        for out in (c.gain_grad, c.offset_grad):
            if out:
                copy(1, c.size, found, 0, 1, out + member * c.size, 0)
                store(out + (member + 1) * c.size - LANES, load(found + c.width - LANES))
            found += c.width
