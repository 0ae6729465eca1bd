"""Attention, one head at a time, with the queries on the vector lanes so that the softmax is elementwise.

The backward pass works the attention weights out again, so nothing is kept between the passes.
"""

from alf_lite.kernels.cpu.attention import Call, Strided
from alf_lite.kernels.cpu.loading import LANES
from alf_lite.kernels.cpu.maths import decay
from alf_lite.kernels.cpu.product import PADDED, SET, product
from alf_lite.kernels.cpu.sums import share
from alf_lite.kernels.cpu.vector import inline, jit, load, reader, splat, store, task, where

_read, _read_strided = reader(Call), reader(Strided)
_QUERY, _KEY, _VALUE, _OUT, _QUERY_GRAD, _KEY_GRAD, _VALUE_GRAD = range(7)


@inline
def _matrix(c: Call, tensor: int, member: int, row: int, head: int) -> tuple[int, int, int]:
    """The address and the strides of one head's ``[length, d]``."""
    t = _read_strided(c.tensors, tensor)
    return t.at + row * t.row + member * t.member + head * t.head, t.position, t.column


@jit
def _pairs(c: Call, by_key: int, by_query: int, size: int, member: int, row: int, head: int, out: int) -> None:
    """The dot products ``[keys, queries]`` between two tensors."""
    a, a_m, a_k = _matrix(c, by_key, member, row, head)
    x, x_n, x_k = _matrix(c, by_query, member, row, head)
    product(c.keys, size, c.queries, a, a_m, a_k, x, x_k, x_n, out, c.lanes, 0, PADDED)


@jit
def _mix(
    c: Call, weights: int, by_key: bool, source: int, size: int, member: int, row: int, head: int, target: int
) -> None:
    """For each query, or each key, a weighted sum of the other's rows in ``source``."""
    x, x_k, x_n = _matrix(c, source, member, row, head)
    out, out_m, _ = _matrix(c, target, member, row, head)
    m, k, a_m, a_k = (c.keys, c.queries, c.lanes, 1) if by_key else (c.queries, c.keys, 1, c.lanes)
    product(m, k, size, weights, a_m, a_k, x, x_k, x_n, out, out_m, 0, SET)


@jit
def _weights(c: Call, member: int, row: int, head: int, out: int) -> None:
    _pairs(c, _KEY, _QUERY, c.size, member, row, head, out)
    for first in range(out, out + c.lanes, LANES):
        most, total = load(first), splat(0)
        for key in range(c.keys):
            score = load(first + key * c.lanes)
            most = where(most < score, score, most)
        for key in range(c.keys):
            weight = decay((load(first + key * c.lanes) - most) * c.scale)
            store(first + key * c.lanes, weight)
            total += weight
        total = 1 / total
        for key in range(c.keys):
            store(first + key * c.lanes, load(first + key * c.lanes) * total)


@task
def forward(worker: int, workers: int, arguments: int) -> None:
    c = _read(arguments, 0)
    (start, stop), weights = share(c.n * c.batch * c.heads, worker, workers), c.scratch + worker * 2 * c.keys * c.lanes
    for job in range(start, stop):
        (member, row), head = divmod(job // c.heads, c.batch), job % c.heads
        _weights(c, member, row, head, weights)
        _mix(c, weights, False, _VALUE, c.value_size, member, row, head, _OUT)


@task
def backward(worker: int, workers: int, arguments: int) -> None:
    c = _read(arguments, 0)
    (start, stop), weights = share(c.n * c.batch * c.heads, worker, workers), c.scratch + worker * 2 * c.keys * c.lanes
    grads = weights + c.keys * c.lanes
    for job in range(start, stop):
        (member, row), head = divmod(job // c.heads, c.batch), job % c.heads
        _weights(c, member, row, head, weights)
        _mix(c, weights, True, _OUT, c.value_size, member, row, head, _VALUE_GRAD)
        _pairs(c, _VALUE, _OUT, c.value_size, member, row, head, grads)
        for j in range(0, c.lanes, LANES):
            mean = splat(0)
            for key in range(c.keys):
                mean += load(weights + key * c.lanes + j) * load(grads + key * c.lanes + j)
            for key in range(c.keys):
                at = key * c.lanes + j
                store(grads + at, (load(grads + at) - mean) * load(weights + at) * c.scale)
        _mix(c, grads, False, _KEY, c.size, member, row, head, _QUERY_GRAD)
        _mix(c, grads, True, _QUERY, c.size, member, row, head, _KEY_GRAD)
