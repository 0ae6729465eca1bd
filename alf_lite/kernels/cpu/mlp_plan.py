"""What a fused MLP works out from shapes alone: the tables that its kernels read, and who does which rows."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from alf_lite.errors import InputError
from alf_lite.kernels.cpu.launch import bits, padded, table, table_address
from alf_lite.kernels.cpu.loading import PANEL

ACTIVATIONS = (None, "relu", "leaky_relu", "elu", "tanh", "sigmoid", "silu", "gelu", "mish")
NO_NORM, LAYER_NORM, RMS_NORM = range(3)
TILE_FLOATS = 1 << 15
"""The size that one layer's output has for a tile of rows, unless that makes the tile too short."""
_LONGEST_TILE, _SHORTEST_TILE = 256, 128
_SCRAP = 8  # fewer rows than this join the tile before them
STACK_FLOATS = 1 << 15
"""A worker whose buffers fit in this keeps them on its stack."""
GAP = 1024
"""Otherwise they lie this far from the next worker's, or the processor's reading ahead would fight over them."""


class Layer(NamedTuple):
    inputs: int
    outputs: int
    activation: int
    norm: int
    eps: float
    dropout: float
    tape: int
    """At which feature of a tile's tape this layer's record starts, or -1 if it has none."""
    partial: int
    """Where this layer's gradients start in a set of partial sums."""


class Weights(NamedTuple):
    """The addresses of a layer's parameters or of their gradients, with 0 for those that are absent."""

    weight: int
    bias: int
    gain: int
    offset: int


class Job(NamedTuple):
    """A tile: some consecutive rows for one member."""

    member: int
    slot: int
    """Its position on the member axis of the input."""
    first: int
    rows: int
    tape: int
    partial: int
    """Which set of partial sums takes its gradients, or -1 if they go straight to the result."""
    adds: int
    """Whether an earlier job has already written there."""


class Share(NamedTuple):
    """The jobs of one worker."""

    start: int
    stop: int


class Call(NamedTuple):
    """The arguments of every task. A table of ``Weights`` comes after, and in a backward pass a second one."""

    layers: int
    depth: int
    partial_size: int
    jobs: int
    job_count: int
    shares: int
    buffer: int
    """The size of each of a worker's buffers."""
    scratch: int
    tape: int
    gates: int
    """If not 0, the tape of another call, whose ReLUs decide which of this call's values pass."""
    seed: int
    x: int
    x_row: int
    x_slot: int
    x_feature: int
    y: int
    """The output or, in a backward pass, its gradient."""
    y_row: int
    y_slot: int
    y_feature: int
    x_grad: int
    x_grad_slot: int
    lowest: int
    """The first layer that a backward pass must reach."""
    partials: int


class Settings(NamedTuple):
    """What a layer does after its linear map."""

    activation: str | None
    norm: int
    eps: float
    dropout: float


@functools.lru_cache(256)
def parse(options: str) -> tuple[str, bool, list[Settings]]:
    """How rows find their members, whether the input needs a gradient, and the layers."""
    mode, slopes, *layers = options.split()
    fields = [layer.split(",") for layer in layers]
    found = [Settings(None if a == "None" else a, int(norm), float(eps), float(p)) for a, norm, eps, p in fields]
    return mode, slopes == "True", found


def tape_offsets(options: str, shapes: Sequence[Sequence[int] | None]) -> tuple[list[int], int]:
    """Each layer's ``Layer.tape``, and the number of features in the tape.

    A layer keeps its values before the activation, or after it for a lone ReLU, and a norm keeps its scale too.
    """
    (_, slopes, layers), offsets, span = parse(options), [], 0
    for i, (layer, shape) in enumerate(zip(layers, filter(None, shapes[::4]), strict=True)):
        simple, last = not (layer.norm or layer.dropout), i == len(layers) - 1
        cheap = i == 0 and not last and not slopes and 4 * shape[-1] <= shape[-2]  # so is worked out again
        if (simple and cheap) or (last and not layer.norm and layer.activation is None):
            offsets.append(-1)
        else:
            offsets.append(span)
            span += shape[-2] + bool(layer.norm)
    return offsets, span


