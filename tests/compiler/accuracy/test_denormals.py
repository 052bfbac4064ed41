import numpy as np
import pytest
from support.onnx_graphs import Fixed, single
from support.small_models import small_integers

import tensorize

FLUSHING = ["x86:znver4", "x86:sapphirerapids", "aarch64:neoverse-v1", "aarch64:sme", "rocm:gfx90a"]
TINY = 2.0**-131


def halves(x):
    return x.astype("bfloat16")


@pytest.mark.parametrize("target", FLUSHING)
@pytest.mark.parametrize("place", ["a", "b", "weights", "result"])
def test_a_product_of_bfloat16_keeps_them(place, target):
    a, b = small_integers((20, 64), "float64"), small_integers((64, 32), "float64", 1)
    if place == "a":
        a[3], b = a[3] * TINY, b * 2.0**40
    elif place == "result":
        a[3], b = a[3] * 2.0**-96, b * 2.0**-35
    else:
        a, b[:, 5] = a * 2.0**40, b[:, 5] * TINY
    proto, inputs = single("MatMul", halves(a), halves(b) if place == "b" else Fixed(halves(b)))
    (block,) = tensorize.check(proto, target).blocks
    assert ("bf16" in (block.instruction or "")) == (place != "weights")
    got = tensorize.compile(proto, target).run(inputs)["y0"]
    np.testing.assert_array_equal(got.astype("float64"), halves(a @ b).astype("float64"))


def test_a_convolution_keeps_them():
    x, w = small_integers((1, 16, 6, 6), "float64"), small_integers((16, 16, 3, 3), "float64", 1)
    wanted = tensorize.compile(*single("Conv", x, Fixed(w), pads=[1] * 4)[:1]).run({"x0": x})["y0"]
    proto, inputs = single("Conv", halves(x * TINY), Fixed(halves(w)), pads=[1] * 4, opset=22)
    got = tensorize.compile(proto, "x86:znver4").run(inputs)["y0"]
    np.testing.assert_array_equal(got.astype("float64"), halves(wanted * TINY).astype("float64"))
