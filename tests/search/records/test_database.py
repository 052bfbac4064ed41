import math
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from tensorize.search.records.database import Database, best_configs
from tensorize.search.records.record import Record
from tensorize.search.records.upkeep import list_database
from tensorize.support.errors import TensorizeError


def record(rows, ratio, **changes):
    outcome = {"seconds": ratio, "default_seconds": 1.0} if ratio else {"failure": "it crashed"}
    fields = {"key": "gemm", "chip": "chip", "device": "cpu", "threads": 2, **outcome, **changes}
    return Record(config={"rows": rows}, **fields)


def execute(path, script):
    with closing(sqlite3.connect(path)) as sql:
        sql.executescript(script)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuned #1?.db"


def best_rows(path, *records):
    Database(path, write=True).add(records)
    return [config["rows"] for config in best_configs(path, "chip").get("gemm", [])]


def test_records_come_back_whole_and_are_stored_once(path):
    records = [record(4, 0.5, features=(1.0, 2.5), default_config={"rows": 6}), record(5, None)]
    database = Database(path, write=True)
    assert (database.add(records), database.add(records)) == (2, 0)
    assert Database(path).records() == records


def test_only_clear_winners_count_and_the_best_is_first(path):
    records = record(1, 0.9), record(2, 0.99), record(3, 1.3), record(4, 0.7), record(5, None)
    assert best_rows(path, *records) == [4, 1]
    assert dict(best_configs(path, "another chip")) == {}


def test_a_later_measurement_supersedes_whatever_the_order_of_adding(path):
    early, late = record(4, 0.7, date="2026-01-01"), record(4, 1.0, date="2026-01-02")
    assert best_rows(path, late, early) == []


def test_a_check_in_the_model_closes_a_search(path):
    assert best_rows(path, record(1, 0.7), record(2, 0.8), record(1, 1.0, in_model=True)) == []
    assert best_rows(path, record(3, 0.9, in_model=True), record(4, 0.95)) == [3, 4]
    assert list_database(path)["records"] == 4


def test_a_measurement_silences_estimates(path):
    assert best_rows(path, record(4, 0.1, evidence="estimated")) == [4]
    assert best_rows(path, record(5, 0.9), record(6, 0.1, evidence="estimated")) == [5]


def test_the_last_thread_count_decides_but_a_loss_elsewhere_excludes(path):
    assert best_rows(path, record(1, 0.5, threads=1), record(2, 1.2, threads=1)) == [1]
    assert best_rows(path, record(2, 0.6), record(3, 0.8)) == [3]


@pytest.mark.parametrize(
    "changes",
    [{"seconds": math.nan}, {"seconds": -1}, {"default_seconds": None}, {"evidence": "guess"}],
)
def test_a_meaningless_record_is_refused(changes):
    with pytest.raises(TensorizeError, match="not valid"):
        record(4, 0.5, **changes)


def test_reading_creates_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORIZE_DB", str(tmp_path / "folder" / "default.db"))
    assert dict(best_configs(None, "chip")) == {}
    assert list_database(None)["records"] == 0
    with pytest.raises(TensorizeError, match="does not exist"):
        best_configs(tmp_path / "missing.db", "chip")
    assert list(tmp_path.iterdir()) == []
    assert best_rows(None, record(4, 0.5)) == [4]
    assert [file.name for file in (tmp_path / "folder").iterdir()] == ["default.db"]


def newer(path):
    Database(path, write=True)
    execute(path, "PRAGMA user_version = 2")


def cut_short(path):
    Database(path, write=True).add(record(n, 0.5) for n in range(500))
    path.write_bytes(path.read_bytes()[:9000])


@pytest.mark.parametrize("write", [False, True])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("notes"), "is not a tuning database"),
        (lambda path: execute(path, "PRAGMA journal_mode=WAL; CREATE TABLE t(x)"), "another prog"),
        (newer, "format version 2"),
        (cut_short, "damaged"),
    ],
)
def test_an_unusable_file_is_named_and_left_untouched(path, make, message, write):
    make(path)
    before = path.read_bytes()
    with pytest.raises(TensorizeError, match=message):
        Database(path, write=write)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_path_that_cannot_hold_a_database_is_named(tmp_path):
    with pytest.raises(TensorizeError, match="is not a file"):
        Database(tmp_path, write=True)
    with pytest.raises(TensorizeError, match="in a folder that exists"):
        Database(tmp_path / "missing" / "tuned.db", write=True)


