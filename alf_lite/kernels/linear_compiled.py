"""A chain of fully connected layers on the kernel in ``cpu.mlp``: when it applies, and its higher derivatives."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from alf_lite.kernels import routine
from alf_lite.kernels.context import is_tunable, is_watched, with_contiguous_grad
from alf_lite.kernels.cpu import loading, mlp
from alf_lite.kernels.cpu.mlp_plan import LAYER_NORM, NO_NORM, RMS_NORM, parse
from alf_lite.kernels.linear_portable import Block, finish, gathered, portable, portable_members, take_members

# A plain module compiles nothing for fewer rows. Networks try themselves on a row or two as they are built, and
# most are then moved to a GPU.
MIN_PLAIN_ROWS = 8
# The kernel shares out members and rows. With few of both and this many weights in a member, torch's products keep
# more threads busy, as they share out the weights.
_HUGE = 1 << 21


def compiled(mode: str, x: Tensor, blocks: Sequence[Block]) -> Callable[..., Tensor] | None:
    """The compiled kernel as a function of the input and an index, if it applies. ``cpu.mlp`` explains the modes."""
    if x.dtype is not torch.float32 or not x.is_cpu:
        return None
    weights = [t for block in blocks for t in block[:4]]
    present = [t for t in weights if t is not None]
    if not is_tunable(x, *present) or (blocks[0][0].ndim == 2 and x.numel() < MIN_PLAIN_ROWS * x.shape[-1]):
        return None
    options, size = f"{mode} {x.requires_grad}", 0
    for weight, _, _, _, eps, activation, dropout, rms in blocks:
        shape = weight.shape
        if 0 in shape or not 0 <= dropout <= 1:
            return None
        norm = NO_NORM if eps is None else RMS_NORM if rms else LAYER_NORM
        eps_text, dropout_text = 0 if eps is None else routine.option(eps), routine.option(dropout) if dropout else 0
        options, size = f"{options} {activation},{norm},{eps_text},{dropout_text}", size + shape[-2] * shape[-1]
    if size > _HUGE and blocks[0][0].shape[:-2].numel() < 8 and x.numel() < 1024 * x.shape[-1]:
        return None
    if not loading.ready(mlp.KERNELS):
        return None
    return partial(_run_fused, blocks, options, weights, any(block[6] > 0 for block in blocks))


def _run_fused(
    blocks: Sequence[Block],
    options: str,
    weights: routine.Tensors,
    random: bool,
    x: Tensor,
    index: Tensor | None = None,
) -> Tensor:
    if (type(x) is not Tensor or is_watched()) and not is_tunable(x):  # either may be new since prepare
        return portable(x, blocks)(x) if index is None else portable_members(blocks, take_members)(x, index)
    if not weights[0].requires_grad and routine.is_taped([x, *weights]):
        x = x.clone()  # torch keeps no input for a frozen layer, so its caller may go on to write into it
    seed = torch.randint(1 << 62, (), device="cpu") if random else None
    return routine.run("mlp", options, [x, index, seed, *weights])[0]


def _reference(options: str, inputs: routine.Tensors) -> list[Tensor]:
    """The portable form, with the compiled product and the compiled kernel's dropout masks."""
    (mode, _, layers), (x, index, seed, *weights) = parse(options), inputs
    blocks = [
        Block._make([*weights[4 * i : 4 * i + 4], eps if norm else None, activation, 0.0, norm == RMS_NORM])
        for i, (activation, norm, eps, _) in enumerate(layers)
    ]
    masks = [_mask(x, blocks[i], layer.dropout, seed + i) if layer.dropout else None for i, layer in enumerate(layers)]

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
    return [run(x.transpose(0, 1), blocks if index is None else gathered(blocks, index)).transpose(0, 1)]


def _mask(x: Tensor, block: Block, dropout: float, seed: Tensor) -> Tensor:
    """The factors ``[slots, rows, features]`` that dropout applied: its output for a layer that gives ones."""
    slots = x.shape[1:-1].numel()
    ones = [x.new_ones(len(x), slots, 1), None, seed, x.new_ones(slots, block.weight.shape[-2], 1), None, None, None]
    return mlp.forward(f"all False None,{NO_NORM},0,{dropout}", ones, False)[0].transpose(0, 1)


def _slopes(
    options: str, inputs: routine.Tensors, tape: list[Tensor], grads: routine.Tensors, wanted: Sequence[bool]
) -> list[Tensor | None] | None:
    """The input's gradient alone in a chain of ReLUs, as a gradient penalty needs it, has compiled passes too."""
    *hidden, last = layers = parse(options)[2]
    if any(wanted[1:]) or last.activation or any(layer.norm or layer.dropout for layer in layers):
        return None
    if any(layer.activation not in (None, "relu") for layer in hidden):
        return None
    return [routine.run("mlp slopes", options, [*inputs, *grads, *tape])[0], *[None] * (len(inputs) - 1)]


def _slopes_reference(options: str, inputs: routine.Tensors) -> list[Tensor]:
    x, *rest, g, _ = inputs
    x = x.view_as(x)
    return list(torch.autograd.grad(_reference(options, [x, *rest]), x, g, create_graph=True))


routine.ROUTINES["mlp"] = routine.Routine(lambda _: 1, mlp.allocate, mlp.forward, mlp.backward, _reference, _slopes)
routine.ROUTINES["mlp slopes"] = routine.Routine(
    lambda _: 1, mlp.allocate, mlp.slopes_forward, mlp.slopes_backward, _slopes_reference
)
