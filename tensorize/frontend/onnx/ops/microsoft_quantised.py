"""The quantised operators that ONNX Runtime's tools write, defined by standard ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import (
    Invalid,
    Node,
    Shape,
    Unsupported,
    checked_axis,
    dtype_of,
    shape_of,
)
from tensorize.frontend.onnx.ops.body import Body, defined
from tensorize.frontend.onnx.ops.microsoft_layers import embedded, packed_attention
from tensorize.frontend.onnx.ops.recurrent import recurrent
from tensorize.frontend.onnx.ops.window import slides
from tensorize.frontend.quantised import Quantised, narrowest
from tensorize.sizes.tir import to_expression

# What the sixteen codes of bitsandbytes stand for: FP4's, and the normal quantiles of NF4.
_FP4 = [x / 12 for x in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]
_FOUR_BIT_VALUES = [*_FP4, *(-x for x in _FP4)], _NF4
_ACCURACY_LEVELS = {2: "float16", 3: "bfloat16", 4: "int8"}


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
    x = node.compute((1, 1, *sizes), lambda _: to_expression(0))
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
    words = packed.astype(f"<u{8 // bits}")
    codes = words & 2**bits - 1
    for part in range(1, 8 // bits):
        codes |= (words >> part * bits & 2**bits - 1) << 8 * part
    return codes.view(np.uint8).reshape(rows, -1)[:, :count].T


def _matmul_n_bits(body: Body) -> str:
    k, n, block = (body.attribute(name) for name in ("K", "N", "block_size"))
    bits = body.attribute("bits", 4)
    allows = _ACCURACY_LEVELS.get(body.attribute("accuracy_level", 0))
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
    weight = Quantised(codes, narrowest(scales), zeros, (block, 1), scales.dtype, allows=allows)
    product = body.add("MatMul", 0, weight)
    return body.add("Add", product, 5) if body.has(5) else product


def _integer_product(body: Body, a: int | str, zeros: Sequence[int | str], scale: str) -> str:
    sums = body.add("Cast", body.add("MatMulInteger", a, 1, *zeros), to=onnx.TensorProto.FLOAT)
    return body.add("Mul", sums, scale)


def _matmul_integer_to_float(body: Body) -> str:
    product = _integer_product(body, 0, (4, 5), body.add("Mul", 2, 3))
    return body.add("Add", product, 6) if body.has(6) else product


def _dynamic_quantize_matmul(body: Body) -> str:
    codes, scale, zero = body.add_several(3, "DynamicQuantizeLinear", 0)
    product = _integer_product(body, codes, (zero, 3), body.add("Mul", scale, 2))
    return body.add("Add", product, 4) if body.has(4) else product


def _attention(body: Body) -> Sequence[str]:
    projected = _integer_product(body, 0, (6, 7), body.add("Mul", 3, 4))
    return packed_attention(body, projected, mask_at=5, past_at=8, bias_at=None)


def _embed_layer_normalization(body: Body) -> Sequence[str]:
    def real(codes: int | str, table: int) -> str:
        return body.add("DequantizeLinear", codes, table + 6, table + 11)

    total, lengths = embedded(
        body, lambda table, at: real(body.add("Gather", table, at), table), None
    )
    epsilon = body.attribute("epsilon", 1e-12)
    return body.add("LayerNormalization", total, real(5, 5), real(6, 6), epsilon=epsilon), lengths


def _matmul_bnb4(body: Body) -> str:
    """A byte's high half comes first. Blocks run through all the rows as one."""
    k, n, block, kind = (body.attribute(x) for x in ("K", "N", "block_size", "quant_type"))
    body.attribute("training_mode", 0)
    packed, largest = body.constant(1).reshape(-1), body.constant(2).reshape(-1)
    if min(k, n, block) < 1 or kind not in (0, 1) or packed.dtype != np.uint8:
        raise Invalid("it needs codes in bytes, a positive K, N and block_size, and FP4 or NF4")
    if (packed.size, largest.size) != (-(-k * n // 2), -(-k * n // block)):
        raise Invalid(f"its codes and its scales do not make a matrix of {n} by {k}")
    codes = np.stack([packed >> 4, packed & 15], 1).reshape(-1)[: k * n]
    values = np.array(_FOUR_BIT_VALUES[kind], largest.dtype)[codes] * largest.repeat(block)[: k * n]
    weight = values.reshape(n, k)
    return body.add("MatMul", 0, weight.T if body.attribute("transB", 1) else weight)


def _gather_block_quantized(body: Body) -> str:
    """Only the rows that are read become floats."""
    data, scales, bits = body.constant(0), body.constant(2), body.attribute("bits", 4)
    along, axis = (
        body.attribute(f"{name}_axis", usual) for name, usual in (("gather", 0), ("quantize", 1))
    )
    along, axis = checked_axis(along, data.ndim), checked_axis(axis, data.ndim)
    block, zeros = body.attribute("block_size", 128), body.constant(3) if body.has(3) else None
    if data.dtype == np.uint8:  # several codes to a byte, along the last axis
        data = _unpacked_rows(data, bits, data.shape[-1] * 8 // bits)
        usual = np.full(scales.shape, 2 ** (bits - 1), np.uint8)
        zeros = usual if zeros is None else _unpacked_rows(zeros, bits, scales.shape[-1])
    zeros = np.zeros(scales.shape) if zeros is None else zeros
    held = "uint8" if data.dtype.name.startswith("u") else "int8"
    group = tuple(block if d == axis else 1 for d in range(data.ndim))
    due = (
        tuple(-(-n // size) for n, size in zip(data.shape, group, strict=True)) if block > 0 else ()
    )
    if not scales.shape == zeros.shape == due:
        raise Invalid(f"its scales and zero points should have the shape {list(due)}")
    codes, zeros = data.astype(held, copy=False), zeros.astype(held)
    table = Quantised(codes, narrowest(scales), zeros, group, scales.dtype)
    return body.add("Gather", table, 1, axis=along)


def _unpacked_rows(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    rows = packed.size // packed.shape[-1]
    return _unpacked(packed, bits, rows, count).T.reshape(*packed.shape[:-1], count)


def _where(body: Body) -> str:
    return body.quantised(body.add("Where", 0, body.real(1), body.real(4)), 7, 1)


OPERATORS = {
    # It quantises the input once, and the hidden tensor at each step.
    "DynamicQuantizeLSTM": Operator(lambda node: recurrent(node, "LSTM")),
    "DynamicQuantizeMatMul": defined(_dynamic_quantize_matmul),
    "GatherBlockQuantized": defined(_gather_block_quantized),
    "MatMulBnb4": defined(_matmul_bnb4),
    "MatMulIntegerToFloat": defined(_matmul_integer_to_float),
    "QAttention": defined(_attention),
    "QEmbedLayerNormalization": defined(_embed_layer_normalization),
    "QLinearWhere": defined(_where),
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
