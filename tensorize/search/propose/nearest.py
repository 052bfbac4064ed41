"""Find the configurations that won on the shapes most like a given one."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from tensorize.search.records.record import HARDWARE, MARGIN, Record, spell

_KEY = re.compile(r"(\S+) batch=(\S+) m=(\S+) n=(\S+) k=(\S+) a=(\S+) b=(\S+) c=(\S+)")
# Distances are in doublings of one extent.
OTHER_LAYOUT, OTHER_THREADS, FARTHEST = 2.0, 1.0, 8.0


class _Shape(NamedTuple):
    instruction: str
    doublings: list[float]
    layouts: list[str]


@functools.cache
def _shape(key: str) -> _Shape | None:
    if (match := _KEY.fullmatch(key)) is None:
        return None
    instruction, *fields = match.groups()
    extents = ([max(1, int(n)) for n in re.findall(r"\d+", x)] for x in fields[:4])
    # Of the strides, only which of them are 1 carries over to another size.
    layouts = [re.sub(r"(?<=[\[,])(?!1[\],])\d+", "n", x) for x in fields[4:]]
    return _Shape(instruction, [math.log2(math.prod(x)) for x in extents], layouts)


def distance(key: str, other: str) -> float:
    ours, theirs = _shape(key), _shape(other)
    if ours is None or theirs is None or ours.instruction != theirs.instruction:
        return 0.0 if key == other else math.inf
    sizes = sum(abs(a - b) for a, b in zip(ours.doublings, theirs.doublings, strict=True))
    layouts = sum(a != b for a, b in zip(ours.layouts, theirs.layouts, strict=True))
    return sizes + OTHER_LAYOUT * layouts


def best_of_each(records: Iterable[Record]) -> list[Record]:
    """For each key, chip, device and thread count: the fastest, if it beat the default."""
    latest = {
        (x.key, x.chip, x.conditions, spell(x.config)): x
        for x in sorted(records, key=lambda x: x.date)
        if x.evidence == HARDWARE
    }
    wins = sorted((x for x in latest.values() if x.ratio < 1 - MARGIN), key=lambda x: -x.ratio)
    return list({(x.key, x.chip, x.conditions): x for x in wins}.values())


def nearest(key: str, threads: int, winners: Iterable[Record]) -> list[Record]:
    """Those near enough to be worth a trial, the nearest first."""
    apart = [(distance(key, x.key) + OTHER_THREADS * (x.threads != threads), x) for x in winners]
    return [x for far, x in sorted(apart, key=lambda pair: pair[0]) if far <= FARTHEST]
