"""Write LLVM IR for a function of float64 numbers, as Python arithmetic.

In TensorIR such a function takes exponential time to build: TVM inlines each named value.
"""

from __future__ import annotations

import inspect
import struct
from collections.abc import Callable
from dataclasses import dataclass


class _Body:
    def __init__(self) -> None:
        self.lines, self.block = ["entry:"], "entry"

    def add(self, instruction: str) -> Value:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {instruction}")
        return Value(self, name)


def _text(value: Value | float) -> str:
    if isinstance(value, Value):
        return value.name
    return f"0x{struct.pack('>d', value).hex().upper()}"


def _operator(opcode: str, reflected: bool = False) -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        a, b = (other, self) if reflected else (self, other)
        return self.body.add(f"{opcode} {_text(a)}, {_text(b)}")

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A number, or the result of a comparison. Comparisons with a NaN are false."""

    body: _Body
    name: str

    __add__, __radd__ = _operator("fadd double"), _operator("fadd double", True)
    __sub__, __rsub__ = _operator("fsub double"), _operator("fsub double", True)
    __mul__, __rmul__ = _operator("fmul double"), _operator("fmul double", True)
    __truediv__, __rtruediv__ = _operator("fdiv double"), _operator("fdiv double", True)
    __lt__, __gt__ = _operator("fcmp olt double"), _operator("fcmp ogt double")
    __and__, __or__ = _operator("and i1"), _operator("or i1")
    equals = _operator("fcmp oeq double")

    def constant(self, number: float) -> Value:
        return Value(self.body, _text(number))

    def __neg__(self) -> Value:
        return self.body.add(f"fneg double {self.name}")

    def __abs__(self) -> Value:
        return call("fabs", self)


def call(intrinsic: str, *arguments: Value | float) -> Value:
    body = next(x.body for x in arguments if isinstance(x, Value))
    listed = ", ".join(f"double {_text(x)}" for x in arguments)
    return body.add(f"call double @llvm.{intrinsic}.f64({listed})")


def where(test: Value, then: Value | float, otherwise: Value | float) -> Value:
    return test.body.add(f"select i1 {test.name}, double {_text(then)}, double {_text(otherwise)}")


def only_if(test: Value, then: Callable[[], Value], otherwise: Value | float) -> Value:
    """As `where`, for a value that takes long or is undefined unless the test holds."""
    body, before, label = test.body, test.body.block, f"if{len(test.body.lines)}"
    body.lines += [f"  br i1 {test.name}, label %{label}, label %end{label}", f"{label}:"]
    body.block = label
    choices = f"[ {then().name}, %{body.block} ], [ {_text(otherwise)}, %{before} ]"
    body.lines += [f"  br label %end{label}", f"end{label}:"]
    body.block = f"end{label}"
    return body.add(f"phi double {choices}")


def ldexp(x: Value, exponent: Value) -> Value:
    whole = x.body.add(f"fptosi double {exponent.name} to i32")
    return x.body.add(f"call double @llvm.ldexp.f64.i32(double {x.name}, i32 {whole.name})")


def frexp(x: Value) -> tuple[Value, Value]:
    pair = x.body.add(f"call {{double, i32}} @llvm.frexp.f64.i32(double {x.name})")
    fraction, exponent = (
        x.body.add(f"extractvalue {{double, i32}} {pair.name}, {i}") for i in "01"
    )
    return fraction, x.body.add(f"sitofp i32 {exponent.name} to double")


def definition(symbol: str, function: Callable[..., Value]) -> str:
    body = _Body()
    arguments = [Value(body, f"%{name}") for name in inspect.signature(function).parameters]
    result, listed = function(*arguments), ", ".join(f"double {x.name}" for x in arguments)
    header = f"define internal double @{symbol}({listed}) {{"
    return "\n".join([header, *body.lines, f"  ret double {result.name}", "}"])
