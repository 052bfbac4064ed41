"""What the terminal and the page both say of a report. Both start from its JSON."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from tensorize.report.folding import Group, Json, fold
from tensorize.report.text import amount, counted, listed, percent

_PLAIN = "plain loops"
ROLES = ("batch", "m", "n", "k")
# A smaller share is not worth a line in the verdict.
_NOTABLE_WORK, _NOTABLE_COST, _WEIGHTS_DOMINATE = 0.01, 0.05, 1 / 3


class Note(NamedTuple):
    code: str
    message: str
    fix: str | None


class Notes:
    """The reasons, numbered as they are first met. Targets share those that differ in no more."""

    def __init__(self, targets: Sequence[Json]) -> None:
        self.numbers: dict[Note, int] = {}
        self._are_shared = len(targets) > 1

    def mark(self, block: Json, target: Json) -> str:
        return f"[{self.number(block, target)}]"

    def number(self, block: Json, target: Json) -> int:
        code, message, fix = (block["reason"][key] for key in Note._fields)
        if self._are_shared:
            message = message.replace(f" {target['target']}", " the target")
        return self.numbers.setdefault(Note(code, message, fix), len(self.numbers) + 1)


class View:
    """One target's report."""

    def __init__(self, target: Json, notes: Notes) -> None:
        self.target, self.notes = target, notes
        self.blocks = by_work(fold(target["blocks"], block_facts))
        others = fold(_by_source(target["other_operators"]), lambda x: (x["kind"], x["bytes"]))
        self.others = sorted(others, key=lambda group: -group.total("bytes"))

    @cached_property
    def bytes(self) -> int:
        return sum(group.total("bytes") for group in self.blocks + self.others)

    def share(self, group: Group) -> str:
        return percent(group.total("macs") / self.target["macs"]) if self.target["macs"] else "-"

    def cost(self, *groups: Group) -> str:
        return percent(sum(group.total("estimated_cost") for group in groups), 0)

    def weight(self, group: Group) -> float:
        """A block earns its line by its work or by its cost."""
        return max(group.total("macs") / (self.target["macs"] or 1), group.total("estimated_cost"))

    def status(self, block: Json) -> str:
        return f"{standing(block)} {self.notes.mark(block, self.target)}" if block["reason"] else ""

    def verdict(self) -> str:
        """Where the work will run, the largest share first."""
        target, name = self.target, self.target["target"]
        if not target["macs"]:
            return f"There are no multiply-accumulates to map on {name}."
        if not target["unit"]:
            return f"There is no instruction for {name}, so all code is plain loops."

        def run(unit: str | None, owner: str) -> str:
            verb = "map to" if unit == target["unit"] else "run on"
            return f"{verb} {owner} {unit} unit" if unit else f"run as {_PLAIN}"

        (unit, share), *others = shares_by_unit(target)
        first = f"{percent(share)} of {amount(target['macs'])} multiply-accumulates"
        sentences = [f"{first} {run(unit, 'the')} {'of' if unit else 'on'} {name}."]
        sentences += [f"{percent(share)} {run(unit, 'its')}." for unit, share in others if unit]
        return " ".join(sentences)

    def findings(self) -> list[str]:
        """What is worth most: flags first, then what only a change to the model can do."""
        for group in self.blocks:  # the reasons are numbered by the size of their work
            self.status(group.first)
        return [*self._changes(), *self._left_over(), *self._padding(), *self._weights()]

    def costs(self) -> dict[str, list[Group]]:
        """Where the cost lies: in contractions, by what bounds them, and in other operators."""
        bounds = ("arithmetic", "memory")
        return {
            bound: [x for x in self.blocks if x.first["estimated_bound"] == bound]
            for bound in bounds
        } | {"other": self.others}

    def balance(self) -> str | None:
        places = {
            "arithmetic": "contractions bound by arithmetic",
            "memory": "contractions bound by memory",
            "other": "other operators",
        }
        parts = [f"{self.cost(*x)} in {places[key]}" for key, x in self.costs().items() if x]
        if len(parts) < 2:
            return None
        return f"Estimated cost: {', '.join(parts)}."

    def _changes(self) -> Iterator[str]:
        by_coverage: dict[float, list[str]] = {}
        for change in self.target["changes"]:
            by_coverage.setdefault(change["coverage"], []).append(change["fix"])
        for at, (coverage, (fix, *equals)) in enumerate(list(by_coverage.items())[:3]):
            flag = f"{fix.rpartition(' ')[0]} "
            values = [x.removeprefix(flag) for x in equals if x.startswith(flag)]
            also = f" (or {listed(values, 'or')})" if values else ""
            goal = f"reach {percent(coverage)}"
            if shares_by_unit(self.target)[0][0] != self.target["unit"]:
                goal = f"put {percent(coverage)} on the {self.target['unit']} unit"
            yield f"{'Or add' if at else 'Add'} {fix}{also} to {goal}."

    def _left_over(self) -> Iterator[str]:
        stuck, forgiven = Counter[str](), Counter[str]()
        for group in self.blocks:
            block = group.first
            if block["status"] == "unprofitable":
                forgiven[self.notes.mark(block, self.target)] += group.total("macs")
            elif standing(block) == "unmatched" and not (block["reason"] or {}).get("fix"):
                stuck[self.notes.mark(block, self.target)] += group.total("macs")
        for macs, words in (stuck, "No further flag helps {}"), (forgiven, "{} would not gain"):
            if macs.total() > _NOTABLE_WORK * self.target["macs"]:
                share = percent(macs.total() / self.target["macs"])
                yield f"{words.format(share)}: see {listed([x for x, _ in macs.most_common(3)])}."

    def _padding(self) -> Iterator[str]:
        """Where memory is the bound, padding is free."""

        def wasted(group: Group) -> float:
            return float(group.total("estimated_cost") * (1 - (group.first["utilization"] or 1)))

        groups = self.costs()["arithmetic"]
        if (waste := sum(map(wasted, groups))) >= _NOTABLE_COST:
            worst = max(groups, key=wasted)
            where = "in" if wasted(worst) == waste else "above all in"
            cause = f", where {listed(grown)}" if (grown := padded_loops(worst.first)) else ""
            share = percent(waste, 0)
            yield f"Padding is an estimated {share} of the cost, {where} {worst.name}{cause}."

    def _weights(self) -> Iterator[str]:
        blocks = [block for group in self.costs()["memory"] for block in group.members]
        share = sum(x["estimated_cost"] * x["weight_bytes"] / (x["bytes"] or 1) for x in blocks)
        if share >= _WEIGHTS_DOMINATE:
            yield (
                f"Reading weights is an estimated {percent(share, 0)} of the cost: "
                "a larger batch would share it."
            )


