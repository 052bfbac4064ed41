// CUDA's mathematics and its 16-bit floats. <cmath> would double the time that a kernel takes to
// compile, so the host's library is reached through the compiler's built-ins.
#pragma once

#define SIMT_UNARY(name)                                                \
  SIMT_INLINE float name##f(float x) { return __builtin_##name##f(x); } \
  SIMT_INLINE float name(float x) { return __builtin_##name##f(x); }    \
  SIMT_INLINE double name(double x) { return __builtin_##name(x); }
#define SIMT_BINARY(name)                                                           \
  SIMT_INLINE float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
  SIMT_INLINE float name(float x, float y) { return __builtin_##name##f(x, y); }    \
  SIMT_INLINE double name(double x, double y) { return __builtin_##name(x, y); }
SIMT_UNARY(exp)
SIMT_UNARY(exp2)
SIMT_UNARY(exp10)
SIMT_UNARY(expm1)
SIMT_UNARY(erf)
SIMT_UNARY(erfc)
SIMT_UNARY(log)
SIMT_UNARY(log2)
SIMT_UNARY(log10)
SIMT_UNARY(log1p)
SIMT_UNARY(sqrt)
SIMT_UNARY(cbrt)
SIMT_UNARY(sin)
SIMT_UNARY(cos)
SIMT_UNARY(tan)
SIMT_UNARY(asin)
SIMT_UNARY(acos)
SIMT_UNARY(atan)
SIMT_UNARY(sinh)
SIMT_UNARY(cosh)
SIMT_UNARY(tanh)
SIMT_UNARY(asinh)
SIMT_UNARY(acosh)
SIMT_UNARY(atanh)
SIMT_UNARY(floor)
SIMT_UNARY(ceil)
SIMT_UNARY(trunc)
SIMT_UNARY(round)
SIMT_UNARY(rint)
SIMT_UNARY(nearbyint)
SIMT_UNARY(fabs)
SIMT_BINARY(pow)
SIMT_BINARY(fmod)
SIMT_BINARY(fmax)
SIMT_BINARY(fmin)
SIMT_BINARY(atan2)
SIMT_BINARY(copysign)
SIMT_BINARY(hypot)
SIMT_BINARY(nextafter)
SIMT_BINARY(remainder)
SIMT_INLINE float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
SIMT_INLINE float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
SIMT_INLINE double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
SIMT_INLINE float ldexpf(float x, int n) { return __builtin_ldexpf(x, n); }
SIMT_INLINE double ldexp(double x, int n) { return __builtin_ldexp(x, n); }
SIMT_INLINE float rsqrtf(float x) { return 1 / sqrtf(x); }
SIMT_INLINE double rsqrt(double x) { return 1 / sqrt(x); }
template <class T> SIMT_INLINE bool isnan(T x) { return __builtin_isnan(x); }
template <class T> SIMT_INLINE bool isinf(T x) { return __builtin_isinf(x); }
template <class T> SIMT_INLINE bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> SIMT_INLINE bool signbit(T x) { return __builtin_signbit(x); }
template <class T> SIMT_INLINE T abs(T x) { return x <= 0 ? 0 - x : x; }
SIMT_INLINE long long llabs(long long x) { return abs(x); }

// The chip's fast approximations are exact here.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __powf powf
#define __fmaf_rn fmaf
#define __fsqrt_rn sqrtf
SIMT_INLINE float __fdividef(float x, float y) { return x / y; }
SIMT_INLINE float __fdiv_rn(float x, float y) { return x / y; }
SIMT_INLINE float __fadd_rn(float x, float y) { return x + y; }
SIMT_INLINE float __fmul_rn(float x, float y) { return x * y; }

#define CUDART_INF_F __builtin_inff()
#define CUDART_INF __builtin_inf()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_NAN __builtin_nan("")
#define INFINITY CUDART_INF_F
#define NAN CUDART_NAN_F

// As on the chip, a NaN loses to a number.
#define SIMT_EXTREME(name, compare)                                                       \
  template <class A, class B,                                                             \
            class = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>>> \
  SIMT_INLINE auto name(A a, B b) {                                                       \
    decltype(a + b) x = a, y = b;                                                         \
    return x compare y || y != y ? x : y;                                                 \
  }
SIMT_EXTREME(max, >)
SIMT_EXTREME(min, <)

SIMT_INLINE unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
SIMT_INLINE int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
SIMT_INLINE float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
SIMT_INLINE float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
SIMT_INLINE long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
SIMT_INLINE double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
SIMT_INLINE int __popc(unsigned x) { return __builtin_popcount(x); }
SIMT_INLINE int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
SIMT_INLINE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
SIMT_INLINE int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
SIMT_INLINE int __ffs(int x) { return __builtin_ffs(x); }
SIMT_INLINE unsigned __umulhi(unsigned x, unsigned y) { return uint64_t(x) * y >> 32; }

#define SIMT_ARITHMETIC(T, op)                                                     \
  friend SIMT_INLINE T operator op(T a, T b) { return T(double(a) op double(b)); } \
  friend SIMT_INLINE T& operator op## = (T & a, T b) { return a = a op b; }
#define SIMT_FLOAT16(T, T2, widen, narrow)                                              \
  struct T {                                                                            \
    uint16_t bits;                                                                      \
    T() = default;                                                                      \
    template <class From, class = std::enable_if_t<std::is_convertible_v<From, float>>> \
    SIMT_INLINE T(From value) : bits(ptx::narrow(value)) {}                             \
    SIMT_INLINE operator float() const { return ptx::widen(bits); }                     \
    friend SIMT_INLINE T operator-(T a) { return a.bits ^= 0x8000, a; }                 \
    SIMT_ARITHMETIC(T, +)                                                               \
    SIMT_ARITHMETIC(T, -)                                                               \
    SIMT_ARITHMETIC(T, *)                                                               \
    SIMT_ARITHMETIC(T, /)                                                               \
  };                                                                                    \
  struct alignas(4) T2 {                                                                \
    T x, y;                                                                             \
    T2() = default;                                                                     \
    SIMT_INLINE T2(T x, T y) : x(x), y(y) {}                                            \
  };                                                                                    \
  SIMT_INLINE bool __hgt(T a, T b) { return a > b; }                                    \
  SIMT_INLINE bool __hlt(T a, T b) { return a < b; }                                    \
  SIMT_INLINE bool __hisnan(T a) { return a != a; }                                     \
  SIMT_INLINE T __hmax(T a, T b) { return fmaxf(a, b); }                                \
  SIMT_INLINE T __hmin(T a, T b) { return fminf(a, b); }                                \
  SIMT_INLINE T __habs(T a) { return fabsf(a); }                                        \
  SIMT_INLINE T hexp(T a) { return expf(a); }                                           \
  SIMT_INLINE T hlog(T a) { return logf(a); }                                           \
  SIMT_INLINE T hsin(T a) { return sinf(a); }                                           \
  SIMT_INLINE T hcos(T a) { return cosf(a); }                                           \
  SIMT_INLINE T htanh(T a) { return tanhf(a); }                                         \
  SIMT_INLINE T hsqrt(T a) { return sqrtf(a); }                                         \
  SIMT_INLINE T hrsqrt(T a) { return rsqrtf(a); }                                       \
  SIMT_INLINE T hfloor(T a) { return floorf(a); }                                       \
  SIMT_INLINE T hceil(T a) { return ceilf(a); }                                         \
  SIMT_INLINE T htrunc(T a) { return truncf(a); }                                       \
  SIMT_INLINE T hrint(T a) { return rintf(a); }
SIMT_FLOAT16(__half, __half2, from_f16, to_f16)
SIMT_FLOAT16(__nv_bfloat16, __nv_bfloat162, from_bf16, to_bf16)
using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

SIMT_INLINE half2 make_half2(half x, half y) { return {x, y}; }
SIMT_INLINE half2 __halves2half2(half x, half y) { return {x, y}; }
SIMT_INLINE half2 __floats2half2_rn(float x, float y) { return {x, y}; }
SIMT_INLINE float2 __half22float2(half2 x) { return {x.x, x.y}; }
SIMT_INLINE float __half2float(half x) { return x; }
SIMT_INLINE half __float2half(float x) { return x; }
SIMT_INLINE half __float2half_rn(float x) { return x; }
SIMT_INLINE half __double2half(double x) { return x; }
SIMT_INLINE unsigned short __half_as_ushort(half x) { return x.bits; }
SIMT_INLINE half __ushort_as_half(unsigned short x) { return __builtin_bit_cast(half, x); }
SIMT_INLINE float __bfloat162float(nv_bfloat16 x) { return x; }
SIMT_INLINE nv_bfloat16 __float2bfloat16(float x) { return x; }
SIMT_INLINE nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
SIMT_INLINE unsigned short __bfloat16_as_ushort(nv_bfloat16 x) { return x.bits; }
SIMT_INLINE nv_bfloat16 __ushort_as_bfloat16(unsigned short x) {
  return __builtin_bit_cast(nv_bfloat16, x);
}
