import re
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from support.command_line import run_json
from support.intel_kernels import HAS_COMPILER, LOOPS, compiled, contraction, generate, source_of

import tensorize
from tensorize.support import host
from tensorize.support.errors import MissingToolError
from tensorize.targets.intel import assemble, chips, tools
from tensorize.targets.intel.family import FAMILY
from tensorize.targets.parse import parse_target
from tensorize.workloads.benchmarks import intel_loops

needs_compiler = pytest.mark.skipif(
    not HAS_COMPILER, reason="Intel's compiler needs an x86-64 processor"
)
LARGE = dict.fromkeys("mnk", 4096)
SMALL = {"sizes": {"m": 24, "n": 40, "k": 48}, "dtype": "float16"}
A, B = (np.arange(x * y).reshape(x, y).astype("float16") % 7 for x, y in ((24, 48), (48, 40)))
STORED = Path(__file__).parents[2] / "runtime" / "stored" / "v1-pvc.tzm"


def assert_multiplies(model):
    np.testing.assert_array_equal(model.run({"A": A, "B": B})["out"], A.astype("float32") @ B)
    assert list(model.executed) == ["dpas.m8n16k16.f16.f32"]


@pytest.mark.parametrize(
    ("text", "chip"),
    [
        ("intel:PVC", "pvc"),
        ("Intel(R) Data Center GPU Max 1550", "pvc"),
        ("intel:Arc A770", "dg2"),
        ("dg2-g11", "dg2"),
        ("b580", "bmg"),
        ("opencl -model=bmg", "bmg"),
    ],
)
def test_chips_and_products_are_known(text, chip):
    assert parse_target(text).chip.name == f"intel:{chip}"


@pytest.mark.parametrize(
    ("text", "message"),
    [("intel:dg1", "no matrix engines"), ("intel:pvcc", "intel:pvc"), ("opencl", "names no")],
)
def test_other_chips_are_refused(text, message):
    with pytest.raises(tensorize.TensorizeError, match=message):
        parse_target(text)


def default_cases():
    for chip in ("dg2", "pvc"):
        for dtype, precision in [
            *((x, "keep") for x in ("float16", "bfloat16", "int8", "int4", "float32")),
            *(("float32", x) for x in ("fp16", "bf16", "tf32")),
        ]:
            is_quick = dtype == "float16"
            yield pytest.param(chip, dtype, precision, marks=() if is_quick else pytest.mark.slow)


@needs_compiler
@pytest.mark.parametrize(("chip", "dtype", "precision"), list(default_cases()))
def test_default_large_kernels_use_no_scratch(chip, dtype, precision):
    kernels = [
        contraction(chip, x, precision, sizes=LARGE, dtype=dtype)
        for x in ("mk,kn->mn", "mk,nk->mn")
    ]
    codes = [generate(kernel, chip) for kernel in kernels]
    if dtype == "float16":
        codes += [generate(kernels[0], chip, loop) for loop in LOOPS]
    usage = [usage for _, usage in compiled(source_of(codes), chip).values()]
    assert [x["spill_bytes"] for x in usage] == [0] * len(codes)
    assert not kernels[0].mapping.instruction or {x["registers"] for x in usage} == {256}


@needs_compiler
def test_scratch_is_seen_where_there_is_some():
    source = """__kernel void k(__global int* p) {
      int held[2000];
      for (int i = 0; i < p[0]; ++i) held[p[i]] = i;
      p[get_local_id(0)] = held[p[get_local_id(0)]];
    }"""
    assert compiled(source, "pvc")["k"][1]["spill_bytes"] >= 8000


@needs_compiler
@pytest.mark.parametrize(
    ("chip", "workload", "dtype", "loads"),
    [
        ("pvc", "mk,kn->mn", "float16", {"d16", "d16v"}),
        ("pvc", "mk,kn->mn", "int8", {"d16", "d8v"}),
        ("pvc", "mk,nk->mn", "float16", {"d16", "d32t"}),
        ("dg2", "mk,nk->mn", "float16", set()),
    ],
)
def test_the_compiler_keeps_the_block_loads_and_the_prefetches(chip, workload, dtype, loads):
    kernel = contraction(chip, workload, sizes=LARGE, dtype=dtype)
    codes = [generate(kernel, chip, stages=stages) for stages in (3, 1)]
    listings = compiled(source_of(codes), chip)
    # A prefetch is a load with no destination.
    prefetch = re.compile(r"send\.ugm \S+ +null .*; load")
    ahead, behind = listings["k0"][0], listings["k1"][0]
    assert prefetch.search(ahead) and not prefetch.search(behind)
    assert set(re.findall(r"load_block2d\.ugm\.(\w+)", behind)) == loads


