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


def constant_when_compiled(function: Callable[[str], bool]) -> Callable[[str], bool]:
    """``torch.compiler.assume_constant_result``, which would take a second to import the compiler."""
    function.__dict__["_dynamo_marked_constant"] = True
    return function


# Whether this backward pass needs a node. Without it, gradients that nobody asked for are worked out too.
will_engine_execute_node = find("_C._will_engine_execute_node")
# Tells a gradient of ``is_grads_batched=True``, which has no memory of its own.
is_legacy_batchedtensor = find("_C._functorch.is_legacy_batchedtensor")
# Whether torch.func is at work.
are_functorch_transforms_active = find("_C._are_functorch_transforms_active")
# What stands for a tensor while torch.compile traces.
TRACED_TENSORS = (find("_subclasses.fake_tensor.FakeTensor"), find("_subclasses.functional_tensor.FunctionalTensor"))


def is_forward_mode() -> bool:
    """Whether forward-mode differentiation is on, which no public function tells without a tensor."""
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def is_exporting() -> bool:
    """In torch 2.11 the public function is also true under torch.compile; the flag behind it is not."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


# The gates of nn.LSTMCell and nn.GRUCell on CUDA, as one operator. The public cells take one member's weights.
_FUSED_CELLS = {kind: find(f"ops.aten._thnn_fused_{kind}_cell.default") for kind in ("lstm", "gru")}
_has_kernel = find("_C._dispatch_has_kernel_for_dispatch_key")


def fused_cell(kind: str, device: torch.device) -> Callable[..., tuple[torch.Tensor, ...]] | None:
    """The fused ``"lstm"`` or ``"gru"`` cell, if torch has it for this device."""
    operator, key = _FUSED_CELLS[kind], {"cpu": "CPU", "cuda": "CUDA", "meta": "Meta"}.get(device.type)
    return operator if operator and key and _has_kernel and _has_kernel(operator.name(), key) else None


# ---- Optimisers ----

# ---- Several processes ----
