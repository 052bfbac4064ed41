"""A polynomial with integer coefficients that stands in for an int.

It never passes for a number. Two are equal only if they are so for all sizes, and a comparison
that depends on the sizes raises `NotFixedError`. So code that was written for fixed shapes takes
its general branch, or is refused. A choice that affects only speed asks for the `typical` value.

A quotient or a remainder that is no polynomial is one more atom, so sizes, their bounds and their
division are defined by each other.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NoReturn, TypeAlias

from tensorize.support.errors import UnboundError

# The bound of a dimension that was given none.
LARGEST = 2**31 - 1
# An int or a Size. Most code cannot tell, and need not.
Extent: TypeAlias = Any


class NotFixedError(UnboundError):
    """Something needs a number, and was given a size that varies."""

    def __init__(self, size: Extent, what: str = "A step of the model") -> None:
        self.size, symbols = size, sorted(symbols_in([size]), key=str)
        flags = " ".join(f"--shape {x.name}={x.typical}" for x in symbols)
        names = " and ".join(map(str, symbols))
        super().__init__(f"{what} needs a fixed {names}. Give one, as in {flags}.")


class Atom:
    """A variable of the polynomials. Equal keys mean equal values."""

    key: str
    # Its `ends` hold atoms of lower rank only.
    rank: int
    # The expression of TVM's that it stands for, if it was read from one.
    expr: Any = None

    @property
    def ends(self) -> tuple[Extent | None, Extent | None]:
        """Its least and greatest value, where they are known."""
        raise NotImplementedError

    @property
    def parts(self) -> tuple[Extent, ...]:
        return ()

    def at(self, values: Mapping[Symbol, Extent]) -> Extent:
        raise NotImplementedError

    def reach(self, *parts: tuple[int, int]) -> Sequence[Any]:
        """Numbers whose least and greatest bound it, given such ends for its parts."""
        return self.ends

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def size(self) -> Size:
        return Size({(self,): 1})


@dataclass(eq=False)
class Symbol(Atom):
    """A dimension that the user knows by name."""

    name: str
    low: int = 1
    high: int = LARGEST
    # The size that kernels are chosen for.
    typical: int = 1

    def __post_init__(self) -> None:
        self.key, self.rank = repr((self.name, self.low, self.high, self.typical)), 0

    @property
    def ends(self) -> tuple[int, int]:
        return self.low, self.high

    def at(self, values: Mapping[Symbol, Extent]) -> Extent:
        return values.get(self, self.size)

    def __str__(self) -> str:
        return self.name


# The coefficient of each product of atoms, which are in the order of their keys.
Terms = Mapping[tuple[Atom, ...], int]


def terms_of(value: Extent) -> Terms:
    return value.terms if isinstance(value, Size) else {(): int(value)} if value else {}


def from_terms(terms: Terms) -> Extent:
    terms = {atoms: factor for atoms, factor in terms.items() if factor}
    return Size(terms) if any(terms) else terms.get((), 0)


def _operator(apply: Callable[[Any, Any], Any]) -> Callable[[Callable[..., Any]], Any]:
    """The method is for extents. With one of TVM's expressions, `apply` builds another."""

    def decorate(method: Callable[..., Any]) -> Callable[[Size, Any], Any]:
        def dispatch(self: Size, other: Any) -> Any:
            if isinstance(other, int | Size | Integral):
                return method(self, other)
            if isinstance(other, float):
                raise NotFixedError(self)
            is_expression = type(other).__module__.startswith("tvm.")
            return apply(self.__tvm_ffi_object__(), other) if is_expression else NotImplemented

        return dispatch

    return decorate


