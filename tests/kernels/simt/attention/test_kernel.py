"""Fused attention on GPUs: its layouts, its numbers under the emulator, and its binaries."""

import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from onnx import compose, helper
from onnx.reference import ReferenceEvaluator
from support import simt_kernels
from support.attention_models import LOWEST, attention, fused_products, unfused
from support.intel_kernels import HAS_COMPILER
from support.small_models import floats, prepare, relax_model
from tvm.relax import op

import tensorize
from tensorize.graph.policy import Policy
from tensorize.intrin.amd import records as amd
from tensorize.intrin.intel import records as intel
from tensorize.intrin.nvidia import records as nvidia
from tensorize.kernels.simt.attention import offer
from tensorize.kernels.simt.attention.handover import Handover
from tensorize.kernels.simt.attention.tiling import AttentionTiling
from tensorize.kernels.simt.joined import joined
from tensorize.kernels.simt.plain import plain_instruction
from tensorize.runtime.model import artifact_of
from tensorize.targets.parse import parse_target

CHIPS = ["sm_80", "gfx942", "gfx1100", "gfx1201", "pvc"]
RECORDS = {x.name: x for vendor in (nvidia, amd, intel) for x in vendor.INSTRUCTIONS}
# Of the outputs, which are averages of standard normal values.
TOLERANCES = {"fp16": 3e-3, "tf32": 3e-3, "bf16": 3e-2, "keep": 2e-6}
FORMS = [
    # Some rows are -inf throughout, and so NaN.
    {"queries": 37, "keys": 77, "depth": 40, "width": 24, "mask": "bias"},
    # The first rows see no key, and average all of them, even those beyond the diagonal.
    {
        "queries": 70,
        "keys": 70,
        "heads": 4,
        "groups": 2,
        "mask": "keys",
        "causal": "positions",
        "fill": LOWEST,
    },
    # There are more queries than keys, and those that see none give zeros.
    {"queries": 83, "keys": 45, "depth": 17, "causal": "where", "guard": True, "scale": "before"},
]
MORE_FORMS = [
    {
        "queries": 33,
        "keys": 96,
        "depth": 80,
        "batch": 2,
        "mask": "keys",
        "fill": -1e4,
        "dtype": "float16",
    },
    {
        "queries": 9,
        "keys": 130,
        "depth": 16,
        "width": 50,
        "heads": 3,
        "groups": 1,
        "mask": "boolean",
        "cap": 5,
    },
]


def side_by_side(forms):
    """One model of several, since compilers and emulators start slowly."""
    protos, inputs = [], {}
    for number, form in enumerate(forms):
        proto, own = attention(**form)
        protos.append(compose.add_prefix(proto, f"m{number}_"))
        inputs |= {f"m{number}_{name}": array for name, array in own.items()}
    for other in protos[1:]:
        protos[0].graph.MergeFrom(other.graph)
    return protos[0], inputs


def by_numpy(proto, inputs):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(proto).run(None, inputs)


def attentions_in(proto, chip, precision="fp16", **policy):
    program = prepare(proto, chip, Policy(precision, **policy))
    return [x.attention for x in program.kernels if x.attention]


def assert_close(model, inputs, expected, precision="fp16"):
    outputs = model.run(inputs)
    for (name, got), wanted in zip(outputs.items(), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=TOLERANCES[precision], err_msg=name)


def use_tiling(monkeypatch, choose):
    monkeypatch.setenv("TENSORIZE_NO_CACHE", "1")
    monkeypatch.setattr(offer, "best_tiling", choose)


def small_tiles(problem):
    """So that short sequences take several blocks and tiles."""
    way = problem.handover
    return AttentionTiling(problem, 2, way.queries, max(way.keys, 32), 1, True)


@pytest.mark.parametrize(
    ("name", "is_transposed", "row_lanes", "shuffles"),
    [
        ("mma.m16n8k16.f16.f32", False, [1, 2], 0),
        ("mma.m16n8k8.tf32.f32", False, [1, 2], 0),
        ("mfma.m16n16k16.f16.f32", True, [16, 32], 0),
        ("mfma.m32n32k8.f16.f32", True, [32], 0),
        ("rdna3-wmma.m16n16k16.f16.f32", True, [16], 1),
        ("rdna4-wmma.m16n16k16.f16.f32", True, [16], 0),
        ("dpas.m8n16k16.f16.f32", True, [], 0),
        ("plain", False, [1, 2], 2),
    ],
)
def test_each_lane_holds_the_shares_that_it_multiplies(name, is_transposed, row_lanes, shuffles):
    record = RECORDS.get(name) or plain_instruction("float32", 32)
    record = joined(record, 1024) if "mfma" in name else record
    way = replace(Handover.smallest(record, record), queries=32, keys=64)
    assert (way.sides.own == "b", way.row_lanes) == (is_transposed, row_lanes)
    assert len(way.shuffles) == shuffles

    def held(layout, lanes):
        places = product(lanes, range(layout.registers))
        return {tuple(layout.position(axis, *place) for axis in "qk") for place in places}

    assert held(way.scores, range(record.c.lanes)) == set(product(range(32), range(64)))
    apart = sum(bit for bit, _ in way.shuffles)
    for lane in range(record.c.lanes):
        partners = [x for x in range(record.c.lanes) if x | apart == lane | apart]
        in_span = {(q, k) for q, k in held(way.scores, partners) if k < way.span}
        assert held(way.shares, [lane]) == in_span


