"""Several targets side by side, as text."""

from collections.abc import Iterator, Sequence

from tensorize.report import view
from tensorize.report.folding import Group, Json
from tensorize.report.listing import Line, Row, Style, first_of, fits, listing, paragraph
from tensorize.report.text import amount, counted, table
from tensorize.report.view import ROLES, View


def comparison(views: Sequence[View], width: int, most: int | None) -> Iterator[list[Line]]:
    first = views[0].target
    groups = view.side_by_side([x.target for x in views])
    marks = [_marks(views, group) for group in groups]  # numbers the reasons, largest work first
    opening = f"{amount(first['macs'])} multiply-accumulates in "
    opening += f"{counted(len(first['blocks']), 'contraction')}, on {len(views)} targets."
    yield paragraph(opening, width, Style.BOLD)
    yield _summary(views)
    yield list(_findings(views, width))
    yield _costs(views)
    if groups:
        kinds = dict(zip(map(id, groups), marks, strict=True))
        shown, rest = first_of(groups, most, views[0].weight, lambda group: kinds[id(group)])
        yield from _blocks(views, shown, rest, width)


def _marks(views: Sequence[View], group: Group) -> tuple[str, ...]:
    return tuple(x.status(b) if b else "" for x, b in zip(views, group.first["on"], strict=True))


def _summary(views: Sequence[View]) -> list[Line]:
    rows = [["target", "share", "unit", "mostly on"]]
    for target in (report.target for report in views):
        share, unit = view.main_share(target)
        rows.append([target["target"], share, unit or "none", view.main_instruction(target)])
    return _headed(table(rows, right=(1,)))


def _costs(views: Sequence[View]) -> list[Line]:
    if not any(report.balance() for report in views):
        return []
    rows = [["cost* by bound", "arithmetic", "memory", "other operators"]]
    rows += [[x.target["target"], *(x.cost(*part) for part in x.costs().values())] for x in views]
    return _headed(table(rows, right=(1, 2, 3)))


def _headed(lines: list[str]) -> list[Line]:
    return [Line(lines[0], Style.DIM), *map(Line, lines[1:])]


def _findings(views: Sequence[View], width: int) -> Iterator[Line]:
    whom: dict[str, list[str]] = {}
    for report in views:
        for finding in report.findings():
            whom.setdefault(finding, []).append(report.target["target"])
    for finding, names in whom.items():
        label = "Every target" if len(names) == len(views) else ", ".join(names)
        yield from paragraph(f"{label}: {finding}", width, rest="  ")


def _blocks(
    views: Sequence[View], shown: list[Group], rest: list[Group], width: int
) -> Iterator[list[Line]]:
    """With each block's instruction if there is room; in several tables if targets are many."""

    def cell(report: View, block: Json | None, is_full: bool) -> str:
        if block is None:
            return "-"
        facts = " ".join(filter(None, (view.filled(block), block["estimated_bound"])))
        return report.status(block) or f"{block['instruction']} " * is_full + facts

    def lines(band: range, is_full: bool = False) -> list[Line]:
        def row(group: Group) -> Row:
            cells = (cell(views[at], group.first["on"][at], is_full) for at in band)
            style = Style.WARNING if _misses(group, band) else None
            return Row((views[0].share(group),), group.name, "", (_shape(group), *cells), style)

        rows = list(map(row, shown))
        if rest:
            others = Group("", [member for group in rest for member in group.members])
            name = f"{len(others.members):,} more; --all lists them"
            rows.append(Row((views[0].share(others),), name, style=Style.DIM))
        names = (views[at].target["target"] for at in band)
        return listing(Row(("share",), "source", "", ("m x n x k", *names)), rows, width)

    caption = paragraph("How well each contraction fills its instruction, and its bound*:", width)
    start, count = 0, len(views)
    full, brief = lines(range(count), True), lines(range(count))
    if fits(full, width) and len(full) == len(brief):
        yield caption + full
        return
    while start < count:
        ends = (end for end in range(count, start, -1) if fits(lines(range(start, end)), width))
        end = next(ends, start + 1)
        yield caption * (start == 0) + lines(range(start, end))
        start = end


def _misses(group: Group, band: range) -> bool:
    blocks = (group.first["on"][at] for at in band)
    return any(x and view.standing(x) == "unmatched" for x in blocks)


def _shape(group: Group) -> str:
    batch, *extents = (view.extent(group.first, role) for role in ROLES)
    shape = "x".join(map(str, extents)) if group.first["loops"] else ""
    return f"{batch} of {shape}" if batch > 1 else shape
