import hashlib
import itertools
import os

import numpy as np
import onnx
import pytest
from support.command_line import refusal, run_json
from support.onnx_graphs import floats, model, node

from tensorize.frontend.onnx import load_onnx
from tensorize.frontend.shapes import ShapeBindings
from tensorize.support.errors import TensorizeError

WEIGHT = floats(32, 16)
POINTER = b"version https://git-lfs.example/spec/v1\noid sha256:00\nsize 9\n"


def product():
    return model([node("MatMul", "X W")], {"X": [2, 32]}, {"W": WEIGHT})


def load(source):
    return load_onnx(source, ShapeBindings())


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(product(), path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (POINTER, "git lfs pull"), (b"not a model\n", "not an ONNX model")],
)
def test_a_file_that_is_no_model(tmp_path, content, message):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(TensorizeError, match=f"model.onnx.*{message}"):
        load(path)


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(TensorizeError, match=r"absent.onnx cannot be read: No such file"):
        load(tmp_path / "absent.onnx")
    with pytest.raises(TensorizeError, match="Is a directory"):
        load(tmp_path)


def test_a_file_cut_at_any_byte(tmp_path):
    content = model([node("Add", "X W")], {"X": [2]}, {"W": floats(2)}).SerializeToString()
    for length in range(1, len(content)):
        (path := tmp_path / "cut.onnx").write_bytes(content[:length])
        with pytest.raises(TensorizeError, match=r"cut.onnx.*truncated"):
            load(path)


def test_a_damaged_byte_gives_no_traceback(tmp_path):
    nodes = [node("Conv", "X W", "C", pads=[1, 1]), node("Reshape", "C S")]
    content = model(nodes, {"X": [1, 1, 2]}, {"W": floats(1, 1, 1), "S": [4]}).SerializeToString()
    refused = 0
    for at, byte in itertools.product(range(len(content)), b"\x00\xff"):
        (path := tmp_path / "bad.onnx").write_bytes(
            content[:at] + bytes([byte]) + content[at + 1 :]
        )
        try:
            load(path)
        except TensorizeError:
            refused += 1
    assert refused > len(content)


@pytest.mark.parametrize("name", ["{}", "a{}/blob"])
def test_external_data_in_a_model_cache(external, tmp_path_factory, name):
    """Both files are links into one store, as Hugging Face's cache has them."""
    store = tmp_path_factory.mktemp("blobs")
    for number, path in enumerate([external, external.parent / "weights"]):
        (blob := store / name.format(number)).parent.mkdir(exist_ok=True)
        path.symlink_to(path.rename(blob))
    np.testing.assert_array_equal(load(external).weights, [WEIGHT])


def linked(folder, store):
    """The model in project/models, with its data behind a link. `store` may use its checksums."""
    (models := folder / "project" / "models").mkdir(parents=True)
    path, data = models / "model.onnx", models / "weights"
    onnx.save(product(), path, save_as_external_data=True, location=data.name, size_threshold=0)
    md5, sha = (hashlib.new(x, data.read_bytes()).hexdigest() for x in ("md5", "sha256"))
    target = folder / store.format(md5=f"{md5[:2]}/{md5[2:]}", key=f"SHA256E-s2048--{sha}.bin")
    target.parent.mkdir(parents=True, exist_ok=True)
    data.symlink_to(os.path.relpath(data.rename(target), models))
    return path


@pytest.mark.parametrize(
    "store",
    [
        "project/.dvc/cache/files/md5/{md5}",
        "project/.git/annex/objects/Xk/9p/WORM-s2048-m1--weights/WORM-s2048-m1--weights",
        ".git/modules/project/annex/objects/Xk/9p/{key}/{key}",
        "shared/files/md5/{md5}",
        "elsewhere.git/annex/objects/Xk/9p/{key}/{key}",
    ],
)
def test_external_data_that_version_control_links(tmp_path, store):
    path = linked(tmp_path, store)
    np.testing.assert_array_equal(load(path).weights, [WEIGHT])
    (path.parent / "weights").resolve().unlink()
    assert "`dvc pull` or `git annex get`" in refusal("check", path)


