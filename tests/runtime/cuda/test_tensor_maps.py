"""Kernels that take tensor maps, through the driver. The GPU is a mock."""

import pytest
from support.mock_cuda import MockGpu
from support.ring_kernels import Built
from support.simt_kernels import Product, target

import tensorize
from tensorize.intrin.registry import instruction


@pytest.fixture(scope="module")
def built():
    cases = [
        (Product(instruction("wgmma.m64n32k16.f16.f32"), (200, 72, 40), "mk,kn,mn"), {}),
        (Product(instruction("wgmma.m64n32k8.tf32.f32"), (70, 40, 36), constant="b"), {}),
    ]
    return Built(cases, target("h100"))


@pytest.fixture
def gpu(built, tmp_path, monkeypatch):
    gpu = MockGpu(tmp_path, monkeypatch)
    gpu.teach(built.artifact.plan.facts, built.artifact.files)
    return gpu


@pytest.mark.parametrize("processors", [132, 5])
def test_a_chip_gets_no_more_blocks_than_it_has_processors(built, gpu, processors):
    gpu.set(capability=90, multiprocessors=processors)
    executor = built.assert_exact(emulate=False)
    assert executor.evidence == "hardware"
    # The mock's clock counts a millisecond for each block.
    blocks = built.artifact.plan.facts["kernels"]["k0"]["grid"][0]
    assert blocks > 5
    assert executor.time_steps(built.inputs, [])[0] * 1e3 == pytest.approx(min(blocks, processors))


def test_a_later_chip_is_refused(built, gpu):
    gpu.set(capability=100)
    with pytest.raises(tensorize.TensorizeError, match=r"sm_90a.*--target cuda:sm_100"):
        built.assert_exact(emulate=False)
