"""The most that this processor does in a second: products on an instruction, and bytes read."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import s_tir

from tensorize.executors import start
from tensorize.intrin import registry
from tensorize.intrin.instruction import GridEmitter, Instruction, Shape, register_with_tvm
from tensorize.intrin.operands import InMemory
from tensorize.kernels.code import PARALLEL, UNROLLED, VECTORIZED
from tensorize.kernels.cpu.machine import Machine
from tensorize.kernels.cpu.vectors import INSTRUCTION_ATTRIBUTE, CpuWriter
from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.steps import Place, Step
from tensorize.support.integers import round_up
from tensorize.support.memory import aligned_bytes
from tensorize.targets.parse import host_target
from tensorize.tir.expressions import Buffer, bytes_of, dtype_of, index, load, new_buffer, shape_of

_TYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}
_TYPES |= {"int8": "int8", "uint8": "int8"}
# Instructions in one task, which is some 50 microseconds of them, and tasks for each thread.
_TASK_INSTRUCTIONS, _TASKS = 1 << 18, 16
# Steps of k whose operands stay in the first-level cache.
_VECTOR_STEPS, _GRID_STEPS = 32, 6
# For each thread: the smallest buffer that is read, and the least that one launch reads.
_LEAST_BUFFER, _LEAST_READ = 1 << 15, 1 << 24
_LARGEST_BUFFER, _BUFFER_RATIO = 1 << 29, 4
# A core fetches several streams faster than one, and kernels read several.
_STREAMS = 4


def type_name(dtype: str) -> str:
    return _TYPES.get(dtype, dtype)


def can_measure(record: Instruction) -> bool:
    """SME's instructions run only inside a streaming routine of their own."""
    return hasattr(record.emit, "update") or isinstance(record.emit, GridEmitter)


@dataclass(frozen=True)
class Peaks:
    # By operand type: the fastest instruction, and its operations in a second, two to a product.
    arithmetic: dict[str, tuple[str, float]]
    # Bytes in a second, by the size of the buffer that is read again and again.
    bandwidth: dict[int, float]

    def bandwidth_for(self, nbytes: int) -> float:
        fitting = (n for n in self.bandwidth if n <= nbytes)
        return self.bandwidth[max(fitting, default=min(self.bandwidth))]


class PeakMeter:
    """Its `sample` is called in turns with what is compared, so that both meet the same load."""

    def __init__(self, types: Iterable[str], threads: int, footprint: int | None = None) -> None:
        """Bandwidth is measured on buffers of up to `footprint` bytes."""
        target, wanted = host_target(), set(types)
        records = [x for x in registry.available(target.chip.features) if can_measure(x)]
        # Those that differ only in their operands' signs are equally fast.
        kinds = {(x.family, x.unit, x.shape, type_name(x.a.dtype)): x for x in records[::-1]}
        self._records = [x for (*_, name), x in kinds.items() if name in wanted]
        self._sizes = [] if footprint is None else _buffer_sizes(footprint, threads)
        kernels = [_products(x, target.machine, threads) for x in self._records]
        kernels += [_reads(size, target.machine, threads) for size in self._sizes]
        functions = {f"peak_{at}": function for at, (function, _) in enumerate(kernels)}
        self._amounts = np.array([amount for _, amount in kernels])
        self._time_steps = _launcher(target, functions, threads)
        self._rates: list[np.ndarray] = []

    def sample(self) -> None:
        # Each kernel is launched twice: the first wakes the threads and fills the caches.
        self._rates.append(self._amounts / self._time_steps()[1::2])

    def peaks(self) -> Peaks:
        rates = np.median(self._rates, axis=0).tolist()
        by_speed = sorted(zip(self._records, rates, strict=False), key=lambda pair: pair[1])
        return Peaks(
            {type_name(x.a.dtype): (x.name, rate) for x, rate in by_speed},
            dict(zip(self._sizes, rates[len(self._records) :], strict=True)),
        )


