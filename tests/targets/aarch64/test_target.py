"""Arm targets, and what is built for them."""

import re

import numpy as np
import pytest
import tvm
from support.arm_code import instructions_in, listing, main_loop, mnemonics, run_at
from support.command_line import refusal, run_json
from support.small_models import floats, only_block, prepare, relax_model, small_integers
from support.variable_models import Script
from tvm import relax

import tensorize
from tensorize.compiler.build import build
from tensorize.emulate import qemu_tools
from tensorize.intrin import registry
from tensorize.runtime.cpu import runs_here
from tensorize.support import host
from tensorize.targets.parse import parse_target

SIZES = "m=64,n=64,k=64"
ARM = {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}
# As Linux lists them for a Cortex-A72, a Neoverse V1 and an Apple M4.
A72 = "fp asimd evtstrm crc32 cpuid"
V1 = f"{A72} atomics fphp asimdhp asimddp sve svei8mm svebf16 i8mm bf16"
M4 = f"{A72} asimddp i8mm bf16 sme smei16i64 smef64f64 smei8i32 smef32f32 sme2"


@pytest.mark.parametrize(
    ("chip", "dtype", "instruction", "status"),
    [
        ("neon", "float32", "neon.fma.m1n4k1.f32.f32", "matched"),
        ("neon", "A=int8,B=uint8", "neon.mlal.m1n4k1.s8u8.s32", "matched"),
        ("neoverse-n1", "int8", "neon.dot.m1n4k4.s8s8.s32", "matched"),
        ("neoverse-v1", "int8", "neon.mmla.m2n2k8.s8s8.s32", "matched"),
        ("neoverse-v1", "A=int8,B=uint8", "neon.mmla.m2n2k8.u8s8.s32", "matched"),
        ("neoverse-v1", "bfloat16", "neon.mmla.m2n2k4.bf16.f32", "matched"),
        ("neoverse-v1", "float32", "neon.fma.m1n4k1.f32.f32", "unmatched"),
        ("sme", "float32", "sme.mopa.f32.f32", "matched"),
        ("sme", "float16", "sme.mopa.f16.f32", "matched"),
        ("sme2", "bfloat16", "sme.mopa.bf16.f32", "matched"),
        ("sme2", "A=int8,B=uint8", "sme.mopa.s8u8.s32", "matched"),
        ("apple-m4", "float64", "sme.mopa.f64.f64", "matched"),
    ],
)
def test_each_chip_gets_its_best_instruction(chip, dtype, instruction, status):
    block = only_block("mk,kn->mn", f"aarch64:{chip}", sizes=SIZES, dtype=dtype)
    assert (block.instruction, block.status) == (instruction, status)


def test_a_single_row_stays_on_neon():
    block = only_block("mk,kn->mn", "aarch64:sme2", sizes="m=1,n=64,k=64", dtype="int8")
    assert (block.instruction, block.status) == ("neon.dot.m1n4k4.s8s8.s32", "unprofitable")


@pytest.mark.parametrize(
    ("target", "has", "lacks"),
    [
        ("AArch64:Apple-M4", "sme2", "sve"),
        ("llvm -mcpu=neoverse-n1", "dotprod", "i8mm"),
        ("aarch64:cortex-a76", "dotprod", "i8mm"),
        ("llvm -mtriple=aarch64-linux-gnu", "neon", "dotprod"),
        ("llvm -mtriple=aarch64-linux-gnu -mattr=+v9.2a,+sme", "sme", "sme2"),
        (tvm.target.Target(ARM | {"mcpu": "neoverse-n2"}), "i8mm", "sme"),
        (ARM | {"mattr": ["+sme2"]}, "sme", "sme-f64f64"),
        (ARM | {"mcpu": "apple-m4", "mattr": ["-sme"]}, "i8mm", "sme2"),
    ],
)
def test_targets_are_parsed(target, has, lacks, monkeypatch):
    monkeypatch.setattr(host, "architecture", lambda: "x86_64")  # or a bare triple is the host
    features = parse_target(target).chip.features
    assert has in features and lacks not in features


@pytest.mark.parametrize("target", ["aarch64:", "aarch64:m9", "llvm -mtriple=arm64-apple-darwin"])
def test_an_unknown_chip_or_another_system_is_refused(target):
    with pytest.raises(tensorize.TensorizeError, match=r"Unknown target.*aarch64:sme2"):
        parse_target(target)


def pretend_to_be(monkeypatch, flags):
    monkeypatch.setattr(host, "architecture", lambda: "aarch64")
    monkeypatch.setattr(host, "_cpuinfo", lambda: {"Features": flags, "CPU part": "0xd40"})
    monkeypatch.setattr(host, "features", host.features.__wrapped__)


