"""A file or a flag as people save or paste it is read as the clean one, or its fault is shown."""

import gzip
import io
import json
import pickle
import struct
import zipfile

import pytest
from support.command_line import checked, refusal
from support.hand_schedules import matmul

SIZES = ["--size", "m=32,k=48,n=64"]
POINTER = b"version https://git-lfs.example/spec/v1\noid sha256:00\nsize 9\n"


@pytest.mark.parametrize(
    ("arguments", "character"),
    [
        (["mk, kn → mn", *SIZES], "RIGHTWARDS ARROW"),
        (["mk→km"], "RIGHTWARDS ARROW"),
        (["'mk,kn->mn'", *SIZES], "APOSTROPHE"),
        (["\ufeffmk,kn->mn", *SIZES], "U+FEFF"),
        (["“C[m,n] += A[m,k] * B[k,n]”", *SIZES], "LEFT DOUBLE QUOTATION MARK"),
        # Python would take this for the name of one tensor.
        (["C[m,n] += S·A[m,k] * B[k,n]", *SIZES], "MIDDLE DOT"),
        (["mk,kn->mn", "--size", "“m=32,k=48,n=64”"], "RIGHT DOUBLE QUOTATION MARK"),
        (["mk,kn->mn", *SIZES, "--dtype", "“fp16”"], "LEFT DOUBLE QUOTATION MARK"),
        (["mk,kn->mn", *SIZES, "--dtype", "“A=u8,B=s8”"], "LEFT DOUBLE QUOTATION MARK"),
        (["minilm", "--shape", "'input_ids=1x8'"], "APOSTROPHE"),
        (["minilm", "--shape", "sequence_length=1…512"], "HORIZONTAL ELLIPSIS"),
        (["minilm", "--shape", "sequence_length=8\u200b"], "ZERO WIDTH SPACE"),
    ],
)
def test_a_pasted_sign_is_named(arguments, character):
    message = refusal("check", *arguments)
    assert character in message and "Type it again" in message


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_scripts_and_json(encoding, newline, tmp_path):
    import tvm

    module = matmul(8, 9, 10, "float32", "float32").mod
    texts = {"modèle 1.py": f"# é\n{module.script()}", "MODULE.JSON": tvm.ir.save_json(module)}
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding, newline=newline)
        assert [x["macs"] for x in checked(tmp_path / name)[0]["blocks"]] == [720]


def test_a_script_in_another_encoding(tmp_path):
    (tmp_path / "model.py").write_text("# coding: latin-1\n# é\n", "latin-1")
    message = refusal("check", tmp_path / "model.py")
    assert "byte 0xe9" in message and "UTF-8" in message and "Save it as that" in message


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, b"\x80\x02}.")
    return buffer.getvalue()


# What the message shows of each.
OTHER_FILES = [
    (POINTER, "'version https://git-lfs.example/"),
    (b"\xef\xbb\xbf" + POINTER.replace(b"\n", b"\r\n"), "'version https://git-lfs.example/"),
    (b"/annex/objects/SHA256E-s9--00\n", "'/annex/objects/"),
    (zipped("archive/data.pkl", "archive/version"), "archive/data.pkl"),
    (zipped("model.onnx"), "'PK"),
    (pickle.dumps({"weight": 1}), "weight"),
    (struct.pack("<Q", 13) + json.dumps({"weight": {}}).encode(), '{"weight": {}}'),
    (b"GGUF\3\0\0\0", "'GGUF'"),
    (b"\n<!DOCTYPE html><html>", "'<!DOCTYPE html>"),
    (gzip.compress(b"model", mtime=0), "if an archive, unpack it"),
]


@pytest.mark.parametrize("name", ["m.onnx", "m.pt", "m", "m.py", "m.json", "m.textproto"])
def test_another_kind_of_file_is_shown(name, tmp_path):
    for content, shown in OTHER_FILES:
        (tmp_path / name).write_bytes(content)
        assert shown in refusal("check", tmp_path / name)


def test_a_checkpoint_is_to_be_exported(tmp_path):
    (tmp_path / "model.pt").write_bytes(zipped("archive/data.pkl"))
    assert "torch.onnx.export" in refusal("check", tmp_path / "model.pt")


@pytest.mark.parametrize("is_link", [False, True])
def test_a_pointer_in_place_of_any_other_file(is_link, tmp_path):
    path = tmp_path / "file.bin"
    path.symlink_to("absent") if is_link else path.write_bytes(POINTER)
    inputs = ["verify", "mk,kn->mn", *SIZES, "--inputs"]
    for command in (["check"], ["run"], inputs, ["db", "import"], ["db", "list", "--db"]):
        assert ("link to absent" if is_link else "git lfs pull") in refusal(*command, path)


def test_a_script_is_run_only_if_it_is_named_as_one(tmp_path):
    (path := tmp_path / "module").write_text(matmul(8, 9, 10, "float32", "float32").mod.script())
    assert "End the name of TVMScript in .py" in refusal("check", path)
