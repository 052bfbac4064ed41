"""The two published models, whole, against ONNX Runtime."""

import pytest

import tensorize

pytestmark = pytest.mark.slow
MACS = {"minilm-published": 1_434_451_968, "resnet50-published": 4_089_184_256}


@pytest.mark.parametrize("name", MACS)
def test_on_the_host(name):
    report = tensorize.check(name, "x86:avx2")
    assert report.macs == MACS[name] and report.coverage >= 0.99
    result = tensorize.verify(name)
    assert (result.reference, result.evidence) == ("onnxruntime", "hardware")
    assert result.max_error < 1e-4


@pytest.mark.parametrize("name", MACS)
def test_on_amx(name):
    result = tensorize.verify(name, "x86:sapphirerapids", precision="bf16")
    assert result.ok and result.max_error > 1e-4