@pytest.mark.parametrize("chip", CHIPS)
def test_fused_equals_numpy(chip, monkeypatch):
    use_tiling(monkeypatch, small_tiles)
    proto, inputs = side_by_side(FORMS)
    expected = by_numpy(proto, inputs)
    assert np.isnan(expected[0]).any() and not expected[2][0, 0].any()
    assert len(attentions_in(proto, chip)) == len(FORMS)
    assert_close(tensorize.compile(proto, chip, precision="fp16"), inputs, expected)


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
def test_fused_equals_unfused_with_the_default_tiles(chip):
    proto, inputs = side_by_side([FORMS[0], FORMS[1], *MORE_FORMS][CHIPS.index(chip) % 2 :: 2])
    with unfused():
        expected = tensorize.compile(proto, chip, precision="fp16").run(inputs).values()
    assert len(attentions_in(proto, chip)) == len(expected)
    assert_close(tensorize.compile(proto, chip, precision="fp16"), inputs, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "precision", "instruction"),
    [
        ("sm_75", "fp16", None),
        ("sm_80", "bf16", None),
        ("sm_80", "tf32", None),
        ("sm_80", "keep", None),
        ("gfx908", "bf16", None),
        ("gfx942", "keep", None),
        ("gfx942", "fp16", "mfma.m32n32k8.f16.f32"),
        ("gfx950", "fp16", None),
        ("dg2", "bf16", None),
        ("pvc", "tf32", None),
        ("pvc", "keep", None),
    ],
)
def test_other_instructions_with_sliced_heads_and_queries_in_shared_memory(
    chip, precision, instruction, monkeypatch
):
    use_tiling(monkeypatch, lambda x: replace(small_tiles(x), slices=2, holds_queries=False))
    proto, inputs = attention(45, 70, depth=20, width=36, mask="keys", causal="positions")
    assert attentions_in(proto, chip, precision, instruction=instruction)
    model = tensorize.compile(proto, chip, precision=precision, instruction=instruction)
    assert_close(model, inputs, by_numpy(proto, inputs), precision)


