"""The SIMT kernels for AMD chips, built by hand and emulated."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support.simt_kernels import Emulated

from tensorize.emulate.simt.rocm import RocmProgram
from tensorize.intrin.amd.records import INSTRUCTIONS
from tensorize.targets.parse import parse_target
from tensorize.targets.rocm.source import llvm_source, lower

CHIPS = ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
# The calculator has no gfx950.
GENERATIONS = {"gfx908": "cdna1", "gfx90a": "cdna2", "gfx942": "cdna3"}
GENERATIONS |= {"gfx1100": "rdna3", "gfx1201": "rdna4"}
BY_NAME = {record.name: record for record in INSTRUCTIONS}
MFMA, RDNA3 = BY_NAME["mfma.m16n16k16.f16.f32"], BY_NAME["rdna3-wmma.m16n16k16.f16.f32"]


def first_on(chip):
    """The instructions that no earlier chip has."""
    earlier = {x for other in CHIPS[: CHIPS.index(chip)] for x in instructions_of(other)}
    return [record for record in instructions_of(chip) if record not in earlier]


def instructions_of(chip):
    return parse_target(chip).chip.instructions


def generate(product, chip, **choices):
    """The code for the default configuration, changed by `choices`."""
    target = parse_target(chip)
    space = target.space(product.kernel)
    is_whole = choices.keys() == space.knobs.keys()
    config = space.normalise(choices if is_whole else {**space.default, **choices})
    assert config is not None, choices
    return target.generate(product.kernel, config)


class EmulatedRocm(Emulated):
    def __init__(self, codes, chip, edit=lambda source: source):
        self.codes, facts = list(codes), parse_target(chip).architecture
        self.functions = [lower(f"k{i}", x.function, facts) for i, x in enumerate(self.codes)]
        self.source = edit(llvm_source(self.functions, facts))
        self.program = RocmProgram(self.source, chip)


def assert_exact(cases, chip, edit=lambda source: source):
    """Each case is a product and its choices. Returns the emulator's counts for each."""
    codes = [generate(product, chip, **choices) for product, choices in cases]
    emulated, every = EmulatedRocm(codes, chip, edit), []
    for number, (product, choices) in enumerate(cases):
        result, counts = emulated.run(number, product.kernel, product.inputs)
        np.testing.assert_array_equal(result, product.expected, f"{product.label} {choices}")
        every.append(counts)
    return every


def published(chip):
    """Each instruction of the chip, with its layouts from AMD's Matrix Instruction Calculator."""
    path = Path(__file__).parents[3] / "shared/data/layouts" / f"{GENERATIONS[chip]}.json"
    if not path.exists():
        pytest.skip("AMD's published layouts are not beside this checkout")
    tables = json.loads(path.read_text())
    for record in instructions_of(chip):
        (table,) = (x for name, x in tables.items() if re.fullmatch(record.disassembly, f"{name} "))
        yield record, table
