"""`cvt`."""

from __future__ import annotations

from tensorize.emulate.simt.cuda.instruction import Instruction, Opcodes, bits_of, sign_of, spare
from tensorize.emulate.simt.cuda.opcodes.floats import (
    ROUNDINGS,
    flushed,
    narrowed,
    rounding,
    widened,
)
from tensorize.emulate.simt.cuda.opcodes.integers import clamped

_INTEGERS = tuple(f"{sign}{bits}" for sign in "us" for bits in (8, 16, 32, 64))
_FLOATS = ("f16", "bf16", "f32", "f64")
# The bits of one of each pair.
_PAIRS = {"f16x2": 16, "bf16x2": 16, "e2m1x2": 4} | {
    f"{name}x2": 8 for name in ("e4m3", "e5m2", "e2m3", "e3m2", "ue8m0")
}
_TO_WHOLE = tuple(f"{mode}i" for mode in ROUNDINGS[:4])


def _pack(x: Instruction) -> None:
    to = x.need(*(f"{sign}{bits}" for sign in "us" for bits in (2, 4, 8, 16)))
    x.needs("sat", "s32")
    x.take("b32")
    result, bits = x.result(), bits_of(to)
    high, low = (clamped(x, x.extended(x.source(), "s32"), to, bits) for _ in "ab")
    x.put(result, x.packed([low, high, *([x.source()] if bits < 16 else [])], bits))


def _between_integers(x: Instruction, value: int, kind: str, to: str) -> int:
    if x.has("sat"):
        return clamped(x, x.extended(value, kind), to, bits_of(to), kind[0] == "s")
    # The register may be wider than the type.
    if bits_of(to) <= bits_of(kind):
        return x.extended(value, to)
    value = x.extended(value, kind)
    return x.extended(value, to) if kind[0] + to[0] == "su" else value


def _to_integer(x: Instruction, value: int, kind: str, to: str) -> int:
    x.drop("sat")
    value = widened(x, flushed(x, value, kind, x.has("ftz") and kind == "f32"), kind, "f64")
    value = x.value("whole_f64", value, options=(0, _TO_WHOLE.index(x.need(*_TO_WHOLE))))
    for_nan = 1 << bits_of(to) - 1 if kind == "f64" or bits_of(to) == 64 else 0
    return x.value("integer_of_f64", value, x.constant(for_nan), options=(spare(to), to[0] == "s"))


def _to_floats(x: Instruction, values: list[int], kind: str, to: str) -> list[int]:
    mode, whole, flushes = x.take(*ROUNDINGS), x.take(*_TO_WHOLE), x.has("ftz")
    clamp, saturates = x.take("sat", "relu"), x.has("satfinite")
    is_wide = "f64" in (kind, to) or (kind in _INTEGERS and to != "f32" and bits_of(kind) > 16)
    work, made = "f64" if is_wide else "f32", []
    for value in values:
        if kind in _INTEGERS:
            with rounding(x, mode):
                value = x.value(f"{work}_of_{sign_of(kind)}", value, options=(spare(kind), 0))
        else:
            value = widened(x, flushed(x, value, kind, flushes and kind == "f32"), kind, work)
        if whole:
            value = x.value(f"whole_{work}", value, options=(0, _TO_WHOLE.index(whole)))
        if clamp:
            value = x.value(f"{'saturate' if clamp == 'sat' else clamp}_{work}", value)
        value = narrowed(x, value, work, to, mode or "rn", saturates)
        made.append(flushed(x, value, to, flushes and to == "f32"))
    return made


def _convert(x: Instruction) -> None:
    if x.has("pack"):
        return _pack(x)
    to, kind = x.need(*_INTEGERS, *_FLOATS, *_PAIRS, "tf32"), x.need(*_INTEGERS, *_FLOATS, *_PAIRS)
    result, value = x.result(), x.source(kind)
    if to in _PAIRS:
        x.require(kind in _PAIRS or kind == "f32")
        values = x.unpacked(value, _PAIRS[kind], 2) if kind in _PAIRS else [x.source(kind), value]
        halves = _to_floats(x, values, kind.removesuffix("x2"), to.removesuffix("x2"))
        return x.put(result, x.packed(halves, _PAIRS[to]))
    x.require(kind not in _PAIRS)
    if to not in _INTEGERS:
        return x.put(result, _to_floats(x, [value], kind, to)[0])
    return x.put(
        result, (_between_integers if kind in _INTEGERS else _to_integer)(x, value, kind, to)
    )


OPCODES: Opcodes = {"cvt": _convert}
