"""Kernels that tests write in CUDA, as the emulator gets them from nvcc."""

import hashlib

from tensorize.emulate.simt.cuda import PtxProgram
from tensorize.support.cache import cached
from tensorize.targets.cuda import tools
from tensorize.targets.cuda.assemble import ptx_of


def ptx_for(source, capability=80):
    chip = f"sm_{capability}" + "a" * (capability >= 90)
    nvcc = tools.nvcc((12, 8))

    def build(folder):
        (folder / "k.ptx").write_bytes(ptx_of(source, chip, nvcc))

    key = hashlib.sha256(f"{nvcc}{chip}{source}".encode()).hexdigest()[:32]
    return (cached("tests", key, "k.ptx", build) / "k.ptx").read_text()


class CudaProgram(PtxProgram):
    def __init__(self, source, capability=80):
        self.ptx = ptx_for(source, capability)
        super().__init__(self.ptx, capability, "k.ptx")

    def blamed(self, fault):
        """The instruction on the line that a fault names."""
        line = int(str(fault).partition(" at line ")[2].split()[0])
        return " ".join(self.ptx.split("\n")[line - 1].split())
