import itertools

import numpy as np
import onnxruntime
import pytest
import tvm
from tvm import relax

import tensorize
from tensorize.frontend.load import load_workload
from tensorize.support.errors import TensorizeError

CONV = "O[n,f,y,x] += I[n,c,2*y+r,x+2*s] * W[f,c,r,s]"
SIZES = dict(zip("bcdfhijklnqrsxy", [2, 3, 4, 4, 2, 3, 4, 5, 2, 2, 3, 3, 2, 4, 3], strict=True))


def load(text, dtype=None, **sizes):
    used = {name: size for name, size in SIZES.items() if name in text}
    return load_workload(text, sizes=used | sizes, dtype=dtype)


def small_integers(workload):
    rng = np.random.default_rng(0)
    return {
        spec.name: rng.integers(0 if spec.dtype[0] == "u" else -3, 4, spec.shape).astype(spec.dtype)
        for spec in workload.inputs
    }


def every_form(workload, inputs):
    """The result of the Relax module, both NumPy functions and the ONNX model."""
    machine = relax.VirtualMachine(tvm.compile(workload.module, "llvm"), tvm.cpu())
    yield machine["main"](*map(tvm.runtime.tensor, inputs.values())).numpy()
    yield workload.numpy_function(inputs)[workload.outputs[0]]
    yield workload.numpy_peer(inputs)[workload.outputs[0]]
    if workload.onnx_model:
        session = onnxruntime.InferenceSession(workload.onnx_model.SerializeToString())
        yield session.run(None, inputs)[0]


@pytest.mark.parametrize(
    ("equation", "operator"),
    [
        ("ik,kj->ij", "MatMul"),
        ("ik,kj", "MatMul"),
        ("ki,jk->ij", "Gemm"),
        ("ki,jk->ji", "MatMul"),
        ("bhqd,bhkd->bhqk", "MatMul"),
        ("bik,kj->bij", "MatMul"),
        ("ik,k->i", "MatMul"),
        ("k,bjk->bj", "MatMul"),
        ("k,k->", "MatMul"),
        ("ik,ik->i", "Einsum"),
        ("ibk,kjb->bij", "Einsum"),
        ("i,j->ij", "Einsum"),
        ("ii", "Einsum"),
        ("ji", "Einsum"),
        ("iij->i", "Einsum"),
        ("ik,kj,jl->il", "Einsum"),
        ("i,j,ijk,kl->l", "Einsum"),
    ],
)
def test_einsum_agrees_with_numpy(equation, operator):
    workload = load(equation)
    inputs = small_integers(workload)
    assert list(inputs) == list("ABCD")[: equation.count(",") + 1]
    assert workload.outputs == ("out",)
    assert workload.onnx_model.graph.node[-1].op_type == operator
    for result in every_form(workload, inputs):
        assert np.array_equal(result, np.einsum(equation, *inputs.values()))


@pytest.mark.parametrize(
    "text",
    [
        CONV,
        "O[y] += W[r] * I[y + 2 - r]",
        "O[f,y] += I[f//2*3 + c, y+r] * W[f,c,r]",
        "O[i,j] += A[i,k] * A[j,k]",
        "O[i] += A[i+1,0] * A[i,2] * B[i%2]",
        "O[i,j] += -2 * A[i,k]",
        "O[i,j] += 3 * A[i,k] * B[k,j]",
        "O[()] += A[i] * G[()]",
    ],
)
def test_expression_means_what_python_makes_of_it(text):
    workload = load(text)
    inputs = small_integers(workload)
    results = list(every_form(workload, inputs))
    expected = np.zeros(results[0].shape)
    names = [name for name in SIZES if name in text]
    for point in itertools.product(*(range(SIZES[name]) for name in names)):
        exec(text, {"O": expected, **inputs, **dict(zip(names, point, strict=True))})
    assert expected.any()
    for result in results:
        assert np.array_equal(result, expected)


def test_extent_is_the_largest_index_plus_one():
    workload = load(CONV)
    assert [(s.name, s.shape) for s in workload.inputs] == [
        ("I", (2, 3, 7, 6)),
        ("W", (4, 3, 3, 2)),
    ]
    assert workload.onnx_model.graph.node[-1].op_type == "Conv"
    assert set(workload.sources.values()) == {"O"}


