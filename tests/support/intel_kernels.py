"""Build and emulate single kernels for Intel's chips."""

import re
from dataclasses import replace

import numpy as np
from support import simt_kernels

from tensorize.compiler import passes
from tensorize.emulate.simt.opencl import OpenClProgram
from tensorize.emulate.simt.opencl.translate import USUAL_EXTENSIONS
from tensorize.frontend.load import load_workload
from tensorize.graph.policy import Policy
from tensorize.intrin.intel import records as intel
from tensorize.support import host
from tensorize.targets.intel import tools
from tensorize.targets.intel.assemble import assemble
from tensorize.targets.intel.source import lower, opencl_source
from tensorize.targets.parse import parse_target

LOOPS = ("direct", "pipeline", "producers")
# Intel's compiler exists for no other processor.
HAS_COMPILER = host.architecture() == "x86_64"


def dpas(chip, a, b=None):
    features = parse_target(chip).chip.features
    return next(
        x
        for x in intel.INSTRUCTIONS
        if x.needs <= features and (x.a.dtype, x.b.dtype) == (a, b or a)
    )


def contraction(chip, workload, precision="keep", **options):
    """The first kernel with a mapping."""
    loaded = load_workload(workload, **options)
    program = passes.prepare(loaded, parse_target(chip), Policy(precision, (), None))
    return next(kernel for kernel in program.kernels if kernel.mapping)


def generate(kernel, chip, loop=None, **choices):
    """The code for the default configuration, or for one loop's, changed by `choices`."""
    target = parse_target(chip)
    space = target.space(kernel)
    config = space.normalise({**(space.default_of(loop) if loop else space.default), **choices})
    assert config is not None, (loop, choices)
    return target.generate(kernel, config)


def source_of(codes):
    return opencl_source([lower(f"k{i}", code.function) for i, code in enumerate(codes)])


def compiled(source, chip):
    """For each kernel, its disassembly and what it uses."""
    architecture, ocloc = parse_target(chip).architecture, tools.ocloc()
    binary = assemble(source, architecture, ocloc, tools.disassembler(ocloc))
    parts = re.split(rf"^({'|'.join(binary.usage)}):$", binary.disassembly, flags=re.M)
    return {x: (text, binary.usage[x]) for x, text in zip(parts[1::2], parts[2::2], strict=True)}


class Emulated(simt_kernels.Emulated):
    def __init__(self, codes, chip, edit=lambda source: source, extensions=USUAL_EXTENSIONS):
        self.codes = list(codes)
        kernels = [lower(f"k{i}", code.function) for i, code in enumerate(self.codes)]
        self.functions = [replace(kernel, shared_bytes=0) for kernel in kernels]
        self.source = edit(opencl_source(kernels))
        self.program = OpenClProgram(self.source, chip, extensions)


def assert_exact(cases, chip, **options):
    """Each case is a product and its choices. Returns the source."""
    codes = [generate(product.kernel, chip, **choices) for product, choices in cases]
    emulated = Emulated(codes, chip, **options)
    for number, (product, choices) in enumerate(cases):
        result, counts = emulated.run(number, product.kernel, product.inputs)
        np.testing.assert_array_equal(result, product.expected, f"{product.label} {choices}")
        instruction = product.kernel.mapping.instruction
        assert set(counts.executed) == ({instruction.name} if instruction else set())
    return emulated.source
