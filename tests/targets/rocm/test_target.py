import re
from dataclasses import replace

import numpy as np
import pytest
import tvm
from support.rocm_kernels import BY_NAME, generate
from support.simt_kernels import Product
from support.small_models import (
    floats,
    only_block,
    prepare,
    relax_model,
    run,
    run_program,
    small_integers,
)
from tvm import relax, s_tir, te
from tvm.relax import op

import tensorize
from tensorize.graph.policy import Policy
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.targets.parse import parse_target
from tensorize.targets.rocm import tools
from tensorize.targets.rocm.chips import ARCHITECTURES
from tensorize.targets.rocm.family import FAMILY

MATMUL = {"sizes": {"i": 48, "j": 40, "k": 72}, "dtype": "float16"}


@pytest.mark.parametrize(
    ("spelling", "chip"),
    [
        ("rocm:gfx942", "gfx942"),
        ("ROCm:MI300X", "gfx942"),
        ("mi250x", "gfx90a"),
        ("AMD Radeon RX 7900 XTX", "gfx1100"),
        ("rocm -mcpu=gfx908", "gfx908"),
        ('{"kind": "rocm", "mcpu": "gfx90a:xnack-"}', "gfx90a"),
        ({"kind": "rocm", "mcpu": "gfx1201", "thread_warp_size": 32}, "gfx1201"),
    ],
)
def test_spellings(spelling, chip):
    assert parse_target(spelling).chip.name == f"rocm:{chip}"


def test_tvms_own_target():
    target = tvm.target.Target({"kind": "rocm", "mcpu": "gfx950"})
    assert parse_target(target).chip.name == "rocm:gfx950"


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("rocm:gfx906", "no matrix unit"),
        ("gfx1030", "no matrix unit"),
        ("rocm:gfx943", "Unknown AMD chip"),
        ("rocm", "names no chip"),
    ],
)
def test_other_chips_are_refused_with_the_choices(spelling, message):
    with pytest.raises(TensorizeError, match=f"{message}.*gfx942"):
        parse_target(spelling)


def test_a_matmul_reaches_a_code_object_and_builds_alike_twice(tmp_path):
    for folder in ("first", "second"):
        model = tensorize.compile("ik,kj->ij", "mi300x", emit=tmp_path / folder, **MATMUL)
    first, second = ({x.suffix: x.read_bytes() for x in f.iterdir()} for f in tmp_path.iterdir())
    assert first.keys() == {".ll", ".hsaco", ".s"}
    assert first == second
    assert b"v_mfma_f32_16x16x16_f16" in first[".s"]
    # An ELF file for the HSA runtime and an AMD GPU, in version 5 of the code object format.
    assert (first[".hsaco"][7:9], first[".hsaco"][18]) == (bytes([64, 3]), 224)
    a, b = small_integers((48, 72), "float16"), small_integers((72, 40), "float16", seed=1)
    np.testing.assert_array_equal(model.run({"A": a, "B": b})["out"], a.astype("float32") @ b)


def test_a_padded_strided_convolution_is_an_implicit_gemm():
    x, w = small_integers((2, 9, 9, 16)), small_integers((24, 3, 3, 16), seed=1)

    def body(_, v):
        return op.nn.relu(
            op.nn.conv2d(v, relax.const(w), 2, 1, data_layout="NHWC", kernel_layout="OHWI")
        )

    program = prepare(relax_model(body, {"x": x}), "gfx1201", Policy("fp16"))
    assert [kernel.mapping.instruction.family for kernel in program.kernels] == ["rdna-wmma"]
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    expected = np.maximum(np.einsum("nyxcrs,frsc->nyxf", windows, w), 0)
    np.testing.assert_array_equal(run_program(program, {"x": x}), expected)


