"""An LSTM or a GRU over a sequence, and back-propagation through time.

A tile of one member's rows goes through all the steps, with the hidden units on the vector lanes. Each gate is one
product of the rows ``[x, 1, h]`` with a matrix that joins its weights and its bias.

A GRU has four gates here too: the input's half of the candidate, r, z, and the state's half of the candidate. The
first reads only ``[x, 1]``, and the last only ``[1, h]``.
"""

from alf_lite.kernels.cpu.loading import LANES
from alf_lite.kernels.cpu.maths import sigmoid, tanh
from alf_lite.kernels.cpu.panels import multiply, pack
from alf_lite.kernels.cpu.product import ADD, SET, copy, product
from alf_lite.kernels.cpu.recurrent import DEPTH, TILE, Call
from alf_lite.kernels.cpu.sums import clear, gathered, share, tile
from alf_lite.kernels.cpu.vector import get, inline, jit, load, put, reader, store, task

_read = reader(Call)


@inline
def _sources(c: Call, member: int, gate: int) -> tuple[int, int]:
    """A gate's first row in ``w_ih`` and in ``w_hh``, counting through all members, or -1 where it has none."""
    if c.lstm:
        return (4 * member + gate) * c.hidden, (4 * member + gate) * c.hidden
    of_x = (3 * member + (gate + 2) % 3) * c.hidden if gate < 3 else -1
    return of_x, (3 * member + gate - 1) * c.hidden if gate else -1


@inline
def _span(c: Call, gate: int) -> tuple[int, int]:
    """Where in ``[x, 1, h]`` a gate starts to read, and how many columns it reads."""
    first = c.inputs if gate == 3 and not c.lstm else 0
    return first, c.inputs + 1 + (c.hidden if gate or c.lstm else 0) - first


@inline
def _strides(c: Call) -> tuple[int, int, int]:
    """Those of the rows ``[x, 1, h]`` and of the gates, and the columns before ``x`` that make ``h`` start a vector."""
    before = -(c.inputs + 1) % LANES
    return before + c.inputs + 1 + c.width + LANES, 4 * c.width + LANES, before


@jit
def _join(c: Call, member: int, matrices: int) -> None:
    """Write each gate's matrix, ``[inputs + 1 + hidden, width]``."""
    height = c.inputs + 1 + c.hidden
    bias = matrices + 4 * height * c.width
    for gate in range(4):
        (of_x, of_h), out = _sources(c, member, gate), matrices + gate * height * c.width
        for j in range(c.hidden):
            first = get(c.b_ih + of_x + j) if c.b_ih and of_x >= 0 else 0.0
            put(bias + j, first + (get(c.b_hh + of_h + j) if c.b_hh and of_h >= 0 else 0.0))
        pack(1, c.hidden, bias, 0, 1, out, c.inputs, height)
        if of_x >= 0:
            pack(c.inputs, c.hidden, c.w_ih + of_x * c.inputs, 1, c.inputs, out, 0, height)
        if of_h >= 0:
            pack(c.hidden, c.hidden, c.w_hh + of_h * c.hidden, 1, c.hidden, out, c.inputs + 1, height)


@jit
def _reset(c: Call, t: int, first: int, rows: int, at: int, stride: int) -> None:
    for row in range(rows if c.reset else 0):
        if get(c.reset + t * c.batch + first + row):
            clear(at + row * stride, c.width)


@inline
def _lstm_row(c: Call, gates: int, h: int, cell: int, kept: int) -> None:
    """One row's new state, in place. ``kept`` is its place in the tape."""
    w = c.width
    for j in range(0, w, LANES):
        i, f, g = sigmoid(load(gates + j)), sigmoid(load(gates + w + j)), tanh(load(gates + 2 * w + j))
        old = load(cell + j)
        store(cell + j, f * old + i * g)
        if c.tape_h:
            store(c.tape_0 + kept + j, i)
            store(c.tape_1 + kept + j, f)
            store(c.tape_2 + kept + j, g)
            store(c.tape_c + kept + j, old)
    for j in range(0, w, LANES):  # two short loops keep more of the long chains of arithmetic in flight
        o = sigmoid(load(gates + 3 * w + j))
        if c.tape_h:
            store(c.tape_3 + kept + j, o)
            store(c.tape_h + kept + j, load(h + j))
        store(h + j, o * tanh(load(cell + j)))


@inline
def _gru_row(c: Call, gates: int, h: int, kept: int) -> None:
    w = c.width
    for j in range(gates + w, gates + 3 * w, LANES):
        store(j, sigmoid(load(j)))
    for j in range(0, w, LANES):
        r, z, half, old = load(gates + w + j), load(gates + 2 * w + j), load(gates + 3 * w + j), load(h + j)
        new = tanh(load(gates + j) + r * half)
        store(h + j, new + z * (old - new))
        if c.tape_h:
            store(c.tape_0 + kept + j, new)
            store(c.tape_1 + kept + j, r)
            store(c.tape_2 + kept + j, z)
            store(c.tape_3 + kept + j, half)
            store(c.tape_h + kept + j, old)


