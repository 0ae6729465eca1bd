"""Any optimiser, once for each member."""

import copy
import inspect
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from alf_lite.core.graph import rebuild, without_axis
from alf_lite.core.record import check_stacked, describe, shape_of
from alf_lite.core.stacking import as_ensemble
from alf_lite.optim.resting import clear_gradient, left_out, may_rest
from alf_lite.optim.settings import Group, Loss


class Member:
    """One member's optimisers, and the views of the ensemble's weights that they train."""

    def __init__(self, ensemble: nn.Module, index: int, build: Callable[[nn.Module], Any]) -> None:
        views: dict[Tensor, Tensor] = {}

        def view(tensor: Tensor) -> Tensor:
            row = tensor.detach()[index].requires_grad_(tensor.requires_grad)
            views[tensor] = nn.Parameter(row, row.requires_grad) if isinstance(tensor, nn.Parameter) else row
            return views[tensor]

        built = build(rebuild(ensemble, view, without_axis(index))[ensemble])
        self.optimizers: list[Optimizer] = list(built) if isinstance(built, (list, tuple)) else [built]
        if not self.optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in self.optimizers):
            raise TypeError(f"the function must return a torch optimiser or a list of them, got {describe(built)}")
        trained = {p for group in self.groups for p in group["params"]}
        if not trained <= set(views.values()):
            raise ValueError(
                "a member's optimiser may hold only parameters of the member that the function is given; "
                "train any others with an optimiser of their own"
            )
        self.views = {tensor: row for tensor, row in views.items() if row in trained}
        # What a reset goes back to.
        self.first_state = {p: copy.deepcopy(state) for o in self.optimizers for p, state in o.state.items()}
        self.first_groups = [{k: copy.deepcopy(v) for k, v in group.items() if k != "params"} for group in self.groups]
        # The entries of a group that a step writes, such as Prodigy's. They are state, where the rest are settings.
        self.progress: set[str] = set()

    @property
    def groups(self) -> list[Group]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _layout(self) -> list[object]:
        """Which kind of optimiser trains which of the ensemble's tensors."""
        ids = {row: id(tensor) for tensor, row in self.views.items()}
        return [(type(o), [ids[p] for p in group["params"]]) for o in self.optimizers for group in o.param_groups]

    def take_state(self, source: "Member | None", ensemble: nn.Module) -> None:
        """For the weights of ``ensemble``, copy the state of ``source``, or with None go back to the first state."""
        if source and source._layout() != self._layout():
            source = None
        tensors = {*ensemble.parameters(), *ensemble.buffers()}
        rows = {row: tensor for tensor, row in self.views.items() if tensor in tensors}
        for position, optimizer in enumerate(self.optimizers):
            for p in {p for group in optimizer.param_groups for p in group["params"] if p in rows}:
                if source is None:
                    optimizer.state[p] = copy.deepcopy(self.first_state.get(p, {}))
                else:
                    optimizer.state[p] = copy.deepcopy(source.optimizers[position].state.get(source.views[rows[p]], {}))
        progress = self.progress | (source.progress if source else set())
        for group, other in zip(self.groups, source.groups if source else self.first_groups, strict=True):
            for name in progress if all(p in rows for p in group["params"]) else ():
                if name in other:
                    group[name] = copy.deepcopy(other[name])
                else:
                    group.pop(name, None)
        self.progress = progress


