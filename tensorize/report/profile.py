"""A profile as users hold it, and as text: kernels that share code are one row."""

from __future__ import annotations

from collections import defaultdict
from types import SimpleNamespace
from typing import Any

from tensorize.report.text import all_visible, counted, percent, size, table, wrap

Json = dict[str, Any]
_SHORTEST_SOURCE = 48


class Profile:
    """Its attributes, and those of each of its `kernels`, are the keys of its JSON."""

    def __init__(self, data: Json) -> None:
        self._data = data
        vars(self).update(data, kernels=[SimpleNamespace(**x) for x in data["kernels"]])

    def to_json(self) -> Json:
        return self._data

    def __str__(self) -> str:
        return "\n".join(render(self._data, 120))


def render(profile: Json, width: int) -> list[str]:
    profile = all_visible(profile)
    groups = defaultdict(list)
    for kernel in profile["kernels"]:
        groups[kernel["kernel"]].append(kernel)
    rows = [_row(x) for x in sorted(groups.values(), key=_milliseconds, reverse=True)]
    headings = ["ms", "share", "uses", "of peak", "rate", "m x n x k", "instruction", "source"]
    room = width - max(map(len, table([[*x[:-1], "."] for x in (headings, *rows)])))
    rows = [[*row[:-1], _end_of(row[-1], max(room, _SHORTEST_SOURCE))] for row in rows]
    caption = (
        f"{counted(len(profile['kernels']), 'kernel')}, timed inside the model, "
        f"{profile['total_ms']:.3g} ms in all:"
    )
    notes = [*_peaks(profile["peaks"]), *profile["notes"]]
    return [caption, *table([headings, *rows], right=range(5)), *(wrap(x, width) for x in notes)]


def _milliseconds(kernels: list[Json]) -> float:
    return float(sum(x["median_ms"] for x in kernels))


def _row(kernels: list[Json]) -> list[str]:
    first, total = kernels[0], _milliseconds(kernels)

    def overall(key: str) -> float:
        return float(sum(x[key] * x["median_ms"] for x in kernels)) / total

    rate = ""
    if first["macs"] and first["bound"] != "bandwidth":
        rate = f"{overall('gop_per_s'):,.0f} Gop/s"
    elif first["bytes"] is not None:
        rate = f"{overall('gb_per_s'):,.1f}  GB/s"
    batches, *shape = first["shape"] or [1]
    return [
        f"{total:.3f}",
        percent(sum(x["share"] for x in kernels)),
        str(len(kernels)),
        f"{overall('share_of_peak'):.0%}" if first["bound"] else "",
        rate,
        f"{batches} of " * (batches > 1) + "x".join(map(str, shape)),
        first["instruction"] or "",
        first["source"],
    ]


def _end_of(name: str, room: int) -> str:
    return name if len(name) <= room else f"...{name[3 - room :]}"


def _peaks(peaks: Json | None) -> list[str]:
    if not peaks:
        return []
    rates = [
        f"{x['gop_per_s']:,.0f} Gop/s in {x['type']} ({x['instruction']})"
        for x in peaks["arithmetic"]
    ]
    reads = [f"{x['gb_per_s']:,.0f} GB/s in {size(x['bytes'])}" for x in peaks["bandwidth"]]
    return [
        f"Peaks, measured in this run: {'; '.join([*rates, 'reading ' + ', '.join(reads)])}. "
        "A row's rate is that of the limit that binds it."
    ]
