"""An ONNX node as its converter sees it.

TVM's converters drop the attributes and inputs that they do not know. A `Node` records what its
converter reads, so that the importer can refuse the node when something was left unread.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax, te, tirx

from tensorize.frontend.actions import Routine, Scan
from tensorize.frontend.onnx.needs import Needs
from tensorize.frontend.onnx.scope import LONGEST, USUAL_SIZE
from tensorize.sizes import LARGEST, Extent, is_fixed, largest
from tensorize.sizes.tir import to_expression, to_extent
from tensorize.workarounds.extents import as_looped

Shape = tuple[Extent, ...]
Expr = Any  # a Relax expression
Value = Any  # a Relax variable, a NumPy array for a constant, `Sizes`, or a list or a `Stack`
Converter = Callable[["Node"], Any]  # gives a value or an expression, or a tuple of them
Element = Callable[..., Any]  # gives the expression for one element of a tensor

HALF_TYPES = ("float16", "bfloat16")
FLOAT_TYPES = (*HALF_TYPES, "float32", "float64")
INTEGER_TYPES = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
RUN_TIME_TYPES = ("bool", *INTEGER_TYPES, *FLOAT_TYPES)
NARROW_TYPES = (
    *("int2", "uint2", "int4", "uint4", "float4_e2m1fn", "float8_e8m0fnu"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)
# The typical size of each extent in a long shape that comes from the data.
_USUAL_OF_MANY = 16


class Unsupported(Exception):
    """The node is valid ONNX, but cannot be converted."""

    def __init__(self, reason: str, fix: str = "Rewrite the model without it") -> None:
        super().__init__(reason)
        self.fix = fix


class Invalid(Exception):
    """The node contradicts its operator's definition or the shapes of its inputs."""


@dataclass(frozen=True, eq=False)
class Sizes:
    """A small integer tensor that follows from shapes. Some element is no number."""

    elements: np.ndarray
    dtype: str

    def computed(self) -> te.Tensor:
        *others, last = map(to_expression, self.elements.flat)

        def element(*index: Any) -> Any:
            at, result = to_expression(0), last
            for i, extent in zip(index, self.elements.shape, strict=True):
                at = at * extent + i
            for number, other in enumerate(others):
                result = tirx.Select(at == number, other, result)
            return result.astype(self.dtype)

        return te.compute(list(map(to_expression, self.elements.shape)), element, name="sizes")


def sizes(elements: Any, dtype: str = "int64") -> Sizes | np.ndarray:
    array = np.array(elements, object)
    return array.astype(dtype) if is_fixed(*array.flat) else Sizes(array, dtype)


@dataclass(frozen=True, eq=False)
class Stack:
    """A sequence whose length varies: its tensors along a new first axis."""

    items: Value
    # In int64, the shape of each and then a 0, so that a scalar has a row too.
    shapes: Value
    # The axes of a tensor along which they may differ. There, zeros pad them to the longest.
    ragged: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False)
class Narrow:
    """A tensor of one of `NARROW_TYPES`, which only casts and quantisers compute with."""

    # In uint8.
    bits: Value
    dtype: str


def is_tensor(value: Value) -> bool:
    return isinstance(value, np.ndarray | Sizes | Narrow | tvm.ir.Expr)


def shape_of(value: Value) -> Shape:
    if isinstance(value, np.ndarray | Sizes):
        return (value.elements if isinstance(value, Sizes) else value).shape
    return shape_of(value.bits) if isinstance(value, Narrow) else _declared_shape(value)


@functools.lru_cache(maxsize=64)
def _declared_shape(tensor: Expr) -> Shape:
    extents = getattr(tensor.ty.shape, "values", None)
    if extents is None or None in (shape := tuple(map(to_extent, extents))):
        raise Unsupported("the shape of its result cannot be worked out")
    return shape


