"""The tuning database: records in one SQLite file. Imports no compiler."""

from __future__ import annotations

import json
import os
import sqlite3
import struct
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from tensorize.search.records.record import Record, spell, winners
from tensorize.support.errors import TensorizeError
from tensorize.support.text import what_it_holds

if TYPE_CHECKING:
    from tensorize.kernels.kernel import Config

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"TZDB")
LOCK_WAIT_SECONDS = 60
# Columns are always named, so a later release may add optional ones within this version.
# The unique index serves lookups, and makes adding the same record twice harmless.
SCHEMA = """CREATE TABLE record (
    chip TEXT NOT NULL,
    key TEXT NOT NULL,
    config TEXT NOT NULL,
    evidence TEXT NOT NULL,
    device TEXT NOT NULL,
    threads INTEGER NOT NULL,
    date TEXT NOT NULL,
    seconds REAL,
    default_seconds REAL,
    default_config TEXT,
    features TEXT NOT NULL,
    failure TEXT,
    release TEXT NOT NULL,
    in_model INTEGER NOT NULL,
    UNIQUE (chip, key, config, evidence, device, threads, date)
)"""
_MAGIC = b"SQLite format 3\0"
_NAMES = [field.name for field in fields(Record)]
_COLUMNS = ", ".join(_NAMES)
_OTHER_FILE = "Give a file that `tensorize tune --db` wrote, or tune into a new one."
# Closing any handle of a file drops the process's POSIX locks on it, so threads take turns.
_one_thread = threading.RLock()


class DamagedError(TensorizeError):
    pass


def is_sqlite(path: Path) -> bool:
    with suppress(OSError), _one_thread:
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_MAGIC)) == _MAGIC
    return False


def path_of(given: Path | str | None) -> Path:
    if given is None:
        in_cache = platformdirs.user_cache_path("tensorize") / "tuning.db"
        given = os.environ.get("TENSORIZE_DB") or in_cache
    return Path(given).expanduser().absolute()


