"""Find and replace a stage's reads of one tensor."""

from collections.abc import Callable

from tvm.ir import TensorLoad

from tensorize.graph.ir import Node, Stage
from tensorize.tir.expressions import Buffer, Expr, loads_in, rewrite


def reads_of(stage: Stage, tensor: Buffer) -> list[Expr]:
    return [x for x in loads_in(stage.expressions) if x.source.same_as(tensor)]


def redirected(reader: Node, tensor: Buffer, element: Callable[[list[Expr]], Expr]) -> Stage:
    """`element` gives, for the indices of each read, what to read instead."""
    assert isinstance(reader, Stage)

    def moved(read: Expr) -> Expr:
        return element(list(read.indices)) if read.source.same_as(tensor) else read

    return reader.map(lambda expr: rewrite(expr, TensorLoad, moved)).simplified()
