"""A streaming routine as an intrinsic: the loops that it stands for, and the call."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tvm import s_tir, tirx
from tvm.ir import Range

from tensorize.intrin.arm.routine import Arguments
from tensorize.intrin.arm.tensorir import call_routine
from tensorize.intrin.description import loops, operand_buffer
from tensorize.intrin.operands import Operand
from tensorize.kernels.sme.plan import Plan
from tensorize.sizes import Extent, is_fixed
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    cast,
    constant,
    dtype_of,
    index,
    load,
    loads_in,
    new_buffer,
    shape_of,
)
from tensorize.tir.storage import loaded


class Point(NamedTuple):
    """Indices, strides or extents. With no division in them, Schedule.tensorize matches them."""

    row: Any
    panel: Any
    column: Any
    word: Any = 0
    in_word: Any = 0


class Access(NamedTuple):
    """How a one-dimensional parameter is indexed."""

    dtype: str
    strides: Point

    def position(self, point: Point) -> Any:
        return sum(at * stride for at, stride in zip(point, self.strides, strict=True))


def register_block(plan: Plan, m: int, n: int) -> str:
    """For so many rows and columns. Its parameters are A, B, the steps' operands, and C."""
    accesses = _accesses(plan)
    strides = (plan.a_strides, plan.b_stride, plan.panel, plan.pack_b, plan.c_stride)
    facts = (plan.routine, strides, [step.row_stride for step in plan.epilogue.steps])
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    name = f"tensorize.{plan.problem.record.name}*{m}x{n}/{digest}"
    functions = []
    for body in (_loops, _call):
        buffers = {
            key: operand_buffer(key, Operand(x.dtype), [_length(plan, x, m, n)])
            for key, x in accesses.items()
        }
        regions = [
            tirx.BufferRegion(x, [Range(*map(index, (0, *shape_of(x))))]) for x in buffers.values()
        ]
        root = s_tir.SBlock([], regions[:-1], regions[-1:], "root", body(plan, m, n, buffers))
        function = tirx.PrimFunc(list(buffers.values()), s_tir.SBlockRealize([], True, root))
        functions.append(function.with_attr("s_tir", True))
    s_tir.TensorIntrin.register(name, *functions, override=True)
    return name


def _length(plan: Plan, access: Access, m: int, n: int) -> int:
    last = Point(m - 1, *divmod(n - 1, plan.panel), plan.problem.words - 1, plan.problem.depth - 1)
    return access.position(last) + 1


def _accesses(plan: Plan) -> dict[str, Access]:
    problem, depth, (a_row, a_step) = plan.problem, plan.problem.depth, plan.a_strides
    b_panel = problem.words * plan.b_stride if plan.pack_b else plan.panel
    b_strides = Point(0, b_panel * depth, depth, plan.b_stride * depth, 1)

    def in_rows(value: Expr, row_stride: int, by_column: bool) -> Access:
        return Access(dtype_of(value), Point(row_stride, plan.panel * by_column, int(by_column)))

    operands = {
        f"operand{at}": in_rows(step.operand, step.row_stride, step.operation.by_column)
        for at, step in enumerate(plan.epilogue.steps)
        if step.operand is not None
    }
    return {
        "A": Access(dtype_of(problem.a), Point(a_row, 0, 0, a_step * depth, a_step)),
        "B": Access(dtype_of(problem.b), b_strides),
        **operands,
        "C": in_rows(plan.epilogue.result, plan.c_stride, True),
    }


