"""Nodes of com.microsoft, with attributes, optional inputs and shapes drawn at random."""

import numpy as np
from onnx import helper
from support.onnx_graphs import Fixed, single


def microsoft(operator, *operands, outputs="y0", **attributes):
    """Attributes that are None are left out."""
    proto, inputs = single(operator, *operands)
    (only,) = proto.graph.node
    only.attribute.extend(helper.make_attribute(*x) for x in attributes.items() if x[1] is not None)
    only.domain, only.output[:] = "com.microsoft", [x.strip("-") for x in outputs.split()]
    proto.opset_import.add(domain=only.domain, version=1)
    for name in filter(None, only.output[1:]):
        proto.graph.output.add(name=name)
    return proto, inputs


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def one(self, *choices):
        return choices[self.random.integers(len(choices))]

    def size(self, low=1, high=5):
        return int(self.random.integers(low, high + 1))

    def shape(self, least=1, most=4):
        return [self.size() for _ in range(self.size(least, most))]

    def floats(self, *shape):
        return self.random.uniform(-2, 2, shape).astype("float32")

    def whole(self, low, high, *shape, dtype="int32"):
        return np.asarray(self.random.integers(low, high, shape, dtype, endpoint=True))

    def codes(self, dtype, *shape):
        return self.whole(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)

    def weight(self, array):
        return self.one(np.asarray(array), Fixed(array))

    def maybe(self, value):
        return self.one(None, value)

    def broadcast(self, shape):
        return [self.one(1, n, n) for n in shape[self.size(0, len(shape)) :]]

    def scale(self, *shape):
        return self.weight(self.random.uniform(0.01, 0.05, shape).astype("float32"))

    def steps(self, dtype, optional=True):
        """A scale and a zero point."""
        shape = self.one(*[()] * 9, (1,))
        zero = self.weight(self.codes(dtype, *shape) // 4)
        return self.scale(*shape), self.one(None, *[zero] * 15) if optional else zero


def _attending(draw, batch, heads, queries, keys):
    """A mask, an attention bias, and attributes."""
    lengths = draw.whole(0, keys + 1, batch)
    shape = draw.one((batch, keys), (batch, keys), (batch, queries, keys), (batch, 1), (1, 1))
    flags = draw.whole(draw.one(0, 0, -1), draw.one(1, 1, 2), *shape)
    spans = np.concatenate([lengths, draw.whole(0, 2, batch)])
    packed = np.concatenate([lengths, draw.whole(0, keys, 2 * batch + 2)])
    mask = draw.one(None, None, flags, flags, flags, flags, lengths, spans, packed)
    bias = draw.floats(draw.one(1, batch), draw.one(1, heads), queries, keys)
    return (
        mask,
        draw.one(None, None, bias),
        {
            "num_heads": heads,
            "unidirectional": draw.one(None, 0, 1, 1, 2),
            "scale": draw.one(None, 0.0, 0.3),
            "mask_filter_value": draw.one(None, None, -3.0, -1e9, -np.inf),
        },
    )


def attention(draw):
    batch, heads, length, size, width = draw.size(1, 3), draw.size(1, 3), *draw.shape(3, 3)
    past = draw.one(None, None, 0, 3)
    widths = draw.maybe([heads * size, heads * size, heads * draw.one(size, 2)])
    columns = sum(widths or [3 * heads * size])
    mask, bias, attributes = _attending(draw, batch, heads, length, length + (past or 0))
    return microsoft(
        "Attention",
        draw.floats(batch, length, width),
        draw.weight(draw.floats(width, columns) / 2),
        draw.weight(draw.floats(columns)),
        mask,
        None if past is None else draw.floats(2, batch, heads, past, size),
        bias,
        outputs="y0 present" if past is not None or draw.one(0, 0, 1) else "y0",
        qkv_hidden_sizes=widths,
        **attributes,
    )


def multi_head_attention(draw):
    batch, heads, queries, size = draw.size(1, 3), draw.size(1, 3), *draw.shape(2, 2)
    keys, value_size = draw.one(queries, draw.size()), draw.one(size, size, 2)
    is_split = draw.one(0, 0, 0, 1)
    past = None if is_split else draw.one(None, None, 0, 3)
    k, v = (
        draw.floats(*(batch, heads, keys, n) if is_split else (batch, keys, heads * n))
        for n in (size, value_size)
    )
    cache = [past is not None and draw.floats(batch, heads, past, n) for n in (size, value_size)]
    mask, bias, attributes = _attending(draw, batch, heads, queries, keys + (past or 0))
    return microsoft(
        "MultiHeadAttention",
        draw.floats(batch, queries, heads * size),
        k,
        v,
        draw.maybe(draw.weight(draw.floats(heads * (2 * size + value_size)))),
        mask,
        bias,
        *cache * (past is not None),
        outputs=draw.one("y0", "y0 keys values", "y0 keys values"),
        **attributes,
    )


def skip_layer_normalization(draw):
    shape = draw.shape(2, 3)
    skip = draw.floats(*draw.one(shape, shape, shape[-2:], [1, *shape[-2:]], [*shape[:-2], 1, 1]))
    scale, shift, bias = (draw.weight(draw.floats(shape[-1])) for _ in range(3))
    return microsoft(
        "SkipLayerNormalization",
        draw.floats(*shape),
        skip,
        scale,
        *map(draw.maybe, (shift, bias)),
        outputs=draw.one("y0", "y0 - - sum"),
        epsilon=draw.one(None, 1e-5, 0.5),
    )


def embed_layer_normalization(draw):
    batch, length, width = draw.size(1, 3), draw.size(), draw.size(2, 8)
    has_segments, positions = draw.one(0, 1), draw.whole(0, 5, draw.one(1, batch), length)
    return microsoft(
        "EmbedLayerNormalization",
        draw.whole(0, 9, batch, length),
        draw.whole(0, 1, batch, length) if has_segments else None,
        draw.weight(draw.floats(10, width)),
        draw.weight(draw.floats(6, width)),
        draw.weight(draw.floats(2, width)) if has_segments else None,
        *(draw.weight(draw.floats(width)) for _ in range(2)),
        draw.maybe(draw.whole(0, draw.one(1, 2), batch, length)),
        draw.maybe(positions),
        outputs=draw.one("y0 lengths", "y0 lengths sum", "y0", "y0 - sum"),
        epsilon=draw.one(None, 0.5),
        mask_index_type=draw.one(None, 0, 1),
    )


def gelu(draw):
    operator, x = draw.one("Gelu", "BiasGelu", "FastGelu"), draw.floats(*draw.shape())
    bias = draw.weight(draw.floats(x.shape[-1]))
    biases = {"Gelu": [], "BiasGelu": [bias], "FastGelu": draw.one([], [bias])}
    return microsoft(operator, 2 * x, *biases[operator])


def fused_matmul(draw):
    (m, n, k), batch, operands, attributes = draw.shape(3, 3), draw.shape(0, 2), [], {}
    moves_batch = batch and draw.one(0, 1)
    for name, matrix in ("A", [m, k]), ("B", [k, n]):
        turned, moved = draw.one(0, 1), int(bool(moves_batch and draw.one(0, 1)))
        rows, columns = matrix[:: -1 if turned else 1]
        outer = batch if moves_batch else draw.broadcast(batch)
        shape = [rows, *outer, columns] if moved else [*outer, rows, columns]
        operands.append(draw.floats(*shape if moves_batch else draw.one(shape, shape, [k])))
        attributes |= {f"trans{name}": turned, f"transBatch{name}": moved}
    a, b = operands
    return microsoft("FusedMatMul", a, draw.weight(b), alpha=draw.one(None, -0.3), **attributes)


def matmul_n_bits(draw):
    k, n, block, bits = draw.size(1, 80), draw.size(), draw.one(16, 32), draw.one(2, 4, 4, 8)
    blocks = -(-k // block)
    per_block = draw.one((n, blocks), (n * blocks,))
    packed = draw.codes("uint8", n, -(-blocks * bits // 8))
    zeros = packed, packed.reshape(-1), draw.floats(*per_block) + 3
    return microsoft(
        "MatMulNBits",
        draw.floats(*draw.shape(0, 2), k),
        Fixed(draw.codes("uint8", n, blocks, block * bits // 8)),
        Fixed(draw.floats(*per_block) / 2**bits),
        draw.one(None, *map(Fixed, zeros)),
        None,
        draw.maybe(draw.weight(draw.floats(n))),
        K=k,
        N=n,
        block_size=block,
        bits=bits,
        accuracy_level=draw.one(None, 0, 1),
    )


def q_gemm(draw):
    (m, n, k), turn_a, turn_b = draw.shape(3, 3), draw.one(0, 1), draw.one(0, 1)
    a, b = draw.one(("uint8", "uint8"), ("uint8", "int8"), ("int8", "int8"))
    columns = draw.one((), (1,), (n,))
    bias = draw.weight(draw.whole(-3000, 3000, *draw.broadcast([m, n])))
    return microsoft(
        "QGemm",
        draw.codes(a, *(k, m) if turn_a else (m, k)),
        *draw.steps(a, optional=False),
        draw.weight(draw.codes(b, *(n, k) if turn_b else (k, n)) // 8),
        draw.scale(*columns),
        draw.weight(draw.codes(b, *columns) // 8),
        draw.maybe(bias),
        *draw.one((), draw.steps(a)),
        alpha=draw.one(None, 0.4),
        transA=turn_a,
        transB=turn_b,
    )


def q_binary(draw):
    dtype, shape = draw.one("int8", "uint8"), draw.shape(0)
    a, b = (draw.codes(dtype, *draw.one(shape, draw.broadcast(shape))) for _ in range(2))
    steps = [draw.steps(dtype) for _ in range(3)]
    operator = draw.one("QLinearAdd", "QLinearMul")
    return microsoft(operator, a, *steps[0], draw.weight(b), *steps[1], *steps[2])


def q_unary(draw):
    dtype, operator = draw.one("int8", "uint8"), draw.one("QLinearLeakyRelu", "QLinearSigmoid")
    alpha = draw.one(None, 0.3, -2.0) if operator == "QLinearLeakyRelu" else None
    x = draw.codes(dtype, *draw.shape(0))
    return microsoft(operator, x, *draw.steps(dtype), *draw.steps(dtype), alpha=alpha)


def q_softmax(draw):
    dtype, shape = draw.one("int8", "uint8"), draw.shape()
    usual = Fixed(1 / 256, "float32"), Fixed(np.iinfo(dtype).min, dtype)
    return microsoft(
        "QLinearSoftmax",
        draw.codes(dtype, *shape),
        *draw.steps(dtype),
        *draw.one(usual, draw.steps(dtype, optional=False)),
        axis=draw.maybe(draw.size(-len(shape), len(shape) - 1)),
        opset=draw.one(11, 13, 17),
    )


def q_concat(draw):
    dtype, shape = draw.one("int8", "uint8"), draw.shape()
    axis, steps, parts = draw.size(-len(shape), len(shape) - 1), draw.steps(dtype, False), []
    for _ in range(draw.size(1, 3)):
        shape[axis] = draw.size(draw.one(0, 1, 1))
        parts += [draw.codes(dtype, *shape), *draw.one(steps, draw.steps(dtype, False))]
    return microsoft("QLinearConcat", *steps, *parts, axis=axis)


def q_pool(draw):
    dtype, rank, attributes = draw.one("int8", "uint8"), draw.size(1, 3), {}
    sizes, is_global = [draw.size(3, 7) for _ in range(rank)], draw.one(0, 0, 0, 1)
    if not is_global:
        kernel = draw.one(sizes, *[[draw.size(1, 3) for _ in range(rank)]] * 4)
        padding = draw.one(None, None, None, "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")
        attributes = {
            "kernel_shape": kernel,
            "strides": draw.one(None, *[[draw.size(1, 3) for _ in range(rank)]] * 3),
            "auto_pad": padding,
            "pads": None if padding else [draw.size(0, n - 1) for n in kernel * 2],
            "ceil_mode": draw.one(None, 1),
            "count_include_pad": draw.one(None, 1),
        }
    return microsoft(
        "QLinearGlobalAveragePool" if is_global else "QLinearAveragePool",
        draw.codes(dtype, draw.size(1, 2), draw.size(3, 7), *sizes),
        *draw.steps(dtype, not is_global),
        *draw.steps(dtype, not is_global),
        channels_last=draw.one(None, 0, 1),
        **attributes,
    )


def _narrow_weight(draw, *shape):
    """Codes that no processor's products saturate on, their scale, and their zero point."""
    dtype, columns = draw.one("int8", "uint8"), draw.one((), shape[-1:])
    zero = draw.codes(dtype, *columns) // 8
    return draw.weight(draw.codes(dtype, *shape) // 4), draw.scale(*columns), draw.weight(zero)


def integer_matmul(draw):
    (k, n), rows = draw.shape(2, 2), draw.shape(1, 3)
    (b, scale, zero), bias = _narrow_weight(draw, k, n), draw.maybe(draw.weight(draw.floats(n)))
    if draw.one(0, 1):
        return microsoft("DynamicQuantizeMatMul", draw.floats(*rows, k), b, scale, zero, bias)
    a, (step, middle) = draw.codes("uint8", *rows, k), draw.steps("uint8")
    return microsoft("MatMulIntegerToFloat", a, b, step, scale, middle, draw.maybe(zero), bias)


def quantised_lstm(draw):
    (steps, batch, features, width), passes = draw.shape(4, 4), draw.one(1, 2)
    shape, dtype = draw.one((passes,), (passes, 4 * width)), draw.one("int8", "uint8")
    weights = [Fixed(draw.codes(dtype, passes, n, 4 * width) // 4) for n in (features, width)]
    zero = Fixed(np.full(shape, 30 * (dtype == "uint8"), dtype))
    return microsoft(
        "DynamicQuantizeLSTM",
        draw.floats(steps, batch, features),
        *weights,
        draw.maybe(Fixed(draw.floats(passes, 8 * width))),
        None,
        *(draw.maybe(draw.floats(passes, batch, width)) for _ in "hc"),
        None,
        *(draw.scale(*shape), zero, draw.scale(*shape), zero),
        outputs="y0 hidden cell",
        hidden_size=width,
        direction="bidirectional" if passes == 2 else draw.one("forward", "reverse"),
    )


def q_attention(draw):
    batch, heads, length, size, width = draw.size(1, 3), draw.size(1, 3), *draw.shape(3, 3)
    weight, scale, zero = _narrow_weight(draw, width, 3 * heads * size)
    return microsoft(
        "QAttention",
        draw.codes("uint8", batch, length, width) // 4,
        weight,
        draw.weight(draw.floats(3 * heads * size)),
        draw.scale(),
        scale,
        draw.maybe(draw.whole(1, length, batch)),
        draw.maybe(np.asarray(draw.codes("uint8") // 8)),
        draw.maybe(zero),
        num_heads=heads,
        unidirectional=draw.one(None, 1),
    )


def q_embed_layer_normalization(draw):
    batch, length, width = draw.size(1, 3), draw.size(), draw.size(2, 8)
    dtype, has_segments = draw.one("int8", "uint8"), draw.one(0, 1)

    def of_tables(make):
        shapes = (10, width), (6, width), (2, width), (width,), (width,)
        return [None if at == 2 and not has_segments else make(x) for at, x in enumerate(shapes)]

    return microsoft(
        "QEmbedLayerNormalization",
        draw.whole(0, 9, batch, length),
        draw.whole(0, 1, batch, length) if has_segments else None,
        *of_tables(lambda shape: Fixed(draw.codes(dtype, *shape))),
        draw.maybe(draw.whole(0, 1, batch, length)),
        *of_tables(lambda _: draw.scale()),
        *of_tables(lambda _: Fixed(draw.codes(dtype) // 4)),
        outputs="y0 lengths",
        epsilon=draw.one(None, 0.5),
    )


def matmul_bnb4(draw):
    k, n, block = draw.size(1, 80), draw.size(), draw.one(16, 64)
    return microsoft(
        "MatMulBnb4",
        draw.floats(*draw.shape(1, 2), k),
        Fixed(draw.codes("uint8", -(-k * n // 2))),
        Fixed(draw.floats(-(-k * n // block))),
        K=k,
        N=n,
        block_size=block,
        quant_type=draw.one(0, 1),
    )


def gather_block_quantized(draw):
    rows, blocks, bits = draw.size(), draw.one(2, 4), draw.one(4, 8)
    return microsoft(
        "GatherBlockQuantized",
        Fixed(draw.codes("uint8", rows, blocks * 2 * bits)),
        draw.whole(-rows, rows - 1, *draw.shape(1, 2), dtype="int64"),
        Fixed(draw.floats(rows, blocks)),
        draw.maybe(Fixed(draw.codes("uint8", rows, blocks * bits // 8))),
        bits=bits,
        block_size=16,
    )


def q_where(draw):
    dtype, shape = draw.one("int8", "uint8"), draw.shape()

    def steps():  # ONNX Runtime crashes if only some of them are constants
        return Fixed(draw.size() / 100, "float32"), Fixed(draw.codes(dtype) // 4)

    x, y = ([draw.codes(dtype, *shape), *steps()] for _ in "xy")
    return microsoft("QLinearWhere", draw.floats(*shape) > 0, *x, *y, *steps())


def fused_activation(draw):
    name, numbers = draw.one(("Relu", None), ("LeakyRelu", [0.2]), ("HardSigmoid", [0.3, 0.4]))
    m, n, k = draw.shape(3, 3)
    if draw.one(0, 1):
        named = dict(zip(("activation_alpha", "activation_beta"), numbers or (), strict=False))
        operands = draw.floats(m, k), draw.weight(draw.floats(n, k)), draw.floats(n)
        return microsoft("FusedGemm", *operands, transB=1, activation=name, **named)
    operands = draw.floats(1, k, m, 4), draw.weight(draw.floats(n, k, 3, 3)), draw.floats(n)
    added, attributes = draw.maybe(draw.floats(1, n, m, 4)), {"activation_params": numbers}
    return microsoft("FusedConv", *operands, added, pads=[1] * 4, activation=name, **attributes)


def quick_gelu(draw):
    return microsoft("QuickGelu", draw.floats(*draw.shape()), alpha=draw.one(None, 1.0))


def skip_simplified_layer_normalization(draw):
    shape = draw.shape(2, 3)
    return microsoft(
        "SkipSimplifiedLayerNormalization",
        *(draw.floats(*shape) for _ in range(2)),
        draw.weight(draw.floats(shape[-1])),
        draw.maybe(draw.floats(shape[-1])),
        outputs=draw.one("y0", "y0 - - sum"),
        epsilon=draw.one(1e-5, 0.5),
    )


KINDS = [
    *(attention, embed_layer_normalization, fused_matmul, gelu, matmul_n_bits),
    *(multi_head_attention, q_binary, q_concat, q_gemm, q_pool, q_softmax, q_unary),
    *(skip_layer_normalization, skip_simplified_layer_normalization, fused_activation, quick_gelu),
    *(integer_matmul, quantised_lstm, q_attention, q_embed_layer_normalization, q_where),
    *(matmul_bnb4, gather_block_quantized),
]