def _buffer_sizes(footprint: int, threads: int) -> list[int]:
    least = _LEAST_BUFFER * threads
    largest = max(least, min(footprint, _LARGEST_BUFFER) // least * least)
    ladder = (least * _BUFFER_RATIO**power for power in range(largest.bit_length()))
    return [*(size for size in ladder if 2 * size <= largest), largest]


def _launcher(target: Any, functions: dict[str, Any], threads: int) -> Any:
    """A function reads all of its parameters but the last, so they share one block of bytes."""
    steps, arena, largest = [], 0, 0
    for symbol, function in functions.items():
        *read, written = map(bytes_of, function.params)
        starts = np.cumsum([0, *map(round_up, read)]).tolist()
        places = [Place("weights", at, n) for at, n in zip(starts, read, strict=False)]
        steps += [Step(symbol, (*places, Place("arena", 0, written)), symbol)] * 2
        arena, largest = max(arena, written), max(largest, starts[-1])
    weights = aligned_bytes(largest)
    weights[:] = 0x3C  # an ordinary number in every type; untouched pages would all be one page
    built = target.build(functions, steps, False)
    plan = Plan(target.chip.name, "cpu", (), (), arena, tuple(steps), (), (), built.facts)
    executor = start(Artifact(plan, weights, built.files), threads)
    return functools.partial(executor.time_steps, (), ())


def _products(record: Instruction, machine: Machine, threads: int) -> tuple[Any, int]:
    """A tile of independent sums, on operands in the nearest cache; and its operations."""
    if isinstance(record.emit, GridEmitter) and isinstance(record.c, InMemory):
        side = max(n for n in range(1, 6) if record.emit.holds(n, n))
        grid, session = Shape(side, side, _GRID_STEPS), record.emit.session()
        intrinsic, tile = register_with_tvm(record, grid), Shape(1, 1, 1)
    else:
        grid, session, intrinsic = Shape(1, 1, 1), ([], []), record.tensor_intrin()
        tile = Shape(*((6, 4) if machine.vector_registers > 16 else (5, 2)), _VECTOR_STEPS)
    writer, tasks = CpuWriter(), threads * _TASKS
    one_a, one_b, one_c = s_tir.TensorIntrin.get(intrinsic).desc.params
    a, b = _many(one_a, tile.k, tile.m), _many(one_b, tile.k, tile.n)
    results = _many(one_c, tasks, tile.m, tile.n)
    instructions = int(np.prod([*grid, *tile]))
    rounds = max(1, _TASK_INSTRUCTIONS // record.shape.m // instructions)
    with writer.loop(tasks, PARALLEL, "task") as task:
        totals = writer.allocate(shape_of(results)[1:], dtype_of(one_c), "totals", on_stack=True)
        for at in _elements(writer, totals):
            writer.store(totals, at, load(results, [task, *at]))
        for statement in session[0]:
            writer.emit(statement)
        with (
            writer.loop(rounds, name="round"),
            writer.loop(tile.k, name="k") as k,
            writer.loop(tile.m, UNROLLED) as i,
            writer.loop(tile.n, UNROLLED, "j") as j,
        ):
            writer.tile(intrinsic, [_corner(a, k, i), _corner(b, k, j), _corner(totals, i, j)])
        for statement in session[1]:
            writer.emit(statement)
        for at in _elements(writer, totals):
            writer.store(results, [task, *at], load(totals, at))
    function = writer.finish([a, b, results]).with_attr(INSTRUCTION_ATTRIBUTE, record.name)
    return function, 2 * tasks * rounds * instructions * int(np.prod(record.shape))


def _many(one: Buffer, *counts: int) -> Buffer:
    return new_buffer([*counts, *shape_of(one)], dtype_of(one), one.name)


def _corner(buffer: Buffer, *outer: Any) -> tuple[Buffer, list[Any]]:
    return buffer, [*outer, *[index(0)] * (len(shape_of(buffer)) - len(outer))]


def _elements(writer: CpuWriter, totals: Buffer) -> Iterator[list[Any]]:
    """Unrolled, so that the sums stay in registers."""
    rows, columns, *inner, lanes = shape_of(totals)
    with (
        writer.loop(rows, UNROLLED) as i,
        writer.loop(columns, UNROLLED, "j") as j,
        writer.loop(int(np.prod(inner)), name="row") as row,
        writer.loop(lanes, VECTORIZED, "lane") as lane,
    ):
        yield [i, j, *[row] * len(inner), lane]


def _reads(nbytes: int, machine: Machine, threads: int) -> tuple[Any, int]:
    """Each thread sums its own part of a buffer; and the bytes that all read."""
    writer, lanes = CpuWriter(), machine.lanes
    length = nbytes // (threads * _STREAMS * 2 * machine.vector_bytes)
    rounds = max(1, _LEAST_READ * threads // nbytes)
    data = new_buffer([threads, _STREAMS, length, 2 * lanes], "int32", "data")
    results = new_buffer([threads, _STREAMS, 1, 2 * lanes], "int32", "results")
    with writer.loop(threads, PARALLEL, "task") as task:
        totals = writer.allocate(shape_of(results)[1:], "int32", "totals", on_stack=True)
        for at in _elements(writer, totals):
            writer.store(totals, at, load(results, [task, *at]))
        with writer.loop(rounds, name="round"), writer.loop(length) as step:
            for at in _elements(writer, totals):
                value = load(totals, at) + load(data, [task, at[0], step, at[2]])
                writer.store(totals, at, value)
        for at in _elements(writer, totals):
            writer.store(results, [task, *at], load(totals, at))
    return writer.finish([data, results]), rounds * nbytes
