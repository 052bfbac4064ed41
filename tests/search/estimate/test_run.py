"""`tune --runner estimate`. Nothing here runs on the chips that it names."""

import itertools
import json
import re
from dataclasses import replace

import pytest
from support.command_line import run_json
from support.products import program_of

import tensorize
from tensorize.compiler.build import build
from tensorize.graph.policy import Policy
from tensorize.runtime.artifact import Artifact
from tensorize.search.estimate import run as estimate
from tensorize.search.estimate.shortlist import shortlist
from tensorize.search.extract import extract
from tensorize.search.job import Job
from tensorize.search.records.database import Database
from tensorize.search.records.record import MARGIN, Record, spell


def run_here(program, db, trials=None, seconds=None):
    job = Job(None, {}, Policy(), None, db, trials, seconds, 0, None)
    return estimate.Estimation(job, [program], lambda message: None).run()


@pytest.mark.parametrize(
    "target, dtype",
    [
        *((x, "float16") for x in ("cuda:sm_80", "rocm:gfx942", "intel:pvc")),
        ("aarch64:neon", "float32"),
        pytest.param("aarch64:sme2", "float32", marks=pytest.mark.slow),
        pytest.param("x86:sapphirerapids", "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_estimates_reach_compile_and_the_result_is_right(tmp_path, target, dtype):
    db, path = tmp_path / "t.db", tmp_path / "m.tzm"
    workload = ("mk,kn->mn", "--size", "m=70,n=40,k=300", "--dtype", dtype, "--target", target)
    said = run_json("tune", *workload, "--runner", "estimate", "--trials", 3, "--db", db)
    assert (said["trials"], said["failed"], said["evidence"]) == (3, 0, "estimated")
    (kernel,) = said["kernels"]
    assert kernel["default_ms"] is None and kernel["tuned_ms"] is None
    records = Database(db).records()
    assert [record.evidence for record in records] == ["estimated"] * 3
    best = min(records, key=lambda record: record.ratio)
    assert kernel["config"] == (best.config if best.ratio < 1 - MARGIN else None)
    if (
        kernel["config"] is None
    ):  # the default is often the best, and there would be nothing to build
        Database(db, write=True).add([replace(best, seconds=0.9, date="9999")])

    run_json("compile", *workload, "--db", db, "-o", path)
    program = program_of(target, dtype, m=70, n=40, k=300)
    recorded, default = (_code(build(program, {best.key: x})[0]) for x in ([best.config], []))
    assert _code(Artifact.load(path)) == recorded != default
    assert run_json("verify", *workload, "--db", db)["ok"]


def _code(artifact):
    """Without LLVM's metadata, which holds addresses."""
    sources = (
        x for name, x in sorted(artifact.files.items()) if name.endswith((".cu", ".cl", ".ll"))
    )
    return [re.sub(rb"!.*", b"", source) for source in sources]


def test_a_run_resumes_shows_no_time_and_yields_to_any_measurement(tmp_path):
    db, program = tmp_path / "t.db", program_of("x86:avx2", m=64, n=8, k=4096)
    first, second = run_here(program, db, 3), run_here(program, db, 2)
    assert [(x.trials, x.reused) for x in (first, second)] == [(3, 0), (2, 3)]
    records = Database(db).records()
    assert len({spell(record.config) for record in records}) == 5
    assert second.kernels[0].config and second.kernels[0].relative_cost < 1
    assert not re.search(r"\b[mu]s\b|speedup", str(second))
    shown = json.dumps(run_json("db", "show", records[0].key, "--db", db))
    assert "estimated" in shown and not re.search(r'(ms|seconds)": \d', shown)

    worst = max(records, key=lambda record: record.ratio)
    names = {"key": worst.key, "chip": worst.chip, "device": "a chip", "config": worst.config}
    Database(db, write=True).add([Record(**names, seconds=0.97, default_seconds=1.0)])
    assert run_here(program, db, 1).kernels[0].config == worst.config


def test_a_candidate_that_aborts_the_compiler_costs_one_trial(tmp_path, monkeypatch):
    program = program_of("x86:avx2", m=64, n=64, k=64)
    (task,) = extract([program])
    culprit, compile_all = list(itertools.islice(shortlist(task, 0), 2))[1], estimate.compile_all

    def faulty(target, kernel, configs):
        if culprit in configs:
            raise SystemExit(9)
        return compile_all(target, kernel, configs)

    monkeypatch.setattr(estimate, "compile_all", faulty)
    result = run_here(program, tmp_path / "t.db", 3)
    assert (result.trials, result.failed) == (3, 1)
    assert [x.config for x in Database(tmp_path / "t.db").records() if x.failure] == [culprit]


def test_a_workload_with_no_contraction(tmp_path):
    result = tensorize.tune(
        "ij->ji", "cuda:sm_80", db=tmp_path / "t.db", runner="estimate", sizes={"i": 4, "j": 4}
    )
    assert result.trials == 0 and "Nothing to tune" in str(result)
