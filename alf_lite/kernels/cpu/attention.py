"""Launches plain attention on short sequences, as the passes of a ``Routine``.

The inputs are the query, the key and the value as ``[B, n, heads, length, d]``; or one tensor
``[3, B, n, heads, length, d]`` that holds all three, whose gradient then needs no joining. None of them is empty.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from alf_lite.kernels.cpu import launch
from alf_lite.kernels.cpu.launch import address, padded
from alf_lite.kernels.memory import readable
from alf_lite.kernels.routine import Tensors

KERNELS = "attention_kernels"


class Call(NamedTuple):
    """The arguments of the tasks."""

    batch: int
    n: int
    heads: int
    queries: int
    keys: int
    size: int
    value_size: int
    lanes: int
    """``queries`` in whole vectors."""
    scale: float
    scratch: int
    tensors: int
    """A table of ``Strided``: the query, key and value; the output or its gradient; the gradients of the three."""


class Strided(NamedTuple):
    """A tensor's address and strides."""

    at: int
    row: int
    member: int
    head: int
    position: int
    column: int


def allocate(options: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    query, _, value = _three(inputs)
    return [_by_position(*query.shape[:-1], value.shape[-1])]


def forward(options: str, inputs: Tensors, taped: bool) -> list[Tensor]:
    results = allocate(options, inputs, taped)
    _launch("forward", [*_three(inputs), *results])
    return results


def backward(
    options: str, inputs: Tensors, tape: list[Tensor], grads: Tensors, wanted: Sequence[bool]
) -> list[Tensor | None]:
    found = [_by_position(*t.shape) for t in inputs]
    _launch("backward", [*_three(inputs), grads[0], *_three(found)])
    return [grad if want else None for grad, want in zip(found, wanted, strict=True)]


def _three(inputs: Tensors) -> Tensors:
    return inputs[0].unbind(0) if len(inputs) == 1 else inputs


def _launch(task: str, tensors: list[Tensor]) -> None:
    """Check every tensor against the sizes of the query and the value, and run the task."""
    tensors = list(map(readable, tensors))
    (*leading, queries, size), (keys, value_size) = tensors[0].shape, tensors[2].shape[-2:]
    shapes = [(*leading, *ends) for ends in ((queries, size), (keys, size), (keys, value_size), (queries, value_size))]
    table = launch.table((address(t, shapes[i % 4]), *t.stride()) for i, t in enumerate(tensors))
    jobs, lanes = tensors[0].shape[:3].numel(), padded(queries)
    workers = min(launch.workers_for(jobs * keys * lanes * (size + value_size + 64)), jobs)
    scratch, scale = launch.empty(workers * 2 * keys * lanes), launch.bits(size**-0.5)
    sizes = *leading, queries, keys, size, value_size, lanes
    launch.launch(KERNELS, task, workers, [*sizes, scale, address(scratch), launch.table_address(table)])


def _by_position(*shape: int) -> Tensor:
    """An empty tensor that lies as a projection's output does: ``[n, B, length, (3,) heads, d]``."""
    *parts, batch, _, heads, length, size = shape
    position = heads * size * (3 if parts else 1)
    strides = heads * size, length * position, batch * length * position, size, position, 1
    return launch.empty(*shape, strides=strides[-len(shape) :])
