"""Input as people type it gives the result of the clean input."""

import numpy as np
import pytest
from support.command_line import checked, refusal, run_json
from support.onnx_graphs import floats, info, model, node

import tensorize
from tensorize.frontend.options import parse_shapes

SIZES = ["--size", "m=32,k=48,n=64"]


def layers(shape=(2, 16)):
    nodes = [node("MatMul", "X W", "H"), node("Relu", "H", "R"), node("MatMul", "R V")]
    return model(nodes, {"X": shape}, {"W": floats(16, 8), "V": floats(8, 4)})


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
    assert checked(path, "--shape", shape) == checked(path, "--shape", "X=3x16")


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
    first, *rest = checked("mk,kn->mn", *SIZES, *flags)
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
        checked("mk,kn->mn", *SIZES, "--target", "sm_80", flag, x) for x in (clean, *others)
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
    first = checked(clean, *SIZES)
    assert [checked(x, "--size", "m = 32, k=48 n=64") for x in others] == [first] * len(others)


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


def test_onnx_without_extension_unsorted_and_with_weights_among_its_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clean.onnx").write_bytes(layers().SerializeToString())
    proto = layers()
    proto.graph.node.reverse()
    proto.graph.input.insert(0, info("W", [16, 8]))
    proto.graph.input.append(info("V", [8, 4]))
    for name in ("model", "model.txt"):
        (tmp_path / name).write_bytes(proto.SerializeToString())
        assert checked(name) == checked("clean.onnx")
    np.savez("in.npz", X=floats(2, 16))
    assert run_json("verify", "model.txt", "--inputs", "in.npz")["ok"]
    assert [x["name"] for x in run_json("compile", "model", "-o", "out")["inputs"]] == ["X"]
    assert run_json("bench", "model", "--against", "onnxruntime")["results"]
