"""A Relax function that branches, loops or takes shapes from its data.

Its bindings are emitted again, through the builder that ONNX's control flow uses. A loop is a
function whose last step is an `If`, one side of which ends by calling the function again.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx
import tvm
from tvm import IRModule, relax, tirx

from tensorize.frontend.dimensions import Dimensions, Learned
from tensorize.frontend.onnx import converters
from tensorize.frontend.onnx.bodies import Step, branched, repeated
from tensorize.frontend.onnx.builder import Builder
from tensorize.frontend.onnx.needs import Needs
from tensorize.frontend.onnx.node import Invalid, Node, Unsupported, Value, shape_of, sizes
from tensorize.frontend.onnx.ops.table import OPERATORS
from tensorize.frontend.shapes import ShapeBindings
from tensorize.frontend.workload import Workload
from tensorize.sizes import Extent, is_fixed
from tensorize.sizes.tensors import TensorSpec
from tensorize.sizes.tir import SYMBOLS, to_expression, to_extent
from tensorize.support.errors import TensorizeError
from tensorize.tir.expressions import substitute

# For each variable: a tensor, a tuple, a shape, a function, or the expression of a size.
Values = MutableMapping[Any, Any]


class _Function(NamedTuple):
    code: relax.Function
    # What it is called by, and the values around it.
    variable: Any
    around: Values


def load_with_control(
    module: IRModule,
    inputs: Sequence[TensorSpec],
    weights: Sequence[np.ndarray],
    outputs: Sequence[str],
) -> Workload:
    dimensions = Dimensions(ShapeBindings())
    while True:
        dimensions.start_again()
        with suppress(Learned):
            with (builder := Builder(dimensions)).building():
                given = [*map(builder.add_input, inputs), *weights]
                main = _Function(module["main"], module.get_global_var("main"), {})
                results = _Emitter(module, builder).called(main, given)
                named = dict(zip(outputs, map(builder.emit, _leaves(results)), strict=True))
            return builder.finish(named)


def _leaves(value: Any) -> list[Value]:
    return [x for part in value for x in _leaves(part)] if type(value) is tuple else [value]


def _shaped(like: Any, leaves: Iterator[Value]) -> Any:
    return tuple(_shaped(x, leaves) for x in like) if type(like) is tuple else next(leaves)


def _bindings(body: Any) -> list[Any]:
    return [binding for block in body.blocks for binding in block.bindings]


def _last_step(body: Any) -> tuple[list[Any], Any]:
    """The bindings before what gives the result, and that."""
    bindings, value = _bindings(body), body.body
    while bindings and bindings[-1].var.same_as(value):
        value = bindings.pop().value
    return bindings, value


class _Emitter:
    def __init__(self, module: IRModule, builder: Builder, active: tuple[Any, ...] = ()) -> None:
        """`active` are the functions that are being called."""
        self.module, self.builder, self.active = module, builder, active

    def node(self, operator: str = "", *inputs: Value, outputs: int = 1, **attributes: Any) -> Node:
        """For the binding that is being emitted, as if it were ONNX's."""
        source, names = self.builder.source, [f"input {at}" for at in range(len(inputs))]
        proto = onnx.NodeProto(input=[source] * len(inputs), output=[source])
        given = list(inputs), names, [True] * outputs, attributes
        where = self.builder, Needs(self.builder.scope, source), proto
        return Node(operator, 21, *given, {}, *where, lambda *_: [], lambda *_: [])

    def converted(self, operator: str, *inputs: Value, outputs: int = 1, **attributes: Any) -> Any:
        node = self.node(operator, *inputs, outputs=outputs, **attributes)
        return converters.convert(node, OPERATORS["ai.onnx", operator].convert)

    def inside(self, node: Node) -> _Emitter:
        return _Emitter(self.module, node.emitter, self.active)

    def run(self, bindings: Sequence[Any], values: Values) -> None:
        for binding in bindings:
            source = self.builder.source = str(binding.var.name)
            try:
                if isinstance(binding.value, relax.Function):
                    values[binding.var] = _Function(binding.value, binding.var, values)
                    continue
                value = self.value(binding.value, values)
                is_cast = isinstance(binding, relax.MatchCast)
                values[binding.var] = self.matched(value, binding.ty, values) if is_cast else value
            except (Unsupported, Invalid) as why:
                raise TensorizeError(
                    f"{source} cannot be compiled: {why}. Rewrite that step."
                ) from None

    def result(self, body: Any, values: Values) -> Any:
        self.run(_bindings(body), own := ChainMap({}, values))
        return self.value(body.body, own)

    def matched(self, value: Any, ty: Any, values: Values) -> Any:
        """Gives the new variables of a type their sizes, and holds the value to the others."""
        if type(value) is tuple and isinstance(ty, tvm.ir.TupleType):
            return tuple(self.matched(*x, values) for x in zip(value, ty.fields, strict=True))
        is_tensor = isinstance(ty, relax.TensorType)
        if (declared := getattr(ty.shape if is_tensor else ty, "values", None)) is None:
            return value
        actual, node = (
            shape_of(value) if is_tensor else list(map(to_extent, value.values)),
            self.node(),
        )
        if len(actual) != len(declared):
            raise Invalid(f"it has the shape {list(actual)}, of another rank than its type says")
        for extent, expression in zip(actual, declared, strict=True):
            if isinstance(expression, tirx.Var) and expression not in SYMBOLS:
                values.setdefault(expression, to_expression(extent))
        due = [to_extent(self.value(x, values)) for x in declared]
        for extent, wanted in zip(actual, due, strict=True):
            if wanted is None or (is_fixed(extent, wanted) and extent != wanted):
                raise Invalid(f"it has the shape {list(actual)}, which its type does not allow")
            node.needs.zero(extent - wanted, f"{extent} to be {wanted}")
        return node.viewed(value, due) if is_tensor else value

    def value(self, expr: Any, values: Values) -> Any:
        if isinstance(expr, tvm.ir.GlobalVar):
            code = self.module[expr]
            is_relax = isinstance(code, relax.Function)
            return (
                _Function(code, expr, {})
                if is_relax
                else self.builder.blocks.add_func(code, expr.name_hint)
            )
        if tvm.ir.is_prim_expr(expr):
            return substitute(expr, {x: y for x, y in values.items() if tvm.ir.is_prim_expr(y)})
        if isinstance(expr, tvm.ir.Var):
            return values[expr]
        if isinstance(expr, tvm.ir.Tuple):
            return tuple(self.value(x, values) for x in expr.fields)
        if isinstance(expr, tvm.ir.TupleGetItem):
            return self.value(expr.tuple_value, values)[expr.index]
        if isinstance(expr, relax.ShapeExpr):
            return relax.ShapeExpr([self.value(x, values) for x in expr.values])
        if isinstance(expr, relax.If):
            sides = expr.true_branch, expr.false_branch
            return self.either(
                expr.cond, values, *(lambda x, body=body: x.result(body, values) for body in sides)
            )
        if isinstance(expr, tvm.ir.Call):
            return self.call(expr, values)
        is_tensor = isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType)
        return expr.value.numpy() if is_tensor else expr

    def flag(self, condition: Any, values: Values) -> Extent:
        given, node = self.value(condition, values), self.node()
        tensor = node.compute((), lambda _: given) if tvm.ir.is_prim_expr(given) else given
        return node.as_sizes(node.cast(tensor, "bool"), self.builder.source).item()

    def either(self, condition: Any, values: Values, *sides: Callable[[_Emitter], Any]) -> Any:
        forms = []

        def side(compute: Callable[[_Emitter], Any]) -> Callable[[Node], list[Value]]:
            def leaves(node: Node) -> list[Value]:
                forms.append(compute(self.inside(node)))
                return _leaves(forms[-1])

            return leaves

        results = branched(self.node(), self.flag(condition, values), *map(side, sides))
        return _shaped(forms[-1], iter(results))

    def argument(self, value: Any) -> Any:
        if type(value) is tuple:
            return relax.Tuple(list(map(self.argument, value)))
        is_tensor = isinstance(value, np.ndarray) or isinstance(value.ty, relax.TensorType)
        return self.builder.emit(value) if is_tensor else value

    def call(self, call: Any, values: Values) -> Any:
        given, name = [self.value(x, values) for x in call.args], getattr(call.op, "name", "")
        if not isinstance(call.op, tvm.ir.Op):
            if isinstance(callee := self.value(call.op, values), _Function):
                return self.called(callee, given)
            raise Unsupported("it calls a function from outside the module")
        if name == "relax.nonzero":
            return self.converted("NonZero", *given)[0]
        if name == "relax.unique":
            x, is_sorted, *wanted = given[:5]
            axis = {"axis": int(given[5])} if given[5:] else {}
            found = self.converted("Unique", x, outputs=4, sorted=int(is_sorted), **axis)
            kept = tuple(
                y for y, is_wanted in zip(found, [1, *wanted], strict=True) if int(is_wanted)
            )
            return kept if kept[1:] else kept[0]
        if name == "relax.dynamic_strided_slice":
            return self.converted("Slice", *given[:3], None, given[3])[0]
        if name == "relax.tensor_to_shape":
            extents = (node := self.node()).as_sizes(given[0], self.builder.source)
            return relax.ShapeExpr([to_expression(node.needs.size(n)) for n in extents])
        if name == "relax.shape_of":
            return relax.ShapeExpr(list(map(to_expression, shape_of(given[0]))))
        if name == "relax.shape_to_tensor":
            return self.builder.emit(sizes(list(map(to_extent, given[0].values))))
        types = [self.type_of(x, values) for x in call.ty_args]
        made = tvm.ir.Call(call.op, list(map(self.argument, given)), call.attrs, ty_args=types)
        return self.builder.emit_all(made)

    def type_of(self, ty: Any, values: Values) -> Any:
        if isinstance(ty, tvm.ir.TupleType):
            return tvm.ir.TupleType([self.type_of(x, values) for x in ty.fields])
        return relax.TensorType(self.value(ty.shape, values), str(ty.dtype))

    def entered(self, function: _Function, arguments: Sequence[Any]) -> Values:
        values: Values = ChainMap({}, function.around)
        for parameter, argument in zip(function.code.params, arguments, strict=True):
            values[parameter] = self.matched(argument, parameter.ty, values)
        return values

    def called(self, function: _Function, arguments: Sequence[Any]) -> Any:
        if any(function.variable.same_as(x) for x in self.active):
            raise Unsupported(
                "it calls a function from within itself, and not as the last step of an If"
            )
        callee = _Emitter(self.module, self.builder, (*self.active, function.variable))
        before, last = _last_step(function.code.body)
        sides = [last.true_branch, last.false_branch] if isinstance(last, relax.If) else []
        again = [function.variable.same_as(getattr(_last_step(x)[1], "op", None)) for x in sides]
        if again.count(True) != 1:
            return callee.result(function.code.body, self.entered(function, arguments))
        looping, leaving = sides[again.index(True)], sides[again.index(False)]
        values = self.entered(
            function, callee.looped(function, tuple(arguments), looping, again[0])
        )
        callee.run(before, values)
        return callee.result(leaving, values)

    def looped(self, function: _Function, first: tuple[Any, ...], side: Any, is_then: bool) -> Any:
        """The arguments of the call that does not call again."""
        (before, last), (within, call) = _last_step(function.code.body), _last_step(side)

        def step(node: Node, _: Extent, carried: list[Value]) -> Step:
            inner, arguments = self.inside(node), _shaped(first, iter(carried))
            inner.run(before, values := inner.entered(function, arguments))

            def following(emitter: _Emitter) -> Any:
                emitter.run(within, own := ChainMap({}, values))
                return tuple(emitter.value(x, own) for x in call.args)

            sides = (following, lambda _: arguments)[:: 1 if is_then else -1]
            chosen, flag = inner.either(last.cond, values, *sides), inner.flag(last.cond, values)
            return Step(_leaves(chosen), goes_on=sizes(flag if is_then else 1 - flag, "bool"))

        return _shaped(first, iter(repeated(self.node(), step, _leaves(first), None)))
