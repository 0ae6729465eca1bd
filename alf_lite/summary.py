"""A printable table of a module's parts and of how each runs."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributions import Distribution

from alf_lite import nest
from alf_lite.core.graph import same_generators, scratch_copy
from alf_lite.core.layer import input_spec
from alf_lite.core.record import HOLDERS, Way, member_type, record_of, shape_of, uncompiled
from alf_lite.core.registry import is_known
from alf_lite.errors import type_name
from alf_lite.foreign.children import has_users_kernel
from alf_lite.foreign.fallback import LoopWarning, reason_to_loop
from alf_lite.foreign.operators import KERNEL_OPERATORS
from alf_lite.foreign.wrapper import Foreign, split_method
from alf_lite.kernels.linear import back_end
from alf_lite.layers import FC
from alf_lite.networks.batches import example_input
from alf_lite.networks.network import Network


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


def summary(module: nn.Module | Callable[..., Any], *args: Any, **kwargs: Any) -> Summary:
    """A table of each part's path, output shape and parameters, and whether it runs on a kernel, vmap or a loop.

    It runs a copy of ``module`` on the given arguments, or without them on an input that fits its spec. With
    neither, shapes are left out, and foreign code is shown as it last ran. For a method other than ``forward``,
    pass it in place of the module: ``summary(agents.get_value, x)``.

    >>> print(summary(FC(4, 2).double().make_parallel(3)))
    path    module  output     parameters  runs on
    (root)  FC      [B, 3, 2]          30  kernel: linear (portable)
    30 parameters, 30 trainable; ensemble of 3
    """
    module, method = split_method(module)
    if not isinstance(module, nn.Module):
        raise TypeError(f"summary expected a module, got a {type(module).__name__}")
    module = uncompiled(module)
    spec = input_spec(module)
    batch = "B" if not args and not kwargs else None
    if batch and spec is not None and method == "forward":
        args = (example_input(module, spec), *([module.initial_state(2)] if isinstance(module, Network) else []))
    outputs: dict[str, str] = {}
    if args or kwargs or method != "forward":
        module = _run_copy(module, method, args, kwargs, batch, outputs)
    rows = _rows(module, "", outputs, Way.KERNEL)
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


def _run_copy(
    module: nn.Module, method: str, args: Any, kwargs: Any, batch: str | None, outputs: dict[str, str]
) -> nn.Module:
    def record(path: str, node: nn.Module, inputs: Any, result: Any) -> None:
        outputs[path] = _shapes(result[0] if isinstance(node, Network) else result, batch)

    def watch(node: nn.Module, path: str) -> None:
        node.register_forward_hook(functools.partial(record, path))
        if not isinstance(node, Foreign) or is_known(node):  # hooks inside foreign code would change how it runs
            for name, child in node.named_children():
                watch(child, f"{path}.{name}" if path else name)

    scratch = scratch_copy(module)
    watch(scratch, "")
    with torch.no_grad(), same_generators(module), warnings.catch_warnings():
        warnings.simplefilter("ignore", LoopWarning)
        if method == "forward":
            scratch(*args, **kwargs)
        else:
            outputs[""] = _shapes(getattr(scratch, method)(*args, **kwargs), None)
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


def _rows(node: nn.Module, path: str, outputs: dict[str, str], parent: Way) -> list[Row]:
    way, runs = _way(node, parent)
    rows = [Row(path, type_name(node), outputs.get(path, "-"), sum(p.numel() for p in node.parameters()), runs)]
    for name, child in node._modules.items():
        if child is not None:
            rows += _rows(child, f"{path}.{name}" if path else name, outputs, way)
    return rows


def _way(node: Any, parent: Way) -> tuple[Way, str]:
    """How the code of a node runs, and the text for that. It is what the last call recorded, if there was one."""
    if not shape_of(node) or member_type(node) in HOLDERS:
        return parent, "-" if shape_of(node) else "plain"
    if parent is Way.LOOP:
        return parent, "loop, with its parent"
    runs, kind = record_of(node).runs, member_type(node)
    reason = runs.reason if runs.way else reason_to_loop(node)
    if reason:
        return Way.LOOP, f"loop: {reason}"
    if parent is Way.VMAP and not (issubclass(kind, (FC, *KERNEL_OPERATORS)) or has_users_kernel(node)):
        return parent, "vmap, with its parent"
    if parent is Way.KERNEL and runs.way is Way.VMAP:
        return Way.VMAP, "vmap: it has no kernel for this call"
    if parent is Way.KERNEL and not runs.way and isinstance(node, Foreign) and not is_known(node):
        return (parent, "kernel") if has_users_kernel(node) else (Way.VMAP, "vmap, unless a call needs the loop")
    is_linear = issubclass(kind, (FC, nn.Linear)) and "weight" in node._parameters
    return parent, f"kernel: linear ({back_end(node.weight)})" if is_linear else "kernel"
