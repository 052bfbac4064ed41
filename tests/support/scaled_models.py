"""Products of block-scaled operands, as ONNX models."""

import ml_dtypes  # noqa: F401
import numpy as np
from onnx import TensorProto
from support.onnx_graphs import model, node

FLOAT4, E4M3, E5M2, E8M0 = "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"
FORMATS = {"mxfp8": (E4M3, E8M0, 32), "mxfp4": (FLOAT4, E8M0, 32), "nvfp4": (FLOAT4, E4M3, 16)}


def drawn(rows, k, form, seed):
    """Codes and scales as [row, k], and their values."""
    (codes, scales, block), random = FORMATS.get(form, form), np.random.default_rng(seed)
    values = random.normal(0, 2, (rows, k)).clip(-6, 6).astype(codes)
    sizes = 2.0 ** random.uniform(-3, 3, (rows, -(-k // block)))
    sizes = (sizes * random.choice([-1, 1], sizes.shape) if scales == E4M3 else sizes).astype(
        scales
    )
    return values, sizes, values.astype("float64") * sizes.astype("float64").repeat(block, 1)[:, :k]


def product(m, n, k, form, other=None, constant=True):
    """The model, its inputs, the exact product, and the sum of its terms' sizes."""
    forms = {"A": form, "B": other or form}
    (a, a_scales, left), (b, b_scales, right) = drawn(m, k, form, 0), drawn(n, k, forms["B"], 1)
    weights = {"B": b.T.copy(), "B_scales": b_scales.T.copy()}
    inputs, nodes = {"A": a, "A_scales": a_scales} | ({} if constant else weights), []
    for axis, name in (1, "A"), (0, "B"):
        _, scales, block = FORMATS.get(forms[name], forms[name])
        wide = f"{name}_scales"
        if scales == E4M3:
            nodes.append(node("Cast", wide, wide := f"{name}_wide", to=TensorProto.FLOAT))
        options = {"axis": axis, "block_size": block, "output_dtype": TensorProto.FLOAT}
        nodes.append(node("DequantizeLinear", f"{name} {wide}", f"{name}_real", **options))
    nodes.append(node("MatMul", "A_real B_real"))
    proto = model(nodes, inputs, weights if constant else {}, opset=24)
    return proto, inputs, left @ right.T, np.abs(left) @ np.abs(right).T
