"""What follows a linear map, forward and backward, on a tile ``[features, stride]`` with the rows on the lanes."""

from alf_lite.kernels.cpu.loading import LANES
from alf_lite.kernels.cpu.maths import decay, decay_minus_one, sigmoid, tanh
from alf_lite.kernels.cpu.mlp_plan import ACTIVATIONS, LAYER_NORM, Layer, Weights
from alf_lite.kernels.cpu.vector import Vector, get, inline, jit, load, splat, sqrt, store, uniform, where

NONE, RELU, LEAKY_RELU, ELU, TANH, SIGMOID, SILU, GELU, MISH = range(len(ACTIVATIONS))


@inline
def _activation(kind: int, z: Vector, g: Vector) -> tuple[Vector, Vector]:
    """The activation of ``z``, and the gradient of ``z`` if that of the activation is ``g``."""
    if kind == RELU:
        return where(z < 0, 0, z), where(z <= 0, 0, g)
    if kind == SILU:
        s = sigmoid(z)
        return z * s, g * s * (1 + z * (1 - s))
    if kind == TANH:
        t = tanh(z)
        return t, g * (1 - t * t)
    if kind == MISH:  # tanh(softplus(z)) is a ratio of polynomials in one exponential
        e = decay(z)
        top = where(z < 0, e * (e + 2), 1 + 2 * e)
        t = top / (top + where(z < 0, 2, 2 * e * e))
        return z * t, g * (t + z * (1 - t * t) * where(z < 0, e, 1) / (1 + e))
    if kind == GELU:  # formula 7.1.26 of Abramowitz and Stegun
        bell, t = decay(0.5 * z * z), 1 / (1 + 0.2316419 * abs(z))
        tail = (
            bell * t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
        )
        below = where(z < 0, tail, 1 - tail)
        return z * below, g * (below + z * bell * 0.3989422804)
    if kind == ELU:
        return where(z <= 0, decay_minus_one(z), z), where(z > 0, g, g * decay(z))
    if kind == SIGMOID:
        s = sigmoid(z)
        return s, g * s * (1 - s)
    if kind == LEAKY_RELU:
        return where(z > 0, z, 0.01 * z), where(z > 0, g, 0.01 * g)
    return z, g


@inline
def _sweep(layer: Layer, w: Weights, z: int, out: int, g: int, stride: int) -> None:
    for f in range(layer.outputs):
        scale, shift = splat(get(w.gain + f) if w.gain else 1), splat(get(w.offset + f) if w.offset else 0)
        for c in range(f * stride, (f + 1) * stride, LANES):
            h, d = _activation(layer.activation, load(z + c) * scale + shift, load(g + c) if g else shift)
            store(out + c, h)
            if g:
                store(g + c, d)


@jit
def activate(layer: Layer, w: Weights, z: int, out: int, stride: int) -> None:
    """Apply the norm's gain and offset, and the activation."""
    _sweep(layer, w, z, out, 0, stride)


@jit
def activate_back(layer: Layer, w: Weights, z: int, out: int, g: int, stride: int) -> None:
    """As ``activate``, and take the gradient ``g`` back through the activation."""
    if g:  # always so, which the compiler then knows inside the loop
        _sweep(layer, w, z, out, g, stride)


@jit
def gate(values: int, gates: int, size: int) -> None:
    """Zero the values whose ReLU was shut."""
    for c in range(0, size, LANES):
        store(values + c, where(load(gates + c) <= 0, 0, load(values + c)))


@inline
def _scramble(key: int) -> int:
    for _ in range(3):
        key = (key ^ (key >> 32 & 0xFFFFFFFF)) * 0x2545F4914F6CDD1D + 1
    return key ^ (key >> 32 & 0xFFFFFFFF)


@jit
def drop(layer: Layer, seed: int, slot: int, first: int, z: int, stride: int) -> None:
    """Dropout. The mask is a function of the seed and the position, so a backward pass need not keep it."""
    kept = splat(1 / (1 - layer.dropout) if layer.dropout < 1 else 0)
    for f in range(layer.outputs):
        key, row = _scramble(_scramble(seed) + slot * layer.outputs + f), z + f * stride
        for c in range(0, stride, LANES):
            store(row + c, load(row + c) * where(uniform(key, first + c) < layer.dropout, 0, kept))


@jit
def normalise(layer: Layer, z: int, stride: int, mean: int) -> None:
    """Normalise each column of ``z``, and leave the factors in the feature after its last."""
    width, scale = layer.outputs, z + layer.outputs * stride
    for c in range(0, stride, LANES):
        store(mean + c, 0)
        store(scale + c, 0)
    if layer.norm == LAYER_NORM:  # summing differences from the first feature keeps the digits when the mean is large
        for f in range(width):
            for c in range(0, stride, LANES):
                store(mean + c, load(mean + c) + (load(z + f * stride + c) - load(z + c)))
        for c in range(0, stride, LANES):
            store(mean + c, load(z + c) + load(mean + c) / width)
    for f in range(width):
        for c in range(0, stride, LANES):
            d = load(z + f * stride + c) - load(mean + c)
            store(scale + c, load(scale + c) + d * d)
    for c in range(0, stride, LANES):
        store(scale + c, 1 / sqrt(load(scale + c) / width + layer.eps))
    for f in range(width):
        for c in range(0, stride, LANES):
            store(z + f * stride + c, (load(z + f * stride + c) - load(mean + c)) * load(scale + c))


@jit
def normalise_back(layer: Layer, w: Weights, u: int, g: int, stride: int, products: int) -> None:
    """Take ``g`` back through the gain and the norm whose output was ``u``. Leaves ``g * u`` in ``products``."""
    width = layer.outputs
    mean, slope, scale = products + width * stride, products + (width + 1) * stride, u + width * stride
    for c in range(0, 2 * stride, LANES):
        store(mean + c, 0)
    for f in range(width):
        share, row = splat(get(w.gain + f) if w.gain else 1) / width, f * stride
        for c in range(0, stride, LANES):
            d = load(g + row + c)
            both = d * load(u + row + c)
            store(products + row + c, both)
            store(slope + c, load(slope + c) + both * share)
            if layer.norm == LAYER_NORM:
                store(mean + c, load(mean + c) + d * share)
    for f in range(width):
        gain, row = splat(get(w.gain + f) if w.gain else 1), f * stride
        for c in range(0, stride, LANES):
            d = load(g + row + c) * gain - load(mean + c) - load(u + row + c) * load(slope + c)
            store(g + row + c, d * load(scale + c))
