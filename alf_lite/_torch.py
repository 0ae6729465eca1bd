"""Every private name of torch that the library uses, each with its reason.

A name that a later torch lacks is None here. That turns off the feature which needs it, and never breaks the import.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch


def find(path: str) -> Any:
    """The object at a dotted path below ``torch``, or None."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), torch)


# ---- Modules ----


def write_count(tensor: torch.Tensor) -> int | None:
    """How often a tensor has been changed in place, or None where torch does not count. It has no public counter."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


# ---- Running under vmap ----

# ---- Kernels ----

# The gates of nn.LSTMCell and nn.GRUCell on CUDA, as one operator. The public cells take one member's weights.
_FUSED_CELLS = {kind: find(f"ops.aten._thnn_fused_{kind}_cell.default") for kind in ("lstm", "gru")}
_has_kernel = find("_C._dispatch_has_kernel_for_dispatch_key")


def fused_cell(kind: str, device: torch.device) -> Callable[..., tuple[torch.Tensor, ...]] | None:
    """The fused ``"lstm"`` or ``"gru"`` cell, if torch has it for this device."""
    operator, key = _FUSED_CELLS[kind], {"cpu": "CPU", "cuda": "CUDA", "meta": "Meta"}.get(device.type)
    return operator if operator and key and _has_kernel and _has_kernel(operator.name(), key) else None


# ---- Optimisers ----

# ---- Several processes ----
