import os
import sys
import zipfile

import pytest
from support.mock_cuda import MockGpu, library

import tensorize
from tensorize.support import packages
from tensorize.support.errors import MissingToolError
from tensorize.targets.cuda import family, tools
from tensorize.targets.tools import Tool


def script(release):
    version = f"echo 'Cuda compilation tools, release {release[:-2]}, V{release}'"
    return f"#!/bin/sh\n{version}\n[ ! -e unit.cu -a ! -e unit.ptx ] || : >unit.ptx >unit.cubin\n"


def fake_tool(folder, name, release):
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    (folder / "bin" / name).write_text(script(release))
    (folder / "bin" / name).chmod(0o755)
    return folder / "bin" / name


def fake_wheel(folder, tool):
    """A wheel laid out as NVIDIA's are, under a name that no index knows."""
    with zipfile.ZipFile(folder / f"fake_{tool}-1-py3-none-any.whl", "w") as wheel:
        program = zipfile.ZipInfo(f"nvidia/cu13/bin/{tool}")
        program.external_attr = 0o100755 << 16
        wheel.writestr(program, script("13.0.1"))
        info = f"fake_{tool}-1.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: fake-{tool}\nVersion: 1")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A machine with a host compiler, no CUDA toolkit and no package index."""
    library()  # while there are tools to build it with
    for name in ("gcc", "g++"):
        fake_tool(tmp_path / "system", name, "0.0.0")
    monkeypatch.setenv("PATH", str(tmp_path / "system" / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("tensorize.runtime.cuda.driver.LIBRARY", str(tmp_path / "absent.so"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setitem(sys.modules, "nvidia", None)
    monkeypatch.setattr(tools, "STANDARD_TOOLKIT", tmp_path / "absent")
    monkeypatch.setattr(tools, "WHEELS", {name: (f"fake-{name}==1",) for name in tools.WHEELS})
    return tmp_path


def cuda_diagnosis():
    return family.FAMILY.examine()


def finding(name):
    return next(tool for tool in cuda_diagnosis().tools if tool.name == name)


def test_this_machine_can_compile_and_emulate():
    assert cuda_diagnosis().evidence in ("emulated", "hardware")
    assert tools.nvdisasm().version >= tools.OLDEST


@pytest.mark.parametrize("find", [tools.nvcc, tools.nvdisasm])
def test_a_missing_tool_names_the_remedy(bare, find):
    with pytest.raises(MissingToolError, match=f"{find.__name__} was not found.*--install cuda"):
        find()
    assert cuda_diagnosis().evidence == "none"


def test_an_old_toolkit_is_named_and_passed_over(bare, monkeypatch):
    old = fake_tool(bare / "old", "nvcc", "12.0.1")
    monkeypatch.setenv("CUDA_HOME", str(bare / "old"))
    assert tools.nvcc().path == old
    with pytest.raises(MissingToolError, match=r"release 12\.0\.1, and sm_120 needs 12\.8"):
        tools.nvcc((12, 8), "sm_120")
    new = fake_tool(bare / "system", "nvcc", "13.0.1")
    assert tools.nvcc((12, 8), "sm_120") == Tool(new, (13, 0, 1))


def test_install_adds_only_what_is_missing_and_repairs_damage(bare):
    fake_tool(bare / "system", "nvcc", "13.0.1")
    fake_wheel(bare, "nvdisasm")
    assert family.FAMILY.install() == ["nvdisasm"]
    assert tools.nvdisasm().path.is_relative_to(bare / "cache")
    assert family.FAMILY.install() == []
    tools.nvdisasm().path.unlink()
    assert family.FAMILY.install() == ["nvdisasm"]


def test_a_failed_install_leaves_nothing(bare):
    with pytest.raises(MissingToolError, match="Could not fetch fake-nvcc"):
        family.FAMILY.install()
    assert os.listdir(bare / "cache" / "tensorize" / "tools") == []


def test_it_compiles_beside_the_declarations_of_a_newer_c_library(tmp_path, monkeypatch):
    (tmp_path / "math.h").write_text("""#include_next <math.h>
        #ifdef __USE_GNU
        extern "C" double rsqrt(double) noexcept(true);
        extern "C" double cospi(double) noexcept(true);
        #endif""")
    (tmp_path / "cmath").write_text("#include_next <cmath>\n#include <math.h>\n")
    monkeypatch.setenv("CPATH", str(tmp_path))
    model = tensorize.compile("ik,kj->ij", "sm_80", sizes="i=16,j=16,k=16", dtype="float16")
    assert model._artifact.files["kernels0.cubin"].startswith(b"\x7fELF")
    assert finding("nvcc").found


def test_an_nvcc_that_starts_and_compiles_nothing_is_not_taken_for_whole(tmp_path, monkeypatch):
    (tmp_path / "cmath").write_text("#error this library is of another age\n")
    monkeypatch.setenv("CPATH", str(tmp_path))
    assert cuda_diagnosis().evidence == "none"
    assert "of another age" in finding("nvcc").detail


@pytest.fixture
def older_driver(bare, monkeypatch):
    gpu = MockGpu(bare, monkeypatch)
    gpu.set(driver_version=12040)
    for name in tools.WHEELS:
        fake_wheel(bare, name)
    return gpu


@pytest.mark.parametrize("folder", ["absent", "cuda-12.4"])
def test_installing_hides_no_toolkit_that_suits_the_driver(bare, older_driver, folder):
    suiting = fake_tool(bare / folder, "nvcc", "12.4.1")
    family.FAMILY.install()
    assert tools.nvcc().path == suiting
    assert cuda_diagnosis().evidence == "hardware"
    assert tools.nvcc((12, 8), "sm_120").version == (13, 0, 1)
    older_driver.set(driver_version=13000)
    assert tools.nvcc().version == (13, 0, 1)


def test_a_driver_that_is_too_old_for_the_only_nvcc_is_named(older_driver):
    with pytest.warns(match="No nvcc for this machine's driver.*micromamba"):
        assert family.FAMILY.install() == ["nvcc", "nvdisasm"]
    assert cuda_diagnosis().evidence != "hardware"
    assert "nvcc 13.0.1 compiles needs driver 580" in finding("driver").detail


def test_an_older_driver_gets_an_older_nvcc(older_driver, monkeypatch):
    def fetch(names, into):
        fake_tool(into, "nvcc", f"{names[0].partition('=')[2]}.1")

    monkeypatch.setattr(packages, "from_conda_forge", fetch)
    assert family.FAMILY.install() == ["nvcc", "nvdisasm"]
    assert tools.nvcc().version == (12, 9, 1)
    assert cuda_diagnosis().evidence == "hardware"
    assert family.FAMILY.install() == []


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"capability": 70}, "sm_75 or later"),
        ({"capability": 120}, "sm_120 needs 12.8"),
        ({"init_error": 803}, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
    ],
)
def test_a_gpu_that_would_run_nothing_is_named(bare, older_driver, settings, message):
    fake_tool(bare / "system", "nvcc", "12.4.1")
    older_driver.set(**settings)
    assert not finding("driver").found and message in finding("driver").detail
