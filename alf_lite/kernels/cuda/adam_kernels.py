"""Adam with a step count and settings for each member.

``count`` works out what each member of each parameter is to do, and ``move`` does it. Every entry of ``tensors`` has
the addresses of a parameter, its three moments and its counts, and then the size of one member.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

_MINUS_ZERO = constexpr(-(1 << 31))


@triton.jit
def count(
    tensors: tl.tuple,
    gradients: tl.tuple,
    factors: tensor,
    n: tensor,
    addresses: tl.tuple,
    numbers: tl.tuple,
    found_inf: tensor,
    resting: tensor,
    decoupled: tensor,
    plan: constexpr,
) -> None:
    """Count a step, and write its rate, eps, two gains, decay, and whether to take it, in eight ``factors``."""
    which, member = tl.program_id(0) // n, tl.program_id(0) % n
    _, grad, _, _, _, steps, size = _choose(tensors, gradients, which, plan)
    moving = resting == 0
    bits, start = grad.to(tl.pointer_type(tl.int32)) + member * size, size * 0
    while (start < size) & (moving == 0):
        some = start + tl.arange(0, 4 * plan.block)
        moving = tl.max(tl.load(bits + some, some < size, _MINUS_ZERO)) != _MINUS_ZERO
        start += 4 * plan.block
    moving &= tl.load(found_inf, found_inf.to(tl.int64) != 0, 0.0) == 0
    step = tl.load(steps + member) + moving.to(tl.float32)
    tl.debug_barrier()  # every thread reads the count that one of them overwrites
    tl.store(steps + member, step)
    lr = _setting(addresses[0], numbers[0], 0) * _setting(addresses[1], numbers[1], member)
    beta1, beta2 = _setting(addresses[2], numbers[2], member), _setting(addresses[3], numbers[3], member)
    eps, decay = _setting(addresses[4], numbers[4], member), _setting(addresses[5], numbers[5], member)
    # The bias corrections move into the rate and eps.
    root = tl.sqrt(1 - tl.exp(step.to(tl.float64) * tl.log(beta2)))
    out = factors + 8 * tl.program_id(0).to(tl.int64)
    tl.store(out, root * lr / (1 - tl.exp(step.to(tl.float64) * tl.log(beta1))))
    tl.store(out + 1, root * eps)
    tl.store(out + 2, 1 - beta1)
    tl.store(out + 3, 1 - beta2)
    tl.store(out + 4, tl.where(decoupled != 0, -lr * decay, decay))
    tl.store(out + 5, moving.to(tl.float32))


@triton.jit
def move(
    tensors: tl.tuple,
    gradients: tl.tuple,
    factors: tensor,
    n: tensor,
    blocks: tensor,
    grad_scale: tensor,
    maximize: tensor,
    decoupled: tensor,
    plan: constexpr,
) -> None:
    """Each program updates a block of one member. ``blocks`` is how many a member has in all its parameters."""
    member, block, which = tl.program_id(0) // blocks, tl.program_id(0) % blocks, n * 0
    for i in tl.static_range(plan.capacity - 1):
        own = tl.cdiv(tensors[i][5], plan.block)
        beyond = (which == i) & (block >= own)
        which, block = which + beyond.to(tl.int64), tl.where(beyond, block - own, block)
    weights, grads, means, squares, peaks, _, size = _choose(tensors, gradients, which, plan)
    factors += 8 * (which * n + member)
    some = block * plan.block + tl.arange(0, plan.block)
    inside = some < tl.where(tl.load(factors + 5) != 0, size, 0)
    some += member * size
    weight, grad = tl.load(weights + some, inside), tl.load(grads + some, inside)
    mean, square = tl.load(means + some, inside), tl.load(squares + some, inside)
    if grad_scale.to(tl.int64) != 0:
        grad /= tl.load(grad_scale)
        tl.store(grads + some, grad, inside)
    grad, decay = tl.where(maximize != 0, -grad, grad), tl.load(factors + 4)
    if decay != 0:
        if decoupled != 0:
            weight += decay * weight
        else:
            grad += decay * weight
    mean, square = _lerp(mean, grad, tl.load(factors + 2)), _lerp(square, grad * grad, tl.load(factors + 3))
    tl.store(means + some, mean, inside)
    tl.store(squares + some, square, inside)
    if peaks.to(tl.int64) != 0:
        square = tl.maximum(square, tl.load(peaks + some, inside), tl.PropagateNan.ALL)
        tl.store(peaks + some, square, inside)
    tl.store(weights + some, weight - tl.load(factors) * (mean / (tl.sqrt_rn(square) + tl.load(factors + 1))), inside)


@triton.jit
def _choose(tensors: tl.tuple, gradients: tl.tuple, which: tensor, plan: constexpr) -> tl.tuple:
    weights, means, squares, peaks, steps, size = tensors[0]
    grads = gradients[0]
    for i in tl.static_range(1, plan.capacity):
        if which == i:
            weights, means, squares, peaks, steps, size = tensors[i]
            grads = gradients[i]
    return weights, grads, means, squares, peaks, steps, size


@triton.jit
def _setting(address: tensor, number: tensor, member: tensor) -> tensor:
    """A member's value from a tensor, or ``number`` if there is no tensor or that value is NaN."""
    value = tl.load(address + member, address.to(tl.int64) != 0, float("nan"))
    return tl.where(value == value, value, number)


@triton.jit
def _lerp(start: tensor, end: tensor, weight: tensor) -> tensor:
    """From the nearer end, as torch's is."""
    return tl.where(weight < 0.5, start + weight * (end - start), end - (1 - weight) * (end - start))
