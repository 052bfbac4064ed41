"""Find the quantised tensor in a dequantisation of constants that a program spells out."""

from typing import Any

import numpy as np
from tvm import tirx

from tensorize.frontend.quantised import Constant, Quantised, common_group
from tensorize.graph.evaluate import evaluate
from tensorize.graph.ir import Recipe
from tensorize.tir.dtypes import converted, exact_type, is_quantised
from tensorize.tir.expressions import Expr, dtype_of, loads_in, size_of, uncast, vars_in
from tensorize.tir.storage import WIDENED

# From the outside in: each table, the operation that applies it, and the one that applies -table.
_STEPS = (
    ("offsets", tirx.Add, tirx.Sub),
    ("scales", tirx.Mul, None),
    ("zeros", tirx.Sub, tirx.Add),
)


def as_quantised(recipe: Recipe, values: np.ndarray) -> Constant:
    """A record that gives the recipe's `values` to the bit, or else those values."""
    rest = uncast(recipe.stage.value)
    read = max(loads_in(rest), key=lambda x: size_of(x.source), default=None)
    if read is None or not is_quantised(dtype_of(read)):
        return values

    def array(value: Expr) -> np.ndarray:
        narrow = converted(value, exact_type(value))
        return evaluate(narrow, recipe.stage.axes, recipe.constants).reshape(values.shape)

    tables = {}
    for name, operation, opposite in _STEPS:
        if type(rest) in (operation, opposite):
            inner, table = sorted((rest.a, rest.b), key=lambda x: read.source not in vars_in(x))
            is_negated = type(rest) is opposite
            tables[name] = -array(table).astype("float32") if is_negated else array(table)
            rest = uncast(inner)
    if "scales" not in tables or not rest.same_as(read):
        return values
    group = tuple(common_group(tables.values(), d) or n for d, n in enumerate(values.shape))
    firsts = tuple(slice(None, None, size) for size in group)
    parts: dict[str, Any] = {"zeros": None} | {x: np.array(y[firsts]) for x, y in tables.items()}
    codes = array(read).astype(WIDENED.get(dtype_of(read), dtype_of(read)))
    found = Quantised(codes, group=group, dtype=values.dtype, **parts)
    # The program may round, or wrap, between its steps.
    is_same = found.is_compact and np.asarray(found).tobytes() == values.tobytes()
    return found if is_same else values
