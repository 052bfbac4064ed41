"""A family of GPUs, from what is its vendor's own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorize.emulate.simt.compiler import find_compiler
from tensorize.targets.family import Diagnosis, Evidence, Family, Finding, look
from tensorize.targets.simt.chips import Catalog, Record
from tensorize.targets.target import Target


def gpu_family(
    chips: Catalog[Record],
    target: Callable[[Record], Target],
    tvm_kind: str,
    tvm_keys: Sequence[str],
    examine: Callable[[], Diagnosis],
    install: Callable[[], list[str]],
) -> Family:
    """`tvm_keys` are where a TVM target of that kind may name its chip."""

    def by_name(chip: str) -> Target | None:
        return target(chips.find(chip)) if chip in chips else None

    def from_tvm(description: Mapping[str, Any]) -> Target:
        names = [str(description.get(key, "")) for key in tvm_keys]
        return target(chips.find(next((x for x in names if x in chips), names[0])))

    names = [x.name for x in chips.architectures]
    return Family(names, by_name, tvm_kind, from_tvm, examine, install)


def diagnosis(
    family: str, tools: Sequence[Finding], gpus: Callable[[], str], builds_source: bool = False
) -> Diagnosis:
    """With `builds_source`, an artifact can do without the tools for compiling."""
    emulator = look("emulator", "running without a GPU", _emulator)
    driver = look("driver", "running and timing on a GPU", gpus)
    compiles = all(tool.found for tool in tools if tool.needed_for == "compiling")
    evidence: Evidence = "compiled" if compiles else "none"
    if compiles or builds_source:
        evidence = "hardware" if driver.found else "emulated" if emulator.found else evidence
    return Diagnosis(family, evidence, (*tools, emulator, driver))


def _emulator() -> str:
    compiler = find_compiler()
    return f"g++ {compiler.version} at {compiler.path}"
