import ctypes

import pytest
from support.c_headers import disagreements, returning_status
from support.mock_hip import PLATFORM, MockAmdGpu, headers

from tensorize.runtime.hip import describe_devices, driver
from tensorize.support.errors import MissingToolError

# In C++ the header adds templates of the same names, which hide the exported function's type.
HEADER = f"""#define {PLATFORM}
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>"""


def test_prototypes_constants_and_offsets_are_the_headers():
    prototypes = returning_status(driver.PROTOTYPES)
    prototypes["hipGetErrorName"] = (ctypes.c_char_p, ctypes.c_int)
    layout = {f"offsetof(hipDeviceProp_t, {x})": at for x, at in driver.PROPERTY_OFFSETS.items()}
    layout["sizeof(hipDeviceProp_t)"] = driver.PROPERTIES_BYTES
    assert disagreements(HEADER, headers(), prototypes, driver.CONSTANTS | layout) == []
    assert set(driver.FUNCTIONS) <= set(driver.PROTOTYPES)


def test_a_wrong_prototype_or_constant_would_be_noticed():
    swapped = returning_status({"hipMemsetD8Async": driver.PROTOTYPES["hipMemcpyHtoDAsync"]})
    assert len(disagreements(HEADER, headers(), swapped, {"hipStreamNonBlocking": 2})) == 2


@pytest.mark.parametrize(
    "library, message",
    [
        ("libabsent.so", "was not found.*Use a machine with an AMD GPU"),
        ("libm.so.6", "too old: it lacks.*Upgrade ROCm"),
    ],
)
def test_no_runtime(monkeypatch, library, message):
    monkeypatch.setattr(driver, "LIBRARIES", (library,))
    with pytest.raises(MissingToolError, match=message):
        describe_devices()


def test_the_gpus_are_described(tmp_path, monkeypatch):
    gpu = MockAmdGpu(tmp_path, monkeypatch)
    gpu.set(chips="gfx1100 gfx90a")
    assert describe_devices() == "HIP 6.3: Mock GPU (gfx1100), Mock GPU (gfx90a)"
    gpu.set(chips="")
    with pytest.raises(MissingToolError, match="hipErrorNoDevice"):
        describe_devices()
    assert gpu.hip.hipGetLastError() == 0
