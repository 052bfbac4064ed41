"""An export's library, from C. The GPU is a mock, and Arm is QEMU."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import exports, flow_models, mock_cuda
from support.command_line import refusal, run_json
from support.exports import Exported
from support.flow_models import inputs, model_of
from support.mock_cuda import MockGpu, OnDevice
from support.onnx_graphs import assert_same, by_onnxruntime, model, node
from support.small_models import small_integers

import tensorize
from tensorize.emulate import qemu_tools
from tensorize.runtime.model import artifact_of
from tensorize.shipping.folder import SHARED_LIBRARY, built_library
from tensorize.support import host

SOURCE = model_of(
    flow_models.nested_bodies, flow_models.selected_rows, flow_models.loop_that_grows_and_swaps
)
CASES = [inputs(*sizes) for sizes in [(3, 4), (300, 2), (5, 0), (1, 6)]]
TABLE, W = small_integers((10, 64)), small_integers((64, 64), seed=1)
IDS = np.arange(48).reshape(6, 8) % 10
LOOKUP = model(
    [node("Gather", "table ids", "x"), node("MatMul", "x w")],
    {"ids": IDS},
    {"table": TABLE, "w": W},
)
TOLD = {
    "no folder": "folder is a null pointer",
    "missing folder": "/no/such/model.bin: No such file.*tensorize export",
    "threads": "on -1 threads",
    "no model": "model is a null pointer",
    "no inputs": "list of inputs is a null pointer",
    "no outputs": "list of outputs is a null pointer",
    "input count": "inputs is 3, and the model has 2: x, n",
    "output count": "count of outputs",
    "index": "no output 99",
    "token": "no language model",
    "no data": "data of the input 'x' is a null pointer",
    "no shape": "shape of the input 'x' is a null pointer",
    "type": "'x' is uint32, and the model has float32",
    "rank": r"-1 dimensions.*\[rows, 32\]",
    "device": "DLPack type 8",
    "shape": r"shape \[3, 33\].*give it \[3, 32\]",
    "negative": "make rows -5",
    "vast": "make rows 9223372036854775807",
}


def assert_used_well(done, paths, compiled):
    assert done.returncode == 0, done.stdout
    told = dict(line.split(": ", 1) for line in done.stdout.splitlines())
    assert told.keys() == TOLD.keys()
    for mistake, pattern in TOLD.items():
        assert re.search(pattern, told[mistake]), told[mistake]
    for path, case in zip(paths, CASES, strict=True):
        assert_same(exports.read_outputs(path, compiled.outputs), by_onnxruntime(SOURCE, case))


def test_four_threads_call_one_model_under_the_sanitizers(tmp_path):
    tensorize.export(compiled := tensorize.compile(SOURCE), tmp_path)
    checks = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    library = built_library(artifact_of(compiled).plan, "-O1", *checks)
    (tmp_path / SHARED_LIBRARY).write_bytes(library)
    host.compile_c("build the user", *checks, *exports.build_arguments(tmp_path))
    assert_used_well(*exports.run_user(tmp_path, CASES), compiled)


def test_on_arm_and_on_an_arm_that_lacks_its_instructions(tmp_path):
    tensorize.export(compiled := tensorize.compile(SOURCE, "aarch64:sme2"), tmp_path)
    qemu, paths = qemu_tools.qemu(), exports.write_cases(tmp_path, CASES)
    qemu.compiler.run(*exports.build_arguments(tmp_path), f"-Wl,-rpath,{tmp_path}")
    done = qemu.run(qemu.sme_cpu(256), tmp_path / "user", [".", "4", *paths])
    assert_used_well(done, paths, compiled)
    done = qemu.run("neoverse-n1", tmp_path / "user", [".", "1"])
    assert done.returncode == 1 and re.search("this processor lacks .*sme", done.stdout)


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    return MockGpu(tmp_path, monkeypatch)


def exported_for(gpu, source, target, folder, **options):
    tensorize.export(compiled := tensorize.compile(source, target, **options), folder)
    gpu.teach(artifact_of(compiled).plan.facts, artifact_of(compiled).files)
    return compiled


def test_on_a_gpu_and_without_one(gpu, tmp_path):
    compiled = exported_for(gpu, SOURCE, "cuda:sm_80", tmp_path)
    host.compile_c("build the user", *exports.build_arguments(tmp_path))
    path = {"LD_LIBRARY_PATH": f"{tmp_path}:{mock_cuda.FOLDER}"}
    assert_used_well(*exports.run_user(tmp_path, CASES, 2, **path), compiled)
    for settings, message in [
        ({"MOCK_CAPABILITY": "75"}, "is older.*--target cuda:sm_75"),
        ({"MOCK_GPUS": "0"}, "CUDA_ERROR_NO_DEVICE"),
        ({"MOCK_MEMORY": "100"}, "OUT_OF_MEMORY.*Free memory"),
    ]:
        done, _ = exports.run_user(tmp_path, [], **path, **settings)
        assert done.returncode == 1 and re.search(message, done.stdout)


def test_tensors_stay_on_a_hopper_which_gets_all_back(gpu, tmp_path):
    gpu.set(capability=90, multiprocessors=3)
    options = {"sizes": "m=200,n=72,k=40", "dtype": "float16", "instruction": "wgmma"}
    compiled = exported_for(gpu, "mk,kn->mn", "h100", tmp_path, **options)
    assert any("tensor_maps" in x for x in artifact_of(compiled).plan.facts["kernels"].values())
    a, b = (small_integers(shape).astype("float16") for shape in [(200, 40), (40, 72)])
    expected = (a.astype("float32") @ b).astype(compiled.outputs[0].dtype)
    held = [OnDevice(x, (2, 0), offset) for x, offset in [(a, 0), (b, 2), (0 * expected, 0)]]
    handles, graphs, exported = (
        gpu.count("handles"),
        gpu.count("graphs"),
        Exported(gpu.adopt(tmp_path)),
    )
    for _ in range(2):
        np.testing.assert_array_equal(exported.run(a, b)[0], expected)
    assert gpu.count("graphs") == graphs + 1
    exported.run_into(held[:2], held[2:])
    np.testing.assert_array_equal(held[2].fetched(), expected)
    exported.c.tz_free(exported.model)
    assert gpu.count("handles") == handles and gpu.library.mock_context_depth() == 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("export")
    tensorize.compile(LOOKUP).save(path / "m.tzm")
    made = run_json("export", path / "m.tzm", "-o", path / "my folder")
    assert made["inputs"] == [{"name": "ids", "shape": [6, 8], "dtype": "int64"}]
    assert sorted(map(Path, made["files"])) == sorted((path / "my folder").rglob("*.*"))
    return path / "my folder"


def test_it_is_small_and_needs_only_the_c_library(folder, tmp_path):
    assert sum(x.stat().st_size for x in folder.rglob("*.*")) < 1 << 20
    (tmp_path / "kernels.so").write_bytes(
        artifact_of(tensorize.compile(LOOKUP)).files["library.so"]
    )
    for library in folder / SHARED_LIBRARY, tmp_path / "kernels.so":
        said = subprocess.check_output(["readelf", "-d", "--dyn-syms", "-W", library], text=True)
        for needed in re.findall(r"NEEDED.*\[(.*)\]", said):
            assert re.match(r"lib(c|m|dl|pthread)\.so|ld-linux", needed)
        assert not re.search(r"UND (abort|exit|__assert_fail|TVM|Py)", said)
    defined = subprocess.check_output(["nm", "-Dj", "--defined-only", folder / SHARED_LIBRARY])
    declared = re.findall(r"\b(tz_\w+)\(", (folder / "tensorize.h").read_text())
    assert sorted(defined.decode().split()) == sorted(declared)


def test_inputs_of_any_strides_and_outputs_of_the_callers(folder):
    exported, expected = Exported(folder), TABLE[IDS] @ W
    for ids in IDS, np.asfortranarray(IDS), IDS[::-1, ::-1].copy()[::-1, ::-1]:
        np.testing.assert_array_equal(exported.run(ids)[0], expected)
    exported.run_into([IDS], [out := np.zeros_like(expected)])
    np.testing.assert_array_equal(out, expected)
    overlaid = out.reshape(-1).view("int64")[:48].reshape(6, 8)
    for ids, wrong, message in [
        (IDS, out[:5], r"'Y' has the shape \[6, 8, 64\]"),
        (IDS, np.asfortranarray(out), "not contiguous"),
        (overlaid, out, "'Y' shares memory with 'ids'"),
        (IDS + 1, out, "index 10, past the end of its table of 10"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            exported.run_into([ids], [wrong])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:-64], "cut short"),
        (lambda data: data + b"\n", "damaged"),
        (lambda data: data[:9000] + bytes([data[9000] ^ 1]) + data[9001:], "checksum"),
        (lambda data: data[:24] + b"\1" + data[25:], "checksum"),
        (lambda data: data[:8] + b"\7" + data[9:], "format version 7.*export it again"),
        (lambda data: b"version https://git-lfs" + data, "not a model"),
    ],
)
def test_a_damaged_file_is_refused(folder, tmp_path, damage, message):
    (tmp_path / "model.bin").write_bytes(damage((folder / "model.bin").read_bytes()))
    with pytest.raises(RuntimeError, match=f"model.bin .*{message}"):
        Exported(tmp_path, Exported(folder).c)


def test_a_model_outlives_its_file_and_a_new_export_is_a_new_model(folder, tmp_path):
    first = Exported(shutil.copytree(folder, tmp_path / "copy"))
    tensorize.export(tensorize.compile("y[i] = x[i] * 3", sizes="i=2"), tmp_path / "copy")
    assert Exported(tmp_path / "copy").run(np.ones(2, "float32"))[0].tolist() == [3, 3]
    np.testing.assert_array_equal(first.run(IDS)[0], TABLE[IDS] @ W)


@pytest.mark.skipif(host.architecture() != "x86_64", reason="it asks this processor")
@pytest.mark.parametrize("target", ["x86:avx2", "x86:sapphirerapids"])
def test_it_finds_the_features_that_linux_lists(target, tmp_path):
    compiled = tensorize.compile("mk,kn->mn", target, sizes="m=64,n=64,k=64", precision="bf16")
    tensorize.export(compiled, tmp_path)
    if lacking := host.lacking(artifact_of(compiled).plan.facts["features"]):
        with pytest.raises(RuntimeError, match=f"lacks {', '.join(sorted(lacking))}. Compile"):
            Exported(tmp_path)
    else:
        np.testing.assert_array_equal(Exported(tmp_path).run(W, W)[0], W @ W)


def test_a_function_that_tvm_builds_needs_no_tvm(tmp_path):
    (script := tmp_path / "scan.py").write_text("""
@T.prim_func(s_tir=True)
def main(x: T.Buffer((5,), "float32"), out: T.Buffer((5,), "float32")):
    out[0] = x[0]
    for i in range(1, 5):
        out[i] = out[i - 1] + x[i]
""")
    tensorize.export(compiled := tensorize.compile(script), tmp_path)
    assert b"__tvm_ffi_" in artifact_of(compiled).files["entry.c"]
    assert Exported(tmp_path).run(np.ones(5, "float32"))[0].tolist() == [1, 2, 3, 4, 5]


def test_what_cannot_be_exported_is_refused_with_nothing_written(tmp_path):
    stored, out = Path(__file__).parents[1] / "runtime" / "stored", tmp_path / "out"
    assert "another --target" in refusal("export", stored / "v1-gfx942.tzm", "-o", out)
    assert "Compile it again" in refusal("export", stored / "v1-avx2.tzm", "-o", out)
    assert "tensorize compile" in refusal("export", __file__, "-o", out)
    with pytest.raises(tensorize.TensorizeError, match="`compile` or `load`"):
        tensorize.export("minilm", out)
    assert not out.exists()
