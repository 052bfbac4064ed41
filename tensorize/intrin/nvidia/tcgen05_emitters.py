"""The CUDA text of `tcgen05`. An address in tensor memory is its lane << 16, plus its column."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorize.intrin.instruction import Instruction
from tensorize.intrin.lanes import InShared
from tensorize.intrin.nvidia.emitters import device_call
from tensorize.intrin.nvidia.wgmma_emitters import (
    CHUNK_BYTES,
    GROUP,
    SHARED,
    TO_ASYNC_PROXY,
    Panels,
    awaiting_phase,
    volatile,
)
from tensorize.intrin.warp_emitters import WarpEmitter

if TYPE_CHECKING:
    from tensorize.intrin.lanes_tir import Copy

# Of a block's tensor memory. A cell has 32 bits.
LANES, COLUMNS = 128, 512
# As the instruction descriptor numbers the types, within their kinds. The others are 0.
TYPE_CODES = {"bfloat16": 1, "tf32": 2, "float8_e5m2": 1, "int8": 1, "float4_e2m1fn": 1}
TYPE_CODES |= {"float32": 1, "int32": 2, "float8_e8m0fnu": 1}
# These keep its instructions on their own side of a barrier.
BEFORE_SYNC = volatile("tcgen05.fence::before_thread_sync")
AFTER_SYNC = volatile("tcgen05.fence::after_thread_sync")


@dataclass(frozen=True)
class InTensorMemory(InShared):
    """A row for each lane of tensor memory."""


def described(name: str, layout: Panels) -> str:
    """An asm input: Hopper's descriptor, with Blackwell's version."""
    return layout.described(name, version=1)


def columns_to_ask(needed: int) -> int:
    return max(32, 1 << (needed - 1).bit_length())


def allocating(columns: int, blocks: int) -> str:
    """For a whole warp. The address goes to `word`, in shared memory."""
    opcode = f"tcgen05.alloc.cta_group::{blocks}.sync.aligned.shared::cta.b32"
    return f'  asm volatile("{opcode} [%0], {columns};" :: {SHARED.format("word")} : "memory");'


def freeing(columns: int, blocks: int) -> str:
    opcode = f"tcgen05.dealloc.cta_group::{blocks}.sync.aligned.b32"
    return f'  asm volatile("{opcode} %0, {columns};" :: "r"(address) : "memory");'


def committing(blocks: int) -> str:
    """`barrier` gets an arrival in each block, once this thread's products are over."""
    form, mask = (".multicast::cluster", ', "h"((unsigned short)3)') if blocks > 1 else ("", "")
    opcode = f"tcgen05.commit.cta_group::{blocks}.mbarrier::arrive::one.shared::cluster{form}.b64"
    return (
        f'  asm volatile("{opcode} [%0]{", %1" * (blocks > 1)};"\n'
        f'    :: {SHARED.format("barrier")}{mask} : "memory");'
    )


def moving(verb: str, form: str, count: int) -> str:
    """`ld` or `st` of so many `words` at `address`, and the wait for it.

    The two are one statement, so that the compiler cannot use a register between them.
    """
    registers = "{" + ",".join(f"%{at}" for at in range(count)) + "}"
    ends = f"{registers}, [%{count}]" if verb == "ld" else f"[%{count}], {registers}"
    mode = "=" * (verb == "ld")
    words = ", ".join(f'"{mode}r"(((unsigned*)words)[{at}])' for at in range(count))
    operands = f': {words} : "r"(address)' if verb == "ld" else f':: {words}, "r"(address)'
    return (
        f'  asm volatile("tcgen05.{verb}.sync.aligned.{form}.b32 {ends};\\n"\n'
        f'    "tcgen05.wait::{verb}.sync.aligned;"\n    {operands} : "memory");'
    )


