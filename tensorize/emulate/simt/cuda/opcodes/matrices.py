"""`mma`, `wmma`, `wgmma`, `ldmatrix` and `stmatrix`. The options are `ptx::ProductOption`."""

from __future__ import annotations

from tensorize.emulate.simt.arithmetic import SCALED_FOURS, TYPES, on_nvidia
from tensorize.emulate.simt.cuda.instruction import Instruction, Opcodes

_FLOAT8 = ("e4m3", "e5m2")
_NARROW = (*_FLOAT8, "e2m3", "e3m2", "e2m1")
_BITS = {"f16": 16, "bf16": 16, "tf32": 32, "f64": 64, "s8": 8, "u8": 8, "s4": 4, "u4": 4}
_BITS |= dict.fromkeys(_NARROW, 8) | {"f32": 32, "s32": 32}
_SUMS = ("f16", "f32", "f64", "s32")
_WMMA_SHAPES = {
    **dict.fromkeys(("f16", "bf16", "s8", "u8"), ((16, 16, 16), (32, 8, 16), (8, 32, 16))),
    **dict.fromkeys(("s4", "u4"), ((8, 8, 32),)),
    "tf32": ((16, 16, 8),),
    "f64": ((8, 8, 4),),
}


def _shape(x: Instruction) -> tuple[int, int, int]:
    x.needs("sync", "aligned")
    found = x.matching(r"m(\d{1,3})n(\d{1,3})k(\d{1,3})")
    if found is None:
        raise x.unknown()
    return int(found[1]), int(found[2]), int(found[3])


def _go_together(a: str, b: str, total: str) -> bool:
    if a[0] in "su":
        return b[0] in "su" and _BITS[a] == _BITS[b] < 32 and total == "s32"
    if a in _NARROW:
        return b in _NARROW and total in ("f16", "f32")
    return a == b and total in {"f16": ("f16", "f32"), "f64": ("f64",), "f32": ()}.get(a, ("f32",))


def _registers(elements: int, kind: str, threads: int = 32) -> int:
    return elements * _BITS[kind] // threads // (64 if kind == "f64" else 32)


def _options(
    x: Instruction, shape: tuple[int, ...], kinds: tuple[str, ...], counts: list[int]
) -> list[int]:
    return [*shape, *map(TYPES.index, kinds), *counts, kinds[2] == "s32" and x.has("satfinite")]


