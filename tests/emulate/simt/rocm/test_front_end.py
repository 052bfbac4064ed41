"""The AMD front end, on IR that is written by hand."""

import re

import numpy as np
import pytest
from support.rocm_kernels import CHIPS, instructions_of, with_layouts

from tensorize.emulate.simt.device import KernelFault
from tensorize.emulate.simt.rocm import RocmProgram
from tensorize.support.errors import TensorizeError

TYPES = {"float16": "half", "float32": "float", "float64": "double", "bfloat16": "bfloat"}
BARRIER = """  fence syncscope("workgroup") release
  call void @llvm.amdgcn.s.barrier()
  fence syncscope("workgroup") acquire"""


def kernel(name, parameters, body):
    listed = ", ".join(f"ptr addrspace(1) %{x}" for x in parameters)
    return f"""
define amdgpu_kernel void @{name}({listed}) "amdgpu-flat-work-group-size"="1,128" {{
entry:
  %t = call i32 @llvm.amdgcn.workitem.id.x()
{body}
  ret void
}}
"""


def one_instruction(name, record):
    """Each lane's registers for A, B and C lie side by side in those arrays."""
    dtype, _, lanes = record.emit.takes.partition("x")
    element = TYPES.get(dtype) or f"i{dtype[3:]}"
    takes = f"<{lanes} x {element}>" if lanes else element
    sums = f"<{record.c.registers} x {TYPES.get(record.c.dtype, 'i32')}>"
    body = [
        f"  %{x}.at = getelementptr {kind}, ptr addrspace(1) %{x}, i32 %t\n"
        f"  %{x}.held = load {kind}, ptr addrspace(1) %{x}.at, align 4"
        for x, kind in zip("abc", (takes, takes, sums), strict=True)
    ]
    a, b, c = f"{takes} %a.held", f"{takes} %b.held", f"{sums} %c.held"
    arguments = f"{a}, {b}, {c}" + ", i32 0" * 3 * (record.family == "mfma")
    if ".iu" in record.emit.intrinsic:
        signs = [str(x.dtype[0] == "i").lower() for x in (record.a, record.b)]
        arguments = f"i1 {signs[0]}, {a}, i1 {signs[1]}, {b}, {c}, i1 false"
    body.append(f"  %d = call {sums} @llvm.amdgcn.{record.emit.intrinsic}({arguments})")
    return kernel(
        name, "abc", "\n".join([*body, f"  store {sums} %d, ptr addrspace(1) %c.at, align 4"])
    )


