"""Weights that many products read, cut once into the narrow panels that ``product`` would otherwise copy each time.

A matrix of ``height`` rows and ``width`` columns, in whole vectors, takes ``height * width`` floats in this form too.
"""

from alf_lite.kernels.cpu.loading import LANES, PANEL
from alf_lite.kernels.cpu.product import copy, product
from alf_lite.kernels.cpu.vector import inline, jit, store


@inline
def _panel(left: int) -> int:
    """The width of the next panel, of this many columns that are left. A lone vector joins the last one."""
    return left if left <= 3 * LANES else min(left, PANEL)


@jit
def pack(
    rows: int, columns: int, source: int, source_row: int, source_column: int, out: int, first: int, height: int
) -> None:
    """Copy a matrix into the rows from ``first``, and fill their last vectors with zeros."""
    j = 0
    while j < columns:
        size = _panel((columns - j + LANES - 1) // LANES * LANES)
        at = out + j * height + first * size
        for row in range(1, rows + 1 if columns - j < size else 0):
            store(at + row * size - LANES, 0)
        copy(rows, min(size, columns - j), source + j * source_column, source_row, source_column, at, size)
        j += size


@jit
def multiply(
    m: int, k: int, width: int, a: int, a_m: int, panels: int, first: int, height: int, out: int, out_m: int, mode: int
) -> None:
    """The product of ``a[m, k]`` with the ``k`` rows from ``first``."""
    j = 0
    while j < width:
        size = _panel(width - j)
        product(m, k, size, a, a_m, 1, panels + j * height + first * size, size, 1, out + j, out_m, 0, mode)
        j += size
