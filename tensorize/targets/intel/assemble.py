"""Run Intel's offline compiler. It is slow, so what it makes is kept in the cache folder."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from tensorize.support import host
from tensorize.support.cache import cached
from tensorize.support.errors import MissingToolError, TensorizeError
from tensorize.targets.intel import tools, zebin
from tensorize.targets.intel.block_loads import EXTENSION_2D
from tensorize.targets.intel.chips import Architecture
from tensorize.targets.simt.lowering import Unit

OPTIONS = "-cl-std=CL1.2 -cl-fp32-correctly-rounded-divide-sqrt"
# Those that the source asks about, which older compilers lack. Chips with 16 lanes have both.
NEWER_EXTENSIONS = (EXTENSION_2D, "cl_intel_subgroup_matrix_multiply_accumulate_tf32")
UNKNOWN_CHIP = re.compile(r"Cannot get HW Info|Could not determine device|Unknown device", re.I)


class _UnknownChip(MissingToolError):
    pass


@dataclass(frozen=True)
class Support:
    # None where the driver must build the source, and then the reason.
    compiler: tools.Ocloc | None
    why_not: str
    # The newer extensions that the source is built with. A driver is taken to be recent.
    extensions: tuple[str, ...]


def offline_support(chip: Architecture) -> Support:
    of_a_driver = NEWER_EXTENSIONS if chip.has_block_loads_2d else ()
    if not tools.exists_here():
        why = f"Intel's offline compiler does not exist for {host.architecture()}"
        return Support(None, why, of_a_driver)
    ocloc = tools.ocloc()
    question = "__kernel void any() {}\n" + "".join(
        f"#ifdef {name}\n__kernel void has_{name}() {{}}\n#endif\n" for name in NEWER_EXTENSIONS
    )
    try:
        kernels = assemble(question, chip, ocloc).usage
    except _UnknownChip:
        return Support(None, f"ocloc {ocloc.version_text} is too old for {chip.name}", of_a_driver)
    return Support(ocloc, "", tuple(x for x in NEWER_EXTENSIONS if f"has_{x}" in kernels))


def assemble(source: str, chip: Architecture, ocloc: tools.Ocloc, iga: Path | None = None) -> Unit:
    """`iga` is the disassembler's library."""

    def build(folder: Path) -> None:
        (folder / "unit.cl").write_text(source)
        _run(ocloc, chip, folder)
        # On a full disk it cuts its binary short and reports success. This fails then.
        (folder / "room").write_bytes(bytes(4096))
        if (folder / "unit").exists():  # older releases add no suffix
            (folder / "unit").rename(folder / "unit.bin")
        for file in folder.iterdir():
            if file.name != "unit.bin":
                file.unlink()

    # The compiler proper is a library, which is upgraded by itself.
    library = next(ocloc.libraries("libigc.so*"), ocloc.path).stat()
    identity = ocloc.version_text, library.st_size, library.st_mtime, chip.device, OPTIONS, source
    key = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
    binary = (cached("intel", key, "unit.bin", build) / "unit.bin").read_bytes()
    if missing := zebin.undefined_functions(binary):  # it calls that a success
        raise MissingToolError(
            f"ocloc {ocloc.version_text} does not know {missing[0]} on {chip.name}. If your own "
            "code calls it, check its name; otherwise put a newer ocloc on PATH."
        )
    listing = zebin.disassemble(binary, chip, iga) if iga else None
    return Unit({".cl": source.encode(), ".bin": binary}, zebin.usage(binary, chip), listing)


def _run(ocloc: tools.Ocloc, chip: Architecture, folder: Path) -> None:
    files = ["-file", "unit.cl", "-output", "unit", "-output_no_suffix", "--format", "zebin"]
    done = ocloc.run("compile", *files, "-device", chip.device, "-options", OPTIONS, cwd=folder)
    if done.returncode == 0:
        return
    lines = (done.stdout + done.stderr).strip().splitlines() or [f"status {done.returncode}"]
    cause = next((line for line in lines if "error" in line.lower()), lines[0]).strip()[:300]
    if UNKNOWN_CHIP.search(done.stdout + done.stderr):
        raise _UnknownChip(f"ocloc {ocloc.version_text} does not know {chip.name}.")
    if "error: " in cause:
        raise TensorizeError(
            f"ocloc refused the generated code ({cause}). If the model holds TensorIR of your "
            "own, check it against the chip's limits; otherwise report this as a bug."
        )
    raise MissingToolError(
        f"{ocloc.path} (release {ocloc.version_text}) does not work here: {cause}. It needs the "
        "Intel Graphics Compiler's libraries. `tensorize doctor` shows what was found."
    )
