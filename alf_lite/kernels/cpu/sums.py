"""How workers share the rows of all members, and add up a weight's gradient in a fixed order.

Each worker takes one run of rows, which may span several members. For each of those it sums into the slot numbered
``member + worker``, which no other pair has. There must be no more workers than rows.
"""

from alf_lite.kernels.cpu.loading import LANES
from alf_lite.kernels.cpu.vector import inline, jit, load, store


@inline
def share(rows: int, worker: int, workers: int) -> tuple[int, int]:
    """A worker's first row, and the row after its last."""
    return rows * worker // workers, rows * (worker + 1) // workers


@inline
def tile(rows: int, most: int) -> int:
    """How many rows to take first, so as to take ``rows`` in the fewest even tiles of at most ``most``."""
    tiles = (rows + most - 1) // most
    return (rows + tiles - 1) // tiles


@jit
def clear(at: int, count: int) -> None:
    """Write ``count`` zeros, rounded up to whole vectors."""
    for i in range(at, at + count, LANES):
        store(i, 0)


@jit
def gathered(slots: int, step: int, count: int, member: int, n: int, rows: int, workers: int) -> int:
    """Add up ``count`` floats of a member's slots, which are ``step`` apart, and return where the sum lies."""
    first = ((member * rows + 1) * workers - 1) // (n * rows)
    last = ((member + 1) * rows * workers - 1) // (n * rows)
    out = slots + (member + first) * step
    for other in range(1, last - first + 1):
        for i in range(out, out + count, LANES):
            store(i, load(i) + load(i + other * step))
    return out
