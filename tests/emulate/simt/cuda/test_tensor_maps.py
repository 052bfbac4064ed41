"""Bulk copies against NumPy, and the rules for tensor maps, on the emulator and the mock driver."""

import ctypes

import numpy as np
import pytest
from support.cuda_kernels import CudaProgram
from support.hopper_ptx import HEADER, assert_nvcc_accepts
from support.mock_cuda import MockGpu

from tensorize.emulate.simt.arguments import Value
from tensorize.emulate.simt.cuda.tensor_map import tensor_map
from tensorize.emulate.simt.device import KernelFault
from tensorize.runtime.cuda import tensor_maps
from tensorize.runtime.cuda.context import CudaContext
from tensorize.runtime.cuda.driver import Driver
from tensorize.runtime.gpu.context import DriverError

# `at` is the bytes of the box, where it goes in shared memory, the coordinates and the offsets.
KERNEL = """
KERNEL {name}(char* tensor, int* at, char* box, {parameter} map) {{
  extern __shared__ __align__(1024) char memory[];
  __shared__ u64 b;
  char* s = memory + at[1];
  {body}
}}"""
INPUTS = 'AT(s), "l"(&map), AT(&b), ' + ", ".join(
    [*(f'"r"(at[{2 + i}])' for i in range(5)), *(f'"h"(short(at[{7 + i}]))' for i in range(3))]
)
LOAD = """INIT(&b, 1); PROXY_FENCE; EXPECT(&b, at[0]); asm volatile("{}" :: {}); WAIT(&b, 0);
  for (int i = 0; i < at[0]; ++i) box[i] = s[i];"""
STORE = """for (int i = 0; i < at[0]; ++i) s[i] = box[i];
  PROXY_FENCE; asm volatile("{}" :: {});
  PTX("cp.async.bulk.commit_group"); PTX("cp.async.bulk.wait_group 0");"""
OTHERS = r"""
KERNEL round_trip(char* from, char* to) {
  __shared__ alignas(16) char s[48];
  __shared__ u64 b;
  INIT(&b, 1); PROXY_FENCE;
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1], 48, [%2];" :: AT(s), "l"(from + 16), AT(&b));
  EXPECT(&b, 48); WAIT(&b, 0);
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 48;" :: "l"(to), AT(s));
  PTX("cp.async.bulk.commit_group"); PTX("cp.async.bulk.wait_group.read 0");
}
KERNEL matrix_stores(int* held, int* out) {
  __shared__ alignas(16) int s[192];
  int t = threadIdx.x, *r = held + 4 * t;
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: AT(s + 4 * (31 - t)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]));
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
               :: AT(s + 128 + 4 * t), "r"(r[0]), "r"(r[1]));
  __syncwarp();
  for (int i = t; i < 192; i += 32) out[i] = s[i];
}
"""


def registers(first, count):
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def copy_kernel(mode, rank, parameter="MAP"):
    opcode, place = f"cp.async.bulk.tensor.{rank}d", f"[%1, {registers(3, rank)}]"
    if mode == "store":
        body = STORE.format(f"{opcode}.global.shared::cta.bulk_group {place}, [%0];", INPUTS)
    else:
        opcode += f".shared::cluster.global.{mode}.mbarrier::complete_tx::bytes"
        offsets = f", {registers(8, rank - 2)}" * (mode == "im2col")
        body = LOAD.format(f"{opcode} [%0], {place}, [%2]{offsets};", INPUTS)
    name = f"{mode}{rank}" + "_of_a_copy" * (parameter != "MAP")
    return KERNEL.format(name=name, parameter=parameter, body=body)


SOURCE = "".join(
    [
        HEADER,
        *(copy_kernel(mode, rank) for mode in ("tile", "store") for rank in range(1, 6)),
        *(copy_kernel("im2col", rank) for rank in (3, 4, 5)),
        copy_kernel("tile", 2, "const CUtensorMap"),
        OTHERS,
    ]
)


@pytest.fixture(scope="module")
def program():
    return CudaProgram(SOURCE, 90)


def numbered(*shape, dtype="uint16"):
    return np.arange(1, 1 + np.prod(shape)).astype(dtype).reshape(shape)


def described(tensor, **fields):
    """NumPy lists dimensions outermost first, and a tensor map the other way."""
    extents, strides = tensor.shape[::-1], tensor.strides[-2::-1]
    usual = {"argument": 0, "offset": 0, "swizzle": 0, "steps": [1] * tensor.ndim}
    return usual | {"dtype": tensor.dtype.name, "extents": extents, "strides": strides} | fields


def copy(program, kernel, tensor, fields, corner, box, offsets=(), shift=0):
    at = np.int32([box.nbytes, shift, *(*corner, 0, 0, 0, 0)[:5], *offsets, 0, 0, 0])
    record = Value(tensor_map(described(tensor, **fields)), [(0, tensor)])
    program.launch(kernel, [1], [1], shift + box.nbytes, [tensor, at, box, record])
    return box


