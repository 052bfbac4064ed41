"""When wgmma is used, what it is fed, and what `check` says where it is not."""

import json
import zipfile

import numpy as np
import pytest
from support.onnx_graphs import model, node
from support.small_models import only_block, prepare, relax_model, small_integers
from tvm import relax

import tensorize
from tensorize.bundle.ring import CONVOLUTIONS
from tensorize.compiler.build import build
from tensorize.compiler.code import choose_config, generate
from tensorize.executors import model_of
from tensorize.graph.policy import Policy
from tensorize.kernels.key import contraction_key
from tensorize.kernels.sized import at_typical_sizes
from tensorize.search.extract import extract
from tensorize.search.propose.explorer import Explorer

MMA = "mma.m16n8k16.f16.f32"


def block(equation, sizes, dtype="float16", **options):
    options = {"instruction": "wgmma", "dtype": dtype} | options
    return only_block(equation, "h100", sizes=sizes, **options)


def test_it_is_the_default_for_large_products_and_only_hopper_has_it():
    sizes = dict.fromkeys("mnk", 4096)
    assert block("mk,nk->mn", sizes, instruction=None).instruction.startswith("wgmma")
    assert block("mk,nk->mn", dict.fromkeys("mnk", 128), instruction=None).instruction == MMA
    assert block("mk,nk->mn", sizes, instruction="mma").instruction == MMA
    named = "wgmma.m64n40k16.f16.f32"
    assert block("mk,nk->mn", sizes, instruction=named).instruction == named
    for chip in ("a100", "b200"):
        with pytest.raises(tensorize.TensorizeError, match="has no wgmma, which needs sm_90a"):
            tensorize.check("mk,nk->mn", chip, sizes=sizes, instruction="wgmma")


@pytest.mark.parametrize(
    ("equation", "sizes", "options", "why"),
    [
        ("mk,nk->mn", (64, 64, 101), {}, "rows 202 bytes apart"),
        ("mk,nk->mn", (64, 64, 64), {"dtype": "float32", "precision": "fp16"}, "must be converted"),
        ("km,kn->mn", (64, 64, 64), {"dtype": "int8"}, "not of 16 bits"),
        ("mk,nk->mn", (64, 64, 64), {"dtype": "float64"}, "does not multiply float64"),
    ],
)
def test_what_it_cannot_take_goes_to_mma_with_the_reason(equation, sizes, options, why):
    found = block(equation, dict(zip("mnk", sizes, strict=True)), **options)
    assert (found.status, found.instruction[:4], found.reason.code) == (
        "matched",
        "mma.",
        "fallback",
    )
    assert why in found.reason.message


def test_the_operands_change_places_if_only_one_can_be_read_where_it_lies():
    assert block("mk,kn->mn", dict.fromkeys("mnk", 256), "int8").instruction.startswith("wgmma")


def convolution(image, weight, padding, strides, dilation):
    """With the channels last, by its definition."""
    rank = image.ndim - 2
    padded = np.pad(image, [(0, 0), *zip(padding[:rank], padding[rank:], strict=True), (0, 0)])
    spans = [(n - 1) * dilation + 1 for n in weight.shape[:rank]]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(1, rank + 1)))
    pixels, taps = [slice(None, None, x) for x in strides], [slice(None, None, dilation)] * rank
    windows = np.moveaxis(windows[(slice(None), *pixels, slice(None), *taps)], rank + 1, -1)
    return np.tensordot(windows.astype("float32"), weight.astype("float32"), rank + 1)