def test_an_empty_sum_is_zero():
    workload = load("ik,kj->ij", k=0, j=1)
    assert [spec.shape for spec in workload.inputs] == [(3, 0), (0, 1)]
    for function in workload.numpy_function, workload.numpy_peer:
        assert np.array_equal(function(small_integers(workload))["out"], np.zeros((3, 1)))


@pytest.mark.parametrize(
    ("dtype", "accumulator"),
    [
        ("Float16", "float32"),
        ("FP64", "float64"),
        ("A=uint8,B=INT8", "int32"),
        ({"B": np.int8}, "float32"),
        (np.dtype("int64"), "int64"),
    ],
)
def test_sums_are_wider_than_the_inputs(dtype, accumulator):
    workload = load("ik,kj->ij", dtype, k=4099)
    inputs = {spec.name: np.full(spec.shape, 3, spec.dtype) for spec in workload.inputs}
    assert str(workload.module["main"].ret_ty.dtype) == accumulator
    for result in every_form(workload, inputs):
        assert np.array_equal(result, np.full((3, 4), 9 * 4099))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("ik,kj->ij", {"sizes": "i=2"}, "--size j=64,k=64"),
        ("ik,kj->ij", {"sizes": "i=2,j=2,K=2"}, "Did you mean k"),
        ("i,i", {"sizes": "i=-1"}, "whole number"),
        ("i,i", {"sizes": {"i": 2.5}}, "whole number"),
        ("i,i", {"sizes": "i"}, "NAME=VALUE"),
        ("i,i", {"sizes": "i=1,i=2"}, "both 1 and 2"),
        ("i,i", {"sizes": "i=2", "dtype": "flaot16"}, "Did you mean float16"),
        ("i,i", {"sizes": "i=2", "dtype": "out=int8"}, "not an input"),
        ("i,i", {"sizes": "i=2", "dtype": "uint8,int8"}, "A=uint8,B=int8"),
        ("i,i", {"sizes": "i=2", "shapes": {"A": (2,)}}, "--shape does not apply"),
        ("ij->ji", {"sizes": "i=9999999999,j=9999999999"}, "too large"),
        ("...k,k", {}, "ellipsis"),
        ("i1,k->k", {}, "stray '1'"),
        ("i,k->j", {}, "j in its output only"),
        ("i,k->ii", {}, "repeats i"),
        ("C[i] += A[i", {}, "cannot be read"),
        ("C[i] -= A[i]", {}, r"not one \+= statement"),
        ("C[i] += A[i] + B[i]", {}, "multiplies tensors"),
        ("C[i] += A[i*i]", {}, "cannot be an index"),
        ("C[i] += A[i//0]", {}, "cannot be an index"),
        ("C[i] += A[i-1]", {"sizes": "i=3"}, "goes down to -1"),
        ("C[2*i] += A[i]", {}, "plain variable"),
        ("C[i] += C[i] * A[i]", {}, "both the output and an input"),
        ("C[i] += A[i] * A[i,i]", {}, "differ in rank"),
        ("C[i] += A[i] * i", {}, "both an index and a tensor"),
        ("C[i] += 0.5 * A[i]", {"sizes": "i=3", "dtype": "int8"}, "does not fit"),
    ],
)
def test_bad_input_is_explained(text, options, message):
    with pytest.raises(TensorizeError, match=message):
        load_workload(text, **options)


@pytest.mark.parametrize("target", ["host", "cuda:sm_80"])
def test_four_bit_operands(target):
    options = {"sizes": "m=20,k=70,n=18", "dtype": "A=int4,B=uint4"}
    a = (np.arange(20 * 70).reshape(20, 70) % 16 - 8).astype("int4")
    b = (np.arange(70 * 18).reshape(70, 18) * 7 % 16).astype("uint4")
    got = tensorize.compile("mk,kn->mn", target, **options).run({"A": a, "B": b})["out"]
    np.testing.assert_array_equal(got, a.astype(int) @ b.astype(int))
    assert tensorize.verify("mk,kn->mn", target, **options).ok
