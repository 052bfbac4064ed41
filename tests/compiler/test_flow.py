"""Branches, loops and shapes from the data, on every target and through every command."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from support import flow_models
from support.command_line import run_json
from support.flow_models import BUILDS, FLOAT, inputs, layer, model_of
from support.guard_pages import in_child, run_between_guard_pages
from support.onnx_graphs import assert_same, by_onnxruntime

import tensorize
from tensorize import TensorizeError

# Rows and n. Later ones need more room than earlier ones, and then less.
SIZES = [(3, 1), (1, 0), (40, 5), (7, 4), (130, 3), (2, 2)]
TARGETS = ["x86:avx2", "cuda:sm_80", "rocm:gfx942", "intel:pvc", "aarch64:neoverse-v1"]


def assert_agrees(compiled, source, given, tolerance=None):
    assert_same(compiled.run(given).values(), by_onnxruntime(source, given), tolerance)


@pytest.mark.parametrize("build", BUILDS)
def test_it_agrees_with_onnxruntime(build):
    compiled = tensorize.compile(source := model_of(build))
    for sizes in SIZES:
        assert_agrees(compiled, source, inputs(*sizes))


@pytest.mark.parametrize("build", BUILDS)
def test_no_rows_at_all(build):
    assert_agrees(tensorize.compile(source := model_of(build)), source, inputs(0, 2))


@pytest.mark.parametrize("target", [*TARGETS, pytest.param("aarch64:sme2", marks=pytest.mark.slow)])
def test_every_family_gives_the_same(target, tmp_path):
    source = model_of(*BUILDS)
    tensorize.compile(source, target).save(tmp_path / "model.tzm")
    compiled = tensorize.load(tmp_path / "model.tzm", emulate=True)
    for sizes in (3, 0), (19, 4):
        assert_agrees(compiled, source, inputs(*sizes))


@pytest.mark.parametrize(
    "build", [flow_models.nested_bodies, flow_models.selected_rows, flow_models.recurrent_layer]
)
def test_products_in_bodies_and_over_counts_use_the_matrix_unit(build):
    source, options = model_of(build), {"target": "cuda:sm_80", "precision": "fp16"}
    blocks = tensorize.check(source, **options).blocks
    assert blocks and all(x.instruction.startswith("mma") for x in blocks)
    assert_agrees(compiled := tensorize.compile(source, **options), source, inputs(40, 4), 1e-2)
    assert compiled.executed[blocks[-1].instruction] > 0


def test_a_product_in_a_loop_is_tuned_and_profiled(tmp_path):
    source, db = model_of(flow_models.counted_loop), tmp_path / "tuned.db"
    assert tensorize.tune(source, trials=2, db=db).trials == 2
    assert tensorize.verify(source, db=db, inputs=inputs(9, 3)).ok
    kernels = tensorize.profile(tensorize.compile(source, db=db), inputs(9, 3)).to_json()["kernels"]
    assert [(x["launches"], x["macs"]) for x in kernels if x["macs"]] == [(3, 3 * 9 * 32 * 32)]


def test_the_commands_take_it(tmp_path):
    onnx.save(model_of(flow_models.counted_loop, flow_models.selected_rows), tmp_path / "m.onnx")
    run_json("compile", tmp_path / "m.onnx", "-o", tmp_path / "m.tzm")
    assert run_json("run", tmp_path / "m.tzm")["evidence"] == "hardware"
    assert run_json("verify", tmp_path / "m.onnx")["ok"]
    assert len(run_json("bench", tmp_path / "m.onnx", "--against", "onnxruntime")["results"]) == 2


@pytest.fixture(scope="module")
def everything():
    return tensorize.compile(model_of(*BUILDS), threads=1)


def test_no_kernel_reaches_outside_its_arguments(everything):
    for sizes in (0, 2), (5, 3), (16, 0):
        in_child(run_between_guard_pages, copy.copy(everything), inputs(*sizes))


def test_runs_that_need_more_room_may_overlap(everything):
    given = [inputs(1 + 5 * n, n % 6) for n in range(16)]
    expected = list(map(everything.run, given))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(copy.copy(everything).run, given)), expected)


def _filled(s):
    return [s.ReduceSum(layer(s, s.Expand(s.Cast("n", to=FLOAT), s.shape("n", "n", 32))))]


@pytest.mark.parametrize("target", ["host", "cuda:sm_80"])
@pytest.mark.parametrize(
    ("build", "n", "message"),
    [
        (_filled, 10**6, r"Expand.*1,000,000.*memory"),
        (_filled, 2**40, r"Expand.*at most"),
        (_filled, -1, r"Expand"),
        (lambda s: [s.Reshape("x", s.shape("n", -1))], 5, r"Reshape"),
        (lambda s: s.TopK("x", s.shape("n"), outputs=2), 33, r"TopK"),
        (lambda s: [s.Range(0, 9, "n")], 0, r"Range"),
        (lambda s: [s.SequenceAt(s.SplitToSequence("x"), "n")], 3, r"SequenceAt"),
        (
            lambda s: [s.repeat("n", True, lambda t, at, _: (True, t.Gather("x", at)), [0.0] * 32)],
            4,
            r"Gather.*index 3",
        ),
    ],
)
def test_a_bad_size_from_the_data_names_its_node_and_does_no_harm(build, n, message, target):
    compiled = tensorize.compile(source := model_of(build), target)
    for _ in range(2):
        with pytest.raises(TensorizeError, match=message):
            compiled.run(inputs(3, n))
        assert_agrees(compiled, source, inputs(3, 2))
