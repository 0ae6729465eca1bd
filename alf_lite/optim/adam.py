"""Adam with settings and a step count for each member."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from alf_lite.core.stacking import check_index
from alf_lite.errors import check_int
from alf_lite.optim.update import Slot, update, varies

Setting: TypeAlias = float | Sequence[float] | Tensor
"""One number for all members, or one for each."""
Group: TypeAlias = dict[str, Any]


class Adam(torch.optim.Optimizer):
    """Adam for parameters ``[n, ...]``, in which each member has its own settings and its own step count.

    Each setting is a number or n numbers, and each member moves as it would under its own ``torch.optim.Adam``.
    Parameters that belong to no ensemble, such as a shared trunk, may be in any group whose settings are numbers.

    Schedulers need a single rate, so a group's ``"lr"`` starts as the largest member's and ``"lr_scale"`` holds
    each member's ratio to it. A rate given to a scheduler (``max_lr``, ``eta_min``) is thus the largest
    member's, and the others keep their proportions. A compiled step recompiles once when a schedule
    first changes the rate, and never if ``lr`` is a tensor with no axes.

    A parameter's state is ``exp_avg``, ``exp_avg_sq`` and ``step``, which is ``[n]`` and stays on the CPU.

    Args:
        params: The parameters, or groups of them, as for any torch optimiser.
        lr: The learning rate.
        betas: The decay rates of the two moments. Each of the pair is a number or n numbers.
        eps: Added to the denominator.
        weight_decay: The L2 penalty.
        decoupled_weight_decay: Shrink the weights directly, as ``AdamW`` does.

    >>> from alf_lite import make_parallel
    >>> optimizer = Adam(make_parallel(torch.nn.Linear(4, 1), 2).parameters(), lr=[0.5, 0.25])
    >>> optimizer.set_member_settings(1, lr=0.125)
    >>> optimizer.member_settings(1)
    {'lr': 0.125, 'betas': (0.9, 0.999), 'eps': 1e-08, 'weight_decay': 0.0}
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Setting = 1e-3,
        betas: tuple[Setting, Setting] = (0.9, 0.999),
        eps: Setting = 1e-8,
        weight_decay: Setting = 0.0,
        *,
        decoupled_weight_decay: bool = False,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"decoupled_weight_decay": decoupled_weight_decay})

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters with settings of their own."""
        super().add_param_group(dict(param_group))
        group = self.param_groups.pop()
        group.update(_checked(group, group["params"]))
        rate, group["lr_scale"] = group["lr"], 1.0
        if varies(rate):
            group["lr"] = rate.max().item() or 1.0
            group["lr_scale"] = rate / group["lr"]
        self.param_groups.append(group)
        # Made now, so that the first compiled step is the same graph as all the others.
        self.state.update({p: _fresh_state(p) for p in group["params"] if p.requires_grad})

    def member_settings(self, index: int, group: int | None = None) -> dict[str, Any]:
        """One member's current ``lr``, ``betas``, ``eps`` and ``weight_decay``, as floats.

        ``group`` is the position of a parameter group, and is needed only if there are several.
        """
        found = self._group(group)
        i = check_index(index, _size(found["params"]))
        lr, beta1, beta2, eps, decay = (float(value[i] if varies(value) else value) for value in _settings(found))
        return {"lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": decay}

    def set_member_settings(self, index: int, group: int | None = None, **settings: Any) -> None:
        """Change some of what ``member_settings`` returns. A scheduler goes on from the new rate."""
        found, old = self._group(group), self.member_settings(index, group)
        if not settings.keys() <= old.keys():
            raise TypeError(f"a member's settings are {', '.join(old)}; got {', '.join(settings.keys() - old.keys())}")
        new, n = _checked(old | settings, None), _size(found["params"])

        def put(values: Any, value: Any) -> Any:
            if not varies(values) and values == value:
                return values
            values = _on_host(values).expand(n).clone()
            values[check_index(index, n)] = value
            return values

        if "lr" in settings:
            if not found["lr"]:
                if "initial_lr" in found:
                    raise ValueError("the scheduler holds the rate at 0, so no member can have another until it rises")
                found.update(lr=1.0, lr_scale=0.0)
            found["lr_scale"] = put(found["lr_scale"], new["lr"] / float(found["lr"]))
        if "betas" in settings:
            found["betas"] = tuple(map(put, found["betas"], new["betas"]))
        found.update({name: put(found[name], new[name]) for name in ("eps", "weight_decay") if name in settings})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have gradients. ``closure`` computes them first, and returns the loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            work = [(group, _settings(group), *self._gather(group)) for group in self.param_groups]
            for group, settings, slots, steps in work:
                if slots:
                    torch._foreach_add_(steps, 1)
                    update(slots, steps, settings, group["decoupled_weight_decay"])
        return loss

    # Without this mark, a scheduler wraps step to set _opt_called, in a way that torch.compile cannot trace.
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]

    @property
    def _opt_called(self) -> bool:
        return any(state["step"].any() for state in self.state.values() if state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what ``state_dict`` returned. A checkpoint of another n or other shapes is refused."""
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=False):
            if "lr_scale" not in saved:
                raise ValueError("this checkpoint is not from alf_lite.optim.Adam, and has no step count per member")
            for key, parameter in zip(saved["params"], group["params"], strict=False):
                shape = state_dict["state"].get(key, {}).get("exp_avg", parameter).shape
                if shape != parameter.shape:
                    raise ValueError(f"parameter {key} is {list(parameter.shape)}, but {list(shape)} in the checkpoint")
        super().load_state_dict(state_dict)
        for state in self.state.values():
            state.update({name: value.clone() for name, value in state.items()})
            if state:
                state["step"] = state["step"].to("cpu", torch.int64)
        for group in self.param_groups:  # map_location moves the settings too
            group.update({name: _to_cpu(group[name]) for name in ("lr", "lr_scale", "eps", "weight_decay")})
            group["betas"] = tuple(map(_to_cpu, group["betas"]))

    def _group(self, position: int | None) -> Group:
        last = len(self.param_groups) - 1
        if position is None and last:
            raise ValueError(f"this optimiser has {last + 1} parameter groups; say which with group=")
        return self.param_groups[check_int("group", 0 if position is None else position, 0, last)]

    def _gather(self, group: Group) -> tuple[list[Slot], list[Tensor]]:
        slots: list[Slot] = []
        steps = []
        for p in group["params"]:
            grad = p.grad
            if grad is None:
                continue
            if grad.is_sparse:
                raise ValueError(f"Adam needs dense gradients, but a parameter {list(p.shape)} has a sparse one")
            state = self.state[p]
            if not state:
                state.update(_fresh_state(p))
            if state["exp_avg"].dtype != p.dtype or state["exp_avg"].device != p.device:  # the module was moved
                state.update({name: state[name].to(p) for name in ("exp_avg", "exp_avg_sq")})
            slot = p, grad, state["exp_avg"], state["exp_avg_sq"]
            slots.append([torch.view_as_real(t) for t in slot] if p.is_complex() else slot)
            steps.append(state["step"])
        return slots, steps


