"""Launches the sums over rows that give the gradients of weights and biases, all of them at once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from alf_lite.kernels.cuda import launch
from alf_lite.kernels.cuda.launch import ALIGNED_FLOATS, INTEGER, Tiles, power_of_two

# A long batch is cut into parts of at least this many rows, if there are too few tiles to keep the GPU busy.
SHORTEST_PART = 1024


@dataclass(frozen=True)
class Sum:
    """``a.T @ b`` as ``[outputs, inputs]``, or ``a.sum(0)`` if ``inputs`` is 0, for some columns of two sources."""

    left: int
    left_column: int
    outputs: int
    right: int = 0
    right_column: int = 0
    inputs: int = 0
    tall: int = 0
    """The sides of a tile of the result, which ``Sums`` chooses."""
    wide: int = 0


@dataclass(frozen=True)
class Plan:
    sums: tuple[Sum, ...]
    count: int
    starts: tuple[int, ...]
    """The first of each sum's tiles."""
    programs: int
    tiles: Tiles


class Sums:
    """Some sums for ``slots`` members, over sources that are each a ``Matrix``."""

    def __init__(self, sums: Sequence[Sum], aligned: Sequence[bool], slots: int, device: int, precision: str) -> None:
        tiles = Tiles(64, 64, 32, 4, 3, precision)
        tall = [min(power_of_two(s.outputs), tiles.rows if s.inputs else 32) for s in sums]
        tiled = [
            replace(s, tall=t, wide=min(power_of_two(s.inputs), tiles.features))
            for s, t in zip(sums, tall, strict=True)
        ]
        counts = [-(-s.outputs // s.tall) * max(-(-s.inputs // s.wide), 1) for s in tiled]
        plan = Plan(tuple(tiled), len(sums), (0, *itertools.accumulate(counts)), sum(counts), tiles)
        types = {
            "sources": tuple(map(launch.matrix_type, aligned)),
            "heights": (INTEGER,) * len(aligned),
            "results": (ALIGNED_FLOATS,) * len(sums),
            "slots": INTEGER,
            "parts": INTEGER,
        }
        self.kernel = launch.kernel("sums_kernels.add_up", types, plan, tiles, device)
        self.slots, self.programs = slots, slots * plan.programs
        self.most_parts = 4 * launch.processors(device) // self.programs
        self.shapes = [(slots, s.outputs, s.inputs) if s.inputs else (slots, s.outputs) for s in sums]

    def __call__(
        self, like: Tensor, sources: tuple[tuple[int, int, int], ...], heights: tuple[int, ...]
    ) -> list[Tensor]:
        """``heights`` are the sources' numbers of rows, with the largest first."""
        parts = max(min(heights[0] // SHORTEST_PART, self.most_parts), 1)
        leading = (parts,) if parts > 1 else ()
        results = [launch.empty(like, *leading, *shape) for shape in self.shapes]
        self.kernel(parts * self.programs, sources, heights, tuple(map(Tensor.data_ptr, results)), self.slots, parts)
        return [result.sum(0) for result in results] if leading else results