def _sparse_mma(x: Instruction, is_ordered: bool) -> None:
    m, n, k = shape = _shape(x)
    x.needs("row", "col")
    total, a, b = x.need("f16", "f32", "s32"), x.need(*_BITS), x.need(*_BITS)
    x.need(total)
    x.require(_go_together(a, b, total) and a in ("f16", "bf16", "s8", "u8"))
    x.require((m, n, k * _BITS[a]) == (16, 8, 512))
    counts = [_registers(m * n, total), 4, 4]
    results = x.results(counts[0])
    sources = [*x.sources(4, kind=a), *x.sources(4, kind=b), *x.sources(counts[0], kind=total)]
    sources.append(x.source())
    selector, how = x.number(range(64 // k)), on_nvidia(x.builder.capability, "mma", a, total)
    options = [*_options(x, shape, (a, b, total), counts), selector, is_ordered, *how]
    x.emit("sparse_mma", results, sources, options)


def _mma(x: Instruction) -> None:
    if sparse := x.take("sp", "sp::ordered_metadata"):
        return _sparse_mma(x, sparse != "sp")
    m, n, k = shape = _shape(x)
    x.needs("row", "col")
    total, a, b = x.need(*_SUMS), x.need(*_BITS), x.need(*_BITS)
    kind = x.take(*(f"kind::{name}" for name in ("f8f6f4", "mxf8f6f4", "mxf4", "mxf4nvf4"))) or ""
    is_packed = kind.startswith("kind::mxf4")
    runs = k / 4 if a == "f64" else k * (4 if is_packed else _BITS[a]) / 128
    depths = (1, 2, 4) if a == "f64" and m == 16 else (1, 2) if m == 16 else (1,)
    x.need(total)
    x.require(_go_together(a, b, total) and n == 8 and runs in depths)
    x.require(m == 16 or (m == 8 and total in ("s32", "f64")))
    x.require((runs == 2 and a in _NARROW) if kind else {a, b}.isdisjoint(_NARROW[2:]))
    x.require(not is_packed or a == b == "e2m1")
    counts = [_registers(m * n, total), m // 8 * int(runs), int(runs)]
    results = x.results(counts[0])
    sources = [
        *x.sources(counts[1], kind=a),
        *x.sources(counts[2], kind=b),
        *x.sources(counts[0], kind=total),
    ]
    scaling = [0, 0]
    if kind.startswith("kind::mx"):
        x.need("block_scale")
        x.require(total == "f32")
        count = x.matching(r"scale_vec::([24])X" if is_packed else r"scale_vec::(1)X")
        scaling = [k // int(count[1]) if count else 32, TYPES.index(x.need("ue8m0", "ue4m3"))]
        sources += [y for _ in "ab" for y in (x.source(), *x.sources(2))]
    how = SCALED_FOURS if is_packed else on_nvidia(x.builder.capability, "mma", a, total)
    return x.emit(
        "mma", results, sources, [*_options(x, shape, (a, b, total), counts), *scaling, *how]
    )


def _wmma(x: Instruction) -> None:
    verb = x.need("load", "store", "mma")
    m, n, k = shape = _shape(x)
    x.require(any(shape in shapes for shapes in _WMMA_SHAPES.values()))

    def held(elements: int, kind: str, is_factor: bool) -> int:
        x.require(shape in _WMMA_SHAPES.get(kind, ()) if is_factor else kind in _SUMS)
        x.require(is_factor or (kind == "f64") == (k == 4))
        return 8 if is_factor and kind == "f16" else _registers(elements, kind)

    if verb == "mma":
        x.need("row", "col")
        x.need("row", "col")
        x.take("rn")
        total = x.need(*_SUMS)
        a, b = (
            ("f16", "f16")
            if sum(y in _BITS for y in x.modifiers) < 3
            else (x.need(*_BITS), x.need(*_BITS))
        )
        given = x.need(*_SUMS)
        x.require(_go_together(a, b, total) and _go_together(a, b, given))
        counts = [held(m * n, total, False), held(m * k, a, True), held(n * k, b, True)]
        results = x.results(counts[0])
        sources = [*x.sources(counts[1], kind=a), *x.sources(counts[2], kind=b)]
        sources += x.sources(held(m * n, given, False), kind=given)
        how = on_nvidia(x.builder.capability, "wmma", a, total)
        options = [*_options(x, shape, (a, b, total), counts), 0, TYPES.index(given), *how]
        return x.emit("wmma", results, sources, options)
    which = x.need(*("abc" if verb == "load" else "d"))
    rows, columns = {"a": (m, k), "b": (n, k)}.get(which, (m, n))
    is_transposed, space, kind = (
        (x.need("row", "col") == "col") != (which == "b"),
        x.space(),
        x.need(*_BITS),
    )
    count = held(rows * columns, kind, which in "ab")
    x.require(_BITS[kind] >= 8 or not is_transposed)
    results = x.results(count) if verb == "load" else []
    space, base, offset = x.address(space)
    sources = [*([] if results else x.sources(count, kind=kind)), base]
    sources.append(x.source_or(rows if is_transposed else columns))
    options = [space, offset, rows, columns, TYPES.index(kind), is_transposed, not results]
    return x.emit("wmma_move", results, sources, options)


def _wgmma(x: Instruction) -> None:
    verb = x.need("mma_async", "fence", "commit_group", "wait_group")
    if verb != "mma_async":
        x.needs("sync", "aligned")
        left = [x.number(range(1 << 31))] if verb == "wait_group" else []
        return x.emit(f"wgmma_{verb.removesuffix('_group')}", options=left)
    m, n, k = shape = _shape(x)
    total, a, b = x.need("f16", "f32", "s32"), x.need(*_BITS), x.need(*_BITS)
    x.require(_go_together(a, b, total) and {a, b}.isdisjoint(_NARROW[2:]) and _BITS[a] >= 8)
    step = 16 if total == "s32" and n > 32 else 8
    x.require(m == 64 and k * _BITS[a] == 256 and 8 <= n <= 256 and n % step == 0)
    results, left = x.results(_registers(m * n, total, 128)), x.sources(1, 4)
    sources = [*left, x.source(), x.source()]
    sign = 1 if total == "s32" else x.number((1, -1)) * x.number((1, -1))
    has_majors = _BITS[a] == 16
    majors = [has_majors and len(left) == 1 and x.number((0, 1)), has_majors and x.number((0, 1))]
    how = on_nvidia(x.builder.capability, "wgmma", a, total)
    options = _options(x, shape, (a, b, total), [len(results), len(left), 1])
    return x.emit("wgmma", results, sources, [*options, 0, 0, *how, sign, *majors])


def _move_matrices(x: Instruction) -> None:
    x.needs("sync", "aligned")
    loads, space, is_transposed = x.name == "ldmatrix", x.space(), x.has("trans")
    count, size = int(x.need("x1", "x2", "x4")[1]), 2 if x.has("m8n8") else 1
    x.need(f"b{8 * size}")
    if size == 1:
        x.need("m16n16" if loads else "m16n8")
        x.require(is_transposed and count << loads <= 4)
        count <<= loads
    results = x.results(count) if loads else []
    space, base, offset = x.address(space)
    sources, options = (
        [*([] if loads else x.sources(count)), base],
        (space, offset, is_transposed, size),
    )
    x.emit("load_matrices" if loads else "store_matrices", results, sources, options)


OPCODES: Opcodes = {
    **dict.fromkeys(("ldmatrix", "stmatrix"), _move_matrices),
    "mma": _mma,
    "wmma": _wmma,
    "wgmma": _wgmma,
}
