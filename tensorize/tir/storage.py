"""How elements lie in memory.

TVM turns a kernel's own bfloat16 buffers into float32 without a word, and gives bool one bit in
vectors. So bfloat16 travels as uint16 and is rounded here, and bool and the types of a byte or
less travel as uint8, with the bits that NumPy gives them.
"""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.tir.dtypes import converted
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    as_choice,
    call_name,
    cast,
    children,
    constant,
    dtype_of,
    is_zero,
    rebuild,
    shared,
)

NIBBLES = ("int4", "uint4")
WIDENED = {"bfloat16": "float32", "int4": "int8", "uint4": "uint8"}


def storage_type(dtype: str) -> str:
    if dtype == "bfloat16":
        return "uint16"
    return "uint8" if dtype in ("bool", *NIBBLES) or dtype.startswith("float8") else dtype


def _u32(value: int) -> Expr:
    return constant(value, "uint32")


def _round_to_bfloat16(value: Expr) -> Expr:
    def nearest_even(x: Expr) -> Expr:
        bits = tirx.reinterpret("uint32", x)
        rounded = bits + _u32(0x7FFF) + ((bits >> _u32(16)) & _u32(1))
        return cast("uint16", tirx.Select(tirx.isnan(x), bits | _u32(1 << 22), rounded) >> _u32(16))

    return shared(cast("float32", value), nearest_even)


def loaded(bits: Expr, dtype: str) -> Expr:
    """The value of a stored element. bfloat16 comes back as float32, and 4 bits as 8."""
    if dtype == "bfloat16":
        return tirx.reinterpret("float32", tirx.LShift(cast("uint32", bits), _u32(16)))
    if dtype == "bool":
        return tirx.NE(bits, constant(0, "uint8"))
    if dtype == "uint4":
        return tirx.BitwiseAnd(bits, constant(15, "uint8"))
    if dtype == "int4":
        return tirx.RShift(
            cast("int8", tirx.LShift(bits, constant(4, "uint8"))), constant(4, "int8")
        )
    return bits if dtype_of(bits) == dtype else tirx.reinterpret(dtype, bits)


def _bits_under(value: Expr, dtype: str) -> Expr | None:
    """`bits`, if the value is `loaded(bits, dtype)` for a float type."""
    if call_name(value) != "reinterpret":
        return None
    (inner,) = value.args
    if dtype != "bfloat16":
        return inner if dtype_of(value) == dtype else None
    if not (isinstance(inner, tirx.LShift) and isinstance(inner.a, tirx.Cast)):
        return None
    is_upper_half = isinstance(inner.b, tirx.IntImm) and int(inner.b) == 16
    return inner.a.value if is_upper_half and dtype_of(inner.a.value) == "uint16" else None


def stored(value: Expr, dtype: str) -> Expr:
    """What to store for a value as an element of `dtype`. It cancels `loaded` and widening."""
    storage = storage_type(dtype)
    if storage == dtype:
        return converted(value, dtype)
    if is_zero(value):
        return constant(0, storage)
    if (choice := as_choice(value)) and any(map(is_zero, choice[1:])):
        return rebuild(value, [choice[0], *(stored(branch, dtype) for branch in choice[1:])])
    if dtype in NIBBLES:
        return tirx.BitwiseAnd(converted(value, storage), constant(15, storage))
    if dtype == "bool":
        return cast(storage, cast(dtype, value))
    if dtype != "bfloat16":
        value = converted(value, dtype)
    if (bits := _bits_under(value, dtype)) is not None:
        return bits
    return _round_to_bfloat16(value) if dtype == "bfloat16" else tirx.reinterpret(storage, value)


def in_storage_types(value: Expr, read: Callable[[Buffer, list[Expr]], Expr]) -> Expr:
    """Rewrite a value so that it uses neither bfloat16 nor 4-bit types.

    `read` gives the stored bits for a load, whose indices are already rewritten.
    """
    dtype = dtype_of(value)
    parts = [in_storage_types(part, read) for part in children(value)]
    if isinstance(value, TensorLoad):
        return loaded(read(value.source, parts), dtype)
    if dtype in WIDENED:
        if isinstance(value, tirx.Cast):
            return loaded(stored(parts[0], dtype), dtype)
        if not parts:
            return constant(value.value, WIDENED[dtype])
    return rebuild(value, parts)
