"""Attention on wgmma and on tcgen05."""

import re
from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support.attention_models import attention
from support.cuda_kernels import ptx_for

import tensorize
from tensorize.emulate.simt.device import KernelFault
from tensorize.executors import model_of
from tensorize.kernels.simt.device import Device
from tensorize.runtime.model import artifact_of

pytestmark = pytest.mark.filterwarnings("error:.*ptxas says")


@pytest.fixture
def two_consumers(monkeypatch):
    monkeypatch.setattr(Device, "is_filled_by", lambda self, blocks: True)


CHIPS = {"wgmma": 90, "tcgen05": 100}


def compiled(family, **form):
    proto, inputs = attention(dtype="float16", **form)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(proto).run(None, inputs)
    model = tensorize.compile(proto, f"cuda:sm_{CHIPS[family]}", instruction=family)
    assert all(x.startswith(family) for x in artifact_of(model).plan.instructions)
    return model, inputs, expected


def assert_close(model, inputs, expected):
    np.testing.assert_allclose(*model.run(inputs).values(), expected, rtol=0, atol=6e-3)


@pytest.mark.parametrize(
    "form",
    [
        {"queries": 150, "keys": 333, "depth": 64},
        {"queries": 137, "keys": 200, "depth": 40, "width": 24, "mask": "bias"},
        {"queries": 290, "keys": 290, "depth": 128, "heads": 4, "groups": 2, "causal": "where"},
        # The first rows see no key, and average all of them, even those beyond the diagonal.
        {"queries": 200, "keys": 200, "mask": "keys", "causal": "positions", "fill": -6e4},
        {"queries": 283, "keys": 145, "depth": 256, "causal": "where", "guard": True},
    ],
)
@pytest.mark.usefixtures("two_consumers")
@pytest.mark.parametrize("family", CHIPS)
def test_two_groups_at_ragged_sizes(family, form):
    assert_close(*compiled(family, **form))


@pytest.mark.parametrize("family", CHIPS)
def test_few_heads_share_their_keys_among_blocks(family):
    model, inputs, expected = compiled(family, queries=300, keys=600, depth=64, heads=3)
    assert len(artifact_of(model).plan.steps) == 2
    assert_close(model, inputs, expected)


@pytest.mark.parametrize("causal", [None, "where"])
def test_it_is_the_default_and_does_not_spill(causal, tmp_path):
    proto, _ = attention(1024, 1024, 128, heads=32, dtype="float16", causal=causal)
    facts = artifact_of(tensorize.compile(proto, "h100", emit=tmp_path)).plan.facts
    text = (tmp_path / "kernels0.s").read_text()
    assert "HGMMA" in text and "HMMA" not in text
    assert "DEPBAR.LE gsb0, 0x1" in text  # the softmax starts while a product is under way
    assert not any(x["spill_bytes"] for x in facts["kernels"].values())
    assert {
        x.instruction[:3] for x in tensorize.check(proto, "h100", instruction="mma").blocks
    } == {"mma"}


@pytest.mark.parametrize(
    "gone", [r"await_products_1\(\);", r"publish_to_copy_engine\(\);", r"meet_128\(.*;"]
)
@pytest.mark.usefixtures("two_consumers")
def test_each_wait_is_needed(gone):
    model, inputs, _ = compiled("wgmma", queries=128, keys=512, depth=64)
    artifact = artifact_of(model)
    source, count = re.subn(f"  {gone}", "", artifact.files["kernels0.cu"].decode())
    files = artifact.files | {"kernels0.ptx": ptx_for(source, 90).encode()}
    assert count
    with pytest.raises(KernelFault):
        model_of(replace(artifact, files=files)).run(inputs)


def test_blackwell_keeps_scores_and_totals_in_tensor_memory(tmp_path):
    proto, _ = attention(1024, 1024, 128, heads=32, dtype="float16", causal="where")
    facts = artifact_of(tensorize.compile(proto, "b200", emit=tmp_path)).plan.facts
    text = (tmp_path / "kernels0.s").read_text()
    assert "UTCHMMA" in text and "STTM" in text and " HMMA" not in text
    assert not any(x["spill_bytes"] for x in facts["kernels"].values())
