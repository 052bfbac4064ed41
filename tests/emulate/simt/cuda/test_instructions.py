"""The emulator's instructions against NumPy. nvcc must accept the same source."""

import itertools
import subprocess

import ml_dtypes
import numpy as np
import pytest
from support.cuda_kernels import CudaProgram
from support.ptx_types import TYPES

from tensorize.emulate.simt.device import KernelFault
from tensorize.targets.cuda import tools

# A third statement of the layouts, in the form that CUTLASS's MMA_Traits give them: (extent,
# stride) pairs, fastest first, from (lane, value) to a column-major place in [m, k] or [n, k].
ROWS_8x4 = ((4, 8), (8, 1))
ROWS_8x8 = ((4, 16), (8, 1), (2, 8))
ROWS_8x16 = ((4, 32), (8, 1), (4, 8))
ROWS_8x32 = ((4, 64), (8, 1), (8, 8))
ROWS_16x8 = ((4, 32), (8, 1), (2, 16), (2, 8))
INT8, INT4 = (list(itertools.product(pair, pair)) for pair in (("s8", "u8"), ("s4", "u4")))
FP8 = list(itertools.product(("e4m3", "e5m2"), repeat=2))
HALVES = [("f16", "f16"), ("bf16", "bf16")]
LAYOUTS = [
    ((16, 8, 8), HALVES, ROWS_16x8, ROWS_8x8),
    ((16, 8, 16), HALVES, (*ROWS_16x8, (2, 128)), (*ROWS_8x8, (2, 64))),
    ((16, 8, 8), [("tf32", "tf32")], ((4, 16), (8, 1), (2, 8), (2, 64)), (*ROWS_8x4, (2, 32))),
    ((8, 8, 4), [("f64", "f64")], ROWS_8x4, ROWS_8x4),
    ((8, 8, 16), INT8, ROWS_8x16, ROWS_8x16),
    ((16, 8, 32), INT8 + FP8, ((4, 64), (8, 1), (4, 16), (2, 8), (2, 256)), (*ROWS_8x16, (2, 128))),
    ((8, 8, 32), INT4, ROWS_8x32, ROWS_8x32),
    ((16, 8, 64), INT4, ((4, 128), (8, 1), (8, 16), (2, 8), (2, 512)), (*ROWS_8x32, (2, 256))),
]
WMMA_TYPES = {
    "f16": "half",
    "bf16": "__nv_bfloat16",
    "s8": "signed char",
    "u8": "unsigned char",
    "tf32": "precision::tf32",
    "f64": "double",
    "s4": "experimental::precision::s4",
    "u4": "experimental::precision::u4",
    "f32": "float",
    "s32": "int",
}
ORDERS = [("row", "col"), ("col", "row")]
WMMA = [
    *itertools.product(
        [(16, 16, 16), (32, 8, 16), (8, 32, 16)], ["f16", "bf16", "s8", "u8"], ORDERS
    ),
    *itertools.product([(16, 16, 8)], ["tf32"], ORDERS),
    *itertools.product([(8, 8, 4)], ["f64"], ORDERS),
    *itertools.product([(8, 8, 32)], ["s4", "u4"], ORDERS[:1]),
]
STRIDE = 64
KERNEL = 'extern "C" __global__ void'


def accumulator(a):
    return "f64" if a == "f64" else "s32" if a[0] in "su" else "f32"


def bits(name):
    return 4 if name in ("s4", "u4") else 8 * np.dtype(TYPES[name]).itemsize


def registry_name(family, shape, a, b):
    return "{}.m{}n{}k{}.".format(family, *shape) + f"{a}{b * (bits(a) <= 8)}.{accumulator(a)}"


MMA = {
    registry_name("mma", shape, a, b): (shape, a, b, of_a, of_b)
    for shape, pairs, of_a, of_b in LAYOUTS
    for a, b in pairs
}


def mma_kernel(name):
    (m, n, k), a, b, *_ = MMA[name]
    c, width = accumulator(a), 64 if a == "f64" else 32
    counts = {
        "c": m * n // 32,
        "a": m * k * bits(a) // 32 // width,
        "b": n * k * bits(b) // 32 // width,
    }
    numbers = itertools.count()
    held = {x: ",".join(f"%{next(numbers)}" for _ in range(count)) for x, count in counts.items()}
    word, letter = ("double", "d") if a == "f64" else ("unsigned", "r")
    bound = {
        x: ", ".join(f'"{mode}"({x}[threadIdx.x * {counts[x]} + {i}])' for i in range(counts[x]))
        for x, mode in {"a": letter, "b": letter, "c": "+f" if c == "f32" else f"+{letter}"}.items()
    }
    return f"""{KERNEL} {name.replace(".", "_")}({word}* a, {word}* b, {WMMA_TYPES[c]}* c) {{
      asm volatile("mma.sync.aligned.m{m}n{n}k{k}.row.col.{c}.{a}.{b}.{c} "
          "{{{held["c"]}}}, {{{held["a"]}}}, {{{held["b"]}}}, {{{held["c"]}}};"
          : {bound["c"]} : {bound["a"]}, {bound["b"]});
    }}
    """


