"""The matrix product and the copy that every kernel uses."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from alf_lite.kernels.cpu.launch import Matmul
from alf_lite.kernels.cpu.loading import LANES, PANEL
from alf_lite.kernels.cpu.vector import (
    FLOAT,
    FLOATS,
    INT,
    LONG,
    below,
    broadcast,
    call,
    counted,
    fetch,
    get,
    inline,
    jit,
    load,
    local,
    pointer,
    prefetch,
    primitive,
    put,
    reader,
    shared,
    store,
    task,
)

SET, ADD, RELU, PADDED = 0, 1, 2, 4
"""The modes of ``product``, which combine with ``|``. ``PADDED`` lets it fill each row of ``out`` to whole vectors."""

# How many rows of a block fit in the registers, for one to four vectors in a row.
_HEIGHTS = (8, 8, 6, 6) if LANES == 16 else (6, 6, 4, 0)
_WIDEST = 64 if LANES == 16 else 24
# The part of a that meets every panel of x must stay in the second cache. It is _SPAN square, or else _STRIP rows of
# up to _DEPTH, as whole rows are fetched ahead best.
_DEPTH, _SPAN, _STRIP = 544, 288, 144
# For this many columns or fewer, dot products beat vectors that are mostly empty.
_FEW = LANES // 4 + 1
_DOT_DEPTH = 1024


def _rows(b: ir.IRBuilder, m: ir.Value, height: int) -> list[ir.Value]:
    """The rows of a block. One past the end repeats the first, so that nothing outside the matrices is touched."""
    return [b.select(b.icmp_signed("<", LONG(i), m), LONG(i), LONG(0)) for i in range(height)]


def _shuffle(b: ir.IRBuilder, x: ir.Value, y: ir.Value, order: Sequence[int]) -> ir.Value:
    return b.shuffle_vector(x, y, ir.VectorType(INT, len(order))(list(order)))


def _write(b: ir.IRBuilder, cells: Sequence[ir.Value], targets: Sequence[ir.Value], mode: ir.Value) -> None:
    """Finish the sums in ``cells`` as ``mode`` says, and store them."""
    with b.if_then(b.icmp_signed("!=", b.and_(mode, LONG(ADD)), LONG(0))):
        for cell, target in zip(cells, targets, strict=True):
            b.store(b.fadd(b.load(cell), b.load(target, align=4)), cell)
    with b.if_then(b.icmp_signed("!=", b.and_(mode, LONG(RELU)), LONG(0))):
        for cell in cells:
            value = b.load(cell)
            b.store(b.select(b.fcmp_ordered("<", value, value.type(None)), value.type(None), value), cell)  # keeps NaN
    for cell, target in zip(cells, targets, strict=True):
        b.store(b.load(cell), target, align=4)


def _block(height: int, vectors: int) -> Any:
    """A function for up to ``height`` rows of ``vectors`` vectors, which stay in registers over the whole sum."""

    @primitive(None, *[int] * 11)
    def block(b: ir.IRBuilder, *arguments: ir.Value) -> None:
        m, k, a, a_m, a_k, x, x_k, out, out_m, bias, mode = arguments

        def vector(row: ir.Value, j: int) -> ir.Value:
            return b.bitcast(b.gep(row, [LONG(j * LANES)]), FLOATS.as_pointer())

        rows = _rows(b, m, height)
        sources = [b.gep(pointer(b, a), [b.mul(i, a_m)]) for i in rows]
        targets = [b.gep(pointer(b, out), [b.mul(i, out_m)]) for i in rows]
        sums = {(i, j): cgutils.alloca_once_value(b, FLOATS(None)) for i in range(height) for j in range(vectors)}
        with b.if_then(b.icmp_signed("!=", bias, LONG(0))):
            for (i, _), cell in sums.items():
                b.store(broadcast(b, b.load(b.gep(pointer(b, bias), [rows[i]]))), cell)
        for target in targets:
            for line in range(0, vectors * LANES, 16):
                prefetch(b, b.gep(target, [LONG(line)]))
        # The next block's part of a is fetched meanwhile, as weights are seldom in the cache when first read.
        by_row = b.icmp_signed("==", a_k, LONG(1))
        ahead = b.gep(pointer(b, a), [b.select(by_row, b.mul(a_m, LONG(height)), b.mul(a_k, LONG(12)))])
        pace = b.select(by_row, LONG(height), a_k)
        with counted(b, k) as index:
            prefetch(b, b.gep(ahead, [b.mul(index, pace)]))
            row = b.gep(pointer(b, x), [b.mul(index, x_k)])
            xs = [b.load(vector(row, j), align=4) for j in range(vectors)]
            for i, source in enumerate(sources):
                factor = broadcast(b, b.load(b.gep(source, [b.mul(index, a_k)])))
                for j in range(vectors):
                    b.store(call(b, "fma", factor, xs[j], b.load(sums[i, j])), sums[i, j])
        _write(b, list(sums.values()), [vector(targets[i], j) for i, j in sums], mode)

    return block


def _strip(vectors: int) -> Any:
    """A function for any number of rows of ``vectors`` vectors."""
    height = _HEIGHTS[vectors - 1]
    low = 4 if height > 4 else 2
    tall, short = _block(height, vectors), _block(low, vectors)

    @jit
    def strip(
        m: int, k: int, a: int, a_m: int, a_k: int, x: int, x_k: int, out: int, out_m: int, bias: int, mode: int
    ) -> None:
        while m > low:
            tall(m, k, a, a_m, a_k, x, x_k, out, out_m, bias, mode)
            m, a, out, bias = m - height, a + height * a_m, out + height * out_m, bias and bias + height
        if m > 0:
            short(m, k, a, a_m, a_k, x, x_k, out, out_m, bias, mode)

    return strip


@primitive(None, *[int] * 9)
def _eight_dots(b: ir.IRBuilder, *arguments: ir.Value) -> None:
    """The products of up to eight rows of ``a`` with ``x``, each of at least ``LANES`` floats."""
    m, k, a, a_m, x, out, out_m, bias, mode = arguments

    def vector(row: ir.Value, at: ir.Value) -> ir.Value:
        return b.load(b.bitcast(b.gep(row, [at]), FLOATS.as_pointer()), align=4)

    numbers = _rows(b, m, 8)
    rows, column = [b.gep(pointer(b, a), [b.mul(i, a_m)]) for i in numbers], pointer(b, x)
    # What is left after whole vectors comes from one that overlaps them, of which only the new lanes count.
    last, seen = b.sub(k, LONG(LANES)), below(b, b.sub(LONG(LANES), b.urem(k, LONG(LANES))))
    tails = [b.select(seen, FLOATS(None), b.fmul(vector(row, last), vector(column, last))) for row in rows]
    sums = [cgutils.alloca_once_value(b, tail) for tail in tails]
    with counted(b, b.udiv(k, LONG(LANES))) as index:
        at = b.mul(index, LONG(LANES))
        for line in range(0, 8 * LANES, 16):
            prefetch(b, b.gep(rows[0], [b.add(b.mul(b.add(a_m, at), LONG(8)), LONG(line))]))
        for row, cell in zip(rows, sums, strict=True):
            b.store(call(b, "fma", vector(row, at), vector(column, at), b.load(cell)), cell)
    parts = [b.load(cell) for cell in sums]
    while len(parts) > 1 or parts[0].type.count > 8:  # each turn adds neighbouring lanes, and halves the floats
        count = parts[0].type.count * min(len(parts), 2)
        pairs = zip(parts[::2], parts[1::2] or parts, strict=True)
        parts = [b.fadd(*[_shuffle(b, u, v, range(odd, count, 2)) for odd in (0, 1)]) for u, v in pairs]
    results = [cgutils.alloca_once_value(b, b.extract_element(parts[0], INT(i))) for i in range(8)]
    with b.if_then(b.icmp_signed("!=", bias, LONG(0))):
        for i, cell in zip(numbers, results, strict=True):
            b.store(b.fadd(b.load(cell), b.load(b.gep(pointer(b, bias), [i]))), cell)
    _write(b, results, [b.gep(pointer(b, out), [b.mul(i, out_m)]) for i in numbers], mode)


@primitive(None, int, int, int, int)
def _transpose(b: ir.IRBuilder, source: ir.Value, step: ir.Value, target: ir.Value, target_step: ir.Value) -> None:
    """Turn ``LANES`` rows of four floats into four vectors. Every shuffle stays within groups of four lanes."""

    def in_groups(x: ir.Value, y: ir.Value, order: list[int]) -> ir.Value:
        return _shuffle(b, x, y, [start + i % 4 + i // 4 * LANES for start in range(0, LANES, 4) for i in order])

    def joined(rows: range) -> ir.Value:
        if len(rows) == 1:
            return b.load(pointer(b, b.add(source, b.mul(step, LONG(rows[0]))), ir.VectorType(FLOAT, 4)), align=4)
        return _shuffle(b, joined(rows[: len(rows) // 2]), joined(rows[len(rows) // 2 :]), range(4 * len(rows)))

    v = [joined(range(i, LANES, 4)) for i in range(4)]
    for i in range(4):
        pairs = [in_groups(v[j], v[j + 1], [0, 4, 1, 5] if i < 2 else [2, 6, 3, 7]) for j in (0, 2)]
        column = in_groups(pairs[0], pairs[1], [2, 3, 6, 7] if i % 2 else [0, 1, 4, 5])
        b.store(column, pointer(b, b.add(target, b.mul(target_step, LONG(i))), FLOATS), align=4)


@shared
def copy(rows: int, columns: int, source: int, source_row: int, source_column: int, out: int, out_row: int) -> None:
    """Copy a matrix of any strides to one whose rows are contiguous."""
    # At an edge, the last piece overlaps the one before it.
    last = columns - LANES
    if last >= 0 and source_column == 1:
        for i in range(rows):
            fetch(source + i * source_row + columns + 15)  # the next panel
            j = 0
            while j < last:
                store(out + i * out_row + j, load(source + i * source_row + j))
                j += LANES
            store(out + i * out_row + last, load(source + i * source_row + last))
    elif last >= 0 and source_row == 1 and rows >= 4:
        for line in range(0, columns, 16):  # a cache line of each row at a time
            for row in range(0, rows, 4):
                i, j = min(row, rows - 4), min(line, last)
                for q in range(4):  # what the next turn of the outer loop reads and writes
                    fetch(source + row + (line + 16 + row % 16 + q) * source_column)
                    fetch(out + (i + q) * out_row + line + 16)
                _transpose(source + i + j * source_column, source_column, out + i * out_row + j, out_row)
                if LANES == 8 and j < last:
                    j = min(j + LANES, last)
                    _transpose(source + i + j * source_column, source_column, out + i * out_row + j, out_row)
    else:
        for j in range(columns):
            for i in range(rows):
                put(out + i * out_row + j, get(source + i * source_row + j * source_column))


_one, _two, _three = _strip(1), _strip(2), _strip(3)
_four = _strip(4) if _HEIGHTS[3] else _three
_panel_space, _edge_space = local(_DEPTH * _WIDEST), local(_SPAN * _WIDEST)
_strip_space = local(_SPAN * _STRIP)
_read_matmul = reader(Matmul)


@inline
def _even(size: int, most: int, unit: int) -> int:
    """The size of the fewest equal pieces of at most ``most``, rounded up to a multiple of ``unit``."""
    if size <= most:
        return size
    pieces = (size + most - 1) // most
    return (size + pieces * unit - 1) // (pieces * unit) * unit


@jit
def _dots(
    m: int,
    k: int,
    n: int,
    a: int,
    a_m: int,
    x: int,
    x_k: int,
    x_n: int,
    out: int,
    out_m: int,
    out_n: int,
    bias: int,
    mode: int,
    space: int,
) -> None:
    """The product with the sum along the lanes, for contiguous rows of ``a``."""
    if x_k != 1:
        copy(n, k, x, x_n, x_k, space, k)
        x, x_n = space, k
    for i in range(0, m, 8):
        for j in range(n):
            _eight_dots(
                m - i, k, a + i * a_m, a_m, x + j * x_n, out + i * out_m + j * out_n, out_m, bias and bias + i, mode
            )


@shared
def product(
    m: int,
    k: int,
    n: int,
    a: int,
    a_m: int,
    a_k: int,
    x: int,
    x_k: int,
    x_n: int,
    out: int,
    out_m: int,
    bias: int,
    mode: int,
) -> None:
    """``out[m, n] = a[m, k] @ x[k, n] + bias[m, None]`` for k > 0. ``a_m`` is the stride of ``a`` along m, and so on.

    ``a`` is read one number at a time, where it lies. ``x`` is read in panels of a few vectors, each first copied to
    the stack unless it lies well. ``bias`` may be 0. With ``ADD``, the result is added to ``out``, before any ``RELU``.
    """
    panel, edge = _panel_space(), _edge_space()
    dots = n <= _FEW and a_k == 1 and k >= LANES
    flipped = not dots and m <= _FEW and x_k == 1 and k >= LANES and bias == 0 and not mode & PADDED
    # Columns of a that lie a round number apart crowd into few sets of the cache. They are copied closer together.
    crowded = a_m == 1 and a_k % 512 == 0 and k > 64 and n > 3 * PANEL
    deepest = _SPAN if a_k != 1 else _DEPTH
    span = _even(m, _STRIP if crowded or min(k, deepest) > _SPAN else _SPAN, 24)
    while k > 0:
        depth = _even(k, _DOT_DEPTH if dots or flipped else deepest, 1)
        now = mode if depth == k else mode & ~RELU
        if dots:
            if mode & PADDED and not mode & ADD:
                for i in range(m):
                    store(out + i * out_m, 0)
            _dots(m, depth, n, a, a_m, x, x_k, x_n, out, out_m, 1, bias, now, panel)
        elif flipped:
            _dots(n, depth, m, x, x_n, a, a_k, a_m, out, 1, out_m, 0, now, panel)
        else:
            for i in range(0, m, span):
                rows, own, j = min(span, m - i), bias and bias + i, 0
                left, left_k = a + i * a_m, a_k
                if crowded:
                    left, left_k = _strip_space(), _STRIP
                    copy(depth, rows, a + i, a_k, 1, left, left_k)
                while j < n:
                    columns = n - j if n - j <= _WIDEST else PANEL
                    width = (columns + LANES - 1) // LANES * LANES
                    source, step, target = x + j * x_n, x_k, out + i * out_m + j
                    if x_n != 1 or columns < width or (x_k > 2 * PANEL and rows > 16):
                        if columns < width:
                            for row in range(depth):
                                store(panel + (row + 1) * width - LANES, 0)
                        copy(depth, columns, source, x_k, x_n, panel, width)
                        source, step = panel, width
                    direct = columns == width or mode & PADDED
                    if not direct and mode & ADD:
                        copy(rows, columns, target, out_m, 1, edge, width)
                    result, result_m = (target, out_m) if direct else (edge, width)
                    arguments = rows, depth, left, a_m, left_k, source, step, result, result_m, own, now
                    if width == LANES:
                        _one(*arguments)
                    elif width == 2 * LANES:
                        _two(*arguments)
                    elif width == 3 * LANES:
                        _three(*arguments)
                    else:
                        _four(*arguments)
                    if not direct:
                        copy(rows, columns, edge, width, 1, target, out_m)
                    j += columns
        k, a, x, bias, mode = k - depth, a + depth * a_k, x + depth * x_k, 0, mode | ADD


@task
def matmul(worker: int, workers: int, arguments: int) -> None:
    """A batch of products. The workers share out the rows of all of them."""
    c = _read_matmul(arguments, 0)
    start, stop = c.batch * c.m * worker // workers, c.batch * c.m * (worker + 1) // workers
    while start < stop:
        which, first = divmod(start, c.m)
        rows = min(c.m - first, stop - start)
        a, x = c.a + which * c.a_batch + first * c.a_m, c.x + which * c.x_batch
        product(rows, c.k, c.n, a, c.a_m, c.a_k, x, c.x_k, c.x_n, c.out + start * c.n, c.n, 0, SET)
        start += rows
