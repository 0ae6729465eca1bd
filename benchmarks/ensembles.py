"""Times one workload on every contender, after checking that they agree."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import blas, contenders, peers, timing
from benchmarks.jax_peer import JaxPeer
from benchmarks.workloads import Workload


@dataclass
class Result:
    workload: Workload
    seconds: dict[str, dict[str, float]] = field(default_factory=dict)
    """By timing, then by contender. Ours go by the names of their interfaces."""
    absent: dict[str, str] = field(default_factory=dict)
    """Why each peer that has no time has none."""
    memory: float | None = None
    """Our peak in the last timing before the update, over that of the peer written by hand."""

    def fastest_peer(self, timing: str, among: str = "PyTorch") -> str:
        """The fastest of the PyTorch peers.

        Those with oneDNN switched on count only among ``"good BLAS"``, and ``"eager"`` leaves out CUDA graphs and
        ``torch.compile``.
        """
        seconds = self.seconds[timing]
        names = [name for name in seconds if name.split(",")[0] not in ("JAX", *self.workload.interfaces)]
        excluded = {"PyTorch": (blas.SUFFIX,), "good BLAS": (), "eager": (blas.SUFFIX, peers.GRAPH, "compiled")}[among]
        return min((name for name in names if not name.endswith(excluded)), key=seconds.__getitem__)

    def ratio(self, timing: str, peer: str = "PyTorch", interface: str | None = None) -> float | None:
        """How many times as fast as ``peer`` we are. That may be one of the sets that ``fastest_peer`` takes."""
        seconds, first = self.seconds.get(timing, {}), self.workload.interfaces[0]
        if seconds and peer in ("PyTorch", "good BLAS", "eager"):
            peer = self.fastest_peer(timing, peer)
        ours = first + interface if interface == peers.GRAPH else interface or first
        return seconds[peer] / seconds[ours] if peer in seconds and ours in seconds else None

    def share_of_limit(self, rate: float) -> float | None:
        """The time that the products of the forward and backward passes need at ``rate``, over ours."""
        workload = self.workload
        total, first = workload.family.products()
        backward = "forward and backward" in self.seconds
        if not total or workload.diversity or workload.autocast:
            return None
        products = (3 * total - first if backward else total) * workload.n * workload.batch
        seconds = self.seconds["forward and backward" if backward else "forward"][workload.interfaces[0]]
        return products * max(workload.family.steps, 1) / rate / seconds


def prepare(workload: Workload, device: torch.device) -> tuple[list[nn.Module], list[Tensor]]:
    """The plain members and the input."""
    torch.manual_seed(0)
    family = workload.family
    members = [family.member().to(device, workload.dtype) for _ in range(workload.n)]
    leading = [*[workload.n] * (not workload.shared), *[family.steps] * bool(family.steps), workload.batch]
    x = torch.randn(*leading, *family.shape, device=device, dtype=workload.dtype)
    sizes = [x.shape[-1] - workload.actions, workload.actions]
    return members, [part.contiguous() for part in x.split(sizes, -1)] if workload.actions else [x]


def measure(workload: Workload, device: torch.device, rounds: int, compiled: int, switch: bool = False) -> Result:
    """Time ``workload``, with ``switch`` also on the peers' better BLAS. A wrong result from anyone is an error."""
    torch.compiler.reset()
    members, inputs = prepare(workload, device)
    result = Result(workload)
    builders = peers.builders(workload, members, inputs, compiled)
    if workload.family.in_jax and not workload.autocast:
        builders["JAX"] = lambda: JaxPeer(workload, members, inputs)
    builders |= {
        name: functools.partial(contenders.ours, name, workload, members, inputs) for name in workload.interfaces
    }
    if device.type == "cuda":
        builders[workload.interfaces[0] + peers.GRAPH] = lambda: peers.Graphed(builders[workload.interfaces[0]]())
    entries: dict[str, Any] = {}
    found = {}
    for name, build in builders.items():
        if name.split(",")[0] in result.absent:
            continue
        try:
            timing.begin_step(device)
            entry = build()
            found[name], entries[name] = entry.results(), entry
        except (ModuleNotFoundError, RuntimeError) as error:
            if name in workload.interfaces:
                raise
            result.absent[name] = brief(error)
    # cuDNN's convolutions and recurrences round to TF32 by default.
    tolerance = 0.05 if workload.autocast else 0.02 if device.type == "cuda" else 2e-3
    for name, (output, gradient) in found.items():
        _check(f"{name} on {workload.name}", output, gradient, *found["loop"], tolerance)
    for name in workload.timings:
        calls = {who: contenders.method(entry, name) for who, entry in entries.items()}
        rivals = [who for who in calls if who not in ("JAX", *workload.interfaces)]
        if switch:
            calls |= {who + blas.SUFFIX: functools.partial(blas.on_onednn, calls[who]) for who in rivals}
        result.seconds[name] = timing.race(calls, device, rounds)
    if "by hand" in entries:
        pair = entries[workload.interfaces[0]], entries["by hand"]
        for weight in (*pair[0].weights, *pair[1].weights):
            weight.grad = None
        name = "forward and backward" if len(workload.timings) > 1 else "forward"
        mine, theirs = (timing.peak_memory(contenders.method(entry, name), device) for entry in pair)
        result.memory = mine / theirs
    return result


def brief(error: Exception) -> str:
    """Why something did not run, in a few words."""
    if isinstance(error, ModuleNotFoundError):
        return f"missing ({error.name} is not installed)"
    return "fails: " + (str(error).strip() or repr(error)).splitlines()[0].split(". ")[0][:100]


def _check(who: str, output: Tensor, gradient: float, wanted: Tensor, wanted_gradient: float, tolerance: float) -> None:
    error = float((output.reshape(wanted.shape) - wanted).abs().max() / wanted.abs().max())
    if not (error <= tolerance and math.isclose(gradient, wanted_gradient, rel_tol=tolerance)):
        raise RuntimeError(
            f"{who} disagrees with the loop: outputs by {error:.1e}; gradient sizes {gradient} and {wanted_gradient}"
        )
