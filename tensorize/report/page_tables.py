"""The page's tables. Their rows carry the figures from which the script draws the map."""

from collections.abc import Iterable, Mapping, Sequence

from tensorize.report import view
from tensorize.report.folding import Group, Json, segments_of
from tensorize.report.markup import Content, Markup, tag
from tensorize.report.text import listed, size
from tensorize.report.view import ROLES, View

_NUMBERS = ("share", "cost*", "filled", "traffic")


def blocks(report: View) -> Markup:
    has_batch = any(view.extent(group.first, "batch") > 1 for group in report.blocks)
    roles = ROLES if has_batch else ROLES[1:]

    def row(group: Group) -> Markup:
        block = group.first
        cells = {
            "share": report.share(group),
            "source": _name(group),
            "status": _status(report, block),
            **{role: _loops(block, role) for role in roles},
            "instruction": [
                tag("span.name", view.runs_on(block)),
                view.treatment(block) and [" ", tag("small.quiet", view.treatment(block))],
            ],
            "filled": _filled(block),
            "traffic": size(group.total("bytes")),
            "bound*": block["estimated_bound"],
            "cost*": report.cost(group),
        }
        return _row(cells, **_figures(group, block["status"]), data_macs=group.total("macs"))

    headings = ("share", "source", "status", *roles, "instruction", "filled", "traffic")
    return _table((*headings, "bound*", "cost*"), map(row, report.blocks))


def others(report: View) -> Markup:
    def row(group: Group) -> Markup:
        cells = {
            "traffic": size(group.total("bytes")),
            "source": _name(group),
            "kind": group.first["kind"],
            "cost*": report.cost(group),
        }
        return _row(cells, **_figures(group, "other"))

    return _table(("traffic", "source", "kind", "cost*"), map(row, report.others))


def side_by_side(views: Sequence[View]) -> Markup:
    def cell(report: View, block: Json | None) -> Content:
        if block is None:
            return "-"
        filled, bound = view.filled(block), block["estimated_bound"]
        facts = ", ".join(filter(None, (filled and f"{filled} filled", bound and f"{bound}*")))
        instruction = tag("div.name", view.runs_on(block))
        return tag("div", _status(report, block), instruction, tag("small.quiet", facts))

    def row(group: Group) -> Markup:
        cells = [("share", views[0].share(group)), ("source", _name(group))]
        on = [
            (x.target["target"], cell(x, b)) for x, b in zip(views, group.first["on"], strict=True)
        ]
        return tag("tr", [_cell(*pair) for pair in [*cells, *on]])

    targets = [report.target for report in views]
    headings = ("share", "source", *(target["target"] for target in targets))
    return _table(headings, map(row, view.side_by_side(targets)))


def _table(headings: Sequence[str], rows: Iterable[Markup]) -> Markup:
    top = [tag("th.number" if x in _NUMBERS else "th", x, scope="col") for x in headings]
    return tag("div.scroll", tag("table", tag("thead", tag("tr", top)), tag("tbody", rows)))


def _row(cells: Mapping[str, Content], **attributes: object) -> Markup:
    return tag("tr", [_cell(*pair) for pair in cells.items()], **attributes)


def _cell(heading: str, content: Content) -> Markup:
    return tag("td.number" if heading in _NUMBERS else "td", content, data_label=heading)


def _figures(group: Group, status: str) -> dict[str, object]:
    return {
        "data_name": group.name,
        "data_status": status,
        "data_bytes": group.total("bytes"),
        "data_cost": group.total("estimated_cost"),
    }


def _name(group: Group) -> Markup:
    """A folded name opens to the names that it stands for."""
    name = tag("bdi.name", [(part, tag("wbr")) for part in segments_of(group.name)])
    sources = dict.fromkeys(member["source"] for member in group.members)
    if len(sources) == 1:
        return name
    members = tag("ul", [tag("li", tag("bdi.name", source)) for source in sources])
    return tag("details", tag("summary", name), members)


def _status(report: View, block: Json) -> Markup:
    link = None
    if reason := block["reason"]:
        number = report.notes.number(block, report.target)
        link = " ", tag("a", f"[{number}]", href=f"#reason-{number}", title=reason["message"])
    return tag(f"span.key.{block['status']}", view.standing(block), link)


def _loops(block: Json, role: str) -> Content:
    own = [x for x in block["loops"] if x["role"] == role]
    if not own:
        return "1" if block["loops"] and role != "batch" else ""
    names = own[0]["name"] if len(own) == 1 else " ".join(f"{x['name']}={x['extent']}" for x in own)
    return tag("span", str(view.extent(block, role)), " ", tag("small.quiet", names))


def _filled(block: Json) -> Content:
    grown = view.padded_loops(block)
    return tag("abbr", view.filled(block), title=listed(grown)) if grown else view.filled(block)
