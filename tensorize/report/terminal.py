"""A `check` report as text: the verdict, what to change, the blocks, then the reasons."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tensorize.report import view
from tensorize.report.comparison import comparison
from tensorize.report.folding import Group, Json
from tensorize.report.listing import Line, Row, Style, first_of, fits, listing, paragraph
from tensorize.report.text import all_visible, counted, size
from tensorize.report.view import ROLES, Notes, View

_MOST_BLOCKS, _MOST_OTHERS = 20, 5
# Of a model that cannot be compiled, the causes are what matters. A longer table needs --all.
_MOST_BLOCKS_OF_A_PART = 3


def render(
    targets: Sequence[Json], width: int = 80, everything: bool = False, colour: bool = False
) -> str:
    """`targets` holds the JSON form of one workload's report for each target."""
    targets = all_visible(targets)
    notes = Notes(targets)
    views = [View(target, notes) for target in targets]
    most_blocks, most_others = (None, None) if everything else (_MOST_BLOCKS, _MOST_OTHERS)
    is_cut_short = any(x["cause"] for x in targets[0]["not_imported"])
    sections = [list(_refusals(targets, width))]
    if is_cut_short and not everything and len(views[0].blocks) > _MOST_BLOCKS_OF_A_PART:
        sections += [paragraph(x.verdict(), width, Style.BOLD) for x in views]
        rest = f"--all lists its {counted(len(targets[0]['blocks']), 'contraction')}."
        sections[-1] += paragraph(rest, width) + paragraph(view.assumptions(targets[0]), width)
        return _joined(sections, colour)
    if len(views) > 1:
        sections += comparison(views, width, most_blocks)
    else:
        sections += [list(_verdict(views[0], width)), _blocks(views[0], width, most_blocks)]
    sections.append(_others(views[0], width, most_others, names_target=len(views) > 1))
    sections.append(list(_reasons(notes, width)))
    footnotes = [(view.estimate_note(targets), Style.DIM), (view.assumptions(targets[0]), None)]
    sections.append([x for text, style in footnotes for x in paragraph(text, width, style)])
    return _joined(sections, colour)


def _joined(sections: Sequence[Sequence[Line]], colour: bool) -> str:
    return "\n\n".join(
        "\n".join(line.coloured() if colour else line.text for line in section)
        for section in sections
        if section
    )


def _verdict(report: View, width: int) -> Iterator[Line]:
    yield from paragraph(report.verdict(), width, Style.BOLD)
    for finding in (*report.findings(), report.balance()):
        yield from paragraph(finding, width)


def _blocks(report: View, width: int, most: int | None) -> list[Line]:
    """The fullest table that fits."""
    if not report.blocks:
        return []
    shown, rest = first_of(report.blocks, most, report.weight, lambda x: report.status(x.first))
    full = _block_table(report, shown, rest, width, lift=False, named=True)
    if len(full) <= len(shown) + bool(rest) + 2:
        return full
    lifted = _block_table(report, shown, rest, width, lift=True, named=True)
    if fits(lifted, width):
        return lifted
    return _block_table(report, shown, rest, width, lift=True, named=False)


def _block_table(
    report: View, shown: list[Group], rest: list[Group], width: int, *, lift: bool, named: bool
) -> list[Line]:
    """With `lift`, the main instruction, and the usual status if all have one, stand above."""
    blocks, main = report.target["blocks"], view.main_instruction(report.target)
    statuses = Counter(report.status(group.first) for group in report.blocks)
    common = statuses.most_common(1)[0][0] if lift and "" not in statuses else ""
    caption = counted(len(blocks), "contraction")
    if common:
        caption += f", {'all ' * (len(blocks) > 1 == len(statuses))}{common}"
    if lift:
        is_mixed = any(view.runs_on(x) != main for x in blocks) or (common and len(statuses) > 1)
        caption += f", {view.on(main)}{' unless marked' if is_mixed else ''}"
    has_batch = any(view.extent(group.first, "batch") > 1 for group in shown)
    roles = ROLES if has_batch else ROLES[1:]

    def row(group: Group) -> Row:
        block, runs_on = group.first, view.runs_on(group.first)
        exception = view.on(runs_on) if lift and runs_on != main else ""
        status = "" if report.status(block) == common else report.status(block)
        marks = status, view.treatment(block), exception
        loops = [view.loops(block, role) for role in roles]
        return Row(
            (report.share(group), report.cost(group)),
            group.name,
            ", ".join(filter(None, marks)),
            (
                *(x if named else x.rpartition("=")[2] for x in loops),
                "" if lift else runs_on,
                view.filled(block),
                block["estimated_bound"],
            ),
            Style.WARNING if view.standing(block) == "unmatched" and status else None,
        )

    rows = [row(group) for group in shown]
    if rest:
        others = Group("", [member for group in rest for member in group.members])
        kinds = set(map(view.standing, others.members))
        state = f", all {kinds.pop()}" if len(kinds) == 1 else ""
        name = f"{len(others.members):,} more{state}; --all lists them"
        rows.append(Row((report.share(others), report.cost(others)), name, style=Style.DIM))
    details = (*roles, "instruction", "filled", "bound*")
    heading = Row(("share", "cost*"), "source", "note", details)
    return [*paragraph(f"{caption}:", width), *listing(heading, rows, width, {len(roles) + 1})]


def _others(report: View, width: int, most: int | None, names_target: bool) -> list[Line]:
    if not report.others:
        return []
    shown, rest = first_of(report.others, most, lambda group: group.total("bytes"))

    def lead(*groups: Group) -> tuple[str, ...]:
        return size(sum(group.total("bytes") for group in groups)), report.cost(*groups)

    rows = [Row(lead(group), group.name, details=(group.first["kind"],)) for group in shown]
    if rest:
        name = f"{sum(len(group.members) for group in rest):,} more; --all lists them"
        rows.append(Row(lead(*rest), name, style=Style.DIM))
    count, (moved, _) = len(report.target["other_operators"]), lead(*report.others)
    caption = (
        f"{counted(count, 'other kernel')}, after fusion, {'moves' if count == 1 else 'move'} "
        f"{moved} of {size(report.bytes)}"
    )
    caption += f" on {report.target['target']}:" if names_target else ":"
    heading = Row(("traffic", "cost*"), "source", details=("kind",))
    lines = listing(heading, rows, width)
    if len(lines) > len(rows) + 1:  # the kind is not worth a line of its own
        lines = listing(heading._replace(details=()), [x._replace(details=()) for x in rows], width)
    return [*paragraph(caption, width), *lines]


def _reasons(notes: Notes, width: int) -> Iterator[Line]:
    for (code, message, fix), number in notes.numbers.items():
        label = f"[{number}] "
        yield from paragraph(f"{code}: {message}", width, first=label, rest=" " * len(label))
        if fix:
            yield Line(f"{' ' * len(label)}Fix: {fix}", Style.BOLD)


def _refusals(targets: Sequence[Json], width: int) -> Iterator[Line]:
    for target in view.refused(targets):
        yield from paragraph(view.import_warning(target), width, Style.WARNING)
        for group in view.causes(target):
            text = f"{group.name}: {group.first['reason']}"
            yield from paragraph(text, width, first="- ", rest="  ")
        yield from paragraph(view.unreached(target), width)
