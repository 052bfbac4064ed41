"""A MetaSchedule rule that tiles a contraction for an instruction, by TVM's own primitives."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx
from tvm.ir import TensorLoad
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from tensorize.intrin.instruction import Instruction
from tensorize.tir.expressions import dtype_of, uncast, vars_in


@dataclass(frozen=True)
class Product:
    """A block `C[...] += A[...] * B[...]`. Each class has the numbers of its iterators.

    B is the operand that has the result's last axis. `reads` are A's and B's among the block's.
    """

    extents: tuple[int, ...]
    batch: tuple[int, ...]
    m: tuple[int, ...]
    n: tuple[int, ...]
    k: tuple[int, ...]
    reads: tuple[int, int]
    # For A and for B: the iterators that it uses, and its last index if that is one of them.
    used: tuple[frozenset[int], frozenset[int]]
    last: tuple[int | None, int | None]
    types: tuple[str, str, str]
    # Whether every index is one iterator, so that TVM can pad it.
    is_einsum: bool
    # Whether B is the term's first factor.
    is_turned: bool

    @staticmethod
    def of(block: Any) -> Product | None:
        store, iterators = block.body, [x.var for x in block.iter_vars]
        is_sum = isinstance(store, tirx.BufferStore) and isinstance(store.value, tirx.Add)
        if not (is_sum and block.init and isinstance(term := store.value.b, tirx.Mul)):
            return None
        factors = [uncast(term.a), uncast(term.b)]
        is_fixed = all(isinstance(x.dom.extent, tirx.IntImm) for x in block.iter_vars)
        if not is_fixed or not all(isinstance(x, TensorLoad) for x in factors):
            return None
        sources, extents = (
            [x.source for x in block.reads],
            [int(x.dom.extent) for x in block.iter_vars],
        )
        if len(sources) != 2 or factors[0].source.same_as(factors[1].source):
            return None

        def number(index: Any) -> int | None:
            return next((at for at, x in enumerate(iterators) if x.same_as(index)), None)

        def uses(read: Any) -> frozenset[int]:
            return frozenset(at for at, x in enumerate(iterators) if x in vars_in(read))

        free = [at for x in store.indices if (at := number(x)) is not None and extents[at] > 1]
        if is_turned := bool(free) and free[-1] not in uses(factors[1]):
            factors.reverse()
        a, b = map(uses, factors)
        k = [at for at, x in enumerate(block.iter_vars) if x.iter_type == tirx.IterVar.CommReduce]
        if not free or free[-1] in a or not k:
            return None
        m, n = (tuple(at for at in free if at not in other) for other in (b, a))
        last = number(factors[0].indices[-1]), number(factors[1].indices[-1])
        first = int(not sources[0].same_as(factors[0].source))
        return Product(
            tuple(extents),
            tuple(at for at in range(len(extents)) if at not in (*m, *n, *k)),
            m,
            n,
            tuple(sorted(k, key=lambda at: (at == last[0], extents[at]))),
            (first, 1 - first),
            (a, b),
            last,
            (dtype_of(factors[0]), dtype_of(factors[1]), dtype_of(term)),
            all(number(at) is not None for x in factors for at in x.indices),
            is_turned,
        )

    def extent(self, numbers: Sequence[int]) -> int:
        return math.prod(self.extents[at] for at in numbers)

    def padding(self, m: int, n: int, k: int) -> list[int] | None:
        """For `pad_einsum`, to whole tiles; empty if it needs none, and None if it cannot."""
        steps = dict(zip((self.n[-1], self.k[-1], *self.m[-1:]), (n, k, m), strict=False))
        if not any(self.extents[at] % step for at, step in steps.items()):
            return []
        return [steps.get(at, 1) for at in range(len(self.extents))] if self.is_einsum else None


class Tiler:
    """Writes the schedules of one kind of chip."""

    records: Sequence[Instruction]

    def schedules(self, schedule: Any, block: Any, product: Product) -> Iterator[Any]:
        raise NotImplementedError


@derived_object
class TensorizeRule(ms.schedule_rule.PyScheduleRule):
    def __init__(self, tiler: Tiler) -> None:
        self.tiler = tiler

    def _initialize_with_tune_context(self, context: Any) -> None:
        """The target was given with the tiler."""

    def clone(self) -> Any:
        return TensorizeRule(self.tiler)

    def apply(self, sch: Any, block: Any) -> list[Any]:
        """A block that fits no instruction is left to TVM's rules."""
        product = Product.of(sch.get(block))
        if not product or len(sch.get_loops(block)) != len(product.extents):
            return [sch]
        try:
            return list(self.tiler.schedules(sch, block, product)) or [sch]
        except s_tir.ScheduleError:
            return [sch]


def with_epilogue(schedule: Any, copy: Any) -> None:
    """Inline what follows a tile's copy into it.

    Not what covers only a part, as the copy that drops padding does: TVM would lose its bounds.
    """

    def extents(block: Any) -> list[int]:
        return sorted(int(x.dom.extent) for x in schedule.get(block).iter_vars)

    while len(readers := schedule.get_consumers(copy)) == 1 and extents(readers[0]) == extents(
        copy
    ):
        try:
            schedule.copy().reverse_compute_inline(readers[0])
        except s_tir.ScheduleError:
            return
        schedule.reverse_compute_inline(readers[0])
