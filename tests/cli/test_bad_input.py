"""Each ends with exit status 2 and one message that names the thing and the fix."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.command_line import refusal, run, run_json

import tensorize
from tensorize.workloads.builder import GraphBuilder

IDS = np.array([[0, 9, 3]])
COMMANDS = [("check",), ("compile", "-o", "old.tzm"), ("verify",), ("bench",)]


def embedding(operator="Relu", **attributes):
    graph = GraphBuilder("embedding", {"ids": ("int64", (1, 3))})
    rows = graph.node("table", "Gather", graph.weight("table", (10, 16), 1), "ids")
    rows = graph.node("odd", operator, rows, **attributes)
    graph.node("head", "MatMul", rows, graph.weight("head", (16, 16), 1))
    return graph.finish("y", ("float32", (1, 3, 16)))


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    path = tmp_path_factory.mktemp("artifact") / "m.tzm"
    tensorize.compile(embedding()).save(path)
    return path


@pytest.fixture(autouse=True)
def files(artifact, tmp_path):
    onnx.save(embedding(), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", ids=IDS)
    shutil.copy(artifact, tmp_path)
    old = [tmp_path / "old.tzm", tmp_path / "old.npz"]
    for path in old:
        path.write_text("precious")
    yield
    assert [path.read_text() for path in old] == ["precious"] * 2
    assert not list(tmp_path.glob(".*"))


def damage(name, how):
    path = Path(name)
    if how == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: 0 if how == "empty" else path.stat().st_size // 2])


@pytest.mark.parametrize("how", ["missing", "empty", "truncated"])
def test_damaged_files(how):
    damage("in.npz", how)
    assert "in.npz" in refusal("run", "m.tzm", "--inputs", "in.npz", "--outputs", "old.npz")
    assert "numpy.savez" in refusal("verify", "m.onnx", "--inputs", "in.npz")
    damage("m.onnx", how)
    for command in COMMANDS:
        assert "m.onnx" in refusal(*command, "m.onnx")
    damage("m.tzm", how)
    for command in ("run", "m.tzm", "--outputs", "old.npz"), ("bench", "m.tzm"):
        message = refusal(*command)
        assert "m.tzm" in message and "tensorize compile" in message


@pytest.mark.parametrize(("operator", "domain"), [("Frobnicate", ""), ("Relu", "acme")])
def test_an_unknown_operator_is_reported_by_check_and_refused_by_the_rest(operator, domain):
    model = embedding(operator, domain=domain)
    if domain:
        model.opset_import.append(onnx.helper.make_opsetid(domain, 1))
    model.graph.value_info.append(
        onnx.helper.make_tensor_value_info(f"/odd/{operator}_output", 1, (1, 3, 16))
    )
    onnx.save(model, "m.onnx")
    (report,) = run_json("check", "m.onnx")["targets"]
    assert [x["source"] for x in report["not_imported"]] == [f"/odd/{operator}"]
    assert [x["source"] for x in report["blocks"]] == ["/head/MatMul"]
    failed = run("check", "m.onnx", "--fail-under", 0)
    assert failed.status == 1 and f"/odd/{operator}" in failed.stdout
    for command in COMMANDS[1:]:
        assert (domain or operator) in refusal(*command, "m.onnx")


@pytest.mark.parametrize(
    ("arrays", "named"),
    [
        ({"idz": IDS}, ["idz", "ids"]),
        ({"ids": IDS, "extra": IDS}, ["extra"]),
        ({}, ["ids"]),
        ({"ids": IDS[:, :2]}, ["ids", "2", "3"]),
        ({"ids": IDS[0]}, ["ids", "3"]),
        ({"ids": IDS.astype("float32")}, ["ids", "float32", "int64"]),
        ({"ids": IDS.astype(str)}, ["ids", "int64"]),
        ({"ids": IDS.astype(object)}, ["in.npz"]),
        ({"ids": IDS + 1}, ["ids", "10"]),
        ({"ids": IDS - 99}, ["ids", "10"]),
    ],
)
def test_wrong_inputs(arrays, named):
    np.savez("in.npz", **arrays)
    for command in (
        ("run", "m.tzm", "--outputs", "old.npz"),
        ("verify", "m.onnx"),
        ("bench", "m.tzm"),
    ):
        message = refusal(*command, "--inputs", "in.npz")
        assert all(word in message for word in named), message


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--target", "x86:pentium99"), "pentium99"),
        (("--target", "abacus"), "abacus"),
        (("--precision", "int3"), "bf16"),
        (("--instruction", "nonesuch"), "nonesuch"),
        (("--shape", "idz=1x3"), "idz"),
        (("--shape", "ids=big"), "ids=1x128"),
        (("--size", "n=1"), "--shape"),
        (("--nonesuch",), "--help"),
    ],
)
def test_wrong_flags(command, flags, named):
    assert named in refusal(*command, "m.onnx", *flags)


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("compile m.onnx", "--output"),
        ("compile m.onnx -o nowhere/m.tzm", "nowhere/m.tzm"),
        ("compile m.onnx -o .", "folder"),
        ("compile m.onnx -o m.onnx", "also read"),
        ("compile m.onnx -o old.tzm --emit in.npz", "Cannot write into in.npz"),
        ("compile m.onnx -o old.tzm --db in.npz", "not a tuning database"),
        ("compile m.tzm -o old.tzm", "compiled artifact"),
        ("run m.onnx", "tensorize compile"),
        ("run m.tzm --inputs in.npz --outputs in.npz", "also read"),
        ("run m.tzm --threads 0", "--threads"),
        ("check m.onnx --fail-under 90", "0.9"),
        ("verify m.onnx --tolerance nan", "1e-4"),
        ("bench m.onnx --against onxruntime", "Did you mean onnxruntime"),
        ("bench m.onnx --against numpy", "numpy cannot run"),
        ("bench m.tzm --against onnxruntime", "name the workload"),
        ("db list --db none.db", "none.db"),
        ("chek m.onnx", "chek"),
        ("tune m.onnx --time -1", "--time"),
        ("tune m.onnx --runner elsewhere", "--runner local"),
    ],
)
def test_wrong_usage(command, named):
    assert named in refusal(*command.split())
    assert named in run_json(*command.split(), status=2)["error"]


@pytest.mark.parametrize(
    ("command", "named"),
    [("tune none.onnx", "none.onnx"), ("tune m.onnx --target abacus", "abacus")],
)
def test_errors_come_back_from_the_tuning_process(command, named):
    assert named in refusal(*command.split(), "--trials", 1)


def test_without_onnxruntime_bench_says_how_to_get_it_and_verify_falls_back(monkeypatch):
    assert run_json("verify", "m.onnx")["reference"] == "onnxruntime"
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    message = refusal("bench", "m.onnx", "--against", "onnxruntime", status=3)
    assert "pip install onnxruntime" in message
    verified = run_json("verify", "m.onnx")
    assert (verified["ok"], verified["reference"]) == (True, "onnx.reference")
