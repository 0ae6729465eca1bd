"""What predicts speed on a GPU, measured without one: the host's time for each call, and the number of operators.

At the sizes of reinforcement learning a GPU waits for the host. Tiny float64 tensors take the portable path, as
a GPU's do, and leave nothing to time but Python and dispatch. The meta device takes the GPU's path.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import contenders, fused_cells, peers, timing
from benchmarks.ensembles import prepare
from benchmarks.families import MLP, Recurrence
from benchmarks.workloads import TIMINGS, Workload

HEADER = ["Workload", "Contender", "Operators", "Host µs", "Compared with", "Time over that"]

_CRITIC = Workload("REDQ", "host", 10, 4, MLP((5, 8, 8, 1)), actions=2, targets=2, dtype=torch.float64)
_LSTM = Workload("LSTM, 32 steps", "host", 3, 2, Recurrence("LSTM", 2, 4), dtype=torch.float64)
_GRU = dataclasses.replace(_LSTM, name="GRU, 32 steps", family=Recurrence("GRU", 2, 4))
# Each of our interfaces, with the peer that it is held against.
_ROWS = [
    (_CRITIC, {"network": "by hand", "hand-written": "vmap"}),
    (_LSTM, {"network": "by hand"}),
    (_GRU, {"network": "by hand"}),
]
_FREE = {"detach", "_unsafe_view", "empty", "empty_like", "new_empty", "empty_strided", "lift_fresh", "unsafe_split"}


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that compute on a device. Views, allocations and uploads do not."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = torch.utils._pytree.tree_leaves([args, result])
        on_device = any(isinstance(t, torch.Tensor) and t.is_meta for t in tensors)
        uploads = func is torch.ops.aten._to_copy.default and args[0].is_cpu
        self.count += on_device and not uploads and not func.is_view and func.overloadpacket.__name__ not in _FREE
        return result


def measure(device: torch.device, rounds: int) -> Iterator[list[str]]:
    """A row for each contender, whatever ``device`` is. Figures are for forward / forward and backward / update."""
    cpu, meta = torch.device("cpu"), torch.device("meta")
    for workload, pairs in _ROWS:
        entries = _contenders(workload, pairs, cpu)
        seconds = [
            timing.race({who: contenders.method(entry, name) for who, entry in entries.items()}, cpu, rounds)
            for name in TIMINGS
        ]
        for who, entry in _contenders(dataclasses.replace(workload, dtype=torch.float32), pairs, meta).items():
            peer = pairs.get(who)
            yield [
                workload.name,
                f"alf_lite, {who}" if peer else who,
                " / ".join(_operators(contenders.method(entry, name)) for name in TIMINGS),
                " / ".join(f"{1e6 * each[who]:.0f}" for each in seconds) if who in entries else "-",
                peer or "",
                " / ".join(f"{each[who] / each[peer]:.2f}" for each in seconds) if peer else "",
            ]


def _contenders(workload: Workload, pairs: dict[str, str], device: torch.device) -> dict[str, contenders.Contender]:
    members, inputs = prepare(workload, device)
    builders = peers.builders(workload, members, inputs, 0)
    found = {name: build() for name, build in builders.items() if name.split(",")[0] in pairs.values()}
    return found | {interface: contenders.ours(interface, workload, members, inputs) for interface in pairs}


def _operators(call: Callable[[], Any]) -> str:
    with fused_cells.stand_ins("Meta"):
        call()  # the first call plans, and makes the optimiser's state
        with OperatorCounter() as counter:
            call()
    return str(counter.count)