def window(corner, sides, steps, margin):
    cuts = zip(corner, sides, steps, strict=True)
    return tuple(slice(margin + x, margin + x + side, step) for x, side, step in cuts)[::-1]


def test_nvcc_accepts_the_same_source(tmp_path):
    assert_nvcc_accepts(SOURCE, tmp_path)


@pytest.mark.parametrize("rank", range(1, 6))
@pytest.mark.parametrize("corner", [(0, 0, 0, 0, 0), (-8, -1, 1, -1, 1), (16, 3, 2, 1, 0)])
def test_a_box_has_zeros_where_it_leaves_the_tensor_and_is_stored_inside_it(program, rank, corner):
    tensor = numbered(*(24, 6, 5, 3, 2)[:rank][::-1])
    corner, sides, steps = corner[:rank], (16, 5, 3, 2, 2)[:rank], (1, 2, 1, 2, 1)[:rank]
    fields, padded = {"box": sides, "steps": steps}, np.pad(tensor, 8)
    part = padded[window(corner, sides, steps, 8)]
    box = copy(program, f"tile{rank}", tensor, fields, corner, np.ones(part.shape, "uint16"))
    np.testing.assert_array_equal(box, part)
    if min(corner) >= 0:
        part += 9999
        copy(program, f"store{rank}", tensor, fields, corner, box + 9999)
        np.testing.assert_array_equal(tensor, padded[(slice(8, -8),) * rank])


# The ISA's pictures: where the eight chunks of each 128 bytes come from.
PATTERNS = "01234567 10325476 23016745 32107654 45670123 54761032 67452301 76543210"


