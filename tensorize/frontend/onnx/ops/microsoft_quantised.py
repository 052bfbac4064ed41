"""The quantised operators that ONNX Runtime's tools write, defined by standard ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from tensorize.frontend.onnx.node import Invalid, Node, Shape, Unsupported, dtype_of, shape_of
from tensorize.frontend.onnx.ops.body import Body, defined
from tensorize.frontend.onnx.ops.window import slides
from tensorize.frontend.quantised import Quantised


def _unary(operator: str) -> Callable[[Body], str]:
    return lambda body: body.quantised(body.add(operator, body.real(0), **body.others()), 3, 0)


def _binary(operator: str) -> Callable[[Body], str]:
    return lambda body: body.quantised(body.add(operator, body.real(0), body.real(3)), 6, 0)


def _pool(operator: str) -> Callable[[Body], str]:
    def define(body: Body) -> str:
        x, shape = body.real(0), shape_of(body.value(0))
        is_last, spatial = body.attribute("channels_last", 0), range(2, len(shape))
        if is_last:
            x = body.add("Transpose", x, perm=[0, len(shape) - 1, *(at - 1 for at in spatial)])
        attributes = body.others()
        if attributes.get("ceil_mode") and attributes.get("count_include_pad"):
            attributes |= _overhang_counted(body.node, shape[1:-1] if is_last else shape[2:])
        x = body.add(operator, x, **attributes)
        x = body.add("Transpose", x, perm=[0, *spatial, 1]) if is_last else x
        return body.quantised(x, 3, 0)

    return define


def _overhang_counted(node: Node, sizes: Shape) -> dict[str, Any]:
    """ONNX Runtime divides by the whole kernel, even where that reaches beyond the padding."""
    x = np.broadcast_to(0, (1, 1, *map(int, sizes)))
    window = slides(replace(node, inputs=[x]), node.attribute("kernel_shape", ()))
    pads = [*(slide.before for slide in window), *(slide.overhang for slide in window)]
    return {"auto_pad": "NOTSET", "ceil_mode": 0, "pads": pads}


def _concat(body: Body) -> str:
    parts = [body.real(at) for at in range(2, len(body), 3)]
    return body.quantised(body.add("Concat", *parts, axis=body.attribute("axis")), 0, 2)


def _softmax(body: Body) -> str:
    rank, axis = len(shape_of(body.value(0))), body.attribute("axis", -1)
    if body.attribute("opset") >= 13 or axis in (-1, rank - 1):
        return body.quantised(body.add("Softmax", body.real(0), axis=axis), 3, 0)
    rows = body.add("Softmax", body.add("Flatten", body.real(0), axis=axis), axis=-1)
    return body.quantised(body.add("Reshape", rows, body.add("Shape", 0)), 3, 0)


def _gemm(body: Body) -> str:
    alpha, turn_a, turn_b = (
        body.attribute("alpha", 1.0),
        body.attribute("transA", 0),
        body.attribute("transB", 0),
    )
    operands = [body.real(0), body.real(3, axis=0 if turn_b else 1)]
    if body.has(6):
        bias = body.add("Cast", 6, to=onnx.TensorProto.FLOAT)
        operands.append(body.add("Mul", bias, body.add("Mul", 1, 4)))
    result = body.add("Gemm", *operands, alpha=alpha, beta=alpha, transA=turn_a, transB=turn_b)
    if body.has(8):
        return body.quantised(result, 7, 0)
    return body.add("Div", result, 7) if body.has(7) else result  # it stays a float


def _unpacked(packed: np.ndarray, bits: int, rows: int, count: int) -> np.ndarray:
    """The first `count` codes of each row, as columns. A byte's lowest bits come first."""
    if packed.dtype != np.uint8 or packed.size != rows * -(-count * bits // 8):
        raise Invalid(f"it should have {rows} rows of {count} codes of {bits} bits, in bytes")
    parts = [packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, axis=-1).reshape(rows, -1)[:, :count].T


def _matmul_n_bits(body: Body) -> str:
    k, n, block = (body.attribute(name) for name in ("K", "N", "block_size"))
    bits = body.attribute("bits", 4)
    body.attribute("accuracy_level", 0)  # it only permits a less accurate product
    if bits not in (2, 4, 8) or body.has(4):
        raise Unsupported("it has a g_idx" if body.has(4) else f"its codes have {bits} bits")
    if min(k, n, block) < 1:
        raise Invalid("K, N and block_size should be positive")
    blocks = -(-k // block)

    def by_block(index: int) -> np.ndarray:
        if body.constant(index).size != n * blocks:
            raise Invalid(f"its input number {index} should have {n * blocks} values")
        return body.constant(index).reshape(n, blocks).T

    codes, scales = _unpacked(body.constant(1), bits, n, blocks * block)[:k], by_block(2)
    if not body.has(3):
        zeros = np.array(2 ** (bits - 1), np.uint8)
    elif dtype_of(body.value(3)) == "uint8":
        zeros = _unpacked(body.constant(3), bits, n, blocks)
    else:  # they need not be whole numbers
        zeros = by_block(3)
    weight = Quantised(codes, scales, zeros, group=(block, 1), dtype=scales.dtype)
    product = body.add("MatMul", 0, weight)
    return body.add("Add", product, 5) if body.has(5) else product


OPERATORS = {
    "MatMulNBits": defined(_matmul_n_bits),
    "QGemm": defined(_gemm),
    "QLinearAdd": defined(_binary("Add")),
    "QLinearAveragePool": defined(_pool("AveragePool")),
    "QLinearConcat": defined(_concat),
    "QLinearGlobalAveragePool": defined(_pool("GlobalAveragePool")),
    "QLinearLeakyRelu": defined(_unary("LeakyRelu")),
    "QLinearMul": defined(_binary("Mul")),
    "QLinearSigmoid": defined(_unary("Sigmoid")),
    "QLinearSoftmax": defined(_softmax),
}