@needs_compiler
def test_a_function_that_the_compiler_leaves_undefined_is_an_error():
    source = "int absent(int);\n__kernel void k(__global int* p) { p[0] = absent(p[1]); }"
    with pytest.raises(MissingToolError, match="does not know absent"):
        compiled(source, "pvc")
    with pytest.raises(tensorize.TensorizeError, match=r"refused.*undeclared"):
        compiled("__kernel void k() { x = 1; }", "pvc")


@needs_compiler
def test_emit_writes_source_binary_and_disassembly(tmp_path):
    model = tensorize.compile("mk,kn->mn", "pvc", emit=tmp_path, emulate=True, **SMALL)
    assert sorted(x.name for x in tmp_path.iterdir()) == [
        f"kernels0.{x}" for x in ("bin", "cl", "s")
    ]
    assert (tmp_path / "kernels0.bin").read_bytes()[:4] == b"\x7fELF"
    assert "dpas.8x8" in (tmp_path / "kernels0.s").read_text()
    assert "source_only" not in model._artifact.plan.facts
    assert_multiplies(model)


@needs_compiler
def test_a_chip_that_the_compiler_does_not_know_gets_source_and_says_so(monkeypatch, tmp_path):
    known = chips.CATALOG.by_name
    monkeypatch.setitem(known, "bmg", known["bmg"]._replace(device="newer"))
    artifact, options = tmp_path / "m.tzm", ["--size", "m=24,n=40,k=48", "--dtype", "float16"]
    written = run_json("compile", "mk,kn->mn", "--target", "bmg", "-o", artifact, *options)
    assert "too old for bmg" in written["source_only"]
    model = tensorize.load(artifact, emulate=True)
    assert list(model._artifact.files) == ["kernels0.cl"]
    assert_multiplies(model)


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(tools, "_candidates", lambda: iter(()))


@pytest.mark.usefixtures("no_compiler")
def test_a_missing_compiler_names_the_remedy(monkeypatch):
    monkeypatch.setattr(host, "architecture", lambda: "x86_64")
    with pytest.raises(MissingToolError, match="doctor --install intel"):
        tensorize.compile("mk,kn->mn", "pvc", **SMALL)
    assert FAMILY.examine().evidence == "none"
    assert tensorize.check("mk,kn->mn", "pvc", **SMALL).coverage == 1


@pytest.mark.usefixtures("no_compiler")
def test_where_the_compiler_does_not_exist_source_builds_and_runs(monkeypatch):
    with monkeypatch.context() as on_arm:
        on_arm.setattr(host, "architecture", lambda: "aarch64")
        assert FAMILY.install() == []
        assert FAMILY.examine().evidence in ("emulated", "hardware")
        model = tensorize.compile("mk,kn->mn", "pvc", emulate=True, **SMALL)
    assert "does not exist for aarch64" in model._artifact.plan.facts["source_only"]
    assert_multiplies(model)


@needs_compiler
def test_a_binary_is_built_once_for_each_source(monkeypatch):
    source = "__kernel void k(__global int* p) { p[0] = 1; }"
    first = compiled(source, "pvc")
    assert compiled(source.replace("1", "2"), "pvc") != first
    monkeypatch.setattr(assemble, "_run", None)
    assert compiled(source, "pvc") == first


def test_float64_is_refused_by_name_where_the_chip_has_none():
    with pytest.raises(tensorize.TensorizeError, match=r"float64.*intel:dg2 lacks"):
        tensorize.compile("mk,kn->mn", "dg2", sizes=SMALL["sizes"], dtype="float64")


def test_the_stored_artifact_runs():
    assert_multiplies(tensorize.load(STORED, emulate=True))


@pytest.mark.slow
def test_whole_models_are_on_the_matrix_unit():
    options = {"precision": "fp16", "shapes": {"sequence_length": 32}}
    assert tensorize.check("minilm", "pvc", **options).coverage == 1
    assert tensorize.verify("minilm", "pvc", tolerance=1e-2, **options).ok
    assert tensorize.check("resnet50", "pvc", precision="fp16").coverage >= 0.99
    facts = tensorize.compile("resnet50", "pvc", precision="fp16")._artifact.plan.facts
    assert not any(kernel.get("spill_bytes") for kernel in facts["kernels"].values())


@needs_compiler
def test_the_comparison_of_the_loops():
    rows = intel_loops.measure(Namespace(chip=["pvc"], size=4096))["kernels"]
    assert [x["config"]["loop"] for x in rows if x["is_default"]] == ["direct", "pipeline"]
    for row in rows:
        is_staged = row["config"]["loop"] != "direct"
        assert bool(row["local_bytes"]) == bool(row["barriers_per_work_group"]) == is_staged
        assert bool(row["conversions_per_weight"]) == (row["workload"] == "scaled")
