"""Keep a quantised matrix of weights as its codes, for a CPU's kernel to expand panel by panel."""

from collections.abc import Container
from dataclasses import replace

import numpy as np
from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.dtypes import is_quantised
from tensorize.graph.evaluate import evaluate
from tensorize.graph.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    Var,
    cast,
    collect,
    constant,
    dtype_of,
    is_float,
    load,
    loads_in,
    new_buffer,
    rewrite,
    size_of,
    uncast,
    vars_in,
)
from tensorize.graph.fold import inline_in
from tensorize.graph.ir import Graph, Stage
from tensorize.graph.quantised.scales import is_scaling
from tensorize.sizes import is_fixed

# The columns that lie side by side, so that a vector of them is read as one stream along k.
STRIP = 16
# A smaller matrix stays in the cache as floats.
FEWEST_WEIGHTS = 1 << 16


def pack_weights(graph: Graph) -> None:
    for at, node in enumerate(graph.nodes):
        if isinstance(node, Stage) and node.reduction and node.mapping:
            term, roles = node.reduction.term, node.mapping.roles
            is_matrix = len(roles.k) == len(roles.n) == 1
            b = _from_codes(term.b, roles.k[0], roles.n[0], graph) if is_matrix else None
            if b is not None:
                reduction = replace(node.reduction, term=tirx.Mul(term.a, b))
                graph.nodes[at] = replace(node, reduction=reduction)


def is_expanded(operand: Expr, constants: Container[Buffer]) -> bool:
    """Whether it scales constant codes."""
    sources = [read.source for read in loads_in(operand)]
    if not all(x in constants for x in sources):
        return False
    has_codes = any(is_quantised(dtype_of(x)) for x in sources)
    return has_codes and any(is_float(dtype_of(x)) for x in collect(operand, tirx.Mul))


def _from_codes(b: Expr, k: Axis, n: Axis, graph: Graph) -> Expr | None:
    reads = loads_in(b)
    recipe = graph.recipes.get(reads[0].source) if len(reads) == 1 else None
    if recipe is None or not is_fixed(k.extent, n.extent) or k.extent * n.extent < FEWEST_WEIGHTS:
        return None
    is_plain = isinstance(uncast(b), TensorLoad) and vars_in(b) == {reads[0].source, k.var, n.var}
    if not is_plain or not is_scaling(recipe.stage):
        return None
    codes = max(recipe.constants, key=size_of)
    if dtype_of(codes) not in ("int8", "uint8") or dtype_of(b) != "float32":
        return None

    def laid_out(read: Expr) -> Expr:
        if read.source.same_as(codes):
            matrix = evaluate(read, [k, n], recipe.constants)
            return _in_strips(matrix, k.var, n.var, graph)
        order = sorted(range(len(read.indices)), key=lambda d: n.var in vars_in(read.indices[d]))
        array = recipe.constants[read.source].transpose(order)
        if array.dtype.kind in "iu" and (array == array.flat[0]).all():
            return constant(array.flat[0].item(), dtype_of(read))
        return load(_constant(array, graph), [read.indices[d] for d in order])

    opened = Bounds([k, n]).simplify(inline_in(b, {reads[0].source: recipe.stage}))
    return rewrite(opened, TensorLoad, laid_out)


def _in_strips(matrix: np.ndarray, k: Var, n: Var, graph: Graph) -> Expr:
    """Codes of four bits share a byte with those of the next k."""
    rows, columns = matrix.shape
    padded = np.pad(matrix, [(0, rows % 2), (0, -columns % STRIP)], mode="edge")
    strips = padded.reshape(len(padded), -1, STRIP).swapaxes(0, 1)
    lowest = -8 if matrix.dtype == np.int8 else 0
    if matrix.min() < lowest or matrix.max() > lowest + 15:
        return load(_constant(strips, graph), [n // STRIP, k, n % STRIP])
    nibbles = (strips - strips.dtype.type(lowest)).astype("uint8")
    pairs = _constant(nibbles[:, ::2] | nibbles[:, 1::2] << 4, graph)
    byte = cast("int32", load(pairs, [n // STRIP, k // 2, n % STRIP]))
    code = (byte >> cast("int32", k % 2 * 4)) & constant(15, "int32")
    return cast(matrix.dtype.name, code + constant(lowest, "int32"))


def _constant(array: np.ndarray, graph: Graph) -> Buffer:
    buffer = new_buffer(array.shape, array.dtype.name, "quantised")
    graph.constants[buffer] = np.ascontiguousarray(array)
    return buffer
