"""Nodes with attributes drawn at random, against ONNX Runtime and ONNX's reference.

Each peer has faults of its own, so agreeing with either is enough. Anything that ONNX Runtime runs
must be imported.
"""

import random

import numpy as np
import pytest
from support.onnx_graphs import (
    Fixed,
    assert_same,
    by_onnxruntime,
    by_reference,
    floats,
    ints,
    ours,
    single,
)


def window(draw, rank, dilated=True):
    kernel = [draw.randint(1, 3) for _ in range(rank)]
    attributes = {"kernel_shape": kernel, "strides": [draw.randint(1, 3) for _ in range(rank)]}
    if dilated and draw.random() < 0.5:
        attributes["dilations"] = [draw.randint(1, 2) for _ in range(rank)]
    if draw.random() < 0.35:
        attributes["auto_pad"] = draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        attributes["pads"] = [draw.randrange(k) for k in kernel * 2]
    return [draw.randint(5, 8) for _ in range(rank)], kernel, attributes


def convolution(draw):
    sizes, kernel, attributes = window(draw, draw.randint(1, 3))
    groups, depth, filters = (draw.randint(1, 3) for _ in range(3))
    shapes = (draw.randint(1, 2), groups * depth, *sizes), (groups * filters, depth, *kernel)
    return *shapes, {"group": groups, **attributes}


def maybe_fixed(draw, array):
    return Fixed(array) if draw.random() < 0.5 else array


def conv(draw):
    x, w, attributes = convolution(draw)
    bias = draw.choice([None, floats(w[0])])
    return single("Conv", floats(*x), maybe_fixed(draw, floats(*w)), bias, **attributes)


