import itertools
import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.command_line import COMMAND

import tensorize
from tensorize.compiler import passes
from tensorize.compiler.build import build
from tensorize.frontend.load import load_workload
from tensorize.graph.policy import Policy
from tensorize.kernels.key import contraction_key
from tensorize.search import tuning
from tensorize.search.records.database import Database, best_configs
from tensorize.search.records.record import Record, spell
from tensorize.search.records.upkeep import list_database
from tensorize.support import host
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.targets.parse import parse_target

PRODUCT = {"workload": "mk,kn->mn", "sizes": "m=24,n=80,k=48"}


@pytest.fixture
def db(tmp_path):
    return tmp_path / "tuned.db"


@pytest.fixture
def in_worker(monkeypatch):
    def change(call):
        code = f"from support import tuning_faults; tuning_faults.{call}; {tuning.WORKER}"
        monkeypatch.setattr(tuning, "WORKER", code)

    return change


def layers(*widths):
    """A chain of products with constant weights, the first followed by a ReLU."""
    rng, nodes, weights, value = np.random.default_rng(0), [], [], "x"
    for at, shape in enumerate(itertools.pairwise(widths)):
        weights.append(numpy_helper.from_array(rng.normal(size=shape).astype("f4"), f"w{at}"))
        nodes.append(helper.make_node("MatMul", [value, f"w{at}"], [value := f"y{at}"], f"fc{at}"))
        if at == 0:
            nodes.append(helper.make_node("Relu", [value], [value := "relu"]))
    ends = [("x", widths[0]), (value, widths[-1])]
    x, y = ([helper.make_tensor_value_info(v, TensorProto.FLOAT, [24, n])] for v, n in ends)
    graph = helper.make_graph(nodes, "layers", x, y, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


SCRIPT = """
import json, logging, sys
import tensorize
print("started")
result = tensorize.tune("mk,kn->mn", sizes="m=24,n=80,k=48", db=sys.argv[1], trials=5, threads=1)
assert not {"xgboost", "tvm.s_tir.tensor_intrin"} & set(sys.modules)
assert not logging.root.handlers
print(json.dumps(result.to_json()))
"""


def test_a_script_without_a_guard_tunes_and_a_second_run_goes_on(db, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py", db], cwd=tmp_path, capture_output=True)
    started, printed = done.stdout.decode().splitlines()
    first = json.loads(printed)
    assert started == "started" and b"Trial 1 of 5" in done.stderr
    assert [first[x] for x in ("trials", "reused", "failed", "evidence")] == [5, 0, 0, "hardware"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["script.py", "tuned.db"]

    second = tensorize.tune(**PRODUCT, db=db, trials=3, threads=1)
    assert (second.trials, second.reused) == (3, 5)
    assert "3 in" in str(second) and "speedup" in str(second)
    records = Database(db).records()
    assert len({spell(record.config) for record in records}) == len(records) == 8
    assert {(record.device, record.threads) for record in records} == {(host.processor(), 1)}
    assert tensorize.verify(**PRODUCT, db=db).ok


def test_a_crash_a_wrong_answer_or_a_hang_costs_one_trial(db, in_worker):
    in_worker("bad_candidates()")
    result = tensorize.tune(layers(48, 80), db=db, trials=7, threads=1)
    assert (result.trials, result.failed) == (7, 4)
    failures = " ".join(record.failure or "" for record in Database(db).records())
    for cause in ("Aborted", "output is wrong", "Segmentation fault", "did not finish"):
        assert cause in failures


@pytest.mark.parametrize(
    ("first", "again", "in_model", "speedup"),
    [(0.5, 1.1, 0.5, None), (0.5, 0.5, 1.1, None), (0.5, 0.6, 0.8, 1.25)],
    ids=["lucky once", "slower in the model", "faster throughout"],
)
def test_only_what_wins_every_timing_is_used(db, in_worker, first, again, in_model, speedup):
    in_worker(f"scripted_times({first}, {again}, {in_model})")
    result = tensorize.tune(layers(48, 48, 48), db=db, trials=2, threads=1)
    (kernel,) = result.kernels
    assert (kernel.source, kernel.uses, list_database(db)["records"]) == ("fc0", 2, 2)
    assert kernel.default_ms / kernel.tuned_ms == pytest.approx(speedup or 1)
    used = best_configs(db, parse_target("host").chip.identity).get(kernel.key, [None])[0]
    assert used == kernel.config and (used is None) == (speedup is None)


def test_a_killed_run_keeps_what_it_measured(db, in_worker):
    in_worker("killed_after_two_trials()")
    with pytest.raises(TensorizeError, match=r"ended early \(Killed\)"):
        tensorize.tune(**PRODUCT, db=db, trials=50)
    assert len(Database(db).records()) == 2


def test_ctrl_c_keeps_every_trial_that_was_reported(db):
    command = [*COMMAND, "tune", PRODUCT["workload"], "--size", PRODUCT["sizes"], "--db", db]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as tune:
        reported = next(line for line in tune.stderr if line.startswith("Trial"))
        os.killpg(tune.pid, signal.SIGINT)
        assert "Traceback" not in tune.stderr.read()
    assert tune.returncode == 130
    assert len(Database(db).records()) >= int(re.search(r"\d+", reported)[0]) > 0


def test_a_candidate_that_the_deadline_cuts_short_is_no_failure(db, in_worker):
    in_worker("out_of_time_in_the_second_race()")
    result = tensorize.tune(**PRODUCT, db=db, time=600)
    assert (result.trials, result.failed, len(Database(db).records())) == (1, 0, 1)


def test_a_full_disk_is_not_held_against_a_candidate(db, in_worker):
    in_worker("full_disk()")
    with pytest.raises(MissingToolError, match="room in TMPDIR"):
        tensorize.tune(**PRODUCT, db=db, trials=2)
    assert Database(db).records() == []


def test_a_model_without_contractions_has_nothing_to_tune(db):
    result = tensorize.tune("mk->km", sizes="m=4,k=4", db=db)
    assert (result.trials, result.kernels) == (0, ()) and "Nothing to tune" in str(result)


def test_an_absent_chip_is_a_missing_tool(db, in_worker):
    absent = "x86:sapphirerapids"
    if parse_target(absent).chip.features <= host.features():
        in_worker("without_amx()")
    with pytest.raises(MissingToolError, match="Tune on a machine that has one"):
        tensorize.tune(**PRODUCT, target=absent, db=db, trials=1)
    assert not db.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": -1}, "--trials"),
        ({"trials": 2.5}, "--trials"),
        ({"time": 0}, "--time"),
        ({"time": float("nan")}, "--time"),
        ({"threads": 0}, "--threads"),
        ({"seed": "x"}, "--seed"),
        ({"workload": "missing.onnx"}, "does not exist"),
    ],
)
def test_bad_input_is_named_and_creates_no_database(db, options, message):
    with pytest.raises(TensorizeError, match=message):
        tensorize.tune(**PRODUCT | options, db=db)
    assert not db.exists()


def test_compile_builds_the_best_record_and_else_the_default(db):
    target = parse_target("x86:avx2")
    program = passes.prepare(load_workload(**PRODUCT), target, Policy())
    (kernel,) = program.kernels
    key, space = contraction_key(kernel), target.space(kernel)
    good, better = (space.normalise({**space.default, "rows": n}) for n in (1, 2))

    def text(artifact):  # without the metadata, which holds addresses
        return artifact.files["contraction_0.ll"].partition(b"\n!")[0]

    def code(config):
        return text(build(program, {key: [config]})[0])

    def compiled_after(config, seconds, chip="x86:avx2"):
        times = {"seconds": seconds, "default_seconds": 1.0}
        record = Record(key=key, chip=chip, device="any", config=config, **times)
        Database(db, write=True).add([record])
        return text(tensorize.compile(**PRODUCT, target="x86:avx2", db=db)._artifact)

    assert code(space.default) != code(better) != code(good)
    assert compiled_after(better, 0.1, chip="x86:znver4") == code(space.default)
    assert compiled_after(good, 1.2) == code(space.default)
    assert compiled_after(good, 0.8) == code(good)
    assert compiled_after(better, 0.7) == code(better)
    with pytest.warns(UserWarning, match="Skipped the tuning record.*another release"):
        assert compiled_after({"a knob of another release": 1}, 0.1) == code(better)


def test_the_deadline_also_ends_learning_from_the_database(db, in_worker):
    in_worker("slow_to_learn()")
    assert tensorize.tune(**PRODUCT, db=db, time=7200).trials == 0


def test_the_command_writes_a_page_with_a_dot_for_each_trial(db, tmp_path):
    page = tmp_path / "curves.html"
    command = [sys.executable, "-m", "tensorize", "tune", "mk,kn->mn", "--size", PRODUCT["sizes"]]
    command += ["--db", db, "--trials", "2", "--threads", "1", "--html"]
    refused = subprocess.run([*command, db], capture_output=True)
    assert refused.returncode == 2 and not db.exists()
    subprocess.run([*command, page], check=True, capture_output=True)
    assert page.read_text().count("<circle") == 2
