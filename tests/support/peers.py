"""Other compilers, which are installed in the cache folder and run in processes of their own."""

import functools
import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import tensorize
from tensorize.emulate.simt import build
from tensorize.emulate.simt.arguments import Value
from tensorize.emulate.simt.rocm import RocmProgram
from tensorize.support import packages
from tensorize.support.cache import cached
from tensorize.targets.cuda import tools

SOURCES = Path(__file__).parents[1] / "emulate/simt/peers"
TRITON, CUTLASS = "triton==3.9.0", "nvidia-cutlass==4.2.0.0"


def installed(wheel):
    name = wheel.removeprefix("nvidia-").replace("==", "-")
    return packages.install(name, lambda folder: packages.from_wheels([wheel], folder))


def kept(name, inputs, make):
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    return cached("tests", key, name, lambda folder: make(folder / name)) / name


@functools.cache
def _triton():
    folder = installed(TRITON)
    settings = {"PYTHONPATH": str(folder), "TRITON_HOME": str(folder), "PYTHONWARNINGS": "ignore"}
    command, pipe = [sys.executable, SOURCES / "triton_kernels.py"], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | settings)


class Triton:
    """A kernel of triton_kernels.py."""

    def __init__(self, kernel, chip, types, options=None, **constants):
        asked = {"kernel": kernel, "chip": chip, "types": types.split(), "constants": constants}

        def make(path):
            print(json.dumps(asked | (options or {})), file=_triton().stdin, flush=True)
            answer = _triton().stdout.readline()
            assert answer, "Triton failed"
            path.write_text(answer)

        inputs = TRITON, asked, options, (SOURCES / "triton_kernels.py").read_text()
        vars(self).update(json.loads(kept("kernel.json", inputs, make).read_text()))
        self.kernel, self.chip, self.blocks = kernel, chip, (options or {}).get("num_ctas", 1)

    def run(self, grid, *arguments, text=None, **options):
        """As Triton's launcher does, which adds two pointers."""
        grid = (grid[0] * self.blocks, *grid[1:])
        scratch = np.zeros(self.scratch_bytes * np.prod(grid), "uint8")
        sizes = {"grid": grid, "block": self.threads, "shared_bytes": self.shared_bytes}
        given = [np.int32(x) if isinstance(x, int) else x for x in arguments]
        text, given = text or self.text, [*given, scratch, np.uint64(0)]
        if isinstance(self.chip, int):
            return tensorize.run_ptx(text, self.kernel, given, **sizes, **options)
        values = [x if isinstance(x, np.ndarray) else Value(x.tobytes()) for x in given]
        program = RocmProgram(text, self.chip, "the IR")
        return program.launch(self.kernel, grid, [self.threads], self.shared_bytes, values)


class Cutlass:
    """The kernel of cutlass_gemm.cu."""

    def __init__(self, chip):
        source, nvcc = SOURCES / "cutlass_gemm.cu", tools.nvcc((12, 8)).path
        headers = installed(CUTLASS) / "cutlass_library/source/include"
        common = [nvcc, "-std=c++17", "-w", "--expt-relaxed-constexpr", "-DNDEBUG", source]
        common += [f"-gencode=arch=compute_{chip}a,code=compute_{chip}a", f"-DCHIP={chip}"]
        device = [*common, f"-I{headers}", "-ptx"]
        host = [*common, f"-I{headers}", "-DDESCRIBE", f"-I{build.NATIVE.parent}"]
        host += [f"-L{nvcc.parents[1] / 'lib'}"]

        def made(name, command):
            def make(path):
                subprocess.run([*command, "-o", path], check=True)

            return kept(name, (CUTLASS, chip, nvcc, name, source.read_text()), make)

        self.text, self._describer = made("k.ptx", device).read_text(), made("describe", host)

    def run(self, sizes, arrays, text=None):
        *numbers, raw = subprocess.check_output([self._describer, *map(str, sizes)]).split()
        *grid, threads, shared_bytes = map(int, numbers)
        words, addresses = np.frombuffer(bytes.fromhex(raw.decode()), "uint64").copy(), []
        for at in np.flatnonzero(words >> 32 == 0x7E57):
            addresses.append((8 * int(at), arrays[words[at] >> 24 & 255]))
            words[at] &= 0xFFFFFF
        launch = {"grid": grid, "block": threads, "shared_bytes": shared_bytes, "cluster": (2, 2)}
        parameters = Value(words.tobytes(), addresses)
        return tensorize.run_ptx(text or self.text, "product", [parameters], **launch)


def sparse_cutlass():
    """The PTX of cutlass_sparse.cu."""
    source, nvcc = SOURCES / "cutlass_sparse.cu", tools.nvcc((12, 8)).path
    headers = installed(CUTLASS) / "cutlass_library/source/include"
    command = [nvcc, "-std=c++17", "-w", "--expt-relaxed-constexpr", "-DNDEBUG", "-arch=sm_80"]

    def make(path):
        subprocess.run([*command, f"-I{headers}", "-ptx", source, "-o", path], check=True)

    return kept("k.ptx", (CUTLASS, nvcc, source.read_text()), make).read_text()


def without(text, pattern, which=None):
    """The text with those instructions gone, or the one of that number. A wait ends at once."""
    count = -1

    def removed(found):
        nonlocal count
        count += 1
        if which not in (None, count):
            return found[0]
        waited = re.search(r"_wait\S*\s+([%\w]+),", found[0])
        return f"mov.pred {waited[1]}, 1;" if waited else ""

    changed = re.sub(rf"(?:@!?%?\w+[ \t]+)?\b(?:{pattern})[^;]*;", removed, text)
    assert count >= (which or 0), pattern
    return changed
