"""The fused MLP. One job takes a tile of rows through every layer, or back.

A tile lies as ``[features, stride]``, with the rows on the vector lanes. So weights are read where they lie, any
width fills the lanes, and a norm is elementwise. Lanes past a tile's last row hold rubbish that no sum takes in.
"""

from alf_lite.kernels.cpu.loading import LANES
from alf_lite.kernels.cpu.mlp_plan import GAP, STACK_FLOATS, Call, Job, Layer, Share, Weights
from alf_lite.kernels.cpu.mlp_steps import NONE, RELU, activate, activate_back, drop, gate, normalise, normalise_back
from alf_lite.kernels.cpu.product import ADD, PADDED, SET, copy, product
from alf_lite.kernels.cpu.product import RELU as THEN_RELU
from alf_lite.kernels.cpu.vector import get, inline, jit, load, local, put, reader, store, task

_call, _layer, _weights, _job, _share = map(reader, (Call, Layer, Weights, Job, Share))
_CALL_SIZE = 2 * len(Call._fields)
_one_float, _stack = local(1), local(STACK_FLOATS)


@inline
def _of_member(w: Weights, layer: Layer, member: int) -> Weights:
    at = member * layer.outputs
    return Weights(
        w.weight and w.weight + at * layer.inputs,
        w.bias and w.bias + at,
        w.gain and w.gain + at,
        w.offset and w.offset + at,
    )


@inline
def _sums(w: Weights, layer: Layer, member: int, partial: int) -> Weights:
    """Where a job writes the gradients that ``w`` asks for: in a set of partial sums, if it has one."""
    if not partial:
        return _of_member(w, layer, member)
    at, size = partial + layer.partial, layer.outputs
    return Weights(w.weight and at + 3 * size, w.bias and at, w.gain and at + size, w.offset and at + 2 * size)


@inline
def _is_rectified(layer: Layer) -> bool:
    """Whether the layer is a linear map and a ReLU, which the product applies itself."""
    return layer.activation == RELU and not layer.norm and layer.dropout == 0


@task
def forward(worker: int, workers: int, arguments: int) -> None:
    call = _call(arguments, 0)
    share = _share(call.shares, worker)
    scratch = call.scratch + worker * (2 * call.buffer + GAP) if call.scratch else _stack()
    for j in range(share.start, share.stop):
        job = _job(call.jobs, j)
        stride, width = (job.rows + LANES - 1) // LANES * LANES, 0
        h, h_feature, h_row = call.x + job.slot * call.x_slot + job.first * call.x_row, call.x_feature, call.x_row
        for i in range(call.depth):
            layer = _layer(call.layers, i)
            w = _of_member(_weights(arguments + _CALL_SIZE, i), layer, job.member)
            k, width, record = layer.inputs, layer.outputs, job.tape + layer.tape * stride
            spare = scratch + i % 2 * call.buffer
            z = call.tape + record if call.tape and layer.tape >= 0 else spare
            rectified = _is_rectified(layer)
            mode = PADDED | THEN_RELU if rectified and not call.gates else PADDED
            product(width, k, job.rows, w.weight, k, 1, h, h_feature, h_row, z, stride, w.bias, mode)
            h, h_feature, h_row = z, stride, 1
            if rectified and call.gates:
                gate(z, call.gates + record, width * stride)
            if layer.dropout:
                drop(layer, call.seed + i, job.slot, job.first, z, stride)
            if layer.norm:
                normalise(layer, z, stride, spare + (width + 1) * stride)
            if layer.norm or not (rectified or layer.activation == NONE):
                h = spare
                activate(layer, w, z, h, stride)
        copy(job.rows, width, h, 1, stride, call.y + job.slot * call.y_slot + job.first * call.y_row, call.y_row)


@jit
def _sum_rows(values: int, width: int, rows: int, stride: int, out: int, mode: int) -> None:
    if out:
        one = _one_float()
        put(one, 1)
        product(width, rows, 1, values, stride, 1, one, 0, 0, out, 1, 0, mode)


