"""Adam's arithmetic: a portable form that can take any step, torch's fused kernel, and ours for a GPU."""

import math
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.kernels.cuda import adam, launch
from alf_lite.optim.resting import left_out
from alf_lite.optim.settings import Group, RecordedGroup, Settings, upload, varies, widest_dtype

State: TypeAlias = dict[str, Tensor]
"""A parameter's ``step``, and its moments under the names in ``MOMENTS``."""
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

# Members whose counts differ go to the fused kernel as separate slices, if a tensor has at most this many,
_FEW_SLICES = 32
# or if a slice has this many elements on average.
_LARGE_SLICE = 8192

_add_, _addcmul, _addcmul_, _copy_, _div, _lerp_, _mul, _sqrt = map(
    _torch.on_lists, ("add_", "addcmul", "addcmul_", "copy_", "div", "lerp_", "mul", "sqrt")
)


class Scaling(NamedTuple):
    """What a ``GradScaler`` says about a step: how to unscale the gradients, and whether one of them overflowed."""

    grad_scale: Tensor | None
    found_inf: Tensor | None

    def to(self, device: torch.device) -> "Scaling":
        return self if self.found_inf is None else Scaling(*[t if t is None else upload(t, device) for t in self])


def portable_step(
    params: list[Tensor], states: list[State], group: Group, settings: Settings, scaling: Scaling, resting: bool
) -> None:
    """Update parameters of one device, dtype and first axis. Nothing is read from the device, or sent to it.

    Args:
        resting: Whether to look for members that have no gradient.
    """
    device, steps = params[0].device, [state["step"] for state in states]
    grads: list[Tensor] = [p.grad for p in params]  # type: ignore[misc]
    moving = ~torch.stack([left_out(grad) for grad in grads]) if resting else None
    grad_scale, found_inf = scaling.to(device)
    if grad_scale is not None:
        grads = [grad.div_(grad_scale) for grad in grads]
    if found_inf is not None:
        finite = found_inf == 0
        grads = [grad.where(finite, 0) for grad in grads]
        moving = finite if moving is None else moving & finite
    counts = torch.stack(steps) + (1 if moving is None else moving)
    _copy_(steps, counts.unbind())

    weights, grads = _real(params), _real([-grad for grad in grads] if group["maximize"] else grads)
    means, squares, peaks = (_real(tensors) for tensors in _moments(states, group))
    factors = _factors(counts.to(widest_dtype(device)), moving, settings, group["decoupled_weight_decay"])
    rate, eps, gain1, gain2, decay = _spread(factors, weights)
    if isinstance(settings.weight_decay, Tensor) or settings.weight_decay:
        if group["decoupled_weight_decay"]:
            _addcmul_(weights, weights, decay)
        else:
            grads = _addcmul(grads, weights, decay)
    _lerp_(means, grads, gain1)
    _lerp_(squares, _mul(grads, grads), gain2)
    if peaks:
        squares = [peak.clamp_(min=square) for peak, square in zip(peaks, squares, strict=True)]
    # MKL's sqrt is ten times slower on the zeros that dead units leave.
    divisors = [square.rsqrt().reciprocal_() for square in squares] if device.type == "cpu" else _sqrt(squares)
    _add_(divisors, eps)
    _addcmul_(weights, _div(means, divisors), rate)


def _factors(counts: Tensor, moving: Tensor | None, settings: Settings, decoupled: bool) -> Tensor:
    """The rate, eps, the gains of the two moments and the decay, as ``[parameters, 5, n]``."""
    lr, scale, beta1, beta2, eps, decay = (upload(v, counts.device) if isinstance(v, Tensor) else v for v in settings)
    ones = torch.ones_like(counts)
    # The compiler keeps a changing rate symbolic only if it meets a tensor before it meets another number.
    lr = ones * lr * scale
    # The bias corrections move into the rate and eps, which saves a pass over the weights.
    root = (ones - torch.pow(beta2, counts)).sqrt_()
    rate = root * lr / (torch.pow(beta1, counts) - 1)
    factors = torch.stack([rate, root * eps, ones - beta1, ones - beta2, (-lr if decoupled else ones) * decay])
    if moving is not None:
        factors = factors.where(moving, 0)
        factors[1].add_(~moving)  # a member that has never moved would divide 0 by 0
    return factors.transpose(0, 1)


