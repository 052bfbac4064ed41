import math

import numpy as np
import onnx
import onnxruntime
import pytest

from tensorize.frontend.load import load_workload, load_workloads
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.workloads import catalog


def traced(model, inputs):
    """The value of every node, from ONNX Runtime."""
    names = [node.output[0] for node in model.graph.node]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names[:-1]))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip(names, session.run(names, inputs), strict=True))


def macs_and_scales(model, inputs):
    values = traced(model, inputs)
    weights = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    macs, scales = 0, []
    for node in model.graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            result = values[node.output[0]]
            is_conv = node.op_type == "Conv"
            k = (
                math.prod(weights[node.input[1]][1:])
                if is_conv
                else values[node.input[0]].shape[-1]
            )
            macs += result.size * k
            scales.append(result.std())
    return macs, scales


def test_resnet50_has_the_real_architecture_and_stays_well_scaled():
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), "float32")
    macs, scales = macs_and_scales(catalog.entries()["resnet50"].build(), {"pixel_values": image})
    assert macs == 4_089_184_256
    assert min(scales) > 0.1 and max(scales) < 10


def test_minilm_has_the_real_architecture_and_stays_well_scaled():
    ids = np.arange(128)[None]
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids % 2}
    macs, scales = macs_and_scales(catalog.entries()["minilm"].build(), inputs)
    assert macs == 1_434_451_968
    assert min(scales) > 0.1 and max(scales) < 10


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, (1, 128)),
        ({"shapes": "sequence_length=16"}, (1, 16)),
        ({"shapes": "input_ids=2x8"}, (2, 8)),
    ],
)
def test_minilm_has_default_sizes(options, shape):
    workload = load_workload("MiniLM", **options)
    assert workload.name == "minilm"
    assert [(spec.name, spec.shape) for spec in workload.inputs] == [
        ("input_ids", shape),
        ("attention_mask", shape),
        ("token_type_ids", shape),
    ]


def test_suites_and_their_members():
    assert [len(catalog.members(suite)) for suite in catalog.SUITES] == [20, 84, 103, 48, 30]
    assert [w.name for w in load_workloads("gemm20")] == catalog.members("gemm20")
    gemm = load_workload("deepbench/gemm/m35_n700_k2048", dtype="int8")
    assert [(s.shape, s.dtype) for s in gemm.inputs] == [
        ((2048, 35), "int8"),
        ((700, 2048), "int8"),
    ]
    conv = load_workload("deepbench/conv/n1_c1_161x700_f32_k5x20_p0x0_s2x2")
    assert [spec.shape for spec in conv.inputs] == [(1, 1, 161, 700)]
    assert [weight.shape for weight in conv.weights] == [(32, 1, 5, 20)]


@pytest.mark.parametrize(
    ("workload", "options", "message"),
    [
        ("gemm20", {}, "suite of 20 .* gemm20/m64_n64_k64.*m17_n19_k333"),
        ("resnet5O", {}, "Did you mean resnet50"),
        ("deepbench/gem", {}, "Did you mean deepbench/gemm"),
        ("", {}, "neither a file nor"),
        ("modle.onnx", {}, "does not exist. Did you mean model.onnx"),
        ("nowhere/lr=3,a.onnx", {}, "does not exist"),
        (".", {}, "is a folder"),
        ("model.tzm", {}, "compiled artifact"),
        ("model.onnx", {"sizes": "n=1"}, "--size does not apply"),
        ("resnet50", {"dtype": "float16"}, "--precision"),
        ("gemm20/m64_n64_k64", {"sizes": "m=1"}, "sizes are fixed"),
        (3.5, {}, "A float is not a workload"),
    ],
)
def test_bad_workloads(workload, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "model.onnx", "model.tzm":
        (tmp_path / name).touch()
    with pytest.raises(TensorizeError, match=message):
        load_workload(workload, **options)


def test_a_published_model_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [])
    with pytest.raises(MissingToolError, match="pip install torch transformers onnxscript"):
        catalog.entries()["resnet50-published"].build()