def check_setting(name: str, value: Any, n: int | None, below: float | None = None) -> Any:
    """A number from 0 up as a float, or ``n`` of them as a tensor on the CPU. With ``n=None``, only a number."""
    values = value.tolist() if hasattr(value, "tolist") else value
    several = n is not None and isinstance(values, (list, tuple))
    for number in values if several else [values]:
        if isinstance(number, bool) or not isinstance(number, numbers.Real):
            raise TypeError(f"{name} must be a number{' or one for each member' * (n is not None)}, got {value!r}")
        if not (number >= 0 and (below is None or number < below)):  # type: ignore[operator]
            limit = "" if below is None else " and finite" if below == math.inf else f" and below {below}"
            raise ValueError(f"{name} must be at least 0{limit}, got {number}")
    if several and len(values) != n:
        raise ValueError(f"{name} has {len(values)} values for {n} members; give one number, or one for each member")
    return _on_host(values) if several else float(values)


def _checked(settings: Group, params: list[Tensor] | None) -> Group:
    def check(name: str, value: Any, below: float = math.inf) -> Any:
        several = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
        return check_setting(name, value, _size(params) if params and several else None, below)

    betas = settings["betas"]
    if not isinstance(betas, (list, tuple)) or len(betas) != 2:
        raise ValueError(f"betas must be (beta1, beta2), each a number or one for each member; got {betas!r}")
    found = {name: check(name, settings[name]) for name in ("lr", "eps", "weight_decay")}
    if isinstance(settings["lr"], Tensor) and not settings["lr"].ndim:
        found["lr"] = _on_host(found["lr"])
    return found | {"betas": (check("beta1", betas[0], 1), check("beta2", betas[1], 1))}


def _size(params: list[Tensor]) -> int:
    sizes = {p.shape[:1] for p in params}
    if len(sizes) != 1 or not params[0].ndim:
        raise ValueError(
            "settings for each member need parameters that are all [n, ...], but their first axes are "
            f"{sorted(map(list, sizes))}; put those that are not the ensemble's in a group of their own"
        )
    return len(params[0])


def _fresh_state(parameter: Tensor) -> dict[str, Tensor]:
    return {
        "step": torch.zeros(parameter.shape[:1], dtype=torch.int64, device="cpu"),
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
    }


def _on_host(value: Any) -> Tensor:
    return torch.as_tensor(value, dtype=torch.float64, device="cpu")


def _to_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value


def _settings(group: Group) -> list[Any]:
    """A group's lr, beta1, beta2, eps and weight decay, after whatever has been written into it."""
    values = [group["lr_scale"], *group["betas"], group["eps"], group["weight_decay"]]
    if varies(group["lr"]) or any(isinstance(value, (list, tuple)) for value in (group["lr"], *values)):
        raise TypeError("write only single numbers into a group; for one member, use set_member_settings(i, ...)")
    for value in values:
        if varies(value) and value.shape != group["params"][0].shape[:1]:
            raise ValueError(f"a group's setting has {len(value)} values for {_size(group['params'])} members")
    # The compiler keeps a changing rate symbolic only if it meets a tensor before it meets another number.
    scale = _on_host(values[0]) if torch.compiler.is_compiling() else values[0]
    return [scale * group["lr"], *values[1:]]
