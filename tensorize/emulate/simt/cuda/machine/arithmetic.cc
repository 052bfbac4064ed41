// Steps that each lane takes for itself. For integers, the option is 64 less the width.
#include <cfenv>

#include "machine.h"

namespace ptx {

template <class T> static inline T read_as(Word word, int64_t spare) {
  if constexpr (std::is_same_v<T, float>) return bit_cast<float>(uint32_t(word));
  else if constexpr (std::is_same_v<T, double>) return bit_cast<double>(word);
  else if constexpr (std::is_same_v<T, uint32_t>) return word;
  else return T(word << spare) >> spare;
}
// A chip has one NaN of 32 bits, and it has no sign.
static inline Word as_word(float x) { return x == x ? bit_cast<uint32_t>(x) : 0x7fffffff; }
static inline Word as_word(double x) { return bit_cast<Word>(x); }
template <class T> static inline Word as_word(T x) { return Word(x); }

// `a`, `b`, `c` and `d` are the sources as they lie. `A`, `B` and `C` are the first three as a `T`.
#define LANEWISE(name, T, ...)                                     \
  INSTRUCTION(name) {                                              \
    const Word *as = x[1], *bs = x[2], *cs = x[3], *ds = x[4];     \
    const int64_t spare = x.option(0), second = x.option(1);       \
    Word out[LANES];                                               \
    _Pragma("GCC unroll 4") for (unsigned l = 0; l < LANES; ++l) { \
      struct Lazy {                                                \
        const Word& word;                                          \
        Word operator()() const { return word; }                   \
      } a{as[l]}, b{bs[l]}, c{cs[l]}, d{ds[l]};                    \
      auto A = [&] { return read_as<T>(a(), spare); };             \
      auto B = [&] { return read_as<T>(b(), spare); };             \
      auto C = [&] { return read_as<T>(c(), spare); };             \
      out[l] = as_word(__VA_ARGS__);                               \
    }                                                              \
    return x.put(0, out), DONE;                                    \
  }
#define BITWISE(name, ...) LANEWISE(name, Word, __VA_ARGS__)
#define INTEGER(name, ...)                 \
  LANEWISE(name##_s, int64_t, __VA_ARGS__) \
  LANEWISE(name##_u, Word, __VA_ARGS__)
#define REAL(name, ...)                    \
  LANEWISE(name##_f32, float, __VA_ARGS__) \
  LANEWISE(name##_f64, double, __VA_ARGS__)

// ---- Integers ----

BITWISE(mov, a())
BITWISE(add, a() + b())
BITWISE(sub, a() - b())
BITWISE(mul, a() * b())
BITWISE(mad, a() * b() + c())
BITWISE(bits_and, a() & b())
BITWISE(bits_or, a() | b())
BITWISE(bits_xor, a() ^ b())
BITWISE(select, b() ^ (a() ^ b()) & -(c() & 1))
BITWISE(shl, a() << (b() & 63) & -Word(uint32_t(b()) < 64))
LANEWISE(shr_s, int64_t, A() >> std::min<Word>(uint32_t(b()), 63))
LANEWISE(shr_u, Word, A() >> (b() & 63) & -Word(uint32_t(b()) < 64))
// The first source's low bits, and the second above them.
BITWISE(pack, A() | b() << (64 - spare))
INTEGER(extend, A())
INTEGER(mad_wide, Word(A()) * Word(B()) + c())
INTEGER(min, std::min(A(), B()))
INTEGER(max, std::max(A(), B()))

// The second option has a bit for each relation that makes it true.
template <class T> static inline Word compare(T a, T b, Word relations) {
  return relations >> (a < b ? 0 : a == b ? 1 : a > b ? 2 : 3) & 1;
}
INTEGER(compare, compare(A(), B(), second))

static inline Word high(int64_t a, int64_t b, int spare) { return __int128(a) * b >> (64 - spare); }
static inline Word high(Word a, Word b, int spare) { return __uint128_t(a) * b >> (64 - spare); }
INTEGER(mul_high, high(A(), B(), spare))

template <class T> static inline Word quotient(T a, T b) {
  return !b ? ~Word(0) : std::is_signed_v<T> && b == T(-1) ? -Word(a) : a / b;
}
INTEGER(div, quotient(A(), B()))
INTEGER(rem, B() ? A() - quotient(A(), B()) * B() : ~Word(0))
// A chip gives some number, and goes on.
INSTRUCTION(divisor) {
  if (core->launch->is_strict)
    FOR_LANES(l, x.lanes)
      if (!(x[0][l] << x.option(0)))
        act_as(x.warp.number, 1u << l), simt_fault(x.site(), "operand", "integer division by zero");
  return DONE;
}

static inline Word low_bits(Word count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }
template <class T> static inline Word field_of(T value, Word start, Word length) {
  const Word shifted = start < 64 ? value >> start : std::is_signed_v<T> ? value >> 63 : 0;
  const bool is_negative =
      std::is_signed_v<T> && length && shifted >> std::min<Word>(length - 1, 63) & 1;
  return is_negative ? shifted | ~low_bits(length) : shifted & low_bits(length);
}
INTEGER(bfe, field_of(A(), b() & 255, c() & 255))
static inline Word with_field(Word field, Word into, Word start, Word length) {
  return start < 64 ? into ^ (into ^ field << start) & low_bits(length) << start : into;
}
BITWISE(bfi, with_field(a(), b(), c() & 255, d() & 255))
BITWISE(popc, __builtin_popcountll(A()))
BITWISE(clz, A() ? __builtin_clzll(A()) - spare : 64 - spare)
static inline Word reversed(Word bits) {
  bits = __builtin_bswap64(bits);
  for (auto [shift, mask] : {std::pair(4, 0x0f0f0f0f0f0f0f0full),
                             {2, 0x3333333333333333ull},
                             {1, 0x5555555555555555ull}})
    bits = bits >> shift & mask | (bits & mask) << shift;
  return bits;
}
BITWISE(brev, reversed(a()) >> spare)

static inline Word by_table(Word a, Word b, Word c, Word table) {
  Word result = 0;
  for (int i = 0; i < 8; ++i)
    result |= -(table >> i & 1) & (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}
BITWISE(lop3, by_table(a(), b(), c(), d()))

static inline Word permuted(Word bytes, Word selectors) {
  Word result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const Word byte = bytes >> (selectors & 7) * 8 & 255;
    result |= (selectors & 8 ? -(byte >> 7) & 255 : byte) << 8 * i;
  }
  return result;
}
BITWISE(prmt, permuted(uint32_t(a()) | b() << 32, c()))

// ---- Floats ----

INSTRUCTION(set_rounding) {
  constexpr int MODES[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  return fesetround(MODES[x.option(0)]), DONE;
}

REAL(add, A() + B())
REAL(sub, A() - B())
REAL(mul, A() * B())
REAL(fma, std::fma(A(), B(), C()))
REAL(div, A() / B())
REAL(sqrt, std::sqrt(A()))
REAL(compare, compare(A(), B(), second))
REAL(whole, decltype(A())(rounded(A(), Rounding(second))))
// For factors of 16 bits, whose product is exact.
LANEWISE(fma_to_odd, double, sum_to_odd(A() * B(), C()))

// A NaN loses to a number unless the option is set, and -0 is less than +0.
template <class T> static inline T extreme(T a, T b, bool is_min, bool keeps_nan) {
  const bool takes_a = a == b ? bool(__builtin_signbit(a)) == is_min : a < b == is_min;
  return a != a ? (keeps_nan ? a : b) : b != b ? (keeps_nan ? b : a) : takes_a ? a : b;
}
REAL(min, extreme(A(), B(), true, second))
REAL(max, extreme(A(), B(), false, second))

// A chip only approximates these.
REAL(rsqrt, decltype(A())(1 / std::sqrt(double(A()))))
LANEWISE(sin_f32, float, std::sin(A()))
LANEWISE(cos_f32, float, std::cos(A()))
LANEWISE(lg2_f32, float, std::log2(A()))
LANEWISE(ex2_f32, float, std::exp2(A()))
LANEWISE(tanh_f32, float, std::tanh(A()))

// The options are the bits of the exponent and of the sign.
BITWISE(flush, a() & (a() & spare ? ~Word(0) : second))
REAL(saturate, A() > 0 ? std::min<decltype(A())>(A(), 1) : 0)
REAL(relu, A() <= 0 ? 0 : A())

// ---- Conversions ----

#if defined(__aarch64__)
using Half = __fp16;
#else
using Half = _Float16;
#endif

LANEWISE(f32_of_f16, Word, widen_f16(a()))
LANEWISE(f16_of_f32, float, A() == A() ? bit_cast<uint16_t>(Half(A())) : 0x7fff)
LANEWISE(bf16_of_f32, float, A() == A() ? uint32_t(a()) + 0x7fff + (a() >> 16 & 1) >> 16 : 0x7fff)
LANEWISE(f64_of_f32, float, double(A()))
LANEWISE(f32_of_f64, double, float(A()))
INTEGER(f32_of, float(A()))
INTEGER(f64_of, double(A()))
// The options are the type, and the rounding plus 8 if it saturates.
BITWISE(f64_of_any, value_of(Type(spare), a()))
LANEWISE(any_of_f64, double, narrow(Type(spare), A(), Rounding(second & 7), second >> 3))

// From a whole number, to the nearest that fits. NaN is not taken here.
static inline Word clamped(double value, bool is_signed, int spare) {
  const Word most = ~Word(0) >> (spare + is_signed);
  if (value >= double(most)) return most;
  if (!is_signed) return value > 0 ? Word(value) : 0;
  return value > -double(most) - 1 ? Word(int64_t(value)) : ~most;
}
LANEWISE(integer_of_f64, double, A() == A() ? clamped(A(), second, spare) : b())

INSTRUCTION(clock) { return x.fill(0, 64 * ++of_cluster<Word>()), DONE; }

}  // namespace ptx
