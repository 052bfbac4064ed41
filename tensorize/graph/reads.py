"""Find and replace a stage's reads."""

from __future__ import annotations

from collections.abc import Callable

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.ir import Node, Stage
from tensorize.tir.dtypes import converted
from tensorize.tir.expressions import Buffer, Expr, dtype_of, loads_in, rewrite, substitute


def reads_of(stage: Stage, tensor: Buffer) -> list[Expr]:
    return [x for x in loads_in(stage.expressions) if x.source.same_as(tensor)]


def redirected(reader: Node, tensor: Buffer, element: Callable[[list[Expr]], Expr]) -> Stage:
    """`element` gives, for the indices of each read, what to read instead."""
    assert isinstance(reader, Stage)

    def moved(read: Expr) -> Expr:
        return element(list(read.indices)) if read.source.same_as(tensor) else read

    return reader.map_reads(moved).simplified()


def inline(stage: Stage, producers: dict[Buffer, Stage]) -> Stage:
    return stage.map(lambda expr: inline_in(expr, producers))


def inline_in(expr: Expr, producers: dict[Buffer, Stage]) -> Expr:
    def expand(read: Expr) -> Expr:
        producer = producers.get(read.source)
        if producer is None:
            return read
        return substitute(producer.value, producer.position(list(read.indices)))

    def cancel(node: Expr) -> Expr:
        return converted(node.value, dtype_of(node))

    return rewrite(rewrite(expr, TensorLoad, expand), tirx.Cast, cancel)
