"""A `check` report as one offline page. Only its map, tabs and search need the script."""

import base64
import hashlib
import re
from collections.abc import Iterator, Sequence
from importlib import resources

from tensorize.report import page_tables, view
from tensorize.report.folding import Json
from tensorize.report.markup import Content, Markup, tag
from tensorize.report.text import all_visible, counted, size, visible
from tensorize.report.view import Notes, View

_DEFAULT = " --precision keep"
_STATUSES = ("matched", "unprofitable", "unmatched")
_FLAG_OR_MARK = re.compile(r"((?:--(?:precision|instruction) [\w.-]*\w ?)+(?<! )|(?<= )\[\d+\])")


def page(workload: str, targets: Sequence[Json]) -> str:
    workload, targets = visible(workload), all_visible(targets)
    notes = Notes(targets)
    views = [View(target, notes) for target in targets]
    script, style = (
        resources.files(__package__).joinpath(name).read_text("utf-8")
        for name in ("page.js", "page.css")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{workload} · tensorize check"),
        tag("style", Markup(style)),
    )
    several = len(views) > 1
    comparison = page_tables.side_by_side(views) if several else None
    body = tag(
        "body",
        _header(workload, targets[0]),
        map(_refusal, view.refused(targets)),
        tag("nav", _tabs(views), aria_label="Targets") if several else None,
        [tag("section.verdict", _verdict(x), data_panel=at) for at, x in enumerate(views)],
        _controls(),
        [tag("section.work", _work(x), data_panel=at) for at, x in enumerate(views)],
        comparison and tag("section.work", tag("h2", "Contractions"), comparison, data_panel="all"),
        _reasons(notes),
        tag("footer", tag("p", view.estimate_note(targets))),
        tag("script", Markup(script)),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _header(workload: str, target: Json) -> Markup:
    return tag(
        "header",
        tag("p.quiet", f"tensorize check --precision {target['precision']}".removesuffix(_DEFAULT)),
        tag("h1", tag("bdi", workload)),
        (assumed := view.assumptions(target)) and tag("p.quiet", assumed),
    )


def _bar(target: Json) -> Markup:
    def part(status: str) -> Markup:
        macs = sum(block["macs"] for block in target["blocks"] if block["status"] == status)
        return tag(f"span.{status}", style=f"width:{100 * macs / (target['macs'] or 1):.3f}%")

    return tag("span.bar", map(part, _STATUSES), aria_hidden="true")


def _tabs(views: Sequence[View]) -> Iterator[Markup]:
    for at, target in enumerate(x.target for x in views):
        share, unit = view.main_share(target)
        place = f"on the {unit} unit" if unit else "as plain loops"
        yield tag(
            "button",
            tag("span.name", target["target"]),
            tag("span", tag("strong", share), tag("span.quiet", place)),
            _bar(target),
            data_shows=at,
        )
    yield tag("button", tag("span", "Side by side"), data_shows="all")


def _sentence(text: str) -> list[Content]:
    def marked(part: str) -> Markup:
        return tag("a", part, href=f"#reason-{part[1:-1]}") if "[" in part else tag("code", part)

    return [marked(x) if at % 2 else x for at, x in enumerate(_FLAG_OR_MARK.split(text))]


def _verdict(report: View) -> list[Content]:
    findings = [
        tag("li", _sentence(finding))
        for finding in (*report.findings(), report.balance())
        if finding
    ]
    return [tag("h2", report.verdict()), tag("ul", findings) if findings else None]


def _controls() -> Markup:
    measures = {"macs": "multiply-accumulates", "bytes": "memory traffic", "cost": "cost*"}
    choices = [
        tag("label", tag("input", type="radio", name="measure", value=value), text)
        for value, text in measures.items()
    ]
    legend = [tag(f"span.key.{status}", status) for status in (*_STATUSES, "other")]
    hint = "Search names, instructions and statuses"
    return tag(
        "section.controls",
        tag(
            "div.row",
            tag("input", type="search", id="search", placeholder=hint, aria_label=hint),
            tag("output.quiet", id="found"),
        ),
        tag(
            "div",
            tag(
                "div.row",
                tag("div.measures", tag("span.quiet", "Area"), choices),
                tag("div", legend),
            ),
            tag("div", id="map", role="group", aria_label="Map of the work"),
            id="chart",
        ),
        hidden="",
    )


def _work(report: View) -> Iterator[Markup]:
    target = report.target
    if report.blocks:
        yield tag("h2", counted(len(target["blocks"]), "contraction"))
        yield page_tables.blocks(report)
    if report.others:
        moved = size(sum(group.total("bytes") for group in report.others))
        facts = tag("span.quiet", f"after fusion, with {moved} of {size(report.bytes)} of traffic")
        yield tag("h2", counted(len(target["other_operators"]), "other kernel"), " ", facts)
        yield page_tables.others(report)


def _reasons(notes: Notes) -> Markup | None:
    items = [
        tag(
            "li",
            tag("span.quiet", f"[{number}]"),
            tag(
                "p",
                tag("strong", f"{note.code}: "),
                note.message,
                note.fix and [" Fix: ", tag("code", note.fix)],
            ),
            id=f"reason-{number}",
        )
        for note, number in notes.numbers.items()
    ]
    return tag("section", tag("h2", "Reasons"), tag("ul.notes", items)) if items else None


def _refusal(target: Json) -> Markup:
    items = [
        tag("li", tag("p", tag("bdi.name", group.name), ": ", group.first["reason"]))
        for group in view.causes(target)
    ]
    warning, rest = tag("p.warning", view.import_warning(target)), view.unreached(target)
    return tag("section.gaps", warning, tag("ul.notes", items), tag("p.quiet", rest))
