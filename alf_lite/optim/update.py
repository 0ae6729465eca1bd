"""Adam's arithmetic: torch's fused kernel on members that move alike, and broadcasting for the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from alf_lite.kernels.context import is_eager

Slot: TypeAlias = Sequence[Tensor]
"""A parameter, its gradient and its two moments."""

# On the CPU, a tensor of this many elements is worth updating on its own, while it is in the cache.
LARGE = 131072
# It is also worth slicing for the fused kernel, if the slices have this many elements.
MIN_SLICE = 8192


class Rule(NamedTuple):
    """What decides a step. Each is a number, or a tensor on the CPU with one value for each member."""

    step: Any
    lr: Any
    beta1: Any
    beta2: Any
    eps: Any
    decay: Any


def varies(setting: Any) -> bool:
    """Whether a setting has a value for each member."""
    return isinstance(setting, Tensor) and setting.ndim > 0


def update(slots: list[Slot], steps: list[Tensor], settings: list[Any], decoupled: bool) -> None:
    """Take one step. ``steps`` count this one too, and ``settings`` are the rest of a ``Rule``."""
    if not is_eager() or type(steps[0]) is not Tensor:  # the counts cannot be read
        for slot, step in zip(slots, steps, strict=True):
            _broadcast([slot], Rule(step, *settings), decoupled)
        return
    start, settings = 0, [_collapse(value) for value in settings]
    for end in range(1, len(slots) + 1):
        first, step = slots[start][0], steps[start]
        if end < len(slots):
            p = slots[end][0]
            if p.dtype == first.dtype and p.device == first.device and torch.equal(steps[end], step):
                continue
        if step.numel():
            _update_alike(slots[start:end], Rule(_collapse(step), *settings), decoupled)
        start = end


def _update_alike(slots: list[Slot], rule: Rule, decoupled: bool) -> None:
    """Update parameters that have the same dtype, device and step counts."""
    varying = [isinstance(value, Tensor) for value in rule]
    if not any(varying) and all(map(_is_fusable, slots)):
        _fused(slots, rule, decoupled)
    elif sum(varying) == 1 and varies(rule.lr) and not rule.decay and all(map(_is_fusable, slots)):
        params = [slot[0] for slot in slots]
        moves = [torch.zeros_like(p) for p in params]  # a unit step from zero, for each member to scale
        _fused([(move, *slot[1:]) for move, slot in zip(moves, slots, strict=True)], rule._replace(lr=1.0), False)
        torch._foreach_addcmul_(params, moves, _spread([rule.lr], params)[0])
    else:
        rest = [slot for slot in slots if not (_is_large(slot[0]) and _fused_on_runs(slot, rule, decoupled))]
        if rest:
            _broadcast(rest, rule, decoupled)


def _collapse(value: Any) -> Any:
    """A setting as a number, if all members have the same."""
    if not isinstance(value, Tensor):
        return value
    low, high = value.aminmax()
    return number if (number := low.item()) == high.item() else value


def _is_large(parameter: Tensor) -> bool:
    return parameter.numel() >= LARGE and parameter.is_cpu


def _is_fusable(slot: Slot) -> bool:
    # The fused kernel walks the four tensors' memory in step, and is silently wrong if their strides differ.
    p, grad, mean, square = slot
    dense = p.is_contiguous() and grad.is_contiguous() and mean.is_contiguous() and square.is_contiguous()
    return dense and (p.is_cpu or p.is_cuda) and type(p) in (nn.Parameter, Tensor)


def _fused(slots: list[Slot], rule: Rule, decoupled: bool) -> None:
    params, grads, means, squares = zip(*slots, strict=True)
    steps = [torch.full((), rule.step, dtype=torch.float32, device=params[0].device)] * len(slots)
    kernel = torch._fused_adamw_ if decoupled else torch._fused_adam_
    options = {"lr": rule.lr, "beta1": rule.beta1, "beta2": rule.beta2, "eps": rule.eps, "weight_decay": rule.decay}
    kernel(params, grads, means, squares, (), steps, **options, amsgrad=False, maximize=False)
    torch.autograd.graph.increment_version(params)  # the kernel does not, so a stale graph would go unnoticed


def _fused_on_runs(slot: Slot, rule: Rule, decoupled: bool) -> bool:
    """Update one run of like members at a time. False, with nothing done, if the runs are too short."""
    if not any(map(varies, rule)) or not _is_fusable(slot):
        return False
    table = torch.stack([value for value in rule if varies(value)])
    cuts = (table.diff().any(0).nonzero()[:, 0] + 1).tolist()
    if slot[0].numel() < (len(cuts) + 1) * MIN_SLICE:
        return False
    starts = torch.tensor([0, *cuts], device="cpu")
    columns = [value[starts].tolist() if varies(value) else [value] * len(starts) for value in rule]
    pieces = zip(*[tensor.tensor_split(cuts) for tensor in slot], strict=True)
    for piece, values in zip(pieces, zip(*columns, strict=True), strict=True):
        _fused([piece], Rule(*values), decoupled)
    return True


def _broadcast(slots: list[Slot], rule: Rule, decoupled: bool) -> None:
    step, lr, beta1, beta2, eps, decay = rule
    step = step.double() if isinstance(step, Tensor) else torch.full((), step, dtype=torch.float64, device="cpu")
    # The bias corrections move into the rate and eps, which saves a pass over the weights.
    root = torch.rsub(torch.pow(beta2, step), 1).sqrt_()
    factors = [root * -lr / torch.rsub(torch.pow(beta1, step), 1), root * eps, 1 - beta1, 1 - beta2]
    if isinstance(decay, Tensor) or decay:
        factors.append(1 - lr * decay if decoupled else decay)
    parts = [[slot] for slot in slots if _is_large(slot[0])] + [[slot for slot in slots if not _is_large(slot[0])]]
    for part in parts:
        if part:
            _move(part, decoupled, *_spread(factors, [slot[0] for slot in part]))


def _move(slots: list[Slot], decoupled: bool, rate: Any, eps: Any, gain1: Any, gain2: Any, decay: Any = None) -> None:
    params, grads, means, squares = zip(*slots, strict=True)
    if decay is not None and decoupled:
        torch._foreach_mul_(params, decay)
    elif isinstance(decay, list):
        grads = torch._foreach_addcmul(grads, params, decay)
    elif decay is not None:
        grads = torch._foreach_add(grads, params, alpha=decay)
    torch._foreach_lerp_(means, grads, gain1)
    if isinstance(gain2, list) or not _is_large(params[0]):
        torch._foreach_lerp_(squares, torch._foreach_mul(grads, grads), gain2)
    else:  # this needs no temporary
        torch._foreach_mul_(squares, 1 - gain2)
        torch._foreach_addcmul_(squares, grads, grads, gain2)
    # MKL's sqrt is ten times slower on the zeros that dead units leave. In torch 2.11 a DTensor has no foreach rsqrt.
    divisors = torch._foreach_rsqrt(squares) if type(squares[0]) is Tensor else [square.rsqrt() for square in squares]
    torch._foreach_reciprocal_(divisors)
    torch._foreach_add_(divisors, eps)
    if params[0].dtype == torch.float16:  # too narrow for a divisor over the rate
        torch._foreach_addcmul_(params, torch._foreach_div(means, divisors), rate)
    else:
        torch._foreach_div_(divisors, rate)
        torch._foreach_addcdiv_(params, means, divisors)


def _spread(factors: list[Any], params: list[Tensor]) -> list[Any]:
    """Each number as it is, and each tensor as a list of views that broadcast against ``params``."""
    like: Any = params[0]
    tensors = [factor for factor in factors if isinstance(factor, Tensor)]
    if len({tensor.ndim for tensor in tensors}) > 1:
        tensors = torch.broadcast_tensors(*tensors)
    table = torch.stack(tensors).to(like.device, like.dtype, non_blocking=True)
    if hasattr(like, "device_mesh"):  # a DTensor, as under FSDP, mixes only with its own kind
        table = type(like).from_local(table, like.device_mesh)
    ranks = [p.ndim for p in params]
    rows = {rank: table.view(*table.shape, *[1] * (rank + 1 - table.ndim)).unbind(0) for rank in set(ranks)}
    views = [[rows[rank][i] for rank in ranks] for i in range(len(tensors))]
    return [views.pop(0) if isinstance(factor, Tensor) else factor for factor in factors]
