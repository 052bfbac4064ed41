"""Bundles for an H100. The GPU is a mock, whose clock counts blocks: no time here is real."""

import json
import re
import sys

import pytest
from support.bundle_runs import start
from support.command_line import run_json
from support.onnx_graphs import model, node
from support.small_models import floats, prepare

import tensorize
from tensorize.bundle import fused, models, pack, ring, suite
from tensorize.bundle.contractions import Contraction, add_contractions
from tensorize.bundle.results import read_results
from tensorize.bundle.summary import summarise
from tensorize.graph.policy import Policy
from tensorize.targets.parse import parse_target

H100 = parse_target("h100")
PRODUCT = ("mk,kn->mn", "--size", "m=200,n=136,k=80", "--dtype", "float16", "--target", "h100")


def test_both_loops_are_measured_and_a_win_for_wgmma_reaches_compile(on_gpu, tmp_path):
    run_json("bundle", "pack", *PRODUCT, "--candidates", 2, "-o", tmp_path / "b.pyz")
    said = on_gpu(tmp_path / "b.pyz", capability=90, multiprocessors=1)
    assert "wgmma us" in said and "3 passed, 0 failed" in said
    variants = read_results(tmp_path / "results.json")["cases"][0]["variants"]
    assert [x["config"].get("loop") for x in variants] == [None, "wgmma", None]

    db = ("--db", tmp_path / "t.db")
    run_json("bundle", "import", tmp_path / "results.json", *db)
    run_json("compile", *PRODUCT, *db, "-o", tmp_path / "m.tzm")
    (name,) = tensorize.load(tmp_path / "m.tzm", emulate=True)._artifact.plan.instructions
    assert name == f"wgmma.m64n{variants[1]['config']['columns']}k16.f16.f32"


def test_the_peers_of_a_fused_layer_and_of_a_model(on_gpu, tmp_path):
    network = model([node("MatMul", "X W")], {"X": (70, 64)}, {"W": floats(64, 80)})
    with pack._writing(tmp_path / "b.pyz", H100) as writer:
        (kernel,) = fused.fused_program(H100, 64, 72, 32).kernels
        second, configs = fused.second_kernel(writer, H100, 64, 72), H100.space(kernel).starts[:1]
        add_contractions(
            writer, H100, [Contraction("gelu/x", kernel, configs, after_cublas=second)]
        )
        usual, asked = (prepare(network, "h100", Policy("fp16", (), x)) for x in (None, "wgmma"))
        models.add_model(writer, "model/x", usual, {}, {"--instruction wgmma": asked}, "minilm")
    said = on_gpu(tmp_path / "b.pyz", capability=90)
    assert "3 passed, 0 failed" in said and "PyTorch was not timed where torch cannot" in said

    results = read_results(tmp_path / "results.json")
    layer, whole = results["cases"]
    code = writer._code[second["variants"][0]["code"]]
    (blocks,) = (kernel["grid"][0] for kernel in code["facts"]["kernels"].values())
    assert layer["cublas"]["seconds"] * 1e3 == pytest.approx(3 + blocks)

    best = min(x["seconds"] for x in whole["variants"])
    whole["pytorch"] = {"seconds": 4 * best, "default_seconds": whole["variants"][0]["seconds"]}
    results["cases"].append(json.loads(json.dumps(whole)))
    results["cases"][-1]["pytorch"]["seconds"] = best
    assert re.search(r"model: 2\.00 x PyTorch, the geometric mean of 2", summarise(results))


@pytest.mark.slow
def test_the_checks_of_the_main_loop_pass_under_emulation(tmp_path):
    checks = list(ring.loop_checks(H100))
    assert all(x["loop"] == "wgmma" for check in checks for x in check.configs)
    assert any(x["alternate"] for check in checks for x in check.configs)
    checks += [
        x for x in suite.instruction_checks(H100) if re.search(r"n24k32\.(u8s8|e4m3e5)", x.name)
    ]
    with pack._writing(tmp_path / "b.pyz", H100) as writer:
        add_contractions(writer, H100, checks)
    assert " 0 failed." in start(sys.executable, tmp_path / "b.pyz", tmp_path, "--emulate")
