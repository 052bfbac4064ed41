"""Reductions that have a contraction's loops and are none, each with the reason."""

from __future__ import annotations

import itertools
from collections.abc import Container
from dataclasses import dataclass

from tvm import tirx

from tensorize.graph.ir import Combiner, Origin
from tensorize.graph.mapping import Decision, Refusal, Roles, Status
from tensorize.graph.stages import factors
from tensorize.rules.products import Product, TermReader
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    Var,
    as_choice,
    collect,
    dtype_of,
    is_float,
    is_index_condition,
    is_zero,
    loads_in,
    uncast,
    vars_in,
)

_REDUCTIONS = {Combiner.MAX: "maximum", Combiner.MIN: "minimum", Combiner.PRODUCT: "product"}
_TERMS = {tirx.Add: "sums", tirx.Sub: "differences", tirx.Mul: "products"}
_TERMS |= {tirx.Max: "maxima", tirx.Min: "minima"}

_INDIRECT = Refusal(
    "indirect",
    "An index is read from the data, and differs for each row and each term, so the rows share "
    "no operand. If the indices reach most of the tensor, write the product with a dense matrix.",
)
_DISTANCE = Refusal(
    "distance",
    "Each term is a function of a difference a - b, and no product of one side by the other.",
)
_EXPANSION = (
    " For a squared distance, write |a|^2 - 2 a.b + |b|^2 if you can accept that it loses the "
    "digits of points that lie close together."
)
_INSEPARABLE = Refusal(
    "inseparable",
    "One factor is computed from both the rows and the columns, so the term is no product of one "
    "side by the other.",
)
_MASKED = Refusal(
    "masked",
    "A condition switches whole products off, and a matrix unit multiplies every pair. If it "
    "depends on one operand's indices only, and the other is finite, move it on to that operand.",
)


@dataclass(frozen=True, eq=False, kw_only=True)
class LookAlike(Origin):
    """It is listed as a block, and runs as the plain loops that it was written as."""

    decision: Decision
    is_product: bool = False


def look_alike(
    reader: TermReader, product: Product, constants: Container[Buffer]
) -> LookAlike | None:
    """`product` is the stage's term, as factors."""
    stage = reader.stage
    assert stage.reduction
    term = reader.seen(reader.term)
    if stage.reduction.combiner is Combiner.SUM:
        refusal = _why_no_product(reader, product, term, constants)
    elif (name := _TERMS.get(type(uncast(term)))) and _joins(reader, term):
        message = (
            f"It takes the {_REDUCTIONS[stage.reduction.combiner]} of {name}, and matrix "
            "instructions only add up products."
        )
        refusal = Refusal("semiring", message)
    else:
        refusal = None
    if refusal is None:
        return None
    name = stage.origin.name if stage.origin else stage.output.name
    decision = Decision(_roles(reader, term), None, Status.UNMATCHED, refusal)
    return LookAlike(name, stage.points, decision=decision)


def _why_no_product(
    reader: TermReader, product: Product, term: Expr, constants: Container[Buffer]
) -> Refusal | None:
    if choice := as_choice(uncast(term)):
        is_switch = is_index_condition(choice[0]) and any(map(is_zero, choice[1:]))
        products = (Product(tuple(factors(uncast(x)))) for x in choice[1:])
        return _MASKED if is_switch and any(len(reader.moving(x)) > 1 for x in products) else None
    every = reader.axes_in(term)
    whole = [reader.seen(x) for x in product.parts if reader.axes_in(x) == every]
    is_product = len(reader.moving(product)) > 1
    if is_product and any(_is_indirect(reader, x, constants) for x in whole):
        return _INDIRECT
    joined = [x for x in whole if _joins(reader, x)]
    if any(_joins_sides(reader, x.a, x.b) for x in collect(joined, tirx.Sub)):
        advice = _EXPANSION if is_float(dtype_of(term)) else ""
        return Refusal(_DISTANCE.code, _DISTANCE.message + advice)
    distinct = {frozenset(vars_in(x)) for x in reader.moving(product)}
    return _INSEPARABLE if joined and (len(distinct) > 1 or reader.stage.origin) else None


def _is_indirect(reader: TermReader, factor: Expr, constants: Container[Buffer]) -> bool:
    if len(reader.axes_in(factor) & reader.free) < 2:
        return False
    indices = (x for read in loads_in(factor) for x in loads_in(read.indices))
    return any(
        x.source not in constants and vars_in(x) & reader.free and vars_in(x) & reader.reduced
        for x in indices
    )


def _taps(reader: TermReader, read: Expr) -> set[Var]:
    """The reduced axes that share an index with a free one, as those of a sliding window do."""
    joined = (vars_in(at) for at in read.indices if not loads_in(at))
    return {var for used in joined if used & reader.free for var in used & reader.reduced}


def _meet(reader: TermReader, a: Expr, b: Expr) -> bool:
    """Whether two reads are used as a matrix product's or a filter's are."""
    in_a, in_b = reader.axes_in(a), reader.axes_in(b)
    if not in_a & in_b & reader.reduced or not (in_a ^ in_b) & reader.free:
        return False
    is_filter = (_taps(reader, a) ^ _taps(reader, b)) & in_a & in_b
    return bool(is_filter or ((in_a - in_b) & reader.free and (in_b - in_a) & reader.free))


def _joins_sides(reader: TermReader, left: Expr, right: Expr) -> bool:
    return any(_meet(reader, *x) for x in itertools.product(loads_in(left), loads_in(right)))


def _joins(reader: TermReader, value: Expr) -> bool:
    """Whether a value is made from such reads, and from no tensor as large as itself."""
    every, reads = reader.axes_in(value), loads_in(value)
    if any(reader.axes_in(x) == every and not _taps(reader, x) for x in reads):
        return False
    return any(_meet(reader, *pair) for pair in itertools.combinations(reads, 2))


def _roles(reader: TermReader, term: Expr) -> Roles:
    stage = reader.stage
    reads = [x for x in loads_in(term) if vars_in(x) & reader.reduced] or [term]
    pairs = (pair for pair in itertools.combinations(reads, 2) if _meet(reader, *pair))
    in_a, in_b = map(vars_in, next(pairs, (reads[0], reads[-1])))
    return Roles.of(stage.axes, stage.reduced, in_a, in_b)
