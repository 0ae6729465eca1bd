"""What ``Adam`` works out once for a parameter group, and the guard that says when to work it out again."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor, nn

from alf_lite import _torch
from alf_lite.kernels.context import is_watched
from alf_lite.optim.resting import left_out, may_rest
from alf_lite.optim.settings import Group, RecordedGroup, Settings, place_settings, read_settings, widest_dtype
from alf_lite.optim.update import MOMENTS, FusedStep, Scaling, State, TritonStep, can_fuse, can_launch, portable_step

States: TypeAlias = defaultdict[Tensor, State]


class Batch:
    """Parameters of one device, dtype and first axis, which are updated together."""

    def __init__(self) -> None:
        self.params: list[Tensor] = []
        self.states: list[State] = []
        self.may_rest = False
        self.fused: FusedStep | None = None
        self.triton: TritonStep | None = None

    def step(self, group: Group, settings: Settings, scaling: Scaling) -> None:
        resting = self.may_rest
        if isinstance(group, RecordedGroup):  # a replay must be right whatever happens to the members later
            if not torch.compiler.is_compiling() and can_launch(self.params, self.states):
                return TritonStep(self.params, self.states, group)(group, settings, scaling, True)
            settings, resting = group.on_device(), type(self.params[0]) in (nn.Parameter, Tensor)
        if self.triton and not is_watched():
            return self.triton(group, settings, scaling, resting)
        if self.fused and resting:  # this is on the CPU, where it costs little to look
            resting = any(left_out(p.grad).any() for p in self.params if p.grad is not None)
        if self.fused and not resting:
            self.fused(group, settings, scaling)
        else:
            portable_step(self.params, self.states, group, settings, scaling, resting)


class Plan:
    """The batches of one group, which are kept for as long as nothing that they depend on changes."""

    def __init__(self, group: Group, states: States) -> None:
        self._key: list[object] | None = None
        self._batches: list[Batch] = []
        self._check: Callable[..., bool] = lambda *_: False
        self._facts: list[object] = []
        # For each parameter: its count, and the version at which all members had the same. A GPU is not asked again.
        self._aligned: dict[Tensor, tuple[Tensor, int | None]] = {}
        self._spare = torch.empty(0, device="cpu")
        self._place(group)
        # The state is made now, so that the first compiled or captured step is the same as all the others.
        for p in group["params"]:
            if states.get(p):
                step = states[p]["step"]
                aligned = type(step) is Tensor and not step.is_meta and not _changes(step)
                step = self._state_of(p, group, states)["step"]
                self._aligned.update({p: (step, _torch.write_count(step))} if aligned else {})
            elif p.requires_grad:
                self._state_of(p, group, states)

    def prepare(self, groups: list[Group], position: int, states: States) -> tuple[list[Batch], Settings]:
        """The batches and settings for the next step of ``groups[position]``. Any error is raised here."""
        group = groups[position]
        settings = read_settings(group)
        if torch.compiler.is_compiling() or isinstance(group, RecordedGroup) or not group["params"]:
            return self._sort(group, states), settings
        if _is_recorded(group["params"][0]):
            batches = self._sort(group, states)
            groups[position] = RecordedGroup(group, self._spare)
            self._key, self._spare = None, self._spare[:0]
            return batches, settings
        key, tensors = _fingerprint(group, settings, states)
        if key is None or key != self._key or not self._are_unchanged(tensors):
            self._key, self._batches = None, []
            with torch.inference_mode(False), torch.no_grad():
                self._place(group)
                self._batches, settings = self._sort(group, states), read_settings(group)
                for batch in self._batches if key is not None else ():
                    self._fuse(batch, group, settings)
            self._key, tensors = _fingerprint(group, settings, states)
            self._check, self._facts = _torch.tensor_check(tensors), list(map(_facts_of, tensors if key else ()))
        return self._batches, settings

    def _are_unchanged(self, tensors: list[Tensor]) -> bool:
        return self._check(*tensors) or list(map(_facts_of, tensors)) == self._facts

    def _place(self, group: Group) -> None:
        """Keep the group's settings beside its parameters."""
        if params := group["params"]:
            place_settings(group)
            first_axis, device = params[0].shape[:1], params[0].device
            shape = len(Settings._fields), *(first_axis if all(p.shape[:1] == first_axis for p in params) else ())
            if self._spare.shape != shape or self._spare.device != device:
                self._spare = torch.full(shape, math.nan, dtype=widest_dtype(device), device=device)

    def _sort(self, group: Group, states: States) -> list[Batch]:
        batches: dict[object, Batch] = {}
        for p in group["params"]:
            if p.grad is None or not p.numel():
                continue
            if p.grad.is_sparse:
                raise ValueError(f"Adam needs dense gradients, but a parameter {list(p.shape)} has a sparse one")
            state = self._state_of(p, group, states)
            if any(t.shape != p.shape or t.device != p.device for t in (p.grad, state["exp_avg"], state["exp_avg_sq"])):
                raise ValueError(
                    f"a parameter is now {list(p.shape)} on {p.device}, unlike its gradient or its state in Adam; "
                    "clear the gradients and build a new optimiser"
                )
            kind = p.device, p.dtype, tuple(p.shape[:1]), hasattr(p, "device_mesh")
            if kind not in batches:
                batches[kind] = Batch()
            batches[kind].params.append(p)
            batches[kind].states.append(state)
            batches[kind].may_rest = batches[kind].may_rest or may_rest(p)
        return list(batches.values())

    def _state_of(self, p: Tensor, group: Group, states: States) -> State:
        """A parameter's state, made if it has none, and converted if the module was."""
        state = states[p]
        for name in ("step", *MOMENTS[: 2 + bool(group["amsgrad"])]):
            old, dtype = state.get(name), torch.float32 if name == "step" else p.dtype
            if old is None or old.dtype != dtype or old.device != p.device:
                if not torch.compiler.is_compiling() and p.is_cuda and torch.cuda.is_current_stream_capturing():
                    raise RuntimeError("every replay would make Adam's state anew; take one step before the capture")
                if old is not None:
                    state[name] = old.to(p.device, dtype)
                elif name != "step":
                    state[name] = torch.zeros_like(p)
                else:
                    state[name] = torch.zeros(p.shape[:1], dtype=dtype, device=p.device)
                    if not torch.compiler.is_compiling():
                        self._aligned[p] = state[name], _torch.write_count(state[name])
                _torch.keep_address(state[name])
        if state["step"].shape != p.shape[:1]:
            raise ValueError(f"Adam has step counts {list(state['step'].shape)} for a parameter {list(p.shape)}")
        return state

    def _fuse(self, batch: Batch, group: Group, settings: Settings) -> None:
        if can_launch(batch.params, batch.states):
            batch.triton = TritonStep(batch.params, batch.states, group)
            return
        if batch.may_rest and not batch.params[0].is_cpu:
            return
        cuts: set[int] = set()
        for p, state in zip(batch.params, batch.states, strict=True):
            step, (known, version) = state["step"], self._aligned.get(p, (None, None))
            if step.is_cpu:
                cuts.update(_changes(step))
            elif known is not step or version != _torch.write_count(step):
                cuts.update(range(1, step.numel()))
        if can_fuse(batch.params, batch.states, settings, sorted(cuts)):
            batch.fused = FusedStep(batch.params, batch.states, group, sorted(cuts))


