"""The instructions one by one, in LLVM IR written for the test and by no emitter."""

import ctypes
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import tvm

from tensorize.emulate.x86 import Emulation
from tensorize.emulate.x86_substitution import retarget, substitute
from tensorize.support.errors import TensorizeError

HOST_FLAGS = set(Path("/proc/cpuinfo").read_text().split())
# Instruction -> the intrinsic, its result's type, its operands' type, and the host's flags for it.
VECTOR = {
    "vdpbf16ps": ("avx512bf16.dpbf16ps.512", "<16 x float>", "<32 x bfloat>", {"avx512_bf16"}),
    "vpdpbusd": ("avx512.vpdpbusd.512", "<16 x i32>", "<64 x i8>", {"avx512_vnni"}),
    "vpdpwssd": ("avx512.vpdpwssd.512", "<16 x i32>", "<32 x i16>", {"avx512_vnni"}),
    "vpmaddwd": ("avx2.pmadd.wd", "<8 x i32>", "<16 x i16>", {"avx2"}),
}
PRODUCTS = ("tdpbf16ps", "tdpbssd", "tdpbsud", "tdpbusd", "tdpbuud")


def module(text, cpu="sapphirerapids"):
    ir = f"""target triple = "x86_64-unknown-linux-gnu"
{text}
!llvm.module.flags = !{{!0}}
!0 = !{{i32 2, !"tvm_target", !""}}
"""
    return retarget(ir, {"kind": "llvm", "mtriple": "x86_64-unknown-linux-gnu", "mcpu": cpu})


def vector_ir(name):
    intrinsic, result, operand, _ = VECTOR[name]
    addend = "" if name == "vpmaddwd" else f"{result}, "
    return f"""declare {result} @llvm.x86.{intrinsic}({addend}{operand}, {operand})
define void @{name}(ptr %c, ptr %a, ptr %b, i64 %bytes) {{
entry:
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %pc = getelementptr i8, ptr %c, i64 %i
  %pa = getelementptr i8, ptr %a, i64 %i
  %pb = getelementptr i8, ptr %b, i64 %i
  %z = load {result}, ptr %pc, align 1
  %x = load {operand}, ptr %pa, align 1
  %y = load {operand}, ptr %pb, align 1
  %r = call {result} @llvm.x86.{intrinsic}({addend.replace(",", " %z,")}{operand} %x, {operand} %y)
  store {result} %r, ptr %pc, align 1
  %next = add i64 %i, {32 if name == "vpmaddwd" else 64}
  %more = icmp ult i64 %next, %bytes
  br i1 %more, label %loop, label %done
done:
  ret void
}}"""


def product_ir(function, instruction, tiles="i8 0, i8 1, i8 2"):
    return f"""define void @{function}(ptr %c, ptr %a, ptr %b) {{
  call void @llvm.x86.tileloadd64(i8 0, ptr %c, i64 64)
  call void @llvm.x86.tileloadd64(i8 1, ptr %a, i64 64)
  call void @llvm.x86.tileloadd64(i8 2, ptr %b, i64 64)
  call void @llvm.x86.{instruction}({tiles})
  call void @llvm.x86.tilestored64(i8 0, ptr %c, i64 64)
  ret void
}}
"""


AMX_IR = """declare void @llvm.x86.ldtilecfg(ptr)
declare void @llvm.x86.tilerelease()
declare void @llvm.x86.tileloadd64(i8 immarg, ptr, i64)
declare void @llvm.x86.tilestored64(i8 immarg, ptr, i64)
define void @configure(ptr %config) {
  call void @llvm.x86.ldtilecfg(ptr %config)
  ret void
}
define void @release() {
  call void @llvm.x86.tilerelease()
  ret void
}
""" + "".join(
    f"declare void @llvm.x86.{name}(i8 immarg, i8 immarg, i8 immarg)\n{product_ir(name, name)}"
    for name in PRODUCTS
)


@pytest.fixture(scope="module")
def emulation():
    texts = {name: vector_ir(name) for name in VECTOR}
    texts["amx"] = AMX_IR + product_ir("aliased", "tdpbssd", "i8 0, i8 1, i8 1")
    files = {f"{name}.ll": module(text).encode() for name, text in texts.items()}
    named = {"vpdpbusd": "avx512.vnni.m1n16k4.u8s8.s32", "amx": "amx.m16n16k32.bf16.f32"}
    return Emulation(files, named)


