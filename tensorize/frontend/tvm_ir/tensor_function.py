"""A TensorIR function as a workload: a `main` that calls it once."""

from collections.abc import Iterator, Mapping
from typing import Any

import tvm
from tvm import relax, s_tir, tirx

from tensorize.frontend.shapes import ShapeBindings
from tensorize.frontend.tvm_ir.signature import (
    bind,
    evaluate,
    specialized,
    unique_names,
    variables_in,
)
from tensorize.frontend.workload import Workload
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import TensorizeError
from tensorize.tir.expressions import substitute


def wrap_in_relax(
    function: tirx.PrimFunc, name: str, shapes: ShapeBindings, arrays: Mapping[str, tuple[int, ...]]
) -> Workload:
    label = str(function.attrs.get("global_symbol", "main"))
    function = _with_buffers_for_floats(function, name)
    buffers = [p for p in function.params if tirx.is_buffer_var(p)]
    scalars = [p for p in function.params if not tirx.is_buffer_var(p)]
    names = unique_names([buffer.name for buffer in buffers])
    accesses = list(_accesses(function.body, {}))
    is_first_written = dict(reversed(accesses))
    written = {buffer for buffer, is_write in accesses if is_write}
    inputs = [i for i, buffer in enumerate(buffers) if not is_first_written.get(buffer)]
    outputs = [i for i, buffer in enumerate(buffers) if buffer in written]
    if not outputs:
        raise TensorizeError(f"{name} writes none of its parameters. Store its result in one.")

    signature = bind(
        {names[i]: list(buffers[i].shape) for i in inputs},
        [*scalars, *(extent for i in outputs for extent in buffers[i].shape)],
        shapes,
        arrays,
    )
    specs = [
        TensorSpec(key, evaluate(buffer.shape, signature.values), str(buffer.dtype))
        for key, buffer in zip(names, buffers, strict=True)
    ]
    function = specialized(function, signature.values)
    order = inputs + [i for i in outputs if i not in inputs]  # call_tir passes results last
    function = tirx.PrimFunc(
        [function.params[i] for i in order], function.body, None, function.attrs
    )

    types = [relax.TensorType(spec.shape, spec.dtype) for spec in specs]
    parameters = [relax.Var(names[i], types[i]) for i in inputs]
    places = [inputs.index(i) if i in inputs else -1 for i in outputs]
    builder = relax.BlockBuilder()
    kernel = builder.add_func(function.without_attr("global_symbol"), "kernel")
    with builder.function("main", parameters):
        arguments, results = relax.Tuple(parameters), [types[i] for i in outputs]
        if max(places) < 0:
            result = builder.emit(relax.call_tir(kernel, arguments, results))
        else:
            result = builder.emit(relax.op.call_tir_inplace(kernel, arguments, places, results))
        builder.emit_func_output(result)
    return Workload(
        name=name,
        module=builder.get(),
        inputs=tuple(specs[i] for i in inputs),
        outputs=tuple(names[i] for i in outputs),
        sources={
            str(result.name): ", ".join(names[i] for i in outputs) if label == "main" else label
        },
        assumed=signature.assumed,
    )


def _with_buffers_for_floats(function: tirx.PrimFunc, name: str) -> tirx.PrimFunc:
    """A float parameter, such as a GEMM's alpha, becomes an input of rank 0."""
    buffers = {}
    for parameter in function.params:
        if tirx.is_buffer_var(parameter):
            continue
        dtype = str(parameter.ty.dtype) if isinstance(parameter.ty, tvm.ir.PrimType) else ""
        if "float" in dtype:
            buffers[parameter] = tirx.decl_buffer((), dtype, parameter.name, layout=None)
        elif "int" not in dtype:
            raise TensorizeError(
                f"The parameter {parameter.name} of {name} is neither a buffer nor a number. "
                "Declare it with T.Buffer or T.match_buffer."
            )
    if not buffers:
        return function
    body = substitute(function.body, {p: buffer[()] for p, buffer in buffers.items()})
    return tirx.PrimFunc([buffers.get(p, p) for p in function.params], body, None, function.attrs)


def _accesses(statement: Any, views: dict[Any, Any]) -> Iterator[tuple[Any, bool]]:
    """Each (buffer, whether it is written), in the order of a first pass through the code."""

    def reads(node: Any) -> Iterator[tuple[Any, bool]]:
        return ((views.get(var, var), False) for var in variables_in(node))

    if isinstance(statement, tirx.SeqStmt):
        for part in statement.seq:
            yield from _accesses(part, views)
    elif isinstance(statement, s_tir.SBlockRealize):
        block = statement.block
        for match in block.match_buffers:
            views[match.buffer] = views.get(match.source.source, match.source.source)
        inner = [x for part in (block.init, block.body) for x in _accesses(part, views)]
        # A buffer that is handed to an intrinsic is written only by the block's word.
        declared = {views.get(region.source, region.source) for region in block.writes}
        opaque = declared - {buffer for buffer, is_write in inner if is_write}
        updated = {views.get(region.source, region.source) for region in block.reads}
        yield from ((buffer, True) for buffer in opaque - updated)
        yield from inner
        yield from ((buffer, True) for buffer in opaque)
    elif isinstance(statement, tirx.BufferStore):
        yield from reads([statement.value, *statement.indices])
        yield views.get(statement.buffer, statement.buffer), True
    elif isinstance(statement, tirx.DeclBuffer):
        for var in filter(tirx.is_buffer_var, variables_in(statement.data)):
            views[statement.buffer] = views.get(var, var)
    elif isinstance(statement, tirx.IfThenElse):
        yield from reads(statement.condition)
        yield from _accesses(statement.then_case, views)
        yield from _accesses(statement.else_case, views)
    elif isinstance(statement, tirx.For | tirx.While | tirx.AttrStmt):
        yield from _accesses(statement.body, views)
    elif statement is not None:
        yield from reads(statement)
