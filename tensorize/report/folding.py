"""Fold repeated layers into one line, under a name like `layer.{0..5}/{query,key,value}`."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

Json = Mapping[str, Any]

_NUMBER = re.compile(r"([0-9]{1,12})")
# A dot that is no part of `{0..5}`.
_SEPARATOR = re.compile(r"(/|(?<!\.)\.(?!\.))")
_MOST_WORDS, _MOST_SEGMENTS = 4, 64


class Group(NamedTuple):
    name: str
    members: list[Json]

    def total(self, key: str) -> Any:
        return sum(member[key] or 0 for member in self.members)

    @property
    def first(self) -> Json:
        return self.members[0]


def fold(items: Iterable[Json], facts: Callable[[Json], Hashable]) -> list[Group]:
    """Join items with the same facts, whose `source` differs in its numbers and in one word."""
    alike: dict[Hashable, dict[Hashable, list[Json]]] = defaultdict(lambda: defaultdict(list))
    for item in items:
        alike[facts(item)][tuple(_NUMBER.split(item["source"])[::2])].append(item)
    groups = []
    for by_pattern in alike.values():
        exact = []
        for members in by_pattern.values():
            name, is_exact = _with_ranges([member["source"] for member in members])
            if is_exact:
                exact.append(Group(name, members))
            else:
                groups.append(Group(f"{name} (x{len(members)})", members))
        groups += _with_words(exact)
    return groups


def segments_of(name: str) -> list[str]:
    """The name, cut after each slash and dot."""
    parts = _SEPARATOR.split(name)
    return ["".join(parts[at : at + 2]) for at in range(0, len(parts), 2)]


def _with_ranges(names: Sequence[str]) -> tuple[str, bool]:
    """The name, and whether its braces stand for just these names."""
    columns = [list(dict.fromkeys(x)) for x in zip(*map(_NUMBER.split, names), strict=True)]
    name = "".join(values[0] if len(values) == 1 else _braces(values) for values in columns)
    is_product = math.prod(map(len, columns)) == len(set(names)) == len(names)
    return name, is_product and ",...," not in name


def _braces(values: list[str]) -> str:
    values = sorted(values, key=int)
    if len(values) > 2 and int(values[-1]) - int(values[0]) == len(values) - 1:
        return f"{{{values[0]}..{values[-1]}}}"
    return f"{{{','.join(values if len(values) < 5 else [*values[:2], '...', values[-1]])}}}"


def _with_words(groups: list[Group]) -> list[Group]:
    kin: dict[tuple[str, str], dict[str, Group]] = defaultdict(dict)
    for group in groups:
        parts = _SEPARATOR.split(group.name)
        for at in range(0, len(parts), 2) if 1 < len(parts) < 2 * _MOST_SEGMENTS else ():
            if parts[at] and "{" not in parts[at]:
                kin["".join(parts[:at]), "".join(parts[at + 1 :])][parts[at]] = group
    joined: list[Group] = []
    taken: set[int] = set()
    for (before, after), by_word in sorted(kin.items(), key=lambda pair: -len(pair[1])):
        free = {word: group for word, group in by_word.items() if id(group) not in taken}
        if 1 < len(free) <= _MOST_WORDS:
            members = [member for group in free.values() for member in group.members]
            joined.append(Group(f"{before}{{{','.join(free)}}}{after}", members))
            taken.update(map(id, free.values()))
    return joined + [group for group in groups if id(group) not in taken]
