"""Times alf_lite beside its peers, and prints Markdown tables of ratios."""

import argparse
import dataclasses
import os
import random
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import blas, ensembles, host, operations, report, seeds, workloads

# Each library reads its own variable when it loads. Our kernels follow torch's.
_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
# The tables other than the workloads'. Each module has a HEADER, and a measure(device, rounds) that gives rows.
_SECTIONS = {"host": host, "operations": operations, "seeds": seeds}


def main(argv: list[str] | None = None) -> int:
    options, chosen, sections = _parse(argv)
    if options.avx2 and any(os.environ.get(name) != value for name, value in _AVX2.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | _AVX2)
    device, rounds = torch.device(options.device), options.rounds or (3 if options.quick else 8)
    compiled = 0 if options.quick or options.no_compile else 1 + options.every_peer
    page, failures, start = report.Page(options.write), [], time.monotonic()

    def attempt(name: str, measure: Callable[..., Any], *arguments: Any) -> Any:
        print(f"[{time.monotonic() - start:4.0f} s] {name}", file=sys.stderr, flush=True)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the peers warn of their slow paths
                return measure(*arguments)
        except Exception as error:
            traceback.print_exc()
            failures.append(f"- **{name}** {ensembles.brief(error)}")

    results: list[ensembles.Result] = []
    if chosen:
        rates = blas.rates(device)
        switch = blas.switch_helps(rates)
        print(page.put("machine", report.machine(device, rates, options.seed, switch)), end="\n\n")
        print(report.table(report.header(device.type), []), flush=True)
        for workload in chosen:
            interfaces = tuple(name for name in workload.interfaces if compiled or name != "compiled")
            arguments = dataclasses.replace(workload, interfaces=interfaces), device, rounds, compiled
            if result := attempt(workload.name, ensembles.measure, *arguments, switch):
                results.append(result)
                print("| " + " | ".join(report.row(result, max(rates.values()), device.type)) + " |", flush=True)
                if options.times:
                    print("", report.every_time(result), "", sep="\n", flush=True)
                page.put("workloads", report.workloads(results, max(rates.values()), device.type))
        rates = {name: max(rate, rates.get(name, 0)) for name, rate in blas.rates(device).items()}
        print("", page.put("machine", report.machine(device, rates, options.seed, switch)), sep="\n")
        print("", page.put("workloads", report.workloads(results, max(rates.values()), device.type)), sep="\n")
        print("", page.put("interfaces", report.interfaces(results, device.type)), sep="\n")
        print("", page.put("absences", report.absences(results)), sep="\n", flush=True)
        if options.chart:
            attempt("chart", report.chart, results, options.chart, report.processor(device))
    for name in sections:
        if rows := attempt(name, lambda section: list(section.measure(device, rounds)), _SECTIONS[name]):
            print("", page.put(name, report.table(_SECTIONS[name].HEADER, rows)), sep="\n", flush=True)
    print(*failures, sep="\n")
    return bool(failures)


def _parse(argv: list[str] | None) -> tuple[argparse.Namespace, list[workloads.Workload], list[str]]:
    """The options, and the workloads and other sections that they choose."""
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, or cuda")
    parser.add_argument("--quick", action="store_true", help="a few workloads, and nothing compiled")
    parser.add_argument("--only", nargs="+", metavar="NAME", help=f"workloads, groups, or {list(_SECTIONS)}")
    parser.add_argument("--no-compile", action="store_true", help="leave out everything under torch.compile")
    parser.add_argument("--every-peer", action="store_true", help="compile TensorDict's vmap in every row")
    parser.add_argument("--avx2", action="store_true", help="hold alf_lite and all its peers to AVX2")
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="of the unseen shapes")
    parser.add_argument("--rounds", type=int, help="interleaved turns for each contender")
    parser.add_argument("--times", action="store_true", help="also print every contender's milliseconds")
    parser.add_argument("--chart", type=Path, help="draw the chart into this file")
    parser.add_argument("--write", type=Path, help="put each table between its marks in this Markdown file")
    options = parser.parse_args(argv)
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("--device cuda needs a CUDA build of torch and a GPU")
    if options.write and not options.write.is_file():
        parser.error(f"--write takes a file that exists, such as docs/performance.md; got {options.write}")
    everything = [*workloads.NAMED, *workloads.unseen(options.seed, 12)]
    known = dict.fromkeys([*(w.name for w in workloads.NAMED), *(w.group for w in everything), *_SECTIONS])
    wanted = options.only or (workloads.QUICK if options.quick else known)
    if set(wanted) - set(known):
        parser.error(f"--only takes these names: {list(known)}")
    chosen = [workload for workload in everything if workload.name in wanted or workload.group in wanted]
    return options, chosen, [name for name in _SECTIONS if name in wanted]


if __name__ == "__main__":
    sys.exit(main())
