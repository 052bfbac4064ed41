"""ONNX's TopK. TVM's has no legalisation: it calls a sort in TVM's own runtime."""

# No `from __future__ import annotations`: TVMScript evaluates a kernel's annotations.
import math

from tvm import relax
from tvm.script import tirx as T

from tensorize.workarounds.onnx_node import Converter, Expr, Invalid, Node, replaced, wide_type


def _kernel(outer: int, extent: int, inner: int, k: int, dtype: str, largest: bool) -> Expr:
    """Keeps the positions of the best `k` in order, inserting each candidate after its equals."""

    def beats(a: Expr, b: Expr) -> Expr:
        a, b = (a, b) if largest else (b, a)
        if not dtype.startswith("float"):
            return a > b
        return T.Or(a > b, T.And(T.isnan(a), T.Not(T.isnan(b))))  # a NaN sorts above all

    @T.prim_func(private=True, s_tir=True)
    def top_k(  # type: ignore[no-untyped-def]
        x: T.Buffer((outer, extent, inner), dtype),  # type: ignore[valid-type]
        best: T.Buffer((outer, k, inner), "int64"),  # type: ignore[valid-type]
    ):
        slot = T.alloc_buffer((1,), "int64", scope="local")
        for o, i, candidate in T.grid(outer, inner, extent):
            slot[0] = T.min(T.Cast("int64", candidate), T.int64(k))
            while T.if_then_else(
                slot[0] > 0, beats(x[o, candidate, i], x[o, best[o, slot[0] - 1, i], i]), False
            ):
                if slot[0] < k:
                    best[o, slot[0], i] = best[o, slot[0] - 1, i]
                slot[0] = slot[0] - 1
            if slot[0] < k:
                best[o, slot[0], i] = T.Cast("int64", candidate)

    return top_k


def top_k(node: Node) -> tuple[Expr, Expr]:
    shape, axis, dtype = node.shape(0), node.axis(), wide_type(node.dtype(0))
    k = int(node.constant(1).reshape(())) if node.has(1) else node.attribute("k")
    if not 0 < k <= shape[axis]:
        raise Invalid(f"k={k} is out of range for an axis of {shape[axis]}")
    node.attribute("sorted")  # sorted is one of the orders that 0 allows
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    kernel = _kernel(outer, shape[axis], inner, k, dtype, bool(node.attribute("largest", 1)))
    found = relax.call_tir(
        node.emitter.blocks.add_func(kernel, "top_k"),
        [node.reshape(node.tensor(0, dtype), (outer, shape[axis], inner))],
        relax.TensorType((outer, k, inner), "int64"),
    )
    indices = node.reshape(found, replaced(shape, axis, k))
    return relax.op.gather_elements(node.tensor(0), indices, axis), indices


CONVERTERS: dict[str, Converter] = {"TopK": top_k}
