"""A fused attention kernel as a target's generator receives it, whatever the target."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensorize.graph.ir import Causal, Stage
from tensorize.graph.mapping import Mapping, Roles
from tensorize.intrin.instruction import Instruction
from tensorize.sizes import Extent
from tensorize.tir.expressions import Axis, Buffer, Expr, Var, extent_of

# For the product of Q and K, and for that of the shares and V. None stands for plain code.
Instructions = tuple[Instruction | None, Instruction | None]
# A row's largest score starts here, and not at -inf, so that a masked score less it is no NaN.
LOWEST = float(np.finfo("float32").min)


@dataclass(frozen=True, eq=False)
class Attention:
    """At each point of `batch`, `query` and `value`:

        product = sum over depth of q * k, for each key
        share   = exp(score - the row's largest score)
        total   = sum over key of share * v
        reciprocal = 1 / sum over key of share
        output[address] = result

    Buffers are one-dimensional and in their storage types, as in any kernel. `q`, `k`, `v`,
    `product`, `score` and `total` are float32, and a kernel converts the operands and the
    exponentials to its instructions' types. Any extent may vary, and `query`'s may be 1.
    Expressions may be evaluated only within the extents.
    """

    # Heads are among them. With grouped queries, `k` and `v` do not use them all.
    batch: tuple[Axis, ...]
    query: Axis
    key: Axis
    depth: Axis
    value: Axis
    # Over batch, query and depth. Most often a load, widened if need be, as are the next two.
    q: Expr
    # Over batch, key and depth.
    k: Expr
    # Over batch, key and value.
    v: Expr
    product: Var
    # Over `product`, batch, query and key: every scale, mask and bias. It may be -inf.
    score: Expr
    causal: Causal | None
    # Whether a share that is NaN counts as 0 in `total`, though not in `reciprocal`.
    drops_nan: bool
    total: Var
    reciprocal: Var
    # Over those two, batch, query and value, in the output's storage type.
    result: Expr
    output: Buffer
    address: Expr
    instructions: Instructions
    # What a `Code`'s arguments are positions in.
    parameters: tuple[Buffer, ...]
    # Set if each point of this axis takes a part of the keys. It then stores its `total`, and
    # after the last `value` its largest score and its sum of shares.
    part: Axis | None = None
    # Whether the user named the instructions, or asked for others that are used on request.
    is_forced: bool = False
    is_requested: bool = False

    @staticmethod
    def of(stage: Stage, parameters: tuple[Buffer, ...]) -> Attention:
        """From a flattened stage whose reduction has a softmax."""
        softmax = stage.softmax
        assert softmax
        inner = softmax.product
        own: tuple[Var, ...] = softmax.query.var, softmax.value.var
        own += (softmax.part.var,) if softmax.part else ()
        first, second = (x.mapping.instruction if x.mapping else None for x in stage.products)
        return Attention(
            batch=tuple(x for x in stage.axes if not any(map(x.var.same_as, own))),
            query=softmax.query,
            key=stage.reduced[0],
            depth=inner.axes[0],
            value=softmax.value,
            q=inner.term.a,
            k=inner.term.b,
            v=stage.term.b,
            product=inner.total,
            score=softmax.score,
            causal=softmax.causal,
            drops_nan=softmax.drops_nan,
            reciprocal=softmax.reciprocal,
            total=stage.total,
            result=stage.value,
            output=stage.output,
            address=stage.indices[0],
            instructions=(first, second),
            parameters=parameters,
            part=softmax.part,
            is_forced=bool(stage.mapping and stage.mapping.is_forced),
            is_requested=bool(stage.mapping and stage.mapping.requested),
        )

    @property
    def batches(self) -> Extent:
        return extent_of(self.batch)

    @property
    def macs(self) -> Extent:
        return sum(mapping.roles.macs for mapping in self.mappings)

    @property
    def mappings(self) -> tuple[Mapping, Mapping]:
        """The two products, with the queries as m. A kernel may compute their transposes."""
        query, key = (self.query,), (self.key,)
        return (
            Mapping(Roles(self.batch, query, key, (self.depth,)), self.instructions[0]),
            Mapping(Roles(self.batch, query, (self.value,), key), self.instructions[1]),
        )
