"""LSTM and GRU. Each program takes one tile of one member's rows through all the steps, forwards or backwards.

The state stays in registers. A row of the tape has, each as wide as the state, the four gates of a step, the ``h`` that
it started from and, for an LSTM, the ``c``. A GRU's fourth gate is the recurrent term of its candidate.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from alf_lite.kernels.cuda.tiles import load, load_row, product, store, tanh


@triton.jit
def forward(
    projected: tensor,
    y: tensor,
    tape: tensor,
    tape_steps: tensor,
    first_state: tl.tuple,
    last_state: tl.tuple,
    b_ih: tensor,
    b_hh: tensor,
    w_hh: tensor,
    reset: tensor,
    steps: tensor,
    batch: tensor,
    plan: constexpr,
) -> None:
    """``projected`` and ``y`` are ``[n, steps, batch, ...]``. A tape of one step serves for all of them."""
    member, first, height = _locate(batch, plan)
    hidden: constexpr = plan.hidden
    size: constexpr = plan.gates * hidden
    some, every = tl.arange(0, plan.tiles.rows), tl.arange(0, plan.whole)
    h, c = _load_state(first_state, member, first, height, plan)
    w_hh, b_ih, b_hh = w_hh + member * (size * hidden), b_ih + member * size, b_hh + member * size
    for t in range(steps):
        row = (member * steps + t) * batch + first
        now = tape + ((member * tape_steps + t % tape_steps) * batch + first) * plan.span
        h, c = _reset(h, c, reset + t * batch + first, height, plan)
        _put(now, 4, height, h, plan)
        if plan.lstm:
            _put(now, 5, height, c, plan)
        tl.debug_barrier()
        for start in range(0, size, plan.block):
            columns = start + tl.arange(0, plan.block)
            z = product(now + 4 * hidden, plan.span, some, height, w_hh, columns, size, hidden, True, plan.tiles)
            if plan.b_hh:
                z += load_row(b_hh, columns, size)
            store(now, plan.span, some, height, columns, size, z)
        tl.debug_barrier()
        given = projected + row * size
        first_gate = tl.sigmoid(_input(given, b_ih, 0, height, plan) + _get(now, 0, height, plan))
        second_gate = tl.sigmoid(_input(given, b_ih, 1, height, plan) + _get(now, 1, height, plan))
        if plan.lstm:
            new = tanh(_input(given, b_ih, 2, height, plan) + _get(now, 2, height, plan))
            fourth = tl.sigmoid(_input(given, b_ih, 3, height, plan) + _get(now, 3, height, plan))
            c = second_gate * c + first_gate * new
            h = fourth * tanh(c)
        else:
            fourth = _get(now, 2, height, plan)
            new = tanh(_input(given, b_ih, 2, height, plan) + first_gate * fourth)
            h = new + second_gate * (h - new)
        store(y + row * hidden, hidden, some, height, every, hidden, h)
        if plan.taped:
            tl.debug_barrier()  # other threads may still have to read what this overwrites
            _put(now, 0, height, first_gate, plan)
            _put(now, 1, height, second_gate, plan)
            _put(now, 2, height, new, plan)
            _put(now, 3, height, fourth, plan)
    _store_state(last_state, member * batch + first, height, h, c, plan)


@triton.jit
def backward(
    g: tl.tuple,
    grads: tensor,
    tape: tensor,
    last_grads: tl.tuple,
    first_grads: tl.tuple,
    w_hh: tensor,
    reset: tensor,
    steps: tensor,
    batch: tensor,
    plan: constexpr,
) -> None:
    """``g`` is the gradient of ``y``: an address and four strides.

    A row of ``grads`` gets the gradient of the recurrent product and, for a GRU, after it that of the projection.
    """
    member, first, height = _locate(batch, plan)
    hidden: constexpr = plan.hidden
    size: constexpr = plan.gates * hidden
    some, every = tl.arange(0, plan.tiles.rows), tl.arange(0, plan.whole)
    inside = (some < height)[:, None] & (every < hidden)[None, :]
    y_grad = g[0] + (first + some[:, None]) * g[2] + member * g[3] + every[None, :] * g[4]
    h_grad, c_grad = _load_state(last_grads, member, first, height, plan)
    w_hh += member * (size * hidden)
    for done in range(steps):
        t = steps - 1 - done
        row = (member * steps + t) * batch + first
        now, out = tape + row * plan.span, grads + row * plan.span
        h_grad += tl.load(y_grad + t * g[1], inside, 0.0)
        first_gate, second_gate = _get(now, 0, height, plan), _get(now, 1, height, plan)
        new, fourth = _get(now, 2, height, plan), _get(now, 3, height, plan)
        if plan.lstm:
            c = _get(now, 5, height, plan)
            squashed = tanh(second_gate * c + first_gate * new)
            c_grad += h_grad * fourth * (1 - squashed * squashed)
            _put(out, 0, height, c_grad * new * first_gate * (1 - first_gate), plan)
            _put(out, 1, height, c_grad * c * second_gate * (1 - second_gate), plan)
            _put(out, 2, height, c_grad * first_gate * (1 - new * new), plan)
            _put(out, 3, height, h_grad * squashed * fourth * (1 - fourth), plan)
            c_grad *= second_gate
        else:
            new_grad = h_grad * (1 - second_gate) * (1 - new * new)
            first_grad = new_grad * fourth * first_gate * (1 - first_gate)
            second_grad = h_grad * (_get(now, 4, height, plan) - new) * second_gate * (1 - second_gate)
            for copy in tl.static_range(2):
                _put(out, 3 * copy, height, first_grad, plan)
                _put(out, 3 * copy + 1, height, second_grad, plan)
                _put(out, 3 * copy + 2, height, new_grad if copy else new_grad * first_gate, plan)
        tl.debug_barrier()
        found = product(out, plan.span, some, height, w_hh, every, hidden, size, False, plan.tiles)
        h_grad = found if plan.lstm else found + h_grad * second_gate
        h_grad, c_grad = _reset(h_grad, c_grad, reset + t * batch + first, height, plan)
    _store_state(first_grads, member * batch + first, height, h_grad, c_grad, plan)


@triton.jit
def _locate(batch: tensor, plan: constexpr) -> tl.tuple:
    """This program's member, its first row and its number of rows."""
    count = tl.cdiv(batch, plan.tiles.rows)
    first = tl.program_id(0) % count * plan.tiles.rows
    return (tl.program_id(0) // count).to(tl.int64), first, tl.minimum(batch - first, plan.tiles.rows)


@triton.jit
def _get(start: tensor, part: constexpr, height: tensor, plan: constexpr) -> tensor:
    some, every = tl.arange(0, plan.tiles.rows), tl.arange(0, plan.whole)
    return load(start + part * plan.hidden, plan.span, some, height, every, plan.hidden)


@triton.jit
def _put(start: tensor, part: constexpr, height: tensor, values: tensor, plan: constexpr) -> None:
    some, every = tl.arange(0, plan.tiles.rows), tl.arange(0, plan.whole)
    store(start + part * plan.hidden, plan.span, some, height, every, plan.hidden, values)


@triton.jit
def _input(projected: tensor, bias: tensor, gate: constexpr, height: tensor, plan: constexpr) -> tensor:
    """What the input adds to a gate."""
    some, every = tl.arange(0, plan.tiles.rows), tl.arange(0, plan.whole)
    z = load(projected + gate * plan.hidden, plan.gates * plan.hidden, some, height, every, plan.hidden)
    if plan.b_ih:
        z += load_row(bias + gate * plan.hidden, every, plan.hidden)
    return z


@triton.jit
def _reset(h: tensor, c: tensor, reset: tensor, height: tensor, plan: constexpr) -> tl.tuple:
    if plan.resets:
        some = tl.arange(0, plan.tiles.rows)
        cleared = tl.load(reset + some, some < height, 0.0)[:, None] != 0
        h, c = tl.where(cleared, 0.0, h), tl.where(cleared, 0.0, c)
    return h, c


@triton.jit
def _load_state(state: tl.tuple, member: tensor, first: tensor, height: tensor, plan: constexpr) -> tl.tuple:
    """``h`` and ``c``, each given as a ``Matrix``. A GRU's ``c`` is its ``h`` again, and is never used."""
    some, every = tl.arange(0, plan.tiles.rows), tl.arange(0, plan.whole)
    h, c = state[0], state[1]
    return (
        load(h.start + member * h.slot + first * h.row, h.row, some, height, every, plan.hidden),
        load(c.start + member * c.slot + first * c.row, c.row, some, height, every, plan.hidden),
    )


@triton.jit
def _store_state(state: tl.tuple, row: tensor, height: tensor, h: tensor, c: tensor, plan: constexpr) -> None:
    some, every = tl.arange(0, plan.tiles.rows), tl.arange(0, plan.whole)
    store(state[0] + row * plan.hidden, plan.hidden, some, height, every, plan.hidden, h)
    if plan.lstm:
        store(state[1] + row * plan.hidden, plan.hidden, some, height, every, plan.hidden, c)
