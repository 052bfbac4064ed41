"""The AMD front end: it runs the very IR that LLVM is given."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorize.emulate.simt.build import FrontEnd, link_kernels
from tensorize.emulate.simt.device import Program
from tensorize.emulate.simt.rocm.forms import wave_size
from tensorize.emulate.simt.rocm.translate import translate
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.workarounds.llvm_process import LlvmFailure, run_llvm


class RocmProgram(Program):
    def __init__(self, source: str, chip: str, name: str = "the source") -> None:
        """`name` stands for the source in messages."""
        front_end = FrontEnd("rocm", Path(__file__).parent, wave_size(chip))
        target: dict[str, Any] = {"kind": "llvm", "opt-level": 1}
        target["mtriple"] = f"{host.architecture()}-linux-gnu"
        if "f16c" in host.features():
            target["mattr"] = ["+f16c"]

        def make_object(path: Path) -> None:
            path.write_bytes(run_llvm("host", text, target)["o"])

        try:
            text, kernels = translate(source, chip)
            library = link_kernels(front_end, f"{target}{text}", make_object)
        except (LlvmFailure, ValueError) as error:
            raise TensorizeError(
                f"The emulator cannot compile {name} ({error}). It uses something that the "
                "emulator lacks; run it on a GPU."
            ) from None
        super().__init__(name, front_end, library, kernels)


def load(facts: Mapping[str, Any], files: Mapping[str, bytes], unit: str) -> Program:
    return RocmProgram(files[f"{unit}.ll"].decode(), facts["chip"], f"{unit}.ll")
