"""wgmma against NumPy, with its operands laid out as the PTX ISA's table of layouts says."""

import itertools
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import tvm
from support.cuda_kernels import CudaProgram
from support.hopper_ptx import HEADER, assert_nvcc_accepts
from support.mock_cuda import toolkit_headers
from support.ptx_types import TYPES

from tensorize.emulate.simt.compiler import find_compiler
from tensorize.emulate.simt.cuda import PtxProgram
from tensorize.emulate.simt.device import KernelFault

MODES = {16: 0, 128: 1, 64: 2, 32: 3}
IMAGE_BYTES, B_START = 96 << 10, 32 << 10


class Form(NamedTuple):
    n: int
    a: str = "f16"
    b: str = "f16"
    # A is K-major, MN-major or in registers.
    a_from: str = "k"
    b_from: str = "k"
    sign: int = 1
    # 1 changes a register of A after the fence, and 2 before the wait.
    touch: int = 0

    @property
    def size(self):
        return np.dtype(TYPES[self.a]).itemsize

    @property
    def sums(self):
        return "s32" if self.a[0] in "su" else "f32"

    @property
    def symbol(self):
        return "k_" + "_".join(map(str, self)).replace("-", "minus")

    def kernel(self):
        count, is_float = self.n // 2, self.sums == "f32"
        held = ", ".join(f"%{count + 3 + i}" for i in range(4))
        operands = [
            "{" + ", ".join(f"%{i}" for i in range(count)) + "}",
            f"{{{held}}}" if self.a_from == "registers" else f"%{count}",
            f"%{count + 1}, p",
            *([f"{self.sign}, 1"] * is_float),
            *(str(int(x == "mn")) for x in self[3:5] if self.size == 2 and x != "registers"),
        ]
        opcode = f"m64n{self.n}k{32 // self.size}.{self.sums}.{self.a}.{self.b}"
        outputs = ", ".join(f'"+{"f" if is_float else "r"}"(d[{i}])' for i in range(count))
        kind = "float" if is_float else "int"
        return f"""
KERNEL {self.symbol}(uint4* image, u64* how, int* a_held, {kind}* sums) {{
  extern __shared__ __align__(1024) uint4 s[];
  int t = threadIdx.x, a[4];
  {kind} d[{count}];
  for (int i = t; i < {IMAGE_BYTES // 16}; i += 128) s[i] = image[i];
  for (int i = 0; i < 4; ++i) a[i] = a_held[4 * t + i];
  for (int i = 0; i < {count}; ++i) d[i] = sums[{count} * t + i];
  PROXY_FENCE; __syncthreads(); FENCE;
  if ({self.touch} == 1) a[2] = a_held[0];
  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 2}, 0;"
    "wgmma.mma_async.sync.aligned.{opcode} {", ".join(operands)}; }}" : {outputs}
    : "l"(DESCRIBE(s, how[0])), "l"(DESCRIBE(s, how[1])), "r"(int(how[2])),
      "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  COMMIT;
  if ({self.touch} == 2) asm volatile("add.s32 %0, %0, 1;" : "+r"(a[2]));
  RETIRE(0);
  for (int i = 0; i < {count}; ++i) sums[{count} * t + i] = d[i];
}}"""


MAJORS = [Form(128, a_from=a, b_from=b) for a in ("k", "mn") for b in ("k", "mn")]
EIGHT_BITS = [
    *itertools.product(("s8", "u8"), repeat=2),
    *itertools.product(("e4m3", "e5m2"), repeat=2),
]
FORMS = [
    *MAJORS,
    *(Form(n, b_from="mn") for n in (8, 24, 136, 256)),
    *(Form(128, a_from="registers", b_from=b) for b in ("k", "mn")),
    Form(40, "bf16", "bf16", "mn", sign=-1),
    Form(16, "bf16", "bf16", "registers", "mn"),
    *(Form(24, "tf32", "tf32", a, sign=-1) for a in ("k", "registers")),
    *(Form(24, a, b) for a, b in EIGHT_BITS),
    Form(48, "s8", "u8", "registers"),
    Form(8, "e5m2", "e4m3", "registers"),
]
TOUCHED = [FORMS[-1]._replace(touch=touch) for touch in (1, 2)]
SOURCE = HEADER + "".join(form.kernel() for form in FORMS + TOUCHED)


