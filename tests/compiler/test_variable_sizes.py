import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from support.command_line import refusal, run_json
from support.guard_pages import in_child, run_between_guard_pages
from support.onnx_graphs import floats
from support.variable_models import POSITIONS, Script, classifier, decoder, decoder_inputs

import tensorize
from tensorize import TensorizeError

SIZES = [(1, 1, 0), (2, 5, 0), (1, 1, 17), (3, 19, 46), (1, 7, 2)]
FAMILIES = [
    ("x86:avx2", "keep"),
    ("x86:sapphirerapids", "bf16"),
    ("cuda:sm_80", "fp16"),
    ("rocm:gfx942", "fp16"),
    ("intel:pvc", "fp16"),
    ("aarch64:sme2", "keep"),
    ("aarch64:neoverse-v1", "bf16"),
]
TOLERANCE = {"keep": 1e-5, "fp16": 1e-2, "bf16": 5e-2}


def assert_agrees(compiled, source, inputs, precision="keep"):
    expected = onnxruntime.InferenceSession(source.SerializeToString()).run(None, inputs)
    for got, wanted in zip(compiled.run(inputs).values(), expected, strict=True):
        assert got.shape == wanted.shape
        slack = TOLERANCE[precision] * np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=slack)


@pytest.fixture(scope="module")
def on_host():
    return tensorize.compile(decoder())


@pytest.mark.parametrize(("target", "precision"), FAMILIES)
def test_one_artifact_serves_all_sizes_on_the_instruction(target, precision, tmp_path):
    source = decoder()
    tensorize.compile(source, target, precision=precision).save(tmp_path / "model.tzm")
    compiled = tensorize.load(tmp_path / "model.tzm", emulate=True)
    fixed = {"batch": 1, "length": 128, "past": 64, "total": 192}
    blocks = tensorize.check(source, target, precision=precision, shapes=fixed).blocks
    for sizes in SIZES:
        assert_agrees(compiled, source, decoder_inputs(*sizes), precision)
    assert max(blocks, key=lambda x: x.macs).instruction in compiled._artifact.plan.instructions


def test_every_length_is_right_on_the_host(on_host):
    for length in [*range(1, 36), 63, 64, 65, 127, 128, 129, 190]:
        assert_agrees(on_host, decoder(), decoder_inputs(1 + length % 3, length, length % 7))


@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}, {"instruction": "none"}])
def test_no_kernel_reaches_outside_its_arguments(options):
    compiled = tensorize.compile(decoder(), threads=1, **options)
    for sizes in SIZES:
        in_child(run_between_guard_pages, compiled, decoder_inputs(*sizes))


def test_runs_of_different_sizes_may_overlap(on_host):
    inputs = [decoder_inputs(1 + n % 4, 1 + 3 * n, n) for n in range(24)]
    expected = [on_host.run(x) for x in inputs]
    fresh = tensorize.compile(decoder())
    with ThreadPoolExecutor(4) as pool:
        for got, wanted in zip(pool.map(fresh.run, inputs), expected, strict=True):
            np.testing.assert_equal(got, wanted)


def test_a_step_of_one_token_takes_any_past():
    source = decoder()
    compiled = tensorize.compile(source, shapes={"length": 1, "batch": 1})
    for past in (0, 1, 15, 16, 77):
        assert_agrees(compiled, source, decoder_inputs(1, 1, past))


@pytest.mark.parametrize(("target", "precision"), [("host", "keep"), ("cuda:sm_80", "fp16")])
def test_a_network_of_convolutions_takes_any_batch(target, precision):
    assert tensorize.verify(classifier(), target, precision=precision).ok


def test_an_image_may_have_any_sides():
    assert tensorize.verify(classifier("side"), shapes="side=2..40").ok


def test_inputs_that_do_not_fit_are_named(on_host):
    good = decoder_inputs(2, 5, 3)
    for inputs, message in [
        (good | {"mask": good["mask"][:, 1:]}, r"total to be length \+ past or 1.*total=8"),
        (good | {"ids": good["ids"][0]}, "'ids' has the shape"),
        (good | {"ids": good["ids"].astype("int32")}, "'ids' is int32"),
        (good | {"ids": good["ids"] + 50}, "past the end"),
        (decoder_inputs(1, 0, 3), "length 0, and the model takes from 1"),
        (decoder_inputs(1, 150, 51), f"Slice.*needs length \\+ past to be {POSITIONS} or less"),
    ]:
        with pytest.raises(TensorizeError, match=message):
            on_host.run(inputs)
    assert_agrees(on_host, decoder(), decoder_inputs(1, 150, 50))