@pytest.mark.parametrize(
    "chip", ["gfx1201", *(pytest.param(x, marks=pytest.mark.slow) for x in ("sm_80", "pvc"))]
)
def test_one_artifact_serves_all_lengths(chip):
    form = {
        "heads": 2,
        "groups": 1,
        "mask": "keys",
        "causal": "positions",
        "fill": LOWEST,
        "varying": True,
    }
    proto, _ = attention(**form)
    assert attentions_in(proto, chip)
    model = tensorize.compile(proto, chip, precision="fp16")
    for lengths in (1, 1), (1, 150), (70, 131):
        _, inputs = attention(*lengths, **form)
        assert_close(model, inputs, by_numpy(proto, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["sm_80", "gfx942", "pvc"])
def test_operands_that_lie_the_other_way(chip, monkeypatch):
    def body(builder, q, k, v):
        q, v = (op.permute_dims(x, [0, 2, 1]) for x in (q, v))
        return op.matmul(op.nn.softmax(op.matmul(q, k)), v)

    use_tiling(monkeypatch, small_tiles)
    q, k, v = floats(2, 24, 40) / 4, floats(2, 24, 72), floats(2, 48, 72)
    inputs = {"q": q, "k": k, "v": v}
    shares = np.exp(q.swapaxes(1, 2) @ k)
    expected = shares / shares.sum(-1, keepdims=True) @ v.swapaxes(1, 2)
    module = relax_model(body, inputs)
    assert attentions_in(module, chip)
    assert_close(tensorize.compile(module, chip, precision="fp16"), inputs, [expected])


def test_huge_scores_choose_one_key():
    proto, inputs = attention(16, 40, scale=None)
    inputs |= {x: (inputs[x] * 1e4).astype("float16").astype("float32") for x in "QK"}
    model = tensorize.compile(proto, "gfx942", precision="fp16")
    assert_close(model, inputs, by_numpy(proto, inputs))


def test_tiles_beyond_the_diagonal_are_skipped_unless_a_row_needs_them(monkeypatch):
    use_tiling(monkeypatch, small_tiles)
    form = {
        "queries": 128,
        "keys": 128,
        "heads": 1,
        "causal": "positions",
        "mask": "keys",
        "fill": -65504,
    }
    proto, inputs = attention(**form, dtype="float16")
    model, mask = tensorize.compile(proto, "sm_80"), np.ones((1, 128), "int64")

    def executed():
        model.run(inputs | {"M": mask})
        return sum(model.executed.values())

    # There are 4 blocks of 2 warps, and 4 tiles.
    for_each_tile = 2 * 2 * (16 * 32 * 32) // (16 * 8 * 16)
    assert executed() == (1 + 2 + 3 + 4) * for_each_tile
    mask[0, 0] = 0
    assert executed() == (4 + 2 + 3 + 4) * for_each_tile


@pytest.mark.parametrize("depth", [64, 80])
def test_shared_memory_has_no_bank_conflicts(depth):
    proto, inputs = attention(queries=64, keys=128, heads=1, depth=depth, dtype="float16")
    (kernel,) = prepare(proto, "sm_80").kernels
    code = parse_target("sm_80").generate_attention(kernel.attention)
    arrays = [inputs[x.name].reshape(-1) for x in kernel.parameters[:-1]]
    _, counts = simt_kernels.Emulated([code], "sm_80").run(0, kernel, arrays)
    assert counts.executed.total() and not counts.conflicts.total()


def assert_no_spills(chip, forms):
    target, shape = parse_target(chip), {"heads": 32, "dtype": "float16"}
    kernels = [attentions_in(attention(**shape | form)[0], chip)[0] for form in forms]
    functions = {f"k{i}": target.generate_attention(x).function for i, x in enumerate(kernels)}
    built = target.build(functions, [], emit=True)
    text = b"".join(x for name, x in built.listings.items() if name.endswith(".s")).decode()
    listings = re.split(r"^(?:\.text\.|\w+ <)?k\d>?:$", text, flags=re.M)
    holding = [x for x in listings if re.search(kernels[0].instructions[0].disassembly, x)]
    assert len(holding) == len(forms)
    assert [x["spill_bytes"] for x in built.facts["kernels"].values()] == [0] * len(forms)


def with_compilers(chips):
    absent = pytest.mark.skipif(not HAS_COMPILER, reason="Intel's compiler needs x86-64")
    return [pytest.param(x, marks=[absent] * (x in ("pvc", "dg2"))) for x in chips]


@pytest.mark.parametrize("chip", with_compilers(CHIPS))
def test_binaries_hold_the_matrix_instruction_and_do_not_spill(chip):
    lengths = {"queries": 1024, "keys": 1024}
    assert_no_spills(chip, [lengths | {"depth": 64}, lengths | {"depth": 128, "causal": "where"}])


@pytest.mark.slow
@pytest.mark.parametrize("chip", with_compilers(CHIPS))
def test_masks_edges_and_the_largest_heads_do_not_spill(chip):
    masked = {
        "queries": 1001,
        "keys": 1001,
        "depth": 64,
        "mask": "keys",
        "causal": "positions",
        "fill": -65504,
    }
    assert_no_spills(
        chip,
        [
            masked,
            {"queries": 777, "keys": 777, "depth": 80},
            {"queries": 1024, "keys": 1024, "depth": 256},
        ],
    )


def test_the_arena_grows_linearly_with_the_length():
    def arena_bytes(length):
        proto, _ = attention(length, length, mask="keys", causal="positions", fill=LOWEST)
        # Y passes through the arena.
        proto.graph.node[-1].output[0] = "joined"
        proto.graph.node.append(helper.make_node("Softmax", ["joined"], ["Y"]))
        return artifact_of(tensorize.compile(proto, "gfx942", precision="fp16")).plan.arena_bytes

    short, long = arena_bytes(512), arena_bytes(4096)
    assert 0 < long <= 8 * short
    with unfused():
        assert arena_bytes(4096) > 50 * long


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ({}, {"instruction": "wmma"}),
        ({"depth": 272}, {}),
        ({"dtype": "float64"}, {"precision": "keep"}),
    ],
)
def test_what_does_not_suit_stays_unfused(form, options):
    usual = {"target": "sm_80", "precision": "fp16"}
    assert fused_products(attention()[0], **usual)
    assert not fused_products(attention(**form)[0], **usual | options)
