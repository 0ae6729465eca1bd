"""The gradients of weights and biases: sums over all of a member's rows, each in a fixed order."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from alf_lite.kernels.cuda.tiles import load, store


@triton.jit
def add_up(
    sources: tl.tuple, heights: tl.tuple, results: tl.tuple, slots: tensor, parts: tensor, plan: constexpr
) -> None:
    """Each result is ``[parts, slots, ...]``, with one part for each run of rows. A program writes one tile of it."""
    copy, tile = (tl.program_id(0) // plan.programs).to(tl.int64), tl.program_id(0) % plan.programs
    for i in tl.static_range(plan.count):
        if tile >= plan.starts[i] and tile < plan.starts[i + 1]:
            height = heights[plan.sums[i].left]
            length = tl.cdiv(height, parts * 64) * 64
            first = copy // slots * length
            left, right = sources[plan.sums[i].left], sources[plan.sums[i].right]
            a = left.start + copy % slots * left.slot + first * left.row + plan.sums[i].left_column
            b = right.start + copy % slots * right.slot + first * right.row + plan.sums[i].right_column
            height = tl.minimum(height - first, length).to(tl.int32)
            if plan.sums[i].inputs:
                _products(
                    a, left.row, b, right.row, height, results[i], copy, tile - plan.starts[i], plan.sums[i], plan
                )
            else:
                _columns(a, left.row, height, results[i], copy, tile - plan.starts[i], plan.sums[i])


@triton.jit
def _products(
    a: tensor,
    a_pitch: tensor,
    b: tensor,
    b_pitch: tensor,
    height: tensor,
    result: tensor,
    copy: tensor,
    tile: tensor,
    task: constexpr,
    plan: constexpr,
) -> None:
    """A tile of ``a.T @ b``."""
    across: constexpr = (task.inputs + task.wide - 1) // task.wide
    outputs = tile // across * task.tall + tl.arange(0, task.tall)
    inputs = tile % across * task.wide + tl.arange(0, task.wide)
    total = tl.zeros((task.tall, task.wide), tl.float32)
    for top in range(0, height, plan.tiles.depth):
        rows = top + tl.arange(0, plan.tiles.depth)
        left = load(a, a_pitch, rows, height, outputs, task.outputs)
        right = load(b, b_pitch, rows, height, inputs, task.inputs)
        total = tl.dot(left.T, right, total, input_precision=plan.tiles.precision)
    store(result + copy * (task.outputs * task.inputs), task.inputs, outputs, task.outputs, inputs, task.inputs, total)


@triton.jit
def _columns(
    a: tensor, pitch: tensor, height: tensor, result: tensor, copy: tensor, tile: tensor, task: constexpr
) -> None:
    """Part of ``a.sum(0)``."""
    outputs = tile * task.tall + tl.arange(0, task.tall)
    total = tl.zeros((64, task.tall), tl.float32)
    for top in range(0, height, 64):
        total += load(a, pitch, top + tl.arange(0, 64), height, outputs, task.outputs)
    tl.store(result + copy * task.outputs + outputs, tl.sum(total, 0), outputs < task.outputs)
