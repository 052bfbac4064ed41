"""Several models in one artifact, and weights that are mapped from it."""

import os
import shutil

import numpy as np
import psutil
import pytest
from support.command_line import refusal, run_json
from support.variable_models import Script

import tensorize
from tensorize import TensorizeError
from tensorize.runtime.archive import LEAST_MAPPED_BYTES

TABLE = np.arange(LEAST_MAPPED_BYTES // 4, dtype="float32").reshape(-1, 64)
IDS = {"ids": np.array([3, 60_000])}


def lookup(operator):
    s = Script(ids=["count"])
    return tensorize.compile(s.model(getattr(s, operator)(s.Gather(TABLE, "ids"))))


def result(model):
    return next(iter(model.run(IDS).values()))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("entries") / "both.tzm"
    tensorize.save({"as is": lookup("Abs"), "negated": lookup("Neg")}, path)
    return path


def test_entries_share_their_weights(saved):
    assert saved.stat().st_size < 1.1 * TABLE.nbytes
    for entry, sign in (None, 1), ("as is", 1), ("negated", -1):
        got = result(tensorize.load(saved, entry=entry))
        np.testing.assert_array_equal(got, sign * TABLE[IDS["ids"]])
    assert run_json("run", saved, "--entry", "negated")["evidence"] == "hardware"


def test_a_wrong_name_or_no_models(saved, tmp_path):
    assert "as is, negated" in " ".join(refusal("run", saved, "--entry", "negate").split())
    for models in {}, [tensorize.load(saved)], {"a": saved}:
        with pytest.raises(TensorizeError, match="models by name"):
            tensorize.save(models, tmp_path / "none.tzm")


def test_a_mapped_file_may_be_replaced_or_deleted(saved, tmp_path):
    model = tensorize.load(path := shutil.copy(saved, tmp_path / "m.tzm"))
    assert str(path) in [x.path for x in psutil.Process().memory_maps()]
    tensorize.load(path, entry="negated").save(path)
    np.testing.assert_array_equal(result(tensorize.load(path)), -result(model))
    os.remove(path)
    np.testing.assert_array_equal(result(model), TABLE[IDS["ids"]])


def test_a_mapped_file_that_is_written_over_gives_an_error(saved, tmp_path):
    model = tensorize.load(path := shutil.copy(saved, tmp_path / "m.tzm"))
    path.write_bytes(b"")
    for use in lambda: result(model), lambda: model.save(tmp_path / "other.tzm"):
        with pytest.raises(TensorizeError, match="written to since it was loaded"):
            use()


def test_damaged_weights_are_not_mapped(saved, tmp_path):
    damaged = bytearray(saved.read_bytes())
    damaged[1 << 20] ^= 1
    (tmp_path / "m.tzm").write_bytes(damaged)
    with pytest.raises(TensorizeError, match="damaged"):
        tensorize.load(tmp_path / "m.tzm")
