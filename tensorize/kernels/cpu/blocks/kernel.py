"""The kernel: round the rows, and then multiply them in one of two ways, as each run decides.

Few rows take the weights as they stream from memory, and unpack them in registers. Many rows share
a panel that is unpacked once. Both read the one packed copy.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tvm import tirx

from tensorize.intrin.instruction import GridEmitter
from tensorize.kernels.code import PARALLEL, SERIAL
from tensorize.kernels.cpu.blocks.rows import Rows
from tensorize.kernels.cpu.blocks.space import LEAST_THREADED_ELEMENTS, LEAST_THREADED_MACS, Plan
from tensorize.kernels.cpu.blocks.sums import Sums, in_memory, in_registers
from tensorize.kernels.cpu.blocks.weights import Weights
from tensorize.kernels.cpu.loops import write_row
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.kernels.cpu.whole_vectors import converted, get, put
from tensorize.kernels.joining import chains_of
from tensorize.kernels.kernel import Argument, Code, Kernel, Packer, Scratch
from tensorize.kernels.quantised import IN_STRIPS, STRIP_ROWS, reading_codes
from tensorize.rules.blocks import FEW_ROWS
from tensorize.support.integers import ALIGNMENT, ceil_div
from tensorize.tir.expressions import Buffer, Expr, bytes_of, index, size_of, unravel


class BlockKernel:
    def __init__(self, kernel: Kernel, plan: Plan) -> None:
        self.plan, self.writer, parts = plan, CpuWriter(), kernel.parts or [kernel]
        as_they_lie = {b for x in parts for b in x.parameters if b not in x.quantised}
        self.arguments: dict[Buffer, Argument] = {
            b: at for at, b in enumerate(kernel.parameters) if b in as_they_lie
        }
        self.before = [self._opened(x) for x in parts if not x.mapping]
        self.chains = [
            [Weights(self.writer, plan, x, self.arguments) for x in chain]
            for chain in chains_of([x for x in parts if x.mapping])
        ]
        first = self.chains[0][0]
        self.m, self.starts_from_sums = plan.mapping.roles.shape.m, "zeros" not in first.tables
        self.a = Rows(self.writer, plan, first.product, first.start if self.starts_from_sums else 1)
        self.arguments |= {x: Scratch(bytes_of(x)) for x in self.a.buffers}
        self.macs = sum(x.roles.macs for x in kernel.mappings)

    def _opened(self, part: Kernel) -> Kernel:
        opened, arguments = reading_codes(part, IN_STRIPS)
        self.arguments |= {b: x for b, x in arguments.items() if isinstance(x, Packer)}
        return opened

    def generate(self) -> Code:
        writer, plan = self.writer, self.plan
        elements = self.m * plan.mapping.roles.shape.k
        kind = PARALLEL if writer.shares(elements, LEAST_THREADED_ELEMENTS) else SERIAL
        with writer.loop(self.m, kind, "row") as row:
            for part in self.before:
                write_row(writer, part, unravel(row, part.rows), plan.machine, parallel=False)
            self.a.write(row)
        kind = PARALLEL if writer.shares(self.macs, LEAST_THREADED_MACS) else SERIAL
        for are_few in writer.either(index(self.m) <= (0 if self._is_forced else FEW_ROWS)):
            (self._stream if are_few else self._in_panels)(kind)
        return writer.code(self.arguments, plan.record, further=[plan.mapping.dot])

    @property
    def _is_forced(self) -> bool:
        return self.plan.mapping.is_forced and self.plan.is_on_matrix

    def _chain_of(self, task: Expr, counts: Sequence[int]) -> Iterator[tuple[list[Weights], Expr]]:
        """Each chain has so many tasks. The caller's body is written for each."""
        first = 0
        for chain, count in zip(self.chains, counts, strict=True):
            tests = [task >= first] * (first > 0) + [task < first + count] * (
                chain is not self.chains[-1]
            )
            with self.writer.only_if(*tests):
                yield chain, task - first
            first += count

    def _stream(self, kind: object) -> None:
        writer, counts = self.writer, [chain[0].strips for chain in self.chains]
        with writer.loop(sum(counts), kind, "strip") as task:
            for chain, strip in self._chain_of(task, counts):
                for weights in chain:
                    with writer.loop(self.m, name="row") as row:
                        self._strip(weights, strip, row)

    def _strip(self, weights: Weights, strip: Expr, row: Expr) -> None:
        plan, totals = self.plan, weights.zeros(STRIP_ROWS)
        for block, tables in weights.streamed(strip):
            vectors = [weights.codes(strip, block, j) for j in range(0, STRIP_ROWS, plan.lanes)]
            codes = list(zip(*vectors, strict=True))
            sums = in_registers(
                self.a,
                row,
                block,
                1,
                codes,
                self.starts_from_sums,
            )
            self._add(totals, STRIP_ROWS, sums, row, block, tables, 0)
        weights.store_results(totals, STRIP_ROWS, row, 1, strip)

    def _in_panels(self, kind: object) -> None:
        writer, plan = self.writer, self.plan
        counts = [ceil_div(chain[0].columns, plan.columns) for chain in self.chains]
        tiles = ceil_div(self.m, plan.rows)
        shares = ceil_div(tiles, max(1, plan.task_rows // plan.rows))
        with writer.loop(shares * sum(counts), kind, "task") as task:
            share, divisor = task // sum(counts), tirx.max(index(shares), index(1))
            first, end = (tirx.Var("tile", "int64") for _ in range(2))
            for name, at in ((first, share), (end, share + 1)):
                writer.emit(tirx.Bind(name, at * index(tiles) // divisor))
            words = (plan.blocks * plan.steps + plan.padded_steps) * plan.columns
            panel = writer.allocate([words], "int32", "panel", on_stack=False)
            tables = {
                x: writer.allocate([plan.blocks * plan.columns], "float32", x, on_stack=False)
                for x in self.chains[0][0].tables
            }
            emit = plan.record.emit
            with writer.session(emit if isinstance(emit, GridEmitter) else None):
                for chain, at in self._chain_of(task % sum(counts), counts):
                    for weights in chain:
                        self._unpack(weights, at, panel, tables)
                        with writer.span(0, end - first, tiles, name="tile") as tile:
                            self._tile(weights, at, (first + tile) * plan.rows, tile, panel, tables)

    def _unpack(
        self, weights: Weights, at: Expr, panel: Buffer, tables: Mapping[str, Buffer]
    ) -> None:
        writer, plan, strips = self.writer, self.plan, self.plan.columns // STRIP_ROWS
        # So many consecutive words of one column lie side by side.
        run = plan.record.b.word_bytes // 4
        mixed = [part * plan.lanes + lane for lane in range(plan.lanes) for part in range(run)]
        with writer.loop(strips, name="strip") as own, writer.loop(plan.blocks) as block:
            strip, column = weights.clamped(at * strips + own), own * STRIP_ROWS
            for name, table in tables.items():
                weights.copy_table(name, table, block * plan.columns + column, strip, block)
            for j in range(0, STRIP_ROWS, plan.lanes):
                steps = weights.codes(strip, block, j)
                for step in range(0, plan.steps, run):
                    words = (
                        tirx.Shuffle(steps[step : step + run], mixed) if run > 1 else steps[step]
                    )
                    place = (block * plan.steps + step) * plan.columns + (column + j) * run
                    put(writer, panel, place, words)

    def _tile(
        self,
        weights: Weights,
        at: Expr,
        row: Expr,
        turn: Expr,
        panel: Buffer,
        tables: Mapping[str, Buffer],
    ) -> None:
        """Each `turn` with a panel fetches a part of the next."""
        writer, plan = self.writer, self.plan
        totals = weights.zeros(plan.rows * plan.columns)
        following = weights.first_word((at + 1) * (plan.columns // STRIP_ROWS), 0)
        panel_words = weights.block_words * plan.columns
        share = max(ALIGNMENT // 4, panel_words * plan.rows // plan.task_rows * 2)
        with writer.loop(plan.blocks, name="block") as block:
            writer.prefetch(weights.words, following + (turn * plan.blocks + block) * share, share)
            if plan.is_on_matrix:
                sums = in_memory(self.a, row, block, panel, self.starts_from_sums)
            else:
                first = block * plan.steps * plan.columns
                codes = [
                    [
                        get(writer, panel, first + at + j, plan.lanes)
                        for j in range(0, plan.columns, plan.lanes)
                    ]
                    for at in range(0, plan.steps * plan.columns, plan.columns)
                ]
                sums = in_registers(self.a, row, block, plan.rows, codes, self.starts_from_sums)
            self._add(totals, plan.columns, sums, row, block, tables, block * plan.columns)
        stored = writer.allocate([size_of(totals)], "float32", "tile", on_stack=True)
        for place in range(0, size_of(totals), plan.lanes):  # the sums can then stay in registers
            put(writer, stored, place, get(writer, totals, place, plan.lanes))
        rows = tirx.min(index(self.m) - row, index(plan.rows))
        weights.store_results(stored, plan.columns, row, rows, at)

    def _add(
        self,
        totals: Buffer,
        width: int,
        sums: Sums,
        row: Expr,
        block: Expr,
        tables: Mapping[str, Buffer],
        start: int | Expr,
    ) -> None:
        """A block's sums, times the scales of both sides."""
        writer, lanes = self.writer, self.plan.lanes
        for i, j, exact in sums:
            own = {name: get(writer, x, start + j, lanes) for name, x in tables.items()}
            value = converted(exact, "float32")
            if "zeros" in own:
                value -= own["zeros"] * converted(self.a.sum(row + i, block), "float32")
            scale, total = own["scales"] * self.a.scale(row + i, block), i * width + j
            put(writer, totals, total, value * scale + get(writer, totals, total, lanes))
