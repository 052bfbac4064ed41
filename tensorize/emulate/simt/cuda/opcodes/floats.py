"""Arithmetic on floats. Those of 16 bits are widened, and the result is rounded once."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator

from tensorize.emulate.simt.arithmetic import TYPES as FORMATS
from tensorize.emulate.simt.cuda.instruction import SCALARS, Instruction, Opcodes, bits_of
from tensorize.emulate.simt.cuda.opcodes.integers import RELATIONS, compared, give_comparison

TYPES = ("f32", "f64", "f32x2", "f16", "bf16", "f16x2", "bf16x2")
# In the order of `simt::Rounding`.
ROUNDINGS = ("rn", "rz", "rm", "rp", "rna")
_EXPONENTS = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0x7F800000, "f64": 0x7FF << 52}
_ORDERED = {name: RELATIONS[name] for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_RELATIONS = _ORDERED | {f"{x}u": bits | 8 for x, bits in _ORDERED.items()} | {"num": 7, "nan": 8}
_SOURCES = {"add": 2, "sub": 2, "mul": 2, "div": 2, "min": 2, "max": 2, "fma": 3, "mad": 3}
_ROUGH = ("sin", "cos", "lg2", "ex2", "tanh")


def _sign(kind: str) -> int:
    return 1 << bits_of(kind) - 1


def flushed(x: Instruction, value: int, kind: str, flushes: bool) -> int:
    return x.value("flush", value, options=(_EXPONENTS[kind], _sign(kind))) if flushes else value


def widened(x: Instruction, value: int, kind: str, to: str) -> int:
    if kind == to:
        return value
    if kind in ("f16", "bf16") and to == "f32":
        return (
            x.value("f32_of_f16", value) if kind == "f16" else x.value("shl", value, x.constant(16))
        )
    if kind == "f32":
        return x.value("f64_of_f32", value)
    return narrowed(x, x.value("f64_of_any", value, options=(FORMATS.index(kind), 0)), "f64", to)


@contextlib.contextmanager
def rounding(x: Instruction, mode: str | None) -> Iterator[None]:
    number = ROUNDINGS.index(mode or "rn")
    x.require(number < 4)
    if number:
        x.emit("set_rounding", options=[number])
    yield
    if number:
        x.emit("set_rounding", options=[0])


def narrowed(
    x: Instruction, value: int, kind: str, to: str, mode: str | None = "rn", saturates: bool = False
) -> int:
    """From f32 or f64."""
    if to == kind:
        return value
    if to == "f32":
        with rounding(x, mode):
            return x.value("f32_of_f64", value)
    if kind == "f32" and to in ("f16", "bf16") and mode == "rn" and not saturates:
        return x.value(f"{to}_of_f32", value)
    options = FORMATS.index(to), ROUNDINGS.index(mode or "rn") + 8 * saturates
    return x.value("any_of_f64", widened(x, value, kind, "f64"), options=options)


def _elements(x: Instruction, kind: str) -> list[int]:
    one = kind.removesuffix("x2")
    return x.unpacked(x.source(kind), bits_of(one), 1 + (one != kind))


def _size(x: Instruction, value: int, kind: str) -> int:
    return x.value("bits_and", value, x.constant(_sign(kind) - 1))


def _computed(x: Instruction, work: str, sources: list[int], keeps_nan: bool) -> int:
    if x.name == "rcp":
        one = int.from_bytes(struct.pack("<d" if work == "f64" else "<f", 1), "little")
        return x.value(f"div_{work}", x.constant(one), *sources)
    x.require(work == "f32" or x.name not in _ROUGH)
    name = f"{'fma' if x.name == 'mad' else x.name}_{work}"
    if x.name in ("min", "max") and len(sources) == 3:
        sources = [x.value(name, *sources[:2], options=(0, keeps_nan)), sources[2]]
    return x.value(name, *sources, options=(0, keeps_nan))


def _arithmetic(x: Instruction) -> None:
    whole, result, count = x.need(*TYPES), x.result(), _SOURCES.get(x.name, 1)
    kind, is_extreme = whole.removesuffix("x2"), x.name in ("min", "max")
    # As in `fma.f32.f16`, whose last source alone is as wide as the result.
    narrow = x.take("f16", "bf16") if whole == "f32" else None
    count += is_extreme and len(x.operands) == 3
    kinds = [narrow or kind] * (count - 1) + [kind]
    columns = [_elements(x, narrow if one == narrow else whole) for one in kinds]
    mode, flushes, clamp = x.take(*ROUNDINGS), x.has("ftz"), x.take("sat", "relu")
    keeps_nan, xors, takes_sizes = (is_extreme and x.has(one) for one in ("NaN", "xorsign", "abs"))
    x.drop("approx", "full")
    is_fused = bits_of(kind) == 16 and x.name == "fma"
    work, parts = "f64" if kind == "f64" or is_fused else "f32", []
    for given in zip(*columns, strict=True):
        sources = [
            widened(x, flushed(x, _size(x, y, kind) if takes_sizes else y, one, flushes), one, work)
            for y, one in zip(given, kinds, strict=True)
        ]
        with rounding(x, mode):
            value = (
                x.value("fma_to_odd", *sources)
                if is_fused
                else _computed(x, work, sources, keeps_nan)
            )
        if clamp:
            value = x.value(f"{'saturate' if clamp == 'sat' else clamp}_{work}", value)
        value = flushed(x, narrowed(x, value, work, kind), kind, flushes)
        if xors:
            value = _with_sign(x, value, x.value("bits_xor", *given), kind)
        parts.append(value)
    x.put(result, x.packed(parts, bits_of(kind)))


def _with_sign(x: Instruction, value: int, other: int, kind: str) -> int:
    sign = x.value("bits_and", other, x.constant(_sign(kind)))
    return x.value("bits_or", _size(x, value, kind), sign)


def _signed(x: Instruction) -> None:
    whole, result, flushes = x.need(*TYPES), x.result(), x.has("ftz")
    kind, parts = whole.removesuffix("x2"), []
    for given in _elements(x, whole):
        value = flushed(x, given, kind, flushes)
        if x.name == "neg":
            parts.append(x.value("bits_xor", value, x.constant(_sign(kind))))
        else:
            parts.append(
                _size(x, value, kind)
                if x.name == "abs"
                else _with_sign(x, x.source(kind), value, kind)
            )
    x.put(result, x.packed(parts, bits_of(kind)))


def _test(x: Instruction) -> None:
    kind, result = x.need("f32", "f64"), x.result()
    infinity = _EXPONENTS[kind]
    least = infinity & -infinity
    # Of the bits without the sign. The ISA counts zero as normal.
    first, last = {
        "finite": (0, infinity - 1),
        "infinite": (infinity, infinity),
        "number": (0, infinity),
        "notanumber": (infinity + 1, _sign(kind)),
        "subnormal": (1, least - 1),
        "normal": (least, infinity - 1),
    }[test := x.need("finite", "infinite", "number", "notanumber", "subnormal", "normal")]
    size = _size(x, x.source(kind), kind)
    past = x.value("sub", size, x.constant(first))
    truth = compared(x, "le", "u64", past, x.constant(last - first))
    if test == "normal":
        truth = x.value("bits_or", truth, compared(x, "eq", "u64", size, x.constant(0)))
    x.put(result, truth)


def _compare(x: Instruction) -> None:
    made = x.need(*SCALARS) if x.name == "set" else ""
    relation, whole, flushes = x.need(*_RELATIONS), x.need(*SCALARS), x.has("ftz")
    results, kind, truths = x.result_pair(), whole.removesuffix("x2"), []
    work = "f64" if kind == "f64" else "f32"
    for pair in zip(_elements(x, whole), _elements(x, whole), strict=True):
        if kind not in TYPES:
            x.require(relation in RELATIONS)
            truths.append(compared(x, relation, kind, *pair))
            continue
        a, b = (widened(x, flushed(x, y, kind, flushes), kind, work) for y in pair)
        truths.append(x.value(f"compare_{work}", a, b, options=(0, _RELATIONS[relation])))
    give_comparison(x, truths, made, results)


OPCODES: Opcodes = {
    **dict.fromkeys((*_SOURCES, *_ROUGH, "rcp", "sqrt", "rsqrt"), _arithmetic),
    **dict.fromkeys(("neg", "abs", "copysign"), _signed),
    **dict.fromkeys(("setp", "set"), _compare),
    "testp": _test,
}
