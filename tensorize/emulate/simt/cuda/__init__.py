"""The CUDA front end: it runs the very source that nvcc is given."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorize.emulate.simt.build import FrontEnd, build_kernels
from tensorize.emulate.simt.cuda.tensor_map import tensor_map
from tensorize.emulate.simt.cuda.translate import translate
from tensorize.emulate.simt.device import Program, Span
from tensorize.runtime.cuda.context import capability_of

CUDA = FrontEnd("cuda", Path(__file__).parent, warp_size=32)


class CudaProgram(Program):
    def __init__(self, source: str, capability: int = 80, name: str = "the source") -> None:
        """`capability` is 80 for sm_80. `name` stands for the source in messages."""
        text, kernels = translate(source, capability)
        super().__init__(name, CUDA, build_kernels(CUDA, text), kernels)

    def arguments(self, kernel: Mapping[str, Any], spans: list[Span]) -> list[Span]:
        maps = kernel.get("tensor_maps", ())
        return [*spans, *(spans[x["argument"]]._replace(record=tensor_map(x)) for x in maps)]


def load(facts: Mapping[str, Any], files: Mapping[str, bytes], unit: str) -> Program:
    return CudaProgram(files[f"{unit}.cu"].decode(), capability_of(facts), f"{unit}.cu")
