"""A hit must be what compiling would give. Whether it compiled is seen by watching `build`."""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_graphs import model, node
from support.small_models import small_integers

import tensorize
from tensorize import TensorizeError
from tensorize.compiler import build as building
from tensorize.intrin import outside, registry
from tensorize.reuse import fingerprints, store
from tensorize.support import host, packages

X, W = small_integers((8, 32)), small_integers((32, 32), seed=1)
TOOLS = {"host": "cpu.target.to_llvm", "cuda:sm_80": "cuda.target.assemble"}


def product(weight=W, rows=8):
    return model([node("MatMul", "x w")], {"x": [rows, 32]}, {"w": weight})


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv(store.SWITCH)
    (tmp_path / "cache" / "tensorize").mkdir(parents=True)
    (tmp_path / "cache" / "tensorize" / "tools").symlink_to(packages.folder("any").parent)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprints, "PACKAGE", tmp_path / "source")
    monkeypatch.setattr(registry, "_registered", {})
    (tmp_path / "source").mkdir()
    return tmp_path / "cache" / "tensorize" / "artifacts"


@pytest.fixture
def builds(folder, monkeypatch):
    calls, build = [], building.build
    monkeypatch.setattr(building, "build", lambda *x: calls.append(x) or build(*x))
    return calls


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    file = tmp_path / "model" / "m.onnx"
    onnx.save(product(), file, save_as_external_data=True, location="w.bin")
    return file


def answer(workload, **options):
    return tensorize.compile(workload, **options).run({"x": X})["Y"]


