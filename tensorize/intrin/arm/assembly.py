"""A streaming routine as assembly, which callers see as an ordinary function.

It is not left to LLVM, which would need support routines that older C libraries lack, and
cannot be held to a count of instructions in the main loop.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from tensorize.intrin.arm.routine import Arguments, Routine
from tensorize.intrin.arm.za import SUFFIXES

# The registers that live long. x9 to x11 are scratch, and w12 numbers a slice of ZA.
A_STRIP, A_STRIDE, B_PANEL, B_STRIDE, ROW, COLUMN, ROWS_LEFT, COLUMNS_LEFT, LANES = (
    f"x{n}" for n in range(9)
)
SLICES, A_AT, B_AT, STEPS_LEFT, A_CHUNK = (f"x{n}" for n in range(13, 18))
# 1 to 7 times B's stride, in words.
B_OFFSETS = [f"x{n}" for n in range(19, 26)]
PANEL_START, STATUS, B_PASS = "x26", "x27", "x28"
# Entering streaming mode clears the vector registers, whose low halves the caller may count on.
SAVED = [(f"x{n}", f"x{n + 1}") for n in range(19, 29, 2)]
SAVED += [(f"d{n}", f"d{n + 1}") for n in range(8, 16, 2)]
FRAME_BYTES = 16 + 16 * len(SAVED)


class Assembly:
    """The text so far, and the idioms that a routine's parts share."""

    def __init__(self, routine: Routine) -> None:
        self.routine, self.tiles = routine, routine.tiles()
        self.lines: list[str] = []
        # How a word is spelt in a register's name, in a mnemonic, and as a shift.
        self.word = SUFFIXES[routine.word_bytes]
        self.size = self.word.replace("s", "w")
        self.shift = f"lsl #{routine.word_bytes.bit_length() - 1}"
        self.row_masks = [f"p{n}" for n in range(routine.rows)]
        self.column_masks = [f"p{routine.rows + n}" for n in range(routine.columns)]

    def __call__(self, *texts: str) -> None:
        for text in texts:
            self.lines += textwrap.dedent(text).strip().splitlines()

    def argument(self, name: str | int) -> str:
        """Where an argument lies: by its name, or by its position after the named ones."""
        fields = Arguments._fields
        position = fields.index(name) if isinstance(name, str) else len(fields) + name
        return f"[x29, #{FRAME_BYTES + 8 * position}]"

    def new_label(self) -> str:
        return f".L{self.routine.symbol}_{len(self.lines)}"

    @contextmanager
    def repeated(self, condition: str) -> Iterator[None]:
        """A loop that goes round again if its body leaves the flags in this condition."""
        label = self.new_label()
        self(f"{label}:")
        yield
        self(f"b.{condition} {label}")

    @contextmanager
    def slices(self, left: str) -> Iterator[None]:
        """A loop of w12 over a tile's slices, or over those `left` if that is fewer or none."""
        end = self.new_label()
        self(f"cmp {left}, {LANES}", f"csel {SLICES}, {left}, {LANES}, lt")
        self(f"cmp {SLICES}, #0", f"b.le {end}", "mov x12, #0")
        with self.repeated("lt"):
            yield
            self("add x12, x12, #1", f"cmp x12, {SLICES}")
        self(f"{end}:")

    def takes_at_once(self, vectors: int) -> bool:
        """Whether one load can fetch so many vectors, if that is several."""
        return "sme2" in self.routine.extensions and vectors in (2, 4)

    def set_masks(self, masks: list[str], counter: str, left: str) -> None:
        """They count bytes, so that one mask serves the operands' type and the sums'."""
        self(f"add x9, xzr, {left}, {self.shift}")
        for number, mask in enumerate(masks):
            self(*["addvl x9, x9, #-1"] * (number > 0), f"whilelt {mask}.b, xzr, x9")
        if self.takes_at_once(len(masks)):
            self(f"whilelt {counter}.{self.word}, xzr, {left}, vlx{len(masks)}")

    @contextmanager
    def streaming_function(self) -> Iterator[None]:
        symbol = self.routine.symbol
        # A function may hold the text more than once. The symbol is local to its object file.
        self(f".ifndef {symbol}", *(f".arch_extension {x}" for x in self.routine.extensions))
        self(".pushsection .text", ".p2align 4", f".type {symbol}, @function", f"{symbol}:")
        # The arguments in registers join those on the stack, as one table.
        self(*(f"stp x{n}, x{n + 1}, [sp, #-16]!" for n in (6, 4, 2, 0)))
        self(f"stp x29, x30, [sp, #-{FRAME_BYTES}]!", "mov x29, sp")
        self(*(f"stp {x}, {y}, [sp, #{16 * n}]" for n, (x, y) in enumerate(SAVED, 1)))
        self(f"mrs {STATUS}, fpsr", "smstart", f"cnt{self.size} {LANES}")
        self._save_callers_za()
        yield
        self("smstop", f"msr fpsr, {STATUS}")
        self(*(f"ldp {x}, {y}, [sp, #{16 * n}]" for n, (x, y) in enumerate(SAVED, 1)))
        self("ldp x29, x30, [sp]", f"add sp, sp, #{FRAME_BYTES + 64}", "ret")
        self(f".size {symbol}, . - {symbol}", ".popsection", ".endif")

    def _save_callers_za(self) -> None:
        """By Arm's procedure call standard, a caller may leave ZA for its callee to save."""
        saved = self.new_label()
        self(f"""
            mrs x9, tpidr2_el0
            cbz x9, {saved}_none
            ldrh w13, [x9, #8]
            ldr x9, [x9]
            cbz x9, {saved}
            cbz w13, {saved}
            mov w12, #0""")
        with self.repeated("lt"):
            self("str za[w12, 0], [x9]", "addvl x9, x9, #1", "add w12, w12, #1", "cmp w12, w13")
        self(f"{saved}:", "msr tpidr2_el0, xzr", f"{saved}_none:")

    def set_to(self, register: str, value: int) -> None:
        self(f"mov {register}, #{value & 0xFFFF}")
        parts = ((shift, value >> shift & 0xFFFF) for shift in (16, 32, 48))
        self(*(f"movk {register}, #{part}, lsl #{shift}" for shift, part in parts if part))
