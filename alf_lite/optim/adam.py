"""Adam with settings and a step count for each member."""

import math
from collections.abc import Callable
from typing import Any, TypedDict, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from alf_lite import _torch
from alf_lite.core.stacking import check_index
from alf_lite.errors import check_bool, check_int
from alf_lite.optim.plan import Plan
from alf_lite.optim.resting import clear_gradient
from alf_lite.optim.settings import (
    Group,
    Loss,
    RecordedGroup,
    Setting,
    Settings,
    Value,
    check_number,
    check_setting,
    count_members,
    of_member,
    read_settings,
    widest_dtype,
)
from alf_lite.optim.update import Scaling

_SWITCHES = ("amsgrad", "maximize", "decoupled_weight_decay")


class MemberSettings(TypedDict):
    """One member's settings."""

    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


class Adam(_torch.OptimizerProtocols, torch.optim.Optimizer):
    """Adam for parameters ``[n, ...]``, in which each member has its own settings and its own step count.

    Each setting is a number or n numbers, and each member moves as it would under its own ``torch.optim.Adam``.
    One that ``call_members`` or ``route`` left out rests. Parameters that belong to no ensemble, such as a shared
    trunk, may be in any group whose settings are numbers.

    Schedulers need a single rate, so a group's ``"lr"`` starts as the largest member's and ``"lr_scale"`` holds
    each member's ratio to it. A rate given to a scheduler (``max_lr``, ``eta_min``) is thus the largest
    member's, and the others keep their proportions. A compiled step recompiles once when a schedule
    first changes the rate, and never if ``lr`` is a tensor with no axes. The group holds a copy of that tensor.

    A step never waits for the device, even under a ``GradScaler``, and can be captured as a CUDA graph.

    Args:
        params: The parameters, or groups of them, as for any torch optimiser.
        lr: The learning rate.
        betas: The decay rates of the two moments. Each of the pair is a number or n numbers.
        eps: Added to the denominator.
        weight_decay: The L2 penalty.
        amsgrad: Divide by the largest second moment so far.
        maximize: Climb the gradient.
        decoupled_weight_decay: Shrink the weights directly, as ``AdamW`` does.
        foreach: Has no effect, as each step takes the fastest form that is right for it.
        fused: Likewise.
        capturable: Likewise.
        differentiable: Must be False.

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
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        if differentiable:
            raise ValueError("optim.Adam cannot be differentiated through; use torch.optim.Adam(differentiable=True)")
        self._plans: list[Plan] = []
        switches = dict(zip(_SWITCHES, (amsgrad, maximize, decoupled_weight_decay), strict=True))
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay} | switches)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters with settings of their own."""
        super().add_param_group(dict(param_group))
        group = self.param_groups.pop()
        group.update(_checked(group).entries())
        self.param_groups.append(group)
        self._plans.append(Plan(group, self.state))

    def member_settings(self, index: int, group: int | None = None) -> MemberSettings:
        """One member's current ``lr``, ``betas``, ``eps`` and ``weight_decay``, as floats.

        ``group`` is the position of a parameter group, and is needed only if there are several.
        """
        found = self._group(group)
        i = check_index(index, count_members(found["params"]))
        lr, scale, beta1, beta2, eps, decay = (of_member(value, i) for value in read_settings(found))
        return {"lr": lr * scale, "betas": (beta1, beta2), "eps": eps, "weight_decay": decay}

    def set_member_settings(
        self,
        index: int,
        group: int | None = None,
        *,
        lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float | None = None,
    ) -> None:
        """Change some of what ``member_settings`` returns. A scheduler goes on from the new rate."""
        found = self._group(group)
        n, settings = count_members(found["params"]), read_settings(found)
        i, device = check_index(index, n), found["params"][0].device
        given = zip(Settings._fields[1:], (lr, *_pair(betas), eps, weight_decay), strict=True)
        new = {name: check_number(name.removesuffix("_scale"), v, _limit(name)) for name, v in given if v is not None}
        if lr is not None:
            if not settings.lr:
                if "initial_lr" in found:
                    raise ValueError("the scheduler holds the rate at 0, so no member can have another until it rises")
                settings = settings._replace(lr=settings.lr + 1, lr_scale=0.0)
            new["lr_scale"] /= float(settings.lr)
        for name, number in new.items():
            old = getattr(settings, name)
            if isinstance(old, Tensor) or old != number:
                values = torch.ones(n, dtype=widest_dtype(device), device=device) * old
                values[i] = number
                settings = settings._replace(**{name: _keeping_address(old, values)})
        found.update(settings.entries())

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...
    @_torch.OptimizerProtocols.wrap_when_needed
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Update the parameters that have gradients. ``closure`` computes them first, and returns the loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = self.__dict__["param_groups"]  # the compiler fails on the attribute once it holds a RecordedGroup
        if len(groups) != len(self._plans):  # the list was edited directly
            self._plans = [Plan(group, self.state) for group in groups]
        scaling = Scaling(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        with torch.no_grad():
            # Every group is checked before any is updated.
            work = [plan.prepare(groups, position, self.state) for position, plan in enumerate(self._plans)]
            for group, (batches, settings) in zip(groups, work, strict=True):
                for batch in batches:
                    batch.step(group, settings, scaling)
        return loss

    _torch.OptimizerProtocols.leave_unwrapped(step)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients."""
        for group in self.param_groups:
            for parameter in group["params"]:
                clear_gradient(parameter, set_to_none)

    def state_dict(self) -> StateDict:
        """The settings, and each parameter's ``exp_avg``, ``exp_avg_sq`` and ``step``, which is ``[n]`` integers."""
        saved = super().state_dict()
        saved["state"] = {key: own and own | {"step": own["step"].long()} for key, own in saved["state"].items()}
        return saved

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load what ``state_dict`` returned. A checkpoint of another n or other shapes is refused."""
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=False):
            if "lr_scale" not in saved:
                raise ValueError("this checkpoint is not from alf_lite.optim.Adam, and has no step count per member")
            for key, parameter in zip(saved["params"], group["params"], strict=False):
                shape = state_dict["state"].get(key, {}).get("exp_avg", parameter).shape
                if shape != parameter.shape:
                    raise ValueError(f"parameter {key} is {list(parameter.shape)}, but {list(shape)} in the checkpoint")
        super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Loading a checkpoint ends here, as do copying and unpickling.
        old_groups, old_state = vars(self).get("param_groups", ()), vars(self).get("state", {})
        super().__setstate__(state)
        for own in self.state.values():
            own.update({name: _torch.keep_address(value.clone()) for name, value in own.items()})
        self.param_groups = [dict.fromkeys(_SWITCHES, False) | group for group in self.param_groups]
        self._plans = [Plan(group, self.state) for group in self.param_groups]
        for position, old in enumerate(old_groups):
            if isinstance(old, RecordedGroup):  # the replays go on using the tensors that were recorded
                old.update(self.param_groups[position])
                self.param_groups[position] = old
                for p in self.state.keys() & old_state.keys() & set(old["params"]):
                    own = self.state[p]
                    own.update({name: _keeping_address(old_state[p].get(name), value) for name, value in own.items()})

    def _group(self, position: int | None) -> Group:
        last = len(self.param_groups) - 1
        if position is None and last:
            raise ValueError(f"this optimiser has {last + 1} parameter groups; say which with group=")
        return self.param_groups[check_int("group", 0 if position is None else position, 0, last)]


def _checked(group: Group) -> Settings:
    """The settings that a new group was given, in the form that it holds them."""
    for name in _SWITCHES:
        group[name] = check_bool(name, group[name])
    given = group["lr"], *_pair(group["betas"]), group["eps"], group["weight_decay"]
    names = "lr", *Settings._fields[2:]
    lr, *others = (check_setting(name, v, group["params"], _limit(name)) for name, v in zip(names, given, strict=True))
    if isinstance(lr, Tensor):
        largest = lr.max().item() or 1.0
        return Settings(largest, lr / largest, *others)
    if isinstance(group["lr"], Tensor):
        lr = torch.tensor(lr, dtype=torch.float64, device="cpu")
    return Settings(lr, 1.0, *others)


def _pair(betas: object) -> tuple[object, object]:
    if betas is None:
        return None, None
    if not isinstance(betas, (list, tuple)) or len(betas) != 2:
        raise ValueError(f"betas must be (beta1, beta2), each a number or one for each member; got {betas!r}")
    return betas[0], betas[1]


def _limit(name: str) -> float:
    return 1 if name.startswith("beta") else math.inf


def _keeping_address(old: Value | None, new: Tensor) -> Tensor:
    """``new``, in the memory of ``old`` if it fits there, since a graph may be reading that."""
    return old.copy_(new) if isinstance(old, Tensor) and old.shape == new.shape else new
