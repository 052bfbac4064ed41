import onnx
import pytest

import tensorize
from tensorize.support.errors import MissingToolError
from tensorize.workloads import catalog, published


def test_mobilenet_has_the_published_number_of_operations():
    assert tensorize.check("mobilenet-v2", "x86:avx2").macs == 300_774_272


@pytest.mark.parametrize(
    ("name", "package"),
    [("minilm-int8", "huggingface_hub"), ("distilgpt2", "torch"), ("resnet50-int8", "onnxruntime")],
)
def test_the_first_use_says_what_to_install(name, package, tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [])
    with pytest.raises(MissingToolError, match=f"{name} needs .*pip install {package}"):
        catalog.entries()[name].build()


def test_a_model_is_quantised_once_and_a_failure_leaves_none(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path)
    source = tmp_path / "source.onnx"
    with pytest.raises(MissingToolError, match="could not quantise small"):
        published.quantized("small", lambda: source)
    onnx.save(catalog.entries()[catalog.members("deepbench/conv")[0]].build(), source)
    path = published.quantized("small", lambda: source)
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(path).graph.node}
    assert published.quantized("small", lambda: 1 / 0) == path
