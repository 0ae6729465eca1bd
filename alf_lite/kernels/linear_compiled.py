"""A chain of fully connected layers on ``cpu.mlp`` or ``cuda.mlp``: when they apply, and their higher derivatives."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from alf_lite.kernels import routine
from alf_lite.kernels.context import is_ordinary, is_tunable, is_watched, with_contiguous_grad
from alf_lite.kernels.cpu import loading, mlp
from alf_lite.kernels.cpu.mlp_plan import LAYER_NORM, NO_NORM, RMS_NORM, parse
from alf_lite.kernels.cuda import launch as gpu
from alf_lite.kernels.cuda import mlp as gpu_mlp
from alf_lite.kernels.linear_portable import Block, finish, gathered, portable, portable_members
from alf_lite.kernels.memory import dense

# A plain module compiles nothing for fewer rows. Networks try themselves on a row or two as they are built, and
# most are then moved to a GPU.
MIN_PLAIN_ROWS = 8
# The kernel shares out members and rows. With few of both and this many weights in a member, torch's products keep
# more threads busy, as they share out the weights.
_HUGE = 1 << 21
_FORMS = {"mlp": mlp, "cuda mlp": gpu_mlp}


def compiled(mode: str, x: Tensor, blocks: Sequence[Block]) -> Callable[..., Tensor] | None:
    """The compiled kernel as a function of the input and an index, if it applies. ``cpu.mlp`` explains the modes."""
    if x.dtype is not torch.float32:
        return None
    weights = [t for block in blocks for t in block[:4]]
    present = [t for t in weights if t is not None]
    options, size = f"{mode} {x.requires_grad}", 0
    for weight, _, _, _, eps, activation, dropout, rms in blocks:
        shape = weight.shape
        if 0 in shape or not 0 <= dropout <= 1:
            return None
        norm = NO_NORM if eps is None else RMS_NORM if rms else LAYER_NORM
        eps_text, dropout_text = 0 if eps is None else routine.option(eps), routine.option(dropout) if dropout else 0
        options, size = f"{options} {activation},{norm},{eps_text},{dropout_text}", size + shape[-2] * shape[-1]
    if gpu.takes(x, *present):
        name = "cuda mlp" if _suits_the_gpu(mode, x, blocks, present) else None
    else:
        name = "mlp" if is_tunable(x, *present) and _suits_the_cpu(x, blocks[0][0], size) else None
    return None if name is None else partial(_run_fused, name, blocks, options, weights, any(b[6] > 0 for b in blocks))


def _suits_the_cpu(x: Tensor, first: Tensor, size: int) -> bool:
    if first.ndim == 2 and x.numel() < MIN_PLAIN_ROWS * x.shape[-1]:
        return False
    if size > _HUGE and first.shape[:-2].numel() < 8 and x.numel() < 1024 * x.shape[-1]:
        return False
    return loading.ready(mlp.KERNELS)


def _suits_the_gpu(mode: str, x: Tensor, blocks: Sequence[Block], weights: list[Tensor]) -> bool:
    if mode == "rows" or (mode == "members" and routine.is_taped(weights)) or weights[0].ndim == 2 or not x.numel():
        return False
    return gpu_mlp.suits([block[0].shape for block in blocks], any(block[4] is not None for block in blocks))


def _run_fused(
    name: str,
    blocks: Sequence[Block],
    options: str,
    weights: routine.Tensors,
    random: bool,
    x: Tensor,
    index: Tensor | None = None,
) -> Tensor:
    if (type(x) is not Tensor or is_watched()) and not is_ordinary(x):  # either may be new since prepare
        return portable(x, blocks)(x) if index is None else portable_members(x, blocks, _take)(x, index)
    if not weights[0].requires_grad and routine.is_taped([x, *weights]):
        x = x.clone()  # torch keeps no input for a frozen layer, so its caller may go on to write into it
    seed = torch.randint(1 << 62, (), device=x.device) if random else None
    return routine.run(name, options, [x, index, seed, *weights])[0]


def _take(weight: Tensor, index: Tensor) -> Tensor:
    return weight[index]


def _reference(form: ModuleType, options: str, inputs: routine.Tensors) -> list[Tensor]:
    """The portable form, with the compiled product and the compiled kernel's dropout masks."""
    (mode, _, layers), (x, index, seed, *weights) = parse(options), inputs
    blocks = [
        Block._make([*weights[4 * i : 4 * i + 4], eps if norm else None, activation, 0.0, norm == RMS_NORM])
        for i, (activation, norm, eps, _) in enumerate(layers)
    ]
    masks = [
        _mask(form, x, blocks[i], layer.dropout, seed + i) if layer.dropout else None for i, layer in enumerate(layers)
    ]

    def run(h: Tensor, blocks: list[Block], rows: slice = slice(None)) -> Tensor:
        for block, mask in zip(blocks, masks, strict=True):
            h = routine.product(h, with_contiguous_grad(block.weight).mT)
            h = h if block.bias is None else h.add_(block.bias.unsqueeze(1))
            h = finish(h if mask is None else h * mask[:, rows], block)
        return h

    if mode == "rows":
        spans = map(slice, [0, *index.cumsum(0).tolist()], index.cumsum(0).tolist())
        parts = [run(x[None, rows], gathered(blocks, index.new_tensor([i])), rows) for i, rows in enumerate(spans)]
        return [torch.cat(parts, 1)[0]]
    if x.ndim == 2:
        return [run(x[None], [Block._make([t[None] if isinstance(t, Tensor) else t for t in b]) for b in blocks])[0]]
    return [run(x.transpose(0, 1), blocks if index is None else gathered(blocks, index, _take)).transpose(0, 1)]


