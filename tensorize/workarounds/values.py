"""TVM's passes treat a tensor's values as they treat indices, which is wrong in these ways:

- `x * 0`, `0 / x` and `x + 0` of floats are folded, and a divisor that folds to 0 is refused.
- Its simplifier knows no NaN: `x - x` is 0, `x == x` holds, and `not x < y` is `y <= x`.
- Integers never wrap, neither in a sum nor in a cast. LLVM and C are told the same.

So such values are hidden behind two reinterpretations, which TVM does not see through and the
compilers after it drop.
"""

from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx
from tvm.ir import Call, TensorLoad

from tensorize.sizes.tir import SYMBOLS
from tensorize.workarounds.walk import collect, mapped

_FLOATS = ("float16", "float32", "float64")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
# What TVM's bounds say of a value that has none.
_UNBOUNDED = (1 << 63) - 1


def _dtype(expr: Any) -> str:
    return str(expr.ty.dtype)


def _reinterpreted(dtype: str, value: Any) -> Any:
    return Call(tvm.ir.Op.get("tirx.reinterpret"), [value], ret_ty=tvm.ir.PrimType(dtype))


def _hidden(value: Any) -> Any:
    dtype = _dtype(value)
    other = dtype.replace("float", "uint") if dtype in _FLOATS else _other_sign(dtype)
    return _reinterpreted(dtype, _reinterpreted(other, value))


def _other_sign(dtype: str) -> str:
    return dtype[1:] if dtype.startswith("u") else f"u{dtype}"


def _is_constant(value: Any) -> bool:
    if isinstance(value, tirx.Add | tirx.Sub | tirx.Mul | tirx.Div | tirx.Min | tirx.Max):
        return _is_constant(value.b) and _is_constant(value.a)
    if isinstance(value, tirx.Cast):
        return _is_constant(value.value)
    return isinstance(value, tirx.FloatImm | tirx.IntImm)


def _may_fold_to_zero(operand: Any) -> bool:
    return operand.value == 0 if isinstance(operand, tirx.FloatImm) else _is_constant(operand)


def _float_arithmetic(node: Any) -> Any:
    is_computed_divisor = isinstance(node, tirx.Div) and not isinstance(
        node.b, tirx.FloatImm | TensorLoad | Call
    )
    hides = _may_fold_to_zero(node.a), is_computed_divisor or _may_fold_to_zero(node.b)
    if not any(hides):
        return node
    parts = zip((node.a, node.b), hides, strict=True)
    return type(node)(*(_hidden(x) if hide else x for x, hide in parts))


def _quiet_power(call: Any) -> Any:
    """TVM prints a warning each time that it rebuilds a power with a large constant exponent."""
    if getattr(call.op, "name", "") != "tirx.pow" or not isinstance(call.args[1], tirx.FloatImm):
        return call
    return Call(call.op, [call.args[0], _hidden(call.args[1])], ret_ty=call.ty)


