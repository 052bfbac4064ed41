"""An exported decoder as a workload that keeps its cache.

It takes the new tokens and their position, and gives the last one's logits. A cache is any input
to which the graph appends, and which it returns.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper
from tvm import relax, te

from tensorize.frontend.actions import Extend, Recall
from tensorize.frontend.dimensions import Dimensions
from tensorize.frontend.folder import LENGTH, LOGITS, POSITION, TOKENS, Folder
from tensorize.frontend.onnx.boundary import Boundary
from tensorize.frontend.onnx.builder import Builder
from tensorize.frontend.onnx.inference import TensorType
from tensorize.frontend.onnx.inputs import BoundInputs, bind_inputs, declared_inputs
from tensorize.frontend.onnx.needs import Needs
from tensorize.frontend.onnx.node import Expr, Shape, Value, dtype_of, replaced, shape_of
from tensorize.frontend.onnx.scope import LONGEST, USUAL_SIZE
from tensorize.sizes import Extent
from tensorize.sizes.tir import to_expression
from tensorize.support.errors import TensorizeError
from tensorize.tir.expressions import cast
from tensorize.workarounds.extents import as_looped

_EXPORT = "Export it with its cache, as `--task text-generation-with-past` does."


@dataclass
class Cache:
    """It is kept with its tokens outermost, so that it grows at its end."""

    name: str
    axis: int
    length: Extent
    present: Expr | None = None

    def rows(self, shape: Shape) -> Shape:
        return shape[self.axis], *replaced(shape, self.axis)

    def as_declared(self, builder: Builder, rows: Expr) -> Expr:
        order = list(range(1, len(shape_of(rows))))
        order.insert(self.axis, 0)
        return builder.emit(relax.op.permute_dims(rows, order))

    def extended(self, builder: Builder, new: Value) -> Expr:
        order = self.rows(tuple(range(len(shape_of(new)))))
        rows = builder.emit(relax.op.permute_dims(builder.emit(new), list(order)))
        count, *row = shape_of(rows)
        result = (self.length + count, *row), dtype_of(rows)
        self.present = self.as_declared(builder, *builder.act(Extend(self.name), [rows], [result]))
        return self.present


@dataclass(frozen=True)
class Decoding(Boundary):
    folder: Folder

    def bind(self, graph: onnx.GraphProto, varying: Dimensions) -> BoundInputs:
        shapes: dict[str, list[int | str]] = {TOKENS: [1, LENGTH], POSITION: []}
        own = [helper.make_tensor_value_info(x, onnx.TensorProto.INT64, shapes[x]) for x in shapes]
        varying.size(LENGTH, USUAL_SIZE)  # unlike other dimensions, it is never 0
        return bind_inputs(helper.make_graph([], graph.name, own, []), varying)

    def values(
        self, graph: onnx.GraphProto, inputs: BoundInputs, builder: Builder
    ) -> dict[str, Value]:
        declared, roles = declared_inputs(graph), self.folder.roles
        if roles["input_ids"] not in declared:
            raise self._refusal(f"it has no input '{roles['input_ids']}' for its tokens")
        builder.source, context = "the context", self.folder.context or LONGEST
        tokens, position = map(builder.add_input, inputs.specs)
        past = builder.scope.read(position, POSITION, 0, context - 1, USUAL_SIZE)
        count = shape_of(tokens)[1]
        Needs(builder.scope, "the model's context").at_most(past + count, context)

        def row(name: str, extent: Extent, first: Extent, step: int) -> Expr:
            def element(_: Expr, at: Expr) -> Expr:
                return cast(declared[name].dtype, to_expression(first) + at * step)

            shape = as_looped((1, extent))
            return builder.emit(builder.blocks.call_te(lambda: te.compute(shape, element)))

        values: dict[str, Value] = {}
        for name, ty in declared.items():
            builder.source = name
            if name == roles["input_ids"]:
                values[name] = builder.emit(relax.op.astype(tokens, ty.dtype))
            elif name == roles["attention_mask"]:
                values[name] = row(name, past + count, 1, 0)
            elif name == roles["position_ids"]:
                values[name] = row(name, count, past, 1)
            elif name == "use_cache_branch":  # an empty cache serves a prompt too
                values[name] = np.ones(1, ty.dtype)
            else:
                values[name] = self._cache(name, ty, declared[roles["input_ids"]], past, builder)
        return values

    def _cache(
        self, name: str, ty: TensorType, tokens: TensorType, past: Extent, builder: Builder
    ) -> Expr:
        shape, axis = self.folder.empty_cache(name, ty.shape, ty.dtype, tokens.shape)
        cache = Cache(name, axis, past)
        result = cache.rows(replaced(shape, axis, past)), ty.dtype
        value = cache.as_declared(builder, *builder.act(Recall(name), [], [result]))
        builder.caches[value] = cache
        return value

    def results(self, outputs: dict[str, Value], builder: Builder) -> dict[str, Value]:
        if not builder.caches:
            raise self._refusal("it has no inputs for past keys and values")
        for cache in builder.caches.values():
            if not any(x is cache.present or cache.present == x for x in outputs.values()):
                raise self._refusal(f"no output is its input '{cache.name}' with rows appended")
        if len(shape_of(logits := outputs.get(self.folder.roles["logits"], np.empty(0)))) != 3:
            raise self._refusal(f"it has no output '{self.folder.roles['logits']}' of rank 3")
        _, count, width = shape_of(logits)

        def last_row(x: te.Tensor) -> te.Tensor:
            last = to_expression(count - 1)
            return te.compute(as_looped([width]), lambda at: cast("float32", x(0, last, at)))

        builder.source = LOGITS
        return {LOGITS: builder.emit(builder.blocks.call_te(last_row, builder.emit(logits)))}

    def _refusal(self, why: str) -> TensorizeError:
        return TensorizeError(f"{self.folder.model} cannot run as a decoder: {why}. {_EXPORT}")
