"""The fusions that ONNX Runtime's optimiser writes into any model, and its copies of operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tensorize.frontend.onnx.node import Unsupported, dtype_of
from tensorize.frontend.onnx.ops.body import Body, defined


def _activated(body: Body, name: str, numbers: Sequence[float], x: str) -> str:
    if name == "Clip":
        return body.add(name, x, *(np.array(n, dtype_of(body.value(0))) for n in numbers))
    if name not in (
        "Relu",
        "Tanh",
        "Sigmoid",
        "LeakyRelu",
        "HardSigmoid",
        "Elu",
        "Softplus",
        "Softsign",
    ):
        raise Unsupported(f"the activation {name} is not supported")
    return body.add(name, x, **dict(zip(("alpha", "beta"), numbers, strict=False)))


def _fused_conv(body: Body) -> str:
    name, numbers = body.attribute("activation", ""), body.attribute("activation_params", ())
    result = body.add("Conv", 0, 1, 2, **body.others())
    result = body.add("Add", result, 3) if body.has(3) else result
    return _activated(body, name, numbers, result) if name else result


def _fused_gemm(body: Body) -> str:
    name, given = body.attribute("activation", ""), body.node.attributes
    numbers = [body.attribute(x) for x in ("activation_alpha", "activation_beta") if x in given]
    result = body.add("Gemm", 0, 1, 2, **body.others())
    return _activated(body, name, numbers, result) if name else result


def _quick_gelu(body: Body) -> str:
    scaled = body.add("Mul", 0, np.array(body.attribute("alpha", 1.702), dtype_of(body.value(0))))
    return body.add("Mul", 0, body.add("Sigmoid", scaled))


def _root_mean_square(body: Body, x: int | str, scale: int, axis: int, epsilon: float) -> str:
    body.opset = 23
    return body.add(
        "RMSNormalization", x, scale, axis=axis, epsilon=body.attribute("epsilon", epsilon)
    )


def _simplified_layer_normalization(body: Body) -> Sequence[str]:
    body.attribute("stash_type", 1)  # the mean is in float32 or wider anyway
    return [_root_mean_square(body, 0, 1, body.attribute("axis", -1), 1e-5)]


def _skip_simplified_layer_normalization(body: Body) -> Sequence[str]:
    total = body.add("Add", body.add("Add", 0, 3) if body.has(3) else 0, 1)
    return _root_mean_square(body, total, 2, -1, 1e-12), "", "", total


def _as_standard(operator: str) -> Callable[[Body], str]:
    return lambda body: body.add(operator, *range(len(body)), **body.others())


OPERATORS = {
    "FusedConv": defined(_fused_conv),
    "FusedGemm": defined(_fused_gemm),
    "QuickGelu": defined(_quick_gelu),
    "SkipSimplifiedLayerNormalization": defined(_skip_simplified_layer_normalization),
    **{
        x: defined(_as_standard(x))
        for x in ("DequantizeLinear", "QuantizeLinear", "GatherND", "Trilu")
    },
}
# ONNX Runtime puts it in the standard's domain.
SIMPLIFIED_LAYER_NORMALIZATION = defined(_simplified_layer_normalization)
