"""Asynchronous copies, and the tensor maps that describe some."""

from __future__ import annotations

from tensorize.emulate.simt.cuda.builder import Address
from tensorize.emulate.simt.cuda.instruction import SCALARS, SCOPES, Instruction, Opcodes, bits_of
from tensorize.emulate.simt.cuda.opcodes.movement import OPERATIONS, arithmetic_type, drop_hints
from tensorize.emulate.simt.cuda.spaces import Space

_SIGNALS, _GROUPS = "mbarrier::complete_tx::bytes", range(1 << 31)
_SHARED = Space.SHARED, Space.CLUSTER
# In the order of `replace_in_map`. Those from the third to the sixth name a dimension.
_FIELDS = (
    *("global_address", "rank", "box_dim", "global_dim", "global_stride", "element_stride"),
    *("elemtype", "interleave_layout", "swizzle_mode", "swizzle_atomicity", "fill_mode"),
)


def _copy(x: Instruction) -> None:
    x.need("async")
    if x.has("bulk"):
        return _bulk(x)
    if x.has("mbarrier"):
        x.needs("arrive", "b64")
        space, base, offset = x.address(x.space())
        return x.emit("signal_copies", (), [base], (space, offset, x.has("noinc")))
    if verb := x.take("commit_group", "wait_group", "wait_all"):
        if verb != "wait_group":
            x.emit("commit_copies")
        if verb != "commit_group":
            x.emit("await_copies", options=[x.number(_GROUPS) if verb == "wait_group" else 0])
        return None
    sizes = (16,) if x.need("ca", "cg") == "cg" else (4, 8, 16)
    x.require((x.space(), x.space()) == (Space.SHARED, Space.GLOBAL))
    drop_hints(x)
    to, source, size = x.address(Space.SHARED), x.address(Space.GLOBAL), x.number(sizes)
    given = x.source_or(size)
    if given in x.builder.predicates:  # whether to ignore the source
        given = x.value("select", x.constant(0), x.constant(size), given)
    return x.emit("copy", (), (to.base, source.base, given), (to.offset, source.offset, size))


def _emit_bulk(
    x: Instruction,
    name: str,
    places: tuple[Address, Address, Address],
    mask: int,
    rest: list[int],
    *options: int,
) -> None:
    """`places` are the shared one, the other and the barrier. See `ptx::BulkOption`."""
    sources = [*(place.base for place in places), mask, *rest]
    x.emit(name, (), sources, [*(place.offset for place in places), places[0].space, *options])


def _bulk(x: Instruction) -> None:
    if x.has("prefetch"):
        return x.ignore()
    if x.has("commit_group"):
        return x.emit("bulk_commit")
    if x.has("wait_group"):
        x.drop("read")
        return x.emit("bulk_wait", options=[x.number(_GROUPS)])
    rank = int(x.need("1d", "2d", "3d", "4d", "5d")[0]) if x.has("tensor") else 0
    spaces, zero = (x.space(), x.space()), x.constant(0)
    operation = OPERATIONS.index(x.need(*OPERATIONS[:8]) if x.has("reduce") else "exch")
    is_im2col = bool(rank) and x.take("tile", "im2col") == "im2col"
    drop_hints(x)
    x.require(not is_im2col or rank > 2)

    def tensor_or_run() -> tuple[Address, list[int]]:
        return x.address(Space.GENERIC if rank else Space.GLOBAL), x.sources(rank) if rank else []

    if spaces == (Space.GLOBAL, Space.SHARED):
        x.need("bulk_group")
        x.drop("noftz")
        x.require(not is_im2col)
        kind = "b8" if rank or OPERATIONS[operation] == "exch" else x.need(*SCALARS)
        (to, corner), source = tensor_or_run(), x.address(Space.SHARED)
        options = False, rank, operation, arithmetic_type(kind), bits_of(kind) // 8
        name = "tensor_store" if rank else "bulk_store"
        return _emit_bulk(x, name, (source, to, source), zero, corner or [x.source()], *options)
    is_sent = spaces == (Space.CLUSTER, Space.SHARED) and not rank
    x.need(_SIGNALS)
    x.require(OPERATIONS[operation] == "exch")
    x.require(is_sent or (spaces[0] in _SHARED and spaces[1] == Space.GLOBAL))
    to, (source, rest) = (
        x.address(spaces[0]),
        (x.address(Space.SHARED), []) if is_sent else tensor_or_run(),
    )
    rest = rest or [x.source()]
    barrier = x.address(spaces[0])
    rest += x.sources(rank - 2) if is_im2col else []
    mask = x.source() if x.has("multicast::cluster") else zero
    by_pairs = x.take("cta_group::1", "cta_group::2") == "cta_group::2"
    name = "tensor_load" if rank else "bulk_send" if is_sent else "bulk_load"
    return _emit_bulk(
        x, name, (to._replace(space=spaces[0]), source, barrier), mask, rest, by_pairs, rank
    )


def _tensor_map(x: Instruction) -> None:
    if x.has("cp_fenceproxy"):
        x.drop("global", "shared::cta", "tensormap::generic", "release", "sync", "aligned", *SCOPES)
        to, source, _ = x.address(Space.GLOBAL), x.address(Space.SHARED), x.number([128])
        return x.emit("publish_map", (), (to.base, source.base), (to.offset, source.offset))
    x.needs("replace", "tile", "b1024")
    x.need("b32", "b64")
    field, (space, base, offset) = _FIELDS.index(x.need(*_FIELDS)), x.address(x.space())
    dimension = x.number(range(5)) if 2 <= field <= 5 else 0
    return x.emit("replace_in_map", (), (base, x.source()), (space, offset, field, dimension))


def _launch_control(x: Instruction) -> None:
    x.need("b128")
    if x.has("try_cancel"):
        x.needs("async", _SIGNALS)
        space, mask = x.space(), x.constant(0)
        to, barrier = x.address(space), x.address(space)
        if x.has("multicast::cluster::all"):
            size = x.value("shl", x.constant(1), x.builder.special("%cluster_nctarank"))
            mask = x.value("sub", size, x.constant(1))
        return _emit_bulk(x, "take_cluster", (to, to, barrier), mask, [], False)
    x.need("query_cancel")
    x.need("pred", "b32")
    x.take("v4")
    asked = {"is_canceled": [3], "get_first_ctaid": [0, 1, 2, 3]}
    asked |= {f"get_first_ctaid::{axis}": [at] for at, axis in enumerate("xyz")}
    wanted = asked[x.need(*asked)]
    results = x.results(len(wanted))
    words = [y for half in x.sources(2) for y in x.unpacked(half, 32, 2)]
    for result, at in zip(results, wanted, strict=True):
        x.put(result, words[at])
    return None


OPCODES: Opcodes = {"cp": _copy, "tensormap": _tensor_map, "clusterlaunchcontrol": _launch_control}
