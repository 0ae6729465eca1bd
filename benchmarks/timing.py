"""Clocks and scales: interleaved timing, and peak memory."""

import itertools
import os
import random
import time
from collections.abc import Callable
from typing import Any

import torch

# Each turn lasts long enough for caches to fill, and for the last contender's threads to stop spinning.
_TURN = 0.025


def race(calls: dict[str, Callable[[], Any]], device: torch.device, rounds: int) -> dict[str, float]:
    """The tenth percentile of the seconds that each call takes, over ``rounds`` interleaved turns."""
    # The first call compiles and allocates. It counts too, which matters only if it is among the fastest.
    first = {name: _seconds(call, device) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(rounds):
        # A new order each time, so that nobody always runs while JAX's threads are still clearing up.
        for name, call in random.Random(turn).sample(list(calls.items()), len(calls)):
            # Slow calls are steady, and need fewer turns.
            if sum(samples[name]) > rounds * 4 * _TURN and (turn >= 2 or first[name] < 1.1 * samples[name][0]):
                continue
            spent = 0.0
            while spent < _TURN:
                samples[name].append(_seconds(call, device))
                spent += samples[name][-1]
    return {name: sorted([first[name], *values])[len(values) // 10] for name, values in samples.items()}


def begin_step(device: torch.device) -> None:
    """Tell ``torch.compile``'s CUDA graphs that the last call's outputs are no longer needed."""
    if device.type == "cuda":
        torch.compiler.cudagraph_mark_step_begin()


def peak_memory(call: Callable[[], Any], device: torch.device) -> int:
    """The most bytes that ``call`` holds at once, beyond what was held before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would print two lines for each measurement
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def _seconds(call: Callable[[], Any], device: torch.device) -> float:
    begin_step(device)
    start = time.perf_counter()
    call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
