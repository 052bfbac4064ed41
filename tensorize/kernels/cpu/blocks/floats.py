"""Few rows that stay floats, times quantised weights that are unpacked in registers.

A tile would first write the weights out as floats, which only many rows pay for.
"""

from __future__ import annotations

import functools

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.intrin.x86.emitters import Fma
from tensorize.kernels.code import PARALLEL, SERIAL
from tensorize.kernels.cpu.blocks.space import LEAST_THREADED_MACS, USUAL_DISTANCE, Plan
from tensorize.kernels.cpu.blocks.weights import Weights
from tensorize.kernels.cpu.machine import Machine
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.kernels.cpu.whole_vectors import filled, get, named, put, viewed
from tensorize.kernels.joining import point_of
from tensorize.kernels.kernel import Argument, Kernel
from tensorize.kernels.quantised import IN_STRIPS, STRIP_ROWS, Matrix
from tensorize.rules.blocks import InBlocks, block_of
from tensorize.tir.expressions import Buffer, Expr, index, substitute, uncast

MOST_ROWS = 4
# Sums that do not wait for one another.
CHAINS = 4
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


def plan_in_floats(kernel: Kernel, machine: Machine) -> Plan | None:
    assert kernel.mapping
    (stage,), roles, fma = kernel.stages, kernel.mapping.roles, kernel.mapping.instruction
    a, b = stage.term.a, stage.term.b
    record = kernel.quantised.get(b.source) if isinstance(b, TensorLoad) else None
    if not (record and fma and isinstance(fma.emit, Fma) and isinstance(uncast(a), TensorLoad)):
        return None
    if (
        roles.batch
        or len(roles.n) != 1
        or len(roles.k) != 1
        or uncast(a).source in kernel.constants
    ):
        return None
    places = Matrix(b, record, ((), roles.n, roles.k), IN_STRIPS, {}).indices
    block = block_of(record, places, *roles.n, *roles.k)
    mapping = block and InBlocks(roles, fma, block=block, bits=record.bits, dot=fma)
    return (
        Plan(mapping, machine, MOST_ROWS, STRIP_ROWS, MOST_ROWS, USUAL_DISTANCE)
        if mapping
        else None
    )


def write_in_floats(writer: CpuWriter, plan: Plan, kernel: Kernel) -> dict[Buffer, Argument]:
    arguments: dict[Buffer, Argument] = {
        x: at for at, x in enumerate(kernel.parameters) if x not in kernel.quantised
    }
    weights, roles = Weights(writer, plan, kernel, arguments), plan.mapping.roles
    kind = PARALLEL if writer.shares(roles.macs, LEAST_THREADED_MACS) else SERIAL
    with writer.loop(weights.strips, kind, "strip") as strip, writer.loop(roles.shape.m) as row:
        totals = weights.zeros(STRIP_ROWS)
        for block, tables in weights.streamed(strip):
            for column in range(0, STRIP_ROWS, plan.lanes):
                own = {name: get(writer, x, column, plan.lanes) for name, x in tables.items()}
                sums = _sums(weights, strip, row, block, column, own.get("zeros"))
                earlier = get(writer, totals, column, plan.lanes)
                put(writer, totals, column, sums * own["scales"] + earlier)
        weights.store_results(totals, STRIP_ROWS, row, 1, strip)
    return arguments


def _sums(
    weights: Weights, strip: Expr, row: Expr, block: Expr, column: int, zeros: Expr | None
) -> Expr:
    writer, plan, lanes, bits = (
        weights.writer,
        weights.plan,
        weights.plan.lanes,
        weights.plan.mapping.bits,
    )
    per_word, chains = 32 // bits, [filled(0, "float32", lanes)] * (CHAINS * lanes // STRIP_ROWS)
    for at in range(weights.block_words):
        low = weights.word(strip, block, at, column)
        halves = low, named(writer, low >> filled(16, "uint32", lanes))
        for k in range(per_word):
            half, shift = divmod(k % 4 * 8 + k // 4 * 4, 16)
            # A code that stays where it is in the mantissa of this power of two is added to it.
            power = _MANTISSA_BITS - shift
            code = halves[half] & filled((1 << bits) - 1 << shift, "uint32", lanes)
            code |= filled(_EXPONENT_BIAS + power << _MANTISSA_BITS, "uint32", lanes)
            value = viewed(code, "float32", lanes) - filled(
                2.0**power - weights.start, "float32", lanes
            )
            place = block * plan.mapping.block + at * per_word + k
            a = substitute(
                weights.product.stages[0].term.a, point_of(weights.product, row, index(0), place)
            )
            pair = (
                tirx.Broadcast(writer.bounds.simplify(a), lanes),
                value if zeros is None else value - zeros,
            )
            chains = [*chains[1:], named(writer, Fma().update(*pair, chains[0]))]
    return functools.reduce(tirx.Add, chains)
