"""The figures of a report, against sums that are worked out here."""

import numpy as np
import pytest
from support.onnx_graphs import floats, model, node
from support.reports import encoder

import tensorize
from tensorize.graph.policy import Policy
from tensorize.report.analysis import check_targets
from tensorize.targets.parse import FAMILIES, parse_target

CHIPS = [f"{name}:{chip}" for name, family in FAMILIES.items() for chip in family.chips]


def matmul(target, m, n, k, dtype="float16"):
    sizes = {"i": m, "j": n, "k": k}
    (block,) = tensorize.check("ik,kj->ij", target, sizes=sizes, dtype=dtype).blocks
    return block


def test_traffic_is_that_of_the_kernels_that_compile_launches():
    proto = encoder()
    report = tensorize.check(proto, "x86:avx2")
    plan = tensorize.compile(proto, "x86:avx2")._artifact.plan
    others = [step for step in plan.steps if step.source not in {x.source for x in report.blocks}]
    assert len(report.blocks) + len(report.other_operators) == len(plan.steps)
    assert [(x.source, x.bytes) for x in report.other_operators] == [
        (step.source, sum(place.nbytes for place in step.arguments)) for step in others
    ]
    assert "/layer.0/Add" not in [x.source for x in report.other_operators]  # it is an epilogue
    parts = report.blocks + report.other_operators
    assert sum(x.estimated_cost for x in parts) == pytest.approx(1)


def test_weights_count_in_the_type_that_they_are_stored_in():
    tensor, bias = 64 * 64 * 4, 64 * 4
    for precision, weights in ("tf32", tensor), ("fp16", tensor // 2):
        first = tensorize.check(encoder(), "sm_80", precision=precision).blocks[0]
        assert (first.bytes, first.weight_bytes) == (2 * tensor + weights + bias, weights + bias)


def test_a_look_up_and_a_slice_count_only_what_they_read():
    nodes = [
        node("Gather", "table ids", name="look-up"),
        node("Slice", "X zero two", "part"),
        node("Exp", "part", "Z", name="exp"),
        node("Transpose", "X", "T"),
    ]
    constants = {"table": floats(1000, 16), "zero": [0], "two": [2]}
    proto = model(nodes, {"ids": np.zeros(4, "int64"), "X": (100, 8)}, constants, "Y Z T")
    assert {x.kind: x.bytes for x in tensorize.check(proto).other_operators} == {
        "check": 4 * 8 + 8,
        "gather": 4 * 8 + 2 * 4 * 16 * 4,
        "elementwise": 2 * 2 * 8 * 4,
        "copy": 2 * 100 * 8 * 4,
    }


def test_padding_is_given_for_each_axis():
    block = matmul("sm_80", 32, 64, 20)
    assert (block.padded["k"], block.utilization) == (32, 20 / 32)
    assert block.padded["m"] * block.padded["n"] == 32 * 64


def test_a_scalable_tile_has_its_size_on_the_chip():
    block = matmul("apple-m4", 49, 49, 512, "float32")
    assert (block.padded, block.utilization) == ({"m": 64, "n": 64, "k": 512}, (49 / 64) ** 2)


def test_the_bound_turns_at_the_chips_balance():
    # An A100 does 76 multiply-accumulates while it moves a byte, and n^3 of them move 8 n^2.
    bounds = [matmul("a100", n, n, n).estimated_bound for n in (576, 640)]
    assert bounds == ["memory", "arithmetic"]
    assert matmul("a100", 64, 64, 64, "float32").estimated_bound == "arithmetic"


def test_every_chip_has_rates():
    for chip in ["host", *CHIPS]:
        roofline = (target := parse_target(chip)).roofline
        plain = roofline.macs_per_byte(None, "float32")
        rates = [roofline.macs_per_byte(x, x.c.dtype) for x in target.chip.instructions]
        assert min(rates) > 0 and plain <= max(rates) < 2000, chip


def test_targets_share_one_reading_and_do_not_disturb_each_other():
    proto, targets = encoder(), ["sm_80", "x86:sapphirerapids", "x86:avx2"]
    together = check_targets(proto, targets, Policy("bf16"), lambda chip: {})
    assert together == [tensorize.check(proto, x, precision="bf16") for x in targets]
    assert str(together[0]).startswith("99.6% of 789,504 multiply-accumulates")


def test_the_rest_is_reported_when_a_node_is_not_imported():
    proto = encoder()
    proto.graph.node[2].domain = proto.opset_import.add(domain="acme", version=1).domain
    report = tensorize.check(proto, "sm_80")
    assert [x.source for x in report.not_imported] == ["/layer.0/Softmax"]
    assert report.macs == tensorize.check(encoder(), "sm_80").macs
    assert all(block.bytes and block.estimated_bound for block in report.blocks)
    assert not [x for x in report.other_operators if "not imported" in x.source]