@pytest.mark.parametrize(
    ("flags", "chip"), [(A72, "neon"), (V1, "neoverse-v1"), (M4, "apple-m4")], ids=range(3)
)
def test_an_arm_host_has_its_chips_instructions(flags, chip, monkeypatch):
    pretend_to_be(monkeypatch, flags)
    assert parse_target("host").chip.instructions == parse_target(chip).chip.instructions
    assert "avx2" in parse_target("llvm -mcpu=haswell").chip.features


@pytest.mark.parametrize(("flags", "native"), [(V1, False), (V1 + " sme", False), (M4, True)])
def test_sme_code_runs_natively_only_where_all_its_features_are(flags, native, monkeypatch):
    artifact, _ = build(prepare("mk,kn->mn", "aarch64:sme2", sizes=SIZES), {})
    pretend_to_be(monkeypatch, flags)
    assert runs_here(artifact) == native


@pytest.mark.parametrize("record", registry.select("neon"), ids=lambda record: record.name)
def test_a_neon_tile_stays_in_registers(record, tmp_path):
    options = {"dtype": f"A={record.a.dtype},B={record.b.dtype}", "instruction": record.name}
    tensorize.compile("mk,kn->mn", "neoverse-v1", sizes="m=60,n=48,k=128", emit=tmp_path, **options)
    (listing,) = tmp_path.glob("contraction_*.s")
    loop = main_loop(listing.read_text(), record.disassembly)
    products = sum(bool(re.search(record.disassembly, x)) for x in loop)
    assert products >= 16 and len(loop) <= 2.25 * products
    assert not any(x.startswith("st") or "[sp" in x for x in loop)


def small_network():
    """A padded convolution, a product, a softmax, and two functions of TVM's own."""
    weights, matrix = floats(8, 3, 3, 3), floats(81, 19)

    def body(builder, x):
        y = relax.op.nn.relu(relax.op.nn.conv2d(x, relax.const(weights), padding=1))
        y = relax.op.matmul(relax.op.reshape(y, (8, 81)), relax.const(matrix / 30))
        return relax.op.cumsum(relax.op.sort(relax.op.nn.softmax(y)), axis=1)

    inputs = {"x": floats(1, 3, 9, 9)}
    return relax_model(body, inputs), inputs


def test_a_whole_model_for_the_m4_has_sve_only_in_streaming_mode():
    model, inputs = small_network()
    artifact, files = build(prepare(model, "aarch64:apple-m4"), {}, emit=True)
    assert any(step.kernel.startswith("function") for step in artifact.plan.steps)
    inside = instructions_in("".join(re.findall(r"smstart.*?smstop", listing(files), re.S)))
    outside = instructions_in(re.sub(r"(?s)smstart.*?smstop", "", listing(files)))
    scalable = re.compile(r"\b(z\d+|pn?\d+|za\w*|addvl|rdvl|(cnt|inc|dec)[bhwd])\b")
    assert mnemonics(inside)["fmopa"] and not list(filter(scalable.search, outside))
    assert not list(filter(re.compile(r"\b([vqdshb]\d+|bl|blr)\b").search, inside))

    (wanted,) = tensorize.compile(model).run(inputs).values()
    assert "sme_fa64=off" in qemu_tools.qemu().sme_cpu(512)
    for bits in (128, 512):
        (got,) = run_at(artifact, inputs, bits).values()
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6)


def test_the_commands_compile_run_and_verify(tmp_path):
    product = ("mk,kn->mn", "--size", "m=33,n=17,k=9", "--target", "aarch64:sme2")
    a, b = small_integers((33, 9)), small_integers((9, 17), seed=1)
    np.savez(tmp_path / "in.npz", A=a, B=b)
    run_json("compile", *product, "-o", tmp_path / "m.tzm")
    files = (tmp_path / "m.tzm", "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "o.npz")
    assert run_json("run", *files, "--vector-bits", 1024)["evidence"] == "emulated"
    np.testing.assert_array_equal(np.load(tmp_path / "o.npz")["out"], a @ b)
    assert "128, 256" in refusal("run", *files, "--vector-bits", 384)
    assert run_json("verify", *product)["ok"]
    if "sme2" not in host.features():  # an emulated time is no speed
        assert "emulat" in refusal("bench", tmp_path / "m.tzm", status=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shapes"),
    [("minilm-published", {"batch_size": 1, "sequence_length": 32}), ("resnet50-published", None)],
)
def test_the_published_models_agree_with_onnx_runtime(name, shapes):
    assert tensorize.check(name, "aarch64:sme2", shapes=shapes).coverage >= 0.99
    result = tensorize.verify(name, "aarch64:sme2", shapes=shapes)
    assert result.reference == "onnxruntime" and result.max_error < 1e-4


def test_sizes_that_vary_give_listings_and_no_micro_kernel(tmp_path):
    s = Script(x=["rows", 16])
    tensorize.compile(s.model(s.MatMul("x", s.weight(16, 8))), "aarch64:sme2", emit=tmp_path)
    assert "fmopa" in (tmp_path / "contraction_0.s").read_text()
    assert not (tmp_path / "kernel.h").exists()
