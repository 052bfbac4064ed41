"""Run many small cases as one model, since vendors' compilers and emulators start slowly."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from support.small_models import POISON, relax_model
from tvm import relax

import tensorize

# One chip of each family, and its matrix instructions.
FAMILIES = {
    "x86:sapphirerapids": "amx",
    "cuda:sm_80": "mma",
    "rocm:gfx942": "mfma",
    "intel:pvc": "dpas",
    "aarch64:sme": "sme",
}
# Chips whose instructions are of another kind.
MORE_CHIPS = {
    "x86:znver4": "avx512",
    "rocm:gfx1100": "rdna-wmma",
    "intel:dg2": "dpas",
    "aarch64:neoverse-v1": "neon",
}


@dataclass
class Case:
    name: str
    # From a Relax builder and a variable for each input, to the result.
    body: Callable
    inputs: list[np.ndarray]
    expected: np.ndarray

    def blocks(self, target, **options):
        inputs = {f"x{at}": x for at, x in enumerate(self.inputs)}
        return tensorize.check(relax_model(self.body, inputs), target, **options).blocks


def run_poisoned(model, inputs):
    """Outputs start as garbage, so that an element left unwritten shows."""
    outputs = [np.empty(spec.shape, spec.dtype) for spec in model.outputs]
    for output in outputs:
        output.reshape(-1).view(np.uint8)[:] = POISON
    model._executor.run([np.ascontiguousarray(inputs[x.name]) for x in model.inputs], outputs)
    return outputs


def assert_exact(cases, target, **options):
    inputs = {f"x{n}_{at}": x for n, case in enumerate(cases) for at, x in enumerate(case.inputs)}

    def body(builder, *variables):
        given = iter(variables)
        results = (case.body(builder, *(next(given) for _ in case.inputs)) for case in cases)
        return relax.Tuple([builder.emit(result) for result in results])

    model = tensorize.compile(relax_model(body, inputs), target, **options)
    for case, got in zip(cases, run_poisoned(model, inputs), strict=True):
        np.testing.assert_array_equal(got.astype("float64"), case.expected, case.name)
