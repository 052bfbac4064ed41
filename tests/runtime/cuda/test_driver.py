import pytest
from support.c_headers import disagreements, returning_status
from support.mock_cuda import MockGpu, toolkit_headers

from tensorize.intrin import registry
from tensorize.measure.instructions import verify_instruction
from tensorize.runtime.cuda import driver, tensor_maps
from tensorize.support.errors import MissingToolError

# This declares every exported name, under that name.
HEADER = "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>"


def compiler_errors(prototypes, constants):
    return disagreements(HEADER, toolkit_headers(), returning_status(prototypes), constants)


def test_prototypes_and_constants_are_the_toolkits():
    assert compiler_errors(driver.PROTOTYPES, driver.CONSTANTS) == []
    assert compiler_errors(tensor_maps.PROTOTYPES, tensor_maps.CONSTANTS) == []


def test_a_wrong_prototype_would_be_noticed():
    # The name without _v2 is the one from the days of 32-bit addresses.
    assert compiler_errors({"cuMemAlloc": driver.PROTOTYPES["cuMemAlloc_v2"]}, {})


def test_no_driver(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", str(tmp_path / "absent.so"))
    with pytest.raises(MissingToolError, match=r"no NVIDIA driver.*Use a machine with"):
        driver.Driver()


def test_a_driver_that_is_too_old(monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", "libm.so.6")
    with pytest.raises(MissingToolError, match="too old: it lacks cuInit"):
        driver.Driver()


def test_a_driver_without_a_gpu(tmp_path, monkeypatch):
    MockGpu(tmp_path, monkeypatch).set(gpus=0)
    with pytest.raises(MissingToolError, match="CUDA_ERROR_NO_DEVICE"):
        driver.Driver()


def test_instructions_are_not_emulated_behind_a_failing_driver(tmp_path, monkeypatch):
    MockGpu(tmp_path, monkeypatch).set(init_error=802)
    with pytest.raises(MissingToolError, match="CUDA_ERROR_SYSTEM_NOT_READY"):
        verify_instruction(registry.instruction("mma.m16n8k8.f16.f32"))
