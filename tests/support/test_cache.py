import errno
import os
import shutil

import pytest

from tensorize.support import cache
from tensorize.support.cache import cached
from tensorize.support.errors import TensorizeError


def make(folder):
    (folder / "product").write_text("made")


def test_the_folder_may_be_emptied_while_a_process_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cached("kind", "key", "product", make)
    shutil.rmtree(tmp_path / "tensorize")
    assert (cached("kind", "key", "product", make) / "product").read_text() == "made"


@pytest.mark.parametrize(
    ("number", "message"), [(errno.ENOSPC, "Cannot write to"), (errno.ENOENT, "failed.*a-tool")]
)
def test_only_a_failure_to_write_is_called_one(tmp_path, monkeypatch, number, message):
    def fail(folder):
        raise OSError(number, "No", "a-tool")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(TensorizeError, match=message):
        cached("kind", "key", "product", fail)


def test_the_cache_drops_the_longest_unused(tmp_path, monkeypatch):
    for name, used in {"oldest": 1, "old": 2, "today": None}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "kernels.so").write_bytes(bytes(100))
        os.utime(tmp_path / name, used and (used, used))
    monkeypatch.setattr(cache, "CACHE_BYTES", 200)
    cache._trim(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["old", "today"]
    monkeypatch.setattr(cache, "CACHE_BYTES", 0)
    cache._trim(tmp_path)
    assert os.listdir(tmp_path) == ["today"]
