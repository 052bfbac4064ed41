"""What the lanes of a warp tell each other."""

from __future__ import annotations

from tensorize.emulate.simt.cuda.instruction import Instruction, Opcodes, spare
from tensorize.emulate.simt.cuda.opcodes.integers import compared
from tensorize.emulate.simt.cuda.opcodes.movement import OPERATIONS, arithmetic_type

_SHUFFLES = ("up", "down", "bfly", "idx")


def _shuffle(x: Instruction) -> None:
    x.needs("sync", "b32")
    kind, results = _SHUFFLES.index(x.need(*_SHUFFLES)), x.result_pair()
    x.emit("shuffle", results, [x.source() for _ in range(4)], [kind])


def _vote(x: Instruction) -> None:
    x.need("sync")
    x.need("pred", "b32")
    mode, result = x.need("all", "any", "uni", "ballot"), x.result()
    votes, members = x.builder.temporary(), x.builder.temporary()
    x.emit("ballot", [votes, members], [x.source(), x.source()])
    if mode == "uni":
        none, every = (compared(x, "eq", "u32", votes, y) for y in (x.constant(0), members))
        votes = x.value("bits_or", none, every)
    elif mode != "ballot":
        relation, other = ("eq", members) if mode == "all" else ("ne", x.constant(0))
        votes = compared(x, relation, "u32", votes, other)
    x.put(result, votes)


def _match(x: Instruction) -> None:
    x.need("sync")
    mode, kind, (result, all_agree) = x.need("any", "all"), x.need("b32", "b64"), x.result_pair()
    alike, members = x.builder.temporary(), x.builder.temporary()
    x.emit("match", [alike, members], [x.source(), x.source()], [spare(kind)])
    if mode == "all":
        agree = compared(x, "eq", "u32", alike, members)
        alike = x.value("select", members, x.constant(0), agree)
        x.put(all_agree, agree)
    x.put(result, alike)


def _reduce(x: Instruction) -> None:
    x.need("sync")
    operation, kind, result = (
        x.need(*OPERATIONS[:6]),
        x.need("u32", "s32", "b32", "f32"),
        x.result(),
    )
    value, mask, keeps_nan = x.source(kind), x.source(), kind == "f32" and x.has("NaN")
    if kind == "f32" and x.has("abs"):
        value = x.value("bits_and", value, x.constant(0x7FFFFFFF))
    total = x.value(
        "redux", value, mask, options=(OPERATIONS.index(operation), arithmetic_type(kind))
    )
    if keeps_nan:
        is_nan = x.value("compare_f32", value, value, options=(0, 8))
        options = OPERATIONS.index("or"), arithmetic_type("u32")
        total = x.value(
            "select", x.constant(0x7FFFFFFF), total, x.value("redux", is_nan, mask, options=options)
        )
    x.put(result, total)


def _elect(x: Instruction) -> None:
    x.need("sync")
    x.emit("elect", x.result_pair(), [x.source()])


def _active(x: Instruction) -> None:
    x.need("b32")
    x.emit("active_lanes", [x.result()])


def _transpose(x: Instruction) -> None:
    x.needs("sync", "aligned", "m8n8", "trans", "b16")
    x.emit("transpose", [x.result()], [x.source()])


OPCODES: Opcodes = {
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _reduce,
    "elect": _elect,
    "activemask": _active,
    "movmatrix": _transpose,
}