def broadcast_shapes(*shapes: Sequence[Extent]) -> Shape:
    extents = []
    for back in range(max(map(len, shapes)), 0, -1):
        long = {shape[-back] for shape in shapes if len(shape) >= back} - {1}
        if len(long) > 1:
            raise Invalid(
                f"the shapes {' and '.join(str(list(x)) for x in shapes)} do not broadcast"
            )
        extents.append(long.pop() if long else 1)
    return tuple(extents)


def dtype_of(value: Value) -> str:
    if isinstance(value, Sizes | Narrow):
        return value.dtype
    return value.dtype.name if isinstance(value, np.ndarray) else str(value.ty.dtype.dtype)


def wide_type(dtype: str) -> str:
    return "float32" if dtype in HALF_TYPES else dtype


def scalar(value: float, dtype: str) -> Expr:
    return relax.const(np.array(value).astype(dtype), dtype)


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Invalid(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def replaced(items: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:position], *new, *items[position + 1 :])


@dataclass
class Node:
    operator: str
    version: int  # the opset that last changed the operator
    inputs: list[Value | None]
    input_names: list[str]  # as the operator's definition calls them
    outputs: list[bool]  # whether each is asked for
    attributes: dict[str, Any]  # those that the node gives
    defaults: dict[str, Any]
    emitter: Any  # the builder
    needs: Needs
    proto: onnx.NodeProto
    # These import a subgraph or a function, for a node that holds or stands for others. A graph
    # goes to the given builder, and its nodes keep their own names. A function's count as this one.
    run_graph: Callable[[onnx.GraphProto, Mapping[str, Value], Any], list[Value]]
    run_function: Callable[[onnx.FunctionProto, Sequence[Value], Mapping[str, Any]], list[Value]]
    read_inputs: set[int] = field(default_factory=set)
    read_attributes: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        """That of its first result, after which the sizes that it computes are called."""
        return next(filter(None, self.proto.output), self.operator)

    def attribute(self, name: str, default: Any = None) -> Any:
        self.read_attributes.add(name)
        return self.attributes.get(name, self.defaults.get(name, default))

    def choice(self, name: str, *known: str) -> str:
        """A string attribute. The first of `known` stands in where the operator has none."""
        value = self.attribute(name, known[0])
        if value not in known:
            raise Unsupported(f"{name}='{value}' is not supported", f"Use {' or '.join(known)}")
        return value

    def axis(self, default: int = 0) -> int:
        """The `axis` attribute, as an axis of the first input."""
        return checked_axis(self.attribute("axis", default), len(self.shape(0)))

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def wants(self, index: int) -> bool:
        return index < len(self.outputs) and self.outputs[index]

    def shape(self, index: int) -> Shape:
        return shape_of(self.inputs[index])

    def shapes(self, start: int = 0) -> list[Shape]:
        """Those of the inputs that are given, from that one on."""
        return [shape_of(value) for value in self.inputs[start:] if value is not None]

    def expect(self, index: int, shape: Shape) -> None:
        """The input must have that shape, if it is given."""
        if self.has(index):
            self.needs.alike(shape, self.shape(index))
            if self.shape(index) != shape:
                name = self.input_names[index]
                raise Invalid(f"its input '{name}' should have the shape {list(shape)}")

    def dtype(self, index: int) -> str:
        return dtype_of(self.inputs[index])

    @property
    def work_type(self) -> str:
        """The type in which to compute with the first input."""
        return wide_type(self.dtype(0))

    def value(self, index: int) -> Value:
        self.read_inputs.add(index)
        return self.inputs[index] if self.has(index) else None

    def tensor(self, index: int, dtype: str | None = None) -> Expr:
        return self.cast(self.value(index), dtype or self.dtype(index))

    def constant(self, index: int) -> np.ndarray:
        value = self.value(index)
        if not isinstance(value, np.ndarray):
            name = self.input_names[index]
            raise Unsupported(
                f"its input '{name}' is known only at run time",
                f"Export the model with a constant '{name}'",
            )
        return value

    def integers(self, name: str, index: int) -> list[int] | None:
        """A list that is an attribute in early opsets and an input in later ones."""
        if self.has(index):
            return [int(n) for n in self.constant(index).reshape(-1)]
        return self.attribute(name)

    def extents_in(self, name: str, index: int, count: Extent = None) -> list[Extent] | None:
        """As `integers`, but they may be sizes or data. `count` says how many are due."""
        if not self.has(index):
            return self.attribute(name)
        self.expect_count(index, count if self.shape(index) else None)
        label = self.proto.input[index] if index < len(self.proto.input) else name
        return list(map(self.needs.plainest, self.as_sizes(self.value(index), label).flat))

    def expect_count(self, index: int, count: Extent) -> None:
        if count is not None and self.has(index):
            self.needs.equal(math.prod(self.shape(index)), count)

    def as_sizes(self, value: Value, name: str) -> np.ndarray:
        """The elements of a few integers or booleans. Data beyond `LARGEST` counts as that."""
        if isinstance(value, np.ndarray | Sizes):
            return value.elements if isinstance(value, Sizes) else value.astype(object)
        known, shape = self.needs.scope.known, tuple(map(int, shape_of(value)))
        if (key := ("elements", value)) not in known:
            if (traced := self.emitter.lineage.get(value, lambda: None)()) is not None:
                known[key] = self.as_sizes(traced, name)
                return known[key]
            ends = (0, 1) if dtype_of(value) == "bool" else (-LARGEST, LARGEST)
            usual = USUAL_SIZE if math.prod(shape) <= 2 else _USUAL_OF_MANY
            known[key] = elements = np.empty(shape, object)
            for number, at in enumerate(np.ndindex(shape)):
                one = self.compute((), lambda _, x, at=at: _as_int64(x(*at)), value)
                label = name if elements.size == 1 else f"{name}[{number}]"
                elements[at] = self.needs.scope.read(one, label, *ends, usual)
        return known[key]

    def counted(self, count: Value, most: Extent = LONGEST, usual: int = USUAL_SIZE) -> Extent:
        """An extent that this node has computed, in a tensor of one integer."""
        number = self.cast(self.reshape(count, ()), "int64")
        high = min(largest(most), LONGEST)
        return self.needs.scope.read(number, f"{self.name}.count", 0, high, usual)

    def routine(
        self,
        function: Any,
        arguments: Sequence[Value],
        *results: tuple[Shape, str],
        updated: int = 0,
        scan: Scan | None = None,
    ) -> list[Value]:
        """See `frontend.actions.Routine`. Each result is a shape and a type."""
        return self.emitter.act(Routine(function, updated, scan), arguments, results)

    def inside(self, body: Any) -> Node:
        """This node, with what it emits going to the builder of one of its bodies."""
        return replace(self, emitter=body, needs=replace(self.needs, scope=body.scope))

    def emit(self, value: Value) -> Expr:
        return self.emitter.emit(value)

    def cast(self, value: Expr | np.ndarray, dtype: str) -> Expr:
        value = self.emit(value)
        return value if dtype_of(value) == dtype else self.emit(relax.op.astype(value, dtype))

    def reshape(self, value: Expr | np.ndarray, shape: Iterable[Extent]) -> Expr:
        shape = tuple(shape)
        if isinstance(value, np.ndarray) and is_fixed(*shape):
            return self.emit(value.reshape(shape))
        value = self.emit(value)
        if not shape:
            self.needs.single(shape_of(value))
        if shape_of(value) == shape:
            return value
        return self.emit(relax.op.reshape(value, relax.ShapeExpr(list(map(to_expression, shape)))))

    def compute(self, shape: Iterable[Extent], element: Element, *operands: Value) -> Expr:
        """Emits the tensor whose element at `index` is `element(index, *operands)`."""
        name, arguments = self.operator.lower(), [self.emit(operand) for operand in operands]

        def build(*tensors: te.Tensor) -> te.Tensor:
            return te.compute(as_looped(shape), lambda *index: element(index, *tensors), name=name)

        return self.emit(self.emitter.blocks.call_te(build, *arguments, primfunc_name_hint=name))

    def viewed(self, value: Value, shape: Iterable[Extent]) -> Value:
        """With other formulas for the same extents."""
        if isinstance(value, Narrow):
            return replace(value, bits=self.viewed(value.bits, shape))
        is_same = (shape := tuple(shape)) == shape_of(value)
        return value if is_same else self.compute(shape, lambda i, x: x(*i), value)

    def stretched(self, value: Value, axis: int, extent: Extent) -> Value:
        """For an axis that has that extent already, or that turns out to be 1."""
        shape = shape_of(value)

        def element(index: Sequence[Any], x: Any) -> Any:
            is_single = to_expression(shape[axis]) == 1
            return tirx.if_then_else(is_single, x(*replaced(index, axis, 0)), x(*index))

        is_plain = shape[axis] == extent or is_fixed(shape[axis])
        return value if is_plain else self.compute(replaced(shape, axis, extent), element, value)

    def broadcast_shape(self, *shapes: Sequence[Extent]) -> Shape:
        backs = range(max(map(len, shapes)), 0, -1)
        meeting = ([x[-back] for x in shapes if len(x) >= back] for back in backs)
        return tuple(functools.reduce(self.needs.broadcast, extents) for extents in meeting)

    def fitted(self, value: Value, whole: Shape, kept: int = 0) -> Value:
        """So that it broadcasts over `whole` as a fixed shape does, but for `kept` last axes."""
        rank = len(shape_of(value)) - kept
        for axis, extent in zip(reversed(range(rank)), reversed(whole), strict=False):
            value = self.stretched(value, axis, extent)
        return value

    def spread(self, value: Value, whole: Shape) -> Value:
        """As `fitted`, where `whole` does not grow."""
        for given, extent in zip(reversed(shape_of(value)), reversed(whole), strict=False):
            if given != 1:
                self.needs.stretches(given, extent)
        return self.fitted(value, whole)

    def broadcast(self, *values: Value, kept: int = 0) -> list[Value]:
        shapes = [shape[: max(len(shape) - kept, 0)] for shape in map(shape_of, values)]
        whole = self.broadcast_shape(*shapes)
        return [self.fitted(value, whole, kept) for value in values]

    def elementwise(self, function: Element, *operands: Value) -> Expr:
        """Emits `function` of the operands' elements, with broadcasting."""
        emitted = self.broadcast(*map(self.emit, operands))
        shapes = [shape_of(operand) for operand in emitted]

        def element(index: Sequence[Any], *tensors: te.Tensor) -> Any:
            pairs = zip(tensors, shapes, strict=True)
            return function(*(tensor(*broadcast_index(index, shape)) for tensor, shape in pairs))

        return self.compute(broadcast_shapes(*shapes), element, *emitted)

    def refuse_unread(self) -> None:
        """For what the node gives, beyond the defaults, that its converter did not look at."""
        for name, value in self.attributes.items():
            if name in self.read_attributes:
                continue
            if name not in self.defaults or value != self.defaults[name]:
                raise Unsupported(f"the attribute {name}={value!r} is not supported")
        for index, name in enumerate(self.input_names):
            if self.has(index) and index not in self.read_inputs:
                raise Unsupported(f"the input '{name}' is not supported")


def _as_int64(value: Any) -> Any:
    is_wider = str(value.ty.dtype) == "uint64"
    return (tirx.min(value, tirx.const(LARGEST, "uint64")) if is_wider else value).astype("int64")


def broadcast_index(index: Sequence[Any], shape: Shape) -> list[Any]:
    trailing = index[len(index) - len(shape) :]
    return [0 if extent == 1 else i for i, extent in zip(trailing, shape, strict=True)]


def reduce_axes(extents: Sequence[int]) -> list[Any]:
    zero = tirx.const(0, "int64")
    return [
        te.reduce_axis((zero, to_expression(extent)), f"k{number}")
        for number, extent in enumerate(extents)
    ]