def conv_transpose(draw):
    x, w, attributes = convolution(draw)
    filters, strides = w[0], attributes["strides"]
    w = (x[1], filters // attributes["group"], *w[2:])
    if draw.random() < 0.5:
        attributes["output_padding"] = [draw.randrange(stride) for stride in strides]
    if draw.random() < 0.3:
        attributes.pop("pads", None)
        sizes = zip(x[2:], strides, strict=True)
        attributes["output_shape"] = [(n - 1) * s + draw.randint(0, 2) for n, s in sizes]
    bias = draw.choice([None, floats(filters)])
    return single("ConvTranspose", floats(*x), maybe_fixed(draw, floats(*w)), bias, **attributes)


def conv_integer(draw):
    x, w, attributes = convolution(draw)
    zeros = [draw.choice([None, maybe_fixed(draw, np.array(n, "uint8"))]) for n in (131, 77)]
    operands = ints(*x, dtype="uint8"), maybe_fixed(draw, ints(*w, dtype="uint8"))
    return single("ConvInteger", *operands, *zeros, **attributes)


def qlinear_conv(draw):
    x, w, attributes = convolution(draw)
    channels = draw.choice([(), w[:1]])
    scales = np.full(channels, 2**-7, "float32") * 2 ** (np.arange(w[0]) % 2 if channels else 0)
    return single(
        "QLinearConv",
        *(ints(*x, dtype="uint8"), Fixed(2**-5, "float32"), Fixed(120, "uint8")),
        *(Fixed(ints(*w)), Fixed(scales, "float32"), Fixed(np.full(channels, 3, "int8"))),
        *(Fixed(2**-4, "float32"), Fixed(100, "uint8"), Fixed(ints(w[0]), "int32")),
        **attributes,
    )


def product_shapes(draw):
    m, k, n = (draw.choice([1, 2, 5, 17]) for _ in range(3))
    a = draw.choice([(k,), (m, k), (2, m, k), (3, 1, m, k)])
    return a, draw.choice([(k,), (k, n), (2, k, n), (1, k, n)])


def matmul(draw):
    a, b = product_shapes(draw)
    dtype = draw.choice(["float32", "float16", "float64"])
    return single("MatMul", floats(*a, dtype=dtype), maybe_fixed(draw, floats(*b, dtype=dtype)))


def matmul_integer(draw):
    a, b = product_shapes(draw)
    left, right = draw.choice([("uint8", "uint8"), ("uint8", "int8"), ("int8", "int8")])
    columns = b[1:] if len(b) == 2 and draw.random() < 0.5 else (1,)
    zeros = np.array(77, left), ints(*columns, dtype=right)
    zeros = [draw.choice([None, maybe_fixed(draw, zero)]) for zero in zeros]
    operands = ints(*a, dtype=left), maybe_fixed(draw, ints(*b, dtype=right))
    return single("MatMulInteger", *operands, *zeros)


def gemm(draw):
    m, k, n = (draw.choice([1, 3, 17]) for _ in range(3))
    flip_a, flip_b = draw.randint(0, 1), draw.randint(0, 1)
    a, b = floats(*((k, m) if flip_a else (m, k))), floats(*((n, k) if flip_b else (k, n)))
    c = draw.choice([None, floats(), floats(n), floats(m, 1), floats(m, n)])
    scales = {"alpha": draw.choice([1.0, -0.5]), "beta": draw.choice([1.0, 0.0, 2.5])}
    return single("Gemm", a, maybe_fixed(draw, b), c, transA=flip_a, transB=flip_b, **scales)


def einsum(draw):
    extents = dict(zip("abCde", (2, 3, 4, 1, 5), strict=True))
    terms = [
        "".join(draw.choices("abCde", k=draw.randint(1, 3))) for _ in range(draw.randint(1, 4))
    ]
    used, lead = sorted(set("".join(terms))), draw.choice(["", "..."])
    output = "->" + lead + "".join(draw.sample(used, draw.randint(0, len(used))))
    equation = ",".join(lead + term for term in terms) + draw.choice([output, output, ""])
    shapes = [[draw.randint(1, 2)] * bool(lead) + [extents[x] for x in term] for term in terms]
    return single("Einsum", *(floats(*shape) + 1 for shape in shapes), equation=equation)


def pool(draw):
    operator = draw.choice(["MaxPool", "AveragePool", "LpPool"])
    sizes, _, attributes = window(draw, draw.randint(1, 3))
    if "auto_pad" not in attributes:
        attributes["ceil_mode"] = draw.randint(0, 1)
    elif attributes["auto_pad"] != "VALID":  # both peers go wrong on dilations and long strides
        attributes.pop("dilations", None)
        attributes["strides"] = list(map(min, attributes["strides"], attributes["kernel_shape"]))
    extra = {
        "MaxPool": {"outputs": draw.randint(1, 2), "storage_order": draw.randint(0, 1)},
        "AveragePool": {"count_include_pad": draw.randint(0, 1)},
        "LpPool": {"p": draw.randint(1, 3)},
    }
    return single(operator, floats(2, 2, *sizes), opset=22, **attributes, **extra[operator])


def resize(draw):
    x, mode = (
        floats(1, 2, draw.randint(2, 7), draw.randint(2, 7)),
        draw.choice(["nearest"] * 2 + ["linear", "cubic"]),
    )
    transformations = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"]
    transformations += ["align_corners", "asymmetric"]
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": draw.choice(transformations),
        "nearest_mode": draw.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
        "exclude_outside": int(mode == "cubic" and draw.random() < 0.5),
        "antialias": int(mode != "nearest" and draw.random() < 0.3),
    }
    if draw.random() < 0.5:
        sizes = [1, 2, draw.randint(1, 12), draw.randint(1, 12)]
        return single("Resize", x, None, None, sizes, **attributes)
    scales = [1, 1, *draw.choices([0.5, 0.6, 0.75, 1.5, 2, 3], k=2)]
    return single("Resize", x, None, Fixed(scales, "float32"), **attributes)


def early_resize(draw):
    operator, opset = draw.choice([("Upsample", 9), ("Resize", 10)])
    scales = [1, 1, *draw.choices([1.5, 2, 3] if opset == 9 else [0.5, 0.75], k=2)]
    mode = draw.choice(["nearest", "linear"])
    return single(operator, floats(1, 2, 5, 6), Fixed(scales, "float32"), mode=mode, opset=opset)