@jit
def _forward_tile(c: Call, member: int, first: int, rows: int, matrices: int) -> None:
    stride, gate_stride, before = _strides(c)
    height = c.inputs + 1 + c.hidden
    gates = matrices + 4 * height * c.width
    cell = gates + TILE * gate_stride
    joined = cell + TILE * c.width + before
    h, state = joined + c.inputs + 1, (member * c.batch + first) * c.hidden
    for row in range(rows):
        put(h - 1 + row * stride, 1)
        store(h + row * stride + c.width - LANES, 0)
        store(cell + (row + 1) * c.width - LANES, 0)
    copy(rows, c.hidden, c.h + state, c.hidden, 1, h, stride)
    if c.lstm:
        copy(rows, c.hidden, c.c + state, c.hidden, 1, cell, c.width)
    for t in range(c.steps):
        copy(
            rows,
            c.inputs,
            c.x + t * c.x_step + first * c.x_row + member * c.x_member,
            c.x_row,
            c.x_column,
            joined,
            stride,
        )
        _reset(c, t, first, rows, h, stride)
        _reset(c, t, first, rows, cell, c.width)
        for gate in range(4):
            k, count = _span(c, gate)
            matrix, out = matrices + gate * height * c.width, gates + gate * c.width
            multiply(rows, count, c.width, joined + k, stride, matrix, k, height, out, gate_stride, SET)
        for row in range(rows):
            kept = ((member * c.steps + t) * c.batch + first + row) * c.width
            if c.lstm:
                _lstm_row(c, gates + row * gate_stride, h + row * stride, cell + row * c.width, kept)
            else:
                _gru_row(c, gates + row * gate_stride, h + row * stride, kept)
        copy(rows, c.hidden, h, stride, 1, c.y + t * c.y_step + first * c.y_row + member * c.y_member, c.y_row)
    copy(rows, c.hidden, h, stride, 1, c.h + state, c.hidden)
    if c.lstm:
        copy(rows, c.hidden, cell, c.width, 1, c.c + state, c.hidden)


@task
def forward(worker: int, workers: int, arguments: int) -> None:
    c = _read(arguments, 0)
    start, stop = share(c.n * c.batch, worker, workers)
    scratch, joined = c.scratch + worker * c.each, -1
    while start < stop:
        member, first = divmod(start, c.batch)
        rows = tile(min(c.batch - first, stop - start), TILE)
        if member != joined:
            _join(c, member, scratch)
        _forward_tile(c, member, first, rows, scratch)
        start, joined = start + rows, member


@inline
def _row_back(c: Call, kept: int, d_y: int, d_h: int, d_c: int, out: int) -> None:
    """Write one row's gradients of the gates. Leave in ``d_h`` and ``d_c`` what passes straight to the step before."""
    w = c.width
    for j in range(0, w, LANES):
        d = load(d_h + j) + load(d_y + j)
        if c.lstm:
            i, f, g = load(c.tape_0 + kept + j), load(c.tape_1 + kept + j), load(c.tape_2 + kept + j)
            o, old = load(c.tape_3 + kept + j), load(c.tape_c + kept + j)
            squashed = tanh(f * old + i * g)
            e = load(d_c + j) + d * o * (1 - squashed * squashed)
            store(out + j, e * g * (1 - i) * i)
            store(out + w + j, e * old * (1 - f) * f)
            store(out + 2 * w + j, e * i * (1 - g * g))
            store(out + 3 * w + j, d * squashed * (1 - o) * o)
            store(d_c + j, e * f)
            store(d_h + j, 0)
        else:
            new, r, z = load(c.tape_0 + kept + j), load(c.tape_1 + kept + j), load(c.tape_2 + kept + j)
            e = d * (1 - z) * (1 - new * new)
            store(out + j, e)
            store(out + w + j, e * load(c.tape_3 + kept + j) * (1 - r) * r)
            store(out + 2 * w + j, d * (load(c.tape_h + kept + j) - new) * (1 - z) * z)
            store(out + 3 * w + j, e * r)
            store(d_h + j, d * z)


