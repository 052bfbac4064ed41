"""Kernels that fill a GPU and read whole sectors, and the passes that make them."""

import numpy as np
import onnx
import pytest
from onnx import compose
from support.attention_models import LOWEST, attention
from support.command_line import run_json
from support.onnx_graphs import (
    Fixed,
    assert_same,
    by_onnxruntime,
    by_reference,
    floats,
    ints,
    model,
    node,
    single,
)
from support.small_models import prepare, small_integers

import tensorize
from tensorize.graph.policy import Policy
from tensorize.runtime.launches import launches_of
from tensorize.runtime.model import artifact_of
from tensorize.targets.parse import parse_target

CHIPS = ["sm_80", "gfx942", "pvc"]


def halves(*shape):
    return floats(*shape, dtype="float16")


def convolution(image, filters, **attributes):
    return single("Conv", halves(*image), Fixed(halves(*filters)), **attributes)


def side_by_side(cases):
    """One model of several, since compilers and emulators start slowly."""
    protos = [compose.add_prefix(proto, f"m{at}_") for at, (proto, _) in enumerate(cases)]
    for other in protos[1:]:
        protos[0].graph.MergeFrom(other.graph)
    return protos[0], {f"m{at}_{x}": y for at, case in enumerate(cases) for x, y in case[1].items()}


def assert_agree(cases, chip, peer=by_onnxruntime, **options):
    proto, inputs = side_by_side(cases)
    results = tensorize.compile(proto, chip, **options).run(inputs)
    assert_same([results[x.name] for x in proto.graph.output], peer(proto, inputs))


@pytest.mark.parametrize("chip", CHIPS)
def test_turned_and_covered_reads_at_ragged_sizes(chip):
    pool = {"kernel_shape": [3, 3], "pads": [1] * 4}
    cases = [
        single("Transpose", halves(72, 104)),
        single("Transpose", floats(37, 51)),
        single("Transpose", ints(3, 40, 7, 7), perm=[0, 2, 3, 1]),
        single("Transpose", halves(3, 14, 14, 24), perm=[0, 3, 1, 2]),
        single("Slice", halves(9, 96), [3], [83], [1]),
        single("Slice", floats(9, 96), [1], [96], [1], [2]),
        single("Pad", halves(9, 40), [0, 3, 0, 5]),
        single("MaxPool", halves(2, 3, 16, 32), strides=[2, 2], **pool),
        single("AveragePool", floats(1, 5, 9, 12), **pool),
        single("Softmax", halves(3, 21, 8, 8), axis=1),
        single("ReduceSum", floats(70, 3, 36), [0]),
        single("CumSum", floats(5, 700), [1], exclusive=1),
        single("CumSum", floats(3, 301, 2), [1], reverse=1),
        single("CumSum", small_integers((2, 9001), "int64"), [1]),
    ]
    assert_agree(cases, chip)


@pytest.mark.parametrize("chip", [*CHIPS, "sm_90"])
def test_sums_in_parts_and_copied_operands_at_ragged_sizes(chip):
    cases = [
        single("ReduceMin", floats(300_007)),
        single("ReduceSum", floats(7001, 40), [0]),
        single("MatMul", halves(1, 3001), halves(3001, 200)),
        single("MatMul", halves(41, 10_003), halves(10_003, 23)),
        single("Gemm", halves(48, 9000), halves(40, 9000), halves(40), transB=1),
        single("MatMul", halves(517, 523), halves(523, 509)),
        convolution((1, 3, 61, 67), (32, 3, 7, 7), pads=[3] * 4, strides=[2, 2]),
        convolution((2, 20, 23, 19), (40, 20, 3, 3), pads=[1, 2, 0, 1], dilations=[1, 2]),
        convolution((1, 1, 9000), (32, 1, 21), pads=[4, 9]),
    ]
    assert_agree(cases, chip)


def test_a_padded_channel_does_not_touch_its_neighbours_infinity():
    proto, inputs = convolution((1, 3, 64, 64), (32, 3, 7, 7), strides=[2, 2])
    inputs["x0"][0, 1, 20, 21] = np.inf
    (result,) = tensorize.compile(proto, "sm_80").run(inputs).values()
    np.testing.assert_array_equal(np.isfinite(result), np.isfinite(*by_onnxruntime(proto, inputs)))


