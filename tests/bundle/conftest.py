import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """It has NumPy and nothing else."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    return folder / "bin" / "python"
