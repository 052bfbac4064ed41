"""Triton's GEMM and convolution, compiled for a chip. It runs apart, since Triton brings an LLVM.

The arguments are the chip, and a folder for each kernel's disassembly.
"""

import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

# m, n, k, warps and stages, as Triton's users commonly tune among.
TILES = (128, 256, 64, 8, 3), (128, 128, 64, 4, 2), (128, 128, 32, 4, 4), (256, 64, 64, 4, 2)
# The GEMM's side, and the side and the channels of the 3 by 3 convolution's image.
SIDE, IMAGE, CHANNELS = tl.constexpr(4096), tl.constexpr(14), tl.constexpr(256)


@triton.jit
def gemm(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr
) -> None:
    rows, k = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, K)
    columns = tl.program_id(1) * N + tl.arange(0, N)
    left, right = a + rows[:, None] * SIDE + k, b + k[:, None] * SIDE + columns
    sums = tl.zeros((M, N), tl.float32)
    for _ in range(SIDE // K):
        sums = tl.dot(tl.load(left), tl.load(right), sums)
        left, right = left + K, right + K * SIDE
    tl.store(c + rows[:, None] * SIDE + columns, sums.to(tl.float16))


@triton.jit
def convolution(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr
) -> None:
    pixels, k = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, K)
    filters = tl.program_id(1) * N + tl.arange(0, N)
    y, x, sums = pixels // IMAGE % IMAGE, pixels % IMAGE, tl.zeros((M, N), tl.float32)
    for step in range(9 * CHANNELS // K):
        tap, channel = step // (CHANNELS // K), step % (CHANNELS // K) * K
        down, across = tap // 3 - 1, tap % 3 - 1
        inside = (y + down >= 0) & (y + down < IMAGE) & (x + across >= 0) & (x + across < IMAGE)
        starts = (pixels + down * IMAGE + across) * CHANNELS + channel
        left = tl.load(a + starts[:, None] + k, inside[:, None], 0.0)
        sums = tl.dot(left, tl.load(b + filters * (9 * CHANNELS) + step * K + k[:, None]), sums)
    tl.store(c + pixels[:, None] * CHANNELS + filters, sums.to(tl.float16))


def write(chip: str, folder: Path) -> None:
    is_amd = chip.startswith("gfx")
    target = GPUTarget("hip", chip, 64) if is_amd else GPUTarget("cuda", int(chip[3:]), 32)
    types = dict.fromkeys("abc", "*fp16") | dict.fromkeys("MNK", "constexpr")
    facts = {
        (at,): [["tt.divisibility", 16], *[["tt.pointer_range", 32]] * is_amd] for at in range(3)
    }
    for kernel, (*tile, warps, stages) in product((gemm, convolution), TILES):
        options = {"num_warps": warps, "num_stages": 2 if is_amd else stages}
        options |= {"matrix_instr_nonkdim": 16} if is_amd else {}
        source = ASTSource(kernel, types, dict(zip("MNK", tile, strict=True)), facts)
        made = triton.compile(source, target, options)
        path = folder / f"{kernel.__name__} {'x'.join(map(str, tile))}.s"
        if is_amd:
            path.write_text(re.sub(";.*", "", made.asm["amdgcn"]))
            continue
        (binary := path.with_suffix(".cubin")).write_bytes(made.asm["cubin"])
        path.write_bytes(subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", binary]))


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
