"""Lines for a terminal, and tables of named rows that adapt to its width."""

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from tensorize.report.folding import Group, segments_of
from tensorize.report.text import columns_of, table, wrap


class Style(IntEnum):
    """As ANSI numbers them."""

    BOLD = 1
    DIM = 2
    WARNING = 33


class Line(NamedTuple):
    text: str
    style: Style | None = None
    # It is as short as it can be made without breaking a word.
    is_wrapped: bool = False

    def coloured(self) -> str:
        return f"\x1b[{self.style}m{self.text}\x1b[0m" if self.style else self.text


class Row(NamedTuple):
    # Figures, which stand before the name.
    lead: tuple[str, ...]
    name: str
    status: str = ""
    details: tuple[str, ...] = ()
    style: Style | None = None


def paragraph(
    text: str | None, width: int, style: Style | None = None, first: str = "", rest: str = ""
) -> list[Line]:
    return [Line(line, style, True) for line in wrap(text or "", width, first, rest).splitlines()]


def fits(lines: Sequence[Line], width: int) -> bool:
    return all(line.is_wrapped or columns_of(line.text) <= width for line in lines)


def first_of(
    groups: list[Group],
    most: int | None,
    weight: Callable[[Group], float],
    kind: Callable[[Group], Hashable] = lambda _: None,
) -> tuple[list[Group], list[Group]]:
    """The heaviest groups and one of each kind, then the rest. Both keep their order."""
    if most is None or len(groups) <= most + 1:
        return groups, []
    chosen, kinds = set(), set()
    for rank, group in enumerate(sorted(groups, key=weight, reverse=True)):
        if rank < most or kind(group) not in kinds:
            chosen.add(id(group))
            kinds.add(kind(group))
    return [x for x in groups if id(x) in chosen], [x for x in groups if id(x) not in chosen]


def listing(
    heading: Row, rows: Sequence[Row], width: int, right: Container[int] = ()
) -> list[Line]:
    """A line for each row if that fits. Otherwise statuses, and then details, get their own.

    Empty columns are left out. `right` numbers the details that are flush right.
    """
    leads = [at for at in range(len(heading.lead)) if any(row.lead[at] for row in rows)]
    detailed = [row.details for row in rows if row.details]
    kept = [at for at in range(len(heading.details)) if any(x[at] for x in detailed)]
    marked = sum(bool(row.status) for row in rows)
    rows = [heading._replace(style=Style.DIM), *rows]
    starts = table([[*(row.lead[at] for at in leads), "|"] for row in rows], range(len(leads)))
    starts = [start[:-1] for start in starts]
    details = [[row.details[at] if row.details else "" for at in kept] for row in rows]
    flush = [number for number, at in enumerate(kept) if at in right]
    margin = " " * len(starts[0])

    def single(with_status: bool) -> Iterator[Line]:
        # A row with nothing after its name does not widen the names' column.
        cells = [
            [row.name * any(own), *[row.status] * with_status, *own]
            for row, own in zip(rows, details, strict=True)
        ]
        texts = table(cells, [at + 1 + with_status for at in flush])
        for start, row, own, text in zip(starts, rows, details, texts, strict=True):
            yield from [Line(start + text, row.style)] if any(own) else _named(start, row, width)
            if row.status and not (with_status and any(own)) and row is not rows[0]:
                yield Line(margin + row.status, row.style)

    def double() -> Iterator[Line]:
        below = table(details, flush)
        indent = margin[: max(2, width - max(map(columns_of, below)))]
        for start, row, detail in zip(starts, rows, below, strict=True):
            status = "" if row is rows[0] else row.status
            if columns_of(both := f"{start}{row.name}  {status}".rstrip()) <= width:
                yield Line(both, row.style)
            else:
                yield from _named(start, row, width)
                yield from paragraph(status, width, row.style, margin, margin)
            if detail:
                yield Line(indent + detail, Style.DIM)

    for with_status in [True] * bool(marked) + [False] * (2 * marked < len(rows)):
        if fits(lines := list(single(with_status)), width):
            return lines
    return list(double())


def _named(start: str, row: Row, width: int) -> list[Line]:
    """A name that is too long goes on below, after a slash or a dot."""
    first, *segments = segments_of(row.name)
    texts = [start + first]
    for segment in segments:
        if columns_of(texts[-1] + segment) > width:
            texts.append(" " * (len(start) + 2))
        texts[-1] += segment
    return [Line(text, row.style, is_wrapped=True) for text in texts]
