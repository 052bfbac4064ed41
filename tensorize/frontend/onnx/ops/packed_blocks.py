"""DequantizePacked on data, for GGUF's blocks of 32. ONNX's reference decodes any constant."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from tvm import tirx

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import Expr, Node, Unsupported

_BLOCK = 32
_E2M1 = [0, 1, 2, 3, 4, 6, 8, 12]


class _Format(NamedTuple):
    """A block is a scale, an offset if any, the fifth bits if any, and the codes."""

    nbytes: int
    # What each code stands for.
    values: Sequence[int]
    has_offset: bool = False


_BYTES = np.arange(256).astype("int8").tolist()
_FORMATS = {
    "gguf:q4_0": _Format(18, range(-8, 8)),
    "gguf:q4_1": _Format(20, range(16), has_offset=True),
    "gguf:q5_0": _Format(22, range(-16, 16)),
    "gguf:q5_1": _Format(24, range(32), has_offset=True),
    "gguf:q8_0": _Format(34, _BYTES),
    "gguf:q8_1": _Format(36, _BYTES),
    "gguf:iq4_nl": _Format(
        18, [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
    ),
    "gguf:mxfp4": _Format(17, [*_E2M1, *(-x for x in _E2M1)]),
}


def dequantize_packed(node: Node) -> Expr:
    if (form := _FORMATS.get(name := node.attribute("format"))) is None:
        raise Unsupported(f"its bytes of {name} are known only at run time", "Make them constant")
    shape, end = node.attribute("shape"), form.nbytes
    blocks = math.prod(shape) // _BLOCK
    node.expect(0, (blocks * end,))

    def element(index: Sequence[Any], data: Any, values: Any, powers: Any) -> Any:
        block, at = index

        def byte(offset: Any) -> Any:
            return data(block * end + offset).astype("int64")

        def half(offset: int) -> Any:
            bits = (byte(offset) + byte(offset + 1) * 256).astype("uint16")
            return tirx.reinterpret("float16", bits).astype("float32")

        code = byte(end - 16 + at % 16) >> at // 16 * 4 & 15
        if len(form.values) == 32:
            code += (byte(end - 20 + at // 8) >> at % 8 & 1) * 16
        code = byte(end - _BLOCK + at) if len(form.values) == 256 else code
        scaled = values(code) * (powers(byte(0)) if name == "gguf:mxfp4" else half(0))
        return scaled + half(2) if form.has_offset else scaled

    tables = np.array(form.values, "float32"), np.ldexp(np.float32(1), np.arange(-128, 128))
    decoded = node.reshape(node.compute((blocks, _BLOCK), element, node.tensor(0), *tables), shape)
    code = node.attribute("output_dtype") or onnx.TensorProto.FLOAT
    return node.cast(decoded, onnx.helper.tensor_dtype_to_np_dtype(code).name)


OPERATORS = {"DequantizePacked": Operator(dequantize_packed, folds=lambda *_: True)}
