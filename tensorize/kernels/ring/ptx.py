"""Barriers, bulk copies and fences. An address is a load of its element."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tvm import tirx

from tensorize.intrin.nvidia import wgmma_emitters as text
from tensorize.intrin.nvidia.emitters import device_call
from tensorize.intrin.nvidia.wgmma_emitters import SHARED
from tensorize.kernels.simt.device import Statement
from tensorize.tir.expressions import Buffer, Expr, cast, load

# The call that stands for a tensor map until the lowering makes it a parameter.
TENSOR_MAP = "tensorize_tensor_map"
BARRIER = SHARED.format("barrier")
_IN_LEADER = (
    "  unsigned leader;\n"
    f'  asm("mapa.shared::cluster.u32 %0, %1, 0;" : "=r"(leader) : {BARRIER});\n'
)


def _asm(instruction: str, *inputs: str) -> str:
    return f'  asm volatile("{instruction};"\n    :: {", ".join(inputs)} : "memory");'


def _number(value: Expr | int, kind: str = "int") -> tuple[str, Expr]:
    return kind, tirx.const(value, "int32") if isinstance(value, int) else cast("int32", value)


def blocks_launched() -> Expr:
    return device_call("blocks_launched", "  return gridDim.x;", "int32")


def uniform(value: Expr) -> Expr:
    """A value that a warp's lanes share, such that the compiler knows it."""
    body = "  return __shfl_sync(0xFFFFFFFF, value, 0);"
    return device_call("uniform", body, "int32", value=_number(value))


def is_elected() -> Expr:
    """For one lane of a warp. Under any other test, each bulk copy becomes a loop over lanes."""
    body = (
        "  int elected;\n"
        '  asm volatile("{\\n.reg .pred p;\\nelect.sync _|p, 0xFFFFFFFF;\\n"\n'
        '    "selp.u32 %0, 1, 0, p;\\n}" : "=r"(elected));\n'
        "  return elected;"
    )
    return tirx.NE(device_call("is_elected", body, "int32"), tirx.const(0, "int32"))


def require_alignment(memory: Expr, nbytes: int) -> Statement:
    body = f"  if ((unsigned)__cvta_generic_to_shared(memory) % {nbytes}) __trap();"
    return device_call(f"require_alignment_{nbytes}", body, memory=("void*", memory))


def warp_barrier() -> Statement:
    return device_call("warp_barrier", "  __syncwarp();")


def set_registers(direction: str, count: int) -> Statement:
    body = f'  asm volatile("setmaxnreg.{direction}.sync.aligned.u32 {count};");'
    return device_call(f"registers_{direction}_{count}", body)


def initialise(barrier: Expr, arrivals: int) -> Statement:
    body = _asm("mbarrier.init.shared::cta.b64 [%0], %1", BARRIER, '"r"(arrivals)')
    return device_call("initialise", body, barrier=("void*", barrier), arrivals=_number(arrivals))


def publish_barriers() -> Statement:
    """To the copy engine, which completes on them."""
    return device_call("publish_barriers", text.volatile("fence.mbarrier_init.release.cluster"))


def arrive(barrier: Expr) -> Statement:
    body = _asm("mbarrier.arrive.shared::cta.b64 _, [%0]", BARRIER)
    return device_call("arrive", body, barrier=("void*", barrier))


def arrive_expecting(barrier: Expr, nbytes: int) -> Statement:
    body = _asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1", BARRIER, '"r"(bytes)')
    return device_call("arrive_expecting", body, barrier=("void*", barrier), bytes=_number(nbytes))


def await_phase(barrier: Expr, parity: Expr) -> Statement:
    """A new barrier counts as having completed a phase of parity 1."""
    body = text.awaiting_phase()
    return device_call("await_phase", body, barrier=("void*", barrier), parity=_number(parity))


def tensor_map(tensor: Buffer, fields: Mapping[str, Any]) -> Expr:
    return tirx.call_extern("uint64", TENSOR_MAP, load(tensor, [0]), json.dumps(fields))


def prefetch(address: Expr) -> Statement:
    body = _asm("prefetch.tensormap [%0]", '"l"(map)')
    return device_call("prefetch_map", body, map=("unsigned long long", address))


