import os
import sys
import zipfile

import pytest

from tensorize.errors import MissingToolError, TensorizeError
from tensorize.targets import doctor
from tensorize.targets.cuda import tools


def script(release):
    return f"#!/bin/sh\necho 'Cuda compilation tools, release {release[:-2]}, V{release}'\n"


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
    return next(found for found in doctor.diagnose() if found.family == "cuda")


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
    assert tools.nvcc((12, 8), "sm_120") == tools.Tool(new, (13, 0, 1))


def test_install_adds_only_what_is_missing_and_repairs_damage(bare):
    fake_tool(bare / "system", "nvcc", "13.0.1")
    fake_wheel(bare, "nvdisasm")
    assert doctor.install("CUDA") == ["nvdisasm"]
    assert tools.nvdisasm().path.is_relative_to(bare / "cache")
    assert doctor.install("cuda") == []
    tools.nvdisasm().path.unlink()
    assert doctor.install("cuda") == ["nvdisasm"]


def test_a_failed_install_leaves_nothing(bare):
    with pytest.raises(MissingToolError, match="Could not fetch fake-nvcc"):
        doctor.install("cuda")
    assert os.listdir(bare / "cache" / "tensorize" / "tools") == []


def test_an_unknown_family_lists_the_known_ones():
    with pytest.raises(TensorizeError, match="x86, cuda"):
        doctor.install("tpu")
