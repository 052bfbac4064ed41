"""Run AArch64 artifacts at every vector length, and read their code."""

import re
from collections import Counter

import numpy as np

from tensorize.emulate.qemu import QemuExecutor
from tensorize.targets.platforms import VECTOR_BITS

POISON = 0x7B
# From a label to a branch back to it, with no other target between. `.Ltmp` is for debuggers.
LOOP = re.compile(r"^(\.L(?!tmp)\w+):.*\n((?:(?!\.L(?!tmp)\w+:).*\n)*?\s+(b\.|cbnz).*\s\1\n)", re.M)


def run_at(artifact, inputs, bits, guard_before=False, threads=1):
    """The outputs by name. They start as garbage, so that an element left unwritten shows."""
    outputs = {x.name: np.empty(x.shape, x.dtype) for x in artifact.plan.outputs}
    for output in outputs.values():
        output.reshape(-1).view(np.uint8)[:] = POISON
    given = [np.ascontiguousarray(inputs[x.name]) for x in artifact.plan.inputs]
    QemuExecutor(artifact, threads, bits, guard_before).run(given, list(outputs.values()))
    return outputs


def assert_right_at_every_length(artifact, inputs, expected, lengths=VECTOR_BITS):
    """With guard pages after the buffers, and then before them."""
    for bits in lengths:
        for guard_before in (False, True):
            outputs = run_at(artifact, inputs, bits, guard_before)
            for (name, got), wanted in zip(outputs.items(), expected, strict=True):
                np.testing.assert_array_equal(got, wanted, f"{name} at {bits} bits")


def instructions_in(text):
    lines = (line.partition("//")[0].strip() for line in text.splitlines())
    return [" ".join(x.split()) for x in lines if x and x[0] != "." and not x.endswith(":")]


def listing(files):
    return "".join(text.decode() for name, text in files.items() if name.endswith(".s"))


def main_loop(text, pattern):
    """The instructions of the loop with no inner label that has most matches."""
    loops = [instructions_in(found[2]) for found in LOOP.finditer(text)]
    return max(loops, key=lambda loop: sum(bool(re.search(pattern, x)) for x in loop))


def mnemonics(instructions):
    return Counter(x.split()[0] for x in instructions)
