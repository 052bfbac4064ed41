"""Blackwell's products in tensor memory."""

from __future__ import annotations

from tensorize.emulate.simt.arithmetic import SCALED_FOURS, on_nvidia
from tensorize.emulate.simt.cuda.instruction import Instruction, Opcodes
from tensorize.emulate.simt.cuda.spaces import Space

# `ptx::Kind`, and a type that stands for the kind's factors.
_KINDS = {
    "kind::f16": (0, "f16"),
    "kind::tf32": (1, "tf32"),
    "kind::f8f6f4": (2, "e4m3"),
    "kind::i8": (3, "s8"),
    "kind::mxf8f6f4": (4, "e4m3"),
    "kind::mxf4": (5, "e2m1"),
    "kind::mxf4nvf4": (5, "e2m1"),
}
# In the order of `tensor_move`, with the registers of one repeat.
_SHAPES = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4, "16x32bx2": 1}
# The rows and their bytes, and which 32 rows each quarter of the lanes gets.
_COPIES = {
    ("128x256b", None): (128, 32, 0b11100100),
    ("128x128b", None): (128, 16, 0b11100100),
    ("64x128b", "warpx2::02_13"): (64, 16, 0b01000100),
    ("64x128b", "warpx2::01_23"): (64, 16, 0b01010000),
    ("32x128b", "warpx4"): (32, 16, 0),
}


def _blocks(x: Instruction) -> int:
    return int(x.need("cta_group::1", "cta_group::2")[-1])


def _allocation(x: Instruction, verb: str) -> None:
    _blocks(x)
    x.needs("sync", "aligned")
    if verb == "relinquish_alloc_permit":
        return x.emit("tensor_relinquish")
    x.need("b32")
    if verb == "dealloc":
        return x.emit("tensor_dealloc", (), (x.source(), x.source()))
    space, base, offset = x.address(x.space())
    return x.emit("tensor_alloc", (), (base, x.source()), (space, offset))


def _move(x: Instruction, verb: str) -> None:
    x.needs("sync", "aligned", "b32")
    shape, repeats = x.need(*_SHAPES), int(x.need(*(f"x{1 << n}" for n in range(8)))[1:])
    count, packs = repeats * _SHAPES[shape], x.has("pack::16b" if verb == "ld" else "unpack::16b")
    results = x.results(count) if verb == "ld" else []
    _, base, offset = x.address(Space.GENERIC)
    apart = x.number(range(512)) if shape == "16x32bx2" else 0
    sources = [*([] if results else x.sources(count)), base]
    x.emit(
        "tensor_move",
        results,
        sources,
        (offset, list(_SHAPES).index(shape), apart, packs, not results),
    )


def _wait(x: Instruction, verb: str) -> None:
    x.needs("sync", "aligned")
    x.emit("tensor_wait", options=[verb == "wait::st"])


def _product(x: Instruction, _: str) -> None:
    blocks, (kind, factor) = _blocks(x), _KINDS[x.need(*_KINDS)]
    x.matching(r"collector::a::\w+")
    total, is_held = x.whole_address(), x.peek().startswith("[")
    sources = [total, x.whole_address() if is_held else x.source(), x.source(), x.source()]
    block = 0
    if kind >= 4:
        x.need("block_scale")
        fine = x.take("scale_vec::1X", "scale_vec::2X", "scale_vec::4X", "block16", "block32")
        block = 16 if fine in ("scale_vec::4X", "block16") else 32
        rest = [x.whole_address(), x.whole_address()]
    else:
        rest = x.sources(4 * blocks) if x.peek().startswith("{") else []
    sources += [x.source(), *rest]
    shrink = x.number(range(16)) if x.operands and kind < 2 else 0
    totals = ("s32", "s32") if factor == "s8" else ("f32", "f16")
    hows = (SCALED_FOURS if kind == 5 else on_nvidia(100, "tcgen05", factor, y) for y in totals)
    x.emit(
        "tensor_mma",
        (),
        sources,
        [blocks, kind, is_held, block, shrink, *(y for how in hows for y in how)],
    )


def _copy(x: Instruction, _: str) -> None:
    shape = x.need(*(shape for shape, _ in _COPIES))
    form = _COPIES.get((shape, x.take("warpx2::02_13", "warpx2::01_23", "warpx4")))
    if form is None:
        raise x.unknown()
    x.emit("tensor_copy", (), (x.whole_address(), x.source()), (_blocks(x), *form))


def _commit(x: Instruction, _: str) -> None:
    _blocks(x)
    x.needs("mbarrier::arrive::one", "b64")
    space, base, offset = x.address(x.space())
    mask = x.source() if x.has("multicast::cluster") else x.constant(0)
    x.emit("tensor_commit", (), (base, mask), (space, offset))


_VERBS = {
    **dict.fromkeys(("alloc", "dealloc", "relinquish_alloc_permit"), _allocation),
    **dict.fromkeys(("ld", "st"), _move),
    **dict.fromkeys(("wait::ld", "wait::st"), _wait),
    # These only keep the assembler from moving code, and Triton's kernels run without them.
    **dict.fromkeys(("fence::before_thread_sync", "fence::after_thread_sync"), lambda *_: None),
    "mma": _product,
    "cp": _copy,
    "commit": _commit,
}


def _tcgen05(x: Instruction) -> None:
    x.require({"sp", "ws", "red"}.isdisjoint(x.modifiers))
    verb = x.need(*_VERBS)
    _VERBS[verb](x, verb)


OPCODES: Opcodes = {"tcgen05": _tcgen05}
