// The formats of numbers, and the sums of matrix instructions.
#pragma once
#include <cmath>
#include <cstdint>

namespace simt {

// As `arithmetic.py` numbers them.
enum Type : int32_t {
  F16, BF16, TF32, F32, F64, S32, S8, U8, S4, U4,
  E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, E2M3, E3M2, E2M1, UE8M0, UE4M3, TYPES
};
struct Format {
  const char* name;
  // An integer has no exponent.
  int bits, exponent_bits, fraction_bits, bias;
  // The largest finite value, and the bits of a NaN if there is one.
  double most;
  uint32_t nan;
  bool has_infinity;
};
extern const Format FORMATS[TYPES];

template <class To, class From> inline To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

// Without branches, so that it becomes vector code on any host.
inline float widen_f16(uint16_t bits) {
  const uint32_t size = uint32_t(bits & 0x7fff) << 13;
  const uint32_t normal = size + (size >= 0x0f800000 ? 0x70000000 : 0x38000000);
  const uint32_t tiny = bit_cast<uint32_t>(float(bits & 0x3ff) * 0x1p-24f);
  return bit_cast<float>((size < 0x00800000 ? tiny : normal) | uint32_t(bits >> 15) << 31);
}

// From the low bits of the word.
double value_of(Type type, uint64_t bits);
// Elements of 4 bits fill each byte from its low half; those of 6 take a byte each.
void decode(Type type, const void* packed, double* values, int count);

enum Rounding { NEAREST, TO_ZERO, DOWN, UP, AWAY };
double rounded(double value, Rounding rounding);
// For a float of fewer than 32 bits, or tf32.
uint32_t narrow(Type type, double value, Rounding rounding = NEAREST, bool saturates = false);
// `a + b`, made odd if it is inexact, so that a second, coarser rounding comes out right.
double sum_to_odd(double a, double b);

// How a chip adds products to a sum. `arithmetic.py` has the meanings, and each chip's values.
struct Summation {
  enum Method : int32_t { CHAIN, CUT, CUT_AS_HALVES, EXACT, FLUSHED, FLOORED, FLOORED_IN_TWO };
  Method method;
  int32_t at_once, kept_bits, result_bits, least_exponent, together;
};

struct Product {
  int m, n, k;
  Type a, b, c;
};
// A value for each row and each `block` along k, as [row][k / block].
struct Scales {
  const double *a, *b;
  int block;
  Type type;
};

// sums[m][n] += a[m][k] * b[n][k]. n is a multiple of 8, and k at most 128. Integers do not wrap.
void multiply(const Summation& how, const Product& product, const double* a, const double* b,
              double* sums, const Scales* scales = nullptr);
// A has two of each four k, as [row][k / 2], and `places` says which. The others of B are not read.
void multiply_sparse(const Summation& how, const Product& product, const double* a,
                     const uint8_t* places, const double* b, double* sums);
// The bits of such a sum. Integers wrap around unless they saturate.
inline uint64_t bits_of_sum(Type type, double sum, bool saturates = false) {
  if (type == F32) return sum == sum ? bit_cast<uint32_t>(float(sum)) : 0x7fffffff;
  if (type == F64) return bit_cast<uint64_t>(sum);
  if (type != S32) return narrow(type, sum);
  return uint32_t(int64_t(saturates ? std::fmin(std::fmax(sum, INT32_MIN), INT32_MAX) : sum));
}
inline double sum_of_bits(Type type, uint64_t bits) {
  return type == F32 ? bit_cast<float>(uint32_t(bits)) : value_of(type, bits);
}

}  // namespace simt