def test_references_and_peers_get_linked_data_too(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorize.measure.benchmark.SECONDS_EACH", 0.01)
    path = linked(tmp_path, "project/.dvc/cache/{md5}")
    path.symlink_to(path.rename(tmp_path / "project/.dvc/cache/model"))
    assert run_json("verify", path)["reference"] == "onnxruntime"
    assert len(run_json("bench", path, "--against", "onnxruntime")["results"]) == 2


@pytest.mark.parametrize(
    "store",
    [
        "project/secret",
        "project/.git/config",
        "project/.dvc/config.local",
        "other/.dvc/cache/ab/cd",
        f"shared/files/md5/ab/{'0' * 30}",
        f"other/.git/annex/objects/Xk/9p/SHA256E-s2048--{'0' * 64}",
    ],
)
def test_links_to_unrelated_files(tmp_path, store):
    assert "outside the model's folder" in refusal("check", linked(tmp_path, store))


def test_a_link_that_poses_as_a_store(tmp_path):
    path = linked(tmp_path, "home/secret")
    (tmp_path / "project/.dvc").mkdir()
    (tmp_path / "project/.dvc/cache").symlink_to(tmp_path / "home")
    (data := path.parent / "weights").unlink()
    data.symlink_to("../.dvc/cache/secret")
    assert "outside the model's folder" in refusal("check", path)


TEXT_SUFFIXES = [".textproto", ".pbtxt", ".onnxtxt", ".onnxjson", ".json"]


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("suffix", TEXT_SUFFIXES)
def test_text_forms(tmp_path, suffix, is_external):
    proto, path = onnx.shape_inference.infer_shapes(product()), tmp_path / f"model{suffix}"
    onnx.save(proto, path, save_as_external_data=is_external, location="weights")
    said = run_json("verify", path)
    assert (said["ok"], said["reference"]) == (True, "onnxruntime")


@pytest.mark.parametrize(
    ("suffix", "start", "level"),
    [
        (".textproto", "graph {", "node { attribute { g {"),
        (".onnxtxt", "<ir_version: 10> g () => () {", "y = If <b = g () => () {"),
        (".onnxtxt", "<ir_version: 9", "9"),
        (".json", '{"irVersion": "10", "graph":', '{"node": [{"attribute": [{"g":'),
    ],
)
@pytest.mark.parametrize("depth", [1, 50_000])
def test_text_that_is_cut_or_too_deep(tmp_path, suffix, start, level, depth):
    (path := tmp_path / f"model{suffix}").write_text(start + level * depth)
    message = refusal("check", path)
    assert "text form" in message and len(message) < 800


def test_links_that_stay_in_the_folder(external, tmp_path_factory):
    (external.parent / "data").mkdir()
    (data := external.parent / "weights").symlink_to(data.rename(external.parent / "data" / "0"))
    (shortcut := tmp_path_factory.mktemp("elsewhere") / "shortcut").symlink_to(external.parent)
    np.testing.assert_array_equal(load(shortcut / external.name).weights, [WEIGHT])


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "beside the model"), (b"\0" * 99, "truncated"), (POINTER, "LFS")],
)
def test_external_data_that_is_missing_or_short(external, content, message):
    (data := external.parent / "weights").unlink()
    if content:
        data.write_bytes(content)
    with pytest.raises(TensorizeError, match=f"weights.*{message}"):
        load(external)


@pytest.mark.parametrize("pointer", [POINTER, b"/annex/objects/SHA256E-s8--00\n"])
def test_a_small_tensor_is_not_read_from_a_pointer(tmp_path, pointer):
    proto = model([node("Add", "X W")], {"X": [2]}, {"W": np.ones(2, "float32")})
    path = tmp_path / "model.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)
    (tmp_path / "weights").write_bytes(pointer)
    assert "git lfs pull" in refusal("check", path)


@pytest.mark.parametrize(
    "location",
    ["../weights", "a/../../weights", "{}/weights", "link", "up/weights", "down/../weights"],
)
@pytest.mark.parametrize("place", ["initializer", "constant"])
def test_external_data_outside_the_folder(external, location, place):
    proto, outer = onnx.load(external, load_external_data=False), external.parent
    proto.graph.initializer[0].external_data[0].value = location.format(outer)
    if place == "constant":
        proto.graph.node.append(node("Constant", "", "W", value=proto.graph.initializer.pop()))
    for folder in (inner := outer / "inner", inner / "a", outer / "other"):
        folder.mkdir()
    for name, to in {"link": "../weights", "up": "..", "down": "../other"}.items():
        (inner / name).symlink_to(to)
    (inner / "model.onnx").write_bytes(proto.SerializeToString())
    for command in ("check", "verify"):
        assert "outside the model's folder" in refusal(command, inner / "model.onnx")


def test_external_data_that_is_a_pipe(external):
    (data := external.parent / "weights").unlink()
    os.mkfifo(data)
    with pytest.raises(TensorizeError, match="no regular file"):
        load(external)


def test_a_model_in_memory_without_its_external_data(external):
    with pytest.raises(TensorizeError, match=r"'W'.*Pass the model's path"):
        load(onnx.load(external, load_external_data=False))


def test_a_tensor_with_too_little_data():
    proto = product()
    proto.graph.initializer[0].raw_data = b"\0" * 8
    with pytest.raises(TensorizeError, match="'W' does not fit"):
        load(proto)


def test_a_sparse_weight():
    proto = model([node("Add", "X W")], {"X": [10, 10]})
    values = onnx.numpy_helper.from_array(np.ones(10, "float32"), "W")
    places = onnx.numpy_helper.from_array(np.arange(10) * 11)
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [10, 10]))
    np.testing.assert_array_equal(load(proto).weights, [np.eye(10)])