@pytest.mark.parametrize(
    ("chip", "dtype", "precision", "name"),
    [
        ("gfx908", "float32", "keep", "mfma.m16n16k4.f32.f32"),
        ("gfx908", "float32", "bf16", "mfma.m16n16k8.bf16.f32"),
        ("gfx90a", "float32", "tf32", "mfma.m16n16k4.f32.f32"),
        ("gfx942", "float32", "tf32", "mfma.m16n16k8.xf32.f32"),
        ("gfx942", "float8_e4m3fnuz", "keep", "mfma.m16n16k32.e4m3fnuze4m3fnuz.f32"),
        ("gfx950", "float8_e4m3fn", "keep", "mfma.m16n16k32.e4m3e4m3.f32"),
        ("gfx950", "float32", "fp16", "mfma.m16n16k32.f16.f32"),
        ("gfx942", "int4", "keep", "mfma.m16n16k32.s8s8.s32"),
        ("gfx1201", "int4", "keep", "rdna4-wmma.m16n16k32.s4s4.s32"),
    ],
)
def test_each_type_finds_its_instruction(chip, dtype, precision, name):
    block = only_block("ik,jk->ij", chip, precision=precision, **MATMUL | {"dtype": dtype})
    assert block.instruction == name


@pytest.mark.parametrize(
    ("chip", "dtype", "name"),
    [
        ("gfx908", "float64", None),
        ("gfx942", "uint8", None),
        ("gfx1100", "float32", None),
        # The other encoding of 8-bit floats is widened, and never taken for the chip's own.
        ("gfx942", "float8_e5m2", "mfma.m16n16k16.f16.f32"),
        ("gfx950", "float8_e4m3fnuz", "mfma.m16n16k32.f16.f32"),
    ],
)
def test_a_type_that_the_chip_lacks_falls_back_with_a_reason(chip, dtype, name):
    options = MATMUL | {"dtype": dtype}
    block = only_block("ik,jk->ij", chip, **options)
    assert block.instruction == name
    assert name or block.reason.code == "dtype"
    a, b = small_integers((48, 72), dtype), small_integers((40, 72), dtype, seed=1)
    result = run_program(prepare("ik,jk->ij", chip, **options), {"A": a, "B": b})
    np.testing.assert_array_equal(result, a.astype("float32") @ b.astype("float32").T)


def test_an_infinity_is_not_put_in_a_type_that_has_none():
    options = MATMUL | {"dtype": "A=float8_e4m3fnuz,B=float8_e5m2"}
    assert only_block("ik,jk->ij", "gfx942", **options).instruction == "mfma.m16n16k16.f16.f32"


def test_an_instruction_that_the_chip_lacks_is_an_error_and_no_abort():
    with pytest.raises(TensorizeError, match=r"gfx908 has no mfma.*cdna3"):
        tensorize.compile("ik,kj->ij", "gfx908", instruction="mfma.m16n16k8.xf32.f32", **MATMUL)
    mistaken = replace(BY_NAME["mfma.m16n16k4.f64.f64"], needs=frozenset({"cdna1+"}))
    code = generate(Product(mistaken, (16, 16, 8)), "gfx908")
    with pytest.raises(TensorizeError, match=r"LLVM refused.*gfx908.*Cannot select"):
        parse_target("gfx908").build({"k": code.function}, [], emit=False)


@pytest.mark.parametrize("chip", ["gfx90a", "gfx1100"])
def test_values_of_every_width_pass_between_lanes(chip):
    x = np.random.default_rng(0).integers(-120, 120, (3, 2500))
    types = ["int8", "float16", "float32", "int64", "float64"]

    def body(_, *values):
        return relax.Tuple(
            [op.min(values[0], 1), op.max(values[1], 1), *(op.sum(v, 1) for v in values[2:])]
        )

    inputs = {dtype: x.astype(dtype) for dtype in types}
    inputs["int64"] = x * (2**33 + 1)
    results = tensorize.compile(relax_model(body, inputs), chip).run(inputs).values()
    expected = [x.min(1), x.max(1), x.sum(1), inputs["int64"].sum(1), x.sum(1)]
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_a_softmax_and_a_cumulative_sum():
    x = floats(5, 300)
    result = run(lambda _, v: op.cumsum(op.nn.softmax(v), 1), {"x": x}, "gfx942")
    np.testing.assert_allclose(result, (np.exp(x) / np.exp(x).sum(1)[:, None]).cumsum(1), 1e-5)