def grid_sample(draw):
    rank = draw.randint(2, 3)
    return single(
        "GridSample",
        floats(2, 2, *(4, 5, 3)[:rank]),
        floats(2, *(3, 4, 2)[:rank], rank) * draw.choice([1, 4]),
        mode=draw.choice(["nearest", "linear", "cubic"][: 5 - rank]),
        padding_mode=draw.choice(["zeros", "border", "reflection"]),
        align_corners=draw.randint(0, 1),
    )


def slice_(draw):
    axes = draw.sample([0, -2, 2], draw.randint(1, 3))
    bounds = [-(2**63), -9, -3, -1, 0, 1, 3, 9]
    starts, ends = (draw.choices([*bounds, *more], k=len(axes)) for more in ([2**63 - 1], [2**40]))
    steps = draw.choices([1, 2, -1, -2, 7], k=len(axes))
    return single("Slice", maybe_fixed(draw, floats(4, 5, 6)), starts, ends, axes, steps)


def pad(draw):
    mode = draw.choice(["constant", "reflect", "edge", "wrap"])
    pads = [draw.randint(-1, 2) if mode == "constant" else draw.randint(0, 6) for _ in range(4)]
    fill = draw.choice([None, maybe_fixed(draw, floats())])
    return single("Pad", floats(2, 4, 5), pads, fill, draw.choice([[0, 2], [-1, 1]]), mode=mode)


