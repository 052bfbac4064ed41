import numpy as np
import pytest

from tensorize.measure.inputs import from_carriers, made_up_inputs
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import TensorizeError


def make(*specs):
    return made_up_inputs(specs)


@pytest.mark.parametrize("dtype", ["bool", "int4", "uint8", "int64", "bfloat16", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)])
def test_any_type_and_shape_is_seeded(dtype, shape):
    first, again = (make(TensorSpec("x", shape, dtype))["x"] for _ in range(2))
    assert (first.shape, first.dtype.name) == (shape, dtype)
    assert np.array_equal(first, again)
    assert first.size < 2 or len(set(first.ravel().tolist())) > 1


def test_inputs_differ_from_each_other():
    inputs = make(TensorSpec("A", (8,), "float32"), TensorSpec("B", (8,), "float32"))
    assert not np.array_equal(inputs["A"], inputs["B"])


def test_indices_divisors_masks_and_bytes():
    inputs = make(
        TensorSpec("ids", (999,), "int64", index_limit=3),
        TensorSpec("rows", (999,), "int8", index_limit=2),
        TensorSpec("bytes", (9999,), "int8"),
        TensorSpec("attention_mask", (2, 16), "int64"),
    )
    assert (set(inputs["ids"]), set(inputs["rows"])) == ({0, 1, 2}, {0, 1})
    assert inputs["bytes"].all()
    assert (inputs["bytes"].min(), inputs["bytes"].max()) == (-128, 127)
    assert inputs["attention_mask"].tolist() == [[1] * 14 + [0] * 2] * 2


def test_carriers_are_converted_and_checked():
    specs = [TensorSpec("x", (1,), "bfloat16"), TensorSpec("q", (1,), "int4")]
    converted = from_carriers({"x": np.float32([1.5]), "q": np.int8([-8])}, specs)
    assert [(x.dtype.name, float(x[0])) for x in converted.values()] == [
        ("bfloat16", 1.5),
        ("int4", -8),
    ]
    with pytest.raises(TensorizeError, match="outside int4"):
        from_carriers({"q": np.int8([8])}, specs)
    with pytest.raises(TensorizeError, match="as float32"):
        from_carriers({"x": np.int64([8])}, specs)
