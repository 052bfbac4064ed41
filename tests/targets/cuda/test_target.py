import re

import numpy as np
import pytest
import tvm
from support.small_models import only_block, prepare, relax_model, run_program, small_integers
from support.variable_models import Script
from tvm import relax
from tvm.relax import op

import tensorize
from tensorize.graph.policy import Policy
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.targets.cuda import tools
from tensorize.targets.cuda.chips import ARCHITECTURES
from tensorize.targets.parse import parse_target

MATMUL = {"sizes": {"i": 48, "j": 40, "k": 72}, "dtype": "float16"}


@pytest.mark.parametrize(
    ("spelling", "chip"),
    [
        ("cuda:sm_80", "sm_80"),
        ("CUDA:A100", "sm_80"),
        ("h100", "sm_90"),
        ("cuda:sm_90a", "sm_90"),
        ("cuda:rtx-4090", "sm_89"),
        ("nvidia/nvidia-t4", "sm_75"),
        ("nvidia/nvidia-h100", "sm_90"),
        ("cuda -arch=sm_86", "sm_86"),
        ('{"kind": "cuda", "arch": "sm_120"}', "sm_120"),
        (tvm.target.Target({"kind": "cuda", "arch": "sm_100"}), "sm_100"),
    ],
)
def test_spellings(spelling, chip):
    assert parse_target(spelling).chip.name == f"cuda:{chip}"


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("cuda:sm_70", "older"),
        ("v100", "older"),
        ("nvidia/nvidia-v100", "older"),
        ("cuda:sm_81", "Unknown NVIDIA chip"),
        ("cuda:a1000", "Unknown"),
        ("cuda", "names no chip"),
    ],
)
def test_other_chips_are_refused_with_the_choices(spelling, message):
    with pytest.raises(TensorizeError, match=f"{message}.*sm_80"):
        parse_target(spelling)


@pytest.mark.parametrize("family", ["mma", "wmma"])
def test_a_matmul_reaches_a_cubin_with_hmma(family, tmp_path):
    model = tensorize.compile(
        "ik,kj->ij", "cuda:sm_80", instruction=family, emit=tmp_path, **MATMUL
    )
    assert {path.suffix for path in tmp_path.iterdir()} == {".cu", ".ptx", ".cubin", ".s"}
    assert "HMMA.16816.F32" in (tmp_path / "kernels0.s").read_text()
    a, b = small_integers((48, 72), "float16"), small_integers((72, 40), "float16", seed=1)
    np.testing.assert_array_equal(model.run({"A": a, "B": b})["out"], a.astype("float32") @ b)


@pytest.mark.parametrize(
    ("chip", "family", "channels"),
    [("sm_80", "mma", 16), ("sm_80", "wmma", 3), ("sm_75", "mma", 16)],
)
def test_a_padded_strided_convolution_is_an_implicit_gemm(chip, family, channels, tmp_path):
    x, w = small_integers((2, 9, 9, channels)), small_integers((24, 3, 3, channels), seed=1)

    def body(_, v):
        return op.nn.relu(
            op.nn.conv2d(v, relax.const(w), 2, 1, data_layout="NHWC", kernel_layout="OHWI")
        )

    model = tensorize.compile(
        relax_model(body, {"x": x}), chip, precision="fp16", instruction=family, emit=tmp_path
    )
    assert "HMMA" in (tmp_path / "kernels0.s").read_text()
    assert len(set(re.findall(r"\.text\.\w+", (tmp_path / "kernels0.s").read_text()))) == 1
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    expected = np.maximum(np.einsum("nyxcrs,frsc->nyxf", windows, w), 0)
    np.testing.assert_array_equal(*model.run({"x": x}).values(), expected)


@pytest.mark.parametrize(
    ("chip", "dtype", "precision", "name"),
    [
        ("sm_75", "float16", "keep", "mma.m16n8k8.f16.f32"),
        ("sm_80", "bfloat16", "keep", "mma.m16n8k16.bf16.f32"),
        ("sm_80", "float32", "tf32", "mma.m16n8k8.tf32.f32"),
        ("sm_80", "float64", "keep", "mma.m8n8k4.f64.f64"),
        ("sm_80", "int8", "keep", "mma.m16n8k32.s8s8.s32"),
        ("sm_80", "float8_e4m3fn", "keep", "mma.m16n8k16.f16.f32"),
        ("sm_89", "float8_e5m2", "keep", "mma.m16n8k32.e5m2e5m2.f32"),
        ("sm_75", "bfloat16", "keep", None),
    ],
)
def test_each_type_finds_its_instruction_or_plain_code(chip, dtype, precision, name):
    options = MATMUL | {"dtype": dtype}
    block = only_block("ik,jk->ij", chip, precision=precision, **options)
    assert block.instruction == name
    assert name or block.reason.code == "dtype"
    a, b = small_integers((48, 72), dtype), small_integers((40, 72), dtype, seed=1)
    result = run_program(prepare("ik,jk->ij", chip, Policy(precision), **options), {"A": a, "B": b})
    np.testing.assert_array_equal(result, a.astype("float32") @ b.astype("float32").T)


