"""Normalisation over the batch, with the features on the vector lanes.

A row's last vector overlaps the one before it, and works out the same values again for the lanes that they share.
"""

from alf_lite.kernels.cpu.batch_norm import BLOCK, Call
from alf_lite.kernels.cpu.loading import LANES
from alf_lite.kernels.cpu.sums import clear, share
from alf_lite.kernels.cpu.vector import Vector, inline, load, local, reader, splat, sqrt, store, task

_read, _two_blocks = reader(Call), local(2 * BLOCK)
_RUN = 16  # rows that are summed in a register, which also keeps the digits of a long sum


@inline
def _jobs(c: Call, worker: int, workers: int) -> tuple[int, int]:
    return share(c.n * ((c.size + BLOCK - 1) // BLOCK), worker, workers)


@inline
def _locate(c: Call, job: int) -> tuple[int, int, int]:
    """A job's member, its first feature and its number of features."""
    member, block = divmod(job, (c.size + BLOCK - 1) // BLOCK)
    return member, block * BLOCK, min(c.size - block * BLOCK, BLOCK)


@inline
def _scale(c: Call, own: int) -> Vector:
    return 1 / sqrt(load(c.variance + own) + c.eps)


@task
def moments(worker: int, workers: int, arguments: int) -> None:
    c, sums = _read(arguments, 0), _two_blocks()
    start, stop = _jobs(c, worker, workers)
    for job in range(start, stop):
        member, first, count = _locate(c, job)
        clear(sums, 2 * BLOCK)
        for power in range(2):  # the second sum is of the squared distances from the mean
            for top in range(0, c.rows, _RUN):
                for step in range(0, count, LANES):
                    x = c.x + member * c.x_member + min(first + step, c.size - LANES)
                    run, mean = splat(0), load(sums + step) / c.rows
                    for row in range(top, min(top + _RUN, c.rows)):
                        value = load(x + row * c.x_row)
                        run += (value - mean) * (value - mean) if power else value
                    store(sums + power * BLOCK + step, load(sums + power * BLOCK + step) + run)
        for step in range(0, count, LANES):
            own = member * c.size + min(first + step, c.size - LANES)
            store(c.mean + own, load(sums + step) / c.rows)
            store(c.variance + own, load(sums + BLOCK + step) / c.rows)


@task
def forward(worker: int, workers: int, arguments: int) -> None:
    c = _read(arguments, 0)
    start, stop = _jobs(c, worker, workers)
    for job in range(start, stop):
        member, first, count = _locate(c, job)
        for top in range(0, c.rows, _RUN):
            for step in range(0, count, LANES):
                j = min(first + step, c.size - LANES)
                x, y, own = c.x + member * c.x_member + j, c.y + member * c.y_member + j, member * c.size + j
                mean, factor, offset = load(c.mean + own), _scale(c, own) * load(c.gain + own), load(c.offset + own)
                for row in range(top, min(top + _RUN, c.rows)):
                    store(y + row * c.y_row, (load(x + row * c.x_row) - mean) * factor + offset)


@task
def backward(worker: int, workers: int, arguments: int) -> None:
    c, sums = _read(arguments, 0), _two_blocks()
    start, stop = _jobs(c, worker, workers)
    for job in range(start, stop):
        member, first, count = _locate(c, job)
        clear(sums, 2 * BLOCK)
        for top in range(0, c.rows, _RUN):
            for step in range(0, count, LANES):
                j = min(first + step, c.size - LANES)
                x, y = c.x + member * c.x_member + j, c.y + member * c.y_member + j
                mean, plain, along = load(c.mean + member * c.size + j), splat(0), splat(0)
                for row in range(top, min(top + _RUN, c.rows)):
                    grad = load(y + row * c.y_row)
                    plain, along = plain + grad, along + grad * (load(x + row * c.x_row) - mean)
                store(sums + step, load(sums + step) + plain)
                store(sums + BLOCK + step, load(sums + BLOCK + step) + along)
        for step in range(0, count, LANES):
            own = member * c.size + min(first + step, c.size - LANES)
            store(c.offset + own, load(sums + step))
            store(c.gain_grad + own, load(sums + BLOCK + step) * _scale(c, own))
        for top in range(0, c.rows if c.x_grad else 0, _RUN):
            for step in range(0, count, LANES):
                j = min(first + step, c.size - LANES)
                x, y, own = c.x + member * c.x_member + j, c.y + member * c.y_member + j, member * c.size + j
                mean, scale, out = load(c.mean + own), _scale(c, own), c.x_grad + member * c.rows * c.size + j
                plain, along = load(sums + step) / c.rows, load(sums + BLOCK + step) / c.rows * scale * scale
                factor = scale * load(c.gain + own)
                for row in range(top, min(top + _RUN, c.rows)):
                    grad = load(y + row * c.y_row) - plain - (load(x + row * c.x_row) - mean) * along
                    store(out + row * c.size, grad * factor)
