import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from support import mock_cuda
from support.bundle_runs import start

from tensorize.bundle.format import Bundle


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """It has NumPy and nothing else."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    return folder / "bin" / "python"


@pytest.fixture
def on_gpu(bare_python, tmp_path, monkeypatch):
    gpu = mock_cuda.MockGpu(tmp_path, monkeypatch)
    mock_cuda.cublas()

    def run(path, *arguments, status=0, **settings):
        bundle = Bundle(path)
        for number, code in enumerate(bundle.manifest["code"]):
            gpu.teach(code["facts"], bundle.files(number))
        gpu.set(**settings)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(mock_cuda.FOLDER))
        return start(bare_python, path, tmp_path, *arguments, status=status)

    return run
