"""Times one workload on every contender, after checking that they agree."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import contenders, timing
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

    def fastest_peer(self, timing: str) -> str:
        """The fastest of the PyTorch peers."""
        seconds = self.seconds[timing]
        return min(seconds.keys() - {"JAX", *self.workload.interfaces}, key=seconds.__getitem__)

    def ratio(self, timing: str, peer: str | None = None, interface: str | None = None) -> float | None:
        """How many times as fast as ``peer`` we are. The default is the fastest PyTorch peer."""
        seconds = self.seconds.get(timing, {})
        if not seconds or (peer and peer not in seconds):
            return None
        return seconds[peer or self.fastest_peer(timing)] / seconds[interface or self.workload.interfaces[0]]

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


def measure(workload: Workload, device: torch.device, rounds: int, compiled: bool) -> Result:
    """Time ``workload``. A wrong result from any contender stops the run."""
    torch.compiler.reset()
    members, inputs = prepare(workload, device)
    result = Result(workload)
    builders = contenders.peers(workload, members, inputs, compiled)
    if workload.family.in_jax and not workload.autocast:
        builders["JAX"] = lambda: JaxPeer(workload, members, inputs)
    entries: dict[str, Any] = {}
    found = {}
    for name, build in builders.items():
        if name.split(",")[0] in result.absent:
            continue
        try:
            peer = build()
            found[name], entries[name] = _results(peer, workload), peer
        except ModuleNotFoundError as error:
            result.absent[name] = f"missing ({error.name} is not installed)"
        except RuntimeError as error:
            result.absent[name] = "fails: " + str(error).strip().splitlines()[0].split(". ")[0][:100]
    for name in workload.interfaces:
        entries[name] = contenders.ours(name, workload, members, inputs)
        found[name] = _results(entries[name], workload)
    for name, (output, gradient) in found.items():
        _check(f"{name} on {workload.name}", output, gradient, *found["loop"], 0.05 if workload.autocast else 2e-3)
    for name in workload.timings:
        calls = {who: getattr(entry, name.replace(" ", "_")) for who, entry in entries.items()}
        result.seconds[name] = timing.race(calls, device, rounds)
    with contextlib.suppress(KeyError):
        pair = entries[workload.interfaces[0]], entries["by hand"]
        method = "forward_and_backward" if len(workload.timings) > 1 else "forward"
        for weight in (*pair[0].weights, *pair[1].weights):
            weight.grad = None
        mine, theirs = (timing.peak_memory(getattr(entry, method), device) for entry in pair)
        result.memory = mine / theirs
    return result


def _results(entry: Any, workload: Workload) -> tuple[Tensor, float]:
    if len(workload.timings) > 1:
        return entry.results()
    return torch.as_tensor(y if isinstance(y := entry.forward(), Tensor) else entry.jax.device_get(y).copy()), 0.0


def _check(who: str, output: Tensor, gradient: float, wanted: Tensor, wanted_gradient: float, tolerance: float) -> None:
    error = float((output.reshape(wanted.shape).cpu() - wanted.cpu()).abs().max() / wanted.abs().max())
    if not (error <= tolerance and math.isclose(gradient, wanted_gradient, rel_tol=tolerance)):
        raise RuntimeError(
            f"{who} disagrees with the loop: outputs by {error:.1e}; gradient sizes {gradient} and {wanted_gradient}"
        )