def test_a_damaged_record_is_skipped_with_a_warning(path):
    best_rows(path, record(4, 0.5), record(5, 0.6))
    execute(path, "UPDATE record SET config = '[4' WHERE rowid = 1")
    with pytest.warns(UserWarning, match="Skipped record 1"):
        assert best_rows(path) == [5]


def test_a_write_that_was_interrupted_is_rolled_back(path, tmp_path):
    best_rows(path, record(4, 0.5))
    copy = tmp_path / "copy.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as sql:
        sql.executescript("PRAGMA cache_size = 1; BEGIN; UPDATE record SET key = zeroblob(999999)")
        shutil.copy(path, copy)
        shutil.copy(f"{path}-journal", f"{copy}-journal")
    assert best_configs(copy, "chip")["gemm"] == [{"rows": 4}]


WRITER = """
import sys
from tensorize.search.records.database import Database, Record
database = Database(sys.argv[1], write=True)
for n in range(25):
    database.add([Record(key=sys.argv[2], chip="chip", device="cpu", config={"n": n}, failure="")])
assert not {"tvm", "xgboost"} & set(sys.modules)
"""


def test_four_writers_at_once_lose_nothing_and_import_no_compiler(path):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, key]) for key in "abcd"]
    assert [writer.wait() for writer in writers] == [0] * 4
    counts = {row["key"]: row["records"] for row in list_database(path)["workloads"]}
    assert counts == dict.fromkeys("abcd", 25)


REPORTING_WRITER = """
import itertools, resource, sys, time
from tensorize.support.errors import TensorizeError
from tensorize.search.records.database import Database, Record
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[3]), -1))
try:
    database = Database(sys.argv[1], write=True)
    for n in itertools.count():
        fields = {"chip": "chip", "device": "cpu", "config": {"n": n}, "failure": "x" * 300}
        database.add([Record(key=sys.argv[2], **fields)])
        print(n, flush=True)
        time.sleep(0.003)  # SQLite's lock has no queue
except TensorizeError as error:
    sys.exit(str(error))
"""


def reporting_writer(path, key, room=-1):
    command = [sys.executable, "-c", REPORTING_WRITER, path, key, str(room)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def assert_all_saved(path, key, reported):
    database = Database(path)
    saved = {record.config["n"] for record in database.records("chip", key)}
    assert reported and set(map(int, reported)) <= saved
    assert database.structural_faults() == []


def test_kills_at_random_moments_lose_nothing_that_was_reported(path):
    """Fifty kills and ten interruptions, four writers at a time."""
    rng = random.Random(0)
    for turn in range(15):
        writers = {f"{turn}-{n}": reporting_writer(path, f"{turn}-{n}") for n in range(4)}
        for number, (key, writer) in enumerate(writers.items(), 4 * turn):
            first = writer.stdout.readline()
            time.sleep(rng.uniform(0, 0.02))
            writer.send_signal(signal.SIGKILL if number % 6 else signal.SIGINT)
            writers[key] = [first, *writer.stdout.read().split()]
            writer.communicate()
        for key, reported in writers.items():
            assert_all_saved(path, key, reported)


def test_a_full_disk_is_named_and_loses_nothing_that_was_reported(path):
    reported, message = reporting_writer(path, "gemm", room=40_000).communicate()
    assert "has room" in message and "Traceback" not in message
    assert_all_saved(path, "gemm", reported.split())


def test_a_read_only_file_is_read_and_never_written(path):
    best_rows(path, record(4, 0.5))
    path.chmod(0o444)
    before = path.read_bytes()
    with pytest.raises(TensorizeError, match="read-only"):
        Database(path, write=True)
    assert best_configs(path, "chip")["gemm"] == [{"rows": 4}]
    assert path.read_bytes() == before


def test_damage_deep_in_a_file_is_found_before_any_write(path):
    Database(path, write=True).add(record(n, 0.5) for n in range(500))
    content = bytearray(path.read_bytes())
    content[-4096:] = bytes(4096)
    path.write_bytes(content)
    with pytest.raises(TensorizeError, match="damaged"):
        Database(path, write=True)
    assert path.read_bytes() == content


def test_version_1_opens(path):
    execute(path, Path(__file__).with_name("database_v1.sql").read_text())
    assert dict(best_configs(path, "x86:avx2")) == {"gemm": [{"rows": 4}]}
    assert dict(best_configs(path, "cuda:sm_80")) == {"gemm": [{"order": "mn", "stages": 3}]}
    listed = list_database(path)["workloads"]
    assert [(row["target"], row["records"], row["evidence"]) for row in listed] == [
        ("cuda:sm_80", 1, "estimated"),
        ("x86:avx2", 3, "hardware"),
    ]
    assert best_rows(path, record(4, 0.5)) == [4]
