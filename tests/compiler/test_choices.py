"""Whatever tuning decides for a pass, the result is the same."""

import numpy as np
import onnxruntime
import pytest
from support.onnx_graphs import model, node
from support.small_models import floats

import tensorize
from tensorize.compiler import passes, strips
from tensorize.compiler.build import build
from tensorize.executors import model_of
from tensorize.frontend.load import load_workload
from tensorize.graph.choices import OPTION
from tensorize.graph.policy import Policy
from tensorize.search.records.database import Database
from tensorize.search.records.record import Record
from tensorize.targets.parse import parse_target


def bottleneck(stride, pads, side=37, dilation=1):
    window = {"strides": [stride] * 2, "pads": pads, "dilations": [dilation] * 2}
    nodes = [
        node("Conv", "x expand bias", "a"),
        node("Relu", "a", "b"),
        node("Conv", "b filters", "c", group=48, **window),
        node("Relu", "c", "d"),
        node("Conv", "d project"),
    ]
    shapes = {"expand": (48, 8, 1, 1), "bias": (48,), "filters": (48, 1, 3, 3)}
    weights = {x: floats(*y) for x, y in (shapes | {"project": (5, 48, 1, 1)}).items()}
    return model(nodes, {"x": [1, 8, side, 21]}, weights)


def stem():
    nodes = [
        node("Conv", "x w", "a", pads=[1] * 4),
        node("MaxPool", "a", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    ]
    return model(nodes, {"x": [1, 32, 45, 24]}, {"w": floats(64, 32, 3, 3)})


def attention():
    nodes = [
        *(node("MatMul", f"x w{x}", x) for x in "qkv"),
        node("Transpose", "k", "t", perm=[0, 2, 1]),
        node("MatMul", "q t", "s"),
        node("Softmax", "s", "p"),
        node("MatMul", "p v"),
    ]
    weights = {f"w{x}": floats(32, 32, seed=at) / 8 for at, x in enumerate("qkv")}
    return model(nodes, {"x": [2, 40, 32]}, weights)


def small_image():
    layer = node("Conv", "x w", pads=[1] * 4)
    return model([layer], {"x": [1, 64, 9, 9]}, {"w": floats(64, 64, 3, 3)})


def einsum(text, *shapes):
    return model([node("Einsum", "x y", equation=text)], dict(zip("xy", shapes, strict=True)))


CASES = {
    "strips, padded": ("strips", lambda: bottleneck(1, [1] * 4)),
    "strips, strided": ("strips", lambda: bottleneck(2, [0, 1, 1, 0])),
    "strips of padding alone": ("strips", lambda: bottleneck(1, [14, 0, 14, 0], side=30)),
    "strips, dilated": ("strips", lambda: bottleneck(1, [3] * 4, dilation=3)),
    "strips before a pool": ("strips", stem),
    "attention": ("attention", attention),
    "siblings": ("siblings", attention),
    "algorithm": ("algorithm", small_image),
    "layout": ("layout", lambda: einsum("bda,dc->abc", [50, 47, 33], [47, 24])),
    "parts": ("parts", lambda: einsum("ik,kj->ij", [32, 4096], [4096, 32])),
}


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(strips, "LEAST_BYTES", 1 << 15)


def prepared(network, target="host", records=None):
    return passes.prepare(load_workload(network), parse_target(target), Policy(), records)


@pytest.mark.parametrize("name", CASES)
def test_every_option_is_taken_and_is_right(name):
    kind, network = CASES[name][0], CASES[name][1]()
    target = "cuda:sm_80" if kind == "parts" else "host"
    default = prepared(network, target)
    inputs = {x.name: floats(*x.shape) for x in default.inputs}
    (expected,) = onnxruntime.InferenceSession(network.SerializeToString()).run(None, inputs)
    (choice,) = (x for x in default.graph.choices.offered.values() if x.kind == kind)
    made = set()
    for option in choice.options:
        program = prepared(network, target, {choice.key: [{OPTION: option}]})
        assert program.graph.choices.offered[choice.key].taken == option
        artifact, _ = build(program, {})
        made.add(frozenset(artifact.plan.facts.get("digests", artifact.files).items()))
        result = model_of(artifact).run(inputs)["Y"]
        np.testing.assert_allclose(result, expected, atol=2e-5 * np.abs(expected).max())
    assert len(made) == len(choice.options) > 1


def test_an_option_of_another_release_is_passed_over():
    (choice,) = prepared(small_image()).graph.choices.offered.values()
    records = {choice.key: [{OPTION: "fourier"}, {}, {OPTION: choice.options[1]}]}
    assert (
        prepared(small_image(), records=records).graph.choices.offered[choice.key].taken
        == (choice.options[1])
    )


def test_compile_and_check_follow_the_database(tmp_path):
    network, chip = bottleneck(1, [1] * 4), parse_target("host").chip.identity
    (choice,) = (x for x in prepared(network).graph.choices.offered.values() if x.kind == "strips")
    times = {"seconds": 1.0, "default_seconds": 2.0}
    record = Record(key=choice.key, chip=chip, device="", config={OPTION: "4"}, **times)
    Database(db := tmp_path / "tuned.db", write=True).add([record])
    plain, tuned = (tensorize.check(network, db=x) for x in (None, db))
    assert [x.source for x in tuned.blocks] == [x.source for x in plain.blocks]
    assert [x.status for x in tuned.blocks] == [x.status for x in plain.blocks]
    launches = [len(tensorize.compile(network, db=x)._artifact.plan.steps) for x in (None, db)]
    assert launches[1] >= 4 * 3 > launches[0]
