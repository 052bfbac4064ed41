"""A GPU for tests: mock_cuda.cc, a libcuda over the emulator."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tensorize.emulate.simt import build, cuda
from tensorize.emulate.simt.compiler import find_compiler
from tensorize.runtime.cuda import driver
from tensorize.runtime.cuda.context import CudaContext
from tensorize.runtime.dlpack import tensor_in
from tensorize.targets.cuda import tools

# As dlpack.h numbers them.
OWN, PINNED = {"cuda": 2, "rocm": 10}, {"cuda": 3, "rocm": 11}
HERE = Path(__file__).parent
# Under the driver's own name, a loaded mock would be found by every later test of the process.
ALIAS = "libmock.so.1"
_built = tempfile.TemporaryDirectory(prefix="mock-cuda-")
FOLDER = Path(_built.name)


@functools.cache
def toolkit_headers():
    (FOLDER / "where.cc").write_text("#include <cuda.h>\n")
    listed = subprocess.check_output([tools.nvcc().path, "-M", FOLDER / "where.cc"], text=True)
    return Path(re.search(r"\S+/cuda\.h", listed)[0]).parent


def compile_library(source, name, *options):
    command = [find_compiler().path, "-std=c++17", "-shared", "-fPIC", f"-I{toolkit_headers()}"]
    subprocess.run([*command, HERE / source, *options, "-o", FOLDER / name], check=True)
    return FOLDER / name


@functools.cache
def library():
    options = f"-I{build.NATIVE.parent}", "-ldl", f"-Wl,-soname,{ALIAS}"
    (FOLDER / ALIAS).symlink_to("libcuda.so.1")
    return compile_library("mock_cuda.cc", "libcuda.so.1", *options)


@functools.cache
def cublas():
    return compile_library("mock_cublas.cc", "libcublas.so.13", "-O1", library())


class MockGpu:
    """While it lasts, this process finds it as its driver. Others need FOLDER on their path."""

    def __init__(self, folder, monkeypatch):
        self._folder, self._monkeypatch = Path(tempfile.mkdtemp(dir=folder)), monkeypatch
        self._index = self._folder / "index"
        self._index.touch()
        monkeypatch.setenv("MOCK_KERNELS", str(self._index))
        monkeypatch.setattr(driver, "LIBRARY", str(library()))
        self.library = ctypes.CDLL(str(library()))

    def set(self, **settings):
        for name, value in settings.items():
            self._monkeypatch.setenv(f"MOCK_{name.upper()}", str(value))

    def count(self, name):
        return ctypes.c_int.in_dll(self.library, f"mock_{name}").value

    def adopt(self, folder):
        """Make an export's library ask for this driver when it is loaded in this process."""
        path = Path(folder, "libtensorize.so")
        path.write_bytes(path.read_bytes().replace(b"libcuda.so.1", ALIAS.encode()))
        return folder

    def teach(self, facts, files):
        """It cannot run machine code, so it is told which source each binary came from."""
        for unit in {kernel["file"] for kernel in facts["kernels"].values()}:
            program = cuda.load(facts, files, unit)
            for kind in ("cubin", "ptx"):
                self.learn(files[f"{unit}.{kind}"], program, facts["chip"].removeprefix("sm_"))

    def learn(self, binary, program, capability=80):
        image = self._folder / str(len(list(self._folder.iterdir())))
        image.write_bytes(binary)
        libraries = (
            build.build_runtime(front_end := program.front_end) / front_end.runtime,
            program.library,
        )
        lanes = program.front_end.warp_size
        with self._index.open("a") as index:
            for symbol, signature in program.kernels.items():
                places = [number for place in signature.places for number in place]
                cluster = max(signature.cluster, default=1)
                facts = signature.entry or symbol, lanes, cluster, len(places), *places
                print(image, capability, *libraries, symbol, *facts, file=index)


class OnDevice:
    """NumPy's own DLPack capsule, redirected to a copy on the mock GPU."""

    def __init__(self, array, device, offset=0):
        found = driver.Driver()
        self.array, self.offset, self.device, self.streams = array, offset, device, []
        self.context = context = CudaContext(found, found.gpus[0])
        with context.current():
            self.memory = context.allocate(array.nbytes + offset)
            context.upload(self.memory.handle + offset, np.ascontiguousarray(array))
            context.synchronize()

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        capsule = self.array.__dlpack__()
        if self.device[0] not in PINNED.values():
            tensor = tensor_in(capsule)
            tensor.data, tensor.byte_offset = self.memory.handle, self.offset
            tensor.device_type, tensor.device_id = self.device
        return capsule

    def fetched(self):
        """As the GPU has it now, without waiting for any other stream."""
        with self.context.current():
            self.context.download(
                array := np.empty_like(self.array), self.memory.handle + self.offset
            )
            self.context.synchronize()
        return array
