"""Times what is done to an ensemble besides calling it, and how its costs grow."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import alf_lite
from benchmarks import contenders, timing
from benchmarks.ensembles import prepare
from benchmarks.workloads import NAMED, Workload

HEADER = ["Operation", "Compared with", "Cost"]
Row = tuple[str, str, float]
"""What was measured, what it is compared with, and the first over the second."""

_BY_NAME = {workload.name: workload for workload in NAMED}


def measure(device: torch.device, rounds: int) -> Iterator[list[str]]:
    """Every row of the table of operations."""

    def cost(what: str, call: Callable[[], Any], against: str, other: Callable[[], Any]) -> Row:
        seconds = timing.race({"ours": call, "other": other}, device, rounds)
        return what, against, seconds["ours"] / seconds["other"]

    for part in (_subsets, _training, _construction, _plain, _growth):
        yield from ([what, against, f"{ratio:.2f}"] for what, against, ratio in part(device, cost))


def _subsets(device: torch.device, cost: Any) -> list[Row]:
    critics = _BY_NAME["REDQ"].family.network().to(device).make_parallel(10)
    models = _BY_NAME["PETS"].family.network().to(device).make_parallel(7)
    x, rows, one = torch.randn(256, 23, device=device), torch.randn(8000, 23, device=device), alf_lite.member(models, 0)
    even, uneven = torch.randint(7, (8000,), device=device), torch.zeros(8000, dtype=torch.int64, device=device)
    uneven[:6] = torch.arange(1, 7)
    two = functools.partial(alf_lite.call_members, critics, [7, 2], x)
    with torch.no_grad():
        found = [cost("`call_members`, 2 of 10 REDQ critics", two, "the full forward", lambda: critics(x))]
        for name, index in (("evenly", even), ("nearly all to one member", uneven)):
            routed = functools.partial(alf_lite.route, models, index, rows)
            found.append(
                cost(f"`route`, 8,000 rows of PETS, {name}", routed, "one member on all rows", lambda: one(rows))
            )
        peaks = [timing.peak_memory(call, device) for call in (routed, lambda: one(rows))]
    return [*found, ("Peak memory of that uneven `route`", "one member on all rows", peaks[0] / peaks[1])]


def _training(device: torch.device, cost: Any) -> Iterator[Row]:
    for name in ("REDQ", "Population"):
        n = _BY_NAME[name].n
        ensemble = _BY_NAME[name].family.network().to(device).make_parallel(n)
        for weight in ensemble.parameters():
            weight.grad = torch.randn_like(weight)
        stock = torch.optim.Adam(ensemble.parameters(), 1e-6)
        for rates, rate in (("one rate", 1e-6), ("a rate for each member", torch.logspace(-7, -5, n).tolist())):
            adam = alf_lite.optim.Adam(ensemble.parameters(), rate)
            yield cost(f"`optim.Adam` on {name}, {rates}", adam.step, "torch's default Adam", stock.step)
        target = copy.deepcopy(ensemble)
        lists = [[weight.detach() for weight in module.parameters()] for module in (target, ensemble)]
        polyak = functools.partial(alf_lite.polyak_update, target, ensemble, 0.005)
        bare = functools.partial(torch._foreach_lerp_, *lists, 0.005)
        yield cost(f"`polyak_update` on {name}", polyak, "a bare `_foreach_lerp_`", bare)


def _construction(device: torch.device, cost: Any) -> Iterator[Row]:
    for name in ("SAC", "REDQ", "Population"):
        n, family = _BY_NAME[name].n, _BY_NAME[name].family
        for kind, build in (("network", family.network), ("`nn.Sequential`", family.member)):
            ensemble = functools.partial(alf_lite.make_parallel, build(), n)
            plain = functools.partial(lambda build, n: [build() for _ in range(n)], build, n)
            yield cost(f"`make_parallel({n})` of {name}'s {kind}", ensemble, f"building {n} plain ones", plain)


def _plain(device: torch.device, cost: Any) -> Iterator[Row]:
    family = _BY_NAME["REDQ"].family
    network, stock = family.network().to(device), family.member().to(device)
    for batch in (1, 256, 8000):
        x = torch.randn(batch, 23, device=device)
        calls = lambda x=x: network(x)[0], lambda x=x: stock(x)
        with torch.no_grad():
            row = cost(f"A plain network, batch {batch:,}, forward", calls[0], "`torch.nn`", calls[1])
        yield row
        mine, theirs = (lambda call=call: call().square().mean().backward() for call in calls)
        yield cost(f"A plain network, batch {batch:,}, forward and backward", mine, "`torch.nn`", theirs)


def _growth(device: torch.device, cost: Any) -> Iterator[Row]:
    def step(workload: Workload) -> Callable[[], Any]:
        return contenders.ours("network", workload, *prepare(workload, device)).forward_and_backward

    redq, lstm = _BY_NAME["REDQ"], _BY_NAME["LSTM 16-32"]
    for workload, what, changes in (
        (redq, "n", {"n": 100}),
        (redq, "the batch", {"batch": 2560}),
        (lstm, "the sequence", {"family": dataclasses.replace(lstm.family, steps=320)}),
    ):
        large, usual = step(dataclasses.replace(workload, **changes)), step(workload)
        peaks = [timing.peak_memory(call, device) for call in (large, usual)]
        yield cost(f"{workload.name} forward and backward at ten times {what}", large, "the usual size", usual)
        yield f"Its peak memory at ten times {what}", "the usual size", peaks[0] / peaks[1]
