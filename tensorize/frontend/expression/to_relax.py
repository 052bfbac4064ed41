"""A problem as a Relax module: one sum over the product of all its tensors."""

import functools
import operator
from typing import Any

from tvm import IRModule, relax, te, tirx

from tensorize.frontend.expression.problem import Problem
from tensorize.tir.narrow_floats import decoded


def to_relax(problem: Problem) -> tuple[IRModule, dict[str, str]]:
    """The module, and the source name of each of its bindings."""
    held = dict.fromkeys(problem.in_bytes, "uint8")
    values = {
        spec.name: relax.Var(
            spec.name, relax.TensorType(spec.shape, held.get(spec.name, spec.dtype))
        )
        for spec in problem.inputs
    }
    builder = relax.BlockBuilder()
    with builder.function("main", list(values.values())):
        with builder.dataflow():
            operands = [values[name] for name in problem.statement.inputs]
            compute = functools.partial(_compute, problem)
            call = builder.call_te(compute, *operands, primfunc_name_hint="contraction")
            result = builder.emit(call)
            output = builder.emit_output(result)
        builder.emit_func_output(output)
    return builder.get(), {result.name: problem.statement.output.tensor}


def _compute(problem: Problem, *operands: te.Tensor) -> te.Tensor:
    statement = problem.statement
    tensors = dict(zip(statement.inputs, operands, strict=True))
    kept = statement.output.variables
    shape = [tirx.const(problem.sizes[name], "int64") for name in kept]
    summed = {
        name: te.reduce_axis((tirx.const(0, "int64"), tirx.const(size, "int64")), name)
        for name in statement.variables
        for size in [problem.sizes[name]]
        if name not in kept
    }

    def read(name: str, indices: list[Any]) -> Any:
        value = tensors[name](*indices)
        return decoded(value, problem.dtypes[name]) if name in problem.in_bytes else value

    def element(*position: Any) -> Any:
        values = dict(zip(kept, position, strict=True)) | {n: k.var for n, k in summed.items()}
        loads = (read(f.tensor, [i.at(values) for i in f.indices]) for f in statement.factors)
        product = functools.reduce(operator.mul, (x.astype(problem.accumulator) for x in loads))
        return te.sum(product, axis=list(summed.values())) if summed else product

    total = te.compute(shape, element, name="contraction", varargs_names=list(kept))
    if statement.scale == 1:
        return total
    scale = tirx.const(statement.scale, problem.accumulator)
    return te.compute(shape, lambda *position: total(*position) * scale, name="scale")