class Layout:
    """A chain of layers with weights of known shapes. Making one checks that the shapes agree."""

    def __init__(self, options: str, *shapes: Sequence[int] | None) -> None:
        (self.mode, _, settings), first = parse(options), shapes[0] or ()
        offsets, self.span = tape_offsets(options, shapes)
        self.members, self.inputs = tuple(first[:-2]), first[-1]
        self.outputs = self.widest = self.inputs
        self.products = self.size = 0
        self.forms: list[tuple[tuple[int, ...], list[int]]] = []
        """The shape and strides of each parameter's gradient."""
        layers = []
        for i, layer in enumerate(settings):
            inputs, outputs = self.outputs, (shapes[4 * i] or ())[-2]
            wanted = [(*self.members, outputs, inputs), *[(*self.members, outputs)] * 3]
            for shape, right in zip(shapes[4 * i : 4 * i + 4], wanted, strict=True):
                if (shape is not None and shape != right) or not all(right):
                    raise InputError(f"expected a parameter of shape {list(right)}, got {list(shape or ())}")
                self.forms.append((right, [math.prod(right[axis + 1 :]) for axis in range(len(right))]))
            kind, floats = ACTIVATIONS.index(layer.activation), (bits(layer.eps), bits(layer.dropout))
            layers.append((inputs, outputs, kind, layer.norm, *floats, offsets[i], self.size))
            self.outputs, self.widest = outputs, max(outputs, self.widest if i else 0)
            self.products += inputs * outputs
            self.size += (inputs + 3) * outputs
        self.tile = min(max(TILE_FLOATS // self.widest // PANEL * PANEL, _SHORTEST_TILE), _LONGEST_TILE)
        self.depth, self._layers = len(layers), table(layers)
        self.head = table_address(self._layers), self.depth, self.size

    def work(self, shape: Sequence[int]) -> int:
        """About how many multiplications an input of this shape is worth."""
        return padded(shape[0]) * (shape[1] if len(shape) == 3 else 1) * self.products


class Schedule:
    """The result of ``share_out``, as tables."""

    def __init__(self, layout: Layout, shape: Sequence[int], index: tuple[int, ...] | None, workers: int) -> None:
        shares = share_out(layout, shape, index, workers)
        jobs, ends = [job for share in shares for job in share], itertools.accumulate(map(len, shares), initial=0)
        lengths = [padded(job.rows) for job in jobs]
        self.workers, self.partials = len(shares), max([job.partial + 1 for job in jobs], default=0)
        self.tape, self.buffer = sum(lengths) * layout.span, max(lengths, default=0) * (layout.widest + 3)
        self._jobs, self._shares = table(jobs), table(itertools.pairwise(ends))
        self.head = *layout.head, table_address(self._jobs), len(jobs), table_address(self._shares), self.buffer


def share_out(layout: Layout, shape: Sequence[int], index: tuple[int, ...] | None, workers: int) -> list[list[Job]]:
    """The jobs of each worker. Every worker gets a run of about as many rows, whatever the number of members.

    A worker that starts inside a member sums that member's gradients apart, and they are added in order afterwards.
    """
    groups = _groups(layout, shape, index)
    total = sum(padded(count) for *_, count in groups)
    unit = PANEL if total >= 8 * PANEL * workers else 16
    shares: list[list[Job]] = [[]]
    done, partials, partial, previous = 0, 0, -1, -1
    for member, slot, first, left in groups:
        while left:
            room = (total * len(shares) // workers - done + unit // 2) // unit * unit
            if room <= 0 and len(shares) < workers and shares[-1]:
                shares.append([])
                continue
            room = max(room, unit) if len(shares) < workers else left
            rows, adds = _tile(left if left < room + _SCRAP else room, layout.tile), member == previous
            if not adds:
                partial = -1
            elif not shares[-1]:
                partial, partials, adds = partials, partials + 1, False
            shares[-1].append(Job(member, slot, first, rows, done * layout.span, partial, adds))
            first, left, done, previous = first + rows, left - rows, done + padded(rows), member
    return shares


def _groups(layout: Layout, shape: Sequence[int], index: tuple[int, ...] | None) -> list[tuple[int, int, int, int]]:
    """The member, slot, first row and row count of each run of rows, with a member's runs side by side."""
    n, rows = math.prod(layout.members), shape[0]
    if index is None:
        groups, middle, fits = [(i, i, 0, rows) for i in range(n)], layout.members, True
    elif layout.mode == "members":
        groups, middle = sorted((i, slot, 0, rows) for slot, i in enumerate(index)), (len(index),)
        fits = all(0 <= i < n for i in index)
    else:
        ends = itertools.accumulate(index)
        groups = [(i, 0, end - count, count) for i, (count, end) in enumerate(zip(index, ends, strict=True))]
        middle, fits = (), len(index) == n and sum(index) == rows and min(index) >= 0
    if not fits:
        raise InputError(f"an index does not fit an ensemble of {n} members")
    if shape != (rows, *middle, layout.inputs):
        raise InputError(f"expected input {[rows, *middle, layout.inputs]}, got {list(shape)}")
    return groups


def _tile(rows: int, most: int) -> int:
    """The length of the first of the even tiles that cover ``rows``."""
    size = -(-rows // (-(-rows // most) * PANEL)) * PANEL
    return rows if rows < size + _SCRAP else size


layout_of = functools.lru_cache(256)(Layout)
schedule_of = functools.lru_cache(128)(Schedule)