def _spread(factors: Tensor, weights: list[Tensor]) -> list[list[Tensor]]:
    """Each factor as a list of views that broadcast against ``weights``."""
    like = weights[0]
    factors = factors.to(like.dtype)
    if hasattr(like, "device_mesh"):  # a DTensor, as under FSDP, mixes only with its own kind
        factors = type(like).from_local(factors, like.device_mesh)  # type: ignore[attr-defined]
    pairs = zip(factors.unbind(), weights, strict=True)
    rows = [own.view(*own.shape, *[1] * (weight.ndim + 1 - own.ndim)).unbind() for own, weight in pairs]
    return [list(column) for column in zip(*rows, strict=True)]


def _moments(states: list[State], group: Group) -> list[list[Tensor]]:
    return [[state[name] for state in states if name != MOMENTS[2] or group["amsgrad"]] for name in MOMENTS]


def _real(tensors: list[Tensor]) -> list[Tensor]:
    return [torch.view_as_real(t) if t.is_complex() else t for t in tensors]


def _lie_alike(params: list[Tensor], states: list[State]) -> bool:
    """A kernel walks the tensors' memory in step, and is silently wrong if their strides differ."""
    return all(
        t is not None and type(t) in (nn.Parameter, Tensor) and t.dtype == p.dtype and t.is_contiguous()
        for p, state in zip(params, states, strict=True)
        for t in (p, p.grad, *[state[name] for name in MOMENTS if name in state])
    )


def can_launch(params: list[Tensor], states: list[State]) -> bool:
    """Whether ``TritonStep`` can update these parameters, of one device, dtype and first axis."""
    counts = [state["step"] for state in states]
    if counts[0].numel() > adam.MOST_MEMBERS:
        return False
    return launch.takes(*params, *counts) and _lie_alike(params, states) and all(map(Tensor.is_contiguous, counts))


class TritonStep:
    """A step in two launches, whatever the members' counts and settings, and whether or not some of them rest."""

    def __init__(self, params: list[Tensor], states: list[State], group: Group) -> None:
        self.params, self.device = params, params[0].device
        names = *MOMENTS[:2], MOMENTS[2] if group["amsgrad"] else "", "step"
        self.step = adam.Step(params, [[state.get(name) for name in names] for state in states])

    def __call__(self, group: Group, settings: Settings, scaling: Scaling, resting: bool) -> None:
        numbers, tensors = (group.recorded, group.tensors) if isinstance(group, RecordedGroup) else (settings, settings)
        kept = [self._readable(v, i > 0) if isinstance(v, Tensor) else None for i, v in enumerate(tensors)]
        self.step(
            [p.grad for p in self.params],  # type: ignore[misc]
            tuple([0 if t is None else t.data_ptr() for t in kept]),
            tuple([math.nan if isinstance(v, Tensor) else float(v) for v in numbers]),
            scaling.to(self.device),
            resting,
            group["maximize"],
            group["decoupled_weight_decay"],
        )
        torch.autograd.graph.increment_version(self.params)

    def _readable(self, setting: Tensor, by_member: bool) -> Tensor:
        setting = upload(setting, self.device, torch.float64)
        return setting.expand(self.step.n).contiguous() if by_member else setting


def can_fuse(params: list[Tensor], states: list[State], settings: Settings, cuts: list[int]) -> bool:
    """Whether ``FusedStep`` can update these parameters, of one device, dtype and first axis, and is the faster.

    Args:
        cuts: The members whose step count may differ from that of the member before them.
    """
    first = params[0]
    kernels = _torch.fused_adam, _torch.fused_adamw, _torch.foreach_add_, _torch.foreach_addcmul_, _torch.foreach_zero_
    if None in kernels or first.device.type not in ("cpu", "cuda", "meta") or not first.is_floating_point():
        return False
    if not _lie_alike(params, states) or any(isinstance(value, Tensor) for value in settings[2:]):
        return False
    if isinstance(settings.lr, Tensor) and first.is_meta:  # that form of the kernel has no meta rule
        return False
    if isinstance(settings.lr_scale, Tensor):
        # A unit step must be finite and exact enough, and the rate must be a number that the host can read.
        exact = first.element_size() >= 4 and settings.eps and not settings.weight_decay
        if not exact or (isinstance(settings.lr, Tensor) and not first.is_cpu):
            return False
    return len(cuts) < _FEW_SLICES or sum(p.numel() for p in params) >= len(cuts) * len(params) * _LARGE_SLICE


