"""The loops of a streaming routine: strips of rows, panels of B, blocks of tiles, and k."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

from tensorize.intrin.arm.assembly import (
    A_AT,
    A_CHUNK,
    A_STRIDE,
    A_STRIP,
    B_AT,
    B_OFFSETS,
    B_PANEL,
    B_PASS,
    B_STRIDE,
    COLUMN,
    COLUMNS_LEFT,
    LANES,
    PANEL_START,
    ROW,
    ROWS_LEFT,
    STEPS_LEFT,
    Assembly,
)
from tensorize.intrin.arm.routine import Routine, Transpose
from tensorize.intrin.arm.za import SUFFIXES

# Predicates that count elements, for loads of several vectors.
ROW_COUNTER, COLUMN_COUNTER, ALL = "pn8", "pn9", "pn10"
# A takes turns through the vector registers below this, and B through the rest.
B_VECTORS = 16
# On the way out, the sums are in the first vectors. Operands that serve every row come after this.
OPERAND_VECTOR = 4


def assembly_of(routine: Routine) -> list[str]:
    writer = _RoutineWriter(routine)
    with writer.streaming_function():
        writer.strips()
    return writer.lines


class _RoutineWriter(Assembly):
    def strips(self) -> None:
        routine, at = self.routine, self.argument
        self(f"mov {ROW}, #0", f"ldr {A_STRIDE}, {at('a_stride')}")
        self(f"ldr {B_STRIDE}, {at('b_stride')}", f"mov x9, #{routine.unroll}")
        self(f"mul {B_PASS}, {B_STRIDE}, x9", f"add x9, xzr, {B_STRIDE}, asr{self.shift[3:]}")
        offsets = B_OFFSETS[: routine.unroll - 1]
        self(*(f"add {x}, {y}, x9" for x, y in zip(offsets, ["xzr", *offsets], strict=False)))
        if self.takes_at_once(4):
            self(f"ptrue {ALL}.{self.word}")
        self(f"ldr {ROWS_LEFT}, {at('m')}")
        with self.repeated("gt"):
            self.set_masks(self.row_masks, ROW_COUNTER, ROWS_LEFT)
            self(f"ldr {A_STRIP}, {at('a')}")
            if routine.transpose is Transpose.NONE:
                self(f"add {A_STRIP}, {A_STRIP}, {ROW}, {self.shift}")
            else:
                self(f"madd {A_STRIP}, {ROW}, {A_STRIDE}, {A_STRIP}")
            if routine.transpose is Transpose.AHEAD:
                self._transpose_ahead()
            self._panels()
            self._move_on(ROW, ROWS_LEFT, routine.rows)

    def _move_on(self, position: str, left: str, vectors: int) -> None:
        self(f"inc{self.size} {position}, all, mul #{vectors}")
        self(f"dec{self.size} {left}, all, mul #{vectors}", f"cmp {left}, #0")

    def _panels(self) -> None:
        at = self.argument
        self(f"ldr {B_PANEL}, {at('b')}", f"mov {PANEL_START}, #0")
        with self.repeated("lt"):
            self(f"""
                ldp x9, x10, {at("n")}
                sub x9, x9, {PANEL_START}
                cmp x9, x10
                csel {COLUMNS_LEFT}, x9, x10, lt
                mov {COLUMN}, {PANEL_START}""")
            with self.repeated("gt"):
                self.set_masks(self.column_masks, COLUMN_COUNTER, COLUMNS_LEFT)
                self(f"zero {{{', '.join(map(str, self.tiles.accumulators))}}}")
                self(f"sub x9, {COLUMN}, {PANEL_START}", f"add {B_AT}, {B_PANEL}, x9, {self.shift}")
                self._main_loop()
                self._way_out()
                self._move_on(COLUMN, COLUMNS_LEFT, self.routine.columns)
            self(f"""
                ldp x9, x10, {at("panel_columns")}
                add {PANEL_START}, {PANEL_START}, x9
                add {B_PANEL}, {B_PANEL}, x10
                ldr x9, {at("n")}
                cmp {PANEL_START}, x9""")

    def _count_steps(self) -> None:
        if self.routine.steps is None:
            self(f"ldr {STEPS_LEFT}, {self.argument(2 * len(self.routine.way_out))}")
        else:
            self.set_to(STEPS_LEFT, self.routine.steps)

    @contextmanager
    def _transposed_steps(self) -> Iterator[None]:
        """A loop over k, in which the transposing tiles' column w12 holds the step's A."""
        self._count_steps()
        self(f"mov {A_CHUNK}, {A_STRIP}")
        with self.repeated("gt"):
            self(f"whilelt p7.{self.word}, xzr, {STEPS_LEFT}")
            self(f"mov x9, {A_CHUNK}", f"mov x10, {ROWS_LEFT}")
            for tile in self.tiles.transposing:
                with self.slices("x10"):
                    self(f"ld1{self.size} {{{tile.slice('h')}}}, p7/z, [x9]")
                    self(f"add x9, x9, {A_STRIDE}")
                self(f"sub x10, x10, {LANES}")
            with self.slices(STEPS_LEFT):
                yield
            self(f"addvl {A_CHUNK}, {A_CHUNK}, #1", f"subs {STEPS_LEFT}, {STEPS_LEFT}, {LANES}")

    def _transpose_ahead(self) -> None:
        self(f"ldr {A_AT}, {self.argument('workspace')}")
        with self._transposed_steps():
            for tile, mask in zip(self.tiles.transposing, self.row_masks, strict=True):
                self(f"st1{self.size} {{{tile.slice('v')}}}, {mask}, [{A_AT}]")
                self(f"addvl {A_AT}, {A_AT}, #1")

    def _main_loop(self) -> None:
        routine = self.routine
        if routine.transpose is Transpose.INSIDE:
            with self._transposed_steps():
                for row, tile in enumerate(self.tiles.transposing):
                    self(f"mov z{row}.{self.word}, {self.row_masks[row]}/m, {tile.slice('v')}")
                self._load(B_VECTORS, self.column_masks, COLUMN_COUNTER, B_AT)
                self(f"add {B_AT}, {B_AT}, {B_STRIDE}")
                self._multiply(0, B_VECTORS)
            return
        ahead = routine.transpose is Transpose.AHEAD
        self(f"ldr {A_AT}, {self.argument('workspace')}" if ahead else f"mov {A_AT}, {A_STRIP}")
        if routine.steps is None:
            self._count_steps()
            self(f"cbz {STEPS_LEFT}, {(done := self.new_label())}_none")
            with self.repeated("ne"):
                self._steps(1)
                self(f"subs {STEPS_LEFT}, {STEPS_LEFT}, #1")
            self(f"{done}_none:")
            return
        passes, rest = divmod(routine.steps, routine.unroll)
        if passes:
            self.set_to(STEPS_LEFT, passes)
            with self.repeated("ne"):
                self._steps(routine.unroll)
                self(f"subs {STEPS_LEFT}, {STEPS_LEFT}, #1")
        if rest:
            self._steps(rest)

    def _steps(self, count: int) -> None:
        """Registers follow one another, so no load waits for a product that reads its target."""
        rows, columns = self.routine.rows, self.routine.columns
        indexed = columns == 1 or self.takes_at_once(columns)
        # Of the workspace's vectors: how many are in registers, and how many lie before `A_AT`.
        loaded = passed = 0
        for step in range(count):
            a, b = step * rows % B_VECTORS, B_VECTORS + step * columns % B_VECTORS
            if self.routine.transpose is Transpose.NONE:
                self._load(a, self.row_masks, ROW_COUNTER, A_AT)
                self(f"add {A_AT}, {A_AT}, {A_STRIDE}")
            while self.routine.transpose is Transpose.AHEAD and loaded < (step + 1) * rows:
                several = self.takes_at_once(4) and loaded + 4 <= count * rows
                if loaded - passed > (28 if several else 7):  # the reach of an offset
                    self(f"addvl {A_AT}, {A_AT}, #{loaded - passed}")
                    passed = loaded
                masks = [self.row_masks[loaded % rows]] * (4 if several else 1)
                self._load(loaded % B_VECTORS, masks, ALL, f"{A_AT}, #{loaded - passed}, mul vl")
                loaded += len(masks)
            offset = f", {B_OFFSETS[step - 1]}, {self.shift}" if step and indexed else ""
            self._load(b, self.column_masks, COLUMN_COUNTER, B_AT + offset)
            if not indexed:
                self(f"add {B_AT}, {B_AT}, {B_STRIDE}")
            self._multiply(a, b)
        for start in range(passed, loaded, 16):
            self(f"addvl {A_AT}, {A_AT}, #{min(16, loaded - start)}")
        if indexed:
            self(f"add {B_AT}, {B_AT}, {B_PASS}")

    def _load(self, first: int, masks: list[str], counter: str, address: str) -> None:
        load, word = f"ld1{self.size}", self.word
        if self.takes_at_once(len(masks)):
            last = first + len(masks) - 1
            self(f"{load} {{z{first}.{word}-z{last}.{word}}}, {counter}/z, [{address}]")
            return
        for n, mask in enumerate(masks):
            offset = f", #{n}, mul vl" if n else ""
            self(f"{load} {{z{_turned(first, n)}.{word}}}, {mask}/z, [{address}{offset}]")

    def _multiply(self, a: int, b: int) -> None:
        kind = SUFFIXES[self.routine.element_bytes]
        places = product(enumerate(self.row_masks), enumerate(self.column_masks))
        for tile, ((i, rows), (j, columns)) in zip(self.tiles.accumulators, places, strict=True):
            vectors = f"z{_turned(a, i)}.{kind}, z{_turned(b, j)}.{kind}"
            self(f"{self.routine.mnemonic} {tile}, {rows}/m, {columns}/m, {vectors}")

    def _way_out(self) -> None:
        """x11 is the number of the row."""
        operations, masks, word = self.routine.way_out, self.column_masks, self.word
        for number, operation in enumerate(operations):
            if operation.has_operand and not operation.by_row:
                self._fetch_operand(number)
        self(f"mov x10, {ROWS_LEFT}", f"mov x11, {ROW}")
        for first in range(0, len(self.tiles.accumulators), len(masks)):
            row = list(enumerate(zip(self.tiles.accumulators[first:], masks, strict=False)))
            with self.slices("x10"):
                for j, (tile, mask) in row if operations else []:
                    self(f"mov z{j}.{word}, {mask}/m, {tile.slice('h')}")
                for number in range(len(operations)):
                    self._operate(number)
                self._address(self.argument("c"), by_row=True, by_column=True)
                for j, (tile, mask) in row:
                    source = f"z{j}.{word}" if operations else tile.slice("h")
                    self(*["addvl x9, x9, #1"] * (j > 0))
                    self(f"st1{self.size} {{{source}}}, {mask}, [x9]")
                self("add x11, x11, #1")
            self(f"sub x10, x10, {LANES}")

    def _address(self, pair: str, by_row: bool, by_column: bool) -> None:
        """Into x9, from a pair of arguments: an address and a row stride."""
        self(f"ldp x9, {A_AT}, {pair}", *[f"madd x9, x11, {A_AT}, x9"] * by_row)
        self(*[f"add x9, x9, {COLUMN}, {self.shift}"] * by_column)

    def _fetch_operand(self, number: int) -> None:
        operation, first = self.routine.way_out[number], OPERAND_VECTOR * (number + 1)
        self._address(self.argument(2 * number), operation.by_row, operation.by_column)
        if operation.by_column:
            self._load(first, self.column_masks, COLUMN_COUNTER, "x9")
        else:
            self(f"ld1r{self.size} {{z{first}.{self.word}}}, {self.column_masks[0]}/z, [x9]")

    def _operate(self, number: int) -> None:
        operation, first = self.routine.way_out[number], OPERAND_VECTOR * (number + 1)
        if operation.by_row:
            self._fetch_operand(number)
        for j, mask in enumerate(self.column_masks):
            total, other = f"z{j}.{self.word}", f"z{first + j * operation.by_column}.{self.word}"
            sources = f"{total}, {other}" if operation.has_operand else total
            self(f"{operation.mnemonic} {total}, {mask}/m, {sources}")


def _turned(first: int, count: int) -> int:
    """The register so many after the first, within the half that holds that one."""
    return first - first % B_VECTORS + (first + count) % B_VECTORS
