import re

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from support.onnx_graphs import floats, model, node
from support.scaled_models import E4M3, E5M2, E8M0, FLOAT4, FORMATS, drawn, product

import tensorize
from tensorize.kernels.ring.space import RingSpace
from tensorize.runtime.model import artifact_of

SUFFIXES = {"mxfp8": "e4m3e4m3.f32.ue8m0x32", "mxfp4": "e2m1.f32.ue8m0x32", "nvfp4": "ue4m3x16"}
NATIVE = [(x, y) for x in ("b200", "rtx5090", "gfx950") for y in FORMATS]
NATIVE.remove(("gfx950", "nvfp4"))
EXPRESSION = "C[i,j] += A[i,k] * S[i,k//{0}] * B[j,k] * T[j,k//{0}]"


def assert_right(compiled, inputs, exact, sizes):
    (result,) = compiled.run(inputs).values()
    assert (np.abs(result - exact) <= 2.0**-20 * sizes).all()


@pytest.mark.parametrize(("chip", "form"), NATIVE)
def test_ragged_products_take_the_instruction(chip, form):
    proto, *case = product(200, 150, 328, form)
    compiled = tensorize.compile(proto, chip)
    plan = artifact_of(compiled).plan
    assert plan.instructions[0].endswith(SUFFIXES[form])
    assert not plan.facts["kernels"][plan.steps[-1].kernel]["spill_bytes"]
    assert_right(compiled, *case)


@pytest.mark.parametrize("chip", ["b200", "rtx5090", "gfx950"])
def test_two_inputs_of_different_types_and_longer_blocks(chip):
    proto, *case = product(70, 270, 192, (E5M2, E8M0, 64), "mxfp4", constant=False)
    compiled = tensorize.compile(proto, chip)
    assert artifact_of(compiled).plan.instructions[0].endswith("ue8m0x32")
    assert_right(compiled, *case)


@pytest.mark.parametrize("form", FORMATS)
def test_a_pair_of_blocks_shares_the_scales_of_b(form, monkeypatch):
    wanted = {"cluster": 2, "columns": 256, "depth": 4}
    monkeypatch.setattr(
        RingSpace, "default", property(lambda x: x.normalise(x._ranked[0] | wanted))
    )
    proto, *case = product(250, 300, 1120, form)
    compiled = tensorize.compile(proto, "b200")
    assert b"tcgen05.cp.cta_group::2" in artifact_of(compiled).files["kernels0.ptx"]
    assert_right(compiled, *case)


@pytest.mark.parametrize(
    ("chip", "form"),
    [*((x, "mxfp4") for x in ("host", "a100", "gfx942")), ("host", "mxfp8"), ("gfx950", "nvfp4")],
)
def test_other_chips_unpack_and_keep_the_weights_narrow(chip, form):
    proto, *case = product(24, 256, 512, form)
    compiled = tensorize.compile(proto, chip)
    assert artifact_of(compiled).weights.nbytes < 256 * 512 * (1.2 if form == "mxfp8" else 0.8)
    assert_right(compiled, *case)


def test_4_bit_weights_are_unpacked_into_a_16_bit_instruction():
    proto, *case = product(24, 256, 512, "mxfp4")
    compiled = tensorize.compile(proto, "a100", precision="bf16")
    assert artifact_of(compiled).plan.instructions == ("mma.m16n8k16.bf16.f32",)
    assert_right(compiled, *case)


@pytest.mark.parametrize("chip", ["b200", "rtx5090", "host"])
@pytest.mark.parametrize("form", FORMATS)
def test_an_index_expression_is_found_too(chip, form):
    (codes, scales, block), sizes = FORMATS[form], {"i": 40, "j": 72, "k": 160}
    (a, s, left), (b, t, right) = drawn(40, 160, form, 0), drawn(72, 160, form, 1)
    types = {"A": codes, "B": codes, "S": scales, "T": scales}
    compiled = tensorize.compile(EXPRESSION.format(block), chip, sizes=sizes, dtype=types)
    assert chip == "host" or artifact_of(compiled).plan.instructions[0].endswith(SUFFIXES[form])
    inputs = {"A": a, "S": s, "B": b, "T": t}
    assert_right(compiled, inputs, left @ right.T, np.abs(left) @ np.abs(right).T)


