"""What the fused MLP works out from shapes alone: the constants that its kernels are compiled for."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from alf_lite.errors import InputError
from alf_lite.kernels.cpu.mlp_plan import RMS_NORM, parse
from alf_lite.kernels.cuda import launch
from alf_lite.kernels.cuda.launch import ALIGNED_FLOATS, FLOATS, INTEGER, Tiles, power_of_two
from alf_lite.kernels.cuda.sums import Sum, Sums

Shapes = Sequence[Sequence[int] | None]
_NORM_FLOATS = 4096  # that a program normalises at a time
FEW_INDICES = 8
"""Up to this many indices on the host go to a kernel as its arguments, which saves an upload."""


@dataclass(frozen=True)
class Layer:
    position: int
    inputs: int
    outputs: int
    bias: bool
    gain: bool
    offset: bool
    activation: str
    norm: bool
    rms: bool
    eps: float
    dropout: bool
    """The rate is an argument, so that a schedule for it compiles nothing."""
    before: int
    """The column of the tape at which the values before the norm and the activation start, or -1 for none."""
    output: int
    """The same for the layer's output. The last layer has none there."""
    grad: int
    """The column of ``grads`` at which the gradient of the product starts."""
    shares: int
    """The same in ``shares``, for the gradients of the gain and the offset."""
    whole: int
    """The side of a tile that holds all the outputs."""
    norm_rows: int
    block: int = 0
    """The outputs that are worked out at a time."""


@dataclass(frozen=True)
class Plan:
    layers: tuple[Layer, ...]
    depth: int
    span: int
    """The number of columns in the tape; the next two are those in ``grads`` and in ``shares``."""
    grads_span: int
    shares_span: int
    tiles: Tiles
    indexed: bool
    gated: bool = False
    """Whether the ReLUs of another call's tape decide which values pass."""
    lowest: int = 0
    """The first layer that a backward pass must reach."""
    input_block: int = 0
    """``Layer.block`` for the gradient of the input, or 0 if that is not wanted."""


def padded(width: int) -> int:
    """A width in whole sectors of the cache."""
    return (width + 7) // 8 * 8


def tape_columns(options: str, shapes: Shapes, taped: bool) -> tuple[list[tuple[int, int]], int]:
    """Each layer's ``before`` and ``output``, and the number of columns."""
    layers, widths = parse(options)[2], [padded(shape[-2]) for shape in filter(None, shapes[::4])]
    found, span, last = [], 0, len(layers) - 1
    if not taped:  # two sets of columns take turns
        widest = max([width for i, width in enumerate(widths) if i < last or layers[i].norm], default=0)
        free = 0
        for i, layer in enumerate(layers):
            output = widest - free if layer.norm else free
            found.append((free if layer.norm else -1, output if i < last else -1))
            free = widest - output
        return found, max(map(max, found)) + widest if widest else 0
    for i, (layer, width) in enumerate(zip(layers, widths, strict=True)):
        keeps = bool(layer.norm) or layer.activation not in ((None, "relu") if i < last else (None,))
        found.append((span if keeps else -1, span + keeps * width if i < last else -1))
        span += (keeps + (i < last)) * width
    return found, span