def _mask(form: ModuleType, x: Tensor, block: Block, dropout: float, seed: Tensor) -> Tensor:
    """The factors ``[slots, rows, features]`` that dropout applied: its output for a layer that gives ones."""
    slots = x.shape[1:-1].numel()
    ones = [x.new_ones(len(x), slots, 1), None, seed, x.new_ones(slots, block.weight.shape[-2], 1), None, None, None]
    return form.forward(f"all False None,{NO_NORM},0,{dropout}", ones, False)[0].transpose(0, 1)


def _slopes(
    name: str, options: str, inputs: routine.Tensors, tape: list[Tensor], grads: routine.Tensors, wanted: Sequence[bool]
) -> list[Tensor | None] | None:
    """The input's gradient alone in a chain of ReLUs, as a gradient penalty needs it, has compiled passes too."""
    *hidden, last = layers = parse(options)[2]
    if any(wanted[1:]) or last.activation or any(layer.norm or layer.dropout for layer in layers):
        return None
    if any(layer.activation not in (None, "relu") for layer in hidden):
        return None
    return [routine.run(f"{name} slopes", options, [*inputs, *grads, *tape])[0], *[None] * (len(inputs) - 1)]


def _slopes_forward(form: ModuleType, options: str, inputs: routine.Tensors, taped: bool) -> list[Tensor]:
    """The gradient of ``x`` in a chain of ReLUs. The inputs end with the output's gradient and the tape."""
    *own, g, tape = inputs
    x_grad = form.backward(options, own, [tape], [g], [True] + [False] * (len(own) - 1))[0]
    return [] if x_grad is None else [x_grad]


def _slopes_backward(
    form: ModuleType,
    options: str,
    inputs: routine.Tensors,
    _: list[Tensor],
    grads: routine.Tensors,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """With its ReLUs held open or shut, a chain is linear. So this is a pass each way through that linear chain."""
    *own, g, gates = inputs
    gates = dense(gates)
    linear = [grads[0], *own[1:3], *[None if i % 4 else t for i, t in enumerate(own[3:])]]
    g_grad, tape = form.forward(options, linear, True, gates)
    asked = [want and i % 4 == 3 for i, want in enumerate(wanted[:-2])]
    found = form.backward(options, linear, [tape], [g], asked, gates) if any(asked) else [None] * len(own)
    zeros = [t.new_zeros(t.shape) if w and s is None else s for t, w, s in zip(own, wanted, found, strict=False)]
    return [*zeros, g_grad if wanted[-2] else None, None]


def _slopes_reference(form: ModuleType, options: str, inputs: routine.Tensors) -> list[Tensor]:
    x, *rest, g, _ = inputs
    x = x.view_as(x)
    return list(torch.autograd.grad(_reference(form, options, [x, *rest]), x, g, create_graph=True))


for _name, _form in _FORMS.items():
    _passes = _form.forward, _form.backward, partial(_reference, _form), partial(_slopes, _name)
    routine.ROUTINES[_name] = routine.Routine(lambda _: 1, _form.allocate, *_passes)
    _of_slopes = partial(_slopes_forward, _form), partial(_slopes_backward, _form), partial(_slopes_reference, _form)
    routine.ROUTINES[f"{_name} slopes"] = routine.Routine(lambda _: 1, _form.allocate, *_of_slopes)
