"""The OpenCL front end, on kernels that are written by hand from the specifications."""

import numpy as np
import pytest

from tensorize.emulate.simt.device import KernelFault
from tensorize.emulate.simt.opencl import OpenClProgram

KERNEL = "__attribute__((intel_reqd_sub_group_size({}))) __kernel void {}({}) {{ {} }}\n"
LANE = "int l = get_sub_group_local_id();"
READ_2D = "ushort16 v; int2 at; at.x = {}; at.y = 0; intel_sub_group_2d_block_read_16b_8r16x2c({});"
# The kind of fault, and a kernel for two sub-groups of 16.
FAULTS = {
    "narrow": ("operand", READ_2D.format(0, "p, 32, 8, 64, at, (ushort*)&v")),
    "odd_pitch": ("operand", READ_2D.format(0, "p, 64, 8, 72, at, (ushort*)&v")),
    "odd_x": ("operand", READ_2D.format(1, "p, 64, 8, 64, at, (ushort*)&v")),
    "own_x": ("operand", READ_2D.format("2 * l", "p, 64, 8, 64, at, (ushort*)&v")),
    "odd_base": ("misaligned", READ_2D.format(0, "p + 4, 64, 8, 64, at, (ushort*)&v")),
    "too_high": ("out-of-bounds", READ_2D.format(0, "p, 64, 8, 256, at, (ushort*)&v")),
    "own_address": ("operand", "intel_sub_group_block_read2(p + l);"),
    "far_prefetch": (
        "out-of-bounds",
        "__builtin_IB_lsc_prefetch_global_uchar((uchar*)p, 1024, 4);",
    ),
    "other_chip": ("operand", "intel_sub_group_f16_f16_matrix_mad_k16(int8(), int8(), float8());"),
    "half_of_them": (
        "divergence",
        "if (l < 8) intel_sub_group_f16_f16_matrix_mad_k16(short8(), int8(), float8());",
    ),
    "unwritten": ("unwritten", "__local uint s[32]; intel_sub_group_block_read2(s);"),
    "local_race": ("race", "__local uint s[32]; s[i] = 1; p[i] = s[i % 16];"),
    "no_global_fence": ("race", "p[i] = 1; barrier(CLK_LOCAL_MEM_FENCE); p[i + 32] = p[31 - i];"),
    "too_much_local": ("launch", "__local uint s[32769];"),
}
FENCED = "p[i] = i; barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); p[i + 32] = p[31 - i];"


def launched(body, parameters, arrays, lanes=16):
    source = KERNEL.format(lanes, "k", parameters, LANE + body)
    OpenClProgram(source, "pvc" if lanes == 16 else "dg2").launch("k", [1], [lanes], 0, arrays)


@pytest.fixture(scope="module")
def faulty():
    bodies = {name: body for name, (_, body) in FAULTS.items()} | {"fenced": FENCED}
    start = f"{LANE} int i = get_local_id(0);"
    kernels = (KERNEL.format(16, x, "__global uint* p", start + y) for x, y in bodies.items())
    return OpenClProgram("".join(kernels), "pvc")


@pytest.mark.parametrize("name", FAULTS)
def test_what_the_specifications_leave_undefined_is_a_fault(faulty, name):
    with pytest.raises(KernelFault) as fault:
        faulty.launch(name, [1], [32], 0, [np.zeros(256, "uint32")])
    assert fault.value.kind == FAULTS[name][0], fault.value


def test_a_global_fence_orders_global_memory(faulty):
    p = np.zeros(64, "uint32")
    faulty.launch("fenced", [1], [32], 0, [p])
    assert list(p[32:]) == list(range(31, -1, -1))


def test_a_required_work_group_size_is_required():
    program = OpenClProgram(
        "__attribute__((reqd_work_group_size(32, 1, 1))) __kernel void k() {}", "pvc"
    )
    program.launch("k", [1], [32], 0, [])
    with pytest.raises(KernelFault, match="size that it requires"):
        program.launch("k", [1], [16], 0, [])


@pytest.mark.parametrize("lanes", [8, 16])
def test_each_work_item_gives_a_part_of_every_row_and_one_column(lanes):
    random = np.random.default_rng(0)
    a, b = (
        random.integers(0, 256, (8, 32), "uint8"),
        random.integers(-128, 128, (32, lanes), "int8"),
    )
    sums = random.integers(-99, 99, (lanes, 8), "int32")
    expected = sums + (a.astype(int) @ b).T
    parts = a.reshape(8, lanes, -1).transpose(1, 0, 2).copy()
    kind = "uint8" if lanes == 8 else "ushort8"
    body = "c[l] = intel_sub_group_u8_i8_matrix_mad_k32(a[l], b[l], c[l]);"
    launched(body, f"{kind}* a, int8* b, int8* c", [parts, b.T.copy(), sums], lanes)
    np.testing.assert_array_equal(sums, expected)


def test_tf32_takes_alternate_rows_from_each_half_and_drops_low_bits():
    a, b = (np.arange(n, dtype="float32").reshape(8, -1) % 13 + 1 for n in (64, 128))
    halves = np.concatenate([a[0::2].T, a[1::2].T]) * np.float32(1 + 2**-12)
    sums = np.zeros((16, 8), "float32")
    body = "c[l] = intel_sub_group_tf32_tf32_matrix_mad_k8(a[l], b[l], c[l]);"
    launched(body, "float4* a, float8* b, float8* c", [halves.copy(), b.T.copy(), sums])
    np.testing.assert_array_equal(sums, (a @ b).T)


def test_2d_blocks_are_transformed_and_transposed_with_zeros_outside():
    region = np.arange(1, 1 + 20 * 48, dtype="uint16").reshape(20, 48)
    padded = np.pad(region[:, :40], ((0, 32), (0, 32)))
    plain, paired, turned = (np.zeros((16, 16), "uint16") for _ in range(3))
    body = "int2 at; at.x = 30; at.y = 15;"
    body += "intel_sub_group_2d_block_read_16b_8r16x2c(p, 80, 20, 96, at, a + 16 * l);"
    body += "intel_sub_group_2d_block_read_transform_16b_16r16x1c(p, 80, 20, 96, at, b + 8 * l);"
    body += "at.x = 15;"
    body += "intel_sub_group_2d_block_read_transpose_32b_16r8x1c(p, 80, 20, 96, at, c + 8 * l);"
    launched(body, "void* p, ushort* a, uint* b, uint* c", [region, plain, paired, turned])
    np.testing.assert_array_equal(plain.T, np.vstack([padded[15:23, 30:46], padded[15:23, 46:62]]))
    np.testing.assert_array_equal(paired.T, padded[15:31, 30:46])
    np.testing.assert_array_equal(turned, padded[15:31, 30:46])
