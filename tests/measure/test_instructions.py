import dataclasses
import re

import pytest
from tvm import s_tir

import tensorize
from tensorize.compiler import code as writing
from tensorize.compiler import passes
from tensorize.graph.policy import Policy
from tensorize.intrin import registry
from tensorize.intrin.x86.emitters import AmxCall, PairSumCall
from tensorize.kernels.kernel import Scratch
from tensorize.measure import instructions
from tensorize.measure.exact_cases import exact_model
from tensorize.measure.instructions import verify_instruction
from tensorize.support import host

# One of each way to emit an instruction; the rest are slow tests.
QUICK = {
    "amx.m16n16k32.bf16.f32",
    "amx.m16n16k64.s8u8.s32",
    "avx512.dot.m1n16k2.bf16.f32",
    "avx512.vnni.m1n16k4.u8s8.s32",
    "avx2.vnni.m1n8k2.s8s8.s32",
    "avx512.fma.m1n16k1.f32.f32",
    "avx2.madd.m1n8k2.u8u8.s32",
    "mma.m16n8k16.f16.f32",
    "wmma.m16n16k16.f16.f32",
    "amx.m16n16k32.f16.f32",
    "amx.m16n16k64.e5m2e4m3.f32",
    "smfmac.m16n16k32.bf16.f32",
    "tcgen05.m128n128k64.e2m1e2m1.f32.ue4m3x16",
}
# These records differ in little but n: each type at one width, and one type at the extremes.
WIDTHS = r"wgmma\.m64n(48k|(8|256)k16\.f16|176k32\.e4m3e4m3)|tcgen05\.m128n(128k|(16|256)k16\.f16)"
RECORDS = [x for x in registry.instructions() if not x.on_request or re.match(WIDTHS, x.name)]
NAMES = [x.name for x in RECORDS]


@pytest.mark.parametrize("name", [x.name for x in RECORDS if x.further or x.family == "tcgen05"])
def test_an_instruction_that_kernels_call_directly_is_an_intrinsic_too(name):
    intrinsic = s_tir.TensorIntrin.get(tensorize.instruction(name).tensor_intrin())
    assert len(intrinsic.impl.params) == len(tensorize.instruction(name).operands)


@pytest.mark.parametrize("name", [x.name for x in RECORDS if x.is_plain and x.family != "tcgen05"])
def test_every_instruction_reaches_its_kernel_through_tensorize(name, monkeypatch):
    record = tensorize.instruction(name)
    intrinsic = record.tensor_intrin()
    assert s_tir.TensorIntrin.get(intrinsic).impl is not None

    applied, tensorize_block = [], s_tir.Schedule.tensorize

    def spy(schedule, block, tensor_intrin, *arguments, **options):
        applied.append(tensor_intrin)
        return tensorize_block(schedule, block, tensor_intrin, *arguments, **options)

    monkeypatch.setattr(s_tir.Schedule, "tensorize", spy)
    target = instructions._target_for(record)
    policy = Policy("tf32" if record.a.dtype == "tf32" else "keep", (), name)
    program = passes.prepare(exact_model(record).workload, target, policy)
    kernel = next(kernel for kernel in program.kernels if kernel.mapping)
    target.generate(kernel, target.space(kernel).default)
    # A longer name is a variant: a grid of the instruction, or another layout of an operand.
    assert applied and all(used.startswith(intrinsic) for used in applied)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in NAMES]
)
def test_every_instruction_verifies(name):
    record = registry.instruction(name)
    check = verify_instruction(record)
    assert (check.name, check.ok, check.detail) == (name, True, "")
    if not check.target.startswith("cuda"):
        assert check.evidence == ("hardware" if record.needs <= host.features() else "emulated")


def fault_with(monkeypatch, name, **changes):
    monkeypatch.setitem(
        registry._BY_NAME, name, dataclasses.replace(registry.instruction(name), **changes)
    )
    check = verify_instruction(registry.instruction(name))
    assert not check.ok
    return check.detail


def test_an_emitter_of_the_wrong_signs_fails(monkeypatch):
    wrong = {"emit": AmxCall("llvm.x86.tdpbssd"), "disassembly": "tdpb"}
    assert "aligned product is wrong" in fault_with(monkeypatch, "amx.m16n16k64.u8s8.s32", **wrong)


def test_an_emitter_that_does_not_accumulate_fails(monkeypatch):
    class Forgetful(PairSumCall):
        def update(self, a, b, c):
            return super().update(a, b, c) - c

    emit = Forgetful("llvm.x86.avx2.pmadd.wd")
    assert "product is wrong" in fault_with(monkeypatch, "avx2.madd.m1n8k2.s8s8.s32", emit=emit)


def test_an_instruction_missing_from_the_disassembly_fails(monkeypatch):
    detail = fault_with(monkeypatch, "avx2.fma.m1n8k1.f32.f32", disassembly="tdpbf16ps")
    assert "Nothing in the disassembly" in detail


def test_a_corrupted_packing_fails(monkeypatch):
    generate = writing.generate

    class Swapped:
        def __init__(self, packer):
            self.packer, self.nbytes = packer, packer.nbytes

        def pack(self, constants, into):
            self.packer.pack(constants, into)
            into[:] = into.reshape(-1, 2, 2)[:, ::-1].flatten()

    def corrupting(*given):
        code = generate(*given)
        arguments = (x if isinstance(x, int | Scratch) else Swapped(x) for x in code.arguments)
        return dataclasses.replace(code, arguments=tuple(arguments))

    monkeypatch.setattr(writing, "generate", corrupting)
    detail = fault_with(monkeypatch, "amx.m16n16k32.bf16.f32")
    assert "constant product is wrong" in detail and "aligned" not in detail
