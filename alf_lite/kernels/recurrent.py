"""LSTM and GRU, by torch's equations: one step, a sequence, and a stack of layers.

States have torch's form, so callers pass them straight through: ``(h, c)`` for an LSTM, ``h`` for a GRU, or None
for zeros. Weights come in torch's order: ``w_ih, w_hh`` and, if there are biases, ``b_ih, b_hh``.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from alf_lite import _torch
from alf_lite.errors import InputError
from alf_lite.kernels import routine
from alf_lite.kernels.context import is_eager, is_tunable
from alf_lite.kernels.cpu import recurrent as compiled
from alf_lite.kernels.cpu.loading import ready
from alf_lite.kernels.cuda import launch as gpu
from alf_lite.kernels.cuda import recurrent as on_gpu
from alf_lite.kernels.linear_portable import affine, operands
from alf_lite.kernels.shapes import check_weight

# The compiled form first rearranges the weights, which pays from this many rows, counted over all the steps.
MIN_ROWS = 8

Kind: TypeAlias = Literal["lstm", "gru"]
State: TypeAlias = Tensor | tuple[Tensor, ...]
Weights: TypeAlias = tuple[Tensor, Tensor, Tensor | None, Tensor | None]


def cell(kind: Kind, x: Tensor, state: State | None, *weights: Tensor | None) -> State:
    """``torch.lstm_cell`` or ``torch.gru_cell`` for each member, on ``[B, n, d]``."""
    if x.ndim != 3:
        raise InputError(f"expected input [B, n, features], got {list(x.shape)}")
    checked = _checked(kind, x, weights)
    parts = _parts(kind, state, x, (*x.shape[:2], checked[1].shape[2]))
    if name := _routine(x, parts, checked):
        return _joined(routine.run(name, kind, [x.unsqueeze(0), None, *checked, *parts])[1:])
    return _joined(_steps(kind, x.unsqueeze(0), parts, checked, None)[1])


def sequence(
    kind: Kind, x: Tensor, state: State | None, weights: Sequence[Tensor], reset: Tensor | None = None
) -> tuple[Tensor, State]:
    """Every ``h`` and the last state, for ``[T, B, n, d]``. ``reset[t, b]`` zeroes a state before step t."""
    checked = _checked(kind, x, weights)
    parts = _parts(kind, state, x, (*x.shape[1:3], checked[1].shape[2]))
    y, *last = _sequence(kind, x, parts, checked, reset)
    return y, _joined(last)


def layers(
    kind: Kind,
    x: Tensor,
    state: State | None,
    weights: Sequence[Tensor],
    has_biases: bool,
    count: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, State]:
    """``torch.lstm`` or ``torch.gru`` for each member. The input and the state have the members on axis 1."""
    if x.ndim != 4:
        raise InputError(f"expected a batch of sequences for each member, with 4 axes; got {x.ndim}")
    x = x.permute(2, 0, 1, 3) if batch_first else x.transpose(1, 2)
    if x.shape[0] == 0:
        raise InputError("expected a sequence of at least one step")
    directions, size = 1 + bidirectional, 4 if has_biases else 2
    shape = count * directions, x.shape[2], x.shape[1], weights[1].shape[-1]
    parts = [part.transpose(1, 2) for part in _parts(kind, state, x, shape)]
    lowered, finals = _is_lowered(kind, x), []
    for layer in range(count):
        if layer and dropout and training:
            x = F.dropout(x, dropout)
        outputs = []
        for back in range(directions):
            i = layer * directions + back
            own = _checked(kind, x, weights[i * size : (i + 1) * size])
            check_weight("weight_hh", own[1], weights[1].shape)
            y, *last = _sequence(kind, x.flip(0) if back else x, [part[i] for part in parts], own, None)
            outputs.append(y.flip(0) if back else y)
            finals.append(last)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    results = [x.permute(1, 2, 0, 3) if batch_first else x.transpose(1, 2)]
    results += [torch.stack(same).transpose(1, 2) for same in zip(*finals, strict=True)]
    if lowered:
        results = [result.to(torch.get_autocast_dtype("cpu")) for result in results]
    return results[0], _joined(results[1:])


def _is_lowered(kind: Kind, x: Tensor) -> bool:
    """Whether ``nn.LSTM`` would run on oneDNN under autocast, where it returns the lower precision."""
    if not (kind == "lstm" and x.is_cpu and x.dtype is torch.float32 and torch.is_autocast_enabled("cpu")):
        return False
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled) and x.numel() > 0


def _checked(kind: Kind, x: Tensor, weights: Sequence[Tensor | None]) -> Weights:
    """All four weights, once they are known to fit each other and ``[..., n, d]``."""
    w_ih, w_hh, b_ih, b_hh = (*weights, None, None)[:4]
    if w_ih is None or w_hh is None:
        raise InputError("a recurrent layer needs weight_ih and weight_hh")
    (n, size), hidden = x.shape[-2:], w_hh.shape[-1]
    gates = (4 if kind == "lstm" else 3) * hidden
    if w_ih.shape[-1] != size:
        raise InputError(f"expected input [B, n, ..., {w_ih.shape[-1]}], got {list(x.shape[-3:])}")
    check_weight("weight_ih", w_ih, (n, gates, size))
    check_weight("weight_hh", w_hh, (n, gates, hidden))
    check_weight("bias_ih", b_ih, (n, gates))
    check_weight("bias_hh", b_hh, (n, gates))
    return w_ih, w_hh, b_ih, b_hh


def _parts(kind: Kind, state: State | None, like: Tensor, shape: tuple[int, ...]) -> Sequence[Tensor]:
    """A state as ``[h, c]`` or ``[h]``, each of the given shape."""
    lstm = kind == "lstm"
    if state is None:
        return [like.new_zeros(shape)] * (1 + lstm)
    if isinstance(state, Tensor) == lstm or (lstm and len(state) != 2):
        raise InputError(f"expected the state {'(h, c)' if lstm else 'h'}, got a {type(state).__name__}")
    parts = [state] if isinstance(state, Tensor) else state
    for part in parts:
        if part.shape != shape:
            raise InputError(f"expected state {list(shape)}, got {list(part.shape)}")
    return parts


def _joined(parts: Sequence[Tensor]) -> State:
    return tuple(parts) if len(parts) > 1 else parts[0]


def _sequence(
    kind: Kind, x: Tensor, state: Sequence[Tensor], weights: Weights, reset: Tensor | None
) -> Sequence[Tensor]:
    """Every ``h``, and then the parts of the last state."""
    if name := _routine(x, state, weights):
        return routine.run(name, kind, [x, None if reset is None else reset.float(), *weights, *state])
    return _portable(kind, [x, reset, *weights, *state])


def _routine(x: Tensor, state: Sequence[Tensor], weights: Weights) -> str | None:
    """The name of the compiled form, if one applies."""
    tensors = x, *state, *[weight for weight in weights if weight is not None]
    if not (x.numel() and state[0].numel()):
        return None
    if gpu.takes(*tensors):
        return "cuda recurrent" if on_gpu.suits(x.shape[:-3].numel(), state[0].shape[2]) else None
    return (
        "recurrent"
        if is_tunable(*tensors) and math.prod(x.shape[:-2]) >= MIN_ROWS and ready(compiled.KERNELS)
        else None
    )


def _portable(kind: str, inputs: routine.Tensors) -> list[Tensor]:
    x, reset, w_ih, w_hh, b_ih, b_hh, *state = inputs
    outputs, last = _steps(kind, x, state, (w_ih, w_hh, b_ih, b_hh), None if reset is None else reset.bool())
    return [torch.stack(outputs, 1).permute(1, 2, 0, 3), *last]


def _steps(
    kind: str, x: Tensor, state: Sequence[Tensor], weights: Weights, reset: Tensor | None
) -> tuple[list[Tensor], list[Tensor]]:
    """The portable form: each step's ``h`` as ``[n, B, H]``, and the last state."""
    w_ih, w_hh, b_ih, b_hh = weights
    if kind == "lstm" and x.shape[0] > 1 and b_ih is not None and b_hh is not None:
        b_ih, b_hh = b_ih + b_hh, None
    projected = affine(x.permute(2, 0, 1, 3).flatten(1, 2), *operands(w_ih, b_ih))
    projected = projected.unflatten(1, x.shape[:2]).transpose(0, 1)
    state = [part.transpose(0, 1) for part in state]
    (w_hh, b_hh), fused = operands(w_hh, b_hh), _fused_cell(kind, projected)
    if projected.dtype != w_ih.dtype:  # autocast, which would cast a view of the weights again at each step
        w_hh, b_hh = w_hh.to(projected.dtype), None if b_hh is None else b_hh.to(projected.dtype)
        if fused or not x.is_cpu:  # torch's cells keep a float32 state on the CPU alone
            state = [part.to(projected.dtype) for part in state]
    if fused:
        projected = projected.flatten(1, 2).contiguous()
    advance, outputs = fused or (_lstm if kind == "lstm" else _gru), []
    if reset is not None:
        masks, zero = reset.unsqueeze(2).unbind(0), state[0].new_zeros(())
    for t, now in enumerate(projected.unbind(0)):
        if reset is not None:
            state = [torch.where(masks[t], zero, part) for part in state]
        state = advance(now, affine(state[0], w_hh, b_hh), state)
        outputs.append(state[0])
    return outputs, [part.transpose(0, 1) for part in state]