def wmma_symbol(shape, kind, orders):
    return "_".join([registry_name("wmma", shape, kind, kind).replace(".", "_"), *orders])


def wmma_kernel(shape, kind, orders):
    stored = {"tf32": "float", "s4": "char", "u4": "char"}.get(kind, WMMA_TYPES[kind])
    sizes, c = ", ".join(map(str, shape)), WMMA_TYPES[accumulator(kind)]
    return f"""{KERNEL} {wmma_symbol(shape, kind, orders)}({stored}* a, {stored}* b, {c}* c) {{
      fragment<matrix_a, {sizes}, {WMMA_TYPES[kind]}, {orders[0]}_major> x;
      fragment<matrix_b, {sizes}, {WMMA_TYPES[kind]}, {orders[1]}_major> y;
      fragment<accumulator, {sizes}, {c}> z;
      load_matrix_sync(x, a, {STRIDE});
      load_matrix_sync(y, b, {STRIDE});
      load_matrix_sync(z, c, {STRIDE}, mem_{orders[0]}_major);
      mma_sync(z, x, y, z);
      store_matrix_sync(c, z, {STRIDE}, mem_{orders[0]}_major);
    }}
    """


def ldmatrix_kernel(count, transposed):
    results = ",".join(f"%{i}" for i in range(count))
    bound = ", ".join(f'"=r"(out[threadIdx.x * {count} + {i}])' for i in range(count))
    return f"""extern "C" __global__ void ldmatrix_{count}_{transposed}(
        uint4* in, int* rows, unsigned* out) {{
      extern __shared__ __align__(16) uint4 s[];
      s[threadIdx.x] = in[threadIdx.x];
      __syncwarp();
      asm volatile("ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposed}.shared.b16 "
          "{{{results}}}, [%{count}];"
          : {bound} : "r"((unsigned)__cvta_generic_to_shared(s + rows[threadIdx.x])));
    }}
    """


OTHERS = r"""
extern "C" __global__ void shuffles(double* out) {
  int t = threadIdx.y * 8 + threadIdx.x;
  out[t] = __shfl_xor_sync(~0u, t + 0.5, 5);
  out[64 + t] = __shfl_sync(~0u, t, 11, 8);
  out[128 + t] = __shfl_down_sync(~0u, (long long)t, 3, 16);
  out[192 + t] = __shfl_up_sync(~0u, float(t), 2);
  out[256 + t] = __ballot_sync(~0u, t % 32 < t / 32 + 3);
}
extern "C" __global__ void atomics(float* sum, long long* most, int* count) {
  __shared__ int own;
  if (threadIdx.x == 0) own = 0;
  __syncthreads();
  atomicAdd(&own, 1);
  atomicAdd(sum, 0.5f);
  atomicMax(most, blockIdx.x * 100ll + threadIdx.x);
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(count, own);
}
extern "C" __global__ void narrow(float* in, half* h, nv_bfloat16* b, unsigned* t, float* back) {
  int i = blockIdx.x * 32 + threadIdx.x;
  h[i] = (half)in[i];
  b[i] = __float2bfloat16(in[i]);
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(t[i]) : "f"(in[i]));
  back[i] = (float)(h[i] * h[i]);
}
extern "C" __global__ void pairs_of_powers(float* x, unsigned* h, unsigned* b) {
  float low = x[0];
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x[threadIdx.x + 1]));
  if (threadIdx.x) return;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(*h) : "f"(x[1]), "f"(low));
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(*b) : "f"(x[1]), "f"(low));
}
extern "C" __global__ void copies(unsigned* in, unsigned* out) {
  __shared__ alignas(16) unsigned s[128];
  int t = threadIdx.x;
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;\n cp.async.wait_all;"
      :: "r"((unsigned)__cvta_generic_to_shared(s + 4 * t)), "l"(in + 4 * t), "r"(t % 5 * 4));
  ((uint4*)out)[t] = ((uint4*)s)[t];
}
extern "C" __global__ void wmma_loads(half* a, int* how) {
  fragment<matrix_a, 16, 16, 16, half, row_major> x;
  load_matrix_sync(x, a + how[0] + threadIdx.x * how[1], how[2]);
}
"""
LDMATRIX = list(itertools.product([1, 2, 4], [0, 1]))
SOURCE = "".join(
    [
        "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n#include <mma.h>\n",
        "using namespace nvcuda::wmma;\n",
        *map(mma_kernel, MMA),
        *(wmma_kernel(*case) for case in WMMA),
        *(ldmatrix_kernel(*case) for case in LDMATRIX),
        OTHERS,
    ]
)


