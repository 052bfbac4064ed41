"""Input as people type and save it gives the result of the clean input."""

import gzip
import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
from support.command_line import refusal, run_json
from support.hand_schedules import matmul
from support.onnx_graphs import floats, info, model, node

import tensorize
from tensorize.frontend.options import parse_shapes

SIZES = ["--size", "m=32,k=48,n=64"]
POINTER = b"version https://git-lfs.example/spec/v1\noid sha256:00\nsize 9\n"


def layers(shape=(2, 16)):
    nodes = [node("MatMul", "X W", "H"), node("Relu", "H", "R"), node("MatMul", "R V")]
    return model(nodes, {"X": shape}, {"W": floats(16, 8), "V": floats(8, 4)})


def report(*arguments):
    return run_json("check", *arguments)["targets"]


@pytest.mark.parametrize(
    "shape",
    [
        *["X=3,16", "X=3X16", "X=3×16", "X = 3 x 16", "X=3*16", "X=(3, 16)", "X=[3,16]"],  # noqa: RUF001
        *["X=3 16", "X=3,16,", "rows=3,X=3,16", "X=3,16,rows=3", "rows=3 width=16"],
        *["rows=3; width=16", "X=torch.Size([3, 16])", "X=3,16 rows=3"],
    ],
)
def test_shapes(shape, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(layers(["rows", "width"]).SerializeToString())
    assert report(path, "--shape", shape) == report(path, "--shape", "X=3x16")


def test_names_that_look_like_parts_of_a_shape():
    given, _ = parse_shapes(["0=1,2,1=3", "past + 1=5", "input:0=()", "x=(7,)"])
    assert given == {"0": (1, 2), "1": 3, "past + 1": 5, "input:0": (), "x": (7,)}


def test_a_thousands_separator_is_not_taken_for_a_size():
    assert "whole number" in refusal("check", "mk,kn->mn", "--size", "m=1,024,k=2,n=2")


@pytest.mark.parametrize(
    ("clean", "others"),
    [
        ("cuda:sm_80", ["SM_80", "sm80", "sm-80", "CUDA:SM80", " cuda: sm_80 ", "A100", "cuda:80"]),
        ("cuda:sm_89", ["RTX 4090", "cuda:rtx-4090", "nvidia:L4"]),
        ("rocm:gfx942", ["GFX942", "MI300X", "amd:gfx942", "hip:gfx942", "gfx942:sramecc+:xnack-"]),
        ("intel:pvc", ["PVC", "Intel:PVC"]),
        ("x86:sapphirerapids", ["SapphireRapids", "x86_64:sapphire-rapids", "Sapphire Rapids"]),
        ("aarch64:neoverse-v1", ["arm64:Neoverse_V1", "Neoverse V1", "arm:neoversev1"]),
        ("host", ["HOST", "native", "cpu"]),
    ],
)
def test_targets(clean, others):
    flags = [x for target in (clean, *others) for x in ("--target", target)]
    first, *rest = report("mk,kn->mn", *SIZES, *flags)
    assert first["target"] == clean and rest == [first] * len(others)


@pytest.mark.parametrize(
    ("flag", "clean", "others"),
    [
        ("--dtype", "float16", ["fp16", "f16", "half", "FP16", " Half", "torch.float16"]),
        ("--dtype", "A=uint8,B=int8", ["A=u8, B=s8", "A=U8 B=i8"]),
        ("--dtype", "float64", ["double", "f64"]),
        ("--precision", "fp16", ["f16", "half", "FP16", "float16"]),
        ("--precision", "bf16", ["bfloat16", "BF16 "]),
        ("--precision", "keep", ["fp32", "float32"]),
    ],
)
def test_types(flag, clean, others):
    first, *rest = (
        report("mk,kn->mn", *SIZES, "--target", "sm_80", flag, x) for x in (clean, *others)
    )
    assert rest == [first] * len(others)


@pytest.mark.parametrize(
    ("clean", "others"),
    [
        ("mk,kn->mn", [" m k , k n - > m n ", "mk,\u00a0kn->mn\r\n"]),
        (
            "C[m,n] += A[m,k] * B[k,n]",
            [
                " C [m, n]+=A[m,k]*B[k,n];",
                "C[m,n] +=\n A[m,k] * B[k,n]",
                "C[m,n]+=A[m][k]*B[k][n]",
            ],
        ),
    ],
)
def test_expressions(clean, others):
    first = report(clean, *SIZES)
    assert [report(x, "--size", "m = 32, k=48 n=64") for x in others] == [first] * len(others)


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


def test_paths_with_spaces_and_accents(tmp_path, monkeypatch):
    import onnx

    (folder := tmp_path / "mes modèles, v=2 [é]").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    path, artifact, code = folder / "réseau 1.ONNX", folder / "résultat 1.tzm", folder / "code é"
    onnx.save(layers(), path, save_as_external_data=True, location="poids é", size_threshold=0)
    np.savez(folder / "entrée 1.npz", X=floats(2, 16))
    inputs = ["--inputs", folder / "entrée 1.npz"]
    run_json("compile", path, "-o", artifact, "--emit", code)
    run_json("run", artifact, *inputs, "--outputs", folder / "sortie é.npz")
    expected = np.maximum(floats(2, 16) @ floats(16, 8), 0) @ floats(8, 4)
    np.testing.assert_allclose(np.load(folder / "sortie é.npz")["Y"], expected, atol=1e-5)
    assert run_json("verify", path, *inputs)["ok"] and list(code.glob("*.s"))
    assert tensorize.check("~/réseau 1.ONNX").macs == 2 * 16 * 8 + 2 * 8 * 4


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_scripts_and_json(encoding, newline, tmp_path):
    import tvm

    module = matmul(8, 9, 10, "float32", "float32").mod
    texts = {"modèle 1.py": f"# é\n{module.script()}", "MODULE.JSON": tvm.ir.save_json(module)}
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding, newline=newline)
        assert [x["macs"] for x in report(tmp_path / name)[0]["blocks"]] == [720]


def test_a_script_in_another_encoding(tmp_path):
    (tmp_path / "model.py").write_text("# coding: latin-1\n# é\n", "latin-1")
    message = refusal("check", tmp_path / "model.py")
    assert "byte 0xe9" in message and "UTF-8" in message and "Save it as that" in message


def test_onnx_without_extension_unsorted_and_with_weights_among_its_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clean.onnx").write_bytes(layers().SerializeToString())
    proto = layers()
    proto.graph.node.reverse()
    proto.graph.input.insert(0, info("W", [16, 8]))
    proto.graph.input.append(info("V", [8, 4]))
    for name in ("model", "model.txt"):
        (tmp_path / name).write_bytes(proto.SerializeToString())
        assert report(name) == report("clean.onnx")
    np.savez("in.npz", X=floats(2, 16))
    assert run_json("verify", "model.txt", "--inputs", "in.npz")["ok"]
    assert [x["name"] for x in run_json("compile", "model", "-o", "out")["inputs"]] == ["X"]
    assert run_json("bench", "model", "--against", "onnxruntime")["results"]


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
