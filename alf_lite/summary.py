"""A printable table of a module's parts and of how each runs."""

import functools
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributions import Distribution

from alf_lite import nest
from alf_lite.core.graph import same_generators, scratch_copy
from alf_lite.core.layer import Lambda, input_spec
from alf_lite.core.record import HOLDERS, member_type, shape_of, uncompiled
from alf_lite.core.registry import KERNELS, STOCK_TYPES
from alf_lite.errors import type_name
from alf_lite.foreign.dispatch import LoopWarning, reason_to_loop
from alf_lite.foreign.wrapper import Foreign, kernel_for
from alf_lite.kernels.linear import back_end
from alf_lite.layers import FC
from alf_lite.networks.batches import example_input
from alf_lite.networks.network import Network

# The stock modules whose operators reach our kernels from inside a vmap.
_INTERCEPTED = (
    nn.Linear,
    nn.modules.conv._ConvNd,
    nn.LayerNorm,
    nn.Embedding,
    nn.LSTM,
    nn.GRU,
    nn.LSTMCell,
    nn.GRUCell,
)


class Row(NamedTuple):
    """One part of a module."""

    path: str
    module: str
    output: str
    parameters: int
    runs: str


class Summary(str):
    """The table as text. ``rows`` has its cells."""

    rows: list[Row]

    def __repr__(self) -> str:
        return str(self)


def summary(module: nn.Module, *args: Any, **kwargs: Any) -> Summary:
    """A table of each part's path, output shape and parameters, and whether it runs on a kernel, vmap or a loop.

    It runs a copy of ``module`` on the given arguments, or without them on an input that fits its spec. With
    neither, shapes are left out, and foreign code is shown as it last ran.

    >>> print(summary(FC(4, 2).double().make_parallel(3)))
    path    module  output     parameters  runs on
    (root)  FC      [B, 3, 2]          30  kernel: linear (baddbmm)
    30 parameters, 30 trainable; ensemble of 3
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"summary expected a module, got a {type(module).__name__}")
    module = uncompiled(module)
    spec = input_spec(module)
    batch = "B" if not args and not kwargs else None
    if batch and spec is not None:
        args = (example_input(module, spec), *([module.initial_state(2)] if isinstance(module, Network) else []))
    outputs: dict[str, str] = {}
    if args or kwargs:
        module = _run_copy(module, args, kwargs, batch, outputs)
    rows = _rows(module, "", outputs, None)
    cells = [("path", "module", "output", "parameters", "runs on")]
    cells += [(row.path or "(root)", row.module, row.output, f"{row.parameters:,}", row.runs) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join(f"{cell:{align}{width}}" for cell, align, width in zip(line, "<<<><", widths, strict=True)).rstrip()
        for line in cells
    ]
    trainable = sum(p.numel() for p in module.parameters() if p.requires_grad)
    size = "ensemble of " + " x ".join(map(str, shape_of(module))) if shape_of(module) else "not an ensemble"
    table = Summary("\n".join([*lines, f"{rows[0].parameters:,} parameters, {trainable:,} trainable; {size}"]))
    table.rows = rows
    return table


def _run_copy(module: nn.Module, args: Any, kwargs: Any, batch: str | None, outputs: dict[str, str]) -> nn.Module:
    def record(path: str, node: nn.Module, inputs: Any, result: Any) -> None:
        outputs[path] = _shapes(result[0] if isinstance(node, Network) else result, batch)

    def watch(node: nn.Module, path: str) -> None:
        node.register_forward_hook(functools.partial(record, path))
        if not isinstance(node, Foreign) or kernel_for(node):  # hooks inside foreign code would change how it runs
            for name, child in node.named_children():
                watch(child, f"{path}.{name}" if path else name)

    scratch = scratch_copy(module)
    watch(scratch, "")
    with torch.no_grad(), same_generators(module), warnings.catch_warnings():
        warnings.simplefilter("ignore", LoopWarning)
        scratch(*args, **kwargs)
    return scratch


def _shapes(value: Any, batch: str | None) -> str:
    if isinstance(value, Distribution):
        sizes = (*value.batch_shape, *value.event_shape)
        return type(getattr(value, "base_dist", value)).__name__ + _shapes(torch.empty(sizes, device="meta"), batch)
    if nest.is_nested(value):
        return "(" + ", ".join(_shapes(leaf, batch) for leaf in nest.flatten(value)) + ")"
    if isinstance(value, torch.Tensor) and batch and value.ndim:
        return "[" + ", ".join(map(str, (batch, *value.shape[1:]))) + "]"
    return nest.describe(value)


def _rows(node: nn.Module, path: str, outputs: dict[str, str], inside: str | None) -> list[Row]:
    runs = _runs(node, inside)
    rows = [Row(path, type_name(node), outputs.get(path, "-"), sum(p.numel() for p in node.parameters()), runs)]
    if inside is None and runs.startswith(("vmap", "loop")):
        inside = runs[:4]
    for name, child in node._modules.items():
        if child is not None:
            rows += _rows(child, f"{path}.{name}" if path else name, outputs, inside)
    return rows


def _runs(node: Any, inside: str | None) -> str:
    kind = member_type(node)
    if not shape_of(node):
        return "plain"
    if kind in HOLDERS:
        return "-"
    if inside == "loop":
        return "loop, with its parent"
    if inside and not (
        issubclass(kind, (FC, *_INTERCEPTED)) or (kind in KERNELS and kind not in (*STOCK_TYPES, Lambda))
    ):
        return "vmap, with its parent"
    if isinstance(node, Foreign) and not inside:
        has_kernel = kernel_for(node) and (kind is not Lambda or node._elementwise)
        last = node._record.runs.last or (
            "kernel" if has_kernel else f"loop: {reason_to_loop(list(node.named_modules()))}"
        )
        if last == "loop: None":
            return "vmap, unless its first call needs the loop: it has no kernel"
        if last != "kernel":
            return "vmap: it has no kernel for this call" if last == "vmap" else last
    if issubclass(kind, (FC, nn.Linear)) and "weight" in node._parameters:
        return f"kernel: linear ({back_end(next(node.parameters()))})"
    return "kernel"
