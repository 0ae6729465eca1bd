"""The fused MLP. Each program takes one tile of one member's rows through all the layers, forwards or backwards.

A layer's values pass to the next through the tile's own rows of a tape, with a barrier in between. They stay in the
GPU's cache, and a layer may have any width. ``mlp_plan`` says which columns hold what.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from alf_lite.kernels.cuda.tiles import activate, activate_back, load, load_row, product, store


@triton.jit
def forward(
    x: tl.tuple,
    y: tensor,
    tape: tensor,
    gates: tensor,
    index: tl.tuple,
    dropout: tl.tuple,
    n: tensor,
    rows: tensor,
    weights: tl.tuple,
    plan: constexpr,
) -> None:
    """``y`` is ``[slots, rows, outputs]``. ``weights`` has each layer's weight, bias, gain and offset."""
    slot, member, first, height = _locate(index, n, rows, plan)
    row = slot * rows + first
    tape, gates = tape + row * plan.span, gates + row * plan.span
    for i in tl.static_range(plan.depth):
        if i == 0:
            source, pitch = x.start + slot * x.slot + first * x.row, x.row
        else:
            source, pitch = tape + plan.layers[i - 1].output, plan.span
        target = y + row * plan.layers[i].outputs if i == plan.depth - 1 else tape + plan.layers[i].output
        own = _parameters(weights, member, i, plan.layers[i])
        _layer(source, pitch, target, tape, gates, dropout, row, height, own, plan.layers[i], plan)
        tl.debug_barrier()


@triton.jit
def backward(
    g: tl.tuple,
    x_grad: tensor,
    tape: tensor,
    grads: tensor,
    shares: tensor,
    index: tl.tuple,
    dropout: tl.tuple,
    n: tensor,
    rows: tensor,
    weights: tl.tuple,
    plan: constexpr,
) -> None:
    """``g`` is the gradient of ``y``: an address and three strides.

    ``grads`` gets the gradient of each product, and ``shares`` a row from each program for the norms' weights.
    """
    slot, member, first, height = _locate(index, n, rows, plan)
    row, some = slot * rows + first, tl.arange(0, plan.tiles.rows)
    tape, grads = tape + row * plan.span, grads + row * plan.grads_span
    shares += tl.program_id(0).to(tl.int64) * plan.shares_span
    for i in tl.static_range(plan.depth - 1, plan.lowest - 1, -1):
        for start in range(0, plan.layers[i].outputs, plan.layers[i].block):
            columns = start + tl.arange(0, plan.layers[i].block)
            if i == plan.depth - 1:
                inside = (some < height)[:, None] & (columns < plan.layers[i].outputs)[None, :]
                found = tl.load(g[0] + (first + some[:, None]) * g[1] + slot * g[2] + columns[None, :] * g[3], inside)
            else:
                found = _input_grad(grads, height, weights[4 * i + 4], member, columns, plan.layers[i + 1], plan)
            _leave_activation(found, tape, grads, dropout, row, height, columns, plan.layers[i], plan)
        tl.debug_barrier()
        if plan.layers[i].norm:
            own = _parameters(weights, member, i, plan.layers[i])
            _normalise_back(tape, grads, shares, dropout, row, height, own, plan.layers[i], plan)
            tl.debug_barrier()
    if plan.input_block:
        width: constexpr = plan.layers[0].inputs
        for left in range(0, width, plan.input_block):
            features = left + tl.arange(0, plan.input_block)
            slopes = _input_grad(grads, height, weights[0], member, features, plan.layers[0], plan)
            store(x_grad + row * width, width, some, height, features, width, slopes)