@dataclass(frozen=True)
class Tcgen05(WarpEmitter):
    """It only issues the instruction: its caller allocates, commits and waits.

    An operand in shared memory is passed as a load of its first element, and one in tensor memory
    as its address.
    """

    kind: str
    # Without a layout, A is in tensor memory.
    a: Panels | None = None
    b: Panels | None = None
    # Of a pair, each block has its own rows, and half of B.
    blocks: int = 1

    def multiply(
        self, instruction: Instruction, a: Any, b: Any, c: Any, adds: Any = 1, **scales: Any
    ) -> Any:
        """The scales are `a_scale` and `b_scale`, from the same `byte` of their cells."""
        arguments = {"a": ("void*" if self.a else "unsigned", a), "b": ("void*", b)}
        arguments |= {x: ("unsigned", y) for x, y in ({"c": c, "adds": adds} | scales).items()}
        name = f"{instruction.name}.{self.a or 'held'}.{self.b}.{self.blocks}"
        return device_call(name, self._text(instruction), "void", **arguments)

    def _description(self, instruction: Instruction) -> int:
        assert self.b is not None
        (m, n, _), operands = instruction.shape, instruction.operands
        a, b, c = (TYPE_CODES.get(operands[x].dtype, 0) for x in "abc")
        bits = a << 7 | b << 10 | bool(self.a and self.a.across) << 15 | self.b.across << 16
        bits |= (
            TYPE_CODES.get(operands["a_scale"].dtype, 0) << 23 if instruction.further else c << 4
        )
        return bits | n >> 3 << 17 | m * self.blocks >> 4 << 24

    def _text(self, instruction: Instruction) -> str:
        assert self.b is not None
        opcode = f"tcgen05.mma.cta_group::{self.blocks}.kind::{self.kind}"
        operands = f"[%0], {'%1' if self.a else '[%1]'}, %2, %3"
        description, more = f"{self._description(instruction):#010x}u", ""
        if instruction.further:
            opcode += f".block_scale.scale_vec::{instruction.extents_of('a_scale')['k']}X"
            operands, more = f"{operands}, [%5], [%6]", ', "r"(a_scale), "r"(b_scale)'
            description += " | byte << 4 | byte << 29"
        a = described("a", self.a) if self.a else '"r"(a)'
        return (
            '  asm volatile("{\\n.reg .pred p;\\nsetp.ne.b32 p, %4, 0;\\n"\n'
            f'    "{opcode} {operands}, p;\\n}}"\n'
            f'    :: "r"(c), {a}, {described("b", self.b)},\n'
            f'    "r"({description}), "r"(adds){more} : "memory");'
        )

    def on_tiles(self, instruction: Instruction, copies: Mapping[str, Copy]) -> list[Any]:
        """Everything around one instruction, for tiles in plain rows."""
        n, arguments = instruction.shape.n, {}
        for name, copy in copies.items():
            pitch = copy.tile.ty.strides[0] * copy.operand.staged_bytes
            arguments[f"{name}_tile"] = "void*", copy.tile.access_ptr("rw" if name == "c" else "r")
            arguments[f"{name}_pitch"] = "int", pitch
        columns = columns_to_ask(n + 16 * bool(instruction.further))
        layouts = {x: Panels(False, CHUNK_BYTES, rows) for x, rows in (("a", LANES), ("b", n))}
        sync = [BEFORE_SYNC, "  __syncthreads();", AFTER_SYNC]

        def by_rows(verb: str) -> list[str]:
            words = "(char*)c_tile + threadIdx.x * c_pitch + 4 * j"
            start = f"  for (int j = 0; j < {n}; ++j) {{ void* words = {words};"
            return [start, "  unsigned address = own + j;", moving(verb, "32x32b.x1", 1), "  }"]

        lines = [
            "  __shared__ unsigned long long barrier[1];\n  __shared__ unsigned word[1];",
            *(line for name, x in layouts.items() for line in _in_chunks(name, x.lines)),
            _on_barrier("mbarrier.init.shared::cta.b64 [%0], 1"),
            volatile("fence.mbarrier_init.release.cluster"),
            *("  if (threadIdx.x < 32) {", allocating(columns, 1), "  }"),
            *(TO_ASYNC_PROXY, *sync),
            "  const unsigned c = *word, own = c + (threadIdx.x / 32 * 32 << 16), adds = 1;",
            *by_rows("st"),
            *(line for name in instruction.further for line in _scales_of(instruction, name)),
            *(*sync, "  if (!threadIdx.x) { const unsigned byte = 0;"),
            *(Tcgen05(self.kind, layouts["a"], layouts["b"])._text(instruction), committing(1)),
            "  }",
            *("  const int parity = 0;", awaiting_phase(), AFTER_SYNC, *by_rows("ld"), *sync),
            *("  if (threadIdx.x < 32) { unsigned address = c;", freeing(columns, 1), "  }"),
            _on_barrier("mbarrier.inval.shared::cta.b64 [%0]"),
            "  __syncthreads();",
        ]
        return [device_call(instruction.name, "\n".join(lines), "void", **arguments)]


def _on_barrier(text: str) -> str:
    return f'  if (!threadIdx.x) asm volatile("{text};" :: {SHARED.format("barrier")} : "memory");'


def _in_chunks(name: str, rows: int) -> list[str]:
    return [
        f"  __shared__ __align__(128) char {name}[{rows * 2 * CHUNK_BYTES}];",
        f"  for (int i = threadIdx.x; i < sizeof {name}; i += {GROUP})",
        f"    {name}[i] = ((char*){name}_tile)[i / 16 % {rows} * {name}_pitch"
        f" + i / {16 * rows} * 16 + i % 16];",
    ]


def _scales_of(instruction: Instruction, name: str) -> list[str]:
    """Each quarter of the lanes has them all: row r in lane r % 32 and column r / 32."""
    rows, count = instruction.extents_of(name).values()
    first = instruction.shape.n + (4 if name == "b_scale" else 0)
    return [
        f"  const unsigned {name} = c + {first};",
        f"  for (int j = 0; j < {rows // 32}; ++j) {{",
        f"  unsigned words[1] = {{}}, address = own + {first} + j;",
        f"  memcpy(words, (char*){name}_tile + (32 * j + threadIdx.x % 32) * {name}_pitch,"
        f" {count});",
        *(moving("st", "32x32b.x1", 1), "  }"),
    ]
