"""The CUDA front end: it runs the very source that nvcc is given."""

from pathlib import Path

from tensorize.emulate.simt.build import FrontEnd, build_kernels
from tensorize.emulate.simt.cuda.translate import translate
from tensorize.emulate.simt.device import Program

CUDA = FrontEnd("cuda", Path(__file__).parent, warp_size=32)


class CudaProgram(Program):
    def __init__(self, source: str, capability: int = 80, name: str = "the source") -> None:
        """`capability` is 80 for sm_80. `name` stands for the source in messages."""
        text, kernels = translate(source, capability)
        super().__init__(name, CUDA, build_kernels(CUDA, text), kernels)
