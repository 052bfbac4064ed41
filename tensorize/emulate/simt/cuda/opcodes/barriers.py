"""Barriers, mbarriers and fences."""

from __future__ import annotations

from tensorize.emulate.simt.cuda.instruction import SCOPES, Instruction, Opcodes
from tensorize.emulate.simt.cuda.opcodes.integers import compared

_ORDERS = ("relaxed", "acquire", "release", "acq_rel", "sc")


def _barrier(x: Instruction) -> None:
    if x.name == "bar" and x.has("warp"):
        x.need("sync")
        return x.emit("warp_barrier", (), [x.source()])
    is_aligned = x.has("aligned") or x.name == "bar"
    if x.name == "barrier" and x.has("cluster"):
        x.drop(*_ORDERS)
        return x.emit(f"cluster_{x.need('arrive', 'wait')}")
    x.drop("cta")
    kind = x.need("sync", "arrive", "red")
    if kind != "red":
        sources = x.source(), x.source_or(0), x.constant(0)
        x.emit("arrive", (), sources, (kind == "sync", is_aligned))
        return x.emit("await_barrier") if kind == "sync" else None
    how, _, result, name = (
        x.need("popc", "and", "or"),
        x.need("u32", "pred"),
        x.result(),
        x.source(),
    )
    threads = x.source() if len(x.operands) > 1 else x.constant(0)
    x.emit("arrive", (), (name, threads, x.source()), (True, is_aligned))
    votes, voters = x.builder.temporary(), x.builder.temporary()
    x.emit("await_barrier", (votes, voters))
    if how != "popc":
        relation, other = ("eq", voters) if how == "and" else ("ne", x.constant(0))
        votes = compared(x, relation, "u32", votes, other)
    return x.put(result, votes)


def _fence(x: Instruction) -> None:
    x.drop(*_ORDERS)
    scope = x.take(*SCOPES, "gl")
    if x.has("mbarrier_init"):
        return x.emit("mbarrier_init_fence")
    if not x.has("proxy"):
        x.require(scope)
        x.matching(r"sync_restrict::shared::\w+")
        return x.emit("fence", options=[scope != "cta"])
    if x.has("tensormap::generic", "alias"):
        return x.ignore()
    x.need("async", "async::generic")
    x.matching(r"sync_restrict::shared::\w+")
    if x.take("global", "shared::cta", "shared::cluster") != "global":
        x.emit("proxy_fence")
    return None


def _mbarrier(x: Instruction) -> None:
    x.drop("b64", "noComplete", "cta", "cluster", *_ORDERS)
    space, zero = x.space(), x.constant(0)
    verb = x.need(
        "init",
        "inval",
        "arrive",
        "arrive_drop",
        "expect_tx",
        "complete_tx",
        "try_wait",
        "test_wait",
    )
    returns = verb.startswith(("arrive", "t"))
    result = x.result() if returns else x.builder.temporary()
    space, base, offset = x.address(space)
    if verb in ("init", "inval"):
        return x.emit(
            f"mbarrier_{verb}",
            (),
            [x.source(), base] if verb == "init" else [base],
            (space, offset),
        )
    if verb.endswith("wait"):
        parity = x.source() if x.has("parity") else x.value("bits_and", x.source(), x.constant(1))
        if verb == "try_wait":
            x.source_or(0)  # how long it may sleep
        return x.emit("mbarrier_try_wait", [result], [parity, base], (space, offset))
    if not returns:
        counted = zero, x.source() if verb == "expect_tx" else x.value("sub", zero, x.source())
    else:
        counted = (x.constant(1), x.source()) if x.has("expect_tx") else (x.source_or(1), zero)
    return x.emit(
        "mbarrier_arrive", [result], [*counted, base], (space, offset, verb == "arrive_drop")
    )


def _registers(x: Instruction) -> None:
    x.needs("sync", "aligned", "u32")
    x.emit("setmaxnreg", options=(x.number(range(24, 257, 8)), x.need("inc", "dec") == "inc"))


OPCODES: Opcodes = {
    **dict.fromkeys(("bar", "barrier"), _barrier),
    **dict.fromkeys(("fence", "membar"), _fence),
    **dict.fromkeys(("trap", "brkpt"), lambda x: x.emit("trap")),
    "mbarrier": _mbarrier,
    "setmaxnreg": _registers,
}