def test_convolutions_are_fed_by_im2col():
    inputs, layers, expected = {}, [], []
    for name, (shape, sides, options) in CONVOLUTIONS.items():
        rank, letters = len(sides), "DHW"[-len(sides) :]
        inputs[name] = image = small_integers(shape, "float16")
        weight = small_integers((*sides, shape[-1], 40), "float16", seed=1)
        usual = {"padding": [0] * 2 * rank, "strides": [1] * rank, "dilation": 1}
        expected.append(convolution(image, weight, **usual | options))
        layouts = {"data_layout": f"N{letters}C", "kernel_layout": f"{letters}IO"}
        layers.append(
            (getattr(relax.op.nn, f"conv{rank}d"), relax.const(weight), options | layouts)
        )

    def body(builder, *images):
        pairs = zip(images, layers, strict=True)
        return relax.Tuple(
            [builder.emit(f(x, w, out_dtype="float32", **o)) for x, (f, w, o) in pairs]
        )

    compiled = tensorize.compile(relax_model(body, inputs), "h100", instruction="wgmma")
    kernels = compiled._artifact.plan.facts["kernels"].values()
    assert ["lower" in x["tensor_maps"][0] for x in kernels if "tensor_maps" in x] == [True] * len(
        CONVOLUTIONS
    )
    for result, wanted in zip(compiled.run(inputs).values(), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


def two_layers(rows=150):
    """The first takes float32 and converts it in registers; the second's input is stored narrow."""
    constants = {"U": small_integers((72, 88)), "V": small_integers((88, 40), seed=1)}
    constants["B"] = small_integers((88,), seed=2)
    nodes = [node("MatMul", "X U", "P"), node("Add", "P B", "Q"), node("Relu", "Q", "R")]
    return model([*nodes, node("MatMul", "R V")], {"X": (rows, 72)}, constants), constants


def answer(x, constants):
    return np.maximum(x @ constants["U"] + constants["B"], 0) @ constants["V"]


def test_check_names_what_the_artifact_runs(tmp_path):
    (network, constants), x = two_layers(), small_integers((150, 72))
    options = {"precision": "fp16", "instruction": "wgmma"}
    said = {found.instruction for found in tensorize.check(network, "h100", **options).blocks}
    tensorize.compile(network, "h100", **options).save(tmp_path / "m.tzm")
    manifest = json.loads(zipfile.ZipFile(tmp_path / "m.tzm").read("manifest.json"))
    assert set(manifest["entries"][0]["instructions"]) == said
    assert all(name.startswith("wgmma") for name in said)
    result = tensorize.load(tmp_path / "m.tzm").run({"X": x})["Y"]
    np.testing.assert_array_equal(result, answer(x, constants))


def recorded(program):
    kernel = program.kernels[-1]
    typical = at_typical_sizes(kernel)
    return {contraction_key(kernel): program.target.space(typical).starts[:1]}


def test_a_record_under_the_key_of_mma_chooses_it_unless_mma_was_named():
    (network, constants), x = two_layers(), small_integers((150, 72))
    program = prepare(network, "h100", Policy("fp16"))
    configs = recorded(program)
    assert next(iter(configs)).startswith(MMA)
    artifact, _ = build(program, configs)
    assert [name.partition(".")[0] for name in artifact.plan.instructions] == ["mma", "wgmma"]
    np.testing.assert_array_equal(model_of(artifact).run({"X": x})["Y"], answer(x, constants))

    forced = prepare(network, "h100", Policy("fp16", instruction="mma"))
    with pytest.warns(match="Skipped the tuning record"):
        assert "loop" not in choose_config(forced.target, forced.kernels[-1], configs)


def test_sizes_that_vary_stay_on_mma():
    network, shapes = two_layers("rows")[0], {"rows": "150..200"}
    with pytest.warns(match="whose sizes vary run on mma"):
        asked = prepare(network, "h100", Policy("fp16", instruction="wgmma"), shapes=shapes)
    assert [x.mapping.instruction.name for x in asked.kernels] == [MMA] * 2
    program = prepare(network, "h100", Policy("fp16"), shapes=shapes)
    with pytest.warns(match="sizes of .* vary"):
        assert generate(program.target, program.kernels[-1], recorded(program)).blocks


def test_the_configurations_of_mma_are_spelt_as_on_other_chips():
    ours, theirs = (prepare(two_layers()[0], x, Policy("fp16")) for x in ("h100", "a100"))
    both, one = (x.target.space(x.kernels[0]) for x in (ours, theirs))
    assert both.normalise(one.default) == one.default and both.default.keys() == one.default.keys()
    assert len({len(one.features(one.default)), len(both.features(both.starts[0]))}) == 1


@pytest.mark.parametrize(
    ("equation", "sizes", "options"),
    [
        ("mk,kn->mn", (1001, 1003, 1005), {}),
        ("km,kn->mn", (1024, 1024, 1024), {"dtype": "float32", "precision": "fp16"}),
        ("km,kn->mn", (1024, 1024, 1024), {"dtype": "float32", "precision": "tf32"}),
        ("km,kn->mn", (1024, 1024, 1024), {"dtype": "int8"}),
    ],
)
def test_a_large_operand_that_tma_cannot_read_is_copied_first(equation, sizes, options):
    found = block(equation, dict(zip("mnk", sizes, strict=True)), instruction=None, **options)
    assert found.instruction.startswith("wgmma") and not found.reason


def test_a_record_without_the_knob_for_clusters_still_applies():
    program = prepare("mk,nk->mn", "h100", sizes=dict.fromkeys("mnk", 4096), dtype="float16")
    space = program.target.space(program.kernels[0])
    stored = {name: x for name, x in space.default.items() if name != "cluster"}
    assert space.normalise(stored) == stored | {"cluster": 1}


def test_the_tuner_proposes_both_loops():
    (task, _) = extract([prepare(two_layers()[0], "h100", Policy("fp16"))])
    proposed = Explorer([task], seed=0).propose(task, 12)
    assert {x.get("loop") for x in proposed} == {None, "wgmma"} and all(map(task.applies, proposed))
