"""Moves, loads, stores, atomics and addresses."""

from __future__ import annotations

from tensorize.emulate.simt.arithmetic import TYPES
from tensorize.emulate.simt.cuda.instruction import SCALARS, SCOPES, Instruction, Opcodes, bits_of
from tensorize.emulate.simt.cuda.opcodes.integers import compared
from tensorize.emulate.simt.cuda.spaces import RANK_SHIFT, SPACE_SHIFT, Space

# In the order of `ptx::Update::Operation`.
OPERATIONS = ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas")
# A strong access has 1, plus 1 if it acquires and 2 if it releases.
_ORDERS = {"volatile": 1, "relaxed": 1, "acquire": 2, "release": 3, "acq_rel": 4}
_TAGS = {Space.SHARED: 1, Space.CLUSTER: 1, Space.LOCAL: 2, Space.PARAMETER: 3}


def arithmetic_type(kind: str) -> int:
    """For an update, to which every integer is either signed or not."""
    return TYPES.index({"s": "s32", "u": "u8"}.get(kind[0], kind if kind in TYPES else "u8"))


def drop_hints(x: Instruction) -> None:
    if x.has("L2::cache_hint") and x.operands:
        x.read(x.operands.pop())
    while x.matching(r"L1::\w+|L2::(evict_\w+|\d+B)"):
        pass


def _move(x: Instruction) -> None:
    kind = x.need(*SCALARS, "pred", "b128")
    results = x.results(1, 2, 4)
    sources = x.sources(1, 2, 4, kind=kind)
    if len(results) > len(sources):
        count = len(results) // len(sources)
        sources = [
            y for one in sources for y in x.unpacked(one, bits_of(kind) // len(results), count)
        ]
    count, bits = len(sources) // len(results), bits_of(kind) // len(sources)
    values = [x.packed(sources[at : at + count], bits) for at in range(0, len(sources), count)]
    for result, value in zip(results, values, strict=True):
        x.put(result, value)


def _shape(x: Instruction) -> tuple[str, int]:
    """An element's type, and how many there are."""
    kind, count = x.need(*SCALARS, "b128"), int((x.take("v2", "v4", "v8") or "v1")[1])
    x.require(count * bits_of(kind) <= 256)
    return ("b64", 2 * count) if kind == "b128" else (kind, count)


def _access(x: Instruction) -> None:
    if x.name == "st" and x.has("async"):
        return _signalled(x, "exch")
    space, order, (kind, count) = x.space(), _ORDERS.get(x.take(*_ORDERS) or "", 0), _shape(x)
    order = order or x.has("cv")
    x.drop("weak", "mmio", "nc", "ca", "cg", "cs", "lu", "wb", "wt", *SCOPES)
    drop_hints(x)
    results = [] if x.name == "st" else x.results(count)
    space, base, offset = x.address(space)
    options = space, offset, bits_of(kind) // 8, order
    if not results:
        return x.emit("store", (), [*x.sources(count, kind=kind), base], options)
    x.emit("load", results, [base], options)
    for result in results if kind[0] == "s" else ():
        x.put(result, x.extended(result, kind))
    return None


def _signalled(x: Instruction, operation: str) -> None:
    x.need("mbarrier::complete_tx::bytes")
    x.drop("weak", "relaxed", "cluster")
    space, (kind, count) = x.space(), _shape(x)
    to, values, barrier = x.address(space), x.sources(count, kind=kind), x.address(space)
    options = to.offset, barrier.offset, bits_of(kind) // 8, space, OPERATIONS.index(operation)
    x.emit(
        "signalled_store", (), [*values, to.base, barrier.base], [*options, arithmetic_type(kind)]
    )


def _atomic(x: Instruction) -> None:
    operation = x.need(*OPERATIONS)
    if x.name == "red" and x.has("async"):
        return _signalled(x, operation)
    space, order, (whole, count) = x.space(), _ORDERS[x.take(*_ORDERS) or "relaxed"], _shape(x)
    x.drop("noftz", *SCOPES)
    drop_hints(x)
    x.require(count * bits_of(whole) <= 128 and (operation != "cas" or count == 1))
    kind = whole.removesuffix("x2")
    parts, results = bits_of(whole) // bits_of(kind), x.results(count) if x.name == "atom" else []
    space, base, offset = x.address(space)
    expected = x.source() if operation == "cas" else x.constant(0)
    values = [y for one in x.sources(count, kind=whole) for y in x.unpacked(one, 16, parts)]
    old = [x.builder.temporary() for _ in values]
    options = space, offset, bits_of(kind) // 8, order, OPERATIONS.index(operation)
    x.emit("atomic", old, [*values, expected, base], [*options, arithmetic_type(kind)])
    for at, result in enumerate(results):
        x.put(result, x.packed(old[at * parts : (at + 1) * parts], 16))
    return None


def _convert_address(x: Instruction) -> None:
    leaves, space, result = x.has("to"), x.space(), x.result()
    x.need("u64")
    x.require(space != Space.GENERIC)
    value, tag = x.source(), x.constant(_TAGS.get(space, 0) << SPACE_SHIFT)
    if space in _TAGS:
        value = (
            x.value("sub", value, tag) if leaves else x.value("add", x.extended(value, "u32"), tag)
        )
    x.put(result, value)


def _is_in_space(x: Instruction) -> None:
    space, result, address = x.space(), x.result(), x.source()
    x.require(space not in (Space.GENERIC, Space.CONSTANT))
    tag = x.value("shr_u", address, x.constant(SPACE_SHIFT))
    truth = compared(x, "eq", "u32", tag, x.constant(_TAGS.get(space, 0)))
    if space == Space.SHARED:
        own = compared(x, "eq", "u8", _rank_of(x, address), x.builder.special("%cluster_ctarank"))
        truth = x.value("bits_and", truth, own)
    x.put(result, truth)


def _rank_of(x: Instruction, address: int) -> int:
    return x.value("shr_u", address, x.constant(RANK_SHIFT), options=(32, 0))


def _map_address(x: Instruction) -> None:
    x.take("shared::cluster")
    x.need("u32", "u64")
    result, address = x.result(), x.source()
    if x.name == "getctarank":
        return x.put(result, _rank_of(x, address))
    return x.put(result, x.value("bfi", x.source(), address, *map(x.constant, (RANK_SHIFT, 8))))


def _prefetch(x: Instruction) -> None:
    if x.modifiers == ["tensormap"]:
        x.emit("check_map", (), [x.whole_address()])
    x.ignore()


def _policy(x: Instruction) -> None:
    x.put(x.result(), x.constant(0))
    x.ignore()


OPCODES: Opcodes = {
    **dict.fromkeys(("ld", "ldu", "st"), _access),
    **dict.fromkeys(("atom", "red"), _atomic),
    **dict.fromkeys(("mapa", "getctarank"), _map_address),
    **dict.fromkeys(
        ("prefetchu", "applypriority", "nanosleep", "griddepcontrol"), Instruction.ignore
    ),
    "mov": _move,
    "cvta": _convert_address,
    "isspacep": _is_in_space,
    "prefetch": _prefetch,
    "createpolicy": _policy,
}
