"""ONNX's TopK. TVM's has no legalisation: it calls a sort in TVM's own runtime."""

# No `from __future__ import annotations`: TVMScript evaluates a kernel's annotations.
import math

from tvm import relax
from tvm.script import tirx as T

from tensorize.frontend.onnx.converters import Operator
from tensorize.frontend.onnx.node import Expr, Invalid, Node, replaced

_AT, _CHILD, _LAST = range(3)


def _kernel(outer: int, extent: int, inner: int, k: int, dtype: str, largest: bool) -> Expr:
    """Keeps the positions of the best `k` in a heap whose root is the worst, then sorts that."""

    def beats(a: Expr, b: Expr) -> Expr:
        a, b = (a, b) if largest else (b, a)
        if not dtype.startswith("float"):
            return a > b
        return T.Or(a > b, T.And(T.isnan(a), T.Not(T.isnan(b))))  # a NaN sorts above all

    def precedes(x: Expr, o: Expr, i: Expr, first: Expr, second: Expr) -> Expr:
        a, b = x[o, first, i], x[o, second, i]
        ties = T.Or(a == b, T.And(T.isnan(a), T.isnan(b))) if "float" in dtype else a == b
        return T.Or(beats(a, b), T.And(ties, first < second))

    @T.inline
    def sink(x, heap, o, i, state, item, start, size):  # type: ignore[no-untyped-def]
        state[_AT] = start
        state[_CHILD] = 2 * start + 1
        while state[_CHILD] < size:
            right = T.min(state[_CHILD] + 1, size - 1)
            if precedes(x, o, i, heap[o, state[_CHILD], i], heap[o, right, i]):
                state[_CHILD] = right
            if precedes(x, o, i, item, heap[o, state[_CHILD], i]):
                heap[o, state[_AT], i] = heap[o, state[_CHILD], i]
                state[_AT] = state[_CHILD]
                state[_CHILD] = 2 * state[_CHILD] + 1
            else:
                state[_CHILD] = size
        heap[o, state[_AT], i] = item

    @T.prim_func(private=True, s_tir=True)
    def top_k(  # type: ignore[no-untyped-def]
        x: T.Buffer((outer, extent, inner), dtype),  # type: ignore[valid-type]
        best: T.Buffer((outer, k, inner), "int64"),  # type: ignore[valid-type]
    ):
        state = T.alloc_buffer((3,), "int64", scope="local")
        for o, i in T.grid(T.int64(outer), T.int64(inner)):
            for step in range(T.int64(k)):
                sink(x, best, o, i, state, k - 1 - step, k - 1 - step, T.int64(k))
            for candidate in range(T.int64(k), T.int64(extent)):
                if beats(x[o, candidate, i], x[o, best[o, 0, i], i]):
                    sink(x, best, o, i, state, candidate, T.int64(0), T.int64(k))
            for step in range(T.int64(k - 1)):
                state[_LAST] = best[o, k - 1 - step, i]
                best[o, k - 1 - step, i] = best[o, 0, i]
                sink(x, best, o, i, state, state[_LAST], T.int64(0), k - 1 - step)

    return top_k


def top_k(node: Node) -> tuple[Expr, Expr]:
    shape, axis, dtype = node.shape(0), node.axis(), node.work_type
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


OPERATORS = {"TopK": Operator(top_k, deciding=(1,))}