def test_stated_bounds_are_kept_by_the_commands(tmp_path):
    onnx.save(decoder(), tmp_path / "m.onnx")
    flags = ["--shape", "length=2..16", "--shape", "batch=1", "--shape", "past=0"]
    flags += ["--shape", "total=2..16"]
    made = run_json("compile", tmp_path / "m.onnx", "-o", tmp_path / "m.tzm", *flags)
    assert [x["shape"] for x in made["inputs"][:2]] == [[1, "length"]] * 2
    assert b'"variation"' in zipfile.ZipFile(tmp_path / "m.tzm").read("manifest.json")
    assert run_json("run", tmp_path / "m.tzm")["evidence"] == "hardware"
    np.savez(tmp_path / "in.npz", **decoder_inputs(1, 17, 0))
    message = refusal("run", tmp_path / "m.tzm", "--inputs", tmp_path / "in.npz")
    assert "length 17, and the model takes from 2 to 16" in " ".join(message.split())
    flags[1] = "length=1..999"
    assert f"length=1..{POSITIONS}" in refusal("verify", tmp_path / "m.onnx", *flags)
    assert "no unbound dimension" in refusal("verify", tmp_path / "m.onnx", "--shape", "n=1..9")


def ones(s, n):
    return s.ConstantOfShape(s.shape(n, n), value=onnx.numpy_helper.from_array(np.ones(1, "f4")))


