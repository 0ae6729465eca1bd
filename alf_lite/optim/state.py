"""Carries the copy or the reset of a member through to an optimiser's state."""

import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from alf_lite.core.record import describe
from alf_lite.optim.per_member import PerMember
from alf_lite.optim.settings import Group

# The hook of each stock Adam in which a member has been reset.
_HOOKS: "weakref.WeakKeyDictionary[Optimizer, _FirstSteps]" = weakref.WeakKeyDictionary()


def check_optimizer(optimizer: object, ensemble: nn.Module) -> None:
    """Refuse what is neither None nor an optimiser that trains some of ``ensemble``."""
    if optimizer is None:
        return
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimiser, got {describe(optimizer)}")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("LBFGS keeps one history for all members, so one member's cannot be changed; use PerMember")
    if isinstance(optimizer, PerMember):
        trained = {tensor for member in optimizer.members for tensor in member.views}
    else:
        trained = {p for group in optimizer.param_groups for p in group["params"]}
    if trained.isdisjoint((*ensemble.parameters(), *ensemble.buffers())):
        raise ValueError("the optimiser has none of this ensemble's parameters; pass the one that trains it")


def copy_state(optimizer: Optimizer, ensemble: nn.Module, source: int, target: int) -> None:
    """Give member ``target`` the state of member ``source``. Doing it again changes nothing."""
    if isinstance(optimizer, PerMember):
        optimizer.members[target].take_state(optimizer.members[source], ensemble)
        return
    for _, parameter in _trained(optimizer, ensemble):
        for value in member_entries(optimizer, parameter).values():
            value[target] = value[source]
    if optimizer in _HOOKS:
        _HOOKS[optimizer].follow_copy(ensemble, source, target)


def reset_state(optimizer: Optimizer, ensemble: nn.Module, indices: list[int]) -> None:
    """Give these members, whose weights are new, a new optimiser's state. Doing it again changes nothing."""
    if isinstance(optimizer, PerMember):
        for index in indices:
            optimizer.members[index].take_state(None, ensemble)
        return
    for group, parameter in _trained(optimizer, ensemble):
        # Adagrad, Rprop and ASGD have the entries that do not start from zero.
        first = {"sum": group.get("initial_accumulator_value", 0), "step_size": group.get("lr", 0)}
        for name, value in member_entries(optimizer, parameter).items():
            value[indices] = parameter[indices] if name == "ax" else first.get(name, 0)
        if isinstance(optimizer, torch.optim.Adam) and optimizer.state.get(parameter):
            if optimizer not in _HOOKS:
                optimizer.register_step_post_hook(hook := _FirstSteps())
                _HOOKS[optimizer] = hook
            _HOOKS[optimizer].expect(parameter, optimizer.state[parameter], indices)


class _FirstSteps:
    """A hook that turns a stock Adam's first step after a reset into a fresh Adam's.

    The shared step count says that the moments hold a long history, when they hold one gradient. Left so,
    the step is up to 3.16 times too large, and the next ones more. The hook scales the moments to what that
    gradient would have left had it been seen at every step, and takes back the excess.
    """

    def __init__(self) -> None:
        # For each parameter: its first moment and step count at the reset, and the members that were reset.
        self.waiting: dict[Tensor, tuple[Tensor, float, set[int]]] = {}

    def expect(self, parameter: Tensor, state: dict[str, Tensor], indices: list[int]) -> None:
        if parameter not in self.waiting or self.waiting[parameter][0] is not state["exp_avg"]:
            self.waiting[parameter] = state["exp_avg"], float(state["step"]), set()
        self.waiting[parameter][2].update(indices)

    def follow_copy(self, ensemble: nn.Module, source: int, target: int) -> None:
        for parameter in self.waiting.keys() & set(ensemble.parameters()):
            members = self.waiting[parameter][2]
            (members.add if source in members else members.discard)(target)

    def __call__(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        for group in optimizer.param_groups if self.waiting else ():
            for parameter in self.waiting.keys() & set(group["params"]):
                state, (mean, step, members) = optimizer.state[parameter], self.waiting[parameter]
                if state.get("exp_avg") is not mean:  # a checkpoint was loaded meanwhile
                    del self.waiting[parameter]
                elif state["step"] != step:
                    del self.waiting[parameter]
                    _correct(parameter, state, group, sorted(members))


@torch.no_grad()
def _correct(parameter: Tensor, state: dict[str, Tensor], group: Group, members: list[int]) -> None:
    tensors = {"weight": parameter} | {name: value for name, value in state.items() if name != "step"}
    real = {name: torch.view_as_real(t) if t.is_complex() else t for name, t in tensors.items()}
    beta1, beta2 = map(float, group["betas"])
    seen1, seen2 = (1 - beta ** float(state["step"]) for beta in (beta1, beta2))

    def direction() -> Tensor:
        return real["exp_avg"][members] / seen1 / ((real["exp_avg_sq"][members] / seen2).sqrt() + group["eps"])

    taken = direction()
    for name in real.keys() - {"weight"}:
        real[name][members] *= seen1 / (1 - beta1) if name == "exp_avg" else seen2 / (1 - beta2)
    real["weight"][members] += group["lr"] * (taken - direction())


def _trained(optimizer: Optimizer, ensemble: nn.Module) -> Iterator[tuple[Group, Tensor]]:
    own = {*ensemble.parameters(), *ensemble.buffers()}
    return ((group, p) for group in optimizer.param_groups for p in group["params"] if p in own)


def member_entries(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """The entries of a parameter's state that have a row for each member."""
    state = optimizer.state.get(parameter, {})
    return {k: v for k, v in state.items() if isinstance(v, Tensor) and v.shape[:1] == parameter.shape[:1]}
