// OpenCL's conversions and mathematics, on scalars. The host's library is reached through the
// compiler's built-ins, since <cmath> is slow to compile.
#pragma once

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

// A reinterpretation between types of different sizes does not compile, as in OpenCL.
#define SIMT_CONVERSIONS(T)                                               \
  template <class From> SIMT_INLINE T convert_##T(From x) { return T(x); } \
  template <class From> SIMT_INLINE T as_##T(From x) { return __builtin_bit_cast(T, x); }
SIMT_CONVERSIONS(char)
SIMT_CONVERSIONS(uchar)
SIMT_CONVERSIONS(short)
SIMT_CONVERSIONS(ushort)
SIMT_CONVERSIONS(int)
SIMT_CONVERSIONS(uint)
SIMT_CONVERSIONS(long)
SIMT_CONVERSIONS(ulong)
SIMT_CONVERSIONS(half)
SIMT_CONVERSIONS(float)
SIMT_CONVERSIONS(double)

#define SIMT_FUNCTION(name)                                                             \
  template <class T, class... Others> SIMT_INLINE T name(T x, Others... others) {       \
    if constexpr (std::is_same_v<T, double>) return __builtin_##name(x, others...);     \
    else return __builtin_##name##f(x, others...);                                      \
  }
SIMT_FUNCTION(exp)
SIMT_FUNCTION(exp2)
SIMT_FUNCTION(exp10)
SIMT_FUNCTION(expm1)
SIMT_FUNCTION(erf)
SIMT_FUNCTION(erfc)
SIMT_FUNCTION(log)
SIMT_FUNCTION(log2)
SIMT_FUNCTION(log10)
SIMT_FUNCTION(log1p)
SIMT_FUNCTION(sqrt)
SIMT_FUNCTION(cbrt)
SIMT_FUNCTION(sin)
SIMT_FUNCTION(cos)
SIMT_FUNCTION(tan)
SIMT_FUNCTION(asin)
SIMT_FUNCTION(acos)
SIMT_FUNCTION(atan)
SIMT_FUNCTION(sinh)
SIMT_FUNCTION(cosh)
SIMT_FUNCTION(tanh)
SIMT_FUNCTION(asinh)
SIMT_FUNCTION(acosh)
SIMT_FUNCTION(atanh)
SIMT_FUNCTION(floor)
SIMT_FUNCTION(ceil)
SIMT_FUNCTION(trunc)
SIMT_FUNCTION(round)
SIMT_FUNCTION(rint)
SIMT_FUNCTION(fabs)
SIMT_FUNCTION(pow)
SIMT_FUNCTION(fmod)
SIMT_FUNCTION(fmax)
SIMT_FUNCTION(fmin)
SIMT_FUNCTION(fma)
SIMT_FUNCTION(atan2)
SIMT_FUNCTION(copysign)
SIMT_FUNCTION(hypot)
SIMT_FUNCTION(ldexp)
SIMT_FUNCTION(nextafter)
SIMT_FUNCTION(remainder)
SIMT_INLINE float native_exp2(float x) { return exp2(x); }
template <class T> SIMT_INLINE T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> SIMT_INLINE int isnan(T x) { return x != x; }
template <class T> SIMT_INLINE int isinf(T x) { return __builtin_isinf(double(x)) != 0; }
template <class T> SIMT_INLINE int isfinite(T x) { return __builtin_isfinite(double(x)); }
template <class T> SIMT_INLINE auto abs(T x) { return std::make_unsigned_t<T>(x < 0 ? -x : x); }
template <class T> SIMT_INLINE T popcount(T x) {
  return __builtin_popcountl(std::make_unsigned_t<T>(x));
}
template <class T> SIMT_INLINE T clz(T x) {
  constexpr int BITS = 8 * sizeof x;
  return x ? __builtin_clzl(std::make_unsigned_t<T>(x)) - (64 - BITS) : BITS;
}
template <class A, class B> SIMT_INLINE auto max(A a, B b) { return a < b ? b : a; }
template <class A, class B> SIMT_INLINE auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B, class Test> SIMT_INLINE auto select(A no, B yes, Test test) {
  return test ? yes : no;
}
