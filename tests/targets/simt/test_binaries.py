"""The binary that a GPU runs is tied to the text that the emulator runs."""

import zipfile

import pytest
from support.command_line import refusal, run_json

import tensorize
from tensorize.targets.simt.target import GpuTarget

PRODUCT = {"sizes": "m=32,n=32,k=32", "dtype": "float16"}
FILES = [("a100", ".cubin"), ("a100", ".ptx"), ("mi300x", ".hsaco"), ("mi300x", ".ll")]


def changed(name, content):
    return content + b"\n" if name.endswith((".ptx", ".ll")) else bytes(len(content))


@pytest.mark.parametrize("target, suffix", FILES)
def test_a_stored_file_that_was_changed_is_refused(target, suffix, tmp_path):
    tensorize.compile("mk,kn->mn", target, **PRODUCT).save(whole := tmp_path / "whole.tzm")
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(tmp_path / "m.tzm", "w") as new:
        for member in old.infolist():
            content = old.read(member)
            is_changed = member.filename.endswith(suffix)
            new.writestr(member, changed(suffix, content) if is_changed else content)
    memory = run_json("run", whole)["memory"]
    assert 32 * memory["sectors"] >= memory["bytes"] >= 3 * 32 * 32 * 2 > memory["requests"] > 0
    assert f"kernels0{suffix} is not the file that" in refusal("run", tmp_path / "m.tzm")


@pytest.mark.parametrize("target, suffix", FILES)
def test_verify_fails_if_the_binary_is_not_made_of_the_text(target, suffix, monkeypatch):
    def build(*arguments, real=GpuTarget.build):
        built = real(*arguments)
        name = f"kernels0{suffix}"
        text = built.files[name].replace(b"add.s32", b"sub.s32").replace(b" = add ", b" = sub ")
        built.files[name] = text if suffix in (".ptx", ".ll") else bytes(len(text))
        return built

    monkeypatch.setenv("TENSORIZE_NO_CACHE", "1")
    monkeypatch.setattr(GpuTarget, "build", build)
    with pytest.raises(
        tensorize.TensorizeError, match="is not what the text that is emulated"
    ) as e:
        tensorize.verify("mk,kn->mn", target, **PRODUCT)
    assert e.value.exit_status == 1