def choose_tiles(slots: int, rows: int, device: int, precision: str) -> Tiles:
    """The tallest tile of which there are enough to keep the GPU busy."""
    if rows > 32 and slots * -(-rows // 64) >= launch.processors(device):
        return Tiles(64, 128, 32, 4, 3, precision)
    return Tiles(16, 256, 32, 8, 3, precision)


class Passes:
    """The kernels for an input and weights of known shapes. Making this checks that the shapes agree."""

    def __init__(self, options: str, device: int, precision: str, slots: int, rows: int, shapes: Shapes) -> None:
        first = shapes[0] or ()
        self.options, self.device, self.shapes, self.slots = options, device, shapes, slots
        self.n, self.inputs, self.indexed = first[0], first[-1], parse(options)[0] == "members"
        layers, self.rates = self._layers(True), tuple(layer.dropout for layer in parse(options)[2])
        self.outputs, self.tiles = layers[-1].outputs, choose_tiles(slots, rows, device, precision)
        self.tile_count = -(-rows // self.tiles.rows)
        self.programs = slots * self.tile_count
        self.forward, self.backward = functools.cache(self._forward), functools.cache(self._backward)

    def _layers(self, taped: bool) -> list[Layer]:
        layers, inputs, grad, shares = [], self.inputs, 0, 0
        columns = tape_columns(self.options, self.shapes, taped)[0]
        for i, (activation, norm, eps, dropout) in enumerate(parse(self.options)[2]):
            weight, *vectors = own = self.shapes[4 * i : 4 * i + 4]
            width = (weight or ())[-2]
            for shape, right in zip(own, [(self.n, width, inputs), *[(self.n, width)] * 3], strict=True):
                if (shape is not None and shape != right) or not all(right):
                    raise InputError(f"expected a parameter of shape {list(right)}, got {list(shape or ())}")
            bias, gain, offset = (shape is not None for shape in vectors)
            steps = activation or "", bool(norm), norm == RMS_NORM, eps, dropout > 0
            whole = power_of_two(width)
            sizes = *columns[i], grad, shares, whole, min(max(_NORM_FLOATS // whole, 1), 16)
            layers.append(Layer(i, inputs, width, bias, gain, offset, *steps, *sizes))
            inputs, grad, shares = width, grad + padded(width), shares + bool(norm) * padded(2 * width)
        return layers

    def _plan(self, taped: bool) -> Plan:
        layers = [replace(layer, block=min(layer.whole, self.tiles.features)) for layer in self._layers(taped)]
        last, span = layers[-1], tape_columns(self.options, self.shapes, taped)[1]
        spans = span, last.grad + padded(last.outputs), last.shares + last.norm * padded(2 * last.outputs)
        return Plan(tuple(layers), len(layers), *spans, self.tiles, self.indexed)

    def _compile(self, name: str, types: dict[str, Any], plan: Plan) -> launch.Kernel:
        types = types | {"index": ("*i64", (INTEGER,) * FEW_INDICES), "dropout": ("*i64", ("fp32",) * plan.depth)}
        types |= {"n": INTEGER, "rows": INTEGER, "weights": (ALIGNED_FLOATS,) * len(self.shapes)}
        return launch.kernel(f"mlp_kernels.{name}", types, plan, self.tiles, self.device)

    def _forward(self, taped: bool, gated: bool, aligned: bool) -> launch.Kernel:
        types = {"x": launch.matrix_type(aligned), **dict.fromkeys(("y", "tape", "gates"), ALIGNED_FLOATS)}
        return self._compile("forward", types, replace(self._plan(taped), gated=gated))

    def _backward(self, aligned: bool, slopes: bool, *asked: bool) -> tuple[launch.Kernel, Sums | None]:
        """The sums' sources are ``grads``, ``x``, the tape and ``shares``."""
        plan = replace(self._plan(True), lowest=0 if slopes else asked.index(True) // 4)
        plan = replace(plan, input_block=slopes * min(power_of_two(self.inputs), self.tiles.features))
        sums: list[Sum] = []
        for i, layer in enumerate(plan.layers):
            width, source = layer.outputs, (2, plan.layers[i - 1].output) if i else (1, 0)
            sums += Sum(0, layer.grad, width, *source, layer.inputs), Sum(0, layer.grad, width)
            sums += Sum(3, layer.shares, width), Sum(3, layer.shares + width, width)
        sums = [each for each, want in zip(sums, asked, strict=True) if want]
        types = {"g": (FLOATS, *[INTEGER] * 3), **dict.fromkeys(("x_grad", "tape", "grads", "shares"), ALIGNED_FLOATS)}
        arguments = (True, aligned, True, True), self.slots, self.device, self.tiles.precision
        return self._compile("backward", types, plan), Sums(sums, *arguments) if sums else None


passes_of = functools.lru_cache(256)(Passes)