def native(text, cpu, folder):
    (folder / "native.ll").write_text(module(text, cpu))
    tvm.runtime.load_module(str(folder / "native.ll")).write_to_file(str(folder / "native.o"))
    subprocess.run(["cc", "-shared", "native.o", "-o", "native.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "native.so"))


def call(library, name, c, a, b):
    c = c.copy()
    library[name](*(ctypes.c_void_p(x.ctypes.data) for x in (c, a, b)), ctypes.c_int64(c.nbytes))
    return c


def tile_config(shapes=((16, 64),) * 3, **changed_bytes):
    config = np.zeros(64, np.uint8)
    config[0] = 1
    for tile, (rows, width) in enumerate(shapes):
        config[48 + tile], config[16 + 2 * tile] = rows, width
    for at, value in changed_bytes.items():
        config[int(at.removeprefix("byte"))] = value
    return config.tobytes()


def awkward_operands(count, seed=0):
    """Any bits; values near 1, so that sums round; products near the denormals; special values."""
    rng = np.random.default_rng(seed)

    def floats(low, high, fraction_bits, shape):
        sign, exponent = rng.integers(0, 2, shape), rng.integers(low, high, shape)
        return (sign << 8 | exponent) << fraction_bits | rng.integers(0, 1 << fraction_bits, shape)

    def pairs(halves):
        return halves.astype(np.uint16).view(np.uint32)

    special = [0, 0x8000, 1, 0x807F, 0x80, 0x8080, 0x7F80, 0xFF80, 0x7FC1, 0x7F85, 0x7FFF, 0x3F80]
    c = [rng.integers(0, 2**32, count), floats(120, 135, 23, count), floats(0, 3, 23, count)]
    c += [np.full(count, 0x00800000), rng.choice(special, count) << 16]
    a, b = (
        [
            pairs(rng.integers(0, 2**16, 2 * count)),
            *(pairs(floats(*span, 7, 2 * count)) for span in ((120, 135), (56, 66), (49, 54))),
            pairs(rng.choice(special, 2 * count)),
        ]
        for _ in "ab"
    )
    return [np.concatenate(parts).astype(np.uint32) for parts in (c, a, b)]


@pytest.mark.parametrize("name", VECTOR)
def test_a_vector_instruction_equals_the_hardware_bit_for_bit(name, emulation, tmp_path):
    if not VECTOR[name][3] <= HOST_FLAGS:
        pytest.skip(f"this processor has no {name}")
    cpu = {"vpmaddwd": "haswell", "vdpbf16ps": "cooperlake"}.get(name, "cascadelake")
    operands = awkward_operands(1 << 18)
    expected = call(native(vector_ir(name), cpu, tmp_path), name, *operands)
    np.testing.assert_array_equal(call(emulation.library, name, *operands), expected)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_tile_product_equals_the_hardware(name, emulation, tmp_path):
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    if not {"amx_bf16", "amx_int8"} <= HOST_FLAGS or ctypes.CDLL(None).syscall(
        arch_prctl, request_permission, tile_data
    ):
        pytest.skip("this processor has no AMX")
    libraries = native(AMX_IR, "sapphirerapids", tmp_path), emulation.library
    for library in libraries:
        library.configure(tile_config())
    for operands in zip(*(x.reshape(-1, 256) for x in awkward_operands(4096)), strict=True):
        results = [call(library, name, *operands) for library in libraries]
        if name == "tdpbf16ps":  # the manual does not say which of several NaNs survives
            results = [x.view(np.float32) for x in results]
        np.testing.assert_array_equal(*results)
    libraries[0].release()


def bfloats(*values):
    return (np.array(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


@pytest.mark.parametrize(
    ("c", "a", "b", "expected"),
    [
        (1, (2, 3), (5, 7), 32),
        (2**24, (1, 1), (1, 1), 2**24),  # each product is rounded in, ties to even
        (2**24, (-1, 1), (2**24, 1), 0),  # the odd element is first
        (0, (2**-127, 0), (2**100, 0), 0),  # a denormal operand
        (2**-127, (2**-63, 0), (2**-63, 0), 2**-126),  # a denormal accumulator
        (0, (2**-64, 0), (2**-63, 0), 0),  # a denormal result
        (0, (np.inf, 0), (0, 0), np.nan),
    ],
)
def test_vdpbf16ps_rounds_and_flushes_as_specified(emulation, c, a, b, expected):
    operands = np.full(16, c, np.float32), np.tile(bfloats(*a), 16), np.tile(bfloats(*b), 16)
    np.testing.assert_array_equal(call(emulation.library, "vdpbf16ps", *operands), expected)


@pytest.mark.parametrize(
    ("name", "a_type", "b_type"),
    [("vpdpbusd", "u1", "i1"), ("vpdpwssd", "i2", "i2"), ("vpmaddwd", "i2", "i2")],
)
def test_integer_dot_products_wrap_and_never_saturate(emulation, name, a_type, b_type):
    c, a, b = awkward_operands(1024)
    a[0] = b[0] = 0x80008000
    sums = (a.view(a_type).astype(np.int64) * b.view(b_type)).reshape(len(c), -1).sum(axis=1)
    expected = (sums if name == "vpmaddwd" else sums + c).astype(np.uint32)
    np.testing.assert_array_equal(call(emulation.library, name, c, a, b), expected)


@pytest.mark.parametrize(("m", "n", "k"), [(16, 16, 16), (5, 3, 7)])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_tile_product_is_a_matmul_with_k_interleaved(emulation, name, m, n, k):
    rng = np.random.default_rng(0)
    if name == "tdpbf16ps":
        a, b = rng.integers(-9, 9, (2, 16, 32))
        stored, c = [bfloats(*x) for x in (a, b)], rng.integers(-9, 9, (16, 16)).astype("f4")
    else:
        bits = rng.integers(0, 256, (2, 16, 64), np.uint8)
        a, b = (x.view({"s": "i1", "u": "u1"}[s]) for x, s in zip(bits, name[4:6], strict=True))
        stored, c = [a, b], rng.integers(-9, 9, (16, 16), np.int32)
    a, b = (x.reshape(16, 16, -1).astype(np.int64) for x in (a, b))
    expected = c.copy()
    expected[:m, :n] += np.einsum("mkp,knp->mn", a[:m, :k], b[:k, :n])
    emulation.library.configure(tile_config([(m, 4 * n), (m, 4 * k), (k, 4 * n)]))
    np.testing.assert_array_equal(call(emulation.library, name, c, *stored), expected)
    emulation.finish()


def test_tdpbf16ps_sums_its_products_before_it_adds_them(emulation):
    ones = np.tile(bfloats(1), 512)
    emulation.library.configure(tile_config())
    result = call(emulation.library, "tdpbf16ps", np.full(256, 2**24, np.float32), ones, ones)
    np.testing.assert_array_equal(result, 2**24 + 32)


@pytest.mark.parametrize(
    ("config", "function", "fault"),
    [
        (tile_config(byte0=0), "tdpbssd", "before LDTILECFG"),
        (tile_config(byte0=2), "tdpbssd", "palette"),
        (tile_config(byte5=1), "tdpbssd", "reserved"),
        (tile_config(byte56=1), "tdpbssd", "reserved"),
        (tile_config(byte1=16), "tdpbssd", "start_row"),
        (tile_config([(17, 64)]), "tdpbssd", "over 16 x 64"),
        (tile_config([(16, 68)]), "tdpbssd", "over 16 x 64"),
        (tile_config([(16, 0)]), "tdpbssd", "not both"),
        (tile_config([(16, 62)] * 3), "tdpbssd", "whole dwords"),
        (tile_config([(16, 64)] * 2), "tdpbssd", "left out"),
        (tile_config([(16, 64), (16, 32), (16, 64)]), "tdpbssd", "do not agree"),
        (tile_config(), "aliased", "twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_faults_on_the_chip_fails_the_run(emulation, config, function, fault):
    emulation.library.configure(config)
    call(emulation.library, function, *np.zeros((3, 256), np.int32))
    with pytest.raises(TensorizeError, match=fault):
        emulation.finish()
    assert emulation.finish() == {}


def test_a_configuration_belongs_to_its_thread_until_it_is_released(emulation):
    arguments = (emulation.library, "tdpbssd", *np.zeros((3, 256), np.int32))
    emulation.library.configure(tile_config())
    other = threading.Thread(target=call, args=arguments)
    other.start()
    other.join()
    with pytest.raises(TensorizeError, match="before LDTILECFG"):
        emulation.finish()
    call(*arguments)
    emulation.finish()
    emulation.library.release()
    call(*arguments)
    with pytest.raises(TensorizeError, match="before LDTILECFG"):
        emulation.finish()


def test_counts_are_exact_across_threads_and_name_only_the_instruction(emulation):
    emulation.finish()
    arguments = (emulation.library, "vpdpbusd", *np.zeros((3, 16 * 50_000), np.int32))
    threads = [threading.Thread(target=call, args=arguments) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    emulation.library.configure(tile_config())
    for name in PRODUCTS:
        call(emulation.library, name, *np.zeros((3, 256), np.int32))
    assert emulation.finish() == {
        "avx512.vnni.m1n16k4.u8s8.s32": 200_000,
        "amx.m16n16k32.bf16.f32": 1,
    }


def test_an_unknown_intrinsic_is_refused_before_llvm_sees_it():
    with pytest.raises(TensorizeError, match=r"does not know llvm\.x86\.tcmmimfp16ps"):
        substitute("declare void @llvm.x86.tcmmimfp16ps(i8, i8, i8)")