@pytest.fixture(scope="module")
def program():
    return CudaProgram(SOURCE, 89)


def draw(shape, name, seed):
    """Integers, over the whole range of an integer type, so that every sum is exact."""
    info = ml_dtypes.iinfo(TYPES[name]) if name[0] in "su" and name != "s32" else None
    low, high = (info.min, info.max) if info else (-7, 7)
    return np.random.default_rng(seed).integers(low, high + 1, shape)


def stored(values, name):
    if bits(name) > 4:
        return np.ascontiguousarray(values.astype(TYPES[name]))
    nibbles = values.reshape(-1).astype(np.uint8) & 15
    return nibbles[::2] | nibbles[1::2] << 4


def by_lane(matrix, layout):
    places = np.zeros(1, int)
    for extent, stride in layout:
        places = (np.arange(extent)[:, None] * stride + places).reshape(-1)
    return matrix.reshape(-1, order="F")[places.reshape(-1, 32).T].copy()


def test_nvcc_accepts_the_same_source(tmp_path):
    (tmp_path / "k.cu").write_text(SOURCE)
    command = [tools.nvcc((12, 4)).path, "-cubin", "-arch=sm_89", "k.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", MMA)
def test_mma(program, name):
    (m, n, k), a, b, of_a, of_b = MMA[name]
    x, y, z = draw((m, k), a, 0), draw((n, k), b, 1), draw((m, n), accumulator(a), 2)
    of_c = ROWS_16x8 if m == 16 else ROWS_8x8
    out = stored(by_lane(z, of_c), accumulator(a))
    operands = [stored(by_lane(x, of_a), a), stored(by_lane(y, of_b), b), out]
    counts = program.launch(name.replace(".", "_"), [1], [32], 0, operands)
    np.testing.assert_array_equal(out, by_lane(x @ y.T + z, of_c))
    assert counts.executed == {name: 1}


@pytest.mark.parametrize(
    "name", ["mma.m16n8k16.f16.f32", "mma.m16n8k32.e4m3e5m2.f32", "mma.m16n8k32.e5m2e4m3.f32"]
)
def test_mma_reads_subnormals_infinities_and_nans(program, name):
    (m, n, k), a, b, of_a, of_b = MMA[name]
    x, y = np.zeros((m, k), TYPES[a]), np.ones((n, k), TYPES[b])
    info = ml_dtypes.finfo(TYPES[a])
    x[:6, 3] = [
        info.smallest_subnormal,
        -info.smallest_subnormal * 3,
        info.tiny,
        info.max,
        np.nan,
        -np.inf,
    ]
    out = np.zeros((32, 4), "float32")
    program.launch(name.replace(".", "_"), [1], [32], 0, [by_lane(x, of_a), by_lane(y, of_b), out])
    expected = np.repeat(x[:, 3:4].astype("float32"), n, axis=1)
    np.testing.assert_array_equal(out, by_lane(expected, ROWS_16x8))


@pytest.mark.parametrize(
    "capability, start, expected",
    [(89, 2**13, 2**13 + 32), (89, 2**14, 2**14), (90, 2**14, 2**14 + 32)],
)
def test_ada_drops_what_lies_14_bits_below_a_sum_of_fp8(capability, start, expected):
    name = "mma.m16n8k32.e4m3e4m3.f32"
    a, b = np.ones((32, 16), TYPES["e4m3"]), np.ones((32, 8), TYPES["e4m3"])
    out = np.full((32, 4), start, "float32")
    program = CudaProgram(mma_kernel(name), capability)
    program.launch(name.replace(".", "_"), [1], [32], 0, [a, b, out])
    assert (out == expected).all()


def test_tf32_ignores_the_low_bits(program):
    a, b = np.full((32, 4), 1 + 2**-10 + 2**-11, "float32"), np.ones((32, 2), "float32")
    out = np.zeros((32, 4), "float32")
    program.launch("mma_m16n8k8_tf32_f32", [1], [32], 0, [a, b, out])
    assert (out == 8 * (1 + 2**-10)).all()


