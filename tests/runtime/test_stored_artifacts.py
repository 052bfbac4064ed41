"""Artifacts that earlier releases wrote. Never make these files again: add new ones.

Each is `relu(table[ids] @ weight)`, with the table and the weight below.
"""

from pathlib import Path

import numpy as np
import pytest

import tensorize

TABLE = (np.arange(320).reshape(10, 32) % 7 - 3).astype("float32")
WEIGHT = (np.arange(32 * 24).reshape(32, 24) % 5 - 2).astype("float32")


@pytest.mark.parametrize("emulate", [False, True])
@pytest.mark.parametrize(
    "name", ["v1-avx2.tzm", "v1-sm_80.tzm", "v1-sme2.tzm", "v1-gfx942.tzm", "v1-gfx1100.tzm"]
)
def test_it_still_runs(name, emulate):
    model = tensorize.load(Path(__file__).with_name("stored") / name, emulate=emulate)
    ids = np.arange(20) % 10
    np.testing.assert_array_equal(
        model.run({"ids": ids})["out"], np.maximum(TABLE[ids] @ WEIGHT, 0)
    )
    with pytest.raises(tensorize.TensorizeError, match="index 10"):
        model.run({"ids": ids + 1})