def reduction(draw):
    kind = draw.choice(
        ["Max", "Min", "Sum", "Mean", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
    )
    dtype = draw.choice(["float32", "float32", "int32"] if "Log" not in kind else ["float32"])
    x = (floats(2, 3, 4) * 2 + (3 if kind == "LogSum" else 0)).astype(dtype)
    axes, keep = draw.sample([0, 1, -1], draw.randint(0, 3)), draw.randint(0, 1)
    x = maybe_fixed(draw, x)
    if axes and draw.random() < 0.5:
        return single("Reduce" + kind, x, axes=axes, keepdims=keep, opset=11)
    flags = {"keepdims": keep, "noop_with_empty_axes": draw.randint(0, 1)}
    return single("Reduce" + kind, x, Fixed(axes, "int64"), **flags)


def along_an_axis(draw):
    x, axis, flag = (floats(3, 4, 5) * 3).round(), draw.randint(-3, 2), draw.randint(0, 1)
    opset = draw.choice([11, 13])
    return draw.choice(
        [
            single("Softmax", x, axis=axis, opset=opset),
            single("LogSoftmax", x, axis=axis, opset=opset),
            single("Hardmax", x, axis=axis, opset=opset),
            single("ArgMax", x, axis=axis, select_last_index=flag, keepdims=draw.randint(0, 1)),
            single("ArgMin", x, axis=axis, select_last_index=flag),
            single("TopK", x, [draw.randint(1, 3)], axis=axis, largest=flag, outputs=2),
            single("CumSum", x, Fixed(axis), exclusive=flag, reverse=draw.randint(0, 1)),
            single("LpNormalization", x, axis=axis, p=flag + 1),
            single(
                "LayerNormalization", x, floats(*x.shape[axis:]), axis=axis, outputs=1 + 2 * flag
            ),
            single("RMSNormalization", x, floats(*x.shape[axis:]), axis=axis, opset=23),
            single("Split", x, axis=axis, num_outputs=2, outputs=2),
            single("Flatten", x, axis=axis),
            single("Unsqueeze", maybe_fixed(draw, x), axes=[4, axis % 3], opset=11),
        ]
    )


def indexing(draw):
    x, axis = maybe_fixed(draw, floats(3, 4, 5)), draw.randint(-3, 2)
    at = (floats(2, 3, 3) * 3 - 0.5).round().astype("int64")
    tuples = at[..., : (depth := draw.randint(1, 2))].copy()
    reduction = draw.choice(["add", "mul", "max", "min"])
    return draw.choice(
        [
            single("Gather", x, maybe_fixed(draw, draw.choice([at, np.array(-2)])), axis=axis),
            single("GatherElements", x, maybe_fixed(draw, at.astype("int32")), axis=axis),
            single("GatherND", x, maybe_fixed(draw, tuples)),
            single("GatherND", x, tuples.swapaxes(0, 1).copy(), batch_dims=1),
            single("ScatterElements", x, at, floats(2, 3, 3), axis=axis, reduction=reduction),
            single("ScatterND", x, tuples, floats(2, 3, *(3, 4, 5)[depth:]), reduction=reduction),
            single("OneHot", at, Fixed(2), floats(2), axis=axis),
        ]
    )


def arithmetic(draw):
    dtype = draw.choice(["int8", "uint8", "int32", "int64", "float32", "float16", "float64"])
    a = (floats(3, 1, 4) * 100).astype("int64" if "int" in dtype else dtype).astype(dtype)
    b = np.array([[-7], [3]]).astype(dtype)
    operator = draw.choice(
        ["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Less", "Equal", "GreaterOrEqual"]
    )
    attributes = {"fmod": int("float" in dtype or draw.random() < 0.5)} if operator == "Mod" else {}
    return single(operator, maybe_fixed(draw, a), maybe_fixed(draw, b), **attributes)


def quantization(draw):
    dtype, x = draw.choice(["int8", "uint8", "int16"]), (floats(3, 6) * 400).round() / 2
    shape, attributes = draw.choice(
        [((), {}), ((3,), {"axis": 0}), ((6,), {"axis": -1}), ((3, 2), {"block_size": 4})]
    )
    scale = maybe_fixed(draw, np.asarray(2 ** floats(*shape).round()))
    zero = maybe_fixed(draw, np.asarray(floats(*shape) * 20 + 20).astype(dtype))
    return draw.choice(
        [
            single("QuantizeLinear", x, scale, zero, **attributes),
            single("DequantizeLinear", ints(3, 6, dtype=dtype), scale, zero, **attributes),
            single(
                "DynamicQuantizeLinear", x * draw.randint(0, 2) + draw.choice([0, 500]), outputs=3
            ),
        ]
    )


def recurrent(draw):
    operator, gates, outputs = draw.choice([("RNN", 1, 2), ("GRU", 3, 2), ("LSTM", 4, 3)])
    direction = draw.choice(["forward", "reverse", "bidirectional"])
    passes, rows = 1 + (direction == "bidirectional"), 4 * gates
    weights = [maybe_fixed(draw, floats(passes, rows, n)) for n in (5, 4)]
    bias = draw.choice([None, Fixed(floats(passes, 2 * rows))])
    states = [draw.choice([None, floats(passes, 2, 4) + n]) for n in range(outputs - 1)]
    attributes = {"direction": direction, "hidden_size": 4, "outputs": outputs}
    attributes |= {"linear_before_reset": draw.randint(0, 1)} if operator == "GRU" else {}
    return single(operator, floats(3, 2, 5), *weights, bias, None, *states, **attributes)


KINDS = [
    *(along_an_axis, arithmetic, conv, conv_integer, conv_transpose, early_resize, einsum, gemm),
    *(grid_sample, indexing, matmul, matmul_integer, pad, pool, qlinear_conv, quantization),
    *(recurrent, reduction, resize, slice_),
]


def disagreement(proto, inputs):
    """None if a peer agrees. Raises LookupError if neither can run the model."""
    complaints, results = [], None
    for peer in (by_onnxruntime, by_reference):
        try:
            expected = peer(proto, inputs)
        except Exception:
            continue
        try:
            results = results or ours(proto, inputs)
            return assert_same(results, expected)
        except Exception as error:
            complaints.append(f"{peer.__name__}: {' '.join(str(error).split())[:200]}")
    if not complaints:
        raise LookupError
    return complaints


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 80), marks=pytest.mark.slow)])
def test_drawn_nodes_agree_with_a_peer(kind, seeds):
    verdicts = {}
    for seed in seeds:
        try:
            verdicts[seed] = disagreement(*kind(random.Random(seed)))
        except LookupError:
            continue
    assert len(verdicts) >= len(seeds) / 2
    assert not {seed: verdict for seed, verdict in verdicts.items() if verdict}
