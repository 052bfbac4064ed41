"""Recognise the problems that other libraries have a fast routine for."""

from dataclasses import dataclass

from tensorize.frontend.expression.problem import Problem


@dataclass(frozen=True)
class Matmul:
    """`a @ b` in NumPy's sense, after swapping the last two axes of either."""

    a: str
    b: str
    transpose_a: bool
    transpose_b: bool


@dataclass(frozen=True)
class Convolution:
    """Channels first, without padding or groups."""

    data: str
    weight: str
    strides: tuple[int, ...]
    dilations: tuple[int, ...]


def as_matmul(problem: Problem) -> Matmul | None:
    factors, output = problem.statement.factors, problem.statement.output.variables
    summed = [name for name in problem.statement.variables if name not in output]
    if len(factors) != 2 or len(summed) != 1:
        return None
    if not all(problem.is_whole(f) and len(f.variables) == len(f.indices) for f in factors):
        return None
    for a, b in (factors, factors[::-1]):
        rows, columns = a.variables[-2:], b.variables[-2:]
        if summed[0] not in rows or summed[0] not in columns:
            continue
        batch, longer = sorted((a.variables[:-2], b.variables[:-2]), key=len)
        free = tuple(name for name in rows + columns if name != summed[0])
        if longer[len(longer) - len(batch) :] == batch and output == longer + free:
            return Matmul(a.tensor, b.tensor, rows[-1] != summed[0], columns[0] != summed[0])
    return None


def as_convolution(problem: Problem) -> Convolution | None:
    statement = problem.statement
    output = statement.output.variables
    if len(statement.factors) != 2 or len(statement.inputs) != 2 or len(output) < 3:
        return None
    if len(statement.variables) != 2 * len(output) - 1:
        return None
    for data, weight in (statement.factors, statement.factors[::-1]):
        filters = weight.variables
        if not (len(data.indices) == len(weight.indices) == len(filters) == len(output)):
            continue
        if not problem.is_whole(weight) or set(filters) & set(output) != {filters[0]}:
            continue
        if (data.indices[0].name, filters[0], data.indices[1].name) != (*output[:2], filters[1]):
            continue
        steps = []
        for index, pixel, tap in zip(data.indices[2:], output[2:], filters[2:], strict=True):
            constant, step = index.affine_terms() if index.is_affine else (0, {})
            if constant == 0 and set(step) == {pixel, tap} and min(step.values()) > 0:
                steps.append((step[pixel], step[tap]))
        if len(steps) == len(output) - 2:
            strides, dilations = zip(*steps, strict=True)
            return Convolution(data.tensor, weight.tensor, strides, dilations)
    return None