OPERATORS = {
    "slices": lambda s, n: [
        s.Slice("x", [a], [b], [1], [step])
        for a, b, step in [(1, 2**62, 1), (0, -1, 2), (-1, -(2**62), -1), (-2, 2**62, 1), (0, 2, 1)]
    ],
    "halves": lambda s, n: [s.Slice("x", [0], s.shape(s.Div(n, 2)), [1])],
    "splits": lambda s, n: [
        *s.Split("x", axis=2, num_outputs=2, outputs=2),
        *s.Split("x", s.shape(1, s.Sub(n, 1)), axis=1, outputs=2),
    ],
    "reductions": lambda s, n: [
        s.ReduceMean("x", [1]),
        s.ReduceMax("x", [0, 1], keepdims=0),
        s.ArgMax("x", axis=1),
        s.LogSoftmax("x", axis=1),
        s.CumSum("x", 1, exclusive=1),
        s.CumSum("x", 1, reverse=1),
    ],
    "sizes as data": lambda s, n: [
        s.Div("x", s.Sqrt(s.Cast(n, to=1))),
        s.Shape("x"),
        s.Size("x"),
        s.Min(s.Shape("x"), [4]),
    ],
    "masks": lambda s, n: [s.MatMul(s.Trilu(ones(s, n), 1), "x"), s.Trilu(ones(s, n), s.Sub(n, 3))],
    "movement": lambda s, n: [
        s.Tile("x", [2, 1, 3]),
        s.Pad("x", [0, 1, 0, 0, 2, 0]),
        s.Flatten("x", axis=2),
        s.Squeeze(s.Unsqueeze("x", [1]), [1]),
        s.Gather("x", [0, -1], axis=1),
    ],
    "products": lambda s, n: [
        s.Einsum("x", "x", equation="bik,bjk->bij"),
        s.Einsum("x", "x", equation="bki,bkj->bij"),
        s.MatMul("x", s.weight(6)),
    ],
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_on_shapes_that_vary(name):
    s = Script(x=["batch", "length", 6])
    source = s.model(*OPERATORS[name](s, s.extent("x", 1)))
    compiled = tensorize.compile(source)
    for shape in [(1, 2, 6), (3, 7, 6), (2, 70, 6)]:
        assert_agrees(compiled, source, {"x": s.weight(*shape)})


@pytest.mark.parametrize(
    ("operator", "stride", "image"),
    [("Conv", 1, ["h", "w"]), ("ConvTranspose", 2, ["h", "w"]), ("ConvTranspose", 2, [6, 9])],
    ids=str,
)
def test_unpadded_and_transposed_convolutions(operator, stride, image):
    s = Script(x=["batch", 16, *image])
    source = s.model(getattr(s, operator)("x", s.weight(16, 16, 3, 3), strides=[stride] * 2))
    shapes = "h=3..,w=3.." if "h" in image else None
    compiled = tensorize.compile(source, shapes=shapes, keep_precision=["*"])
    for shape in [(1, 16, 6, 9), (3, 16, *((3, 20) if shapes else image))]:
        assert_agrees(compiled, source, {"x": s.weight(*shape)})


def test_a_rank_that_varies_is_refused_by_name():
    s = Script(x=[6], ids=["rank"])
    with pytest.raises(TensorizeError, match=r"Reshape.*fixed .*--shape rank="):
        tensorize.compile(s.model(s.Reshape("x", "ids")))


def test_a_size_of_one_is_broadcast_and_a_slice_takes_what_there_is():
    s = Script(a=["m", 4], b=["n", 4])
    compiled = tensorize.compile(source := s.model(s.Add("a", "b"), s.Slice("a", [0], [5], [0])))
    for m, n in (7, 7), (1, 7), (3, 1), (0, 1), (0, 0):
        assert_agrees(compiled, source, {"a": floats(m, 4), "b": floats(n, 4)})
    with pytest.raises(TensorizeError, match=r"Add.*n and m to be equal, or one of them to be 1"):
        compiled.run({"a": floats(2, 4), "b": floats(3, 4)})


@pytest.mark.parametrize(("target", "precision"), [("host", "keep"), *FAMILIES])
def test_attention_is_fused_though_it_may_have_no_keys(target, precision):
    s = Script(q=[2, "queries", 32], k=[2, "keys", 32], v=[2, "keys", 32])
    source = s.model(s.MatMul(s.Softmax(s.MatMul("q", s.Transpose("k", perm=[0, 2, 1]))), "v"))
    compiled = tensorize.compile(source, target, precision=precision)
    is_fused = any(x.kernel.startswith("attention") for x in compiled._artifact.plan.steps)
    assert is_fused == ("sme" not in target)
    for queries, keys in (1, 0), (40, 0), (0, 3), (9, 5):
        q, k = floats(2, queries, 32) / 4, floats(2, keys, 32)
        assert_agrees(compiled, source, inputs := {"q": q, "k": k, "v": -k}, precision)
        if target == "host":
            in_child(run_between_guard_pages, compiled, inputs)


SCRIPT = """
from typing import TypeVar
from tvm.script import ir as I, relax as R
n = TypeVar("n")
@I.ir_module
class Model:
    @R.function
    def main(x: R.Tensor((n, 24), "float32"), w: R.Tensor((24, 40), "float32")):
        return R.nn.softmax(R.matmul(x, w), axis=0)
"""


def test_a_relax_module_keeps_its_symbols(tmp_path):
    (tmp_path / "model.py").write_text(SCRIPT)
    assert [str(n) for n in tensorize.compile(tmp_path / "model.py").inputs[0].shape] == ["n", "24"]
    assert tensorize.verify(tmp_path / "model.py").ok


def test_tuning_serves_the_typical_sizes(tmp_path):
    options = {"db": tmp_path / "tuned.db", "shapes": "batch=1..8"}
    assert tensorize.tune(classifier(), trials=2, **options).trials == 2
    assert tensorize.verify(classifier(), **options).ok


@pytest.mark.parametrize("target", ["host", "cuda:sm_80", "aarch64:sme2"])
def test_a_size_that_is_typically_zero(target):
    s = Script(x=["batch", 16, 8, 8])
    later = s.Slice("x", [2], [2**62], [0])
    image = s.Conv(later, s.weight(16, 16, 3, 3), pads=[1] * 4)
    rows = s.Reshape(later, [0, 32, 32])
    attended = s.MatMul(s.Softmax(s.MatMul(rows, s.Transpose(rows, perm=[0, 2, 1]))), rows)
    source = s.model(image, attended, s.MatMul(rows, s.weight(32, 8)), s.ReduceSum(later, [0]))
    compiled = tensorize.compile(source, target)
    assert tensorize.check(source, target).blocks
    for batch in 1, 5:
        assert_agrees(compiled, source, {"x": floats(batch, 16, 8, 8)})
