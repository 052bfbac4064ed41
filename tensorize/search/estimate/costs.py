"""What a configuration costs, in cycles of an idealised chip. Costs rank; they are not times.

Each kind of kernel has an analytic model of its traffic and its work, which must guess what the
compiler will make of the code. Here those guesses give way to the compiled code's own figures.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorize.kernels.cpu.blocks.space import BlockSpace
from tensorize.kernels.cpu.default import LATENCY
from tensorize.kernels.cpu.features import costs_of, cycles_of
from tensorize.kernels.cpu.space import CpuSpace
from tensorize.kernels.cpu.winograd.space import WinogradSpace, time_of
from tensorize.kernels.kernel import Config, Kernel
from tensorize.kernels.ring.tiling import RingTiling
from tensorize.kernels.sme import costs as sme_costs
from tensorize.kernels.sme.space import SmeSpace
from tensorize.search.estimate.listing import MachineCode, read_kernel
from tensorize.targets.target import Built

# The products of a kernel that has no instruction, in every instruction set that we compile for.
PLAIN_PRODUCT = r"\b([FD]FMA|v_(pk_)?fmac?_f|mad\s|vfmadd|v?mulp[sd]|v?pmul|f?mla\s|f?mul\s+v)"
# A GPU's processor issues an instruction for about this many lanes in a cycle, and its first
# cache, where spilt registers go, moves this many bytes.
ISSUED_LANES, SPILL_BYTES_PER_CYCLE = 128, 64
# A CPU's instructions in a cycle, and the share of its traffic that prefetching does not hide.
ISSUE_WIDTH, UNHIDDEN_TRAFFIC = 4, 0.5
# The cycles of an instruction on whole tiles, as AMX's are. The analytic model counts a vector's.
TILE_LATENCY = 52
# A memory operand and a store, in x86's AT&T syntax and in AArch64's.
MEMORY = re.compile(r"\(,?%|\[(x\d|sp)")
STORE = re.compile(r"^st|\)\s*$")
NO_ACCESS = re.compile(r"lea|nop|prefetch|prfm")


class Compiled(NamedTuple):
    # For each thread; 0 where the compiler does not say.
    registers: int
    spill_bytes: int
    code: MachineCode | None


def compiled_figures(kernel: Kernel, built: Built, symbol: str) -> Compiled:
    assert kernel.mapping is not None
    instruction = kernel.mapping.instruction
    product = instruction.disassembly if instruction else PLAIN_PRODUCT
    code = read_kernel(built.listings, symbol, product)
    facts: Mapping[str, Any] = built.facts.get("kernels", {}).get(symbol, {})
    return Compiled(facts.get("registers", 0), facts.get("spill_bytes", 0), code)


@functools.singledispatch
def cost(space: Any, config: Config, compiled: Compiled | None = None) -> float:
    """Without `compiled`, the analytic model alone. This form is for every GPU."""
    tiling = space.tiling(config)
    if compiled is None:
        return tiling.cycles
    if isinstance(tiling, RingTiling):  # a few instructions do all its work, so they say little
        return tiling.cycles * (1 + compiled.spill_bytes / SPILL_BYTES_PER_CYCLE)
    device, (products, shared, memory) = space.problem.device, tiling.tile_cycles
    issue = _instructions_of_a_warp(tiling, compiled.code) * tiling.threads / ISSUED_LANES
    spills = 2 * compiled.spill_bytes * tiling.threads / SPILL_BYTES_PER_CYCLE
    # A fresh tiling, whose cached guesses are filled in before it can make them.
    actual = space.tiling(config)
    vars(actual)["registers"] = min(compiled.registers or tiling.registers, device.thread_registers)
    vars(actual)["resident"] = max(1, actual.resident)
    vars(actual)["tile_cycles"] = (
        math.hypot(products, issue / tiling.counts.k),
        shared + spills,
        memory,
    )
    return actual.cycles


def _instructions_of_a_warp(tiling: Any, code: MachineCode | None) -> float:
    """The main loop runs until the products are done, and the rest runs once."""
    if code is None:
        return 0
    problem, loop = tiling.problem, len(code.main_loop)
    warps = tiling.threads / problem.device.lanes
    record = problem.record
    each = math.prod(record.shape) if record.disassembly else problem.device.lanes
    needed = math.prod(tiling.block) * tiling.counts.k / each / warps
    left = needed - (code.products - code.loop_products)
    trips = max(1, left / code.loop_products) if code.loop_products else 0
    return code.instructions - loop + loop * trips


class _Step(NamedTuple):
    """The instructions of a whole tile for one step of k."""

    products: float
    loads: float
    stores: float
    # All but the products.
    others: float

    @property
    def bound(self) -> float:
        """A spilt sum comes back through memory, which takes about four times as long."""
        latency = LATENCY * (4 if self.stores else 1)
        return max(self.products / 2, self.loads / 2, self.stores, latency)


def _counted_step(code: MachineCode, tile: int) -> _Step:
    accesses = [x for x in code.main_loop if MEMORY.search(x) and not NO_ACCESS.match(x)]
    stores = sum(bool(STORE.search(x)) for x in accesses)
    counts = len(accesses) - stores, stores, len(code.main_loop) - code.loop_products
    return _Step(tile, *(count * tile / code.loop_products for count in counts))


@cost.register
def _cpu_cost(space: CpuSpace, config: Config, compiled: Compiled | None = None) -> float:
    t = space.tiling(config)
    step = guessed = _Step(t.rows * t.columns, t.rows + t.columns, 0, t.rows + t.columns + 3)
    if compiled and compiled.code and compiled.code.loop_products:
        step = _counted_step(compiled.code, t.rows * t.columns)
    # The analytic cost of the loop also covers edge tiles and conflicts in the cache.
    scale = (step.bound + step.others / ISSUE_WIDTH) / (
        guessed.bound + (t.rows + 2 * t.columns) / 8
    )
    if t.problem.in_memory:
        scale *= TILE_LATENCY / LATENCY
    costs = costs_of(t)
    costs = costs._replace(
        main_loop=costs.main_loop * scale,
        from_l2=costs.from_l2 * UNHIDDEN_TRAFFIC,
        from_afar=costs.from_afar * UNHIDDEN_TRAFFIC,
    )
    return cycles_of(t, space.threads, costs)


@cost.register
def _winograd_cost(space: WinogradSpace, config: Config, compiled: Compiled | None = None) -> float:
    return time_of(space.plan(config), space.threads)


@cost.register
def _block_cost(space: BlockSpace, config: Config, compiled: Compiled | None = None) -> float:
    return space.cycles(config)


@cost.register
def _sme_cost(space: SmeSpace, config: Config, compiled: Compiled | None = None) -> float:
    """Its loops are written in assembly, so the model has counted them already."""
    return sme_costs.cycles(space.plan(config), space.threads)
