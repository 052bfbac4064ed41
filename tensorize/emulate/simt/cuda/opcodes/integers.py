"""Arithmetic and logic on integers."""

from __future__ import annotations

from collections.abc import Callable

from tensorize.emulate.simt.cuda.instruction import (
    INTEGERS,
    SCALARS,
    Instruction,
    Opcodes,
    bits_of,
    sign_of,
    spare,
)

PAIRS = ("s16x2", "u16x2")
# A bit for each of less, equal, greater and unordered.
RELATIONS = {
    "eq": 2,
    "ne": 5,
    "lt": 1,
    "le": 3,
    "gt": 4,
    "ge": 6,
    "lo": 1,
    "ls": 3,
    "hi": 4,
    "hs": 6,
}


def sized(x: Instruction, name: str, kind: str, *sources: int, option: int = 0) -> int:
    return x.value(f"{name}_{sign_of(kind)}", *sources, options=(spare(kind), option))


def compared(x: Instruction, relation: str, kind: str, a: int, b: int) -> int:
    return sized(x, "compare", kind, a, b, option=RELATIONS[relation])


def clamped(x: Instruction, value: int, kind: str, bits: int, is_signed: bool = True) -> int:
    """Of a value that fills its register."""
    wide, most = "s64" if is_signed else "u64", (1 << bits - (kind[0] == "s")) - 1
    if most < 1 << 64 - is_signed:
        value = sized(x, "min", wide, value, x.constant(most))
    least = x.constant(~most if kind[0] == "s" else 0)
    return sized(x, "max", wide, value, least) if is_signed else value


def _computes(
    compute: Callable[..., int], count: int, *others: str
) -> Callable[[Instruction], None]:
    """`compute` takes the instruction, its type and the sources."""

    def meaning(x: Instruction) -> None:
        kind, result = x.need(*INTEGERS, *others), x.result()
        sources = [x.source() for _ in range(count)]
        if kind not in PAIRS:
            return x.put(result, compute(x, kind, *sources))
        modifiers, parts = x.modifiers, []
        for halves in zip(*(x.unpacked(source, 16, 2) for source in sources), strict=True):
            x.modifiers = [*modifiers]
            parts.append(compute(x, kind[:3], *halves))
        return x.put(result, x.packed(parts, 16))

    return meaning


def _plain(name: str, count: int, *others: str) -> Callable[[Instruction], None]:
    def compute(x: Instruction, kind: str, *sources: int) -> int:
        return x.value(name, *sources, options=(spare(kind), 0))

    return _computes(compute, count, *others)


def _sum(x: Instruction, kind: str, a: int, b: int) -> int:
    name, carry = "sub" if x.name.startswith("sub") else "add", x.builder.carry
    if x.has("sat"):
        return clamped(x, x.value(name, x.extended(a, kind), x.extended(b, kind)), kind, 32)
    carries, unsigned = x.has("cc"), f"u{bits_of(kind)}"
    total, overflow = a, x.constant(0)
    for term in (b, carry) if x.name.endswith("c") else (b,):
        before, total = total, x.value(name, total, term)
        if carries:
            wrapped = compared(x, "lt" if name == "add" else "gt", unsigned, total, before)
            overflow = x.value("bits_or", overflow, wrapped)
    if carries:
        x.put(carry, overflow)
    return total


def _product(x: Instruction, kind: str, a: int, b: int, c: int | None = None) -> int:
    part = x.need("lo", "hi", "wide")
    if x.name.endswith("24"):
        narrow = kind[0] + "24"
        product = sized(x, "mad_wide", narrow, a, b, x.constant(0))
        product = x.value("shr_u", product, x.constant(16)) if part == "hi" else product
    elif part == "wide":
        return sized(x, "mad_wide", kind, a, b, x.constant(0) if c is None else c)
    elif part == "lo" and x.name == "mad" and c is not None and not x.modifiers:
        return x.value("mad", a, b, c)
    else:
        product = x.value("mul", a, b) if part == "lo" else sized(x, "mul_high", kind, a, b)
    return product if c is None else _sum(x, kind, product, c)


def _quotient(x: Instruction, kind: str, a: int, b: int) -> int:
    x.emit("divisor", (), [b], [spare(kind)])
    return sized(x, x.name, kind, a, b)


def _extreme(x: Instruction, kind: str, a: int, b: int) -> int:
    value = sized(x, x.name, kind, a, b)
    return sized(x, "max", kind, value, x.constant(0)) if x.has("relu") else value


def _negated(x: Instruction, kind: str, a: int) -> int:
    return x.value("sub", x.constant(0), a)


def _distance(x: Instruction, kind: str, a: int, b: int, c: int) -> int:
    most, least = (sized(x, name, kind, a, b) for name in ("max", "min"))
    return x.value("add", x.value("sub", most, least), c)


def _highest_bit(x: Instruction, kind: str, a: int) -> int:
    if kind[0] == "s":
        a = x.value("bits_xor", a, sized(x, "shr", kind, a, x.constant(63)))
    zeros = x.value("clz", a, options=(spare(kind), 0))
    if not x.has("shiftamt"):
        return x.value("sub", x.constant(bits_of(kind) - 1), zeros)
    return x.value("select", x.constant(-1), zeros, compared(x, "eq", kind, a, x.constant(0)))


