"""A single kernel as an object file and a C header, for a runtime that has no TVM."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorize.emulate import qemu_tools
from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.steps import Place, Step
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.integers import NO_FAULT
from tensorize.support.scratch import scratch_folder

SYMBOL, HEADER, OBJECT = "tensorize_kernel", "kernel.h", "kernel.o"
SUPPORT = Path(__file__).with_suffix(".c")
# Linux's bit for each feature.
CAPABILITIES = {
    "neon": ("AT_HWCAP", 1),
    "dotprod": ("AT_HWCAP", 20),
    "i8mm": ("AT_HWCAP2", 13),
    "bf16": ("AT_HWCAP2", 14),
    "sme": ("AT_HWCAP2", 23),
    "sme-f64f64": ("AT_HWCAP2", 25),
    "sme2": ("AT_HWCAP2", 37),
}
# Types that C lacks travel as their bits.
C_TYPES = {"float32": "float", "float64": "double", "float16": "uint16_t", "bfloat16": "uint16_t"}
C_TYPES |= {f"{sign}int{n}": f"{sign}int{n}_t" for sign in ("", "u") for n in (8, 16, 32, 64)}
HEADER_TEXT = """\
/* A kernel for {target}, in {object}. Link with the C library and -lm. */
#ifndef TENSORIZE_KERNEL_H
#define TENSORIZE_KERNEL_H
#include <stdint.h>
#ifdef __cplusplus
extern "C" {{
#endif

enum {{
  TENSORIZE_OK = 0,
  TENSORIZE_UNSUPPORTED = 1, /* the processor lacks one of: {features} */
  TENSORIZE_NO_MEMORY = 2,
  TENSORIZE_BAD_VALUE = 3 /* an input holds an index that is out of range, or a divisor of zero */
}};

/* Each tensor is dense and row-major, and no output overlaps another tensor:
{tensors}
 * It runs on the calling thread, and any number of threads may call it at once. */
{declaration};

#ifdef __cplusplus
}}
#endif
#endif
"""


def is_single(steps: Sequence[Step]) -> bool:
    """One contraction, with whatever loops prepare and finish it; or one step of any kind."""
    return len(steps) == 1 or sum(step.kernel.startswith("contraction") for step in steps) == 1


def files(objects: Mapping[str, bytes], artifact: Artifact) -> dict[str, bytes]:
    if artifact.plan.variation or artifact.plan.state_bytes:  # a micro-kernel has neither
        return dict(objects)
    compiler, header = qemu_tools.compiler(), _header(artifact.plan).encode()
    sources = {HEADER: header, "entry.c": _source(artifact.plan).encode(), **objects}
    with scratch_folder() as folder:
        for file, content in sources.items():
            (folder / file).write_bytes(content)
        artifact.weights.tofile(folder / "weights.bin")
        join = ["-r", "-nostdlib", "-Wl,--force-group-allocation"]
        compiler.run("-O2", "-fPIC", *join, "entry.c", *objects, "-o", OBJECT, cwd=folder)
        # So that a program can hold several kernels, and TVM as well.
        objcopy = compiler.run("-print-prog-name=objcopy")
        compiler.run_tool(objcopy, f"--keep-global-symbol={SYMBOL}", OBJECT, cwd=folder)
        return {HEADER: header, OBJECT: (folder / OBJECT).read_bytes()}


def _tensors(plan: Plan) -> dict[tuple[str, int], tuple[str, TensorSpec]]:
    """The name in C and the description of each, by region and number."""
    tensors: dict[tuple[str, int], tuple[str, TensorSpec]] = {}
    for region, specs in (("input", plan.inputs), ("output", plan.outputs)):
        for at, spec in enumerate(specs):
            name = f"{region}_{re.sub(r'[^A-Za-z0-9_]', '_', spec.name)}"
            while name in (taken for taken, _ in tensors.values()):
                name += "_"
            tensors[region, at] = name, spec
    return tensors


def _checked(plan: Plan) -> list[str]:
    """What only an outside instruction needs has no bit that is known here."""
    return [feature for feature in plan.facts["features"] if feature in CAPABILITIES]


def _declaration(plan: Plan) -> str:
    parameters = (
        f"{'const ' * (region == 'input')}{C_TYPES.get(spec.dtype, 'uint8_t')} *{name}"
        for (region, _), (name, spec) in _tensors(plan).items()
    )
    return f"int {SYMBOL}({', '.join(parameters)})"


def _header(plan: Plan) -> str:
    lines = (f" *   {name}: {x.dtype}{list(x.shape)}" for name, x in _tensors(plan).values())
    return HEADER_TEXT.format(
        target=plan.target,
        object=OBJECT,
        features=", ".join(_checked(plan)),
        tensors="\n".join(lines),
        declaration=_declaration(plan),
    )


def _source(plan: Plan) -> str:
    tensors = _tensors(plan)

    def address(place: Place) -> str:
        if (place.region, place.at) in tensors:
            return f"(void *){tensors[place.region, place.at][0]}"
        return f"(void *)({place.region} + {place.at})"

    lines = [SUPPORT.read_text(), f'#include "{HEADER}"']
    lines += [f"int {step.kernel}(void **);" for step in plan.steps]
    lines.append(_declaration(plan) + " {")
    for word, bit in (CAPABILITIES[feature] for feature in _checked(plan)):
        lines.append(f"  if (!(getauxval({word}) >> {bit} & 1)) return TENSORIZE_UNSUPPORTED;")
    lines.append(f"  char *arena = allocate(0, 0, {plan.arena_bytes}, 0, 0);")
    lines.append("  int status = arena ? TENSORIZE_OK : TENSORIZE_NO_MEMORY;")
    for step in plan.steps:
        call = f"{step.kernel}((void *[]){{{', '.join(map(address, step.arguments))}}})"
        lines.append(f"  if (!status && {call}) status = TENSORIZE_NO_MEMORY;")
    for guard in plan.guards:
        is_fault = f"*(int64_t *)(arena + {guard.offset}) != {NO_FAULT + 1} - 1"
        lines.append(f"  if (!status && {is_fault}) status = TENSORIZE_BAD_VALUE;")
    return "\n".join([*lines, "  free(arena);", "  return status;", "}", ""])
