import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tvm
from support.small_models import relax_model, small_integers
from tvm import relax
from tvm.relax import op

import tensorize
from tensorize.runtime.archive import FORMAT_VERSION, MANIFEST

X, W = small_integers((96, 128)), small_integers((128, 128), seed=1)


def two_layers(_, x):
    return op.matmul(op.nn.relu(op.matmul(x, relax.const(W))), relax.const(W))


def answer(x):
    return np.maximum(x @ W, 0) @ W


ANSWER = answer(X)


@pytest.fixture(scope="module")
def model():
    return tensorize.compile(relax_model(two_layers, {"x": X}))


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model.tzm")
    return tmp_path / "model.tzm"


def in_a_new_process(code, *arguments):
    environment = {name: x for name, x in os.environ.items() if not name.startswith("TVM_")}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.check_output(command, text=True, timeout=120, env=environment).split()


def misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        misaligned,
        tvm.runtime.tensor,
    ],
)
def test_inputs_in_any_memory_form(model, form):
    np.testing.assert_array_equal(model.run({"x": form(X)})["out"], answer(X))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"y": X}, r"no input 'y'.*'x' is missing.*float32\[96, 128\]"),
        ({"x": X, "y": X}, "no input 'y'"),
        ([X], "dict by name"),
        (X, "dict by name"),
        ({"x": X.T}, r"'x' has the shape \[128, 96\].*\[96, 128\].*--shape"),
        ({"x": X.astype("float64")}, r"'x' is float64.*astype\('float32'\)"),
        ({"x": [[1], [2, 3]]}, "'x' cannot be read"),
    ],
)
def test_wrong_inputs_are_named(model, inputs, message):
    with pytest.raises(tensorize.TensorizeError, match=message):
        model.run(inputs)


def test_runs_from_several_threads_do_not_meet(model):
    inputs = [small_integers(X.shape, seed=seed) for seed in range(64)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: model.run({"x": x})["out"], inputs))
    np.testing.assert_array_equal(results, [answer(x) for x in inputs])


@pytest.mark.parametrize("threads", [1, 2, 3, 17])
def test_a_saved_model_gives_the_same_on_any_number_of_threads(saved, threads):
    loaded = tensorize.load(saved, threads=threads)
    np.testing.assert_array_equal(loaded.run({"x": X})["out"], answer(X))
    assert loaded.evidence == "hardware" and loaded.threads == threads


def test_running_loads_no_compiler_changes_no_setting_and_survives_a_fork(saved):
    code = """if True:
        import os, sys, numpy, tensorize
        before = os.sched_getaffinity(0), dict(os.environ)
        model, x = tensorize.load(sys.argv[1]), {"x": numpy.ones((96, 128), "float32")}
        first = model.run(x)["out"]
        if os.fork() == 0:
            runs = model.run(x), tensorize.load(sys.argv[1]).run(x)
            os._exit(int(any((run["out"] != first).any() for run in runs)))
        after = os.sched_getaffinity(0), dict(os.environ)
        print("tvm" in sys.modules, after == before, os.wait()[1])
    """
    assert in_a_new_process(code, saved) == ["False", "True", "0"]


def test_models_share_workers_which_end_when_idle_and_start_again(saved):
    code = """if True:
        import os, sys, time, numpy, tensorize
        workers = lambda: len(set(os.listdir("/proc/self/task")) - before)
        before, x = set(os.listdir("/proc/self/task")), {"x": numpy.ones((96, 128), "float32")}
        models = [tensorize.load(sys.argv[1], threads=4) for _ in range(3)]
        for _ in range(2):
            assert len({model.run(x)["out"].tobytes() for model in models * 70}) == 1
            print(workers())
            for _ in range(600):
                time.sleep(0.1 * bool(workers()))
            print(workers())
    """
    assert in_a_new_process(code, saved) == ["3", "0", "3", "0"]


def test_it_runs_where_only_numpy_is_installed_and_no_compiler(saved, tmp_path):
    for package in Path(np.__file__).parent, Path(tensorize.__file__).parent:
        for path in package.parent.glob(f"{package.name}*"):
            (tmp_path / path.name).symlink_to(path)
    code = """if True:
        import sys, numpy, tensorize
        print(tensorize.load(sys.argv[1]).run({"x": numpy.ones((96, 128), "float32")})["out"].sum())
    """

    def alone(*arguments):
        command = [sys.executable, "-S", *arguments]
        return subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True)

    assert float(alone("-c", code, saved).stdout) == answer(np.ones_like(X)).sum()
    done = alone("-m", "tensorize", "run", saved)
    assert done.returncode == 3 and "pip install typer" in done.stderr


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-5000] + bytes([data[-5000] ^ 1]) + data[-4999:],
        lambda data: data[:140] + b"\xff" * 20 + data[160:],
    ],
)
def test_a_damaged_artifact_is_refused(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(tensorize.TensorizeError, match=r"model\.tzm.*damaged.*tensorize compile"):
        tensorize.load(saved)


def test_a_missing_or_newer_artifact_is_refused(tmp_path):
    with pytest.raises(tensorize.TensorizeError, match=r"new\.tzm: No such file"):
        tensorize.load(tmp_path / "new.tzm")
    with zipfile.ZipFile(tmp_path / "new.tzm", "w") as archive:
        archive.writestr(MANIFEST, f'{{"version": {FORMAT_VERSION + 1}}}')
    with pytest.raises(tensorize.TensorizeError, match="Upgrade tensorize"):
        tensorize.load(tmp_path / "new.tzm")


def test_a_failed_save_leaves_the_old_file_whole(model, saved, monkeypatch):
    before = saved.read_bytes()

    def disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(zipfile.ZipFile, "open", disk_full)
    with pytest.raises(tensorize.TensorizeError, match="No space left"):
        model.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
