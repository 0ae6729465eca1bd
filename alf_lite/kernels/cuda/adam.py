"""Launches a step of Adam, in two kernels that read the counts and any settings from the device."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from alf_lite.errors import InputError
from alf_lite.kernels.cuda import launch
from alf_lite.kernels.cuda.launch import FLOATS, INTEGER
from alf_lite.kernels.memory import start_of


@dataclass(frozen=True)
class Plan:
    capacity: int = 16
    """The parameters that one launch takes."""
    block: int = 1024


_PLAN = Plan()
MOST_MEMBERS = 4096
"""Each has programs of its own. A longer first axis is that of something else, such as an embedding."""
_ENTRY = *[FLOATS] * 5, INTEGER


class Step:
    """A step for contiguous float32 parameters of one first axis, for as long as their memory stays where it is.

    Args:
        states: For each parameter its two moments, its largest second moment or None, and its counts.
    """

    def __init__(self, params: Sequence[Tensor], states: Sequence[Sequence[Tensor | None]]) -> None:
        self.device, self.n = params[0].get_device(), params[0].shape[:1].numel()
        entries = [
            (start_of(p, self.device), *[start_of(t, self.device) for t in state], p.numel() // self.n)
            for p, state in zip(params, states, strict=True)
        ]
        self.chunks, self.padding = [], (0,) * (-len(entries) % _PLAN.capacity)
        entries += [(0,) * len(_ENTRY)] * len(self.padding)
        for first in range(0, len(entries), _PLAN.capacity):
            own = entries[first : first + _PLAN.capacity]
            blocks = sum(-(-entry[-1] // _PLAN.block) for entry in own)
            self.chunks.append((first, tuple(own), blocks))
        self.count, self.move = kernels(self.device)

    def __call__(
        self,
        grads: Sequence[Tensor],
        addresses: tuple[int, ...],
        numbers: tuple[float, ...],
        scaling: Sequence[Tensor | None],
        resting: bool,
        maximize: bool,
        decoupled: bool,
    ) -> None:
        """The gradients must lie in memory as the parameters do.

        Each setting is read from float64 at its address, unless that is 0 or holds NaN; then it is its number.
        """
        device, n = self.device, self.n
        starts = *map(Tensor.data_ptr, grads), *self.padding
        if 0 in starts[: len(grads)]:
            raise InputError("the storage of a gradient has been freed")
        grad_scale, found_inf = start_of(scaling[0], device), start_of(scaling[1], device)
        factors = launch.empty(grads[0], min(len(grads), _PLAN.capacity) * n * 8)
        for first, own, blocks in self.chunks:
            common = own, starts[first : first + _PLAN.capacity], factors.data_ptr(), n
            self.count(
                min(len(grads) - first, _PLAN.capacity) * n, *common, addresses, numbers, found_inf, resting, decoupled
            )
            self.move(blocks * n, *common, blocks, grad_scale, maximize, decoupled)


def kernels(device: int) -> tuple[launch.Kernel, launch.Kernel]:
    common = {
        "tensors": (_ENTRY,) * _PLAN.capacity,
        "gradients": (FLOATS,) * _PLAN.capacity,
        "factors": FLOATS,
        "n": INTEGER,
    }
    settings = {"addresses": ("*fp64",) * 6, "numbers": ("fp64",) * 6}
    count = common | settings | {"found_inf": FLOATS, "resting": INTEGER, "decoupled": INTEGER}
    move = common | {"blocks": INTEGER, "grad_scale": FLOATS, "maximize": INTEGER, "decoupled": INTEGER}
    return (
        launch.compiled("adam_kernels.count", tuple(count.items()), _PLAN, 4, 1, device),
        launch.compiled("adam_kernels.move", tuple(move.items()), _PLAN, 4, 1, device),
    )