@jit
def _through_weights(c: Call, member: int, rows: int, gates: int, w_hh: int, d_h: int, d_x: int) -> None:
    """From the gates' gradients, add to that of the state, and write that of the input if ``d_x`` is not 0."""
    (_, stride, _), size, hidden, height = _strides(c), c.inputs, c.hidden, (3 + c.lstm) * c.hidden
    depth = height if hidden == c.width else hidden  # with no padding between them, the gates are one matrix
    for i in range(height // depth):
        own = gates + (i + 1 - c.lstm) * c.width
        multiply(rows, depth, c.width, own, stride, w_hh, i * hidden, height, d_h, c.width, ADD)
    for gate in range(3 + c.lstm if d_x else 0):
        own, w_ih = gates + gate * c.width, c.w_ih + _sources(c, member, gate)[0] * size
        product(rows, hidden, size, own, stride, 1, w_ih, size, 1, d_x, size, 0, ADD if gate else SET)


@jit
def _backward_tile(c: Call, member: int, first: int, rows: int, w_hh: int, slot: int, mode: int) -> None:
    (stride, gate_stride, _), scratch = _strides(c), w_hh + 4 * c.hidden * c.width
    d_y, d_h, d_c = scratch, scratch + TILE * c.width, scratch + 2 * TILE * c.width
    gates = scratch + 3 * TILE * c.width
    joined, state, held = gates + DEPTH * gate_stride, (member * c.batch + first) * c.hidden, 0
    clear(scratch, 3 * TILE * c.width)
    copy(rows, c.hidden, c.h + state, c.hidden, 1, d_h, c.width)
    if c.lstm:
        copy(rows, c.hidden, c.c + state, c.hidden, 1, d_c, c.width)
    for t in range(c.steps - 1, -1, -1):
        here, now = (member * c.steps + t) * c.batch + first, gates + held * gate_stride
        copy(
            rows,
            c.hidden,
            c.y + t * c.y_step + first * c.y_row + member * c.y_member,
            c.y_row,
            c.y_column,
            d_y,
            c.width,
        )
        for row in range(rows):
            at = row * c.width
            _row_back(c, here * c.width + at, d_y + at, d_h + at, d_c + at, now + row * gate_stride)
        _through_weights(c, member, rows, now, w_hh, d_h, c.x_grad and c.x_grad + here * c.inputs)
        _reset(c, t, first, rows, d_h, c.width)
        _reset(c, t, first, rows, d_c, c.width)
        if not slot:
            continue
        # The rows of several steps wait, so that the weights' gradients are read and written less often.
        own, x = joined + held * stride, c.x + t * c.x_step + first * c.x_row + member * c.x_member
        copy(rows, c.inputs, x, c.x_row, c.x_column, own, stride)
        copy(rows, c.hidden, c.tape_h + here * c.width, c.width, 1, own + c.inputs + 1, stride)
        for row in range(rows):
            put(own + row * stride + c.inputs, 1)
        held += rows
        if t == 0 or held + rows > DEPTH:
            for gate in range(4):
                k, count = _span(c, gate)
                out, source = slot + (gate * (c.inputs + 1 + c.hidden) + k) * c.width, gates + gate * c.width
                product(count, held, c.width, joined + k, 1, stride, source, gate_stride, 1, out, c.width, 0, mode)
            held, mode = 0, ADD
    copy(rows, c.hidden, d_h, c.width, 1, c.h + state, c.hidden)
    if c.lstm:
        copy(rows, c.hidden, d_c, c.width, 1, c.c + state, c.hidden)


@task
def backward(worker: int, workers: int, arguments: int) -> None:
    c = _read(arguments, 0)
    start, stop = share(c.n * c.batch, worker, workers)
    size, before = 4 * (c.inputs + 1 + c.hidden) * c.width, -1
    scratch, height = c.scratch + worker * c.each, (3 + c.lstm) * c.hidden
    while start < stop:
        member, first = divmod(start, c.batch)
        rows, slot = tile(min(c.batch - first, stop - start), TILE), c.slots and c.slots + (member + worker) * size
        if member != before:
            pack(height, c.hidden, c.w_hh + member * height * c.hidden, c.hidden, 1, scratch, 0, height)
        _backward_tile(c, member, first, rows, scratch, slot, ADD if member == before else SET)
        start, before = start + rows, member


@task
def gather(worker: int, workers: int, arguments: int) -> None:
    """Add up the workers' gradients of each gate's matrix, and take them apart into those of the four weights."""
    c = _read(arguments, 0)
    start, stop = share(4 * c.n, worker, workers)
    size = (c.inputs + 1 + c.hidden) * c.width
    for job in range(start, stop):
        member, gate = divmod(job, 4)
        (of_x, of_h), (k, count) = _sources(c, member, gate), _span(c, gate)
        found = gathered(c.slots + gate * size + k * c.width, 4 * size, count * c.width, member, c.n, c.batch, workers)
        bias = found + (c.inputs - k) * c.width
        if of_x >= 0 and c.w_ih_grad:
            copy(c.hidden, c.inputs, found, 1, c.width, c.w_ih_grad + of_x * c.inputs, c.inputs)
        if of_h >= 0 and c.w_hh_grad:
            copy(c.hidden, c.hidden, bias + c.width, 1, c.width, c.w_hh_grad + of_h * c.hidden, c.hidden)
        if of_x >= 0 and c.b_ih_grad:
            copy(1, c.hidden, bias, 0, 1, c.b_ih_grad + of_x, 0)
        if of_h >= 0 and c.b_hh_grad:
            copy(1, c.hidden, bias, 0, 1, c.b_hh_grad + of_h, 0)