@pytest.mark.parametrize("span, period", [(32, 2), (64, 4), (128, 8)])
@pytest.mark.parametrize("shift", [0, 384])
def test_swizzles_follow_the_address(program, span, period, shift):
    tensor = numbered(2048 // span, span // 2)
    fields = {"box": tensor.shape[::-1], "swizzle": span}
    box = copy(program, "tile2", tensor, fields, (0, 0), np.zeros((16, 8, 8), "u2"), shift=shift)
    for line, chunks in enumerate(tensor.reshape(16, 8, 8)):
        order = list(map(int, PATTERNS.split()[(line + shift // 128) % period]))
        np.testing.assert_array_equal(box[line], chunks[order])
    back = np.zeros_like(tensor)
    copy(program, "store2", back, fields, (0, 0), box, shift=shift)
    np.testing.assert_array_equal(back, tensor)


def test_floats_can_be_rounded_to_tf32_and_filled_with_nan(program):
    tensor = np.float32([1 + 2**-12, 1 + 3 * 2**-12, -np.inf, 0, 7, 7, 7, 7])
    fields = {"box": [8], "extents": [3], "dtype": "tf32", "fill": "nan"}
    box = copy(program, "tile1", tensor, fields, [0], np.zeros(8, "float32"))
    np.testing.assert_array_equal(box, [1, 1 + 2**-10, -np.inf, *[np.nan] * 5])


@pytest.mark.parametrize("sides, step, pad", [((9,), 2, 1), ((5, 7), 1, 1), ((4, 5, 8), 2, 2)])
def test_im2col_gives_the_rows_of_a_convolutions_matrix(program, sides, step, pad):
    """For a filter of side 3, from the second output of the first image to past the last image."""
    rank, images = len(sides), numbered(2, *sides, 16)
    padded = np.pad(images, [(0, 0), *[(pad, pad)] * rank, (0, 0)])
    offsets = (2, 0, 1)[:rank]
    taps = window(offsets, [side + 2 * pad - 2 for side in sides[::-1]], [step] * rank, 0)
    rows = np.pad(padded[:, *taps, 8:].reshape(-1, 8)[1:], ((0, 3), (0, 8)))
    fields = {"lower": [-pad] * rank, "upper": [pad - 2] * rank, "steps": [1, *[step] * rank, 1]}
    fields |= {"channels": 16, "pixels": len(rows)}
    corner = (8, step - pad, *[-pad] * (rank - 1), 0)
    box = copy(program, f"im2col{rank + 2}", images, fields, corner, np.ones_like(rows), offsets)
    np.testing.assert_array_equal(box, rows)


TILE = {"box": [16, 2, 2, 1]}
PIXELS = {"lower": [-1, -1], "upper": [-1, -1], "channels": 16, "pixels": 4}
BROKEN = {
    "address must be a multiple of 16": TILE | {"offset": 8},
    "extent must be": TILE | {"extents": [32, 0, 3, 2]},
    "stride must be a multiple of 16": TILE | {"strides": [72, 256, 768]},
    "stride must be less than": TILE | {"strides": [64, 256, 2**40]},
    "element stride must be 1 to 8": TILE | {"steps": [1, 9, 1, 1]},
    "side must be 1 to 256": {"box": [16, 257, 1, 1]},
    "rows must be a multiple of 16": {"box": [12, 2, 2, 1]},
    "fit the swizzle's span": {"box": [32, 2, 1, 1], "swizzle": 32},
    "1 to 256 channels": PIXELS | {"channels": 264},
    "1 to 1024 pixels": PIXELS | {"pixels": 1025},
    "corner must fit": PIXELS | {"lower": [-129, 0]},
    "bounding box is empty": PIXELS | {"lower": [3, 0]},
}


def copy_four_pixels(program, kernel, fields, corner=(0, 0, 0, 0), offsets=()):
    copy(program, kernel, numbered(2, 3, 4, 32), fields, corner, np.zeros(64, "uint16"), offsets)


@pytest.mark.parametrize("rule", BROKEN)
def test_what_the_driver_refuses_is_a_fault(program, rule):
    with pytest.raises(KernelFault, match=f"tensor map is not valid: .*{rule}") as caught:
        copy_four_pixels(program, "tile4", BROKEN[rule])
    assert caught.value.kind == "tensor-map"


def test_the_mock_driver_refuses_the_same_and_encodes_alike(tmp_path, monkeypatch):
    MockGpu(tmp_path, monkeypatch).set(capability=90)
    driver, tensor = Driver(), numbered(2, 3, 4, 32)
    with CudaContext(driver, driver.gpus[0]).current():
        for fields in (described(tensor, **x, swizzle=32) for x in (TILE, PIXELS)):
            made = tensor_maps.encode(driver, fields, [4096])
            assert ctypes.string_at(made, 128) == tensor_map(fields | {"offset": 4096})
        for fields in BROKEN.values():
            with pytest.raises(DriverError, match="CUDA_ERROR_INVALID_VALUE"):
                tensor_maps.encode(driver, described(tensor, **fields), [4096])


@pytest.mark.parametrize(
    "kernel, fields, corner, offsets, words",
    [
        ("tile3", TILE, (0, 0, 0), (), "a 3d tiled copy is given a 4d tiled"),
        ("tile4", PIXELS, (0, 0, 0, 0), (), "is given a 4d im2col"),
        ("tile2_of_a_copy", TILE, (0, 0), (), "must be a __grid_constant__ parameter"),
        ("tile4", TILE, (4, 0, 0, 0), (), "starts 8 bytes into a row"),
        ("tile4", TILE | {"steps": [2, 1, 1, 1]}, (0, 0, 0, 0), (), "innermost element stride"),
        ("tile4", TILE | {"swizzle": 64}, (0, 0, 0, 0), (), "shorter than its swizzle's span"),
        ("tile4", TILE | {"extents": [32, 4, 3, 3]}, (0, 0, 0, 2), (), "at offset 1536 of arg"),
        ("tile4", {"box": [16, 2, 2, 2]}, (0, 0, 0, 0), (), "outside every shared array"),
        ("store4", TILE, (0, -1, 0, 0), (), "must not be negative"),
        ("im2col4", PIXELS, (0, 3, 0, 0), (), "outside im2col's bounding box"),
        ("im2col4", PIXELS, (0, 0, 0, 0), (0, 256), "offset of 256 is too large"),
    ],
)
def test_a_valid_map_can_be_misused(program, kernel, fields, corner, offsets, words):
    with pytest.raises(KernelFault, match=words):
        copy_four_pixels(program, kernel, fields, corner, offsets)


def test_a_corrupted_map_or_a_pointer_in_its_place_is_refused(program):
    arrays = [np.zeros(64, "int32")] * 3
    with pytest.raises(KernelFault, match="must be made by the driver"):
        program.launch("tile1", [1], [1], 64, [*arrays, Value(bytes(128))])
    with pytest.raises(KernelFault, match="argument 3 has 128 bytes, and is given 8"):
        program.launch("tile1", [1], [1], 64, [*arrays, arrays[0]])


def test_plain_bulk_copies(program):
    given, out = numbered(64, dtype="uint8"), np.zeros(48, "uint8")
    program.launch("round_trip", [1], [1], 0, [given, out])
    np.testing.assert_array_equal(out, given[16:])


def test_stmatrix(program):
    held, out = numbered(8, 4, 4, 2), np.zeros((48, 8), "uint16")
    program.launch("matrix_stores", [1], [32], 0, [held, out])
    matrices = held.transpose(2, 0, 1, 3).reshape(4, 8, 8)
    np.testing.assert_array_equal(out[:32], matrices.reshape(32, 8)[::-1])
    np.testing.assert_array_equal(out[32:], np.vstack([x.T for x in matrices[:2]]))
