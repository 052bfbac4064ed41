"""Run an x86 artifact on a processor that lacks its instructions."""

from __future__ import annotations

import ctypes
import functools
import re
import subprocess
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm

from tensorize.emulate.x86_substitution import count_calls, retarget, substitute
from tensorize.intrin import registry
from tensorize.runtime.artifact import Artifact
from tensorize.runtime.cpu import CpuExecutor
from tensorize.runtime.executor import Lent, Timed
from tensorize.runtime.library import Library
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.support.scratch import scratch_folder
from tensorize.workarounds.llvm_output import object_code

SEMANTICS = Path(__file__).with_suffix(".c")
LIBRARIES = ("-lm", "-pthread")


class Emulation:
    """The artifact's own LLVM IR, built for this host with the x86 instructions replaced.

    Its kernels may run on many threads, but counts and faults belong to one run at a time.
    """

    def __init__(self, files: Mapping[str, bytes], instructions: Mapping[str, str]) -> None:
        """Links the `.ll` and `.c` files. `instructions` names what each NAME.ll was built on."""
        self._names = sorted(set(instructions.values()))
        with scratch_folder() as folder:
            # Names that come from an artifact are not trusted as paths.
            inputs = [Path(folder, "semantics.o")]
            inputs[0].write_bytes(_semantics())
            records = [x for x in registry.outside() if x.name in self._names and x.semantics]
            sources = {x.semantics: x.name for x in records}
            for number, (source, owner) in enumerate(sources.items()):
                inputs.append(_compile_outside(source, owner, Path(folder, f"outside{number}.c")))
            for number, (name, content) in enumerate(files.items()):
                if name.endswith(".ll"):
                    ir = self._counting(content.decode(), instructions.get(name[:-3]))
                    ir = substitute(ir, "\n".join(sources))
                    inputs.append(_compile_ir(ir, Path(folder, f"{number}.ll")))
                elif name.endswith(".c"):
                    inputs.append(Path(folder, f"{number}.c"))
                    inputs[-1].write_bytes(content)
            path = Path(folder, "emulated.so")
            _run_compiler(folder, "-shared", "-Wl,-Bsymbolic", *inputs, "-o", path, *LIBRARIES)
            self.library = Library(path.read_bytes())
        self.library.emulated_take_count.restype = ctypes.c_int64
        self.library.emulated_take_fault.restype = ctypes.c_char_p

    def finish(self) -> dict[str, int]:
        """What ran since the last call, by registry name. Raises if the chip would have faulted."""
        counts = {name: self.library.emulated_take_count(i) for i, name in enumerate(self._names)}
        if fault := self.library.emulated_take_fault():
            raise TensorizeError(
                f"A kernel would fault on the real processor ({fault.decode()}). "
                "This is a defect in the kernel; compile with another --instruction to avoid it."
            )
        return {name: count for name, count in counts.items() if count}

    def _counting(self, ir: str, instruction: str | None) -> str:
        known = {record.name: record for record in registry.instructions()}
        if instruction not in known:
            return ir
        pattern, counter = known[instruction].disassembly, self._names.index(instruction)
        return count_calls(ir, lambda spelling: counter if re.search(pattern, spelling) else None)


class EmulatedX86(CpuExecutor):
    def __init__(self, artifact: Artifact, threads: int | None) -> None:
        self._emulation = Emulation(artifact.files, artifact.plan.facts["instructions"])
        self._counting = threading.Lock()
        super().__init__(artifact, self._emulation.library, threads)
        self.evidence = "emulated"

    def launch(
        self, session: object, inputs: list[Any], outputs: list[Any], lent: Lent, is_timed: bool
    ) -> Timed:
        with self._counting:
            try:
                return super().launch(session, inputs, outputs, lent, is_timed)
            finally:
                self.executed = self._emulation.finish()


def _host_features() -> tuple[str, ...]:
    """Never more than AVX2, so that emulation runs the same code on nearly every x86 host."""
    return tuple(feature for feature in ("avx2", "fma", "f16c") if feature in host.features())


def _host_target() -> dict[str, Any]:
    return {
        "kind": "llvm",
        "mtriple": tvm.target.codegen.llvm_get_system_triple(),
        "mcpu": "x86-64" if host.architecture() == "x86_64" else "generic",
        "mattr": [f"+{feature}" for feature in _host_features()],
    }


def _compile_ir(ir: str, path: Path) -> Path:
    path.write_text(retarget(ir, _host_target()))
    path.with_suffix(".o").write_bytes(object_code(tvm.runtime.load_module(str(path))))
    return path.with_suffix(".o")


def _compile_outside(source: str, instruction: str, path: Path) -> Path:
    path.write_text(source)
    command = [host.c_compiler(), "-O2", "-fPIC", "-fwrapv", "-c", path.name]
    done = subprocess.run(command, cwd=path.parent, capture_output=True, text=True)
    if done.returncode:
        raise TensorizeError(
            f"The semantics of {instruction} do not compile. Correct them:\n{done.stderr[-600:]}"
        )
    return path.with_suffix(".o")


@functools.cache
def _semantics() -> bytes:
    with scratch_folder() as folder:
        _run_compiler(folder, "-c", SEMANTICS, "-o", Path(folder, "semantics.o"))
        return Path(folder, "semantics.o").read_bytes()


def _run_compiler(folder: Path, *arguments: str | Path) -> None:
    flags = ["-O3", "-fPIC", *(f"-m{feature}" for feature in _host_features())]
    host.compile_c("build the emulated model", *flags, *arguments, folder=folder)
