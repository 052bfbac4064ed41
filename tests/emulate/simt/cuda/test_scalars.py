"""What each lane computes for itself, as nvcc writes it, against NumPy and Python's integers."""

import ml_dtypes
import numpy as np
import pytest
from scipy import special
from support.cuda_kernels import CudaProgram

COUNT = 512
C_TYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float32": "float",
    "float64": "double",
    "float16": "half",
    "bfloat16": "nv_bfloat16",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
    "float6_e2m3fn": "__nv_fp6_e2m3",
    "float6_e3m2fn": "__nv_fp6_e3m2",
    "float4_e2m1fn": "__nv_fp4_e2m1",
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def arity(function):
    if hasattr(function, "nin"):
        return function.nin
    return function.__code__.co_argcount - len(function.__defaults__ or ())


def each(function):
    """On Python's own integers, which never wrap."""

    def mapped(*arrays):
        return [function(*x) for x in zip(*(y.tolist() for y in arrays), strict=True)]

    mapped.nin = arity(function)
    return mapped


def cut_quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def permuted(a, b, c):
    return sum(((b << 32 | a) >> 8 * (c >> 4 * i & 7) & 255) << 8 * i for i in range(4))


def signed_bytes(word):
    return np.frombuffer(word.to_bytes(4, "little", signed=True), "int8").tolist()


def directed(exact, towards):
    """The float32 next to an exact float64, on one side."""
    near = exact.astype("float32")
    is_past = near > exact if towards < 0 else near < exact
    return np.where(is_past, np.nextafter(near, np.float32(towards * np.inf)), near)


def saturated(x, dtype):
    info = np.iinfo(dtype)
    return [0 if v != v else int(min(max(v, info.min), info.max)) for v in x.tolist()]


def finite(dtype):
    most = float(ml_dtypes.finfo(dtype).max)
    return lambda a: np.nan_to_num(a, nan=0).clip(-most, most).astype(dtype)


def wide(x):
    return x.astype("float64")


def ptx(text, *letters):
    """An expression for one instruction, whose result is of the first letter."""
    kind = {"r": "unsigned", "l": "uint64_t", "f": "float", "h": "uint16_t"}[letters[0]]
    inputs = ", ".join(
        f'"{letter}"({name})' for letter, name in zip(letters[1:], "abc", strict=False)
    )
    return f'[&] {{ {kind} d; asm("{text};" : "={letters[0]}"(d) : {inputs}); return d; }}()'


