"""A page's sections that a driver's log fills, between markers with the driver's name."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from tensorize.support.errors import TensorizeError


def markers(name: str) -> tuple[str, str]:
    return f"<!-- {name}: begin -->\n", f"<!-- {name}: end -->\n"


def check_markers(page: Path, name: str) -> None:
    (begin, end), text = markers(name), page.read_text() if page.is_file() else ""
    if text.count(begin) != 1 or end not in text.partition(begin)[2]:
        raise TensorizeError(
            f"{page} has no place for the tables. Add the lines {begin.strip()} and {end.strip()}."
        )


def with_section(text: str, name: str, paragraphs: Iterable[str]) -> str:
    begin, end = markers(name)
    before, _, rest = text.partition(begin)
    return before + begin + "\n\n".join(paragraphs) + "\n" + end + rest.partition(end)[2]


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])
