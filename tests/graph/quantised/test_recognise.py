"""A Relax program that spells out a dequantisation gets the kernels of a quantised model."""

import numpy as np
import pytest
from support.quantised_models import codes, scales
from support.small_models import relax_model, small_integers
from tvm import relax

import tensorize

CODES, ZEROS, SCALES = codes("int8", 8, 32, 256), codes("int8", 8, 1, 256), scales(8, 1, 256)


def wide(x):
    return x.astype("float32")


@pytest.mark.parametrize(
    ("formula", "is_narrow"),
    [
        (lambda c, z, s: wide(c) * s, True),
        (lambda c, z, s: s * (wide(c) - wide(z)), True),
        (lambda c, z, s: wide(wide(z).astype("int32") + c.astype("int32")) * s, True),
        (lambda c, z, s: wide(c) * s + wide(z), True),
        (lambda c, z, s: wide(c) * s - wide(z) * s, True),
        (lambda c, z, s: wide((wide(c) + s * s * s * s).astype("float16")) * s, False),  # it rounds
        (lambda c, z, s: (wide(z) - wide(c)) * s, False),
        (lambda c, z, s: wide(c) * wide(c), False),
    ],
)
def test_a_formula_stays_narrow_if_the_record_gives_its_values(formula, is_narrow):
    def body(builder, a):
        weights = formula(*map(relax.const, (CODES, ZEROS, SCALES)))
        return relax.op.matmul(a, relax.op.reshape(weights, (256, 256)))

    a = small_integers((2, 256))
    compiled = tensorize.compile(relax_model(body, {"a": a}))
    assert (compiled._artifact.weights.size < 1.5 * CODES.size) == is_narrow
    (result,) = compiled.run({"a": a}).values()
    np.testing.assert_array_equal(result, a @ formula(CODES, ZEROS, SCALES).reshape(256, 256))
