"""A `check` report as text: the verdict, the one thing to do, the blocks, then the reasons."""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Json = Mapping[str, Any]

_NUMBER = re.compile(r"(\d+)")


class _Row(NamedTuple):
    share: str
    source: str
    # Empty for a block that is matched.
    status: str
    loops: tuple[str, ...]
    instruction: str
    filled: str


_HEADINGS = _Row("share", "source", "", ("m", "n", "k"), "instruction", "filled")


def render(targets: Sequence[Json], width: int = 80) -> str:
    """`targets` holds the JSON form of one workload's report for each target."""
    sections = ["\n".join(_target(target, width)) for target in targets]
    if assumed := targets[0]["assumed"]:
        sizes = ", ".join(f"{name}={size}" for name, size in assumed.items())
        sections.append(wrap(f"These figures assume {sizes}. Set other sizes with --shape.", width))
    return "\n\n".join(sections)


def table(rows: Sequence[Sequence[str]], right: Iterable[int] = ()) -> list[str]:
    """Aligned columns, flush left but for those numbered in `right`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = [">" if i in right else "<" for i in range(len(widths))]
    return [
        "  ".join(f"{x:{side}{n}}" for x, side, n in zip(row, sides, widths, strict=True)).rstrip()
        for row in rows
    ]


def wrap(text: str, width: int, first: str = "", rest: str = "") -> str:
    """Flags, names and paths are not broken, so that they can be copied."""
    options: Json = {"break_on_hyphens": False, "break_long_words": False}
    return textwrap.fill(text, width, initial_indent=first, subsequent_indent=rest, **options)


def percent(share: float, decimals: int = 1) -> str:
    """Never 100% for less than all, nor 0% for more than nothing."""
    step = 10**-decimals
    if 0 < 100 * share < step / 2:
        return f"<{step:g}%"
    return f"{100 * share if share == 1 else min(100 * share, 100 - step):.{decimals}f}%"


def _target(target: Json, width: int) -> Iterator[str]:
    yield wrap(_verdict(target), width)
    if advice := _best_fix(target):
        yield wrap(advice, width)
    missing = target["not_imported"]
    if missing:
        nodes = "1 node was" if len(missing) == 1 else f"{len(missing)} nodes were"
        yield wrap(
            f"{nodes} not imported: the model cannot be compiled until that is fixed.", width
        )
    reasons: dict[tuple[str, str, str | None], int] = {}
    rows = [_row(group, target["macs"], reasons) for group in _folded(target["blocks"])]
    if rows:
        yield ""
        yield from _block_table([_HEADINGS, *rows], width)
    if reasons:
        yield ""
    for (code, message, fix), number in reasons.items():
        label = f"[{number}] "
        yield wrap(f"{code}: {message}", width, label, " " * len(label))
        if fix:
            yield f"{' ' * len(label)}Fix: {fix}"
    if missing:
        yield "\nNot imported:"
    for nodes_alike in _groups(
        missing, lambda x: (x["operator"], x["message"].replace(x["source"], ""))
    ):
        node = nodes_alike[0]
        name = _folded_name([x["source"] for x in nodes_alike])
        yield f"  {name} ({node['operator']})"
        yield wrap(node["message"], width, "    ", "    ")


def _verdict(target: Json) -> str:
    if not target["macs"]:
        return f"There are no multiply-accumulates to map on {target['target']}."
    if not target["unit"]:
        return f"There is no instruction for {target['target']}, so all code is plain loops."
    weaker = [
        f" {percent(share)} run on its {unit} unit."
        for unit, share in target["coverage_by_unit"].items()
        if share and unit != target["unit"]
    ]
    return (
        f"{percent(target['coverage'])} of {_amount(target['macs'])} multiply-accumulates map to "
        f"the {target['unit']} unit of {target['target']}.{''.join(weaker)}"
    )


def _best_fix(target: Json) -> str | None:
    gains: Counter[str] = Counter()
    for block in target["blocks"]:
        if block["status"] == "unmatched" and block["macs"] and block["reason"]["fix"]:
            gains[block["reason"]["fix"]] += block["macs"]
    for fix, gain in gains.most_common(1):
        return f"Add {fix} to reach {percent((target['macs_matched'] + gain) / target['macs'])}."
    return None


def _amount(count: int) -> str:
    for scale, suffix in (10**12, "T"), (10**9, "G"), (10**6, "M"):
        if count >= 0.9995 * scale:
            return f"{float(f'{count / scale:.3g}'):,.12g} {suffix}"
    return f"{count:,}"


def _groups(items: Sequence[Json], key: Any) -> list[list[Json]]:
    """Items that are alike, and whose names differ in their numbers at most."""
    groups: dict[Any, list[Json]] = {}
    for item in items:
        groups.setdefault((*_NUMBER.split(item["source"])[::2], key(item)), []).append(item)
    return list(groups.values())


def _folded(blocks: Sequence[Json]) -> list[list[Json]]:
    same = ("loops", "macs", "status", "instruction", "reason")
    groups = _groups(blocks, lambda block: repr([block[key] for key in same]))
    return sorted(groups, key=lambda group: -sum(block["macs"] for block in group))


def _folded_name(names: Sequence[str]) -> str:
    """`layer.{0..5}`, with a count where the braces do not say how many there are."""
    columns = [list(dict.fromkeys(x)) for x in zip(*map(_NUMBER.split, names), strict=True)]
    name = "".join(values[0] if len(values) == 1 else _braces(values) for values in columns)
    is_exact = math.prod(map(len, columns)) == len(names) and ",...," not in name
    return name if is_exact else f"{name} (x{len(names)})"


def _braces(values: list[str]) -> str:
    values = sorted(values, key=int)
    if len(values) > 2 and int(values[-1]) - int(values[0]) == len(values) - 1:
        return f"{{{values[0]}..{values[-1]}}}"
    return f"{{{','.join(values if len(values) < 5 else [*values[:2], '...', values[-1]])}}}"


def _row(group: list[Json], total: int, reasons: dict[Any, int]) -> _Row:
    block, status = group[0], ""
    if reason := block["reason"]:
        key = (reason["code"], reason["message"], reason["fix"])
        status = f"{block['status']} [{reasons.setdefault(key, len(reasons) + 1)}]"
    return _Row(
        share=percent(block["macs"] * len(group) / total) if total else "-",
        source=_folded_name([x["source"] for x in group]),
        status=status,
        loops=tuple(_loops(block, role) for role in "mnk"),
        instruction=block["instruction"] or "",
        filled=percent(block["utilization"], 0) if block["instruction"] and block["macs"] else "",
    )


def _loops(block: Json, role: str) -> str:
    loops = [loop for loop in block["loops"] if loop["role"] == role]
    names = "*".join(loop["name"] for loop in loops if loop["extent"] != 1 or len(loops) == 1)
    return f"{names}={math.prod(loop['extent'] for loop in loops)}" if names else "1"


def _block_table(rows: list[_Row], width: int) -> list[str]:
    """One line for each block if that fits; otherwise its name and status have their own."""
    cells = [
        (x.share, x.source, *x.loops, f"{x.status} {x.instruction}".strip(), x.filled) for x in rows
    ]
    lines = table(cells, right=(0, 6))
    if max(map(len, lines)) <= width:
        return lines
    margin = max(len(x.share) for x in rows)
    indent = " " * (margin + 2)
    details = table([(*x.loops, x.instruction, x.filled) for x in rows], right=(4,))
    if len(indent) + max(map(len, details)) > width:  # keep the extents, and drop the loops' names
        extents = [[loop.rpartition("=")[2] for loop in x.loops] for x in rows]
        brief = [(*n, x.instruction, x.filled) for n, x in zip(extents, rows, strict=True)]
        details = table(brief, right=(4,))
    lines = []
    for row, detail in zip(rows, details, strict=True):
        name = f"{row.share:>{margin}}  {row.source}"
        if len(both := f"{name}  {row.status}".rstrip()) <= width or not row.status:
            lines += [both, indent + detail]
        else:
            lines += [name, indent + row.status, indent + detail]
    return lines
