"""Stand-ins for the fused LSTM and GRU cells that torch has on CUDA alone, so that the GPU's path runs anywhere.

They keep the contracts of ``aten/src/ATen/native/cuda/RNN.cu``: two axes, one dtype, and the same workspaces.
torch's own autograd formulas run on top of them.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


@contextlib.contextmanager
def stand_ins(device: str) -> Iterator[None]:
    """Give ``"CPU"`` or ``"Meta"`` the operators that it lacks, until the end of the block."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, function in _OPERATORS.items():
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", device):
                library.impl(name, function, device)
        yield


def _gates(count: int, first: Tensor, second: Tensor, state: Tensor, *biases: Tensor | None) -> list[Tensor]:
    if not (state.ndim == 2 and first.shape == second.shape == (len(state), count * state.shape[1])):
        raise RuntimeError(f"a fused cell got the shapes {first.shape}, {second.shape} and {state.shape}")
    if not first.dtype == second.dtype == state.dtype:
        raise RuntimeError(f"a fused cell got the dtypes {first.dtype}, {second.dtype} and {state.dtype}")
    if any(bias is not None for bias in biases):
        first, second = first + biases[0], second + biases[1]
    return [*first.chunk(count, 1), *second.chunk(count, 1)]


def _lstm(first: Tensor, second: Tensor, c: Tensor, *biases: Tensor | None) -> tuple[Tensor, ...]:
    parts = _gates(4, first, second, c, *biases)
    i, f, g, o = (a + b for a, b in zip(parts[:4], parts[4:], strict=True))
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = (f * c + i * g).contiguous()
    return (o * c.tanh()).contiguous(), c, torch.cat([i, f, g, o], 1)


def _lstm_backward(
    d_h: Tensor | None, d_c: Tensor | None, old_c: Tensor, c: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor | None, ...]:
    d_h, d_c = (torch.zeros_like(c) if grad is None else grad for grad in (d_h, d_c))
    i, f, g, o = workspace.chunk(4, 1)
    d_c = d_c + d_h * o * (1 - c.tanh() ** 2)
    slopes = d_c * g * i * (1 - i), d_c * old_c * f * (1 - f), d_c * i * (1 - g * g), d_h * c.tanh() * o * (1 - o)
    d_gates = torch.cat(slopes, 1)
    return d_gates, (d_c * f).contiguous(), d_gates.sum(0) if has_bias else None


def _gru(first: Tensor, second: Tensor, h: Tensor, *biases: Tensor | None) -> tuple[Tensor, ...]:
    x_r, x_z, x_n, h_r, h_z, h_n = _gates(3, first, second, h, *biases)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    new = (x_n + r * h_n).tanh()
    return (new + z * (h - new)).contiguous(), torch.cat([r, z, new, h, h_n], 1)


def _gru_backward(d_h: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    r, z, new, h, h_n = workspace.chunk(5, 1)
    d_new = d_h * (1 - z) * (1 - new * new)
    shared = d_new * h_n * r * (1 - r), d_h * (h - new) * z * (1 - z)
    d_gates = torch.cat([*shared, d_new], 1), torch.cat([*shared, d_new * r], 1)
    return *d_gates, (d_h * z).contiguous(), *(grad.sum(0) if has_bias else None for grad in d_gates)


_OPERATORS = {
    "_thnn_fused_lstm_cell": _lstm,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_backward,
    "_thnn_fused_gru_cell": _gru,
    "_thnn_fused_gru_cell_backward": _gru_backward,
}
