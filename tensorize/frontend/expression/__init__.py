"""Workloads written as an index expression or an einsum string."""

from collections.abc import Mapping
from typing import Any

from tensorize.frontend.expression import to_numpy
from tensorize.frontend.expression.problem import Problem
from tensorize.frontend.expression.syntax import parse
from tensorize.frontend.expression.to_onnx import to_onnx
from tensorize.frontend.expression.to_relax import to_relax
from tensorize.frontend.options import parse_dtypes
from tensorize.frontend.workload import Workload


def load_expression(text: str, sizes: Mapping[str, int], dtype: Any) -> Workload:
    statement = parse(text)
    problem = Problem(statement, sizes, parse_dtypes(dtype, statement.inputs))
    module, sources = to_relax(problem)
    return Workload(
        name=text,
        module=module,
        inputs=problem.inputs,
        outputs=(statement.output.tensor,),
        sources=sources,
        onnx_model=to_onnx(problem),
        numpy_function=to_numpy.reference(problem),
        numpy_peer=to_numpy.peer(problem),
    )
