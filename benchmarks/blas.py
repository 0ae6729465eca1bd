"""Whether the peers have a good BLAS here, and a way to give them one.

MKL, to which torch sends float32 products, reaches under half the rate of AMD processors that have AVX-512.
There, allowing bfloat16 sends products to oneDNN, which still computes in float32 unless the processor has AMX.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import timing

SUFFIX = " on oneDNN"


def on_onednn(call: Callable[[], Any]) -> Any:
    """Call with the switch on. It is process-wide, so only a benchmark may use it."""
    setting = torch.backends.mkldnn.matmul
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        return call()
    finally:
        setting.fp32_precision = before


def rates(device: torch.device) -> dict[str, float]:
    """The float32 multiplications a second of each library on a large product."""
    size = 512 if device.type == "cpu" else 4096
    a, b = torch.randn(2, 8, size, size, device=device)
    calls = {"torch": functools.partial(torch.bmm, a, b)}
    if a.is_cpu and torch.backends.mkldnn.is_available():
        calls["oneDNN"] = functools.partial(torch.ops.mkldnn._linear_pointwise, a, b[0], None, "none", [], "")
        if (on_onednn(calls["torch"]) - calls["torch"]()).abs().max() < 1e-3:  # in bfloat16 it would be about 0.3
            calls["torch" + SUFFIX] = functools.partial(on_onednn, calls["torch"])
    return {name: 8 * size**3 / seconds for name, seconds in timing.race(calls, device, 8).items()}


def switch_helps(found: dict[str, float]) -> bool:
    """Whether the switch gives the peers a better BLAS than they have, at the same precision."""
    return found.get("torch" + SUFFIX, 0) > 1.15 * found["torch"]
