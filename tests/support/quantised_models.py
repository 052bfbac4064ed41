"""Products with quantised weights, whose answers are exact in float16."""

import ml_dtypes
import numpy as np
from support.onnx_graphs import model, node
from support.small_models import small_integers

GROUP = 32


def codes(dtype, *shape):
    limits = (
        (-8, 8) if "float" in dtype else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
    )
    return np.random.default_rng(shape).integers(*limits, shape, endpoint=True).astype(dtype)


def scales(*shape, dtype="float32"):
    return (2.0 ** np.random.default_rng(shape).integers(-2, 2, shape)).astype(dtype)


class Weights:
    """A matrix of k by n, with a scale and a zero point for each group along k."""

    def __init__(self, dtype, k, n):
        groups = -(-k // GROUP)
        self.codes, self.scales = codes(dtype, k, n), scales(groups, n)
        self.zeros = codes(dtype, groups, n) if "int" in dtype else np.zeros((groups, n), dtype)
        tables = self.scales, self.zeros
        scale, zero = (x.astype("float64").repeat(GROUP, 0)[:k] for x in tables)
        self.real = (self.codes.astype("float64") - zero) * scale

    def node(self, name):
        parts = f"{name}_codes {name}_scales {name}_zeros"
        return node("DequantizeLinear", parts, name, axis=0, block_size=GROUP)

    def constants(self, name):
        return {f"{name}_{x}": getattr(self, x) for x in ("codes", "scales", "zeros")}


def product(weights, rows):
    """The model, and its inputs."""
    inputs = {"A": small_integers((rows, len(weights.codes)))}
    return model([weights.node("W"), node("MatMul", "A W")], inputs, weights.constants("W")), inputs
