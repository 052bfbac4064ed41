import numpy as np
import pytest
from small_models import run, small_integers
from tvm.relax import op

from tensorize.kernels.cpu import functions

INPUTS = {"x": small_integers(64), "y": small_integers(64, seed=1)}


def truths(_, x, y):
    """Rounding to bfloat16 names its argument."""
    return op.astype(op.astype(op.less(x, y), "float32") * x, "bfloat16")


def test_a_comparison_can_be_part_of_a_named_value(monkeypatch):
    np.testing.assert_array_equal(run(truths, INPUTS), (INPUTS["x"] < INPUTS["y"]) * INPUTS["x"])
    monkeypatch.setattr(functions, "with_safe_lets", lambda value: value)
    with pytest.raises(ValueError, match="IntImm can only take scalar"):
        run(truths, INPUTS)