def _amount(x: Instruction, value: int, mode: str) -> int:
    if mode == "wrap":
        return x.value("bits_and", value, x.constant(31))
    return sized(x, "min", "u32", value, x.constant(32))


def _funnel(x: Instruction, kind: str, low: int, high: int, count: int) -> int:
    amount = _amount(x, count, x.need("clamp", "wrap"))
    if x.need("l", "r") == "l":
        amount = x.value("sub", x.constant(32), amount)
    return x.value("shr_u", x.packed([low, high], 32), amount)


def _low_bits(x: Instruction, kind: str, a: int, count: int) -> int:
    return sized(x, "bfe", kind, a, x.constant(0), _amount(x, count, x.need("clamp", "wrap")))


def _mask(x: Instruction, kind: str, start: int, count: int) -> int:
    mode = x.need("clamp", "wrap")
    return x.value(
        "bfi", *map(x.constant, (-1, 0)), _amount(x, start, mode), _amount(x, count, mode)
    )


def _dot(x: Instruction, kind: str, a: int, b: int, total: int) -> int:
    other, count = x.need("u32", "s32"), int(x.name[2])
    first = 2 * (count == 2 and x.need("lo", "hi") == "hi")
    pairs = zip(x.unpacked(a, 32 // count, count), x.unpacked(b, 8, 4)[first:], strict=False)
    for left, right in pairs:
        factors = x.extended(left, f"{kind[0]}{32 // count}"), x.extended(right, f"{other[0]}8")
        total = x.value("mad", *factors, total)
    return total


def _select(x: Instruction) -> None:
    kind, result = x.need(*SCALARS), x.result()
    a, b = x.source(kind), x.source(kind)
    if x.name == "selp":
        return x.put(result, x.value("select", a, b, x.source()))
    by = x.need("s32", "f32")
    name = "compare_s" if by == "s32" else "compare_f32"
    test = x.value(name, x.source(by), x.constant(0), options=(32, RELATIONS["ge"]))
    return x.put(result, x.value("select", a, b, test))


def give_comparison(x: Instruction, truths: list[int], kind: str, results: tuple[int, int]) -> None:
    """Finishes `setp` and `set`. `truths` has one for each half of a pair. `kind` is `set`'s."""
    if x.name == "setp" and len(truths) == 1 and results[1] not in x.builder.temporaries:
        truths.append(x.value("bits_xor", truths[0], x.constant(1)))
    if how := x.take("and", "or", "xor"):
        other = x.source()
        truths = [x.value(f"bits_{how}", truth, other) for truth in truths]
    if x.name == "set":
        one = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}.get(kind.removesuffix("x2"), -1)
        values = [x.value("select", x.constant(one), x.constant(0), truth) for truth in truths]
        truths = [x.packed(values, 16)]
    for result, truth in zip(results, truths, strict=False):
        x.put(result, truth)


def _compare(x: Instruction) -> None:
    made = x.need(*SCALARS) if x.name == "set" else ""
    relation, kind, results = x.need(*RELATIONS), x.need(*INTEGERS), x.result_pair()
    give_comparison(x, [compared(x, relation, kind, x.source(), x.source())], made, results)


OPCODES: Opcodes = {
    **dict.fromkeys(("add", "addc", "sub", "subc"), _computes(_sum, 2, *PAIRS)),
    **dict.fromkeys(("mul", "mul24"), _computes(_product, 2)),
    **dict.fromkeys(("mad", "madc", "mad24"), _computes(_product, 3)),
    **dict.fromkeys(("div", "rem"), _computes(_quotient, 2)),
    **dict.fromkeys(("min", "max"), _computes(_extreme, 2, *PAIRS)),
    **dict.fromkeys(("dp4a", "dp2a"), _computes(_dot, 3)),
    **dict.fromkeys(("selp", "slct"), _select),
    **dict.fromkeys(("setp", "set"), _compare),
    **{name: _plain(f"bits_{name}", 2, "pred") for name in ("and", "or", "xor")},
    **{name: _plain(name, 1) for name in ("popc", "clz", "brev")},
    "neg": _computes(_negated, 1),
    "abs": _computes(lambda x, kind, a: sized(x, "max", kind, a, _negated(x, kind, a)), 1),
    "not": _computes(lambda x, _, a: x.value("bits_xor", a, x.constant(-1)), 1, "pred"),
    "cnot": _computes(lambda x, kind, a: compared(x, "eq", kind, a, x.constant(0)), 1),
    "sad": _computes(_distance, 3),
    "shl": _plain("shl", 2),
    "shr": _computes(lambda x, kind, *sources: sized(x, "shr", kind, *sources), 2),
    "shf": _computes(_funnel, 3),
    "bfe": _computes(lambda x, kind, *sources: sized(x, "bfe", kind, *sources), 3),
    "bfi": _plain("bfi", 4),
    "bfind": _computes(_highest_bit, 1),
    "bmsk": _computes(_mask, 2),
    "szext": _computes(_low_bits, 2),
    "lop3": _plain("lop3", 4),
    "prmt": _plain("prmt", 3),
}
