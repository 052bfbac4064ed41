"""Kernels without DPAS: they are built by Intel's compiler, and emulated."""

import math

import numpy as np
import pytest
from support.intel_kernels import Emulated, generate
from support.simt_kernels import Product
from support.small_models import (
    floats,
    only_kernel,
    prepare,
    relax_model,
    run,
    run_program,
    small_integers,
    twice_scanned,
)
from tvm import relax, te, tirx
from tvm.relax import op

import tensorize
from tensorize.emulate.simt.device import KernelFault
from tensorize.kernels.kernel import Scratch
from tensorize.targets.intel.source import lower
from tensorize.targets.parse import parse_target

CHIP = "intel:pvc"
FUNCTIONS = {
    **{x: getattr(np, x) for x in ("exp", "exp2", "log", "log2", "log10", "log1p", "sqrt", "abs")},
    **{x: getattr(np, x) for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil")},
    **{f"a{x}": getattr(np, f"arc{x}") for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{"trunc": np.trunc, "round": np.rint, "nearbyint": np.rint, "isnan": np.isnan},
    **{"isinf": np.isinf, "isfinite": np.isfinite, "erf": np.vectorize(math.erf)},
    "exp10": lambda x: 10**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
BINARY = {"power": np.power, "fmod": np.fmod, "atan2": np.arctan2, "hypot": np.hypot}
BINARY |= {"copysign": np.copysign, "nextafter": np.nextafter, "max": np.maximum, "min": np.minimum}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.filterwarnings("ignore:.*encountered in")
def test_functions_build_and_agree_with_numpy(dtype):
    x = np.array([-7.25, -2.5, -1.5, -0.5, -0.3, 0.1, 0.5, 0.9, 1.5, 2.5, 9.75, np.nan], dtype)
    three = tirx.const(3, dtype)
    cases = [(getattr(tirx, name), f(x)) for name, f in FUNCTIONS.items()]
    cases += [
        (lambda v, name=name: getattr(tirx, name)(v, three), f(x, x.dtype.type(3)))
        for name, f in BINARY.items()
    ]

    def table(source):
        def element(row, i):
            value = three
            for number, (function, _) in enumerate(cases):
                value = tirx.if_then_else(row == number, function(source[i]).astype(dtype), value)
            return value

        return te.compute((len(cases), x.size), element)

    result = run(lambda builder, v: builder.emit_te(table, v), {"x": x}, CHIP)
    for name, row, (_, expected) in zip([*FUNCTIONS, *BINARY], result, cases, strict=True):
        np.testing.assert_allclose(row, expected, 30 * np.finfo(dtype).eps, err_msg=name)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float16", "bfloat16"])
def test_choices_and_extremes_of_other_types(dtype):
    def body(_, v):
        seven = op.astype(relax.const(7, "int32"), dtype)
        chosen = op.where(op.greater(v, seven), op.abs(op.subtract(v, seven)), op.minimum(v, seven))
        return op.max(op.add(chosen, op.astype(op.less(v, seven), dtype)), 1)

    x = np.random.default_rng(0).integers(0 if dtype[0] == "u" else -60, 12, (9, 70))
    expected = (np.where(x > 7, abs(x - 7), np.minimum(x, 7)) + (x < 7)).max(1)
    np.testing.assert_array_equal(run(body, {"x": x.astype(dtype)}, CHIP).astype(int), expected)


@pytest.mark.parametrize(
    "extensions", [(), ("cl_intel_subgroups", "cl_intel_required_subgroup_size")]
)
def test_sums_are_exact_with_and_without_sub_groups(extensions):
    inputs = [small_integers(*x) for x in [((37, 100), "int32"), ((3, 5003), "float64")]]
    kernels = [only_kernel(CHIP, lambda _, v: op.sum(v, 1), x) for x in inputs]
    codes = [parse_target(CHIP).generate(kernel, None) for kernel in kernels]
    emulated = Emulated(codes, "pvc", extensions=extensions)
    for number, (kernel, x) in enumerate(zip(kernels, inputs, strict=True)):
        np.testing.assert_array_equal(emulated.run(number, kernel, [x.reshape(-1)])[0], x.sum(1))


def test_a_float32_product_is_standard_opencl():
    product = Product(None, (37, 50, 70), "mk,kn,mn", dtype="float32")
    emulated = Emulated([generate(product.kernel, CHIP)], "pvc", extensions=())
    assert not any(
        word in emulated.source for word in ("intel", "half", "sub_group", "#pragma OPENCL")
    )
    result, _ = emulated.run(0, product.kernel, product.inputs)
    np.testing.assert_array_equal(result, product.expected)


def test_rows_in_global_memory_get_a_global_fence():
    def body(builder, v):
        square = builder.emit(op.multiply(v, v))
        return op.subtract(square, op.max(square, 1, True))

    x = small_integers((3, 16000))
    kernel = only_kernel(CHIP, body, x)
    code = parse_target(CHIP).generate(kernel, None)
    assert any(isinstance(argument, Scratch) for argument in code.arguments)
    result, _ = Emulated([code], "pvc").run(0, kernel, [x.reshape(-1)])
    np.testing.assert_array_equal(result.reshape(x.shape), x * x - (x * x).max(1, keepdims=True))
    text = lower("k", code.function).text
    assert "CLK_GLOBAL_MEM_FENCE" in text and "restrict" not in text


def test_an_index_past_its_table_is_reported():
    table, ids = floats(10, 8), np.array([3, 9, 0])
    workload = relax_model(lambda _, i: op.take(relax.const(table), i, 0), {"ids": ids})
    model = tensorize.compile(workload, CHIP)
    np.testing.assert_array_equal(*model.run({"ids": ids}).values(), table[ids])
    with pytest.raises(tensorize.TensorizeError, match="10") as error:
        model.run({"ids": ids + 1})
    assert not isinstance(error.value, KernelFault)


def test_a_recurrence_runs_in_one_work_item():
    x = small_integers((3, 20))
    result = run_program(prepare(twice_scanned, CHIP), {"x": x})
    np.testing.assert_array_equal(result, x.cumsum(1).cumsum(1))
