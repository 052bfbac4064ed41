"""An instruction that the processor or the target lacks gives an exception, and no abort."""

import numpy as np
import pytest
import tvm
from support.hand_schedules import matmul, native_target, run_in_tvm
from tvm import relax, te, tirx

import tensorize
from tensorize import TensorizeError
from tensorize.support import host

THREES = np.full(16, 3, "int32")


@pytest.fixture
def older_processor(monkeypatch):
    """The generated code looks for flags that no processor has."""
    for table in ("X86_FEATURES", "ARM_FEATURES"):
        renamed = {f"{flag}_next": feature for flag, feature in getattr(host, table).items()}
        host.features()
        monkeypatch.setattr(host, table, renamed)


def scheduled(target, types=("uint8", "int8"), total="int32"):
    schedule = matmul(32, 32, 64, types, total)
    m, n, k = schedule.get_loops("C")
    tensorize.tensor_core(schedule, "C", m=m, n=n, k=k, target=target)
    return schedule.mod


def test_a_directive_on_a_processor_that_lacks_it(older_processor):
    with pytest.raises(RuntimeError, match="needs a processor with"):
        run_in_tvm(scheduled("host"), native_target())


def test_a_pipeline_on_a_processor_that_lacks_it(older_processor):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((32, 32), "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(relax.op.matmul(x, x)))
    built = tvm.compile(tensorize.pipeline("host")(builder.get()), "llvm")
    with pytest.raises(RuntimeError, match="needs a processor with"):
        relax.VirtualMachine(built, tvm.cpu())["main"](tvm.runtime.empty((32, 32), "float32"))


def test_a_directive_under_a_target_that_lacks_it():
    x86 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu"}
    with pytest.raises(RuntimeError, match=r"needs .*amx-int8.*target of tvm.compile"):
        tvm.compile(scheduled("x86:sapphirerapids"), x86 | {"mcpu": "cascadelake"})
    built = tvm.compile(scheduled("x86:sapphirerapids"), x86 | {"mcpu": "sapphirerapids"})
    assert "tdpbusd" in built.mod.inspect_source("asm")


def test_a_portable_directive_is_built_for_any_target():
    _, arrays, result = run_in_tvm(scheduled("x86:avx512", "float32", "float32"), "llvm")
    np.testing.assert_array_equal(result, arrays[0] @ arrays[1])


def test_an_intrinsic_by_hand_for_a_chip_that_lacks_it():
    def dot(inputs, outputs):
        x = inputs[0].vload([0], "int32x16")
        name = "llvm.x86.avx512.vpdpwssd.512"
        return outputs[0].vstore(
            [0],
            tirx.call_llvm_pure_intrin("int32x16", name, x, *[tirx.reinterpret("int16x32", x)] * 2),
        )

    a = te.placeholder((16,), "int32", "a")
    function = te.create_prim_func([a, te.extern((16,), [a], dot, dtype="int32")])
    with pytest.raises(TensorizeError, match="cannot build for x86:avx2"):
        tensorize.compile(function, "x86:avx2")
    (result,) = tensorize.compile(function, "x86:cascadelake").run({"a": THREES}).values()
    assert result.tolist() == [3 + 3 * 3] * 16
