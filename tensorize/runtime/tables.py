"""Rows of int64, with the formulas, lists and texts that they name. C reads them in place."""

from __future__ import annotations

import functools
import itertools
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from tensorize.sizes.size import Atom, Division, Extent, Symbol, ordered

# As native/runtime.h numbers them.
NUMBER, SYMBOL, SUM, PRODUCT, QUOTIENT, REMAINDER, MAXIMUM = range(7)
NONE = -1
_BASE = 1 << 62


class Tables:
    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self.symbols = {symbol: at for at, symbol in enumerate(symbols)}
        self.rows: dict[str, list[Sequence[int]]] = defaultdict(list)
        self._text, self._known = bytearray(), dict[tuple[str, Hashable], int]()

    def add(self, table: str, *row: int) -> int:
        self.rows[table].append(row)
        return len(self.rows[table]) - 1

    def text(self, text: str | bytes) -> int:
        if ("text", text) not in self._known:
            self._known["text", text] = len(self._text)
            self._text += text.encode(errors="replace") if isinstance(text, str) else text
            self._text.append(0)
        return self._known["text", text]

    def listed(self, numbers: Iterable[int]) -> int:
        numbers = tuple(numbers)
        if ("list", numbers) not in self._known:
            self._known["list", numbers] = len(self.rows["lists"])
            self.rows["lists"] += [(x,) for x in (len(numbers), *numbers)]
        return self._known["list", numbers]

    def formula(self, extent: Extent) -> int:
        if ("extent", extent) not in self._known:
            terms = [
                self._joined(PRODUCT, [self._number(n), *map(self._atom, atoms)])
                for atoms, n in ordered(extent)
            ]
            self._known["extent", extent] = self._joined(SUM, terms or [self._number(0)])
        return self._known["extent", extent]

    def largest(self, extents: Iterable[Extent]) -> int:
        return self._joined(MAXIMUM, sorted(map(self.formula, extents)))

    def packed(self, names: Iterable[str]) -> bytes:
        """Each table is its count and then its rows. "text" counts in bytes."""

        def table(name: str) -> bytes:
            if name == "text":
                padding = bytes(-len(self._text) % 8)
                return array("q", [len(self._text)]).tobytes() + self._text + padding
            rows = self.rows[name]
            return array("q", [len(rows), *itertools.chain.from_iterable(rows)]).tobytes()

        return b"".join(map(table, names))

    def _node(self, *row: int) -> int:
        if ("node", row) not in self._known:
            self._known["node", row] = self.add("formulas", *row)
        return self._known["node", row]

    def _joined(self, kind: int, formulas: Sequence[int]) -> int:
        return functools.reduce(functools.partial(self._node, kind), formulas)

    def _number(self, number: int) -> int:
        if abs(number) <= _BASE:
            return self._node(NUMBER, number, 0)
        high, low = map(self._number, divmod(number, _BASE))
        return self._node(SUM, self._node(PRODUCT, high, self._number(_BASE)), low)

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Division):
            kind = QUOTIENT if atom.sign == "//" else REMAINDER
            return self._node(kind, *map(self.formula, atom.parts))
        assert isinstance(atom, Symbol)
        return self._node(SYMBOL, self.symbols[atom], 0)
