from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tvm
from support.command_line import refusal, run, run_json
from tvm.script import ir as I
from tvm.script import relax as R

import tensorize
from tensorize.support import host
from tensorize.workloads import catalog

MATMUL = ("ik,kj->ij", "--size", "i=33,j=48,k=64")
RANDOM = np.random.default_rng(0)
W1, W2 = (RANDOM.standard_normal(shape, "float32") for shape in ((32, 48), (48, 16)))


@I.ir_module
class Perceptron:
    @R.function
    def main(x: R.Tensor(("rows", 32), "float32")):
        with R.dataflow():
            hidden = R.matmul(x, R.const(W1))
            scores = R.matmul(R.nn.relu(hidden), R.const(W2))
            R.output(scores)
        return scores


def assert_is_perceptron(x, scores):
    np.testing.assert_allclose(scores, np.maximum(x @ W1, 0) @ W2, atol=1e-3)


@pytest.mark.parametrize("name", ["model.py", "model.json"])
def test_a_relax_file_goes_through_every_command(name):
    is_script = name.endswith(".py")
    Path(name).write_text(
        Perceptron.script(show_meta=True) if is_script else tvm.ir.save_json(Perceptron)
    )
    model, x = (name, "--shape", "rows=24"), RANDOM.standard_normal((24, 32), "float32")
    np.savez("in.npz", x=x)

    (report,) = run_json("check", *model)["targets"]
    blocks = [(block["source"], block["macs"]) for block in report["blocks"]]
    assert blocks == [("hidden", 24 * 32 * 48), ("scores", 24 * 48 * 16)]
    assert "rows=128" in run("check", name).stdout

    tuned = run_json("tune", *model, "--db", "t.db", "--trials", 2, "--seed", 1)
    assert (tuned["trials"], tuned["reused"], tuned["evidence"]) == (2, 0, "hardware")
    listed = run_json("db", "list", "--db", "t.db")
    assert listed["records"] == sum(x["records"] for x in listed["workloads"]) >= 2
    assert listed["workloads"][0]["key"] in run("db", "list", "--db", "t.db").stdout

    compiled = run_json("compile", *model, "--db", "t.db", "-o", "m.tzm", "--emit", "made")
    assert compiled["outputs"] == [{"name": "scores", "shape": [24, 16], "dtype": "float32"}]
    assert {".ll", ".s"} <= {path.suffix for path in Path("made").iterdir()}
    ran = run_json("run", "m.tzm", "--inputs", "in.npz", "--outputs", "out.npz", "--threads", 1)
    assert ran["evidence"] == "hardware"
    assert_is_perceptron(x, np.load("out.npz")["scores"])

    verified = run_json("verify", name, "--inputs", "in.npz")  # the inputs bind `rows`
    assert (verified["ok"], verified["reference"], verified["tolerance"]) == (True, "tvm", 1e-4)
    for timed in run_json("bench", *model), run_json("bench", "m.tzm", "--inputs", "in.npz"):
        assert [(x["engine"], x["median_ms"] > 0) for x in timed["results"]] == [
            ("tensorize", True)
        ]
    assert "onnxruntime cannot run" in refusal("bench", *model, "--against", "onnxruntime")


def test_a_relax_module_goes_through_every_function():
    options, x = {"shapes": {"x": (5, 32)}}, RANDOM.standard_normal((5, 32), "float32")
    before = tvm.ir.save_json(Perceptron)
    assert [block.source for block in tensorize.check(Perceptron, **options).blocks] == [
        "hidden",
        "scores",
    ]
    assert tensorize.tune(Perceptron, db="t.db", trials=2, **options).trials == 2
    tensorize.compile(Perceptron, db="t.db", **options).save("m.tzm")
    assert_is_perceptron(x, tensorize.load("m.tzm").run({"x": x})["scores"])
    assert tensorize.verify(Perceptron, inputs={"x": tvm.runtime.tensor(x)}).ok
    assert tvm.ir.save_json(Perceptron) == before


def test_check_has_a_report_for_each_target_and_can_fail():
    both = (*MATMUL, "--target", "x86:avx2", "--target", "X86:SapphireRapids")
    report = run_json("check", *both)
    assert (report["schema"], [x["coverage"] for x in report["targets"]]) == (1, [1, 0])
    failed = run("check", *both, "--fail-under", 0.9)
    assert failed.status == 1 and "Failed for x86:sapphirerapids" in failed.stdout
    assert max(map(len, failed.stdout.splitlines())) <= 80
    fix = report["targets"][1]["blocks"][0]["reason"]["fix"]
    assert run("check", *both, "--fail-under", 1, *fix.split()).status == 0


def test_types_that_numpy_lacks_travel_as_float32():
    Path("f.py").write_text(
        '@R.function\ndef main(x: R.Tensor((4,), "bfloat16")):\n'
        "    file = R.add(x, x)\n    return file"
    )
    x = np.float32([1, 1.001, -3.5, 1e30])
    np.savez("in.npz", x=x)
    run_json("compile", "f.py", "-o", "m.tzm")
    run_json("run", "m.tzm", "--inputs", "in.npz", "--outputs", "result")
    result = np.load("result")["file"]
    assert result.dtype == "float32"
    assert np.array_equal(result, 2 * x.astype(ml_dtypes.bfloat16).astype("float32"))
    assert run_json("verify", "f.py", "--inputs", "in.npz")["ok"]
    np.savez("raw.npz", x=x.astype(ml_dtypes.bfloat16))
    assert "as float32" in refusal("run", "m.tzm", "--inputs", "raw.npz")


def test_emulated_code_is_labelled_and_never_timed(monkeypatch):
    amx = (*MATMUL, "--dtype", "int8", "--target", "x86:sapphirerapids")
    run_json("compile", *amx, "-o", "m.tzm")
    ran = run_json("run", "m.tzm", "--emulate")
    assert ran["evidence"] == "emulated" and any("amx" in name for name in ran["executed"])
    without_amx = frozenset(name for name in host.features() if "amx" not in name)
    monkeypatch.setattr(host, "features", lambda: without_amx)
    verified = run_json("verify", *amx)
    assert (verified["ok"], verified["evidence"], verified["max_error"]) == (True, "emulated", 0)
    assert "emulated" in refusal("bench", "m.tzm", status=3)


def test_suites_are_taken_whole_except_by_compile(monkeypatch):
    members = ["gemm20/m64_n64_k64", "gemm20/m17_n19_k333"]
    monkeypatch.setattr(catalog, "members", lambda name: members if name == "gemm20" else [])
    assert [x["source"] for x in run_json("check", "gemm20")["targets"][0]["blocks"]] == members
    verified = run_json("verify", "gemm20")
    assert verified["ok"] and [x["workload"] for x in verified["members"]] == members
    timed = run("bench", "gemm20", "--against", "numpy").stdout
    assert "m17_n19_k333" in timed and "geometric mean" in timed
    assert members[0] in refusal("compile", "gemm20", "-o", "m.tzm")