def shares_by_unit(target: Json) -> list[tuple[str | None, float]]:
    """The largest first. None stands for plain loops."""
    macs = Counter[str | None]()
    for block in target["blocks"]:
        macs[block["unit"]] += block["macs"]
    return [(unit, n / target["macs"]) for unit, n in macs.most_common() if n]


def main_share(target: Json) -> tuple[str, str | None]:
    """The largest share, and its unit."""
    unit, share = next(iter(shares_by_unit(target)), (None, 0))
    return percent(share) if share else "-", unit


def standing(block: Json) -> str:
    """Its status. One that has an instruction of a weaker unit is no failure, so name the unit."""
    is_weaker = block["status"] == "unmatched" and block["unit"]
    return f"on the {block['unit']} unit" if is_weaker else str(block["status"])


def _by_source(kernels: Sequence[Json]) -> Iterator[Json]:
    """One operator of the user's may take several kernels."""
    by_source: dict[str, list[Json]] = {}
    for kernel in kernels:
        by_source.setdefault(kernel["source"], []).append(kernel)
    for source, own in by_source.items():
        sums = {key: Group(source, own).total(key) for key in ("bytes", "estimated_cost")}
        yield {"source": source, "kind": ", ".join(dict.fromkeys(x["kind"] for x in own)), **sums}


