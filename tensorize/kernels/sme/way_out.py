"""Split an epilogue into what is done on the way out of ZA, and the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from tensorize.intrin.arm.routine import Operation
from tensorize.kernels.sme.problem import SmeProblem
from tensorize.tir.expressions import (
    Expr,
    Var,
    call_name,
    children,
    collect,
    dtype_of,
    is_float,
    loads_in,
    rebuild,
    rewrite,
    vars_in,
)

# With the sum on the left, and on the right. `fmax` and `fmin` pass NaN on.
FLOAT_MNEMONICS = {
    tirx.Add: ("fadd", "fadd"),
    tirx.Sub: ("fsub", "fsubr"),
    tirx.Mul: ("fmul", "fmul"),
    tirx.Div: ("fdiv", "fdivr"),
    tirx.Max: ("fmax", "fmax"),
    tirx.Min: ("fmin", "fmin"),
}
INTEGER_MNEMONICS = {
    tirx.Add: ("add", "add"),
    tirx.Sub: ("sub", "subr"),
    tirx.Mul: ("mul", "mul"),
    tirx.Max: ("smax", "smax"),
    tirx.Min: ("smin", "smin"),
}


class Step(NamedTuple):
    operation: Operation
    # Its meaning, given the sum and the operand.
    apply: Callable[..., Expr]
    operand: Expr | None = None
    row_stride: int = 0


class Epilogue(NamedTuple):
    steps: tuple[Step, ...]
    # The stage's value, in terms of a variable that stands for the result of the steps.
    rest: Expr
    result: Var


def split_epilogue(problem: SmeProblem, most_steps: int) -> Epilogue:
    """Steps are taken from the sum outwards, so they run in the order that the model gives."""
    epilogue = Epilogue((), problem.stage.value, problem.stage.total)
    while len(epilogue.steps) < most_steps and (longer := _with_next_step(problem, epilogue)):
        epilogue = longer
    return epilogue


def _with_next_step(problem: SmeProblem, epilogue: Epilogue) -> Epilogue | None:
    steps, rest, result = epilogue
    nodes = collect(rest, tvm.ir.Expr)
    user = next((x for x in nodes if any(part.same_as(result) for part in children(x))), None)
    if user is None or (step := _as_step(problem, user, result)) is None:
        return None
    # What is read only on one side of a branch may not exist on the other.
    is_guarded = any(call_name(x) == "if_then_else" for x in nodes)
    if is_guarded and step.operand is not None and loads_in(step.operand):
        return None
    new = tirx.Var("result", dtype_of(user))
    rest = rewrite(rest, type(user), lambda x: new if tvm_ffi.structural_equal(x, user) else x)
    return None if result in vars_in(rest) else Epilogue((*steps, step), rest, new)


def _as_step(problem: SmeProblem, node: Expr, total: Var) -> Step | None:
    if isinstance(node, tirx.Cast):
        converts = (dtype_of(total), dtype_of(node)) == ("int32", "float32")
        step = Step(Operation("scvtf", has_operand=False), lambda x, _: tirx.Cast("float32", x))
        return step if converts else None
    table = FLOAT_MNEMONICS if is_float(dtype_of(total)) else INTEGER_MNEMONICS
    if (mnemonics := table.get(type(node))) is None:
        return None
    on_right = not node.a.same_as(total)
    operand = node.a if on_right else node.b
    known = {*(axis.var for axis in problem.stage.axes), *problem.kernel.parameters}
    if not vars_in(operand) <= known:
        return None
    by_row, by_column = problem.varies(operand)
    row_stride = problem.row_stride(operand) if by_row else 0
    if row_stride is None or (by_column and not problem.runs_along_n(operand)):
        return None
    operation = Operation(mnemonics[on_right], True, by_row, by_column)
    return Step(
        operation, lambda x, y: rebuild(node, [y, x] if on_right else [x, y]), operand, row_stride
    )