@triton.jit
def _locate(index: tl.tuple, n: tensor, rows: tensor, plan: constexpr) -> tl.tuple:
    """This program's position on the member axis, its member, its first row and its number of rows.

    ``index`` is the address of the members' indices and, for when that is 0, the indices themselves.
    """
    count = tl.cdiv(rows, plan.tiles.rows)
    slot, first = (tl.program_id(0) // count).to(tl.int64), tl.program_id(0) % count * plan.tiles.rows
    member = slot
    if plan.indexed:
        address, given = index
        member = tl.load(address + slot, address.to(tl.int64) != 0)
        for i in tl.static_range(len(given)):
            member = tl.where((slot == i) & (address.to(tl.int64) == 0), given[i], member)
        member = tl.where(member < 0, member + n, member)
        tl.device_assert((member >= 0) & (member < n), "an index does not fit the ensemble")
    return slot, member, first, tl.minimum(rows - first, plan.tiles.rows)


@triton.jit
def _parameters(weights: tl.tuple, member: tensor, i: constexpr, layer: constexpr) -> tl.tuple:
    skip = member * layer.outputs
    return (
        weights[4 * i] + skip * layer.inputs,
        weights[4 * i + 1] + skip,
        weights[4 * i + 2] + skip,
        weights[4 * i + 3] + skip,
    )


@triton.jit
def _layer(
    source: tensor,
    pitch: tensor,
    target: tensor,
    tape: tensor,
    gates: tensor,
    dropout: tl.tuple,
    row: tensor,
    height: tensor,
    own: tl.tuple,
    layer: constexpr,
    plan: constexpr,
) -> None:
    width: constexpr = layer.outputs
    target_pitch: constexpr = width if layer.output < 0 else plan.span
    some = tl.arange(0, plan.tiles.rows)
    for start in range(0, width, layer.block):
        columns = start + tl.arange(0, layer.block)
        z = product(source, pitch, some, height, own[0], columns, width, layer.inputs, True, plan.tiles)
        if layer.bias:
            z += load_row(own[1], columns, width)
        z = _drop(z, dropout, row + some, columns, layer)
        if layer.before >= 0:
            store(tape + layer.before, plan.span, some, height, columns, width, z)
        if not layer.norm:
            if plan.gated and layer.activation == "relu":
                z = activate_back(z, load(gates + layer.output, plan.span, some, height, columns, width), "relu")
            else:
                z = activate(z, layer.activation)
            store(target, target_pitch, some, height, columns, width, z)
    if layer.norm:
        tl.debug_barrier()
        every = tl.arange(0, layer.whole)
        for top in range(0, height, layer.norm_rows):
            few = top + tl.arange(0, layer.norm_rows)
            values = load(tape + layer.before, plan.span, few, height, every, width)
            values = activate(
                _scale_and_shift(_normalise(values, every, layer)[0], own, every, layer), layer.activation
            )
            store(target, target_pitch, few, height, every, width, values)


@triton.jit
def _drop(z: tensor, dropout: tl.tuple, rows: tensor, columns: tensor, layer: constexpr) -> tensor:
    """``dropout`` is the address of a seed, and each layer's rate.

    The mask is a function of the seed and the position, so a backward pass need not keep it.
    """
    if layer.dropout:
        seed, rate = tl.load(dropout[0]), dropout[1][layer.position]
        draws = tl.rand(seed + layer.position, rows[:, None] * layer.outputs + columns[None, :])
        z *= tl.where(draws < rate, 0.0, 1 / (1 - rate))
    return z


@triton.jit
def _normalise(z: tensor, columns: tensor, layer: constexpr) -> tl.tuple:
    """Whole rows, normalised, and the factor of each."""
    if not layer.rms:
        z = tl.where(columns[None, :] < layer.outputs, z - tl.sum(z, 1)[:, None] / layer.outputs, 0.0)
    scale = tl.rsqrt(tl.sum(z * z, 1)[:, None] / layer.outputs + layer.eps)
    return z * scale, scale


@triton.jit
def _scale_and_shift(z: tensor, own: tl.tuple, columns: tensor, layer: constexpr) -> tensor:
    if layer.gain:
        z *= load_row(own[2], columns, layer.outputs)
    if layer.offset:
        z += load_row(own[3], columns, layer.outputs)
    return z


@triton.jit
def _input_grad(
    grads: tensor, height: tensor, weight: tensor, member: tensor, columns: tensor, layer: constexpr, plan: constexpr
) -> tensor:
    weight += member * (layer.outputs * layer.inputs)
    some, source = tl.arange(0, plan.tiles.rows), grads + layer.grad
    return product(
        source, plan.grads_span, some, height, weight, columns, layer.inputs, layer.outputs, False, plan.tiles
    )


@triton.jit
def _leave_activation(
    g: tensor,
    tape: tensor,
    grads: tensor,
    dropout: tl.tuple,
    row: tensor,
    height: tensor,
    columns: tensor,
    layer: constexpr,
    plan: constexpr,
) -> None:
    """Take part of the gradient of a layer's output back to its product. With a norm, that waits for whole rows."""
    some = tl.arange(0, plan.tiles.rows)
    if not layer.norm:
        if layer.activation != "":
            kept: constexpr = layer.before if layer.before >= 0 else layer.output
            g = activate_back(g, load(tape + kept, plan.span, some, height, columns, layer.outputs), layer.activation)
        g = _drop(g, dropout, row + some, columns, layer)
    store(grads + layer.grad, plan.grads_span, some, height, columns, layer.outputs, g)


@triton.jit
def _normalise_back(
    tape: tensor,
    grads: tensor,
    shares: tensor,
    dropout: tl.tuple,
    row: tensor,
    height: tensor,
    own: tl.tuple,
    layer: constexpr,
    plan: constexpr,
) -> None:
    width: constexpr = layer.outputs
    every = tl.arange(0, layer.whole)
    gain_grad, offset_grad = tl.zeros((layer.whole,), tl.float32), tl.zeros((layer.whole,), tl.float32)
    for top in range(0, height, layer.norm_rows):
        few = top + tl.arange(0, layer.norm_rows)
        z, scale = _normalise(load(tape + layer.before, plan.span, few, height, every, width), every, layer)
        g = load(grads + layer.grad, plan.grads_span, few, height, every, width)
        g = activate_back(g, _scale_and_shift(z, own, every, layer), layer.activation)
        g = tl.where((few < height)[:, None] & (every < width)[None, :], g, 0.0)
        gain_grad += tl.sum(tl.where((few < height)[:, None], g * z, 0.0), 0)
        offset_grad += tl.sum(g, 0)
        if layer.gain:
            g *= load_row(own[2], every, width)
        along = z * tl.sum(g * z, 1)[:, None]
        if not layer.rms:
            along += tl.sum(g, 1)[:, None]
        g = _drop((g - along / width) * scale, dropout, row + few, every, layer)
        tl.debug_barrier()  # other threads may still have to read what this overwrites
        store(grads + layer.grad, plan.grads_span, few, height, every, width, g)
    tl.store(shares + layer.shares + every, gain_grad, every < width)
    tl.store(shares + layer.shares + width + every, offset_grad, every < width)
