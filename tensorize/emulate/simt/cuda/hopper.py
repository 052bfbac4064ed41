"""Hopper's instructions: wgmma, bulk copies, mbarriers, and what gives warps their roles."""

from __future__ import annotations

from collections.abc import Callable

from tensorize.emulate.simt.cuda.opcodes import BITS, Meaning, Opcodes

# A cluster has one block here, so its shared memory is the block's.
SHARED = r"\.shared(?:::cta|::cluster)?"
SPACE = rf"({SHARED})?\.b64"
RELEASE, ACQUIRE = (rf"(?:\.{order}\.(?:cta|cluster))?" for order in ("release", "acquire"))
POLICY = r"(\.L2::cache_hint)?"
LOAD, STORE = r"\.mbarrier::complete_tx::bytes", r"\.bulk_group"
WGMMA = r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(\d+)\.(f32|s32)\.(\w+)\.(\w+)"


def _wgmma(in_registers: bool) -> Callable[..., Meaning | None]:
    def meaning(n: str, k: str, d: str, a: str, b: str) -> Meaning | None:
        columns, bits, is_integer = int(n), BITS.get(a, 0), d == "s32"
        same_kind = a == b or (bits == 8 == BITS.get(b) and (a[0] == "e") == (b[0] == "e"))
        step = 16 if is_integer and columns > 32 else 8
        if bits < 8 or int(k) * bits != 256 or not same_kind or is_integer != (a[0] in "su"):
            return None
        if columns % step or not 8 <= columns <= 256:
            return None
        sums = columns // 2
        immediates = 0 if is_integer else 2 + (bits == 16) * (1 if in_registers else 2)
        types = ", ".join(f"ptx::Type::{name}" for name in (a, b, d))
        return Meaning(
            f"ptx::wgmma(o, site, {{64, {n}, {k}, {types}}}, {int(in_registers)})",
            (sums + (4 if in_registers else 1) + 2 + immediates,),
            deferred=sums,
            lent=range(sums, sums + 4 * in_registers),
        )

    return meaning


def _on_barrier(
    code: str, operands: tuple[int, ...], results: int = 0
) -> Callable[[str | None], Meaning]:
    """`{}` in the code stands for the barrier, which is the first operand after the results."""
    return lambda space: Meaning(
        code.format(f"ptx::pointer(o[{results}], {int(bool(space))}, site)"), operands, results
    )


def _tensor_load(rank: str, mode: str | None, policy: str | None) -> Meaning:
    is_im2col = mode == ".im2col"
    count = 3 + int(rank) + is_im2col * (int(rank) - 2) + bool(policy)
    return Meaning(f"ptx::tensor_load(o, site, {rank}, {int(is_im2col)})", (count,))


def _tensor_store(rank: str, policy: str | None) -> Meaning:
    return Meaning(f"ptx::tensor_store(o, site, {rank})", (2 + int(rank) + bool(policy),))


def _does(code: str, *operands: int, results: int = 0) -> Callable[[], Meaning]:
    return lambda: Meaning(code, operands or (0,), results)


HOPPER_OPCODES: Opcodes = {
    # One pattern, spelt twice. The number of operands tells its two meanings apart.
    WGMMA: _wgmma(in_registers=False),
    f"(?:{WGMMA})": _wgmma(in_registers=True),
    r"wgmma\.fence\.sync\.aligned": _does("ptx::wgmma_fence(site)"),
    r"wgmma\.commit_group\.sync\.aligned": _does("ptx::wgmma_commit(site)"),
    r"wgmma\.wait_group\.sync\.aligned": _does("ptx::wgmma_wait(o[0], site)", 1),
    rf"mbarrier\.init{SPACE}": _on_barrier("ptx::mbarrier_init({}, o[1], site)", (2,)),
    rf"mbarrier\.inval{SPACE}": _on_barrier("ptx::mbarrier_inval({}, site)", (1,)),
    rf"mbarrier\.expect_tx(?:\.relaxed\.(?:cta|cluster))?{SPACE}": _on_barrier(
        "ptx::mbarrier_arrive({}, 0, o[1], site)", (2,)
    ),
    rf"mbarrier\.arrive{RELEASE}{SPACE}": _on_barrier(
        "o[0] = ptx::mbarrier_arrive({}, count == 3 ? o[2] : 1, 0, site)", (2, 3), 1
    ),
    rf"mbarrier\.arrive\.expect_tx{RELEASE}{SPACE}": _on_barrier(
        "o[0] = ptx::mbarrier_arrive({}, 1, o[2], site)", (3,), 1
    ),
    rf"mbarrier\.(?:try|test)_wait\.parity{ACQUIRE}{SPACE}": _on_barrier(
        "o[0] = ptx::mbarrier_try_wait({}, o[2], site)", (3, 4), 1
    ),
    rf"mbarrier\.(?:try|test)_wait{ACQUIRE}{SPACE}": _on_barrier(
        "o[0] = ptx::mbarrier_try_wait({}, o[2] % 2, site)", (3, 4), 1
    ),
    rf"cp\.async\.bulk\.tensor\.([1-5])d{SHARED}\.global(\.tile|\.im2col)?{LOAD}{POLICY}": (
        _tensor_load
    ),
    rf"cp\.async\.bulk\.tensor\.([1-5])d\.global{SHARED}(?:\.tile)?{STORE}{POLICY}": _tensor_store,
    rf"cp\.async\.bulk{SHARED}\.global{LOAD}": _does("ptx::bulk_load(o, site)", 4),
    rf"cp\.async\.bulk\.global{SHARED}{STORE}": _does("ptx::bulk_store(o, site)", 3),
    r"cp\.async\.bulk\.commit_group": _does("ptx::bulk_commit()"),
    r"cp\.async\.bulk\.wait_group(?:\.read)?": _does("ptx::bulk_wait(o[0])", 1),
    r"prefetch\.tensormap": _does("ptx::tensor_map_at(o[0], site)", 1),
    rf"fence\.proxy\.async(?:{SHARED})?": _does("simt_engine_fence()"),
    # It serves other blocks of a cluster. The block's own threads still need a barrier.
    r"fence\.mbarrier_init\.release\.cluster": _does(""),
    r"bar(?:rier)?(?:\.cta)?\.sync(?:\.aligned)?": _does(
        "ptx::named_barrier(o[0], count == 2 ? o[1] : 0, true, site)", 1, 2
    ),
    r"bar(?:rier)?(?:\.cta)?\.arrive(?:\.aligned)?": _does(
        "ptx::named_barrier(o[0], o[1], false, site)", 2
    ),
    r"elect\.sync": _does("ptx::elect(o, site)", 3, results=2),
    r"setmaxnreg\.inc\.sync\.aligned\.u32": _does("ptx::setmaxnreg(o[0], true, site)", 1),
    r"setmaxnreg\.dec\.sync\.aligned\.u32": _does("ptx::setmaxnreg(o[0], false, site)", 1),
}
