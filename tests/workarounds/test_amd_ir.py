"""Each repair is still needed: TVM's own IR has the fault, and the repaired IR does not."""

import re

import pytest
import tvm
from support.rocm_kernels import MFMA, generate
from support.simt_kernels import Product
from tvm import tirx
from tvm.script import tirx as T

from tensorize.targets.parse import parse_target
from tensorize.targets.rocm import source, tools
from tensorize.targets.rocm.assemble import assemble
from tensorize.targets.simt.lowering import device_function
from tensorize.workarounds.llvm_process import LlvmFailure, run_llvm

CHIP = parse_target("gfx942").architecture


def unrepaired(function):
    text = tvm.ir.save_json(tvm.IRModule({function.symbol: function.function}))
    return run_llvm("generate", text, source.llvm_target(CHIP) | {"opt-level": 0})["ll"].decode()


@pytest.fixture(scope="module")
def texts():
    code = generate(
        Product(MFMA, (64, 64, 512)),
        "gfx942",
        tile_m=16,
        tile_n=16,
        warps_m=2,
        warps_n=2,
        warps_k=1,
        steps=2,
        stages=2,
    )
    function = source.lower("k", code.function, CHIP)
    return unrepaired(function), source.llvm_source([function], CHIP)


@pytest.mark.parametrize(
    "fault",
    [
        r"(?<!release)\n  call void @llvm.amdgcn.s.barrier",
        '"1,256"',
        "!tbaa",
        "define weak",
        r"addrspace\(3\) global .* undef\n",
    ],
)
def test_only_tvms_text_has_the_fault(texts, fault):
    assert [bool(re.search(fault, text)) for text in texts] == [True, False]


def test_without_fences_a_wave_reaches_the_barrier_before_its_writes_arrive(texts):
    def waits(text):
        unit = assemble(text, CHIP, tools.find("ld.lld"), tools.find("llvm-objdump"))
        *parts, _ = unit.disassembly.split("s_barrier")
        return all("lgkmcnt(0)" in x.rpartition("ds_write")[2] for x in parts if "ds_write" in x)

    assert waits(texts[1])
    assert not waits(re.sub("  fence .*\n", "", texts[1]))


def in_one_thread(dtype, value):
    @T.prim_func(s_tir=True)
    def function(x: T.Buffer((8,), dtype), out: T.Buffer((8,), dtype)):
        for i in T.thread_binding(8, "threadIdx.x"):
            out[i] = value(x[i])

    return device_function("k", function, source.tvm_target(CHIP))


def test_tvms_crash_on_bfloat16_does_not_reach_this_process():
    def value(x):
        return tirx.Cast("float32", tirx.reinterpret("bfloat16", tirx.Cast("uint16", x)))

    with pytest.raises(LlvmFailure):
        unrepaired(in_one_thread("float32", value))


def test_tvm_cannot_compare_bools():
    with pytest.raises(LlvmFailure, match="FCmp"):
        unrepaired(in_one_thread("int32", lambda x: tirx.Cast("int32", tirx.EQ(x > 0, x > 5))))
