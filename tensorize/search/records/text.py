"""Tuning records as text: a heading, then one JSON object on each line, in a fixed order."""

from __future__ import annotations

import io
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

from tensorize.search.records.record import Record, spell
from tensorize.support.errors import TensorizeError
from tensorize.support.text import decoded, what_it_holds

FORMAT, VERSION = "tensorize tuning records", 1
# What identifies a record comes first, so that lines sort by kernel.
_FIRST = ("chip", "key", "config", "evidence", "device", "threads", "date")
_NAMES = (*_FIRST, *(x.name for x in fields(Record) if x.name not in _FIRST))
_REQUIRED = {x.name for x in fields(Record) if x.default is MISSING}
_START = f'{{"{_NAMES[0]}":'


@dataclass
class Export:
    records: list[Record] = field(default_factory=list)
    # What is wrong with each line that is not whole, by its number.
    faults: dict[int, str] = field(default_factory=dict)
    has_heading: bool = False


def export_text(records: Iterable[Record]) -> str:
    """The same records give the same text, whatever the order in which they were stored."""

    def line(record: Record) -> str:
        values = {name: getattr(record, name) for name in _NAMES}
        for name in ("config", "default_config"):
            values[name] = values[name] and json.loads(spell(values[name]))
        return json.dumps(values, separators=(",", ":"))

    heading = json.dumps({"format": FORMAT, "version": VERSION})
    return "\n".join([heading, *sorted(map(line, records)), ""])


def read_export(path: Path) -> Export:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise TensorizeError(
            f"Cannot read {path}: {error.strerror}. Give a file that `tensorize db export` wrote."
            + what_it_holds(path)
        ) from None
    export = Export()
    for number, line in enumerate(io.StringIO(decoded(content, "replace"), newline=None), 1):
        try:
            _read_line(line.strip(), export, path)
        except ValueError as error:
            export.faults[number] = str(error)
            # A writer that went on after a torn line has put a whole record on its end.
            if (start := line.rfind(_START)) > 0:
                with suppress(ValueError):
                    _read_line(line[start:], export, path)
    if not (export.has_heading or export.records):
        raise TensorizeError(
            f"{path} holds no tuning records. Give a file that `tensorize db export` wrote, or "
            f"use `tensorize db merge` for an SQLite database.{what_it_holds(path)}"
        )
    return export


def _read_line(line: str, export: Export, path: Path) -> None:
    if not line:
        return
    try:
        values = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("it is torn, or no JSON") from None
    if not isinstance(values, dict) or "\ufffd" in line:
        raise ValueError("it is no record")
    if values.get("format") != FORMAT:
        export.records.append(_record(values))
    elif values.get("version") in range(1, VERSION + 1):
        export.has_heading = True
    else:
        raise TensorizeError(
            f"{path} has format version {values.get('version')!r}, and this tensorize reads up to "
            f"{VERSION}. Upgrade tensorize."
        )


def _record(values: dict[str, Any]) -> Record:
    if missing := _REQUIRED - set(values):
        raise ValueError(f"it lacks {', '.join(sorted(missing))}")
    known: dict[str, Any] = {name: values[name] for name in _NAMES if name in values}
    try:
        known["features"] = tuple(known.get("features", ()))
        return Record(**known)
    except (TypeError, OverflowError, TensorizeError) as error:
        raise ValueError(str(error).rstrip(".")) from None
