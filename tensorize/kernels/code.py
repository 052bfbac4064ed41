"""Write TensorIR statements from Python, with indices simplified as they are written."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from tvm import s_tir, tirx
from tvm.ir import Range, TensorLoad

from tensorize.graph.ir import Stage
from tensorize.sizes import LARGEST, Extent, Symbol, is_fixed
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Buffer,
    Expr,
    Var,
    cast,
    index,
    load,
    new_buffer,
    rewrite,
    shape_of,
    sizes_in,
    substitute,
)

SERIAL, PARALLEL = tirx.ForKind.SERIAL, tirx.ForKind.PARALLEL
UNROLLED, VECTORIZED = tirx.ForKind.UNROLLED, tirx.ForKind.VECTORIZED


class Writer:
    def __init__(self) -> None:
        self.bounds = Bounds()
        self._scopes: list[list[Any]] = [[]]
        # The name of each block that is to be tensorized, and its intrinsic.
        self._tiles: dict[str, str] = {}
        self._own_sizes: set[Symbol] = set()

    def emit(self, statement: Any) -> None:
        is_statement = isinstance(statement, tirx.Stmt)
        self._scopes[-1].append(statement if is_statement else tirx.Evaluate(statement))

    def store(self, buffer: Buffer, indices: Sequence[int | Expr], value: Expr) -> None:
        at = [self.bounds.simplify_index(i) for i in indices]
        value = rewrite(self.bounds.simplify(value), tirx.Let, _renamed)
        self.emit(tirx.BufferStore(buffer, value, at))

    def store_result(self, stage: Stage, point: Mapping[Var, Expr]) -> None:
        at = [substitute(position, point) for position in stage.indices]
        self.store(stage.output, at, substitute(stage.value, point))

    def alias(self, buffer: Buffer, shape: Sequence[Extent], dtype: str) -> Buffer:
        """The same bytes in another shape, or as another type."""
        view = new_buffer(shape, dtype, buffer.name)
        self.emit(tirx.DeclBuffer(view, data=buffer.data))
        return view

    def allocate(self, shape: Sequence[Extent], dtype: str, name: str, on_stack: bool) -> Buffer:
        """A buffer on the stack whose indices are all constant ends up in registers."""
        on_stack = on_stack and is_fixed(*shape)
        buffer = new_buffer(shape, dtype, name)
        pinned = {"disable_lower_builtin": tirx.const(True, "bool")} if on_stack else {}
        self.emit(tirx.AllocBuffer(buffer, annotations=pinned))
        return buffer

    def own_size(self, count: Expr, name: str) -> Expr:
        """As a size of its own, which TVM's simplifier does not take minutes to see through."""
        self._own_sizes.add(
            symbol := Symbol(f"{name} {len(self._own_sizes)} of a kernel", 0, LARGEST)
        )
        held = self.allocate([1], "int32", name, on_stack=True)
        self.store(held, [0], cast("int32", count))
        self.emit(tirx.Bind(given := tirx.Var("given", "int32"), load(held, [0])))
        self.emit(tirx.Bind(index(symbol.size), tirx.Max(cast("int64", given), index(0))))
        return index(symbol.size)

    @contextmanager
    def _scope(self) -> Iterator[list[Any]]:
        self._scopes.append([])
        yield self._scopes[-1]
        self._scopes.pop()

    def loop(
        self, extent: Extent, kind: Any = SERIAL, name: str = "i"
    ) -> AbstractContextManager[Expr]:
        return self.span(0, extent, extent, kind, name)

    @contextmanager
    def span(
        self,
        start: int | Expr,
        stop: int | Expr,
        limit: Extent,
        kind: Any = SERIAL,
        name: str = "i",
    ) -> Iterator[Expr]:
        """A loop from `start` to `stop`, which is at most `limit`. A single pass needs none."""
        start = self.bounds.simplify_index(start)
        count = self.bounds.simplify_index(index(stop) - start)
        if isinstance(count, tirx.IntImm) and int(count) == 1:
            yield start
            return
        if kind in (UNROLLED, VECTORIZED) and sizes_in(count):
            kind = SERIAL
        axis = Axis.new(name, limit)
        self.bounds.add(axis)
        with self._scope() as body:
            yield axis.var
        self.emit(self._loop_statement(tirx.For(axis.var, start, count, kind, _sequence(body))))

    def _loop_statement(self, loop: tirx.For) -> tirx.Stmt:
        return loop

    @contextmanager
    def loops(self, axes: Sequence[Axis], kind: Any = SERIAL) -> Iterator[dict[Var, Expr]]:
        """A loop for each axis, and the value of each."""
        with ExitStack() as stack:
            yield {x.var: stack.enter_context(self.loop(x.extent, kind, x.name)) for x in axes}

    def either(self, condition: Expr) -> Iterator[bool]:
        """Run the caller's loop body once for each side of a branch that can be taken."""
        condition = self.bounds.simplify_index(condition)
        if isinstance(condition, tirx.IntImm):
            yield bool(condition.value)
            return
        sides = []
        for side in (True, False):
            with self._scope() as body:
                yield side
            sides.append(_sequence(body))
        self.emit(tirx.IfThenElse(condition, *sides))

    def tile(self, intrinsic: str, corners: Sequence[tuple[Buffer, Sequence[int | Expr]]]) -> None:
        """A block that does what an intrinsic describes, for `finish` to tensorize.

        `corners` gives, for each of its parameters, a buffer and the first element of the region.
        """
        name = f"tile{len(self._tiles)}"
        self._tiles[name] = intrinsic
        simple = [(b, [self.bounds.simplify_index(i) for i in at]) for b, at in corners]
        self.emit(tile_block(name, s_tir.TensorIntrin.get(intrinsic).desc, simple))

    def finish(self, parameters: Sequence[Buffer]) -> Any:
        (body,) = self._scopes
        root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", _sequence(body)))
        function = tirx.PrimFunc(list(parameters), root).with_attr("s_tir", True)
        if not self._tiles:
            return function
        # A schedule takes no variable but those of its parameters' shapes.
        given = (x.size for x in dict.fromkeys(sizes_in(root)) if x not in self._own_sizes)
        sizes = new_buffer(list(given), "int32", "sizes")
        declaring = tirx.PrimFunc([*parameters, sizes], root, attrs=function.attrs)
        schedule = s_tir.Schedule(declaring, enable_check=False)
        for name, intrinsic in self._tiles.items():
            schedule.tensorize(schedule.get_sblock(name), intrinsic)
        tensorized = schedule.mod["main"]
        return tirx.PrimFunc(list(tensorized.params)[:-1], tensorized.body, attrs=tensorized.attrs)


