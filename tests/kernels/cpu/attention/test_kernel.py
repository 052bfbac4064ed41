"""The CPU's attention kernel gives what the unfused graph gives."""

import numpy as np
import pytest
from support.attention_models import LOWEST, attention, unfused
from support.guard_pages import in_child, run_between_guard_pages
from support.onnx_graphs import by_onnxruntime

import tensorize
from tensorize.runtime.model import artifact_of

CASES = {
    "ragged": {"queries": 83, "keys": 131, "depth": 20, "width": 7},
    "several tasks": {"queries": 601, "keys": 70, "depth": 16, "heads": 1, "scale": "before"},
    "causal": {"queries": 150, "keys": 150, "causal": "constant"},
    "causal with a past": {"queries": 70, "keys": 201, "causal": "positions", "scale": None},
    "more queries than keys": {"queries": 150, "keys": 40, "causal": "where"},
    "masked rows are NaN": {"mask": "boolean"},
    "masked rows are zero": {"mask": "bias", "guard": True, "causal": "where"},
    "masked rows are averages": {
        "queries": 140,
        "keys": 140,
        "mask": "keys",
        "causal": "positions",
        "fill": LOWEST,
        "batch": 2,
        "guard": True,
    },
    "grouped queries": {"heads": 6, "groups": 2, "causal": "constant", "cap": 3},
    "float16": {"dtype": "float16", "mask": "added", "fill": -65504, "causal": "where"},
    "one query": {"queries": 1, "keys": 37, "depth": 20, "width": 135, "mask": "keys", "batch": 2},
    "a grouped step": {
        "queries": 1,
        "heads": 4,
        "groups": 2,
        "mask": "keys",
        "batch": 2,
        "guard": True,
    },
}


def fused(proto, **options):
    compiled = tensorize.compile(proto, **options)
    assert any(x.kernel.startswith("attention") for x in artifact_of(compiled).plan.steps)
    return compiled


def assert_close(got, wanted, tolerance=1e-5):
    assert got.dtype == wanted.dtype
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance)  # and NaN in the same places


@pytest.mark.parametrize("name", CASES)
def test_it_equals_the_unfused_graph(name):
    proto, inputs = attention(**CASES[name])
    with unfused():
        wanted = tensorize.compile(proto).run(inputs)["Y"]
    got = fused(proto).run(inputs)["Y"]
    if name.startswith("masked rows"):
        average = np.broadcast_to(inputs["V"].mean(1, keepdims=True), (*got.shape[:1], 1, 64))
        kinds = {"NaN": np.isnan(got), "zero": got == 0, "averages": abs(got - average) < 1e-6}
        assert kinds[name.split()[-1]][-1, 1].all()
    assert_close(got, wanted, 4e-3 if got.dtype == np.float16 else 1e-5)


@pytest.mark.parametrize(
    ("target", "options", "instructions"),
    [
        ("x86:avx2", {}, ["avx2.fma"]),
        ("x86:avx512", {}, ["avx512.fma"]),
        ("x86:znver4", {"precision": "bf16"}, ["avx512.dot"]),
        ("x86:sapphirerapids", {"precision": "bf16"}, ["amx.m16n16k32"]),
        (
            "x86:sapphirerapids",
            {"precision": "bf16", "keep_precision": "MatMul_S"},
            ["amx.m16n16k32", "avx512.fma"],
        ),
        ("aarch64:neon", {}, ["neon.fma"]),
        ("aarch64:neoverse-v1", {"precision": "bf16"}, ["neon.mmla"]),
    ],
)
def test_on_each_instruction(target, options, instructions):
    proto, inputs = attention(75, 90, 21, 19, 4, 2, 2, causal="positions", mask="keys", guard=True)
    compiled = fused(proto, target=target, **options)
    used = artifact_of(compiled).plan.instructions
    assert [x[: len(y)] for x, y in zip(used, instructions, strict=True)] == instructions
    tolerance = 3e-2 if options else 1e-5
    assert_close(compiled.run(inputs)["Y"], *by_onnxruntime(proto, inputs), tolerance)


def test_a_step_is_fused_even_where_a_stronger_unit_could_take_it():
    proto, inputs = attention(1, 70, heads=4, groups=2, scale="before")
    options = {"target": "x86:znver4", "precision": "bf16"}
    blocks = tensorize.check(proto, **options).blocks
    assert {(x.status, x.reason.code) for x in blocks} == {("unprofitable", "thin")}
    assert_close(fused(proto, **options).run(inputs)["Y"], *by_onnxruntime(proto, inputs))


def test_blocks_beyond_the_diagonal_are_skipped(tmp_path):
    def instructions(**mask):
        proto, inputs = attention(512, 512, heads=1, **mask)
        fused(proto, target="x86:sapphirerapids", precision="bf16").save(tmp_path / "model.tzm")
        emulated = tensorize.load(tmp_path / "model.tzm", emulate=True)
        emulated.run(inputs)
        return emulated.executed["amx.m16n16k32.bf16.f32"]

    assert instructions() == 2 * (512 // 16) ** 2
    assert instructions(causal="constant", fill=LOWEST) < 0.6 * 2 * (512 // 16) ** 2


@pytest.mark.parametrize("form", [{"mask": "bias"}, {"mask": "keys", "causal": "positions"}])
def test_one_artifact_serves_all_lengths_within_its_buffers(form):
    form |= {"depth": 12, "width": 20, "fill": LOWEST}
    proto, _ = attention(**form, varying=True)
    compiled = fused(proto)
    for queries, keys in (1, 1), (1, 70), (4, 9), (5, 16), (17, 65), (64, 64), (300, 333):
        inputs = attention(queries, keys, **form)[1]
        assert_close(compiled.run(inputs)["Y"], *by_onnxruntime(proto, inputs))
        in_child(run_between_guard_pages, compiled, inputs)


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("guard", [False, True])
def test_extreme_scores(queries, guard):
    """Largest scores that rise and fall by far more than `exp` can span, NaN and infinity."""
    proto, inputs = attention(queries, 200, heads=4, mask="bias", guard=guard)
    inputs["M"][:] = np.repeat([-3e38, -500, 1e4, -1e4, 200], 40) + inputs["M"].clip(-1, 1)
    inputs["M"][0, 1, :, 150] = 3e38
    inputs["M"][0, 2, 0, 7], inputs["M"][0, 3, 1, 190] = np.inf, np.uint32(2**31 - 1).view("f4")
    with unfused():
        wanted = tensorize.compile(proto).run(inputs)["Y"]
    assert (wanted[0, 1, 96:] == 0).all() if guard else np.isnan(wanted[0, 1, 96:]).all()
    assert_close(fused(proto).run(inputs)["Y"], wanted, 2e-3)  # 1e4 leaves a score three digits


def test_the_threads_do_not_change_the_result():
    proto, inputs = attention(300, 300, heads=3, causal="where")
    one, three = (fused(proto, threads=n).run(inputs)["Y"] for n in (1, 3))
    assert one.tobytes() == three.tobytes()
