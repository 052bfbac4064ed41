"""The SIMT kernels for AMD chips, built by hand and emulated."""

import numpy as np
from support.amd_layouts import layouts
from support.simt_kernels import Emulated

from tensorize.emulate.simt.rocm import RocmProgram
from tensorize.intrin.amd.records import INSTRUCTIONS
from tensorize.targets.parse import parse_target
from tensorize.targets.rocm.source import llvm_source, lower

CHIPS = ["gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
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


def with_layouts(chip):
    return [(record, layouts(chip, record.emit.intrinsic)) for record in instructions_of(chip)]
