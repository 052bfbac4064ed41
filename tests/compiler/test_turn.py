"""General contractions on a CPU: turned tensors, symmetric products, and short sums."""

import numpy as np
import pytest
from support.onnx_graphs import model, node
from support.small_models import only_block, prepare, run_program, small_integers

import tensorize


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("bda,dc->abc", "a=67,b=35,c=24,d=33"),
        ("dbea,ec->abcd", "a=19,b=18,c=17,d=21,e=16"),
        ("aebf,dfce->abcd", "a=18,b=17,c=16,d=15,e=14,f=19"),
        ("degb,gfac->abcdef", "a=7,b=6,c=5,d=9,e=4,f=17,g=11"),
        ("km,nk->nm", "m=300,n=257,k=270"),
    ],
)
def test_a_contraction_in_any_order_is_exact(text, sizes, dtype):
    program = prepare(text, sizes=sizes, dtype=dtype)
    inputs = {x.name: small_integers(x.shape, dtype, at) for at, x in enumerate(program.inputs)}
    expected = np.einsum(text, *(x.astype("float64") for x in inputs.values()), optimize=True)
    np.testing.assert_array_equal(run_program(program, inputs), expected)


def test_no_large_tensor_is_gathered_and_a_plain_product_is_left_alone():
    (choice,) = prepare("bda,dc->abc", sizes="a=96,b=96,c=24,d=96").graph.choices.offered.values()
    assert choice.taken != "as-written"
    plain = prepare("mk,kn->mn", sizes="m=512,n=512,k=512")
    assert len(plain.kernels) == 1 and not plain.graph.choices.offered


@pytest.mark.parametrize(("rows", "bias"), [(200, False), (131, False), (200, True)])
def test_a_symmetric_product_computes_one_half_unless_its_epilogue_differs(rows, bias):
    nodes = [node("Einsum", "x x", "p", equation="ik,jk->ij")]
    nodes.append(node("Add", "p b") if bias else node("Relu", "p"))
    x, b = small_integers((rows, 150)), small_integers((rows,), seed=1)
    program = prepare(model(nodes, {"x": x}, {"b": b}))
    problems = (program.target.space(k).problem for k in program.kernels if k.mapping)
    assert [x.is_symmetric for x in problems] == [not bias]
    expected = x @ x.T + b if bias else np.maximum(x @ x.T, 0)
    np.testing.assert_array_equal(run_program(program, {"x": x}), expected)


@pytest.mark.parametrize(("k", "is_narrowed"), [(3, False), (256, True)])
def test_bfloat16_is_taken_only_for_a_sum_that_pays_for_converting(k, is_narrowed):
    block = only_block("mk,kn->mn", "x86:znver4", sizes=f"m=4096,n=64,k={k}", precision="bf16")
    assert ("bf16" in block.instruction) == is_narrowed


def test_a_recurrence_runs_in_vectors_across_its_channels(tmp_path):
    assert tensorize.verify("programs/state_space").ok
    tensorize.compile("programs/state_space", "x86:haswell", emit=tmp_path)
    assert any("<8 x float>" in x.read_text() for x in tmp_path.glob("function*.ll"))