@pytest.mark.parametrize("chip", [x for x in ARCHITECTURES if x.capability in (75, 86, 90)])
def test_the_default_fits_the_chip_and_oversized_tiles_are_invalid(chip):
    program = prepare("ik,kj->ij", chip.name, sizes=dict.fromkeys("ijk", 4096), dtype="float16")
    space = program.target.space(program.kernels[0])
    assert space.normalise(space.default) == space.default
    assert space.normalise({**space.default, "steps": 3, "depth": 3}) is None
    largest = {name: max(values) for name, values in space.knobs.items() if name != "loop"}
    assert space.normalise(largest) is None
    assert space.tiling(space.default).shared_bytes <= chip.shared_kilobytes << 10
    assert np.isfinite(space.features(space.default)).all()


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Makes the given tools the only ones that can be found."""
    found = {}
    monkeypatch.setattr(tools, "_candidates", lambda name: found.get(name, []))

    def install(name, release, failure=""):
        path = tmp_path / name
        version = f"echo 'release {release}, V{release}.1'"
        path.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && {version} && exit\necho "{failure}"; exit 1'
        )
        path.chmod(0o755)
        found[name] = [path]

    return install


def test_check_needs_no_tool_and_compile_says_which_is_missing(toolkit, tmp_path):
    def failure(chip, **options):
        with pytest.raises(MissingToolError) as caught:
            tensorize.compile("ik,kj->ij", chip, **MATMUL | options)
        return str(caught.value)

    assert tensorize.check("ik,kj->ij", "sm_80", **MATMUL).coverage == 1
    assert re.search("nvcc was not found.*doctor --install cuda", failure("sm_80"))
    toolkit("nvcc", "12.0", "gcc: No such file or directory")
    assert "sm_120 needs 12.8" in failure("sm_120")
    assert "fp8 needs 12.4" in failure("sm_89", dtype="float8_e4m3fn")
    assert "nvdisasm was not found" in failure("sm_80", emit=tmp_path / "out")
    assert re.search(r"gcc: No such file.*g\+\+", failure("sm_80"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shapes"), [("minilm", {"sequence_length": 32}), ("resnet50", None)]
)
def test_whole_models_run_on_tensor_cores(name, shapes):
    options = {"precision": "fp16", "shapes": shapes}
    for chip in ("sm_75", "sm_80", "sm_90"):
        assert tensorize.check(name, chip, **options).coverage >= 0.99
    assert tensorize.verify(name, "sm_80", tolerance=1e-2, **options).ok


def test_bytes_may_be_padded_with_any_value():
    s = Script(x=[1, 32, 9, 9])
    codes = s.Transpose(
        s.Cast(s.Mul(s.Transpose("x", perm=[0, 2, 3, 1]), 9.0), to=3), perm=[0, 3, 1, 2]
    )
    padded = s.Pad(codes, [0, 0, 1, 1] * 2, np.int8(7))
    weight = s.rng.integers(-9, 9, (16, 32, 3, 3)).astype("int8")
    assert tensorize.verify(s.model(s.ConvInteger(padded, weight)), "cuda:sm_80").ok


@pytest.mark.parametrize(("chip", "family"), [("sm_89", "mma"), ("sm_90", "wgmma")])
def test_a_long_sum_of_fp8_is_as_accurate_as_a_short_one(chip, family):
    sizes, dtype = {"i": 64, "j": 16, "k": 4096}, "float8_e4m3fn"
    program = prepare("ik,jk->ij", chip, Policy(instruction=family), sizes=sizes, dtype=dtype)
    random = np.random.default_rng(0)
    a, b = (random.random((sizes[x], sizes["k"])).astype(dtype) for x in "ij")
    expected = a.astype("float64") @ b.astype("float64").T
    # What the chip cuts from 32 products, and from 128.
    tolerance = {"mma": 4e-4, "wgmma": 2e-3}[family]
    np.testing.assert_allclose(run_program(program, {"A": a, "B": b}), expected, rtol=tolerance)


def test_the_default_for_fp8_on_ada_leaves_registers_for_its_parts():
    model = tensorize.compile(
        "ik,jk->ij", "l40s", sizes="i=4096,j=4096,k=4096", dtype="float8_e5m2"
    )
    (kernel,) = model._artifact.plan.facts["kernels"].values()
    assert kernel["spill_bytes"] == 0