# The expression, the types of `a`, `b` and `c`, the result's, and the reference.
EXACT = [
    *(
        case
        for t, u in [
            ("int32", "uint32"),
            ("uint32", "uint32"),
            ("int64", "uint64"),
            ("uint64", "uint64"),
            ("int16", "uint16"),
        ]
        for bits in [np.iinfo(t).bits]
        for case in [
            (f"({u}_t)a * b + c", t, t, each(lambda a, b, c: a * b + c)),
            ("a / (b >> 3 | 2)", t, t, each(lambda a, b: cut_quotient(a, b >> 3 | 2))),
            (
                "a % (b >> 3 | 2)",
                t,
                t,
                each(lambda a, b: a - cut_quotient(a, b >> 3 | 2) * (b >> 3 | 2)),
            ),
            ("a / 7", t, t, each(lambda a: cut_quotient(a, 7))),
            (f"a >> (b & {bits - 1})", t, t, each(lambda a, b, bits=bits: a >> b % bits)),
            (f"({u}_t)a << (b & {bits - 1})", t, t, each(lambda a, b, bits=bits: a << b % bits)),
            (
                "a < b ? max(a, c) : ~min(b, c)",
                t,
                t,
                each(lambda a, b, c: max(a, c) if a < b else ~min(b, c)),
            ),
            ("a", t, "float32", lambda a: a.astype("float32")),
            ("a", t, "float64", wide),
            ("(int8_t)a", t, "int64", lambda a: a.astype("int8")),
        ]
    ),
    ("__mulhi(a, b)", "int32", "int32", each(lambda a, b: a * b >> 32)),
    ("__umul64hi(a, b)", "uint64", "uint64", each(lambda a, b: a * b >> 64)),
    ("__mul64hi(a, b)", "int64", "int64", each(lambda a, b: a * b >> 64)),
    (
        "((__uint128_t)a * b + ((__uint128_t)c << 63)) >> 64",
        "uint64",
        "uint64",
        each(lambda a, b, c: a * b + (c << 63) >> 64),
    ),
    (
        "(((__uint128_t)a << 40) - ((__uint128_t)b << 50)) >> 60",
        "uint64",
        "uint64",
        each(lambda a, b: (a << 40) - (b << 50) >> 60),
    ),
    ("(int64_t)a * b", "int32", "int64", each(lambda a, b: a * b)),
    ("__umul24(a, b)", "uint32", "uint32", each(lambda a, b: a % 2**24 * (b % 2**24))),
    ("abs(a | 1)", "int32", "int32", each(lambda a: abs(a | 1))),
    ("__sad(a, b, c)", "int32", "uint32", each(lambda a, b, c: abs(a - b) + c)),
    (
        "__popcll(a) + 100 * __clzll(a)",
        "uint64",
        "int32",
        each(lambda a: a.bit_count() + 100 * (64 - a.bit_length())),
    ),
    ("__ffs(a)", "uint32", "int32", each(lambda a: (a & -a).bit_length())),
    ("__brev(a)", "uint32", "uint32", each(lambda a: int(f"{a:032b}"[::-1], 2))),
    ("__byte_perm(a, b, c)", "uint32", "uint32", each(permuted)),
    (
        "__funnelshift_l(a, b, c)",
        "uint32",
        "uint32",
        each(lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
    ),
    (
        "__funnelshift_rc(a, b, c % 40)",
        "uint32",
        "uint32",
        each(lambda a, b, c: (b << 32 | a) >> min(c % 40, 32)),
    ),
    (
        "__dp4a(a, b, c)",
        "int32",
        "int32",
        each(lambda a, b, c: c + int(np.dot(signed_bytes(a), signed_bytes(b)))),
    ),
    (
        ptx("bfe.s32 %0, %1, 7, 9", "r", "r"),
        "uint32",
        "int32",
        each(lambda a: ((a >> 7 & 511) ^ 256) - 256),
    ),
    (ptx("bfe.s32 %0, %1, 28, 9", "r", "r"), "int32", "int32", each(lambda a: a >> 28)),
    (
        ptx("bfi.b32 %0, %1, %2, 28, 9", "r", "r", "r"),
        "uint32",
        "uint32",
        each(lambda a, b: a << 28 | b % 2**28),
    ),
    (
        ptx("bfind.s32 %0, %1", "r", "r"),
        "int32",
        "int32",
        each(lambda a: (~a if a < 0 else a).bit_length() - 1),
    ),
    (
        ptx("lop3.b32 %0, %1, %2, %3, 0x6a", "r", "r", "r", "r"),
        "uint32",
        "uint32",
        lambda a, b, c: a & b ^ c,
    ),
    (ptx("prmt.b32 %0, %1, 0, 0xbbb3", "r", "r"), "int32", "int32", lambda a: a >> 24),
    (
        ptx("add.sat.s32 %0, %1, %2", "r", "r", "r"),
        "int32",
        "int32",
        each(lambda a, b: min(max(a + b, -(2**31)), 2**31 - 1)),
    ),
    (ptx("cvt.sat.u8.s32 %0, %1", "r", "r"), "int32", "int32", lambda a: a.clip(0, 255)),
    (
        ptx("cvt.pack.sat.s16.s32 %0, %1, %2", "r", "r", "r"),
        "int32",
        "uint32",
        lambda a, b: a.clip(-32768, 32767) << 16 | b.clip(-32768, 32767) & 65535,
    ),
    (
        ptx("shr.u32 %0, %1, %2", "r", "r", "r"),
        "uint32",
        "uint32",
        each(lambda a, b: a >> min(b, 32)),
    ),
    *(
        case
        for t in ("float32", "float64")
        for case in [
            ("a / b", t, t, np.divide),
            ("sqrt(a)", t, t, np.sqrt),
            ("fmin(a, b) + fmax(a, c)", t, t, lambda a, b, c: np.fmin(a, b) + np.fmax(a, c)),
            (
                "copysign(a, b == b ? b : 1)",
                t,
                t,
                lambda a, b: np.copysign(a, np.where(b == b, b, 1)),
            ),
            ("fmod(a, b)", t, t, np.fmod),
            *(
                (f"{name}(a)", t, t, getattr(np, name))
                for name in ("floor", "ceil", "trunc", "rint")
            ),
            (
                "(a <= b) + 2 * !(a > c) + 4 * isinf(a) + 8 * (a != b)",
                t,
                "int32",
                lambda a, b, c: (a <= b) + 2 * ~(a > c) + 4 * np.isinf(a) + 8 * (a != b),
            ),
            ("a == a ? (int64_t)a : 0", t, "int64", lambda a: saturated(a, "int64")),
            ("a == a ? (uint32_t)a : 0", t, "uint32", lambda a: saturated(a, "uint32")),
            ("a", t, "float16", lambda a: a.astype("float16")),
        ]
    ),
    ("a", "float64", "float32", lambda a: a.astype("float32")),
    ("__double2float_ru(a)", "float64", "float32", lambda a: directed(a, 1)),
    ("__fmul_rd(a, b)", "float32", "float32", lambda a, b: directed(wide(a) * b, -1)),
    ("__int2float_ru(a)", "int32", "float32", lambda a: directed(wide(a), 1)),
    ("__float2int_rn(a)", "float32", "int32", lambda a: saturated(np.rint(a), "int32")),
    ("__saturatef(a)", "float32", "float32", lambda a: np.nan_to_num(a).clip(0, 1)),
    (
        ptx("mul.ftz.f32 %0, %1, 0f3F800000", "f", "f"),
        "float32",
        "float32",
        lambda a: a * (abs(a) >= 2.0**-126),
    ),
    (ptx("max.NaN.f32 %0, %1, %2", "f", "f", "f"), "float32", "float32", np.maximum),
    (
        "__float2half_rz(a)",
        "float32",
        "float16",
        lambda a: np.where(
            abs(wide(h := a.astype("float16"))) > abs(a), np.nextafter(h, np.float16(0)), h
        ),
    ),
    *(
        case
        for t, pair in [("float16", "half2"), ("bfloat16", "nv_bfloat162")]
        for case in [
            ("a", "float32", t, lambda a, t=t: a.astype(t)),
            ("a", t, "float32", lambda a: a.astype("float32")),
            ("a + b", t, t, np.add),
            (f"__hmul2({pair}(c, a), {pair}(c, b)).y", t, t, lambda a, b, c: a * b),
            ("__hmax(-a, __habs(b))", t, t, lambda a, b: np.fmax(-wide(a), abs(wide(b)))),
            ("a < b", t, "int32", np.less),
        ]
    ),
    ("__hfma(a, b, c)", "float16", "float16", lambda a, b, c: wide(a) * b + c),
    *(
        case
        for t in list(C_TYPES)[-5:]
        for case in [
            (f"{C_TYPES[t]}(a == a ? a : 0)", "float32", t, finite(t)),
            ("float(a)", t, "float32", lambda a: a.astype("float32")),
        ]
    ),
]
FUNCTIONS = {"exp": np.exp, "log": np.log, "sin": np.sin, "tan": np.tan, "tanh": np.tanh}
FUNCTIONS |= {"erf": special.erf, "log1p": np.log1p, "cbrt": np.cbrt, "atan": np.arctan}
NEAR = [
    (f"{name}({', '.join('ab'[: function.nin])})", t, t, function)
    for t in ("float32", "float64")
    for name, function in (FUNCTIONS | {"pow": np.power, "hypot": np.hypot}).items()
]
HEADER = "#include <cstdint>\n" + "".join(
    f"#include <cuda_{x}.h>\n" for x in ("fp16", "bf16", "fp8", "fp6", "fp4")
)
SOURCE = HEADER + "".join(
    f'extern "C" __global__ void k{number}({C_TYPES[given]}* x, {C_TYPES[made]}* y) {{'
    f"int i = blockIdx.x * 64 + threadIdx.x;"
    f"auto a = x[i], b = x[i + {COUNT}], c = x[i + {2 * COUNT}];"
    f"y[i] = {text}; }}\n"
    for number, (text, given, made, _) in enumerate(EXACT + NEAR)
)


@pytest.fixture(scope="module", params=[100, pytest.param(80, marks=pytest.mark.slow)])
def program(request):
    """The older chip has long sequences where the newer has an instruction."""
    return CudaProgram(SOURCE, request.param)


def drawn(dtype):
    """Any bits, small numbers and the ends of the range."""
    random, dtype = np.random.default_rng(0), np.dtype(dtype)
    is_float = "float" in dtype.name
    info = ml_dtypes.finfo(dtype) if is_float else np.iinfo(dtype)
    any_bits = random.integers(0, min(256, 2**info.bits), (3, COUNT * dtype.itemsize), "uint8")
    x = any_bits.view(dtype)
    x[:, : COUNT // 2] = (
        (random.integers(-160, 160, (3, COUNT // 2)) / 16)
        .astype("int64" if not is_float else "f8")
        .astype(dtype)
    )
    ends = [
        0,
        info.min,
        info.max,
        *([np.inf, -np.inf, np.nan, info.smallest_subnormal] if is_float else []),
    ]
    x[:, -64:] = random.choice(np.array(ends, dtype), (3, 64))
    return x


def results(program, number):
    _, given, made, reference = (EXACT + NEAR)[number]
    x, y = drawn(given), np.zeros(COUNT, made)
    program.launch(f"k{number}", [COUNT // 64], [64], 0, [x, y])
    return x, y, reference


@pytest.mark.parametrize("number", range(len(EXACT)), ids=[f"{x[1]}:{x[0][:40]}" for x in EXACT])
def test_exact(program, number):
    x, y, reference = results(program, number)
    expected = reference(*x[: arity(reference)])
    if isinstance(expected, list):
        expected = np.array([v % 2**64 for v in expected], "uint64")
    expected = expected.astype(y.dtype)
    np.testing.assert_array_equal(
        *(wide(z) if "float" in y.dtype.name else z for z in (y, expected))
    )


@pytest.mark.parametrize("number", range(len(NEAR)), ids=[f"{x[1]}:{x[0]}" for x in NEAR])
def test_the_librarys_functions(program, number):
    x, y, reference = results(program, len(EXACT) + number)
    expected, info = reference(*wide(x[: reference.nin])).astype(y.dtype), np.finfo(y.dtype)
    y, expected = (z.clip(-info.max, info.max) for z in (y, expected))
    np.testing.assert_allclose(y, expected, rtol=6 * info.eps, atol=info.tiny)
