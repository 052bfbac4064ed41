"""Time several engines in turns, so that a change in the machine's load reaches them all.

Every engine keeps its own way of waiting for work, which is part of its speed. A turn starts
only when the threads that the last one left spinning have gone to sleep.
"""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_FEWEST_ROUNDS = 5
_TURN_SECONDS, _WARM_UP_SECONDS = 0.05, 0.01
# Calls shorter than this are timed several at once.
_SAMPLE_SECONDS = 2e-4
_LONGEST_WAIT_SECONDS, _HOPELESS_WAIT_SECONDS = 2.0, 0.3
_THREADS = Path("/proc/self/task")


@dataclass(frozen=True)
class Timings:
    # By engine, the seconds for one call in each sample.
    samples: dict[str, list[float]]
    # Whether every turn began with no other thread of the process running.
    quiet: bool


def interleave(
    engines: Mapping[str, Callable[[], object]],
    seconds: float,
    clock: Callable[[], float] | None = None,
) -> Timings:
    """Give each engine about `seconds` in all. On one thread, its own clock ignores the load."""
    clock = clock or time.perf_counter
    samples: dict[str, list[float]] = {name: [] for name in engines}
    names, quiet, rounds, spent = list(engines), True, 0, 0.0
    while rounds < _FEWEST_ROUNDS or spent < seconds * len(names):
        first = rounds % len(names)
        for name in names[first:] + names[:first]:
            quiet &= wait_until_quiet(_LONGEST_WAIT_SECONDS if quiet else _HOPELESS_WAIT_SECONDS)
            start, turn = clock(), min(_TURN_SECONDS, seconds / _FEWEST_ROUNDS)
            samples[name] += _turn(engines[name], turn, clock)
            spent += clock() - start
        rounds += 1
    return Timings(samples, quiet)


def wait_until_quiet(seconds: float) -> bool:
    """Wait, for so long at most, until every other thread of this process sleeps."""
    deadline, calm_looks = time.monotonic() + seconds, 0
    while calm_looks < 2:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
        calm_looks = 0 if _another_thread_runs() else calm_looks + 1
    return True


def _another_thread_runs() -> bool:
    for thread in set(os.listdir(_THREADS)) - {str(threading.get_native_id())}:
        with suppress(OSError):  # the thread has ended
            if (_THREADS / thread / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R"):
                return True
    return False


def _turn(run: Callable[[], object], seconds: float, clock: Callable[[], float]) -> list[float]:
    start, calls = clock(), 0
    while not calls or clock() - start < min(_WARM_UP_SECONDS, seconds):
        run()
        calls += 1
    batch = max(1, int(_SAMPLE_SECONDS * calls / (clock() - start)))
    samples: list[float] = []
    end = clock() + seconds
    while len(samples) < 2 or clock() < end:
        start = clock()
        for _ in range(batch):
            run()
        samples.append((clock() - start) / batch)
    return samples
