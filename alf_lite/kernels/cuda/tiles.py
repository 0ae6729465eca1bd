"""What the Triton kernels share: loading and storing a tile, the matrix product, and the activations."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def nothing(plan: constexpr) -> None:
    """Compiling and loading this shows whether Triton works."""


@triton.jit
def load(start: tensor, pitch: tensor, rows: tensor, height: tensor, columns: tensor, width: tensor) -> tensor:
    """Some rows and columns of a matrix, with zeros beyond its height and width."""
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    return tl.load(start + rows[:, None] * pitch + columns[None, :], inside, 0.0)


@triton.jit
def store(
    start: tensor, pitch: tensor, rows: tensor, height: tensor, columns: tensor, width: tensor, values: tensor
) -> None:
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    tl.store(start + rows[:, None] * pitch + columns[None, :], values, inside)


@triton.jit
def load_row(start: tensor, columns: tensor, width: tensor) -> tensor:
    """Part of a vector, as one row."""
    return tl.load(start + columns, columns < width, 0.0)[None, :]


@triton.jit
def product(
    a: tensor,
    pitch: tensor,
    rows: tensor,
    height: tensor,
    weight: tensor,
    columns: tensor,
    width: constexpr,
    terms: constexpr,
    transposed: constexpr,
    tiles: constexpr,
) -> tensor:
    """A tile of ``a @ weight`` for a dense ``[terms, width]``, or of ``a @ weight.T`` for ``[width, terms]``."""
    depth: constexpr = 16 if terms <= 16 else 32 if terms <= 32 else tiles.depth
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for k in range(0, terms, depth):
        some = k + tl.arange(0, depth)
        left = load(a, pitch, rows, height, some, terms)
        if transposed:
            right = load(weight, terms, columns, width, some, terms).T
        else:
            right = load(weight, width, some, terms, columns, width)
        total = tl.dot(left, right, total, input_precision=tiles.precision)
    return total


@triton.jit
def expm1(x: tensor) -> tensor:
    """``exp(x) - 1``, by its series where that difference would lose digits."""
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))))))
    return tl.where(tl.abs(x) < 0.35, series, tl.exp(x) - 1)


@triton.jit
def tanh(x: tensor) -> tensor:
    e = expm1(-2 * tl.abs(x))
    size = -e / (e + 2)
    return tl.where(x < 0, -size, size)


@triton.jit
def _tanh_of_softplus(z: tensor) -> tensor:
    e = tl.exp(tl.where(z > 20, 20.0, z))
    return e * (e + 2) / (e * (e + 2) + 2)


@triton.jit
def _normal_cdf(z: tensor) -> tensor:
    return 0.5 * (1 + tl.erf(z * 0.7071067811865476))


@triton.jit
def activate(z: tensor, name: constexpr) -> tensor:
    """The activation of this name, or ``z`` for none."""
    if name == "relu":
        z = tl.where(z <= 0, 0.0, z)
    elif name == "leaky_relu":
        z = tl.where(z > 0, z, 0.01 * z)
    elif name == "elu":
        z = tl.where(z > 0, z, expm1(z))
    elif name == "tanh":
        z = tanh(z)
    elif name == "sigmoid":
        z = tl.sigmoid(z)
    elif name == "silu":
        z = z * tl.sigmoid(z)
    elif name == "gelu":
        z = z * _normal_cdf(z)
    elif name == "mish":
        z = z * _tanh_of_softplus(z)
    return z


@triton.jit
def activate_back(g: tensor, z: tensor, name: constexpr) -> tensor:
    """The gradient before an activation, from the gradient ``g`` after it and its input ``z``."""
    if name == "relu":
        g = tl.where(z <= 0, 0.0, g)
    elif name == "leaky_relu":
        g = tl.where(z > 0, g, 0.01 * g)
    elif name == "elu":
        g = tl.where(z <= 0, g * tl.exp(z), g)
    elif name == "tanh":
        y = tanh(z)
        g *= 1 - y * y
    elif name == "sigmoid":
        y = tl.sigmoid(z)
        g *= y * (1 - y)
    elif name == "silu":
        y = tl.sigmoid(z)
        g *= y * (1 + z * (1 - y))
    elif name == "gelu":
        g *= _normal_cdf(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327
    elif name == "mish":
        y = _tanh_of_softplus(z)
        g *= y + z * tl.sigmoid(z) * (1 - y * y)
    return g
