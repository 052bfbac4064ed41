"""The CUDA text of `wgmma`, and the descriptors by which it finds tiles in shared memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, Any

from tensorize.intrin.instruction import Instruction, Shape
from tensorize.intrin.lanes import operand_of
from tensorize.intrin.nvidia.emitters import PTX_TYPES, REGISTERS, asm_operands, device_call, staged
from tensorize.intrin.warp_emitters import WarpEmitter

if TYPE_CHECKING:
    from tensorize.intrin.lanes_tir import Copy

# The threads of a warp group.
GROUP = 128
# Lines are swizzled in groups of so many, by chunks of so many bytes.
ATOM_LINES, CHUNK_BYTES = 8, 16
# A descriptor's code for the swizzle, by the width of a line.
SWIZZLE_CODES = {CHUNK_BYTES: 0, 32: 3, 64: 2, 128: 1}
# An asm input for the address of something in shared memory.
SHARED = '"r"((unsigned)__cvta_generic_to_shared({}))'


def volatile(text: str) -> str:
    return f'  asm volatile("{text};" ::: "memory");'


FENCE = volatile("wgmma.fence.sync.aligned")
COMMIT = volatile("wgmma.commit_group.sync.aligned")
TO_ASYNC_PROXY = volatile("fence.proxy.async.shared::cta")


def awaiting(pending: int) -> str:
    return volatile(f"wgmma.wait_group.sync.aligned {pending}")


def awaiting_phase() -> str:
    """Of `barrier`, by its `parity`."""
    return (
        "  unsigned done;\n  do {\n"
        '    asm volatile("{\\n.reg .pred p;\\n"\n'
        '      "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\\n"\n'
        '      "selp.u32 %0, 1, 0, p;\\n}"\n'
        f'      : "=r"(done) : {SHARED.format("barrier")}, "r"(parity) : "memory");\n'
        "  } while (!done);"
    )


def pinning(name: str, dtype: str, words: int) -> str:
    """The compiler does not know that `wgmma` goes on using registers after it is issued.

    This keeps other uses of them on their own side of a fence or a wait.
    """
    kind, constraint = REGISTERS.get(dtype, ("unsigned", "r"))
    return (
        f"  #pragma unroll\n  for (int i = 0; i < {words}; ++i)\n"
        f'    asm volatile("" : "+{constraint}"((({kind}*){name})[i]) :: "memory");'
    )


@dataclass(frozen=True)
class Panels:
    """A tile in shared memory, cut along its lines into panels that follow one another.

    A line runs along k, or else across it. One that is wider than a chunk is swizzled.
    """

    across: bool
    line_bytes: int
    lines: int

    @property
    def panel_bytes(self) -> int:
        return self.lines * self.line_bytes

    def offset(self, row: Any, k: Any, item_bytes: int) -> Any:
        """In elements, before the swizzle. Takes numbers or expressions."""
        (line, along), width = (k, row) if self.across else (row, k), self.line_bytes // item_bytes
        return (along // width * self.lines + line) * width + along % width

    @property
    def descriptor(self) -> int:
        """All of it but the address."""
        leading, stride = self.panel_bytes, ATOM_LINES * self.line_bytes
        if self.line_bytes == CHUNK_BYTES and self.across:
            leading, stride = stride, leading
        elif self.line_bytes > CHUNK_BYTES and not self.across:
            leading = CHUNK_BYTES  # unused: an instruction's k lies within one line
        return leading >> 4 << 16 | stride >> 4 << 32 | SWIZZLE_CODES[self.line_bytes] << 62

    def described(self, name: str, version: int = 0) -> str:
        """An asm input for the tile that starts at that pointer."""
        address = f"((unsigned)__cvta_generic_to_shared({name}) & 0x3FFFF) >> 4"
        return f'"l"({self.descriptor | version << 46:#018x}ull | {address})'

    def __str__(self) -> str:
        return f"{'across' if self.across else 'along'}{self.line_bytes}x{self.lines}"


@dataclass(frozen=True)
class Wgmma(WarpEmitter):
    """It only issues the instruction: its caller fences, commits and waits.

    An operand in shared memory is passed as a load of its first element.
    """

    # Without a layout, A is in registers.
    a: Panels | None = None
    b: Panels | None = None
    # If not, it writes over the sums.
    adds: bool = True

    def issuing(self, record: Instruction) -> Instruction:
        """The record in this form, under a name of its own."""
        name = f"{record.name}.{self.a or 'held'}.{self.b}" + ".first" * (not self.adds)
        return replace(record, name=name, emit=self)

    def define(self, instruction: Instruction, repeat: Shape | None) -> tuple[Any, Any]:
        from tensorize.intrin import lanes_tir  # listing instructions should not wait for TVM

        if repeat is None:
            return super().define(instruction, repeat)
        layouts = {"a": self.a, "b": self.b}
        offsets = {name: layout.offset for name, layout in layouts.items() if layout}
        return lanes_tir.in_place(instruction, self.multiply, offsets)

    def multiply(self, instruction: Instruction, a: Any, b: Any, c: Any) -> Any:
        arguments = {"c": ("void*", c), "a": ("void*", a), "b": ("void*", b)}
        return device_call(instruction.name, self._text(instruction), "void", **arguments)

    def on_tiles(self, instruction: Instruction, copies: Mapping[str, Copy]) -> list[Any]:
        a, b, c = copies.values()
        whole = self._on_rows(instruction, a.first, b.tile.access_ptr("r"), b.pitch, c.first)
        loads = [a.by_layout(is_store=False), c.by_layout(is_store=False)]
        return [a.allocation, c.allocation, *loads, whole, c.by_layout(is_store=True)]

    def _on_rows(self, instruction: Instruction, a: Any, tile: Any, pitch: Any, c: Any) -> Any:
        """All of `c += a * b` for a B in plain rows, which are `pitch` elements apart."""
        _, n, k = instruction.shape
        item = {1: "unsigned char", 2: "unsigned short", 4: "unsigned"}[instruction.b.staged_bytes]
        width, sums = CHUNK_BYTES // instruction.b.staged_bytes, operand_of(instruction, "c")
        pins = [pinning("c", sums.dtype, sums.registers), pinning("a", "packed", 4)]
        lines = [
            f"  __shared__ __align__(128) {item} b[{n * k}];",
            f"  for (int i = threadIdx.x; i < {n * k}; i += {GROUP})",
            f"    b[i] = ((const {item}*)tile)"
            f"[i / {width} % {n} * pitch + i / {width * n} * {width} + i % {width}];",
            *(TO_ASYNC_PROXY, "  __syncthreads();", *pins, FENCE),
            Wgmma(None, Panels(False, CHUNK_BYTES, n))._text(instruction),
            *(COMMIT, awaiting(0), *pins, "  __syncthreads();"),
        ]
        arguments = {"a": ("void*", a), "tile": ("void*", tile), "pitch": ("int", pitch)}
        body = "\n".join(lines)
        if instruction.a.dtype.startswith("float8"):
            body = staged(instruction, body)
        return device_call(instruction.name, body, "void", c=("void*", c), **arguments)

    def _text(self, instruction: Instruction) -> str:
        assert self.b is not None
        numbers = count()

        def described(name: str, layout: Panels) -> tuple[str, str]:
            return f"%{next(numbers)}", layout.described(name)

        sums, outputs = asm_operands(instruction, "c", numbers)
        a, a_inputs = described("a", self.a) if self.a else asm_operands(instruction, "a", numbers)
        b, b_input = described("b", self.b)
        # Floats may be negated, and those of 16 bits transposed.
        options = [1, 1] if instruction.c.dtype == "float32" else []
        if instruction.b.staged_bytes == 2:
            options += [int(layout.across) for layout in (self.a, self.b) if layout]
        types = ".".join(PTX_TYPES[instruction.operands[name].dtype] for name in "cab")
        opcode = "wgmma.mma_async.sync.aligned.m{}n{}k{}.".format(*instruction.shape) + types
        operands = ", ".join(map(str, [sums, a, b, "p", *options]))
        return (
            f'  asm volatile("{{\\n.reg .pred p;\\nsetp.ne.b32 p, %{next(numbers)}, 0;\\n"\n'
            f'    "{opcode} {operands};\\n}}"\n'
            f'    : {outputs}\n    : {a_inputs}, {b_input}, "r"({int(self.adds)}) : "memory");'
        )