class Database:
    """No file stays open between calls, and each `add` is committed before it returns.

    The journal is SQLite's rollback journal: a write-ahead log makes readers create files, and
    does not work on network file systems.
    """

    def __init__(self, path: Path | str | None = None, *, write: bool = False) -> None:
        """None is the default database, which may be absent. Only `write` creates a file."""
        self.path = path_of(path)
        self._absent = not self._check_header()
        if write:
            self.check_writable()
            self._create(make_folder=path is None)
        elif self._absent and path is not None:
            state = "is empty" if self.path.exists() else "does not exist"
            raise TensorizeError(
                f"The tuning database {self.path} {state}. {_OTHER_FILE}{what_it_holds(self.path)}"
            )
        self._select("SELECT 1 FROM record LIMIT 1")

    def check_writable(self) -> None:
        """Writing to a damaged file would damage more. Root must heed a read-only mark too."""
        if self.path.exists() and not self.path.stat().st_mode & 0o222:
            raise self._unusable("it is read-only")
        if (verdict := self._select("PRAGMA quick_check(1)")) not in ([], [("ok",)]):
            raise self._damaged(" ".join(verdict[0][0].split()))

    def add(self, records: Iterable[Record]) -> int:
        """Store all of the records or none, and return how many were new."""
        # In the order of the index, so that each of its pages is written once.
        rows = [_row(record) for record in sorted(records, key=lambda x: (x.chip, x.key))]
        marks = ", ".join("?" * len(_NAMES))
        with self._connection() as sql, sql:
            sql.execute("BEGIN IMMEDIATE")
            sql.executemany(
                f"INSERT INTO record ({_COLUMNS}) VALUES ({marks}) ON CONFLICT DO NOTHING", rows
            )
            return sql.total_changes

    def records(self, chip: str | None = None, key: str | None = None) -> list[Record]:
        """Oldest first. A damaged record is skipped with a warning."""
        rows, damaged = self.numbered(chip, key)
        for number, fault in damaged.items():
            warnings.warn(f"Skipped record {number} of {self.path}: {fault}", stacklevel=2)
        return list(rows.values())

    def numbered(
        self, chip: str | None = None, key: str | None = None
    ) -> tuple[dict[int, Record], dict[int, str]]:
        """By row number: the whole records, oldest first, and what is wrong with the others."""
        wanted = {name: x for name, x in {"chip": chip, "key": key}.items() if x is not None}
        where = " AND ".join(f"{name} = ?" for name in wanted) or "1"
        query = f"SELECT rowid, {_COLUMNS} FROM record WHERE {where} ORDER BY date, rowid"
        rows, damaged = {}, {}
        for number, *row in self._select(query, *wanted.values()):
            try:
                rows[number] = _record(row)
            except (ValueError, TypeError, TensorizeError) as error:
                damaged[number] = f"{str(error).rstrip('.')}."
        return rows, damaged

    def remove(self, rows: Mapping[int, Record | None]) -> None:
        """Rows as `numbered` gave them, with None for a damaged one; all of them or none."""
        self.check_writable()
        with self._connection() as sql:
            with sql:
                sql.execute("BEGIN IMMEDIATE")
                for number, record in rows.items():
                    # Another prune may have given the number to another record meanwhile.
                    query = f"SELECT {_COLUMNS} FROM record WHERE rowid = ?"
                    row, found = sql.execute(query, [number]).fetchone(), None
                    with suppress(ValueError, TypeError, TensorizeError):
                        found = _record(row)
                    if found == record:
                        sql.execute("DELETE FROM record WHERE rowid = ?", [number])
            with suppress(sqlite3.OperationalError):  # it needs room for a copy, and can wait
                sql.execute("VACUUM")

    def structural_faults(self) -> list[str]:
        return [f"{text}." for (text,) in self._select("PRAGMA integrity_check") if text != "ok"]

    def kernels(self) -> list[tuple[str, str]]:
        return self._select("SELECT DISTINCT chip, key FROM record ORDER BY chip, key")

    def _select(self, query: str, *values: Any) -> list[Any]:
        if self._absent:
            return []
        with self._connection() as sql:
            # The rollback of a first write that was interrupted leaves an empty file.
            return sql.execute(query, values).fetchall() if _is_set_up(sql) else []

    def _check_header(self) -> bool:
        """Whether there is a database. SQLite itself may repair, and so change, what it opens."""
        if self.path.exists() and not self.path.is_file():
            raise TensorizeError(f"The tuning database {self.path} is not a file. {_OTHER_FILE}")
        try:
            with _one_thread, self.path.open("rb") as file:
                header = file.read(100)
        except FileNotFoundError:
            return False
        except OSError as error:
            raise TensorizeError(
                f"Cannot read the tuning database {self.path}: {error.strerror}. {_OTHER_FILE}"
            ) from None
        if not header:
            return False
        if len(header) < 100 or not header.startswith(_MAGIC):
            raise TensorizeError(
                f"{self.path} is not a tuning database. {_OTHER_FILE}{what_it_holds(self.path)}"
            )
        version, _, application = struct.unpack_from(">iii", header, 60)
        if application != APPLICATION_ID:
            raise TensorizeError(
                f"{self.path} is another program's SQLite file, not a tuning database. "
                + _OTHER_FILE
            )
        if version > FORMAT_VERSION:
            raise TensorizeError(
                f"The tuning database {self.path} has format version {version}, and this "
                f"tensorize reads up to {FORMAT_VERSION}. Upgrade tensorize, or tune into a new "
                "file."
            )
        return True

    def _create(self, make_folder: bool) -> None:
        if make_folder:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise self._unusable(error.strerror) from None
        with self._connection("rwc") as sql, sql:
            sql.execute("BEGIN IMMEDIATE")
            if _is_set_up(sql):
                # Learn that the file takes no writes now, not after the first measurement.
                sql.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                sql.rollback()
            else:
                sql.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                sql.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                sql.execute(SCHEMA)
        self._absent = False

    @contextmanager
    def _connection(self, mode: str = "rw") -> Iterator[sqlite3.Connection]:
        # Readers ask for "rw" too, to roll back after a writer that was killed. On a file that
        # is write-protected, SQLite falls back to reading.
        uri = f"{self.path.as_uri()}?mode={mode}"
        try:
            with (
                _one_thread,
                closing(
                    sqlite3.connect(uri, LOCK_WAIT_SECONDS, isolation_level=None, uri=True)
                ) as sql,
            ):
                sql.text_factory = _text
                yield sql
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                raise self._damaged(error) from None
            if code == sqlite3.SQLITE_BUSY:
                raise TensorizeError(
                    f"Another process has held the tuning database {self.path} locked for "
                    f"{LOCK_WAIT_SECONDS} s. Let it finish, or give another file with --db."
                ) from None
            raise self._unusable(error) from None

    def _damaged(self, cause: object) -> DamagedError:
        return DamagedError(
            f"The tuning database {self.path} is damaged ({cause}). "
            "Restore it from a copy, or move it aside and tune again."
        )

    def _unusable(self, cause: object) -> TensorizeError:
        return TensorizeError(
            f"Cannot use the tuning database {self.path}: {cause}. Give --db a file that you "
            "may write to, in a folder that exists and has room."
        )


def _text(stored: bytes) -> str | bytes:
    """Text that is damaged must cost its own record only."""
    try:
        return stored.decode()
    except UnicodeDecodeError:
        return stored


def _is_set_up(sql: sqlite3.Connection) -> bool:
    return sql.execute("PRAGMA application_id").fetchone() == (APPLICATION_ID,)


def _row(record: Record) -> list[Any]:
    values = vars(record) | {
        "config": spell(record.config),
        "default_config": None if record.default_config is None else spell(record.default_config),
        "features": json.dumps(list(record.features), separators=(",", ":")),
    }
    return [values[name] for name in _NAMES]


def _record(row: Sequence[Any]) -> Record:
    values = dict(zip(_NAMES, row, strict=True))
    values["config"] = json.loads(values["config"])
    values["default_config"] = json.loads(values["default_config"] or "null")
    values["features"] = tuple(json.loads(values["features"]))
    values["in_model"] = bool(values["in_model"])
    return Record(**values)


class _BestConfigs(Mapping[str, Sequence["Config"]]):
    """Reads a key's records when it is asked for, so a large database opens at once."""

    def __init__(self, database: Database, chip: str) -> None:
        self._database, self._chip = database, chip
        self._found: dict[str, list[Config]] = {}

    def __getitem__(self, key: str) -> Sequence[Config]:
        if key not in self._found:
            self._found[key] = [r.config for r in winners(self._database.records(self._chip, key))]
        if not self._found[key]:
            raise KeyError(key)
        return self._found[key]

    def __iter__(self) -> Iterator[str]:
        return (key for chip, key in self._database.kernels() if chip == self._chip and key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def best_configs(path: Path | str | None, chip_identity: str) -> Mapping[str, Sequence[Config]]:
    """By key, the configurations that beat the default on this chip, best first."""
    return _BestConfigs(Database(path), chip_identity)