@pytest.mark.parametrize("chip", CHIPS)
def test_a_step_of_attention_is_split_along_its_keys(chip):
    forms = [
        {"heads": 4, "groups": 2, "depth": 64, "dtype": "float16", "mask": "keys", "fill": -1e4},
        {"heads": 3, "depth": 24, "width": 40, "causal": "positions", "fill": LOWEST},
        {"heads": 2, "mask": "bias", "guard": True},
    ]
    cases = [attention(1, 777, **form) for form in forms]
    for proto, _ in cases:
        assert [x.attention.part.extent for x in prepare(proto, chip).kernels if x.attention] == [6]
    assert_agree(cases, chip, by_reference)


LARGE = {
    "sum": lambda: single("ReduceSum", floats(1 << 20)),
    "columns": lambda: single("ReduceSum", halves(8192, 128), [0]),
    "scan": lambda: single("CumSum", small_integers((1 << 19,)), [0]),
    "transposition": lambda: single("Transpose", halves(1024, 1024)),
    "softmax": lambda: single("Softmax", halves(1024, 1024)),
    "pool": lambda: single("MaxPool", halves(1, 256, 64, 64), kernel_shape=[2, 2], strides=[2, 2]),
    "vector": lambda: single("MatMul", halves(1, 2048), halves(2048, 512)),
    "rows": lambda: single("Gemm", halves(1, 2048), halves(512, 2048), transB=1),
    "long": lambda: single("MatMul", halves(64, 16384), halves(16384, 64)),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_launch_fills_the_chip_and_uses_its_sectors(name):
    proto, inputs = LARGE[name]()
    compiled = tensorize.compile(proto, "sm_80")
    plan, processors = artifact_of(compiled).plan, parse_target("sm_80").device.processors
    large = [x for x in launches_of(plan) if plan.facts["work"][x["kernel"]]["bytes"] >= 1 << 20]
    assert min(x["grid"][0] for x in large) >= 0.8 * processors
    first = compiled.run(inputs)["y0"].copy()
    assert compiled.memory["bytes"] >= 0.9 * 32 * compiled.memory["sectors"]
    assert compiled.memory["bytes"] >= 8 * 32 * compiled.memory["requests"]
    assert_same([first], by_onnxruntime(proto, inputs))


def test_small_kernels_share_a_launch_on_a_gpu_alone():
    counts = [len(prepare("minilm", x, Policy("fp16")).kernels) for x in ("sm_80", "x86:avx2")]
    assert counts[0] == 44 < counts[1]


def test_compile_lists_the_launches_at_the_typical_sizes(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(model([node("MatMul", "X W")], {"X": ("rows", 64)}, {"W": floats(64, 256)}), path)
    flags = "--shape", "rows=512..", "--precision", "fp16", "-o", tmp_path / "m.tzm"
    (launch,) = run_json("compile", path, "--target", "a100", *flags)["launches"]
    assert 8 <= launch["grid"][0] <= 512 and launch["block"][0] % 32 == 0
    assert launch["kernel"] == "contraction_0" and launch["registers"] > launch["spill_bytes"] == 0
    assert "launches" not in run_json("compile", path, *flags)


@pytest.mark.parametrize("kept", [0, 1])
def test_a_fused_step_rounds_no_product_that_must_keep_its_precision(kept):
    proto, _ = attention(1, 512, 64, heads=4)
    sources = [x.source for x in tensorize.check(proto, "a100", precision="fp16").blocks]
    report = tensorize.check(proto, "a100", precision="fp16", keep_precision=sources[kept])
    assert report.blocks[kept].unit != "matrix"


def test_a_float32_softmax_over_16_bit_tensors_is_not_rounded():
    inputs = {"Q": halves(4, 1, 64), "K": halves(4, 64, 512), "V": halves(4, 512, 64)}
    nodes = [node("Cast", x, x.lower(), to=onnx.TensorProto.FLOAT) for x in inputs]
    nodes += [node("MatMul", "q k", "S"), node("Softmax", "S", "P"), node("MatMul", "P v")]
    proto = model(nodes, inputs)
    (expected,), got = by_onnxruntime(proto, inputs), tensorize.compile(proto, "a100").run(inputs)
    np.testing.assert_allclose(got["Y"], expected, rtol=0, atol=3e-6)
