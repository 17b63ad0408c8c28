"""Timing for a noisy machine: contenders alternate, and each is given its median."""

import statistics
import time
from collections.abc import Callable

Work = Callable[[], object]


def wall_clock(work: Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return time.perf_counter() - start


def race(
    contenders: dict[str, Work], seconds: float = 0.5, clock: Callable[[Work, int], float] = wall_clock
) -> dict[str, float]:
    """Median seconds per call, over at least five rounds that last about `seconds` in all."""
    sample_seconds = seconds / len(contenders) / 15
    calls = {}
    for name, work in contenders.items():
        clock(work, 2)
        calls[name] = max(1, round(sample_seconds / (clock(work, 2) / 2)))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 5 or time.perf_counter() < deadline:
        rounds += 1
        for name, work in contenders.items():
            samples[name].append(clock(work, calls[name]) / calls[name])
    return {name: statistics.median(times) for name, times in samples.items()}
