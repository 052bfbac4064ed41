import numpy as np
import pytest
from support.onnx_graphs import Fixed, floats, single

import tensorize
from tensorize.runtime.model import artifact_of

CHIPS = [
    "a100",
    "h100",
    "b200",
    "gfx942",
    "gfx1100",
    "intel:pvc",
    "x86:sapphirerapids",
    "aarch64:sme",
]


def split(proto, inputs, chip):
    compiled = tensorize.compile(proto, chip, precision="split")
    assert any(".bf16." in x for x in artifact_of(compiled).plan.instructions)
    return compiled.run(inputs)["y0"]


def float32s_own(a, b):
    """One rounded addition for each term."""
    total = np.zeros((len(a), b.shape[1]), "float32")
    for column, row in zip(a.T.astype("float64"), b.astype("float64"), strict=True):
        total = (total + np.outer(column, row)).astype("float32")
    return total


def error(result, a, b):
    a, b = a.astype("float64"), b.astype("float64")
    return np.sqrt(np.mean(((result - a @ b) / (np.abs(a) @ np.abs(b))) ** 2))


@pytest.mark.parametrize("chip", CHIPS)
def test_it_is_within_twice_float32s_error_over_the_whole_range(chip):
    """Positive terms, which show a unit that rounds its sums down."""
    a, b = np.abs(floats(70, 1030)), np.abs(floats(1030, 50))
    proto, _ = single("MatMul", a, b)
    compiled = tensorize.compile(proto, chip, precision="split")
    assert any(".bf16." in x for x in artifact_of(compiled).plan.instructions)
    for left, right in (1, 1), (3.4e38, 1e-4), (1e-37, 1e30), (1e-40, 1e37), (1e-18, 1e-18):
        x, y = a * np.float32(left), b * np.float32(right)
        result = compiled.run({"x0": x, "x1": y})["y0"]
        assert error(result, x, y) <= 2 * error(float32s_own(x, y), x, y), (left, right)


@pytest.mark.parametrize("chip", ["a100", "x86:sapphirerapids"])
def test_nans_and_infinities_end_where_float32_puts_them(chip):
    a, b = floats(40, 72), floats(72, 48).astype("bfloat16").astype("float32")
    a[1, 2], a[7, 70], a[9, 0] = np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(split(*single("MatMul", a, Fixed(b)), chip), a @ b, atol=1e-5)


@pytest.mark.parametrize("chip", ["h100", "gfx942", "x86:sapphirerapids"])
def test_a_padded_convolution(chip):
    proto, inputs = single("Conv", floats(2, 24, 15, 14), Fixed(floats(40, 24, 5, 5)), pads=[2] * 4)
    expected = tensorize.compile(proto).run(inputs)["y0"]
    np.testing.assert_allclose(split(proto, inputs, chip), expected, atol=2e-5)


@pytest.mark.parametrize("chip", ["a100", "x86:sapphirerapids"])
def test_check_offers_it_only_where_it_is_estimated_to_win(chip):
    def offered(m, n, k):
        report = tensorize.check("ik,kj->ij", chip, sizes={"i": m, "j": n, "k": k})
        is_listed = "--precision split" in [x.fix for x in report.changes]
        assert is_listed == ("no cost in accuracy" in report.blocks[0].reason.message)
        return is_listed

    assert offered(2048, 2048, 2048) and not offered(16, 4096, 4096)
    sizes = dict.fromkeys("ijk", 256)
    (block,) = tensorize.check("ik,kj->ij", chip, sizes=sizes, precision="split").blocks
    assert (block.status, block.macs, block.issued_macs) == ("matched", 256**3, 6 * 256**3)
