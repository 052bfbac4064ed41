"""The OpenCL front end: it runs the very source that Intel's compiler is given."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorize.emulate.simt.build import FrontEnd, build_kernels
from tensorize.emulate.simt.device import Program
from tensorize.emulate.simt.opencl.translate import USUAL_EXTENSIONS, translate

OPENCL = FrontEnd("opencl", Path(__file__).parent, warp_size=16)


class OpenClProgram(Program):
    def __init__(
        self,
        source: str,
        chip: str,
        extensions: Sequence[str] = USUAL_EXTENSIONS,
        name: str = "the source",
    ) -> None:
        """The source sees `extensions` as defined. `name` stands for it in messages."""
        text, kernels = translate(source, chip, extensions)
        super().__init__(name, OPENCL, build_kernels(OPENCL, text), kernels)


def load(facts: Mapping[str, Any], files: Mapping[str, bytes], unit: str) -> Program:
    extensions = [*USUAL_EXTENSIONS, *facts.get("extensions", ())]
    return OpenClProgram(files[f"{unit}.cl"].decode(), facts["chip"], extensions, f"{unit}.cl")