def in_registers(values, operand, places):
    """As bytes. `places` is one of the tables of `layouts`."""
    held = np.zeros((operand.lanes, operand.registers), operand.staged_dtype)
    lane, register, bit = np.moveaxis(np.array(places), -1, 0)
    held[lane, (32 * register + bit) // operand.bits] = values[..., None].astype(held.dtype)
    held = held.view(np.uint8)
    return held if operand.bits > 4 else held[:, ::2] & 15 | held[:, 1::2] << 4


@pytest.mark.parametrize("chip", CHIPS)
def test_each_instruction_follows_amds_layouts(chip):
    records, random = with_layouts(chip), np.random.default_rng(0)
    program = RocmProgram(
        "".join(one_instruction(f"k{i}", x[0]) for i, x in enumerate(records)), chip
    )
    for number, (record, table) in enumerate(records):
        operands, (m, n, k) = (record.a, record.b, record.c), record.shape
        a, b, c = (
            random.integers(0 if x.dtype[0] == "u" else -7, 8, shape)
            for x, shape in zip(operands, [(m, k), (k, n), (m, n)], strict=True)
        )
        arrays = list(map(in_registers, (a, b, c), operands, (table[x] for x in "ABD")))
        counts = program.launch(f"k{number}", [1], [table["lanes"]], 0, arrays)
        expected = in_registers(a @ b + c, record.c, table["D"])
        np.testing.assert_array_equal(*(x.view(record.c.dtype) for x in (arrays[2], expected)))
        assert counts.executed == {record.name: 1}


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
@pytest.mark.filterwarnings("ignore:.*encountered in")
def test_every_8_bit_float_has_the_chips_value(chip):
    records = [
        x
        for x in instructions_of(chip)
        if x.a.dtype.startswith("float8") and x.a.dtype == x.b.dtype and x.shape.m == 32
    ]
    program = RocmProgram("".join(one_instruction(f"k{i}", x) for i, x in enumerate(records)), chip)
    assert len(records) == 2
    for number, record in enumerate(records):
        for codes in np.arange(256, dtype=np.uint8).reshape(8, 32).view(record.a.dtype):
            a, b = np.zeros((2, 64, 8), record.a.dtype)
            a[:32, 0], b[:32, 0], sums = 1, codes, np.zeros((64, 16), np.float32)
            program.launch(f"k{number}", [1], [64], 0, [a, b, sums])
            np.testing.assert_array_equal(sums[:32, 0], codes.astype(np.float32))


PUT = """  %own = getelementptr i32, ptr addrspace(3) @tile, i32 %t
  store i32 %t, ptr addrspace(3) %own, align 4"""
GET = """  %other = xor i32 %t, 1
  %at = getelementptr i32, ptr addrspace(3) @tile, i32 %other
  %got = load i32, ptr addrspace(3) %at, align 4
  %to = getelementptr i32, ptr addrspace(1) %out, i32 %t
  store i32 %got, ptr addrspace(1) %to, align 4"""
LOCAL = """  %array = alloca i32, i32 8, align 4, addrspace(5)
  %own = getelementptr i32, ptr addrspace(5) %array, i32 %t
  store i32 %t, ptr addrspace(5) %own, align 4"""
PRODUCT = "  %d = call <4 x float> @llvm.amdgcn.mfma.f32.16x16x4f32(float 1.0, float 1.0, "
PRODUCT += "<4 x float> zeroinitializer, i32 0, i32 0, i32 {})"


def in_some_lanes(code):
    branch = "  %some = icmp ult i32 %t, 9\n  br i1 %some, label %then, label %end"
    return f"{branch}\nthen:\n{code}\n  br label %end\nend:"


# The fault, the kernel's body, and how the faulty line starts.
FAULTS = [
    ("unwritten", GET, "%got"),
    ("race", f"{PUT}\n{BARRIER}\n{GET}\n  store i32 0, ptr addrspace(3) %own, align 4", "%got"),
    ("race", f"{PUT}\n  call void @llvm.amdgcn.s.barrier()\n{GET}", "call void @llvm.amdgcn.s"),
    ("out-of-bounds", PUT.replace("getelementptr i32", "getelementptr i64"), "store"),
    ("out-of-bounds", f"{PUT}\n{BARRIER}\n{GET}".replace("%out, i32 %t", "%out, i32 64"), "store"),
    ("out-of-bounds", LOCAL, "store"),
    ("misaligned", PUT.replace("align 4", "align 8"), "store"),
    ("read-only", "  store i32 0, ptr addrspace(1) %in, align 4", "store"),
    ("divergence", in_some_lanes(BARRIER), "call void"),
    ("divergence", in_some_lanes(PRODUCT.format(0)), "%d"),
    ("operand", "  %q = sdiv i32 7, %t", "%q"),
    ("unsupported", PRODUCT.format(1), "%d"),
    ("unsupported", "  %p = call float @llvm.pow.f32(float -2.0, float 3.0)", "%p"),
    ("trap", "  call void @llvm.trap()", "call void"),
]  # fmt: skip
SOURCE = "@tile = internal addrspace(3) global [64 x i32] undef, align 16\n"
SOURCE += kernel("sound", ["in", "out"], f"{PUT}\n{BARRIER}\n{GET}")
SOURCE += "".join(kernel(f"k{i}", ["in", "out"], x[1]) for i, x in enumerate(FAULTS))


@pytest.fixture(scope="module")
def launch():
    program = RocmProgram(SOURCE, "gfx942", "faulty.ll")

    def run(name, threads=64, shared_bytes=0):
        source, out = np.zeros((2, 64), np.int32)
        source.flags.writeable = False
        program.launch(name, [1], [threads], shared_bytes, [source, out])
        return out

    return run


def test_a_sound_kernel_runs(launch):
    np.testing.assert_array_equal(launch("sound"), np.arange(64) ^ 1)


@pytest.mark.parametrize("number", range(len(FAULTS)))
def test_a_fault_names_its_kind_and_its_line(launch, number):
    with pytest.raises(KernelFault) as fault:
        launch(f"k{number}")
    line = int(re.search(r"line (\d+) of faulty.ll", str(fault.value))[1])
    assert fault.value.kind == FAULTS[number][0]
    assert SOURCE.split("\n")[line - 1].strip().startswith(FAULTS[number][2])


@pytest.mark.parametrize("sizes", [{"threads": 256}, {"shared_bytes": 64 << 10}])
def test_a_launch_beyond_the_kernels_or_the_chips_limits_is_refused(launch, sizes):
    with pytest.raises(KernelFault, match="would refuse"):
        launch("sound", **sizes)


def test_damaged_ir_gives_an_error():
    with pytest.raises(TensorizeError, match="cannot compile"):
        RocmProgram(kernel("k", [], "  %x = nonsense"), "gfx942")


def test_lanes_swap_rows_of_sixteen_and_exp2_flushes():
    body = """  %at = getelementptr i32, ptr addrspace(1) %x, i32 %t
  %own = load i32, ptr addrspace(1) %at, align 4
  %bits = call i32 @llvm.amdgcn.permlanex16.i32(i32 0, i32 %own, i32 1985229313, i32 -19088744, \
i1 false, i1 false)
  %other = bitcast i32 %bits to float
  %power = call float @llvm.amdgcn.exp2.f32(float %other)
  store float %power, ptr addrspace(1) %at, align 4"""
    x = np.arange(-130, -98, dtype=np.float32)
    swapped = x.reshape(2, 16)[::-1, [1, 0, *range(2, 16)]].reshape(-1)
    RocmProgram(kernel("k", "x", body), "gfx1100").launch("k", [1], [32], 0, [x])
    np.testing.assert_array_equal(x, np.exp2(swapped) * (swapped >= -126))