class FusedStep:
    """A step in two operators, prepared for parameters that ``can_fuse`` accepts.

    The kernel takes one count for each tensor, so members whose counts differ are passed as separate views. It
    takes one rate for all, so with a rate for each member it writes a unit step into ``moves``, and a second
    operator scales that into the weights.
    """

    def __init__(self, params: list[Tensor], states: list[State], group: Group, cuts: list[int]) -> None:
        self.params, self.cuts, self.scale, first = params, cuts, group["lr_scale"], params[0]
        # Writes through .data leave the version alone, so a new version means that someone else changed a count.
        self.counts = steps = [state["step"].data for state in states]
        # The CPU adds a list of tensors in less time than it adds a number.
        self.one = [torch.ones_like(count) for count in self.counts] if first.is_cpu else 1
        self.moves: list[Tensor] = []
        if varies(self.scale):
            scale = upload(self.scale, first.device, first.dtype)
            scales = [scale.view(-1, *[1] * (p.ndim - 1)).expand_as(p) for p in params]
            self.moves = [torch.zeros_like(p) for p in params]
            # The second operator also counts the step, so the kernel reads counts that are one ahead.
            ahead = torch.stack(self.counts) + 1
            steps, self.counts = list(ahead), [*self.counts, ahead]
            ones = [torch.ones_like(count) for count in self.counts]
            # A GPU takes one launch for a whole list only if nothing in it is broadcast.
            scales = scales if first.is_cpu else [scale.contiguous() for scale in scales]
            self.products = [*params, *self.counts], [*self.moves, *ones], [*scales, *ones]
        self.device = first.device
        self.targets = self._split(self.moves or [p.detach() for p in params])
        self.state = [self._split(tensors) for tensors in _moments(states, group)]
        self.state.append([part.view(-1)[0] for part in self._split(steps)])

    def _split(self, tensors: list[Tensor]) -> list[Tensor]:
        return [part for tensor in tensors for part in tensor.tensor_split(self.cuts)] if self.cuts else tensors

    def __call__(self, group: Group, settings: Settings, scaling: Scaling) -> None:
        lr, scale, beta1, beta2, eps, decay = settings
        grad_scale, found_inf = scaling.to(self.device)
        kernel = _torch.fused_adamw if self.moves or group["decoupled_weight_decay"] else _torch.fused_adam
        if self.moves:
            rate, decay = 1.0, 1.0  # this decay takes the last move back to zero
            if found_inf is not None:  # the kernel may then do nothing
                _torch.foreach_zero_(self.moves)
        else:
            rate = lr if type(scale) is float and scale == 1 else lr * scale  # type: ignore[assignment]
            if isinstance(rate, Tensor):
                rate = rate.item() if rate.is_cpu else upload(rate, self.device, torch.float32)
            _torch.foreach_add_(self.counts, self.one)
        kernel(
            self.targets,
            self._split([p.grad for p in self.params]),  # type: ignore[misc]
            *self.state,
            lr=rate,
            beta1=beta1,
            beta2=beta2,
            weight_decay=decay,
            eps=eps,
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
            grad_scale=grad_scale,
            found_inf=found_inf,
        )
        if self.moves:
            _torch.foreach_addcmul_(*self.products, [float(lr)] * len(self.params) + [1.0] * len(self.counts))
        if found_inf is not None:
            _torch.foreach_add_(self.counts, found_inf, alpha=-1)
        torch.autograd.graph.increment_version(self.params)  # the kernel does not, so a stale graph would go unnoticed
