"""The commands that take no workload: `intrin` and `doctor`."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tensorize.cli.flags import Json
from tensorize.cli.output import Result, text_width
from tensorize.report.text import table, wrap
from tensorize.support.errors import TensorizeError

if TYPE_CHECKING:
    from tensorize.intrin.instruction import Instruction

Name = Annotated[str | None, Argument(metavar="[NAME]", help="An instruction or a family.")]
OnlyTarget = Annotated[
    str | None, Option("--target", metavar="TARGET", help="Only this target's instructions.")
]


def intrin_list(name: Name = None, target: OnlyTarget = None, json: Json = False) -> Result:
    """List the instructions."""
    selected = _select(name, target)
    names = list(dict.fromkeys(key for x in selected for key in x.operands))

    def row(x: "Instruction") -> tuple[str, ...]:
        types = (x.operands[key].dtype if key in x.operands else "" for key in names)
        return x.name, x.unit, "x".join(map(str, x.shape)), *types

    lines = table([("name", "unit", "m x n x k", *names), *map(row, selected)])
    return Result({"instructions": list(map(_describe, selected))}, "\n".join(lines))


def intrin_show(
    name: Annotated[str, Argument(metavar="NAME", help="An instruction or a family.")],
    target: OnlyTarget = None,
    json: Json = False,
) -> Result:
    """Show all that is known of an instruction."""
    records, sections = [], []
    for instruction in _select(name, target):
        operands = {key: repr(operand) for key, operand in instruction.operands.items()}
        details = {
            "needs": sorted(instruction.needs),
            "operands": operands,
            "disassembly": instruction.disassembly,
            "source": instruction.source,
        }
        records.append(_describe(instruction) | details)
        facts = {
            "family": instruction.family,
            "unit": instruction.unit,
            "computes": _formula(instruction),
            **{key.upper(): text for key, text in operands.items()},
            "needs": ", ".join(sorted(instruction.needs)),
            "disassembly": instruction.disassembly,
            "source": instruction.source,
        }
        lines = (wrap(x, text_width(), f"  {key:12} ", " " * 15) for key, x in facts.items())
        sections.append("\n".join([instruction.name, *lines]))
    return Result({"instructions": records}, "\n\n".join(sections))


def intrin_verify(name: Name = None, target: OnlyTarget = None, json: Json = False) -> Result:
    """Build and run kernels on each instruction, and check every element."""
    from tensorize.measure.instructions import verify_instruction
    from tensorize.targets.parse import parse_target

    checks = []
    for record in _select(name, target):
        checks.append(verify_instruction(record, None if target is None else parse_target(target)))
        print(f"Checked {record.name}", file=sys.stderr)
    if not checks:
        raise TensorizeError(f"{target} has no instruction to verify. Leave out --target.")
    rows = [(x.name, "ok" if x.ok else "FAILED", x.evidence, x.target) for x in checks]
    lines = table([("name", "result", "evidence", "target"), *rows])
    for check in checks:
        if check.detail:
            lines += ["", wrap(f"{check.name}: {check.detail}", text_width(), rest="  ")]
    data = {"ok": all(x.ok for x in checks), "instructions": list(map(asdict, checks))}
    return Result(data, "\n".join(lines), int(not data["ok"]))


def doctor(
    install: Annotated[
        list[str] | None,
        Option(metavar="FAMILY", help="Put the family's missing tools in the cache folder."),
    ] = None,
    json: Json = False,
) -> Result:
    """Show the tools found, and the evidence that they allow."""
    from tensorize.targets.parse import FAMILIES

    installed = []
    for name in install or ():
        if name.lower() not in FAMILIES:
            known = ", ".join(FAMILIES)
            raise TensorizeError(f"There is no target family {name!r}. Choose from: {known}.")
        installed += FAMILIES[name.lower()].install()
    families = [family.examine() for family in FAMILIES.values()]
    sections = [f"Installed {', '.join(installed)}."] if installed else []
    for family in families:
        lines = [f"{family.family}: {_EVIDENCE[family.evidence]}"]
        for tool in family.tools:
            detail = tool.detail if tool.found else f"Needed for {tool.needed_for}. {tool.detail}"
            label = f"  {'found' if tool.found else 'missing':9}{tool.name:11}"
            lines.append(wrap(detail, text_width(), label, " " * len(label)))
        sections.append("\n".join(lines))
    data = {"installed": installed, "families": [asdict(family) for family in families]}
    return Result(data, "\n\n".join(sections))


_EVIDENCE = {
    "hardware": "compiles, and runs on hardware",
    "emulated": "compiles, and runs emulated",
    "compiled": "compiles only",
    "none": "cannot compile",
}


def _select(name: str | None, target: str | None) -> "list[Instruction]":
    from tensorize.intrin import registry

    found = registry.instructions() if name is None else registry.select(name)
    if target is None:
        return found
    from tensorize.targets.parse import parse_target

    chip = parse_target(target).chip
    found = [instruction for instruction in found if instruction.needs <= chip.features]
    if name is not None and not found:
        raise TensorizeError(
            f"{chip.name} does not have {name}. "
            f"`tensorize intrin list --target {target}` names what it has."
        )
    return found


def _describe(instruction: "Instruction") -> dict[str, Any]:
    further = {key: operand.dtype for key, operand in instruction.further.items()}
    return {
        "name": instruction.name,
        "family": instruction.family,
        "unit": str(instruction.unit),
        "shape": list(instruction.shape),
        **{key: x.dtype for key, x in instruction.operands.items() if key not in further},
        **({"further": further} if further else {}),
    }


def _formula(instruction: "Instruction") -> str:
    def tile(name: str) -> str:
        extents = [str(n) for n in instruction.extents_of(name).values()]
        return f"{name.upper()}[{','.join(extents[::-1] if name == 'b' else extents)}]"

    factors = [tile(name) for name in instruction.operands if name != "c"]
    term = f"f({', '.join(factors)})" if instruction.term else " * ".join(factors)
    return f"{tile('c')} += {term}"
