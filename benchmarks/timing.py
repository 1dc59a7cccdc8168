"""Timing rivals in turns, so that a busy machine slows them all alike."""

import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Timing:
    median: float
    spread: float
    """The interquartile range, over the median."""

    def __str__(self) -> str:
        value = f"{self.median:.3g} s" if self.median >= 1 else f"{self.median * 1e3:.3g} ms"
        return f"{value} ±{self.spread / 2:.0%}"


def summarize(seconds: list[float]) -> Timing:
    low, median, high = np.quantile(seconds, [0.25, 0.5, 0.75])
    return Timing(median, (high - low) / median)


def clock(work: Callable[[], object], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def race(
    rivals: Mapping[str, Callable[[], object]], rounds: int = 9, turn: float = 0.08
) -> dict[str, Timing]:
    """Seconds per call. Each rival is warmed up, then gets about `turn` seconds in each round."""
    calls = {}
    for name, work in rivals.items():
        work()
        calls[name] = max(1, round(turn / clock(work)))
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, work in rivals.items():
            # Lets the last rival's threads stop spinning, and refills the caches.
            time.sleep(0.01)
            if calls[name] > 1:
                work()
            seconds[name].append(clock(work, calls[name]))
    return {name: summarize(x) for name, x in seconds.items()}


def report(title: str, timings: Mapping[str, Timing], ours: str = "kopt") -> None:
    """A ratio over 1 means that kopt is faster."""
    print(f"\n{title}")
    for name, timing in timings.items():
        ratio = (
            "" if name == ours else f"{timing.median / timings[ours].median:6.2f}× {ours}'s time"
        )
        print(f"  {name:<28}{timing!s:<18}{ratio}", flush=True)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next(
        (x.split(": ")[1] for x in lines if x.startswith("model name")), platform.processor()
    )
    return f"{name}, {os.cpu_count()} cores"


def in_new_process(*command: str) -> tuple[float, int]:
    """Seconds and peak megabytes, in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        child = subprocess.Popen(
            command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        return time.perf_counter() - start, usage.ru_maxrss // 1024
