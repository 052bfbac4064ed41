import numpy as np
import pytest
from support.cuda_kernels import CudaProgram

from tensorize.emulate.simt.cuda import PtxProgram
from tensorize.support.errors import MissingToolError

SOURCE = 'extern "C" __global__ void k(int* out) { out[threadIdx.x] = __CUDA_ARCH__; }'


def architecture_seen(capability):
    out = np.zeros(1, "int32")
    CudaProgram(SOURCE, capability).launch("k", [1], [1], 0, [out])
    return out[0]


def test_a_cached_kernel_is_reused_only_for_the_same_chip_and_rebuilt_if_lost():
    assert [architecture_seen(x) for x in (75, 90)] == [750, 900]
    library = CudaProgram(SOURCE, 75).library / "kernels.json"
    built = library.stat().st_mtime_ns
    assert (CudaProgram(SOURCE, 75).library / library.name).stat().st_mtime_ns == built
    library.unlink()
    assert architecture_seen(75) == 750


def test_no_compiler_names_the_remedy(tmp_path, monkeypatch):
    program = CudaProgram(SOURCE)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(MissingToolError, match=r"needs g\+\+ 12.*apt install"):
        program.launch("k", [1], [1], 0, [np.zeros(1, "int32")])


def test_without_a_cache_folder_a_temporary_one_serves(tmp_path, monkeypatch):
    text = CudaProgram(SOURCE).ptx
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    PtxProgram(text).launch("k", [1], [1], 0, [out := np.zeros(1, "int32")])
    assert out == 800
