"""What the `db` commands do. Each returns the command's JSON object."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tensorize.search.records.database import DamagedError, Database
from tensorize.search.records.record import ESTIMATED, HARDWARE, Record, standing, winners
from tensorize.search.records.text import read_export
from tensorize.support.errors import TensorizeError

Place = Path | str | None


def _by_kernel(records: Iterable[Record]) -> dict[tuple[str, str], list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record.chip, record.key].append(record)
    return dict(sorted(groups.items()))


def _summary(chip: str, key: str, records: Sequence[Record]) -> dict[str, Any]:
    best = winners(records)
    measured = any(r.evidence == HARDWARE and r.failure is None for r in records)
    estimated = any(r.evidence == ESTIMATED for r in records)
    return {
        "key": key,
        "target": chip,
        "records": len(records),
        "evidence": ESTIMATED if estimated and not measured else HARDWARE,
        "failed": sum(record.failure is not None for record in records),
        "speedup": 1 / best[0].ratio if best else 1.0,
    }


def list_database(path: Place) -> dict[str, Any]:
    """Superseded records are not counted."""
    database = Database(path)
    groups = _by_kernel(database.records())
    workloads = [_summary(*kernel, standing(records)) for kernel, records in groups.items()]
    total = sum(x["records"] for x in workloads)
    return {"path": str(database.path), "records": total, "workloads": workloads}


def _selected(database: Database, words: str, chip: str | None) -> list[tuple[str, str]]:
    """The kernels whose keys hold each of the words."""
    kernels = [x for x in database.kernels() if chip in (None, x[0])]
    found = [x for x in kernels if all(_has_word(x[1], word) for word in words.split())]
    if not found and (words or chip):
        asked = " ".join(filter(None, [words and f"with '{words}'", chip and f"for {chip}"]))
        raise TensorizeError(
            f"{database.path} has no kernel {asked}. `tensorize db list` names those that it has."
        )
    return found


def _has_word(key: str, word: str) -> bool:
    """`m=12` is a whole term, so that it does not find `m=128`."""
    return word in key.split() if "=" in word else word in key


def show(path: Place, words: str, chip: str | None) -> dict[str, Any]:
    database, workloads = Database(path), []
    for kernel in _selected(database, words, chip):
        records = standing(database.records(*kernel))
        used = next(iter(winners(records)), None)
        ranked = sorted(records, key=lambda x: (x is not used, x.evidence != HARDWARE, x.ratio))
        configs = [_described(record, record is used) for record in ranked]
        workloads.append(_summary(*kernel, records) | {"configs": configs})
    return {"path": str(database.path), "workloads": workloads}


def _described(record: Record, is_used: bool) -> dict[str, Any]:
    is_timed = record.evidence == HARDWARE and record.seconds is not None
    return {
        "config": dict(record.config),
        "used": is_used,
        "evidence": record.evidence,
        "speedup": None if record.failure is not None else 1 / record.ratio,
        "ms": record.seconds * 1e3 if is_timed and record.seconds else None,
        **{name: getattr(record, name) for name in ("failure", "device", "threads", "date")},
    }


def _add(path: Place, records: Sequence[Record]) -> dict[str, Any]:
    database = Database(path, write=True)
    added = database.add(records)
    return {"path": str(database.path), "added": added, "known": len(records) - added}


def merge(path: Place, sources: Sequence[Path]) -> dict[str, Any]:
    """All are read first, so that one bad source changes nothing."""
    return _add(path, [x for source in sources for x in Database(source).records()])


def import_text(path: Place, sources: Sequence[Path]) -> dict[str, Any]:
    exports = {source: read_export(source) for source in sources}
    skipped = [
        {"file": str(source), "line": line, "fault": fault}
        for source, export in exports.items()
        for line, fault in export.faults.items()
    ]
    return _add(path, [x for e in exports.values() for x in e.records]) | {"skipped": skipped}


def prune(
    path: Place, words: str, chip: str | None, keep: int | None, dry_run: bool
) -> dict[str, Any]:
    """Without `keep`, only what `compile` and `tune` ignore already goes."""
    database = Database(path)
    kernels = set(_selected(database, words, chip))
    rows, damaged = database.numbered()
    groups = _by_kernel(x for x in rows.values() if (x.chip, x.key) in kernels)
    kept = {
        id(record)
        for records in groups.values()
        for record in (standing(records) if keep is None else winners(records)[:keep])
    }
    doomed = [n for n, x in rows.items() if (x.chip, x.key) in kernels and id(x) not in kept]
    left = len(rows) + len(damaged)
    doomed += [] if words or chip else list(damaged)
    if doomed and not dry_run:
        database.remove({number: rows.get(number) for number in doomed})
    return {"path": str(database.path), "removed": len(doomed), "kept": left - len(doomed)}


def check(path: Place) -> dict[str, Any]:
    try:
        database = Database(path)
        faults = database.structural_faults()
        rows, damaged = database.numbered()
    except DamagedError as error:
        return {"ok": False, "records": 0, "faults": [str(error)]}
    if faults:
        faults.append("Save what can be read with `tensorize db merge` into a new file.")
    faults += [f"Record {n}: {x} `tensorize db prune` removes it." for n, x in damaged.items()]
    return {"path": str(database.path), "ok": not faults, "records": len(rows), "faults": faults}