def _changes(counts: Tensor) -> list[int]:
    """The members whose count is not that of the member before them."""
    values = counts.flatten().tolist()
    return [i for i in range(1, len(values)) if values[i] != values[i - 1]]


def _is_recorded(parameter: Tensor) -> bool:
    """Whether the operators may be replayed later, without the Python around them."""
    if parameter.is_cuda:
        return torch.cuda.is_current_stream_capturing()
    # On the CPU a plan reads the counts, and a dispatch mode would record only what followed from them.
    return parameter.is_cpu and _torch.dispatch_mode_count() > 0


def _facts_of(tensor: Tensor) -> object:
    return type(tensor), tensor.dtype, tensor.shape, tensor.is_contiguous()


def _fingerprint(group: Group, settings: Settings, states: States) -> tuple[list[object] | None, list[Tensor]]:
    """All that a plan depends on: a key, or None if that cannot be read, and tensors whose ``_facts_of`` count too.

    A plan keeps these objects and addresses in use.
    """
    key: list[object] = [group["amsgrad"], *map(type, settings)]
    tensors: list[Tensor] = []
    scale = settings.lr_scale
    if has_rates := isinstance(scale, Tensor):
        key += id(scale), _torch.write_count(scale), *[isinstance(v, Tensor) or not v for v in settings[-2:]]
    for p in group["params"]:
        grad = p.grad
        if grad is None:
            continue
        if type(p) not in (nn.Parameter, Tensor) or grad.is_sparse:
            return None, []
        state = states[p]
        tensors += p, grad
        key += id(p), p.data_ptr(), may_rest(p), *map(Tensor.data_ptr, state.values())
        # With a rate for each member, the plan holds the last move, which is NaN for as long as a moment is.
        for tensor in state.values() if has_rates or "step" not in state else (state["step"],):
            if (version := _torch.write_count(tensor)) is None:
                return None, []
            key.append(version)
    return key, tensors