def _loops(plan: Plan, m: int, n: int, buffers: Mapping[str, Buffer]) -> Any:
    """C holds the sums meanwhile, as bits while their type is not its own."""
    problem, accesses, record = plan.problem, _accesses(plan), plan.problem.record
    dtype, nests = problem.total_type, []
    whole, rest = divmod(n, plan.panel)
    parts = [(0, whole, plan.panel)] * (whole > 0) + [(whole, 1, rest)] * (rest > 0)

    def elements(*k: int) -> Iterator[dict[str, Expr]]:
        """For the whole panels, and the last. The caller replaces C's element by its new value."""
        for first, panels, columns in parts:
            extents = Point(m, panels, columns, *k)
            # TVM drops a loop of one pass.
            point = Point(*(tirx.Var("v", "int64") if x > 1 else 0 for x in extents))
            moved = point._replace(panel=point.panel + first)
            at = {key: load(buffers[key], [x.position(moved)]) for key, x in accesses.items()}
            written = at["C"]
            yield at
            nests.append(_nest(point, extents, written, tirx.reinterpret(written.ty, at["C"])))

    for at in elements():
        at["C"] = constant(0, accesses["C"].dtype)
    for at in elements(problem.words, problem.depth):
        a, b = loaded(at["A"], record.a.dtype), loaded(at["B"], record.b.dtype)
        at["C"] = tirx.reinterpret(dtype, at["C"]) + cast(dtype, a) * cast(dtype, b)
    for number, step in enumerate(plan.epilogue.steps):
        for at in elements():
            at["C"] = step.apply(tirx.reinterpret(dtype, at["C"]), at.get(f"operand{number}"))
        dtype = dtype_of(at["C"])
    return tirx.stmt_seq(*nests)


def _nest(point: Point, extents: Point, written: Expr, value: Expr) -> Any:
    kinds = [tirx.IterVar.DataPar] * 3 + [tirx.IterVar.CommReduce] * 2
    iterators = [
        tirx.IterVar(Range(index(0), index(extent)), var, kind)
        for var, extent, kind in zip(point, extents, kinds, strict=True)
        if extent > 1
    ]
    regions = [
        tirx.BufferRegion(x.source, [Range.from_min_extent(x.indices[0], index(1))])
        for x in [written, *loads_in(value)]
    ]
    store = tirx.BufferStore(written.source, value, list(written.indices))
    block = s_tir.SBlock(iterators, regions[1:], regions[:1], "update", store)
    counts, serial = [n for n in extents if n > 1], tirx.ForKind.SERIAL
    return loops(counts, serial, lambda *at: s_tir.SBlockRealize(list(at), True, block))


def _call(plan: Plan, m: int, n: int, buffers: Mapping[str, Buffer]) -> Any:
    return block_call(plan, m, n, [load(buffer, [0]) for buffer in buffers.values()])


def block_call(plan: Plan, m: Extent, n: Extent, corners: Sequence[Expr]) -> Any:
    """What the intrinsic stands for. `corners` are the first elements of its parameters."""
    problem, routine, word_bytes = plan.problem, plan.routine, plan.problem.word_bytes
    addresses = dict(zip(_accesses(plan), map(tirx.address_of, corners), strict=True))
    workspace_bytes = routine.workspace_bytes_per_step * problem.words
    workspace = new_buffer([workspace_bytes], "uint8", "transposed_a")
    arguments = Arguments(
        a=addresses["A"],
        a_stride=plan.a_strides[problem.a_lies_in_columns] * problem.element_bytes,
        b=addresses["B"],
        b_stride=plan.b_stride * word_bytes,
        c=addresses["C"],
        c_stride=plan.c_stride * word_bytes,
        m=m,
        n=n,
        panel_columns=plan.panel if plan.pack_b else n,
        panel_stride=problem.words * plan.b_stride * word_bytes,
        workspace=tirx.address_of(load(workspace, [0])) if workspace_bytes else 0,
    )
    operands = [
        x
        for at, step in enumerate(plan.epilogue.steps)
        for x in (addresses.get(f"operand{at}", 0), step.row_stride * word_bytes)
    ]
    operands += [] if is_fixed(problem.words) else [problem.words]
    call = call_routine(routine, arguments, operands)
    return tirx.stmt_seq(tirx.AllocBuffer(workspace), call) if workspace_bytes else call
