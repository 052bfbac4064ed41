"""A limit on the size of files fails writes as a full disk does, and needs no privilege."""

import os
import resource
import subprocess
import tempfile

import numpy as np
import pytest
from support.command_line import COMMAND, refusal

import tensorize

PRODUCT = ["mk,kn->mn", "--size", "m=64,n=64,k=64"]


@pytest.mark.parametrize("room", [100, 20_000])
@pytest.mark.parametrize("target", ["host", "aarch64:sme2", "rocm:gfx942"])
def test_compiling_says_so_and_keeps_the_old_file(tmp_path, target, room):
    (output := tmp_path / "m.tzm").write_text("old")
    done = subprocess.run(
        [*COMMAND, "compile", *PRODUCT, "--target", target, "-o", output],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        env=os.environ | {"TMPDIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and done.stderr.startswith("error: Cannot write"), done.stderr
    assert (os.listdir(tmp_path), output.read_text()) == (["m.tzm"], "old")


def test_a_linker_without_room_is_not_called_broken(tmp_path, monkeypatch):
    (tmp_path / "cc").write_text("#!/bin/sh\nLC_ALL=C exec cat /dev/zero > /dev/full\n")
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    message = refusal("compile", *PRODUCT, "-o", tmp_path / "m.tzm")
    assert "No space left" in message and "TMPDIR" in message and "apt" not in message


def test_a_binary_that_was_cut_short_is_not_kept(tmp_path, monkeypatch):
    def filling_the_disk(ocloc, chip, folder):
        (folder / "unit.bin").write_bytes(b"\x7fELF")
        (folder / "room").symlink_to("/dev/full")

    monkeypatch.setattr("tensorize.targets.intel.assemble._run", filling_the_disk)
    monkeypatch.setattr("tensorize.support.cache._cache_folder", lambda _: tmp_path)
    assert "No space left" in refusal("compile", *PRODUCT, "--target=intel:pvc", "-o", os.devnull)
    assert not os.listdir(tmp_path)


def test_a_result_without_room():
    with open("/dev/full", "w") as full:
        command = [*COMMAND, "intrin", "list"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and done.stderr.startswith("error: Cannot write the result")


@pytest.mark.parametrize("target", ["x86:avx2", "aarch64:sme2"])
def test_emulating_needs_no_temporary_folder(monkeypatch, target):
    model = tensorize.compile("k,k", target, sizes="k=4", emulate=True)
    monkeypatch.setattr(tempfile, "tempdir", "/proc/none")
    (result,) = model.run({x.name: np.ones(4, "float32") for x in model.inputs}).values()
    assert result == 4
