"""Settings that are one number for all members or one for each, and how a parameter group holds them."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from alf_lite.errors import as_python

Setting: TypeAlias = float | Sequence[float] | Tensor
"""One number for all members, or one for each."""
Value: TypeAlias = float | Tensor
"""A setting that has been checked."""
Group: TypeAlias = dict[str, Any]
"""A parameter group, as torch defines it."""
Loss = TypeVar("Loss")


class Settings(NamedTuple):
    """The numbers in a group of ``Adam``. A tensor is ``[n]``, except for ``lr``, which has no axes."""

    lr: Value
    lr_scale: Value
    beta1: Value
    beta2: Value
    eps: Value
    weight_decay: Value

    def entries(self) -> Group:
        """These settings under the keys of a group."""
        named = self._asdict()
        return {"betas": (named.pop("beta1"), named.pop("beta2")), **named}


def read_settings(group: Group) -> Settings:
    """A group's settings, after whatever has been written into it."""
    beta1, beta2 = group["betas"]
    found = Settings(group["lr"], group["lr_scale"], beta1, beta2, group["eps"], group["weight_decay"])
    for position, value in enumerate(found):
        if type(value) is float:
            continue
        if isinstance(value, (list, tuple)) or (varies(value) and not position):
            raise TypeError("write only single numbers into a group; for one member, use set_member_settings(i, ...)")
        if isinstance(value, Tensor) and value.ndim and value.shape != (count_members(group["params"]),):
            raise ValueError(f"a group's setting has {len(value)} values for {count_members(group['params'])} members")
    return found


def varies(setting: object) -> bool:
    """Whether a setting has a value for each member."""
    return isinstance(setting, Tensor) and setting.ndim > 0


def of_member(setting: Value, index: int) -> float:
    """One member's value of a setting."""
    return float(setting[index] if isinstance(setting, Tensor) and setting.ndim else setting)


def check_number(name: str, value: object, below: float | None = None, kinds: str = "a number") -> float:
    """A number from 0 up, as a float."""
    number = as_python(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be {kinds}, got {value!r}")
    if not (float(number) >= 0 and (below is None or float(number) < below)):
        limit = "" if below is None else " and finite" if below == math.inf else f" and below {below}"
        raise ValueError(f"{name} must be at least 0{limit}, got {number}")
    return float(number)


def check_setting(name: str, value: object, params: Sequence[Tensor], below: float | None = None) -> Value:
    """A number from 0 up as a float, or one for each member of ``params`` as a tensor on the CPU."""
    values = as_python(value)
    if not isinstance(values, (list, tuple)):
        return check_number(name, values, below)
    checked = [check_number(name, number, below, "a number or one for each member") for number in values]
    n = count_members(params)
    if len(checked) != n:
        raise ValueError(f"{name} has {len(checked)} values for {n} members; give one number, or one for each member")
    return torch.tensor(checked, dtype=torch.float64, device="cpu")


def count_members(params: Sequence[Tensor]) -> int:
    """The length of the first axis that all these parameters have."""
    sizes = {p.shape[:1] for p in params}
    if len(sizes) != 1 or not params[0].ndim:
        raise ValueError(
            "the parameters must be all [n, ...], but their first axes are "
            f"{sorted(map(list, sizes))}; keep those that are not the ensemble's in a group of their own"
        )
    return params[0].shape[0]


def widest_dtype(device: torch.device) -> torch.dtype:
    """The most precise dtype that a device has."""
    return torch.float32 if device.type == "mps" else torch.float64


def upload(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """``tensor`` on ``device``, without waiting for it where that is safe."""
    # CUDA has read ordinary host memory by the time that the call returns. MPS reads it later, when it may be freed.
    return tensor.to(device, dtype, non_blocking=device.type in ("cuda", "meta"))


def place_settings(group: Group) -> None:
    """Move the settings that are tensors to the device of the group's parameters."""
    settings, device = read_settings(group), group["params"][0].device
    if any(isinstance(value, Tensor) and value.device != device for value in settings):
        moved = (upload(v, device, widest_dtype(device)) if isinstance(v, Tensor) else v for v in settings)
        group.update(Settings(*moved).entries())


class RecordedGroup(Group):
    """A group whose step has been recorded, as in a CUDA graph. What is written into it reaches the replays.

    A replay runs no Python, so it reads each setting from a tensor. Those for the plain numbers are rows of
    ``spare``, which was filled with NaN beforehand, as filling it now would be part of every replay. NaN stands
    for the number that the group had at this moment.
    """

    def __init__(self, group: Group, spare: Tensor) -> None:
        super().__init__(group)
        self.recorded = read_settings(group)
        rows = spare[0].flatten()[0], *spare[1:]
        self.tensors = [v if isinstance(v, Tensor) else row for v, row in zip(self.recorded, rows, strict=True)]

    def on_device(self) -> Settings:
        """The settings as tensors."""
        pairs = zip(self.recorded, self.tensors, strict=True)
        return Settings(*(tensor if isinstance(v, Tensor) else tensor.nan_to_num(v) for v, tensor in pairs))

    def __setitem__(self, name: str, value: object) -> None:
        self.update({name: value})

    def __ior__(self, other: Any) -> "RecordedGroup":  # type: ignore[misc, override]
        self.update(other)
        return self

    def update(self, *args: Any, **kwargs: Any) -> None:
        group, kept = {**self, **dict(*args, **kwargs)}, []
        for old, new, tensor in zip(read_settings(self), read_settings(group), self.tensors, strict=True):
            if isinstance(new, Tensor):  # the group then holds what the replays read, so it can be edited in place
                new = new if new is tensor else tensor.copy_(new)
            elif new is not old:
                tensor.fill_(new)
            kept.append(new)
        super().update(group | Settings(*kept).entries())

    def __reduce__(self) -> tuple[type, tuple[Group]]:
        return dict, (dict(self),)
