"""Constants whose rows are looked up by data, such as a language model's embeddings."""

import functools

import numpy as np

from tensorize.graph.ir import Graph, Stage
from tensorize.graph.reads import redirected
from tensorize.tir.expressions import Buffer, Expr, load, loads_in

# Less is not worth comparing.
LEAST_TIED = 1 << 12


def looked_up(graph: Graph) -> set[Buffer]:
    return {
        read.source
        for stage in graph.stages
        if stage.reads[1:] and any(x in graph.constants for x in stage.reads)
        for read in loads_in(stage.expressions)
        if read.source in graph.constants and loads_in(read.indices)
    }


def tie_tables(graph: Graph) -> None:
    """Exporters write tied embeddings twice, the second time transposed."""
    matrices = {
        buffer: array
        for buffer, array in graph.constants.items()
        if isinstance(array, np.ndarray) and array.ndim == 2 and array.size >= LEAST_TIED
    }
    tables = looked_up(graph) if matrices.keys() else set()
    readers = graph.reader_positions() if tables else {}
    for table in (x for x in matrices if x in tables):
        for other in (x for x in matrices if x not in tables):
            steps = [n for n in (1, -1) if _are_equal(matrices[table], matrices[other], n)]
            for at in readers[other] if steps else ():
                if isinstance(graph.nodes[at], Stage):
                    element = functools.partial(_element, table, steps[0])
                    graph.nodes[at] = redirected(graph.nodes[at], other, element)
    graph.remove_unused()


def _are_equal(table: np.ndarray, other: np.ndarray, step: int) -> bool:
    """Bit for bit, with the other's dimensions taken in that direction."""
    other = other[...] if step > 0 else other.T
    if (table.shape, table.dtype) != (other.shape, other.dtype):
        return False
    ours, theirs = (x.view(f"u{x.itemsize}") for x in (table, other))
    rows = (slice(at, at + 256) for at in range(0, len(table), 256))
    return all(np.array_equal(ours[x], theirs[x]) for x in rows)


def _element(table: Buffer, step: int, indices: list[Expr]) -> Expr:
    return load(table, indices[::step])
