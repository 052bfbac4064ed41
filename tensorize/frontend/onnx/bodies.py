"""Branches and loops: the steps that hold bodies, and the shapes of what leaves them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from tensorize.frontend.actions import Assign, Branch, Repeat, argument, result
from tensorize.frontend.dimensions import Impossible
from tensorize.frontend.onnx.gaps import Unknown, Unreachable
from tensorize.frontend.onnx.node import (
    Invalid,
    Node,
    Shape,
    Stack,
    Unsupported,
    Value,
    dtype_of,
    is_tensor,
    shape_of,
)
from tensorize.frontend.onnx.scope import LONGEST, USUAL_SIZE, Scope
from tensorize.frontend.onnx.stacks import as_stack, example_of
from tensorize.frontend.workload import Workload
from tensorize.sizes import Extent, Symbol, largest, proven, symbols_in, typical

RANK_FROM_DATA = "the data decides the rank of its result"
# Each is given the node as it is inside the body.
Side = Callable[[Node], Sequence[Value]]


class Step(NamedTuple):
    """What one iteration gives."""

    carried: Sequence[Value]
    rows: Sequence[Value] = ()
    # A boolean that says whether there is to be another, if the count alone does not.
    goes_on: Value = None


def _known(values: Sequence[Value]) -> list[Value]:
    for value in values:
        if isinstance(value, Unknown):
            raise Unreachable(value.cause)
        if value is None:
            raise Unsupported("an optional value is empty on some runs only")
    return list(values)


def _tensors(values: Iterable[Value]) -> list[Value]:
    return [x for value in values for x in ([value] if is_tensor(value) else _parts(value))]


def _parts(sequence: list[Value] | Stack) -> list[Value]:
    return [sequence.items, sequence.shapes] if isinstance(sequence, Stack) else []


def _rebuilt(like: Sequence[Value], tensors: Iterable[Value]) -> list[Value]:
    """The reverse of `_tensors`. A list among them is an empty one."""
    rest = iter(tensors)
    return [
        next(rest) if is_tensor(x) else x and Stack(next(rest), next(rest), x.ragged) for x in like
    ]


def _form(scope: Scope, sequence: list[Value] | Stack, *hidden: Symbol) -> tuple[Shape, str]:
    """Of its tensors, with 0 for the extents that mean nothing outside the scope."""
    (shape, dtype), inner = example_of(sequence), scope.defined.union(hidden)
    return tuple(0 if symbols_in([n]) & inner else n for n in shape), dtype


def _finished(
    bodies: Sequence[tuple[Any, dict[str, Any]]], arguments: list[Value]
) -> list[Workload]:
    """Each builder with its outputs. What they take from outside joins the `arguments`."""
    made = []
    for builder, outputs in bodies:
        workload, specs = builder.finish(outputs), []
        for parameter, spec in builder.inputs.items():
            if (outer := builder.captured.get(parameter)) is not None:
                specs.append(replace(spec, name=argument(len(arguments))))
                arguments.append(outer)
            else:
                specs.append(spec)
        made.append(replace(workload, inputs=tuple(specs)))
    return made


def _closed(node: Node, tensors: Sequence[Value]) -> tuple[Any, dict[str, Any]]:
    return node.emitter, {result(at): node.emit(x) for at, x in enumerate(tensors)}


def branched(node: Node, condition: Extent, *sides: Side) -> list[Value]:
    """The results of the first side where the condition is 1, and of the second where it is 0."""
    inners = [node.inside(node.emitter.body(role)) for role in ("then", "else")]
    with ExitStack() as stack:
        given: list[list[Value]] = []
        for number, (inner, side) in enumerate(zip(inners, sides, strict=True)):
            stack.enter_context(inner.emitter.building())
            try:
                given.append(_known(side(inner)))
            except Impossible:
                return _only(node, condition, sides, 1 - number, "no sizes suit the other")
        alike = [_alike(inners, *pair) for pair in zip(*given, strict=True)]
        given = [[pair[side] for pair in alike] for side in range(2)]
        pairs = list(zip(*map(_tensors, given), strict=True))
        if any(len(shape_of(a)) != len(shape_of(b)) for a, b in pairs):
            if node.needs.scope.dimensions.has_data(condition):
                raise Unsupported(RANK_FROM_DATA)
            return _only(node, condition, sides, 1 - typical(condition), "their ranks differ")
        if any(dtype_of(a) != dtype_of(b) for a, b in pairs):
            raise Invalid("its branches give different types")
        merged: dict[tuple[Extent, ...], Extent] = {}
        results = [
            (_merged(node, inners, shape_of(a), shape_of(b), merged), dtype_of(a)) for a, b in pairs
        ]
        bodies = [_closed(*x) for x in zip(inners, map(_tensors, given), strict=True)]
    arguments: list[Value] = []
    workloads = _finished(bodies, arguments)
    return _rebuilt(given[0], node.emitter.act(Branch(condition), arguments, results, workloads))


def _only(node: Node, condition: Extent, sides: Sequence[Side], side: int, why: str) -> list[Value]:
    wording = f"its {('then', 'else')[side]} branch to be taken, since {why}"
    node.needs.zero(condition - (1 - side), wording)
    return list(sides[side](node))


def _alike(inners: Sequence[Node], *values: Value) -> Sequence[Value]:
    """One result of each side, both as tensors, as stacks or as empty lists."""
    if len(set(map(is_tensor, values))) > 1:
        raise Invalid("one of its branches gives a tensor, and the other a sequence")
    if is_tensor(values[0]) or not any(values):
        return values
    forms = [_form(x.needs.scope, value) for x, value in zip(inners, values, strict=True)]
    stacks = list(map(as_stack, inners, values, forms[::-1]))
    return [replace(x, ragged=stacks[0].ragged | stacks[1].ragged) for x in stacks]


def _merged(
    node: Node, inners: Sequence[Node], a: Shape, b: Shape, merged: dict[tuple[Extent, ...], Extent]
) -> Shape:
    """Where the sides differ, each gives one new symbol its own value."""
    for axis, pair in enumerate(zip(a, b, strict=True)):
        if pair[0] == pair[1]:
            merged[pair] = pair[0]
        elif pair not in merged:
            ends = max(-max(largest(-n) for n in pair), 0), min(max(map(largest, pair)), LONGEST)
            name, usual = f"{node.name}.shape[{axis}]", max(map(typical, pair))
            symbol = node.needs.scope.symbol(name, *ends, usual)
            for inner, extent in zip(inners, pair, strict=True):
                inner.needs.scope.assign(symbol, extent)
            merged[pair] = symbol.size
    return tuple(merged[pair] for pair in zip(a, b, strict=True))


def repeated(
    node: Node,
    step: Callable[[Node, Extent, list[Value]], Step],
    initial: Sequence[Value],
    count: Extent | None,
    starts: Extent = 1,
) -> list[Value]:
    """The last carried values, and then each row's stack.

    `step` takes the node as it is inside the body, the iteration and the carried values. There are
    at most `count` iterations, and none unless `starts` is 1.
    """
    loop = _Loop(node, _known(initial), count, starts)
    while True:
        inner = node.inside(node.emitter.body("body"))
        inner.needs.scope.iterations += (loop.iteration,)
        with inner.emitter.building():
            made = step(inner, loop.iteration.size, loop.carried(inner))
            if not loop.holds(inner, carried := _known(made.carried)):
                continue
            action, results, body = loop.closed(inner, made._replace(carried=carried))
        arguments = _tensors(loop.initial)
        workloads = _finished([body], arguments)
        tensors = node.emitter.act(action, arguments, results, workloads)
        return [*_rebuilt(loop.initial, tensors), *tensors[action.carried :]]


class _Loop:
    """Its body is imported until the carried values' shapes are general enough to come back."""

    def __init__(self, node: Node, initial: list[Value], count: Extent, starts: Extent) -> None:
        self.node, self.scope, self.count, self.starts = node, node.needs.scope, count, starts
        self.initial = [x if is_tensor(x) else x and as_stack(node, x) for x in initial]
        most = LONGEST if count is None else min(max(largest(count), 0), LONGEST)
        usual = (USUAL_SIZE if count is None else typical(count)) // 2
        self.iteration = self.scope.symbol(f"{node.name}.iteration", 0, most, usual)
        # For each extent that changes, by tensor and axis. Those that change alike share one.
        self.symbols: dict[tuple[int, int], Symbol] = {}

    def _types(self) -> list[tuple[Shape, str]]:
        def extent(place: tuple[int, int], first: Extent) -> Extent:
            return self.symbols[place].size if place in self.symbols else first

        return [
            (tuple(extent((at, axis), n) for axis, n in enumerate(shape_of(x))), dtype_of(x))
            for at, x in enumerate(_tensors(self.initial))
        ]

    def carried(self, inner: Node) -> list[Value]:
        listed = enumerate(self._types())
        return _rebuilt(self.initial, [inner.emitter.take(result(at), *x) for at, x in listed])

    def holds(self, inner: Node, new: list[Value]) -> bool:
        """Whether they are of the forms that the body took. Else those are made more general."""
        before = list(self.initial)
        for at, (old, value) in enumerate(zip(before, new, strict=True)):
            if is_tensor(old) != is_tensor(value):
                raise Invalid("its body makes a tensor of a sequence, or the reverse")
            if is_tensor(old) or not (old or value):
                continue
            new[at] = value = as_stack(inner, value, example_of(old))
            if not old or value.ragged - old.ragged:
                hidden = self.iteration, *self.symbols.values()
                old = as_stack(self.node, old, _form(inner.needs.scope, value, *hidden))
                self.initial[at] = replace(old, ragged=old.ragged | value.ragged)
        if any(x is not y for x, y in zip(before, self.initial, strict=True)):
            self.symbols = {}
            return False
        groups: dict[Hashable, list[tuple[int, int]]] = {}
        for at, ((shape, dtype), x) in enumerate(zip(self._types(), _tensors(new), strict=True)):
            if dtype != dtype_of(x):
                raise Invalid("its body changes the type of a value that it carries")
            if len(shape) != len(shape_of(x)):
                raise Unsupported("its body changes the rank of a value that it carries")
            for axis, pair in enumerate(zip(shape, shape_of(x), strict=True)):
                if pair[0] != pair[1] or (at, axis) in self.symbols:
                    groups.setdefault(pair, []).append((at, axis))
        is_known = all(x in self.symbols for places in groups.values() for x in places)
        if is_known and len(groups) == len(set(self.symbols.values())):
            return True
        for places in groups.values():
            first = shape_of(_tensors(self.initial)[places[0][0]])[places[0][1]]
            name, usual = f"{self.node.name}.shape[{places[0][1]}]", max(typical(first), USUAL_SIZE)
            self.symbols |= dict.fromkeys(places, self.scope.symbol(name, 0, LONGEST, usual))
        return False

    def closed(self, inner: Node, made: Step) -> tuple[Repeat, list[tuple[Shape, str]], Any]:
        """The action, the types of its results, and the body's builder with its outputs."""
        iteration, new, rows = self.iteration, _tensors(made.carried), _known(made.rows)
        if not all(map(is_tensor, rows)):
            raise Invalid("its body gives a sequence where a row is due")
        self.scope.assign(iteration, 0)
        updates = self._updates(inner, new)
        goes_on = 1 if made.goes_on is None else inner.as_sizes(made.goes_on, "condition").item()
        running = self.starts + 0
        if goes_on != 1:
            flag = self.scope.symbol(f"{self.node.name}.running", 0, 1, 1)
            self.scope.assign(flag, running)
            updates.append(Assign(flag, goes_on + 0))
            running = flag.size
        is_counted = running == 1 and self.count is not None and proven(self.count)
        length = self.count if is_counted or not rows else self._length(inner)
        stacks = [((length, *self._row_shape(inner, x)), dtype_of(x)) for x in rows]
        left = 1 if self.count is None else self.count - iteration.size
        updates.append(Assign(iteration, iteration.size + 1))
        action = Repeat(running * left, len(new), iteration, tuple(updates), not is_counted)
        return action, self._types() + stacks, _closed(inner, new + rows)

    def _updates(self, inner: Node, new: list[Value]) -> list[Assign]:
        """Each new extent is set aside first, since it may depend on the others."""
        updates, old = [], _tensors(self.initial)
        for symbol, (at, axis) in {x: place for place, x in self.symbols.items()}.items():
            self.scope.assign(symbol, shape_of(old[at])[axis])
            later = inner.needs.scope.named(f"next {symbol}", shape_of(new[at])[axis], 0, LONGEST)
            updates.append(Assign(symbol, later))
        return updates

    def _length(self, inner: Node) -> Extent:
        """Unlike the iteration, it counts the row that is being written."""
        done = self.scope.symbol(f"{self.node.name}.count", 0, self.iteration.high, USUAL_SIZE)
        self.scope.assign(done, 0)
        inner.needs.scope.assign(done, self.iteration.size + 1)
        return done.size

    def _row_shape(self, inner: Node, row: Value) -> Shape:
        changing = inner.needs.scope.defined | {self.iteration, *self.symbols.values()}
        shape = list(shape_of(row))
        for axis, extent in enumerate(shape):
            if symbols_in([extent]) & changing:
                name = f"{self.node.name}.shape[{axis + 1}]"
                symbol = self.scope.symbol(name, 0, LONGEST, typical(extent))
                self.scope.assign(symbol, 0)
                wording = "each iteration to give rows of the same shape"
                inner.needs.zero(self.iteration.size * (symbol.size - extent), wording)
                inner.needs.scope.assign(symbol, extent)
                shape[axis] = symbol.size
        return tuple(shape)
