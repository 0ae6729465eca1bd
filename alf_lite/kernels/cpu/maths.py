"""Elementwise functions of vectors. Each keeps NaN, reaches its limits at infinity, and is accurate near zero."""

from alf_lite.kernels.cpu.vector import Vector, as_exponent, copysign, inline, where

# Adding this rounds a float to an integer, and leaves that integer plus 127 in its lowest bits.
_ROUNDER = 1.5 * 2**23 + 127


@inline
def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """For x <= 0, a power of two ``p`` and a small ``q`` such that ``exp(x) = p (1 + q)``. Below -88, ``p`` is 0."""
    x = where(x < -88.0, -88.0, x)
    rounded = x * 1.4426950408889634 + _ROUNDER
    k = rounded - _ROUNDER
    r = x - k * 0.693359375 + k * 2.12194440e-4  # log 2 in two parts, of which the first multiplies exactly
    square = r * r  # the series is summed in pairs, as each step waits for the one before it
    high = (1 / 24 + r * (1 / 120)) + square * (1 / 720 + r * (1 / 5040))
    return as_exponent(rounded), (r + square * (1 / 2 + r * (1 / 6))) + square * square * high


@inline
def decay(x: Vector) -> Vector:
    """``exp(-|x|)``."""
    p, q = _split_exp(-abs(x))
    return p * q + p


@inline
def decay_minus_one(x: Vector) -> Vector:
    """``exp(-|x|) - 1``."""
    p, q = _split_exp(-abs(x))
    return p * q + (p - 1)


@inline
def sigmoid(x: Vector) -> Vector:
    e = decay(x)
    return where(x < 0, e, 1) / (1 + e)


@inline
def tanh(x: Vector) -> Vector:
    m = decay_minus_one(x + x)
    return copysign(m / (2 + m), x)