@task
def backward(worker: int, workers: int, arguments: int) -> None:
    call = _call(arguments, 0)
    share = _share(call.shares, worker)
    scratch = call.scratch + worker * (3 * call.buffer + GAP) if call.scratch else _stack()
    for j in range(share.start, share.stop):
        job = _job(call.jobs, j)
        rows, stride, mode = job.rows, (job.rows + LANES - 1) // LANES * LANES, ADD if job.adds else SET
        x = call.x + job.slot * call.x_slot + job.first * call.x_row
        partial = call.partials + job.partial * call.partial_size if job.partial >= 0 else 0
        # g is the gradient of this layer's output, and above is that of the next layer's linear map.
        g, above, spare = scratch, scratch + call.buffer, scratch + 2 * call.buffer
        width, above_width, above_sum = _layer(call.layers, call.depth - 1).outputs, 0, 0
        for f in range(width):
            store(g + (f + 1) * stride - LANES, 0)
        copy(
            width, rows, call.y + job.slot * call.y_slot + job.first * call.y_row, call.y_feature, call.y_row, g, stride
        )
        for i in range(call.depth - 1, max(call.lowest - 2, -1), -1):
            layer = _layer(call.layers, i)
            w = _of_member(_weights(arguments + _CALL_SIZE, i), layer, job.member)
            sums = _sums(_weights(arguments + _CALL_SIZE, call.depth + i), layer, job.member, partial)
            k, width, record = layer.inputs, layer.outputs, job.tape + layer.tape * stride
            z, rectified = call.tape + record, _is_rectified(layer)
            if layer.tape < 0 and i < call.depth - 1:
                z, again = spare, PADDED | THEN_RELU if rectified else PADDED
                product(width, k, rows, w.weight, k, 1, x, call.x_feature, call.x_row, z, stride, w.bias, again)
            h = z
            if rectified:
                gate(g, call.gates + record if call.gates else z, width * stride)
            elif layer.norm or layer.activation != NONE:
                h = spare
                activate_back(layer, w, z, h, g, stride)
            if above_sum:
                product(above_width, rows, width, above, stride, 1, h, 1, stride, above_sum, width, 0, mode)
            if i < call.lowest:
                break
            if layer.norm:
                _sum_rows(g, width, rows, stride, sums.offset, mode)
                normalise_back(layer, w, z, g, stride, spare)
                _sum_rows(spare, width, rows, stride, sums.gain, mode)
            if layer.dropout:
                drop(layer, call.seed + i, job.slot, job.first, g, stride)
            _sum_rows(g, width, rows, stride, sums.bias, mode)
            if i > call.lowest:
                product(k, width, rows, w.weight, 1, k, g, stride, 1, above, stride, 0, PADDED)
            if i == 0 and sums.weight:
                product(width, rows, k, g, stride, 1, x, call.x_row, call.x_feature, sums.weight, k, 0, mode)
            if i == 0 and call.x_grad:
                x_grad = call.x_grad + job.slot * call.x_grad_slot + job.first * k
                product(rows, width, k, g, 1, stride, w.weight, k, 1, x_grad, k, 0, SET)
            g, above, above_width, above_sum = above, g, width, sums.weight


@jit
def _add(total: int, part: int, size: int, worker: int, workers: int) -> None:
    """Add this worker's piece of ``part`` to ``total``, unless that is 0."""
    start, stop = size * worker // workers, size * (worker + 1) // workers if total else 0
    while start + LANES <= stop:
        store(total + start, load(total + start) + load(part + start))
        start += LANES
    for c in range(start, stop):
        put(total + c, get(total + c) + get(part + c))


@task
def gather(worker: int, workers: int, arguments: int) -> None:
    """Add the partial sums to the gradients, in the order of the jobs."""
    call = _call(arguments, 0)
    for j in range(call.job_count):
        job = _job(call.jobs, j)
        for i in range(call.depth if job.partial >= 0 and not job.adds else 0):
            layer, w = _layer(call.layers, i), _weights(arguments + _CALL_SIZE, call.depth + i)
            total = _of_member(w, layer, job.member)
            part = _sums(w, layer, job.member, call.partials + job.partial * call.partial_size)
            for which in range(4):
                size = layer.outputs if which else layer.outputs * layer.inputs
                _add(total[which], part[which], size, worker, workers)
