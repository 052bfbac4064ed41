"""`check` accepts just what `compile` builds, and names the instructions that the binary holds."""

import random
import re

import numpy as np
import onnx
import pytest
from onnx.compose import add_prefix_graph
from support.drawn_graphs import Graph, steps_of
from support.onnx_graphs import floats, graph, info, ints, model, node

import tensorize
from tensorize import TensorizeError
from tensorize.targets.parse import parse_target

TARGETS = (
    *("x86:avx2", "x86:sapphirerapids", "x86:znver4", "aarch64:sme", "aarch64:neoverse-v1"),
    *("cuda:sm_80", "cuda:sm_90", "rocm:gfx942", "rocm:gfx1100", "intel:pvc", "intel:dg2"),
)
FLAGS = (
    *({"precision": name} for name in ("keep", "keep", "fp16", "bf16", "tf32")),
    {"instruction": "none"},
    {"precision": "fp16", "instruction": "wgmma"},
)


def beside(operator, x, *constants, **attributes):
    """One node, whose input is a shape and a type."""
    named = {f"c{at}": value for at, value in enumerate(constants)}
    outputs = "Y I" if operator == "TopK" else "Y"
    branch = graph([node(operator, " ".join(["X", *named]), outputs, **attributes)], {}, named)
    branch.input.append(info("X", x[0]))
    branch.input[0].type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(
        np.dtype(x[1])
    )
    return branch


def branches(size):
    """What depends on whether a size varies, or is refused by some step or target."""
    taps = floats(1, 1, 256, dtype="float16")
    return [
        beside("Conv", ((size, 1, 1 << 16), "float16"), taps),
        beside("Conv", ((1, 16, size, 20), "float32"), floats(32, 16, 3, 3), strides=[2, 2]),
        beside("ConvTranspose", ((1, 16, size), "float32"), floats(16, 32, 3), strides=[2]),
        beside("MatMul", ((size, 64), "float32"), floats(64, 48)),
        beside("MatMul", ((size, 24), "float64"), floats(24, 24, dtype="float64")),
        beside("MatMulInteger", ((size, 64), "uint8"), ints(64, 32)),
        beside("MaxPool", ((1, 4, size, 8), "float32"), kernel_shape=[2, 2], ceil_mode=1),
        beside("TopK", ((3, size), "float32"), np.array([1])),
        beside("Unknown", ((size, 8), "float32")),
    ]


def drawn(seed):
    draw = random.Random(seed)
    proto = Graph(seed, steps_of(seed)[:12]).model()
    for at, branch in enumerate(draw.sample(branches(draw.choice([2, 40, "n", "n"])), 2)):
        proto.graph.MergeFrom(add_prefix_graph(branch, f"branch{at}/"))
    return proto, TARGETS[seed % len(TARGETS)], draw.choice(FLAGS)


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options), None
    except TensorizeError as error:
        return None, str(error)


def assert_agreement(proto, target, folder, **flags):
    """Gives the report, if the model was built."""
    report, error = outcome(tensorize.check, proto, target, **flags)
    _, refusal = outcome(tensorize.compile, proto, target, emit=folder, **flags)
    if error:  # of two faults, each may meet another first
        assert refusal
        return None
    if report.not_imported or refusal:
        assert refusal and report.not_imported
        assert refusal.startswith(report.not_imported[0].message)
        return None
    assert {x.instruction for x in report.blocks} - {None} <= set(report.instructions)
    text = "".join(path.read_text() for path in folder.glob("*.s"))
    named = [tensorize.instruction(name).disassembly for name in report.instructions]
    assert text and all(re.search(pattern, text) for pattern in named)
    # A compiler makes vector instructions of plain loops too, but none of a stronger unit.
    chip = parse_target(target).chip
    special = {x.disassembly for x in chip.instructions + chip.on_request if x.unit != "vector"}
    for line in filter(re.compile("|".join(special) or "(?!)").search, text.splitlines(True)):
        assert any(re.search(pattern, line) for pattern in named), line
    return report


@pytest.mark.parametrize(
    "seed", [*range(22), *(pytest.param(x, marks=pytest.mark.slow) for x in range(22, 154))]
)
def test_on_random_graphs_and_targets(seed, tmp_path):
    proto, target, flags = drawn(seed)
    assert_agreement(proto, target, tmp_path, **flags)


def test_the_drawn_graphs_are_both_accepted_and_refused():
    def is_accepted(proto, target, flags):
        report, error = outcome(tensorize.check, proto, target, **flags)
        return not error and not report.not_imported

    assert 5 <= sum(is_accepted(*drawn(seed)) for seed in range(22)) <= 18


@pytest.mark.parametrize("batch", [1, "batch"])
def test_a_long_filter_is_reported_as_it_is_built(batch, tmp_path):
    proto = model([])
    proto.graph.CopyFrom(branches(batch)[0])
    report = assert_agreement(proto, "cuda:sm_80", tmp_path)
    assert bool(report.instructions) == (report.coverage == 1) == (batch == 1)


def test_what_needs_a_fixed_size_is_refused_and_then_reported_at_one():
    proto = model([])
    proto.graph.CopyFrom(branches("n")[3])
    ranked = graph([node("Reshape", "W X")], {"X": np.ones(1, "int64")}, {"W": floats(1)})
    ranked.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    proto.graph.MergeFrom(add_prefix_graph(ranked, "ranked/"))
    report = tensorize.check(proto)
    assert "needs a fixed n" in report.not_imported[0].message and "--shape n=" in str(report)
    assert report.macs == report.assumed["n"] * 64 * 48
    assert not tensorize.check(proto, shapes={"n": 8}).not_imported


@pytest.mark.parametrize("target", ["intel:dg2", "x86:avx2"])
def test_a_type_that_the_chip_lacks_is_refused_by_both(target, tmp_path):
    proto = model([])
    proto.graph.CopyFrom(branches(2)[3])
    proto.graph.MergeFrom(add_prefix_graph(branches(2)[4], "wide/"))
    assert (assert_agreement(proto, target, tmp_path) is None) == (target == "intel:dg2")