@pytest.fixture(scope="module")
def program():
    return CudaProgram(SOURCE, 90)


def offsets(*modes):
    """Of a CuTe layout: (extent, stride) pairs, fastest first."""
    places = np.zeros(1, int)
    for extent, stride in modes:
        places = (np.arange(extent)[:, None] * stride + places).reshape(-1)
    return places


def place(image, start, matrix, major, span):
    """Writes matrix[row, k] at `start`, and returns its descriptor."""
    (rows, depth), size = matrix.shape, matrix.itemsize
    unit, wide, near = 16 // size, span // 16, 8 * span
    # Far apart and unequal, so that taking one for the other shows.
    leading, stride = (near, 3 * near) if major == "k" and span < 128 else (3 * near, near)
    leading, stride = (16, near) if major == "k" and span == 128 else (leading, stride)
    lbo, sbo = leading // size, stride // size
    if major == "k":
        across, along = [(8, wide * unit), (32, sbo)], [(unit, 1), (2, unit if wide > 1 else lbo)]
    elif wide == 1:
        leading, stride, lbo, sbo = stride, leading, sbo, lbo
        across, along = [(unit, 1), (32, sbo)], [(8, unit), (2, lbo)]
    else:
        across, along = [(unit, 1), (wide, unit), (32, lbo)], [(8, wide * unit), (2, sbo)]
    at = start + size * (offsets(*across)[:rows, None] + offsets(*along)[:depth])
    at ^= (at // 128 % wide) * 16
    image.view(matrix.dtype)[at // size] = matrix
    return MODES[span] << 62 | stride // 16 << 32 | leading // 16 << 16 | start // 16


def by_thread(matrix, *values):
    """CUTLASS's layouts, from (thread, value) to a column-major place in 64 rows."""
    threads = offsets((4, 64 * values[0][0]), (8, 1), (4, 16))
    return matrix.reshape(-1, order="F")[threads[:, None] + offsets(*values)]


def run(program, form, span=128, adds=1, shift=0, change=lambda descriptor: descriptor):
    random, depth, per_word = np.random.default_rng(0), 32 // form.size, 4 // form.size
    a, b = (
        random.integers(*{"s8": (-128, 128), "u8": (0, 256)}.get(name, (-7, 8)), (rows, depth))
        for name, rows in ((form.a, 64), (form.b, form.n))
    )
    c = random.integers(-99, 99, (64, form.n))
    expected = form.sign * a @ b.T + adds * c
    a, b, image = a.astype(TYPES[form.a]), b.astype(TYPES[form.b]), np.full(IMAGE_BYTES, 77, "u1")
    of_a = place(image, shift, a, "mn" if form.a_from == "mn" else "k", span)
    of_b = change(place(image, B_START + shift, b, form.b_from, span))
    held = by_thread(a, (per_word, 64), (2, 8), (2, 256 * per_word))
    of_sums = (2, 64), (2, 8), (form.n // 8, 512)
    sums = by_thread(c, *of_sums).astype("float32" if form.sums == "f32" else "int32")
    how = np.uint64([of_a, of_b, adds])
    counts = program.launch(form.symbol, [1], [128], IMAGE_BYTES, [image, how, held, sums])
    return sums, by_thread(expected, *of_sums), counts


def test_nvcc_accepts_the_same_source(tmp_path):
    assert_nvcc_accepts(SOURCE, tmp_path)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.symbol)
def test_every_form_in_every_swizzle(program, form):
    for span in MODES:
        sums, expected, counts = run(program, form, span)
        np.testing.assert_array_equal(sums, expected, f"span {span}")
    inputs = form.a + form.b * (form.size == 1)
    assert counts.executed == {f"wgmma.m64n{form.n}k{32 // form.size}.{inputs}.{form.sums}": 1}


@pytest.mark.slow
def test_it_agrees_with_the_layouts_and_descriptors_that_cutlass_computes(program, tmp_path):
    cutlass, cuda = Path(tvm.__file__).parent / "3rdparty/cutlass/include", toolkit_headers()
    folders = [f"-I{folder}" for folder in (cutlass, cuda, cuda / "cccl")]
    source, built = Path(__file__).with_name("cute_layouts.cc"), tmp_path / "layouts"
    command = [find_compiler().path, "-std=c++17", "-w", *folders, source, "-o", built]
    subprocess.run(command, check=True)
    lines = [line.split() for line in subprocess.check_output([built], text=True).splitlines()]
    parts = [line[1:] for line in lines if line[:1] == ["part"]]
    of_sums, of_a = (np.array(line[1:], int) for line in lines[-2:])
    a, b = (np.random.default_rng(n).integers(-7, 8, (n, 16)).astype("f2") for n in (64, 128))
    assert len(parts) == 32
    for major, descriptor, start, *places in parts:
        image, sums = np.full(IMAGE_BYTES // 2, np.nan, "float16"), np.ones(64 * 128, "float32")
        image[np.array(places, int) // 2] = b.reshape(-1)
        how = np.uint64([0, int(descriptor) + int(start) // 16, 0, 0])
        arrays = [image, how, a.T.reshape(-1)[of_a], sums]
        symbol = Form(128, a_from="registers", b_from=major).symbol
        program.launch(symbol, [1], [128], IMAGE_BYTES, arrays)
        np.testing.assert_array_equal(sums, (b @ a.T).reshape(-1)[of_sums])


def test_the_old_sums_can_be_dropped(program):
    np.testing.assert_array_equal(*run(program, MAJORS[0], adds=0)[:2])


@pytest.mark.parametrize("span, shift", [(64, 32), (128, 32), (128, 96)])
def test_a_descriptor_may_step_along_k_inside_a_swizzled_line(program, span, shift):
    np.testing.assert_array_equal(*run(program, MAJORS[0], span, shift=shift)[:2])


@pytest.mark.slow
@pytest.mark.parametrize("form, span", [(MAJORS[0], 16), (MAJORS[1], 128)])
def test_no_bit_of_a_descriptor_is_ignored(program, form, span):
    for bit in range(64):
        try:
            sums, expected, _ = run(program, form, span, change=(1 << bit).__xor__)
        except KernelFault as fault:
            assert fault.kind in ("descriptor", "out-of-bounds", "unsupported"), fault
        else:
            assert (sums != expected).any(), bit


@pytest.mark.parametrize(
    "span, added, words",
    [
        (128, 1 << 14, "belong to no field"),
        (16, 1 << 49, "base offset and no swizzle"),
        (128, 8, "first line of a swizzle pattern"),
        (128, 7, "runs past the swizzle's span"),
        (128, 8 << 32, "whole number of swizzle patterns"),
        (128, -32 << 32, "overlap"),
        (128, 1 << 12, "starts outside every shared array"),
    ],
)
def test_an_invalid_descriptor_is_explained(program, span, added, words):
    with pytest.raises(KernelFault, match=f"the descriptor of B, 0x.* is not valid: .*{words}"):
        run(program, MAJORS[0], span, change=added.__add__)


@pytest.mark.parametrize("touch, kind", [(1, "fence"), (2, "not-awaited")])
def test_registers_that_hold_a_are_watched(program, touch, kind):
    with pytest.raises(KernelFault, match="an operand's register") as caught:
        run(program, TOUCHED[touch - 1])
    assert caught.value.kind == kind


@pytest.mark.parametrize("old, new", [("n48k32.s32", "n40k32.s32"), (".bf16.bf16", ".f16.bf16")])
def test_a_form_that_hopper_lacks_is_refused(program, old, new):
    with pytest.raises(KernelFault, match=r"line \d+.*does not know the PTX instruction `wgmma"):
        PtxProgram(program.ptx.replace(old, new), 90)