class States(MutableMapping[Tensor, Any]):
    """The ``state`` of several optimisers as one mapping, whose changes reach them."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self.homes = {p: o.state for o in optimizers for group in o.param_groups for p in group["params"]}

    def __getitem__(self, parameter: Tensor) -> Any:
        return self.homes[parameter][parameter]

    def __setitem__(self, parameter: Tensor, state: Any) -> None:
        self.homes[parameter][parameter] = state

    def __delitem__(self, parameter: Tensor) -> None:
        del self.homes[parameter][parameter]

    def __contains__(self, parameter: Any) -> bool:
        return parameter in self.homes.get(parameter, ())

    def __iter__(self) -> Iterator[Tensor]:
        return (parameter for parameter, home in self.homes.items() if parameter in home)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class PerMember(Optimizer):
    """A separate optimiser of any kind for each member, behind the interface of one.

    Optimisers that take norms or products over a whole tensor, such as Muon and Adafactor, would couple the members
    of a stacked one. Here each sees its own member, with the plain shapes and classes, and writes straight into the
    ensemble. A member that ``call_members`` or ``route`` left out has no gradient. A step takes n times as long as
    a plain module's, so prefer ``Adam`` where that will do.

    ``param_groups`` has every member's groups in turn, so one scheduler serves them all. ``copy_member`` and
    ``reset_members`` carry the state and leave the settings. Between unlike optimisers, a copy starts afresh.

    Args:
        ensemble: The ensemble to train.
        build: Called on each member in turn. It returns an optimiser of that member's parameters, or a list of them.

    >>> from alf_lite import make_parallel
    >>> ensemble = make_parallel(nn.Linear(4, 2), 3)
    >>> optimizer = PerMember(ensemble, lambda member: torch.optim.Adafactor(member.parameters()))
    >>> optimizer.optimizers(2)[0].param_groups[0]["params"][0].shape
    torch.Size([2, 4])
    """

    members: list[Member]

    def __init__(self, ensemble: nn.Module, build: Callable[[Any], Optimizer | Sequence[Optimizer]]) -> None:
        ensemble = as_ensemble(ensemble)
        if not callable(build) or isinstance(build, type):
            raise TypeError(
                f"build must be a function such as lambda member: SGD(member.parameters()), got {describe(build)}"
            )
        n = shape_of(ensemble)[0]
        for path, parameter in ensemble.named_parameters():
            check_stacked(path, parameter, n)
            if hasattr(parameter, "device_mesh"):  # a write to one slice of a DTensor is silently lost
                raise ValueError(f"{path!r} is sharded over processes; use optim.Adam or an elementwise optimiser")
        self.__setstate__({"members": [Member(ensemble, i, build) for i in range(n)]})

    def __getstate__(self) -> dict[str, Any]:
        return {"members": self.members}

    def __setstate__(self, state: dict[str, Any]) -> None:
        first, *others = [optimizer.defaults for member in state["members"] for optimizer in member.optimizers]
        shared = {name: value for name, value in first.items() if all(name in other for other in others)}
        super().__setstate__({**state, "defaults": shared})
        self._stacked = list(dict.fromkeys(tensor for member in self.members for tensor in member.views))
        self._shared_grads: dict[Tensor, Tensor | None] = {}

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        """Every member's groups, in turn."""
        for tensor in self._stacked:  # a GradScaler looks for the gradients here
            if self._shared_grads.get(tensor, tensor) is not tensor.grad:
                self._refresh(tensor, resting=False)
        return [group for member in self.members for group in member.groups]

    @property
    def state(self) -> States:  # type: ignore[override]
        """The state of every member's parameters."""
        return States([optimizer for member in self.members for optimizer in member.optimizers])

    def optimizers(self, index: int) -> list[Optimizer]:
        """What ``build`` returned for one member, as a list. Change that member's settings here."""
        return self.members[index].optimizers

    def add_param_group(self, param_group: Group) -> None:
        """Refused: the groups are those that ``build`` made."""
        raise TypeError("PerMember's groups are those that its function made; build a new one with the parameters")

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Step every member's optimisers.

        ``closure`` computes the ensemble's gradients, and returns the ``[n]`` losses or their sum. It is called once,
        and again whenever an optimiser that cannot do without one, such as ``LBFGS``, asks.
        """
        return torch.compiler.disable(self._step)(closure)  # the compiler cannot follow writes through so many views

    def _step(self, closure: Callable[[], Loss] | None) -> Loss | None:
        def evaluate(index: int | None = None) -> Any:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            for tensor in self._stacked:
                self._refresh(tensor, resting=may_rest(tensor))
            return loss[index] if index is not None and isinstance(loss, Tensor) and loss.ndim else loss

        loss = evaluate()
        for index, member in enumerate(self.members):
            before = [dict(group) for group in member.groups]
            for optimizer in member.optimizers:
                if closure is not None and _needs_closure(optimizer):
                    optimizer.step(lambda index=index: evaluate(index))  # type: ignore[misc]
                else:
                    optimizer.step()
            for old, group in zip(before, member.groups, strict=False):
                member.progress.update(name for name, value in group.items() if value is not old.get(name))
        torch.autograd.graph.increment_version(self._stacked)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the ensemble's gradients."""
        for tensor in self._stacked:
            clear_gradient(tensor, set_to_none)
            self._refresh(tensor, resting=False)

    def state_dict(self) -> StateDict:
        """``{"members": [...]}``, with a list of its optimisers' ``state_dict`` for each member."""
        members = [[optimizer.state_dict() for optimizer in member.optimizers] for member in self.members]
        return {"members": members, "progress": [sorted(member.progress) for member in self.members]}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load what ``state_dict`` returned. A checkpoint with other numbers of members or parameters is refused."""
        if "members" not in state_dict:
            raise ValueError("this checkpoint is not from alf_lite.optim.PerMember, and has no state for each member")
        theirs, ours = (_sizes(saved["members"]) for saved in (state_dict, self.state_dict()))
        if len(theirs) != len(ours):
            raise ValueError(f"the checkpoint has {len(theirs)} members, and this optimiser {len(ours)}")
        if theirs != ours:
            raise ValueError("the checkpoint's optimisers have other parameter groups; build them in the same way")
        for tensor in self._stacked:  # the state follows the device and dtype of the views
            self._refresh(tensor, resting=False)
        for member, own, progress in zip(self.members, state_dict["members"], state_dict["progress"], strict=True):
            member.progress = set(progress)
            for optimizer, saved in zip(member.optimizers, own, strict=True):
                optimizer.load_state_dict(copy.deepcopy(saved))

    def _refresh(self, tensor: Tensor, resting: bool) -> None:
        """Point the members' views at the present memory of ``tensor``, and at their rows of its gradient."""
        grad, n = tensor.grad, len(self.members)
        grads: list[Tensor | None] = [None] * n if grad is None else list(grad.detach())
        if resting and grad is not None and grad.numel():
            grads = [None if rests else own for own, rests in zip(grads, left_out(grad).tolist(), strict=True)]
        for member, row, own in zip(self.members, tensor.detach(), grads, strict=True):
            if (view := member.views.get(tensor)) is not None:
                if view.data_ptr() != row.data_ptr() or view.dtype != row.dtype or view.stride() != row.stride():
                    view.grad, view.data = None, row
                view.grad = own
        self._shared_grads[tensor] = tensor if resting else grad


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _sizes(members: list[list[StateDict]]) -> list[object]:
    return [[[len(group["params"]) for group in saved["param_groups"]] for saved in own] for own in members]