def members(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize(
    ("workload", "options"),
    [
        (product(rows="n"), {}),
        ("ik,kj->ij", {"sizes": {"i": 8, "j": 8, "k": 8}, "dtype": np.float32}),
        *((product(), {"target": x}) for x in ("cuda:sm_80", "rocm:gfx942", "aarch64:neon")),
    ],
)
def test_a_hit_is_the_same_artifact(builds, tmp_path, workload, options):
    for name in "ab":
        tensorize.compile(workload, **options).save(tmp_path / name)
    assert len(builds) == 1 and members(tmp_path / "a") == members(tmp_path / "b")


def test_other_weights_miss_though_size_and_time_are_the_same(builds, path):
    np.testing.assert_array_equal([answer(path), answer(path)], [X @ W] * 2)
    before = (data := path.with_name("w.bin")).stat()
    data.write_bytes((W + 1).tobytes())
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(answer(path), X @ (W + 1))
    onnx.save(product(W + 2), path)
    np.testing.assert_array_equal(answer(path), X @ (W + 2))
    np.testing.assert_array_equal([answer(product(x)) for x in (W, -W)], [X @ W, X @ -W])
    assert len(builds) == 5


def test_a_file_that_changes_during_the_compile_is_not_kept(folder, path, monkeypatch):
    build = building.build
    with monkeypatch.context() as patch:
        rewrite = path.with_name("w.bin").write_bytes
        patch.setattr(building, "build", lambda *x: rewrite((-W).tobytes()) and build(*x))
        np.testing.assert_array_equal(answer(path), X @ W)
    np.testing.assert_array_equal(answer(path), X @ -W)


def test_errors_are_not_hidden(builds, path, tmp_path):
    answer(path)
    with pytest.raises(TensorizeError, match="threads"):
        answer(path, threads=0)
    path.with_name("w.bin").rename(tmp_path / "w.bin")
    with pytest.raises(TensorizeError, match="cannot be read"):
        answer(path)
    path.with_name("w.bin").symlink_to(tmp_path / "w.bin")
    with pytest.raises(TensorizeError, match="outside the model's folder"):
        answer(path)


def test_all_else_that_it_depends_on(builds, path, tmp_path, monkeypatch):
    def compiles(**options):
        before = len(builds)
        tensorize.compile(path, **options)
        return len(builds) > before

    assert compiles() and not compiles() and not compiles(threads=1)
    assert compiles(instruction="none") and compiles(target="x86:avx2")
    assert compiles(emit=tmp_path / "emitted")
    monkeypatch.setattr(host, "l2_bytes", lambda: 12345 << 10)
    assert compiles()
    (cc := tmp_path / "cc").write_text(f'#!/bin/sh\nexec {host.c_compiler()} "$@"\n')
    cc.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert compiles() and not compiles()
    (tmp_path / "source" / "pass.py").write_text("edited while this process runs")
    assert compiles() and compiles()
    monkeypatch.setattr(fingerprints, "_IMPORTED_AT", 1 << 63)
    assert compiles() and not compiles()
    with monkeypatch.context() as patch:
        patch.setenv(store.SWITCH, "1")
        assert compiles()
    known = registry.instructions()[0]
    tensorize.register(dataclasses.replace(known, name="mine", family="mine.family"))
    assert compiles() and compiles()
    assert fingerprints.PLUG_INS == outside.ENTRY_POINT


def test_a_new_record_misses_and_its_warning_is_repeated(builds, path, monkeypatch):
    class Invalid(dict):
        def __missing__(self, key):
            return [{"no such knob": 1}]

        def get(self, key, default=None):
            return self[key]

    answer(path)
    monkeypatch.setattr(store, "best_configs", lambda db, chip: Invalid())
    for _ in range(2):
        with pytest.warns(UserWarning, match="Skipped the tuning record"):
            answer(path)
    assert len(builds) == 2


def test_no_stage_warns_in_a_way_that_a_hit_would_lose():
    root = Path(tensorize.__file__).parent
    stages = ("compiler", "frontend", "graph", "rules", "kernels", "targets", "workarounds")
    files = [x for x in root.rglob("*.py") if x.relative_to(root).parts[0] in stages]
    assert len(files) > 50
    assert [x for x in files if re.search(r"warnings\.warn\b", x.read_text())] == []


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("json", lambda x: b"[]"),
        ("json", lambda x: re.sub(rb'"files": \[.*?\]', b'"files": []', x)),
        ("tzm", lambda x: x[: len(x) // 2]),
        ("tzm", lambda x: flipped(x, x.index(b"weights.bin") + 100)),
        ("tzm", lambda x: flipped(x, x.rindex(b"files/0/library.so"))),
    ],
)
def test_damage_is_a_miss_and_is_mended(builds, folder, path, suffix, damage):
    answer(path)
    (file,) = folder.glob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    np.testing.assert_array_equal([answer(path), answer(path)], [X @ W] * 2)
    assert len(builds) == 2


def test_the_longest_unused_goes_and_no_folder_is_no_fault(builds, folder, monkeypatch):
    answer(product())
    room = 2.5 * sum(x.stat().st_size for x in folder.iterdir())
    monkeypatch.setattr(store, "ARTIFACTS", store.ARTIFACTS._replace(most_bytes=room))
    for weight in (W + 1, W, W + 2, W):
        answer(product(weight))
    assert len(builds) == 3 and sum(x.stat().st_size for x in folder.iterdir()) <= room
    shutil.rmtree(folder)
    folder.write_text("in the way")
    np.testing.assert_array_equal(answer(product()), X @ W)


def test_a_second_command_loads_no_compiler(folder, path, tmp_path):
    code = """if True:
        import sys
        from tensorize.cli.shell import execute
        assert execute(sys.argv[1:], sys.stderr) == 0
        print(sorted({"tvm", "tvm_ffi", "onnx", "ml_dtypes"} & set(sys.modules)))
    """
    command = [sys.executable, "-c", code, "compile", path, "-o", tmp_path / "m.tzm"]
    first, second = (subprocess.check_output(command, text=True) for _ in range(2))
    assert "tvm" in first and second == "[]\n"
    np.testing.assert_array_equal(tensorize.load(tmp_path / "m.tzm").run({"x": X})["Y"], X @ W)


@pytest.mark.parametrize("target", ["host", "cuda:sm_80"])
def test_kernels_are_reused_when_a_model_changes_in_part(folder, monkeypatch, target):
    def layers(first, last):
        nodes = [node("MatMul", "x a", "h"), node("Relu", "h", "r"), node("MatMul", "r b")]
        return model(nodes, {"x": X}, {"a": first, "b": last})

    def built(first, last):
        before = set(kept.glob("*"))
        result = answer(layers(first, last), target=target)
        np.testing.assert_array_equal(result, np.maximum(X @ first, 0) @ last)
        return len(set(kept.glob("*")) - before)

    kept, narrow = folder.with_name("kernels"), np.ascontiguousarray(W[:, :20])
    assert built(W, W) == (2 if target == "host" else 1)
    assert built(W, narrow) == 1
    with monkeypatch.context() as patch:
        patch.setattr(f"tensorize.targets.{TOOLS[target]}", None)
        assert built(-W, 2 * W) == 0
    for at, file in enumerate(sorted(kept.iterdir())):  # a damaged one is built again
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content[: None if at % 2 else 100])
    assert built(2 * W, W) == 0