def _lstm(projected: Tensor, recurrent: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    i, f, g, o = (projected + recurrent).chunk(4, -1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return [o.sigmoid() * c.tanh(), c]


def _gru(projected: Tensor, recurrent: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = projected.chunk(3, -1), recurrent.chunk(3, -1)
    new = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
    return [new + (x_z + h_z).sigmoid() * (state[0] - new)]


def _fused_cell(kind: str, gates: Tensor) -> Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]] | None:
    """``_lstm`` or ``_gru`` as one operator, where torch has it for the device. It takes ``[n * B, gates]`` first."""
    if not (is_eager() and type(gates) is Tensor and gates.is_floating_point() and gates.numel()):
        return None
    operator = _torch.fused_cell(kind, gates.device)
    if operator is None:
        return None
    # The members' biases are already in the gates, but the operator's meta form fails without any.
    biases = [gates.new_empty(gates.shape[-1])] * 2 if gates.is_meta else []

    def advance(projected: Tensor, recurrent: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        *parts, _ = operator(projected, recurrent.flatten(0, 1), state[-1].flatten(0, 1), *biases)
        return [part.view(state[0].shape) for part in parts]

    return advance


for _name, _form in {"recurrent": compiled, "cuda recurrent": on_gpu}.items():
    _passes = _form.allocate, _form.forward, _form.backward, _portable
    routine.ROUTINES[_name] = routine.Routine(lambda kind: 3 if kind == "lstm" else 2, *_passes)
