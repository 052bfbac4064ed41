"""An AMD GPU for tests: mock_hip.cc, a libamdhip64 over the mock libcuda."""

import ctypes
import functools

from support import mock_cuda

from tensorize.runtime.hip import driver
from tensorize.support import packages

PLATFORM = "__HIP_PLATFORM_AMD__"


def headers():
    def fetch(into):
        packages.from_debian(["libamdhip64-dev"], into, dependencies=False)

    return packages.install("hip-headers", fetch) / "usr/include"


@functools.cache
def library():
    options = (f"-D{PLATFORM}", f"-I{headers()}", mock_cuda.library())
    return mock_cuda.compile_library("mock_hip.cc", driver.LIBRARIES[0], *options)


class MockAmdGpu(mock_cuda.MockGpu):
    def __init__(self, folder, monkeypatch):
        super().__init__(folder, monkeypatch)
        monkeypatch.setattr(driver, "LIBRARIES", (str(library()),))
        self.hip = ctypes.CDLL(str(library()))

    def teach(self, facts, files):
        from tensorize.emulate.simt.rocm import load

        for unit in {kernel["file"] for kernel in facts["kernels"].values()}:
            self.learn(files[f"{unit}.hsaco"], load(facts, files, unit))