def test_a_schedule_with_vectors_and_a_sum_across_threads():
    x = te.placeholder((6, 512), "float32", "x")
    sines, k = te.compute(x.shape, lambda i, j: te.sin(x[i, j]), "sines"), te.reduce_axis((0, 512))
    total = te.compute((6,), lambda i: te.sum(sines[i, k], k), "total")
    schedule = s_tir.Schedule(te.create_prim_func([x, total]))
    first, second = map(schedule.get_sblock, ("sines", "total"))
    row, column = schedule.get_loops(second)
    schedule.bind(row, "blockIdx.y")
    schedule.bind(schedule.split(column, [None, 128])[1], "threadIdx.x")
    schedule.set_scope(first, 0, "shared")
    schedule.compute_at(first, row)
    thread, lanes = schedule.split(schedule.get_loops(first)[-1], [128, 4])
    schedule.bind(thread, "threadIdx.x")
    schedule.vectorize(lanes)
    values = floats(6, 512)
    result = run_program(prepare(schedule.mod, "gfx942"), {"x": values})
    np.testing.assert_allclose(result, np.sin(values).sum(1), atol=1e-4)


def test_llvm_knows_every_chip():
    target = tvm.target.Target({"kind": "llvm", "mtriple": "amdgcn-amd-amdhsa", "mcpu": "gfx942"})
    assert {x.name for x in ARCHITECTURES} <= set(tvm.target.codegen.llvm_get_cpu_archlist(target))


@pytest.fixture
def llvm(tmp_path, monkeypatch):
    """Makes the given tools the only ones that can be found."""
    found = {}
    monkeypatch.setattr(tools, "_candidates", lambda name: found.get(name, []))

    def install(name, version):
        found[name] = [path := tmp_path / f"{name}-{version.split()[-1]}"]
        path.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && echo {version} && exit\necho no way >&2; exit 1'
        )
        path.chmod(0o755)

    return install


def test_check_needs_no_tool_and_compile_says_which_is_missing(llvm, tmp_path):
    def failure(**options):
        with pytest.raises(MissingToolError) as caught:
            tensorize.compile("ik,kj->ij", "gfx942", **MATMUL | options)
        return str(caught.value)

    assert tensorize.check("ik,kj->ij", "gfx942", **MATMUL).coverage == 1
    assert re.search("ld.lld was not found.*doctor --install rocm", failure())
    assert FAMILY.examine().evidence == "none"
    llvm("ld.lld", "Debian LLD 14.0.6")
    assert re.search("release 14.0.6.*16 or newer", failure())
    llvm("ld.lld", "LLD 19.1.7")
    llvm("llvm-objdump", "LLVM version 19.1.7")
    assert re.search("llvm-objdump.*22 or newer", failure(emit=tmp_path / "out"))
    assert "does not work here: no way" in failure()
    assert FAMILY.examine().evidence == "none"


def test_installing_tries_debian_then_conda_forge(llvm, tmp_path, monkeypatch):
    def no_debian(*_):
        raise MissingToolError("No apt.")

    def conda_forge(names, folder):
        folder.mkdir()
        llvm("ld.lld", "LLD 22.1.0")
        llvm("llvm-objdump", "LLVM version 22.1.0")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tools.packages, "from_debian", no_debian)
    monkeypatch.setattr(tools.packages, "from_conda_forge", conda_forge)
    assert FAMILY.install() == ["ld.lld", "llvm-objdump"]
    assert FAMILY.install() == []


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["gfx942", "gfx1100"])
def test_whole_models_run_on_the_matrix_unit(chip):
    options = {"precision": "fp16", "shapes": {"sequence_length": 32}}
    assert tensorize.check("resnet50", chip, precision="fp16").coverage >= 0.99
    assert tensorize.check("minilm", chip, **options).coverage >= 0.99
    assert tensorize.verify("minilm", chip, tolerance=1e-2, **options).ok
