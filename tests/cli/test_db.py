import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.command_line import refusal, run, run_json

from tensorize.search.records.database import Database, best_configs
from tensorize.search.records.record import Record


def record(rows, ratio, key="gemm m=12", **changes):
    outcome = {"seconds": ratio, "default_seconds": 1.0} if ratio else {"failure": "it crashed"}
    fields = {"chip": "x86:avx2", "device": "cpu", "threads": 2, **outcome, **changes}
    return Record(key=key, config={"rows": rows}, features=(0.1, 2.0), **fields)


RECORDS = [
    record(1, 0.5),
    record(1, 0.7),
    record(2, 0.8),
    record(3, 1.2),
    record(4, None),
    record(5, 0.6, key="gemm m=128"),
    record(6, 0.9, chip="cuda:sm_80", evidence="estimated", device="é"),
]


def made(path, records):
    Database(path, write=True).add(records)
    return path


@pytest.fixture
def db(tmp_path):
    return made(tmp_path / "tuned.db", RECORDS)


def test_show_marks_what_compile_uses_and_gives_no_time_for_an_estimate(db):
    estimated, measured = run_json("db", "show", "m=12", "--db", db)["workloads"]
    assert [(x["config"]["rows"], x["used"], x["ms"]) for x in measured["configs"]] == [
        *[(1, True, 700), (2, False, 800), (3, False, 1200), (4, False, None)]
    ]
    assert [(x["evidence"], x["ms"]) for x in estimated["configs"]] == [("estimated", None)]
    text = run("db", "show", "--target", "avx2", "--db", db).stdout
    assert "it crashed" in text and "m=128" in text and "cuda" not in text
    assert "db list" in refusal("db", "show", "conv", "--db", db)


def test_merge_adds_each_record_once_and_a_bad_source_changes_nothing(tmp_path, db):
    a, b, out = made(tmp_path / "a", RECORDS[:4]), made(tmp_path / "b", RECORDS[2:]), tmp_path / "o"
    assert "does not exist" in refusal("db", "merge", a, tmp_path / "c", "--db", out)
    assert not out.exists()
    assert run_json("db", "merge", a, b, "--db", out)["added"] == len(RECORDS)
    assert run_json("db", "merge", out, a, "--db", out)["added"] == 0
    assert run("db", "export", "--db", out).stdout == run("db", "export", "--db", db).stdout


def test_an_export_is_stable_and_comes_back_whole(tmp_path, db):
    text, again = tmp_path / "records.jsonl", tmp_path / "again.db"
    assert run_json("db", "export", text, "--db", db)["records"] == len(RECORDS)
    backwards = made(tmp_path / "backwards.db", RECORDS[::-1])
    assert run("db", "export", "--db", backwards).stdout == text.read_text()
    assert run_json("db", "import", text, "--db", again)["skipped"] == []
    assert Database(again).records() == Database(db).records()
    before = set(text.read_text().splitlines())
    made(db, [record(9, 0.9)])
    (changed,) = {*run("db", "export", "--db", db).stdout.splitlines()} ^ before
    assert '{"rows":9}' in changed


def test_an_export_never_replaces_a_database(tmp_path, db):
    other = made(tmp_path / "other.db", RECORDS)
    assert "also read" in refusal("db", "export", "-o", db, "--db", db)
    assert "is a database" in refusal("db", "export", other, "--db", db)
    assert Database(other).records() == Database(db).records() == RECORDS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_import_takes_all_that_is_whole_and_names_the_rest(tmp_path, db, encoding):
    heading, *lines = run("db", "export", "--db", db).stdout.splitlines()
    mistyped = json.dumps(json.loads(lines[0]) | {"threads": "two"})
    torn = [heading, "", lines[0][:50], lines[1][:60] + lines[2], "[1]", mistyped, "  ", *lines[3:]]
    path = tmp_path / "torn.jsonl"
    path.write_bytes("\r\n".join([*torn, lines[0][:-1]]).encode(encoding))
    result = run_json("db", "import", path, "--db", tmp_path / "new.db")
    assert result["added"] == len(RECORDS) - 2
    assert [x["line"] for x in result["skipped"]] == [3, 4, 5, 6, 12]
    assert "line 12" in run("db", "import", path, "--db", db).stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"notes\n\xff", "holds no tuning records"),
        (b"SQLite format 3\0", "db merge"),
        (b'{"format": "tensorize tuning records", "version": 2}', "Upgrade"),
    ],
)
def test_import_refuses_other_files_and_creates_nothing(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    assert message in refusal("db", "import", tmp_path / "file", "--db", tmp_path / "new.db")
    assert not (tmp_path / "new.db").exists()


def test_prune_keeps_what_compile_uses(db):
    def used():
        return {key: configs[0] for key, configs in best_configs(db, "x86:avx2").items()}

    before = used()
    assert run_json("db", "prune", "--keep", 0, "--dry-run", "--db", db)["removed"] == 7
    assert run_json("db", "prune", "--db", db)["removed"] == 1
    assert run_json("db", "prune", "--keep", 1, "--db", db)["kept"] == 3
    assert used() == before
    assert run_json("db", "prune", "m=128", "--keep", 0, "--db", db)["removed"] == 1
    assert list(used()) == ["gemm m=12"]


def test_check_names_damage_and_prune_removes_it(db):
    assert run_json("db", "check", "--db", db)["records"] == len(RECORDS)
    with closing(sqlite3.connect(db)) as sql, sql:
        sql.execute("UPDATE record SET config = '[4' WHERE rowid = 3")
        sql.execute("UPDATE record SET device = CAST(x'ff' AS TEXT) WHERE rowid = 4")
    result = run_json("db", "check", "--db", db, status=1)
    assert [x[:9] for x in result["faults"]] == ["Record 3:", "Record 4:"]
    run_json("db", "prune", "--db", db)
    assert run_json("db", "check", "--db", db)["ok"]
    db.write_bytes(db.read_bytes()[:5000])
    assert "damaged" in run_json("db", "check", "--db", db, status=1)["faults"][0]


def test_an_export_of_version_1_opens(tmp_path):
    stored = Path(__file__).parents[1] / "search" / "records" / "export_v1.jsonl"
    result = run_json("db", "import", stored, "--db", tmp_path / "new.db")
    assert (result["added"], result["skipped"]) == (len(stored.read_text().splitlines()) - 1, [])
    assert dict(best_configs(tmp_path / "new.db", "x86:avx2")) == {"gemm": [{"rows": 4}]}
