"""Lines for a terminal, and tables of named rows that adapt to its width."""

from collections.abc import Callable, Collection, Hashable, Sequence
from enum import IntEnum
from typing import NamedTuple

from tensorize.report.folding import Group
from tensorize.report.text import columns_of, table, wrap


class Style(IntEnum):
    """As ANSI numbers them."""

    BOLD = 1
    DIM = 2
    WARNING = 33


class Line(NamedTuple):
    text: str
    style: Style | None = None
    # It holds only a name, which may run past the edge.
    is_name: bool = False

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
    return all(line.is_name or columns_of(line.text) <= width for line in lines)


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
    heading: Row, rows: Sequence[Row], width: int, right: Collection[int] = ()
) -> list[Line]:
    """A line for each row if that fits, and otherwise a second for its details.

    Empty columns are left out. `right` numbers the details that are flush right.
    """
    leads = [at for at in range(len(heading.lead)) if any(row.lead[at] for row in rows)]
    kept = [at for at in range(len(heading.details)) if any(_detail(row, at) for row in rows)]
    has_status = any(row.status for row in rows)
    rows = [heading._replace(style=Style.DIM), *rows]
    starts = table([[row.lead[at] for at in leads] for row in rows], range(len(leads)))
    margin = max(map(len, starts))
    starts = [start.ljust(margin) for start in starts]
    details = [[_detail(row, at) for at in kept] for row in rows]
    flush = [kept.index(at) for at in right if at in kept]

    # A row with nothing after its name does not widen the names' column.
    is_bare = [not row.status and not any(row.details) for row in rows]
    cells = [
        [start, "" if bare else row.name, *[row.status] * has_status, *own]
        for start, row, own, bare in zip(starts, rows, details, is_bare, strict=True)
    ]
    whole = table(cells, [at + 2 + has_status for at in flush])
    lines = [
        Line(f"{start}  {row.name}" if bare else text, row.style, bare)
        for start, row, text, bare in zip(starts, rows, whole, is_bare, strict=True)
    ]
    if fits(lines, width):
        return lines

    below = table(details, flush)
    indent = " " * max(2, min(margin + 2, width - max(map(columns_of, below))))
    lines = []
    for start, row, detail in zip(starts, rows, below, strict=True):
        name, status = f"{start}  {row.name}", "" if row is rows[0] else row.status
        if status and columns_of(f"{name}  {status}") > width:
            lines.append(Line(name, row.style, True))
            lines += paragraph(status, width, row.style, indent, indent)
        else:
            lines.append(Line(f"{name}  {status}".rstrip(), row.style, True))
        if detail:
            lines.append(Line(indent + detail, Style.DIM))
    return lines


def _detail(row: Row, at: int) -> str:
    return row.details[at] if row.details else ""
