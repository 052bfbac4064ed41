"""Intel's block reads, two-dimensional block reads and prefetches.

The text suits compilers from before `cl_intel_subgroup_2d_block_io` and after it. The older ones
take any name for a built-in function, and drop or misread all but a few; only those few are used.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorize.intrin.intel.emitters import procedure, space_of
from tensorize.intrin.lanes import InLanes
from tensorize.kernels.simt.device import Statement, Surface
from tensorize.kernels.simt.fragments import block_word_bytes
from tensorize.tir.expressions import Expr, cast, constant

EXTENSION_2D = "cl_intel_subgroup_2d_block_io"
CACHE_LINE, LARGEST_SIDE = 64, 1 << 24


class _Window(NamedTuple):
    # The ends of its two names, the extension's and the older one.
    name: str
    older_name: str
    element_bytes: int
    # What each lane gets: words of a type.
    word: str
    words: int
    steps: int


ROWS = _Window("16b_8r16x2c", "u16_m8k16v2", 2, "ushort", 16, 2)
COLUMNS = _Window("transpose_32b_16r8x1c", "transpose_u32_k8", 4, "uint", 8, 1)
# By an element's bits. They put lines that run along n in VNNI order.
INTERLEAVED = {
    16: _Window("transform_16b_16r16x1c", "transform_u16_k16", 2, "uint", 8, 1),
    8: _Window("transform_8b_32r16x1c", "transform_u8_k32", 1, "uint", 8, 1),
}
PREFETCH_HEADER = """\
#ifndef prefetch_byte
void __builtin_IB_lsc_prefetch_global_uchar(const __global uchar*, int, int);
#define prefetch_byte(address) __builtin_IB_lsc_prefetch_global_uchar(address, 0, 4)  // L1 and L3
#endif
"""
PREFETCH_BY_LANES = """\
  int own = min(line + (int)get_sub_group_local_id(), lines - 1);
  prefetch_byte((const __global uchar*)first + (long)own * pitch + min(byte, width - 1));"""


@dataclass(frozen=True)
class BlockLoads:
    lanes: int
    has_2d: bool

    def load_block(self, to: Expr, source: Expr, word_bytes: int, words: int) -> Statement:
        word, suffix = {2: ("ushort", "_us"), 4: ("uint", "")}[word_bytes]
        function = f"intel_sub_group_block_read{suffix}{words}"
        pointer = f"const {space_of(source)} {word}*"
        # Older compilers define the reads of local memory, and do not declare them.
        header = f"{word}{words} __attribute__((overloadable)) {function}({pointer});\n"
        body = f"  *({word}{words}*)to = {function}(({pointer})source);"
        ends = {"to": ("void*", to), "source": ("const void*", source)}
        return procedure(f"read_{word}{words}", body, self.lanes, header, **ends)

    def window_steps(self, operand: InLanes, surface: Surface, across: bool) -> int:
        window = _window(operand, across)
        return window.steps if window and self._suits(surface) else 0

    def load_window(
        self, to: Expr, operand: InLanes, surface: Surface, across: bool, line: Expr, byte: Expr
    ) -> Statement:
        window = _window(operand, across)
        assert window is not None
        older = f"__builtin_IB_subgroup_block_read_flat_{window.older_name}"
        vector = f"{window.word}{window.words}"
        header = f"#ifndef {EXTENSION_2D}\n{vector} {older}(long, int, int, int, int2);\n#endif\n"
        body = (
            f"{_coordinates(window.element_bytes)}\n#ifdef {EXTENSION_2D}\n"
            f"  intel_sub_group_2d_block_read_{window.name}(\n"
            f"      first, width, lines, pitch, at, ({window.word}*)to);\n#else\n"
            f"  *({vector}*)to = {older}(\n"
            "      (long)first, width - 1, lines - 1, pitch - 1, at);\n#endif"
        )
        place = _place(surface, line, byte)
        return procedure(f"read_{window.name}", body, self.lanes, header, to=("void*", to), **place)

    def prefetch(self, surface: Surface, line: Expr, byte: Expr) -> Statement:
        name, body = "prefetch_lines", PREFETCH_BY_LANES
        if self._suits(surface):
            name = "prefetch_block"
            body = (
                f"#ifdef {EXTENSION_2D}\n{_coordinates(2)}\n"
                "  intel_sub_group_2d_block_prefetch_16b_16r16x2c(\n"
                "      first, width, lines, pitch, at);\n"
                f"#else\n{body}\n#endif"
            )
        return procedure(name, body, self.lanes, PREFETCH_HEADER, **_place(surface, line, byte))

    def _suits(self, surface: Surface) -> bool:
        """The extension's restrictions. Tensors start on a cache line."""
        return (
            self.has_2d
            and surface.alignment % CACHE_LINE == 0
            and surface.width >= CACHE_LINE
            and surface.width % 4 == 0
            and surface.pitch % 16 == 0
            and max(surface.pitch, surface.lines) <= LARGEST_SIDE
        )


def _window(operand: InLanes, across: bool) -> _Window | None:
    if operand.run_along("k") == operand.registers:  # each lane holds a whole column
        return INTERLEAVED.get(operand.bits) if across else COLUMNS
    return ROWS if block_word_bytes(operand) == ROWS.element_bytes and not across else None


def _coordinates(element_bytes: int) -> str:
    return f"  int2 at;\n  at.x = (uint)byte / {element_bytes};\n  at.y = line;"


def _place(surface: Surface, line: Expr, byte: Expr) -> dict[str, tuple[str, Any]]:
    sizes = {"width": surface.width, "lines": surface.lines, "pitch": surface.pitch}
    numbers = {name: constant(size, "int32") for name, size in sizes.items()}
    numbers |= {"line": cast("int32", line), "byte": cast("int32", byte)}
    return {"first": ("void*", surface.first)} | {x: ("int", n) for x, n in numbers.items()}