def block_facts(block: Json) -> str:
    keys = "loops", "macs", "instruction", "reason", "estimated_bound"
    return repr([treatment(block), *(block[key] for key in keys)])


def treatment(block: Json) -> str | None:
    marks = block["rewrite"], block.get("fused_with") and "fused attention"
    return ", ".join(filter(None, marks)) or None


def by_work(groups: Sequence[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: -group.total("macs"))


def extent(block: Json, role: str) -> int:
    return math.prod(loop["extent"] for loop in block["loops"] if loop["role"] == role)


def loops(block: Json, role: str) -> str:
    """`y*x=3136`: the loops that are fused to one axis of the instruction."""
    names = "*".join(loop["name"] for loop in block["loops"] if loop["role"] == role)
    return f"{names}={extent(block, role)}" if names else "1" if block["loops"] else ""


def padded_loops(block: Json) -> list[str]:
    return [
        f"{role}={extent(block, role)} becomes {padded}"
        for role, padded in (block["padded"] or {}).items()
        if padded != extent(block, role)
    ]


def runs_on(block: Json) -> str:
    return block["instruction"] or _PLAIN


def on(code: str) -> str:
    return f"{'as' if code == _PLAIN else 'on'} {code}"


def main_instruction(target: Json) -> str:
    macs = Counter[str]()
    for block in target["blocks"]:
        macs[runs_on(block)] += block["macs"]
    return max(macs, key=macs.__getitem__, default="")


def filled(block: Json) -> str:
    return percent(block["utilization"], 0) if block["utilization"] else ""


def side_by_side(targets: Sequence[Json]) -> list[Group]:
    """The first target's blocks, each with `on`: the same block on every target, or None."""

    def keyed(target: Json) -> dict[tuple[str, int], Json]:
        seen: Counter[str] = Counter()
        found = {}
        for block in target["blocks"]:
            seen[block["source"]] += 1
            found[block["source"], seen[block["source"]]] = block
        return found

    tables = [keyed(target) for target in targets]
    every = {key: block for table in reversed(tables) for key, block in table.items()}
    rows = [{**block, "on": [table.get(key) for table in tables]} for key, block in every.items()]
    return by_work(fold(rows, lambda row: tuple(x and block_facts(x) for x in row["on"])))


def causes(target: Json) -> list[Group]:
    """The nodes that `compile` would refuse on their own account, joined by their reasons."""
    alike: dict[tuple[str, str], list[Json]] = {}
    for node in (x for x in target["not_imported"] if not x["cause"]):
        alike.setdefault((node["operator"], node["reason"]), []).append(node)
    groups = []
    for nodes in alike.values():
        folded, *others = fold(nodes, lambda _: None)
        name = f"{nodes[0]['source']} and {len(nodes) - 1:,} more" if others else folded.name
        operator = nodes[0]["operator"]
        groups.append(Group(f"{name} ({operator})" if operator else name, nodes))
    return groups


def refused(targets: Sequence[Json]) -> list[Json]:
    """One target for each distinct refusal. Most hold for all, and the others name theirs."""
    return list({repr(x["not_imported"]): x for x in targets if x["not_imported"]}.values())


def import_warning(target: Json) -> str:
    return f"`compile` would refuse this model, for {counted(len(causes(target)), 'cause')}:"


def unreached(target: Json) -> str:
    count = sum(bool(x["cause"]) for x in target["not_imported"])
    lost = f"{counted(count, 'further node')} cannot be reached. " if count else ""
    return f"{lost}The figures below are for the rest."


def estimate_note(targets: Sequence[Json]) -> str | None:
    products = list(dict.fromkeys(x["estimated_for"] for x in targets))
    if not any(x["blocks"] or x["other_operators"] for x in targets):
        return None
    return (
        f"* Estimated from the peak rates of {listed(products)}, not measured. A kernel costs "
        "its arithmetic or its memory traffic, whichever takes longer."
    )


def assumptions(target: Json) -> str | None:
    sizes = ", ".join(f"{name}={size}" for name, size in target["assumed"].items())
    return f"These figures assume {sizes}. Set other sizes with --shape." if sizes else None
