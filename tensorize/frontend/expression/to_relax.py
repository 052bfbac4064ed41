"""A problem as a Relax module: a chain of sums over products of at most two tensors."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

from tvm import IRModule, relax, te, tirx

from tensorize.frontend.expression.problem import Problem
from tensorize.frontend.expression.syntax import Access, Statement, distinct


def to_relax(problem: Problem) -> tuple[IRModule, dict[str, str]]:
    """The module, and the source name of each of its bindings."""
    values = {
        spec.name: relax.Var(spec.name, relax.TensorType(spec.shape, spec.dtype))
        for spec in problem.inputs
    }
    sources = {}
    builder = relax.BlockBuilder()
    with builder.function("main", list(values.values())):
        with builder.dataflow():
            for step in _chain(problem):
                operands = [values[name] for name in step.inputs]
                compute = functools.partial(_compute, problem, step)
                call = builder.call_te(compute, *operands, primfunc_name_hint="contraction")
                result = values[step.output.tensor] = builder.emit(call)
                sources[result.name] = step.output.tensor
            output = builder.emit_output(result)
        builder.emit_func_output(output)
    return builder.get(), sources


def _chain(problem: Problem) -> Iterator[Statement]:
    """Multiply the cheapest pair first, until two factors are left."""
    statement = problem.statement
    factors = list(statement.factors)

    def variables(positions: Any) -> tuple[str, ...]:
        return distinct(name for i in positions for name in factors[i].variables)

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        is_outer_product = set(factors[pair[0]].variables).isdisjoint(factors[pair[1]].variables)
        return is_outer_product, math.prod(problem.sizes[name] for name in variables(pair))

    while len(factors) > 2:
        pair = min(itertools.combinations(range(len(factors)), 2), key=cost)
        others = [i for i in range(len(factors)) if i not in pair]
        needed = {*statement.output.variables, *variables(others)}
        name = f"{statement.output.tensor}.{len(statement.factors) - len(factors) + 1}"
        partial = Access.plain(name, (v for v in variables(pair) if v in needed))
        yield Statement(partial, (factors[pair[0]], factors[pair[1]]))
        factors[pair[0]] = partial
        del factors[pair[1]]
    yield Statement(statement.output, tuple(factors), statement.scale)


def _compute(problem: Problem, step: Statement, *operands: te.Tensor) -> te.Tensor:
    tensors = dict(zip(step.inputs, operands, strict=True))
    kept = step.output.variables
    shape = [tirx.const(problem.sizes[name], "int64") for name in kept]
    summed = {
        name: te.reduce_axis((tirx.const(0, "int64"), tirx.const(size, "int64")), name)
        for name in step.variables
        for size in [problem.sizes[name]]
        if name not in kept
    }

    def element(*position: Any) -> Any:
        values = dict(zip(kept, position, strict=True)) | {n: k.var for n, k in summed.items()}
        loads = (tensors[f.tensor](*(i.at(values) for i in f.indices)) for f in step.factors)
        product = functools.reduce(operator.mul, (x.astype(problem.accumulator) for x in loads))
        return te.sum(product, axis=list(summed.values())) if summed else product

    total = te.compute(shape, element, name="contraction", varargs_names=list(kept))
    if step.scale == 1:
        return total
    scale = tirx.const(step.scale, problem.accumulator)
    return te.compute(shape, lambda *position: total(*position) * scale, name="scale")