class Size:
    __slots__ = ("_expression", "_hash", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms, self._expression, self._hash = terms, None, 0

    @property
    def atoms(self) -> set[Atom]:
        return {atom for atoms in self.terms for atom in atoms}

    @_operator(operator.add)
    def __add__(self, other: Extent) -> Extent:
        terms = dict(self.terms)
        for atoms, factor in terms_of(other).items():
            terms[atoms] = terms.get(atoms, 0) + factor
        return from_terms(terms)

    @_operator(operator.mul)
    def __mul__(self, other: Extent) -> Extent:
        terms: dict[tuple[Atom, ...], int] = {}
        for right, b in terms_of(other).items():
            for left, a in self.terms.items():
                atoms = tuple(sorted(left + right, key=lambda x: x.key)) if right else left
                terms[atoms] = terms.get(atoms, 0) + a * b
        return from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return Size({atoms: -factor for atoms, factor in self.terms.items()})

    @_operator(operator.sub)
    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    @_operator(lambda a, b: b - a)
    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __divmod__(self, other: Extent) -> tuple[Extent, Extent]:
        return divide(self, other)

    def __rdivmod__(self, other: Extent) -> tuple[Extent, Extent]:
        return divide(other, self)

    @_operator(operator.floordiv)
    def __floordiv__(self, other: Extent) -> Extent:
        return divide(self, other)[0]

    @_operator(lambda a, b: b // a)
    def __rfloordiv__(self, other: Extent) -> Extent:
        return divide(other, self)[0]

    @_operator(operator.mod)
    def __mod__(self, other: Extent) -> Extent:
        return divide(self, other)[1]

    @_operator(lambda a, b: b % a)
    def __rmod__(self, other: Extent) -> Extent:
        return divide(other, self)[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        self._hash = self._hash or hash(frozenset(self.terms.items()))
        return self._hash

    @_operator(operator.ge)
    def __ge__(self, other: Extent) -> bool:
        if (holds := proven(self - other)) or proven(other - self - 1):
            return holds
        raise NotFixedError(self - other)

    @_operator(lambda a, b: b < a)
    def __gt__(self, other: Extent) -> bool:
        return self >= other + 1

    @_operator(operator.le)
    def __le__(self, other: Extent) -> bool:
        return not self > other

    @_operator(operator.lt)
    def __lt__(self, other: Extent) -> bool:
        return not self >= other

    def _refuse(self, *_: object) -> NoReturn:
        raise NotFixedError(self)

    __int__ = __index__ = __float__ = __truediv__ = __rtruediv__ = __pow__ = _refuse
    __and__ = __lshift__ = __rshift__ = __abs__ = __round__ = bit_length = _refuse

    def __deepcopy__(self, _: object) -> Size:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (self.terms,)  # what it remembers holds only in this process

    def __tvm_ffi_object__(self) -> Any:
        from tensorize.sizes.to_tir import sum_of_products

        if self._expression is None:
            self._expression = sum_of_products(ordered(self))
        return self._expression

    def __repr__(self) -> str:
        def term(atoms: tuple[Atom, ...], factor: int) -> str:
            return "*".join([str(factor)] * (factor != 1 or not atoms) + list(map(str, atoms)))

        return (
            " + ".join(term(*x) for x in ordered(self)).replace("+ -", "- ").replace("- 1*", "- ")
        )


def ordered(value: Extent) -> list[tuple[tuple[Atom, ...], int]]:
    """Its terms in one order however it was made, the constant last."""
    return sorted(terms_of(value).items(), key=lambda x: (-len(x[0]), [a.key for a in x[0]]))


def is_fixed(*values: Extent) -> bool:
    return not any(isinstance(value, Size) for value in values)


def symbols_in(values: Iterable[Extent]) -> set[Symbol]:
    atoms = {atom for value in values if isinstance(value, Size) for atom in value.atoms}
    inner = (symbols_in(atom.parts) for atom in atoms)
    return {atom for atom in atoms if isinstance(atom, Symbol)}.union(*inner)


def value_of(value: Extent, values: Mapping[Symbol, Extent]) -> Extent:
    if not isinstance(value, Size):
        return value
    return sum(n * math.prod(x.at(values) for x in atoms) for atoms, n in value.terms.items())


@functools.lru_cache(maxsize=1 << 12)
def typical(value: Extent) -> int:
    if not isinstance(value, Size):
        return value
    return value_of(value, {symbol: symbol.typical for symbol in symbols_in([value])})


def bound(value: Extent, upper: bool, lowest_rank: int = 0) -> Extent | None:
    """A bound on the value that holds only atoms below that rank; None if none is found."""
    while isinstance(value, Size):
        atom = max(value.atoms, key=lambda x: (x.rank, x.key))
        if atom.rank < lowest_rank:
            break
        by_power: dict[int, dict[tuple[Atom, ...], int]] = {}
        for atoms, factor in value.terms.items():
            others = tuple(x for x in atoms if x != atom)
            by_power.setdefault(len(atoms) - len(others), {})[others] = factor
        value, (low, high) = from_terms(by_power.pop(0, {})), atom.ends
        for power, terms in by_power.items():
            slope = from_terms(terms)
            rises = proven(slope)
            if not (rises or proven(-slope)) or (power > 1 and (low is None or not proven(low))):
                return None
            if (end := high if rises == upper else low) is None:
                return None
            value += slope * math.prod([end] * power)
    return value


@functools.lru_cache(maxsize=1 << 14)
def proven(value: Extent) -> bool:
    """Whether it is known to be zero or more for all sizes."""
    least = bound(value, upper=False)
    return least is not None and least >= 0


def largest(value: Extent) -> int:
    """The most that it can be, or more."""
    most = bound(value, upper=True)
    return _reach(value)[1] if most is None else most


def _reach(value: Extent) -> tuple[int, int]:
    """By intervals, which are looser than `bound` and never fail."""
    low = high = 0
    for atoms, factor in terms_of(value).items():
        ends = factor, factor
        for atom in atoms:
            products = [a * b for a in ends for b in atom.reach(*map(_reach, atom.parts))]
            ends = min(products), max(products)
        low, high = low + ends[0], high + ends[1]
    return low, high


class Division(Atom):
    """Rounds down, as Python does. The divisor is above zero wherever the result is used."""

    sign: str

    def __init__(self, dividend: Extent, divisor: Extent) -> None:
        self.dividend, self.divisor = dividend, divisor
        keys = ([([x.key for x in atoms], n) for atoms, n in ordered(x)] for x in self.parts)
        self.key = (
            "(" + self.sign.join(" ".join(f"{n}{'*'.join(x)}" for x, n in k) for k in keys) + ")"
        )
        self.rank = 1 + max(a.rank for x in self.parts if isinstance(x, Size) for a in x.atoms)

    @property
    def parts(self) -> tuple[Extent, ...]:
        return self.dividend, self.divisor

    def __str__(self) -> str:
        a, b = (f"({x})" if " " in str(x) or "*" in str(x) else str(x) for x in self.parts)
        return f"({a} {self.sign} {b})"


class Quotient(Division):
    sign = "//"

    @functools.cached_property
    def ends(self) -> tuple[Extent | None, Extent | None]:
        if not proven(self.dividend):
            return None, None
        least, most = bound(self.dividend, upper=False), bound(self.dividend, True, lowest_rank=1)
        low = (least or 0) // self.divisor if isinstance(self.divisor, int) else 0
        if most is None:
            return low, None
        if most != self.dividend:
            high = divide(most, self.divisor)[0]
            if not isinstance(high, Size) or all(x.rank < self.rank for x in high.atoms):
                return low, high
        number = bound(most, upper=True)
        return low, number // self.divisor if number and isinstance(self.divisor, int) else most

    def at(self, values: Mapping[Symbol, Extent]) -> Extent:
        return value_of(self.dividend, values) // (value_of(self.divisor, values) or 1)

    def reach(self, *parts: tuple[int, int]) -> Sequence[int]:
        return [a // max(b, 1) for a in parts[0] for b in parts[1]]


class Remainder(Division):
    sign = "%"

    @property
    def ends(self) -> tuple[Extent, Extent]:
        return 0, self.divisor - 1

    def at(self, values: Mapping[Symbol, Extent]) -> Extent:
        return value_of(self.dividend, values) % (value_of(self.divisor, values) or 1)

    def reach(self, *parts: tuple[int, int]) -> Sequence[int]:
        return 0, max(parts[1][1] - 1, 0)


@functools.lru_cache(maxsize=1 << 14)
def divide(dividend: Extent, divisor: Extent) -> tuple[Extent, Extent]:
    """As `divmod`. It undoes what a reshape has multiplied, where it can."""
    dividend, divisor = (x if isinstance(x, Size) else int(x) for x in (dividend, divisor))
    if not isinstance(divisor, Size) and (divisor <= 0 or not isinstance(dividend, Size)):
        if isinstance(dividend, Size) and divisor:
            quotient, rest = divide(-dividend, -divisor)
            return quotient, -rest
        return divmod(dividend if divisor else 0, divisor)
    whole, rest = _exact_part(dividend, divisor)
    if is_fixed(rest, divisor):
        return whole + rest // divisor, rest % divisor
    if rest == 0:  # nothing below would prove it, if the divisor may be 0
        return whole, 0
    for shift in (0, 1):
        if proven(rest + shift * divisor) and proven((1 - shift) * divisor - 1 - rest):
            return whole - shift, rest + shift * divisor
    if all(factor < 0 for factor in terms_of(rest).values()):  # as in rounding up
        quotient, left = divide(divisor - 1 - rest, divisor)
        return whole - quotient, divisor - 1 - left
    for factor in _common_factors(rest, divisor):
        high, low = _exact_part(rest, factor)
        if proven(low) and proven(factor - 1 - low):
            quotient, left = divide(high, _exact_part(divisor, factor)[0])
            return whole + quotient, left * factor + low
    quotient, rest = _of_one_atom(rest, divisor)
    return whole + quotient, rest


def _exact_part(dividend: Extent, divisor: Extent) -> tuple[Extent, Extent]:
    """The terms that are multiples of the divisor, divided by it, and the other terms."""
    (lead, lead_factor), *_ = ordered(divisor)
    whole, needed = 0, Counter(lead)
    for atoms, _ in ordered(dividend):
        factor, held = terms_of(dividend).get(atoms, 0), Counter(atoms)
        if factor and factor % lead_factor == 0 and held >= needed:
            step = from_terms({tuple((held - needed).elements()): factor // lead_factor})
            rest = dividend - step * divisor
            if len(terms_of(rest)) <= len(terms_of(dividend)) - (atoms != () or len(lead) == 0):
                whole, dividend = whole + step, rest
    return whole, dividend


def _common_factors(dividend: Extent, divisor: Extent) -> Iterator[Extent]:
    """Proper factors of the divisor that some term of the dividend may have too."""
    content = math.gcd(*terms_of(divisor).values())
    shared = functools.reduce(Counter.__and__, map(Counter, terms_of(divisor)))
    single = from_terms({tuple(shared.elements()): content})
    found: dict[Extent, None] = {}
    for atoms, factor in ordered(dividend):
        common = from_terms(
            {tuple((shared & Counter(atoms)).elements()): math.gcd(content, factor)}
        )
        found[common] = None
        if single != divisor:
            found[common * _exact_part(divisor, single)[0]] = None
    return (factor for factor in found if factor != 1 and factor != divisor)


def _of_one_atom(dividend: Extent, divisor: Extent) -> tuple[Extent, Extent]:
    """Where it is itself a quotient or a remainder, the two divisions become one."""
    (atoms, factor), *others = ordered(dividend)
    atom = atoms[0] if len(atoms) == 1 and factor == 1 and not others else None
    if isinstance(atom, Quotient):
        return divide(atom.dividend, atom.divisor * divisor)[0], Remainder(dividend, divisor).size
    if isinstance(atom, Remainder):
        count, rest = _exact_part(atom.divisor, divisor)
        if rest == 0:
            quotient, rest = divide(atom.dividend, divisor)
            return divide(quotient, count)[1], rest
    return Quotient(dividend, divisor).size, Remainder(dividend, divisor).size