def _renamed(let: Expr) -> Expr:
    """One expression may be written in several places, and a variable may be bound only once."""
    name = tirx.Var(let.var.name, let.var.ty)
    return tirx.Let(name, let.value, substitute(let.body, {let.var: name}))


def _sequence(statements: Sequence[Any]) -> Any:
    return tirx.stmt_seq(*statements) if statements else tirx.Evaluate(0)


def tile_block(
    name: str, description: Any, corners: Sequence[tuple[Buffer, Sequence[Expr]]]
) -> Any:
    """An intrinsic's description, written out over regions of other buffers."""
    description = s_tir.renew_defs(description)  # a variable may be defined only once
    iterators, places = [], {}
    for parameter, (buffer, corner) in zip(description.params, corners, strict=True):
        starts = [tirx.Var("corner", "int64") for _ in corner]
        for start, extent in zip(starts, shape_of(buffer), strict=True):
            iterators.append(tirx.IterVar(Range(index(0), index(extent)), start, 0))
        places[parameter] = buffer, starts
    root = description.body.block

    def moved(parameter: Buffer, offsets: Sequence[Expr]) -> list[Expr]:
        starts = places[parameter][1]
        outer = len(starts) - len(offsets)
        inner = zip(starts[outer:], offsets, strict=True)
        return [*starts[:outer], *(start + cast("int64", offset) for start, offset in inner)]

    def region(old: Any) -> Any:
        extents = [cast("int64", span.extent) for span in old.region]
        mins = moved(old.source, [span.min for span in old.region])
        extents = [index(1)] * (len(mins) - len(extents)) + extents
        spans = [Range.from_min_extent(*span) for span in zip(mins, extents, strict=True)]
        return tirx.BufferRegion(places[old.source][0], spans)

    def statement(old: Any) -> Any:
        if isinstance(old, tirx.SeqStmt):
            return tirx.stmt_seq(*map(statement, old.seq))
        if isinstance(old, tirx.For):
            return tirx.For(old.loop_var, old.min, old.extent, old.kind, statement(old.body))
        if isinstance(old, s_tir.SBlockRealize):
            block = old.block
            reads, writes = ([region(x) for x in side] for side in (block.reads, block.writes))
            new = s_tir.SBlock(block.iter_vars, reads, writes, "update", statement(block.body))
            return s_tir.SBlockRealize(old.iter_values, True, new)
        value = rewrite(
            old.value, TensorLoad, lambda x: load(places[x.source][0], moved(x.source, x.indices))
        )
        return tirx.BufferStore(places[old.buffer][0], value, moved(old.buffer, old.indices))

    reads, writes = ([region(x) for x in side] for side in (root.reads, root.writes))
    block = s_tir.SBlock(iterators, reads, writes, name, statement(root.body))
    return s_tir.SBlockRealize([at for _, corner in corners for at in corner], True, block)
