import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.script import relax as R
from tvm.script import tirx as T

from tensorize.frontend.load import load_workload
from tensorize.workarounds.stock_reference import for_reference


def matmul(k, dtype):
    a, b = (
        relax.Var("a", relax.TensorType((2, k), dtype)),
        relax.Var("b", relax.TensorType((k, 3), dtype)),
    )
    builder = relax.BlockBuilder()
    with builder.function("main", [a, b]):
        builder.emit_func_output(builder.emit(relax.op.matmul(a, b)))
    return builder.get()


def run_on_ones(module):
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    types = [parameter.ty for parameter in module["main"].params]
    arrays = [np.ones([int(n) for n in ty.shape], str(ty.dtype)) for ty in types]
    return machine["main"](*map(tvm.runtime.tensor, arrays)).numpy()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_sums_are_widened(dtype):
    result = run_on_ones(for_reference(matmul(4096, dtype)))
    assert result.dtype == dtype and (result == 4096).all()


def test_tvm_still_sums_in_16_bits():
    assert (run_on_ones(matmul(4096, "float16")) == 2048).all()


def test_a_narrow_sum_in_place_is_widened():
    @T.prim_func(s_tir=True)
    def total(A: T.Buffer((4095,), "float16"), C: T.Buffer((1,), "float16")):
        for k in range(4095):
            C[0] += A[k]

    assert run_on_ones(for_reference(load_workload(total).module)) == 4096


def test_an_empty_sum_writes_its_zeros_and_in_tvm_still_does_not():
    def product_over_poison(module):
        kernel = module["contraction"]
        arrays = [tvm.runtime.tensor(np.ones(s, "float32")) for s in ((2, 0), (0, 3), (2, 3))]
        tvm.tirx.build(kernel.with_attr("global_symbol", "main"), "llvm").main(*arrays)
        return arrays[-1].numpy()

    module = load_workload("ik,kj->ij", sizes="i=2,k=0,j=3").module
    assert product_over_poison(module).all()
    assert not product_over_poison(for_reference(module)).any()


def test_what_a_function_leaves_unwritten_is_zero():
    @T.prim_func(s_tir=True)
    def spread(A: T.Buffer((64,), "float32"), B: T.Buffer((128,), "float32")):
        for i in range(64):
            B[2 * i] = A[i]

    assert run_on_ones(for_reference(load_workload(spread).module)).tolist() == [1, 0] * 64


def test_no_loop_starts_the_thread_pool():
    @T.prim_func(s_tir=True)
    def double(A: T.Buffer((8,), "float32"), B: T.Buffer((8,), "float32")):
        for i in T.parallel(8):
            B[i] = A[i] * T.float32(2)

    module = load_workload(double).module
    assert "parallel" not in for_reference(module).script()
    assert "parallel" in module.script()
    assert (run_on_ones(for_reference(module)) == 2).all()


def test_bfloat16_is_normalised_and_in_tvm_still_is_not():
    @R.function
    def main(x: R.Tensor((2, 4), "bfloat16"), g: R.Tensor((4,), "bfloat16")):
        return R.nn.layer_norm(x, g, g, axes=[1])

    module = tvm.IRModule({"main": main})
    assert (run_on_ones(for_reference(module)) == 1).all()
    with pytest.raises(RuntimeError, match="only support float32 and float16"):
        run_on_ones(module)


def test_take_is_quiet_and_in_tvm_still_is_not(capfd):
    @R.function
    def main(table: R.Tensor((2,), "float32"), at: R.Tensor((3,), "int64")):
        return R.take(table, at, axis=0)

    module = tvm.IRModule({"main": main})
    assert run_on_ones(for_reference(module)).all() and not capfd.readouterr().err
    assert run_on_ones(module).all() and "segfault" in capfd.readouterr().err
