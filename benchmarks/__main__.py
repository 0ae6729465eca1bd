"""Times alf_lite beside its peers, and prints Markdown tables of ratios."""

import argparse
import dataclasses
import random
import sys
import warnings
from pathlib import Path

import torch

from benchmarks import ensembles, host, operations, report, timing, workloads


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, or cuda")
    parser.add_argument("--quick", action="store_true", help="a few workloads, and nothing compiled")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="workloads or groups, 'unseen' or 'operations'")
    parser.add_argument("--no-compile", action="store_true", help="leave out everything under torch.compile")
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="of the unseen shapes")
    parser.add_argument("--rounds", type=int, help="interleaved turns for each contender")
    parser.add_argument("--times", action="store_true", help="also print every contender's milliseconds")
    parser.add_argument("--chart", type=Path, help="draw the chart into this file")
    options = parser.parse_args(argv)
    device, compiled = torch.device(options.device), not (options.quick or options.no_compile)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a CUDA build of torch and a GPU")
    everything = [*workloads.NAMED, *workloads.unseen(options.seed, 12)]
    known = dict.fromkeys([*(w.name for w in workloads.NAMED), *(w.group for w in everything), "operations", "host"])
    wanted = options.only or (workloads.QUICK if options.quick else known)
    if set(wanted) - set(known):
        parser.error(f"--only takes these names: {list(known)}")
    rounds = options.rounds or (3 if options.quick else 10)

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.cpu.get_capabilities().get("cpu_name")
    machine = f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    if "host" in wanted:
        print(report.table(host.HEADER, host.measure(rounds)), flush=True)
        if len(wanted) == 1:
            return
    rate, results = timing.matmul_rate(device), []
    for workload in everything:
        if workload.name in wanted or workload.group in wanted:
            print(workload.name, file=sys.stderr, flush=True)
            interfaces = tuple(name for name in workload.interfaces if compiled or name != "compiled")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the peers warn of their slow paths
                result = ensembles.measure(
                    dataclasses.replace(workload, interfaces=interfaces), device, rounds, compiled
                )
            results.append(result)
            if options.times:
                print(report.every_time(result), end="\n\n", flush=True)
    rate = max(rate, timing.matmul_rate(device))

    print(f"{machine}. Best matmul rate: {2 * rate / 1e9:.0f} GFLOP/s. Seed of the unseen shapes: {options.seed}.")
    if results:
        print("Ratios are how many times as fast alf_lite is: forward / forward and backward / update.")
        print(report.workloads(results, rate), report.interfaces(results), report.absences(results), sep="\n\n")
    if "operations" in wanted:
        rows = [(what, against, f"{ratio:.2f}") for what, against, ratio in operations.measure(device, rounds)]
        print("\n" + report.table(["Operation", "Compared with", "Cost"], rows))
    if options.chart:
        report.chart(results, options.chart, machine)


if __name__ == "__main__":
    main()