@pytest.mark.parametrize("shape, kind, orders", WMMA)
def test_wmma(program, shape, kind, orders):
    (m, n, k), c = shape, accumulator(kind)
    x, y, z = (draw((STRIDE, STRIDE), name, seed) for seed, name in enumerate((kind, kind, c)))
    out = stored(z, c)
    operands = [stored(x, kind), stored(y, kind), out]
    counts = program.launch(wmma_symbol(shape, kind, orders), [1], [32], 0, operands)
    x, y, z, out = (x, y.T, z, out) if orders[0] == "row" else (x.T, y, z.T, out.T)
    z[:m, :n] += x[:m, :k] @ y[:k, :n]
    np.testing.assert_array_equal(out, z)
    assert counts.executed == {registry_name("wmma", shape, kind, kind): 1}


@pytest.mark.parametrize(
    "how, kind",
    [
        ([8, 0, 16], "misaligned"),
        ([0, 0, 20], "misaligned"),
        ([0, 16, 16], "operand"),
        ([16, 0, 32], "out-of-bounds"),
    ],
)
def test_wmma_checks_its_address_and_stride(program, how, kind):
    tile = np.zeros(16 * 32 - 16, "float16")
    program.launch("wmma_loads", [1], [32], 0, [tile, np.int32([0, 0, 32])])
    with pytest.raises(KernelFault) as caught:
        program.launch("wmma_loads", [1], [32], 0, [tile, np.int32(how)])
    assert caught.value.kind == kind


@pytest.mark.parametrize("count, transposed", LDMATRIX)
def test_ldmatrix(program, count, transposed):
    values = np.arange(256, dtype="uint16").reshape(32, 8)
    rows = np.random.default_rng(0).permutation(32).astype("int32")
    out = np.zeros((32, count, 2), "uint16")
    program.launch(f"ldmatrix_{count}_{transposed}", [1], [32], 512, [values, rows, out])
    for i, matrix in enumerate(values[rows].reshape(4, 8, 8)[:count]):
        expected = by_lane(matrix.T if transposed else matrix, ROWS_8x8)
        np.testing.assert_array_equal(out[:, i], expected)


def test_shuffles(program):
    out, t = np.zeros((5, 64)), np.arange(64)
    program.launch("shuffles", [1], [8, 8], 0, [out])
    down, up = np.where(t % 16 < 13, t + 3, t), np.where(t % 32 >= 2, t - 2, t)
    np.testing.assert_array_equal(out, [(t ^ 5) + 0.5, t // 8 * 8 + 3, down, up, 7 + t // 32 * 8])


def test_atomics(program):
    results = [np.zeros(1, "float32"), np.zeros(1, "int64"), np.zeros(1, "int32")]
    program.launch("atomics", [500], [96], 0, results)
    assert [x[0] for x in results] == [24000, 49995, 48000]


@np.errstate(over="ignore")
def test_narrowing_rounds_as_numpy_does(program):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal(4096) * 10.0 ** rng.integers(-9, 7, 4096)).astype("float32")
    x[:5] = [1 + 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, -np.inf, -0.0]
    h, b = np.zeros(4096, "float16"), np.zeros(4096, ml_dtypes.bfloat16)
    t, back = np.zeros((2, 4096), "float32")
    program.launch("narrow", [128], [32], 0, [x, h, b, t, back])
    assert h.tobytes() == x.astype("float16").tobytes()
    assert b.tobytes() == x.astype(ml_dtypes.bfloat16).tobytes()
    np.testing.assert_array_equal(back, h * h)
    fraction, exponent = np.frexp(x.astype("float64"))
    away = np.copysign(np.floor(abs(fraction) * 2048 + 0.5), x)
    np.testing.assert_array_equal(t, np.ldexp(away, exponent - 11))


def test_exp2_flushes_and_a_pair_has_its_first_source_on_top(program):
    x = np.float32([0.1, 3, -126, -127, -np.inf])
    h, b = np.zeros(2, "float16"), np.zeros(2, ml_dtypes.bfloat16)
    program.launch("pairs_of_powers", [1], [4], 0, [x, h, b])
    assert list(x[1:]) == [8, 2.0**-126, 0, 0]
    assert [h.tobytes(), b.tobytes()] == [x[:2].astype(y.dtype).tobytes() for y in (h, b)]


def test_a_short_copy_fills_with_zeros(program):
    given, out = np.arange(1, 129, dtype="uint32").reshape(32, 4), np.ones((32, 4), "uint32")
    program.launch("copies", [1], [32], 0, [given, out])
    np.testing.assert_array_equal(out, given * (np.arange(4) < np.arange(32)[:, None] % 5))