def copy_box(
    to: Expr,
    address: Expr,
    barrier: Expr,
    corner: Sequence[Expr],
    taps: Sequence[Expr],
    blocks: int,
    tells_leader: bool = False,
) -> Statement:
    """With `taps`, the filter's offset in each spatial dimension, the map is one for im2col.

    The box lands in so many blocks of the cluster, and counts on that barrier in each, or
    else in the first block of a pair.
    """
    numbers = {f"x{at}": _number(x) for at, x in enumerate(corner)}
    numbers |= {f"tap{at}": _number(x, "unsigned short") for at, x in enumerate(taps)}
    places = [f"%{3 + at}" for at in range(len(numbers))]
    to_all = [f'"h"((unsigned short){(1 << blocks) - 1})'] * (blocks > 1)
    form = f"{len(corner)}d.shared::cluster.global.{'im2col' if taps else 'tile'}"
    instruction = (
        f"cp.async.bulk.tensor.{form}.mbarrier::complete_tx::bytes"
        f"{'.multicast::cluster' * len(to_all)}{'.cta_group::2' * tells_leader} "
        f"[%0], [%1, {{{', '.join(places[: len(corner)])}}}], [%2]"
    ) + f", {{{', '.join(places[len(corner) :])}}}" * bool(taps)
    instruction += f", %{3 + len(places)}" * len(to_all)
    inputs = [f'"{"r" if kind == "int" else "h"}"({name})' for name, (kind, _) in numbers.items()]
    told = '"r"(leader)' if tells_leader else BARRIER
    body = _asm(instruction, SHARED.format("to"), '"l"(map)', told, *inputs, *to_all)
    body = _IN_LEADER * tells_leader + body
    ends = {"to": ("void*", to), "map": ("unsigned long long", address)}
    name = f"copy_{'im2col' if taps else 'box'}_{len(corner)}d" + f"_to_{blocks}" * len(to_all)
    name += "_in_pair" * tells_leader
    return device_call(name, body, "void", **ends, barrier=("void*", barrier), **numbers)


def store_box(address: Expr, source: Expr, corner: Sequence[Expr]) -> Statement:
    """As a group of its own."""
    numbers = {f"x{at}": _number(x) for at, x in enumerate(corner)}
    places = ", ".join(f"%{2 + at}" for at in range(len(corner)))
    form = f"{len(corner)}d.global.shared::cta.bulk_group"
    instruction = f"cp.async.bulk.tensor.{form} [%0, {{{places}}}], [%1]"
    body = _asm(instruction, '"l"(map)', SHARED.format("source"), *(f'"r"({x})' for x in numbers))
    body += "\n" + text.volatile("cp.async.bulk.commit_group")
    ends = {"map": ("unsigned long long", address), "source": ("void*", source)}
    return device_call(f"store_box_{len(corner)}d", body, "void", **ends, **numbers)


def await_stores(pending: int) -> Statement:
    """Until all but the last of this thread's have read their shared memory."""
    return device_call(
        f"await_stores_{pending}", text.volatile(f"cp.async.bulk.wait_group.read {pending}")
    )


def publish_to_copy_engine() -> Statement:
    """What this thread wrote to shared memory. `wgmma` reads by the same way."""
    return device_call("publish_to_copy_engine", text.TO_ASYNC_PROXY)


def meet(number: Expr | int, threads: int) -> Statement:
    """At one of the block's numbered barriers."""
    body = _asm(f"bar.sync %0, {threads}", '"r"(number)')
    return device_call(f"meet_{threads}", body, number=_number(number))


def pass_by(number: Expr | int, threads: int) -> Statement:
    """Count towards such a barrier, without waiting."""
    body = _asm(f"bar.arrive %0, {threads}", '"r"(number)')
    return device_call(f"pass_by_{threads}", body, number=_number(number))


def any_of(flag: Expr, number: int, threads: int) -> Expr:
    """Meet there, and learn whether any thread's flag is set."""
    body = (
        '  asm volatile("{\\n.reg .pred p;\\nsetp.ne.b32 p, %0, 0;\\n"\n'
        f'    "bar.red.or.pred p, {number}, {threads}, p;\\nselp.u32 %0, 1, 0, p;\\n}}"\n'
        '    : "+r"(flag) :: "memory");\n  return flag;'
    )
    return device_call(f"any_of_{threads}_at_{number}", body, "int32", flag=_number(flag))


def cluster_barrier() -> Statement:
    steps = "barrier.cluster.arrive.release", "barrier.cluster.wait.acquire"
    return device_call("cluster_barrier", "\n".join(map(text.volatile, steps)))


def arrive_in(block: Expr, barrier: Expr) -> Statement:
    """On the barrier that lies at the same place in that block of the cluster."""
    body = (
        '  asm volatile("{\\n.reg .b32 there;\\nmapa.shared::cluster.u32 there, %0, %1;\\n"\n'
        '    "mbarrier.arrive.shared::cluster.b64 _, [there];\\n}"\n'
        f'    :: {BARRIER}, "r"(block) : "memory");'
    )
    return device_call("arrive_in", body, block=_number(block), barrier=("void*", barrier))