def test_the_ends_of_a_scales_range_and_its_nan():
    proto, inputs, *_ = product(16, 16, 64, "mxfp4", constant=False)
    inputs["A_scales"][:] = 2.0**-127
    inputs["B_scales"][:] = 2.0**120
    inputs["A_scales"][3, 1] = np.nan
    (expected,) = ReferenceEvaluator(proto).run(None, inputs)
    assert np.isnan(expected).sum() == 16 and expected[0].any()
    for chip in "b200", "rtx5090", "gfx950", "host":
        np.testing.assert_array_equal(tensorize.compile(proto, chip).run(inputs)["Y"], expected)


@pytest.mark.parametrize("chip", ["b200", "rtx5090"])
def test_activations_are_quantised_in_the_model_and_weights_have_two_levels_of_scales(chip):
    codes, scales, weights = drawn(48, 96, "nvfp4", 0)
    blocks, real = {"axis": 1, "block_size": 16}, TensorProto.FLOAT
    nodes = [
        node("Reshape", "X shape", "blocks"),
        node("Abs", "blocks", "sizes"),
        node("ReduceMax", "sizes last", "largest", keepdims=0),
        node("QuantizeLinear", "largest whole", "narrow", output_dtype=TensorProto.FLOAT8E4M3FN),
        node("DequantizeLinear", "narrow whole", "steps"),
        node("QuantizeLinear", "X steps", "A", output_dtype=TensorProto.FLOAT4E2M1, **blocks),
        node("DequantizeLinear", "A steps", "left", output_dtype=real, **blocks),
        node("DequantizeLinear", "scales whole", "wide"),
        node("DequantizeLinear", "codes wide", "right", output_dtype=real, **blocks),
        node("Gemm", "left right bias", transB=1),
    ]
    constants = {"codes": codes, "scales": scales, "whole": np.float32(0.037), "bias": floats(48)}
    constants |= {"shape": np.int64([20, 6, 16]), "last": np.int64([2])}
    proto = model(nodes, inputs := {"X": floats(20, 96)}, constants, opset=24)
    compiled, (expected,) = (
        tensorize.compile(proto, chip),
        ReferenceEvaluator(proto).run(None, inputs),
    )
    assert artifact_of(compiled).plan.instructions[0].endswith("ue4m3x16")
    assert_right(compiled, inputs, expected, 1 + 0.037 * np.abs(weights).sum(1))


@pytest.mark.parametrize(
    ("chip", "form", "words"),
    [
        ("b200", (FLOAT4, E8M0, 24), "its blocks have 24 elements.*float4 in blocks of 32"),
        ("rtx5090", (E4M3, E8M0, 16), "its blocks have 16 elements"),
        ("b200", (FLOAT4, "float32", 32), "Its scales are not values of a type.*e8m0"),
        ("gfx950", "nvfp4", "Its scales are not"),
        ("b200", ("float8_e4m3fnuz", E8M0, 32), "Its codes are float8_e4m3fnuz"),
    ],
)
def test_check_explains_a_near_miss(chip, form, words):
    (block,) = tensorize.check(product(64, 64, 192, form)[0], chip).blocks
    assert block.reason.code == "scales" and re.search(words, block.reason.message)


def test_scales_of_the_wrong_shape_name_the_node():
    proto, *_ = product(64, 64, 192, "mxfp4")
    next(x for x in proto.graph.node[1].attribute if x.name == "block_size").i = 16
    with pytest.raises(tensorize.TensorizeError, match=r"DequantizeLinear_B_real.*shape"):
        tensorize.compile(proto, "b200")
