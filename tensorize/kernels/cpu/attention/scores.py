"""The score as the kernel computes it, and its exponential."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tvm import tirx

from tensorize.kernels.attention import Attention
from tensorize.kernels.cpu.functions import ROUNDER
from tensorize.tir.dtypes import f32
from tensorize.tir.expressions import (
    Expr,
    Var,
    cast,
    children,
    constant,
    dtype_of,
    loads_in,
    rebuild,
    rewrite,
    shared,
    substitute,
    vars_in,
)
from tensorize.tir.functions import polynomial

# Minimax fits of 2^x from -1/2 to 1/2, by the type that the result is rounded to.
EXP2 = {
    "float32": (1.0, 0.69314698, 0.24022242, 0.055507337, 0.0096715128, 0.0013264727),
    "bfloat16": (1.0, 0.69328293, 0.24221097, 0.055008931),
}
LOG2_E = math.log2(math.e)
# A factor within this range has a reciprocal, and leaves Q far from the ends of its range.
LARGEST_FACTOR = 2.0**12


def larger(new: Expr, old: Expr) -> Expr:
    """It may drop a NaN, which reaches the sum all the same."""
    return tirx.Select(new > old, new, old)


def weight(attention: Attention, share: Expr) -> Expr:
    """What V is multiplied by."""
    return shared(share, lambda x: larger(x, f32(0))) if attention.drops_nan else share


def power_of_two(x: Expr, dtype: str) -> Expr:
    """For x of at most 0. It is exactly 1 at 0 and exactly 0 far below, and a NaN passes."""

    def parts(x: Expr, shifted: Expr) -> Expr:
        exponent = tirx.reinterpret("int32", shifted) << constant(23, "int32")
        rest = tirx.Sub(x, tirx.Sub(shifted, f32(ROUNDER + 127)))
        fraction = shared(rest, lambda r: polynomial(EXP2[dtype], r))
        return tirx.Mul(fraction, tirx.reinterpret("float32", exponent))

    def clamped(x: Expr) -> Expr:
        return shared(tirx.Add(x, f32(ROUNDER + 127)), lambda shifted: parts(x, shifted))

    return shared(tirx.Max(f32(-127), x), clamped)


def upper_half(value: Expr, added: int = 0) -> Expr:
    bits = tirx.reinterpret("uint32", value) + constant(added, "uint32")
    return cast("uint16", bits >> constant(16, "uint32"))


def as_bfloat16(share: Expr) -> Expr:
    """Halves round up. A NaN may be lost, but the row's sum keeps it."""
    return upper_half(share, added=0x8000)


@dataclass(frozen=True, eq=False)
class Scores:
    # What Q is multiplied by as it is staged, in place of every product.
    q_scale: float
    # What turns a difference of two scores into a power of two.
    gain: float
    anywhere: Expr
    # Before the diagonal, where that takes less work.
    in_sight: Expr | None
    # The parts that read memory by the query. They are staged as tiles, which the variables read.
    terms: dict[Var, Expr]

    @staticmethod
    def of(attention: Attention, may_scale_q: bool) -> Scores:
        terms: dict[Var, Expr] = {}
        product = attention.product
        forms = [_with_terms_named(without_divisions(attention.score), attention, terms)]
        if attention.causal and not terms:
            forms.append(without_divisions(attention.causal.score))
        factor, bare = _common_factor(forms, product)
        q_scale, gain = 1.0, LOG2_E
        if may_scale_q:
            forms, q_scale = bare, factor
        elif _is_bare(bare[0], product):
            forms, gain = bare, gain * factor
        if may_scale_q and _is_bare(forms[0], product):
            q_scale, gain = q_scale * gain, 1.0
        return Scores(q_scale, gain, forms[0], forms[1] if forms[1:] else None, terms)

    def share(self, below: Expr, dtype: str = "float32") -> Expr:
        """The exponential of a score minus a larger one."""
        return power_of_two(below if self.gain == 1 else below * f32(self.gain), dtype)


def _is_factor(value: Expr) -> bool:
    return isinstance(value, tirx.FloatImm) and 1 / LARGEST_FACTOR < value.value < LARGEST_FACTOR


def _common_factor(forms: list[Expr], product: Var) -> tuple[float, list[Expr]]:
    """A number that every use of the product is multiplied by, and the forms without it."""
    factors, scaled = set(), tirx.Var("scaled", "float32")

    def named(node: Expr) -> Expr:
        if not (node.a.same_as(product) and _is_factor(node.b)):
            return node
        factors.add(node.b.value)
        return scaled

    bare = [rewrite(form, tirx.Mul, named) for form in forms]
    if len(factors) != 1 or product in vars_in(bare):
        return 1.0, forms
    return factors.pop(), [substitute(form, {scaled: product}) for form in bare]


def _is_bare(score: Expr, product: Var) -> bool:
    """Whether it is the product itself, or -inf. A positive factor can then go in or out."""
    if isinstance(score, tirx.Select) and product not in vars_in(score.condition):
        return _is_bare(score.true_value, product) and _is_bare(score.false_value, product)
    if isinstance(score, tirx.Add):
        return _is_bare(score.a, product) and _is_bare(score.b, product)
    if isinstance(score, tirx.FloatImm):
        return score.value in (0, -math.inf)
    return bool(score.same_as(product))


def without_divisions(score: Expr) -> Expr:
    """A division for each score would take longer than its exponential."""
    return rewrite(score, tirx.Div, lambda x: x.a * f32(1 / x.b.value) if _is_factor(x.b) else x)


def reads_by_query(value: Expr, attention: Attention) -> bool:
    return attention.query.var in vars_in(loads_in(value))


def _with_terms_named(value: Expr, attention: Attention, terms: dict[Var, Expr]) -> Expr:
    if not reads_by_query(value, attention):
        return value
    dtype = dtype_of(value)
    if attention.product in vars_in(value) or dtype not in ("bool", "float32"):
        return rebuild(value, [_with_terms_named(x, attention, terms) for x in children(value)])
    name = tirx.Var("term", "float32")
    terms[name] = tirx.Select(value, f32(1), f32(0)) if dtype == "bool" else value
    return name > f32(0) if dtype == "bool" else name
