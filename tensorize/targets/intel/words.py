"""Keep private arrays of narrow elements in 32-bit words.

Intel's compiler leaves an array in memory if it is accessed both in vectors of words and in
narrower elements. Shifts and masks on words stay in registers, and mostly cancel.
"""

from typing import Any

import tvm
from tvm import tirx
from tvm.ir import Call, TensorLoad

from tensorize.kernels.simt.runs import item_bytes
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    call_name,
    cast,
    constant,
    dtype_of,
    size_of,
)
from tensorize.workarounds.walk import collect, mapped

WORD = "uint32"


def in_words(body: Any) -> Any:
    words = {
        x: tirx.decl_buffer(
            [ceil_div(size_of(x), _per_word(x))], WORD, x.name, scope="local", layout=None
        )
        for x in _mixed_arrays(body)
    }
    # What stands for each element that is read, and the word that it lies in.
    homes: dict[Expr, Expr] = {}

    def word_of(buffer: Buffer, at: Expr) -> tuple[Expr, Expr]:
        shift = cast(WORD, at % _per_word(buffer) * (8 * item_bytes(buffer)))
        return tirx.BufferLoad(words[buffer], [at // _per_word(buffer)]), shift

    def read(element: Expr) -> Expr:
        if element.source not in words:
            return element
        word, shift = word_of(element.source, element.indices[0])
        value = _as(dtype_of(element), cast(_bits(element), word >> shift))
        homes[value] = word
        return value

    def address(call: Expr) -> Expr:
        is_moved = call_name(call) == "address_of" and call.args[0] in homes
        return tirx.address_of(homes[call.args[0]]) if is_moved else call

    def write(store: Any) -> Any:
        if store.buffer not in words:
            return store
        word, shift = word_of(store.buffer, store.indices[0])
        mask = constant(256 ** item_bytes(store.buffer) - 1, WORD) << shift
        bits = cast(WORD, _as(_bits(store.buffer), store.value)) << shift
        return tirx.BufferStore(word.source, word & ~mask | bits, word.indices)

    def allocate(statement: Any) -> Any:
        return tirx.AllocBuffer(words[statement.buffer]) if statement.buffer in words else statement

    rules = (TensorLoad, read), (Call, address), (tirx.BufferStore, write)
    return mapped(body, *rules, (tirx.AllocBuffer, allocate)) if words else body


def _mixed_arrays(body: Any) -> list[Buffer]:
    """The narrow ones that are used by element, and otherwise only by the addresses of words."""
    calls, analyzer = collect(body, Call), tvm.sym.Analyzer()
    pointed = {x.args[0] for x in calls if call_name(x) == "address_of"}
    by_element = {x.source for x in collect(body, TensorLoad) if x not in pointed}
    by_element |= {x.buffer for x in collect(body, tirx.BufferStore)}
    mixed = {x.source for x in pointed if isinstance(x, TensorLoad)} & by_element
    mixed = {x for x in mixed if x.scope() == "local" and _is_narrow(x)}
    mixed -= {argument for call in calls for argument in call.args}  # those with other views
    for element in (x for x in pointed if isinstance(x, TensorLoad) and x.source in mixed):
        if not analyzer.can_prove(element.indices[0] % _per_word(element.source) == 0):
            mixed.discard(element.source)
    return [x.buffer for x in collect(body, tirx.AllocBuffer) if x.buffer in mixed]


def _is_narrow(buffer: Buffer) -> bool:
    return dtype_of(buffer) in ("int8", "uint8", "int16", "uint16", "float16")


def _per_word(buffer: Buffer) -> int:
    return 4 // item_bytes(buffer)


def _bits(value: Expr | Buffer) -> str:
    return f"uint{8 * item_bytes(value)}"


def _as(dtype: str, value: Expr) -> Expr:
    return value if dtype_of(value) == dtype else tirx.reinterpret(dtype, value)
