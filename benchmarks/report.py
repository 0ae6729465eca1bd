"""The results as Markdown tables and as a chart."""

import importlib
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.ensembles import Result
from benchmarks.peers import GRAPH
from benchmarks.workloads import TIMINGS

# The columns of ratios on each kind of device: a title, the peer, and how ours runs if not eagerly.
_COLUMNS = {
    "cpu": [("Against PyTorch", "PyTorch", None), ("On a good BLAS", "good BLAS", None), ("Against JAX", "JAX", None)],
    "cuda": [
        ("Eager, against eager PyTorch", "eager", None),
        ("Eager, against all PyTorch", "PyTorch", None),
        ("Graph, against all PyTorch", "PyTorch", GRAPH),
        ("Graph, against JAX", "JAX", GRAPH),
    ],
}


def header(device: str) -> list[str]:
    """That of the table of workloads."""
    return ["Workload", *(title for title, *_ in _COLUMNS[device]), "Our ms", "Fastest peer", "Of limit", "Memory"]


class Page:
    """A Markdown file in which each part lies between ``<!-- name -->`` and ``<!-- end -->``."""

    def __init__(self, path: Path | None) -> None:
        self.path = path

    def put(self, name: str, text: str) -> str:
        """Replace that part, if there is a file, and return ``text``."""
        if self.path:
            part = re.compile(f"<!-- {name} -->.*?<!-- end -->", re.DOTALL)
            new = part.sub(lambda _: f"<!-- {name} -->\n\n{text}\n\n<!-- end -->", self.path.read_text("utf-8"))
            self.path.write_text(new, "utf-8")
        return text


def processor(device: torch.device) -> str:
    """What the benchmark runs on."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name, instructions = torch.cpu.get_capabilities().get("cpu_name"), torch.backends.cpu.get_cpu_capability()
    return f"{name}, {instructions}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def machine(device: torch.device, rates: dict[str, float], seed: int, switched: bool) -> str:
    """The lines that head a run."""
    found = "; ".join(f"{name} {2 * rate / 1e9:.0f}" for name, rate in rates.items())
    switch = "The peers also ran with their products on oneDNN."
    if not switched:
        switch = "No switch gives the peers a better BLAS here, so the good-BLAS column repeats the one before it."
    lines = f"{processor(device)}. Seed of the unseen shapes: {seed}.\nGFLOP/s on a large product: {found}."
    return f"{lines}\n{switch}" if device.type == "cpu" else lines


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table."""
    cells = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def row(result: Result, rate: float, device: str) -> list[str]:
    """The cells of one workload."""
    main = TIMINGS[1] if TIMINGS[1] in result.seconds else TIMINGS[0]
    share = result.share_of_limit(rate)
    return [
        result.workload.name,
        *(_ratios([result], *column[1:]) for column in _COLUMNS[device]),
        f"{1e3 * result.seconds[main][result.workload.interfaces[0]]:.3g}",
        result.fastest_peer(main),
        "-" if share is None else f"{share:.0%}",
        "-" if result.memory is None else f"{result.memory:.2f}",
    ]


def workloads(results: Sequence[Result], rate: float, device: str = "cpu") -> str:
    """A row for each workload, and the geometric mean of each group."""
    rows = []
    for group in dict.fromkeys(result.workload.group for result in results):
        inside = [result for result in results if result.workload.group == group]
        rows += [row(result, rate, device) for result in inside]
        if len(inside) > 1 and group != "other":
            means = [f"**{_ratios(inside, *column[1:])}**" for column in _COLUMNS[device]]
            rows.append([f"**Mean, {group}**", *means, *[""] * 4])
    return table(header(device), rows)


def interfaces(results: Sequence[Result], device: str = "cpu") -> str:
    """A row for each way of calling a workload, where that is not only its network. Unseen shapes share rows."""
    found: dict[tuple[str, str], list[Result]] = {}
    main, title = ("PyTorch", "PyTorch") if device == "cpu" else ("eager", "eager PyTorch")
    for result in results:
        workload = result.workload
        name = f"Unseen, {type(workload.family).__name__}" if workload.group == "unseen" else workload.name
        for interface in workload.interfaces if workload.interfaces != ("network",) else ():
            found.setdefault((name, interface), []).append(result)
    rows = [
        [
            name,
            interface,
            *(_ratios(same, peer, interface) for peer in (main, "vmap")),
            _ratios(same, main, interface, min) if len(same) > 1 else "",
        ]
        for (name, interface), same in found.items()
    ]
    return table(["Workload", "Interface", f"Against {title}", "Against vmap", f"Worst against {title}"], rows)


def every_time(result: Result) -> str:
    """The milliseconds of every contender on one workload."""
    names = next(iter(result.seconds.values()))
    rows = [[name, *(f"{1e3 * seconds[name]:.3f}" for seconds in result.seconds.values())] for name in names]
    return table([result.workload.name, *result.seconds], rows)


def absences(results: Sequence[Result]) -> str:
    """Which peers have no time, where and why."""
    where: dict[tuple[str, str], list[str]] = {}
    for result in results:
        for peer, reason in result.absent.items():
            where.setdefault((peer, reason), []).append(result.workload.name)
    return "\n".join(f"- {peer} on {'; '.join(names)}: {reason}" for (peer, reason), names in where.items())


def chart(results: Sequence[Result], path: Path, title: str) -> None:
    """Draw how many times as fast as the peers each named float32 workload is, forward and backward."""
    shown = [r for r in results if r.workload.group != "unseen" and TIMINGS[1] in r.seconds]
    shown = [result for result in reversed(shown) if not result.workload.autocast]
    figure = importlib.import_module("matplotlib.figure").Figure((8, 1.2 + 0.33 * len(shown)), layout="constrained")
    plot = figure.subplots()
    for peer, shift, colour in (("PyTorch", 0.2, "#1f5fa8"), ("JAX", -0.2, "#b9c6d6")):
        bars = {i + shift: ratio for i, result in enumerate(shown) if (ratio := result.ratio(TIMINGS[1], peer))}
        label = "against JAX" if peer == "JAX" else "against the fastest PyTorch peer"
        drawn = plot.barh(list(bars), list(bars.values()), 0.4, color=colour, label=label)
        plot.bar_label(drawn, fmt="%.1fx", padding=2, fontsize=8)
    plot.axvline(1, color="black", linewidth=0.8)
    plot.set_yticks(range(len(shown)), [result.workload.name for result in shown])
    plot.set(xlabel="times as fast, forward and backward", title=title, ylim=(-0.7, len(shown) - 0.3))
    plot.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def _ratios(
    results: Sequence[Result], peer: str, interface: str | None = None, merge: Any = statistics.geometric_mean
) -> str:
    """The three timings as ``a / b / c``, each merged over ``results``."""
    found = [[ratio for r in results if (ratio := r.ratio(timing, peer, interface))] for timing in TIMINGS]
    return " / ".join(f"{merge(ratios):.2f}" if ratios else "-" for ratios in found)
