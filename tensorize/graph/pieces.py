"""Turn one call of a TensorIR function into nodes, keeping the loops that its user chose."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from tvm import s_tir, tirx

from tensorize.frontend.tvm_ir.marks import AS_WRITTEN, directives_in
from tensorize.graph.ir import Node
from tensorize.graph.nests import IrregularError
from tensorize.graph.opaque import opaque_nodes
from tensorize.graph.stages import stages_of
from tensorize.tir.expressions import Buffer, collect, vars_in

_BY_HAND = "it is scheduled by hand"


def nodes_of(
    function: Any, given: Mapping[Buffer, Buffer], written: list[Buffer], source: str
) -> tuple[list[Node], dict[Buffer, Buffer]]:
    """The nodes, and the tensor that each written parameter holds at the end."""
    nodes: list[Node] = []
    holds = dict(given)
    for piece, outputs in _pieces(function, written):
        made: list[Any]
        try:
            if AS_WRITTEN in piece.attrs or directives_in(piece.body):
                raise IrregularError(_BY_HAND)
            made, results = stages_of(piece, holds, source)
        except IrregularError as why:
            made, results = opaque_nodes(piece, holds, outputs, source, str(why))
        nodes += made
        holds |= results
    return nodes, holds


def _pieces(function: Any, written: list[Buffer]) -> Iterator[tuple[Any, list[Buffer]]]:
    """Each loop nest beside one for a GPU becomes a function, since that launches each apart."""
    root = getattr(function.body, "block", None)
    nests = list(getattr(getattr(root, "body", None), "seq", ()))
    has_grid = any(getattr(nest, "thread_binding", None) is not None for nest in nests)
    if len(nests) < 2 or not (has_grid or directives_in(nests)) or not root or root.match_buffers:
        yield function, written
        return
    used = [vars_in(nest) for nest in nests]
    uses = Counter(buffer for buffers in used for buffer in buffers)
    shared = [buffer for buffer in root.alloc_buffers if uses[buffer] > 1]
    are_nests = all(isinstance(x, tirx.For | s_tir.SBlockRealize) for x in nests)
    if not are_nests or any(buffer.scope() != "global" for buffer in shared):
        yield function, written
        return
    for nest, buffers in zip(nests, used, strict=True):
        parameters = [x for x in (*function.params, *shared) if x in buffers]
        own = [x for x in root.alloc_buffers if x in buffers and uses[x] == 1]
        block = s_tir.SBlock([], [], [], "root", nest, alloc_buffers=own)
        stored = {store.buffer for store in collect(nest, tirx.BufferStore)}
        stored |= {x.source for inner in collect(nest, s_tir.SBlock) for x in inner.writes}
        body = s_tir.SBlockRealize([], True, block)
        piece = tirx.PrimFunc(parameters, body, attrs=function.attrs)
        yield piece, [x for x in parameters if x in stored]