class _Integers:
    """Works innermost first, so TVM's bounds are asked only of operands that cannot wrap."""

    def __init__(self, body: Any, for_llvm: bool) -> None:
        self.for_llvm, self.analyzer = for_llvm, tvm.sym.Analyzer()
        self.named_values: set[Any] = set()
        starts = [x.init for x in collect(body, s_tir.SBlock) if x.init is not None]
        self.totals = {store.buffer for store in collect(starts, tirx.BufferStore)}
        for bind in collect(body, tirx.Bind):
            if bind.var in SYMBOLS:
                self.analyzer.update(bind.var, self._bound(bind.value), True)
            elif tvm.ir.is_prim_expr(bind.value) and self._is_value(bind.value):
                self.named_values.add(bind.var)
        lets = [x for x in collect(body, tirx.Let) if _dtype(x.var) in _INTEGERS]
        self.named_values.update(x.var for x in lets)
        for loop in reversed(collect(body, tirx.For)):
            first, last = self._bound(loop.min), self._bound(loop.min + loop.extent)
            reach = tvm.sym.ConstIntBound(first.min_value, max(first.min_value, last.max_value))
            self.analyzer.update(loop.loop_var, reach, True)

    def _bound(self, expr: Any) -> Any:
        return self.analyzer.const_int_bound(expr)

    def _is_value(self, expr: Any) -> bool:
        named = self.named_values and not self.named_values.isdisjoint(collect(expr, tirx.Var))
        return bool(named or collect(expr, TensorLoad))

    def _is_a_reduction(self, node: Any) -> bool:
        """TVM shares one among threads only if it knows its form."""
        parts = (node.a, node.b) if isinstance(node, tirx.Add | tirx.Mul) else ()
        return any(isinstance(x, TensorLoad) and x.source in self.totals for x in parts)

    def _ends(self, expr: Any) -> tuple[int, int]:
        bound = self._bound(expr)
        low, high = int(bound.min_value), int(bound.max_value)
        return (-(1 << 64) if low <= -_UNBOUNDED else low, 1 << 64 if high >= _UNBOUNDED else high)

    def _reach(self, node: Any) -> list[int]:
        """Numbers between which its exact result lies."""
        if isinstance(node, tirx.Cast):
            return list(self._ends(node.value))
        first, second = self._ends(node.a), self._ends(node.b)
        if isinstance(node, tirx.LShift):
            return [a << min(max(b, 0), 64) for a in first for b in second]
        if isinstance(node, tirx.Mul):
            return [a * b for a in first for b in second]
        return [a + b if isinstance(node, tirx.Add) else a - b for a in first for b in second]

    def wrapping(self, node: Any) -> Any:
        dtype = _dtype(node)
        if isinstance(node, tirx.Cast) and _dtype(node.value) not in _INTEGERS:
            return node
        if not self._is_value(node) or self._is_a_reduction(node):
            return node
        limits = np.iinfo(dtype)
        if all(limits.min <= n <= limits.max for n in self._reach(node)):
            return node
        if limits.bits < 32 or isinstance(node, tirx.Cast):
            return _hidden(node)
        # In C only unsigned types wrap. For LLVM none does, but it narrows a wider operation.
        unsigned, parts = f"uint{limits.bits}", (node.a, node.b)
        if self.for_llvm and not isinstance(node, tirx.LShift):
            signed = (_converted(unsigned[1:], x) for x in parts)
            exact = type(node)(*(tirx.Cast(f"int{2 * limits.bits}", x) for x in signed))
        else:
            exact = type(node)(*(_converted(unsigned, x) for x in parts))
        return _converted(dtype, _reinterpreted(unsigned[1:], _converted(unsigned, exact)))


def _converted(dtype: str, value: Any) -> Any:
    if _dtype(value) == dtype:
        return value
    # TVM narrows an index to 32 bits even under a reinterpretation, which then has no meaning.
    is_index = collect(value, tirx.Var) and not collect(value, TensorLoad)
    if is_index or _dtype(value) != _other_sign(dtype):
        return tirx.Cast(dtype, value)
    # TVM takes a reinterpreted 0 for a null pointer.
    is_zero = isinstance(value, tirx.IntImm) and value.value == 0
    return tirx.IntImm(dtype, 0) if is_zero else _reinterpreted(dtype, value)


def with_exact_values(function: Any, for_llvm: bool) -> Any:
    """For TVM's lowering passes, before loops are vectorised."""
    integers = _Integers(function.body, for_llvm)

    def exact(node: Any) -> Any:
        dtype = _dtype(node)
        if dtype in _FLOATS and not isinstance(node, tirx.Cast):
            return _float_arithmetic(node)
        is_ring = dtype in _INTEGERS and not isinstance(node, tirx.Div)
        return integers.wrapping(node) if is_ring else node

    kinds = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.LShift, tirx.Cast)
    body = mapped(function.body, (kinds, exact), (Call, _quiet_power))
    if any(_dtype(test.a) in _FLOATS for test in collect(body, _COMPARISONS)):
        body = mapped(body, ((TensorLoad, tirx.BufferStore), _exact_index))
    return function.with_body(body)


def _exact_index(access: Any) -> Any:
    """Flattening a buffer simplifies its indices, with any test of floats in them."""
    is_at_risk = any(_dtype(test.a) in _FLOATS for test in collect(access.indices, _COMPARISONS))
    return mapped(access, (_COMPARISONS, _comparison)) if is_at_risk else access


def _comparison(node: Any) -> Any:
    if _dtype(node.a) not in _FLOATS:
        return node
    truth = tirx.Cast("int32", type(node)(_hidden(node.a), node.b))
    return tirx.NE(_hidden(truth), tirx.IntImm("int32", 0))


def safe_to_simplify(function: Any, for_llvm: bool) -> Any:
    """For TVM's whole pipeline, which also runs its simplifier."""

    def difference(node: Any) -> Any:
        return tirx.Sub(node.a, _hidden(node.b)) if _dtype(node) in _FLOATS else node

    body = mapped(function.body, (_COMPARISONS, _comparison), (tirx.Sub, difference))
    return with_exact_values(function.with_body(body), for_llvm)
