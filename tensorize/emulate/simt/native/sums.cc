// The sums of matrix instructions, bit for bit. Every product of narrow floats is exact in a
// double, and so is every sum here once its terms are cut.
//
// A number's unit is the power of two of its exponent, which for a subnormal is that of the least
// normal number. A product's is the product of its factors', and zero has none.
#include <algorithm>

#include "numbers.h"

namespace simt {

#if defined(__AVX512F__)
constexpr int COLUMNS = 8;
#elif defined(__AVX2__)
constexpr int COLUMNS = 4;
#else
constexpr int COLUMNS = 2;
#endif
constexpr int MOST_DEPTH = 128;
// Neighbouring sums of one row.
typedef double Row __attribute__((vector_size(8 * COLUMNS), aligned(8)));
typedef uint64_t RowBits __attribute__((vector_size(8 * COLUMNS)));

#define FOR_COLUMNS(name, value)                                \
  static inline Row name(Row row) {                             \
    double in[COLUMNS], out[COLUMNS];                           \
    *(Row*)in = row;                                            \
    _Pragma("GCC unroll 1") for (int j = 0; j < COLUMNS; ++j) { \
      const double x = in[j];                                   \
      out[j] = value;                                           \
    }                                                           \
    return *(Row*)out;                                          \
  }
FOR_COLUMNS(cut, std::trunc(x))
FOR_COLUMNS(floored, std::floor(x))
FOR_COLUMNS(nearest, std::nearbyint(x))
FOR_COLUMNS(as_float, float(x))

static inline Row larger(Row a, Row b) { return a > b ? a : b; }
static inline Row size_of(Row x) { return Row(RowBits(x) << 1 >> 1); }
static inline Row inverse(Row unit) { return Row((2046ull << 52) - RowBits(unit)); }
// What is not finite has 1, and so passes through every step.
static inline Row unit_at_least(Row x, double least) {
  const Row unit = Row(RowBits(x) & 0x7ffull << 52);
  return unit == INFINITY ? Row{} + 1 : larger(unit, Row{} + least);
}
static inline Row unit_of(Row x, double least) { return x == 0 ? Row{} : unit_at_least(x, least); }
static inline double two_to(int exponent) {
  return bit_cast<double>(uint64_t(exponent + 1023) << 52);
}
static inline double least_normal(Type type) { return two_to(1 - FORMATS[type].bias); }

// One row of A, and some columns of B.
struct Terms {
  const double *a, *a_units;
  const Row *b, *b_units;

  Row product(int k) const { return a[k] * b[k]; }
  Row largest_unit(int first, int end, int step, Row unit) const {
    for (int k = first; k < end; k += step) unit = larger(unit, a_units[k] * b_units[k]);
    return unit;
  }
  // In steps of `1 / scale`, with each product cut to those.
  Row steps(int first, int end, int step, Row scale) const {
    Row total{};
    for (int k = first; k < end; k += step) total += cut(product(k) * scale);
    return total;
  }
};

// NVIDIA's.
static inline Row add_cut(const Summation& how, Type type, const Terms& terms, int first, int end,
                          Row sum) {
  const double least = least_normal(type);
  const Row floor = larger(unit_of(sum, least), Row{} + two_to(how.least_exponent));
  const Row step = terms.largest_unit(first, end, 1, floor) * two_to(-how.kept_bits);
  const Row scale = inverse(step);
  Row total = cut(sum * scale);
  if (how.together == 1) total += terms.steps(first, end, 1, scale);
  else
    for (int k = first; k < end;) {
      Row group{};
      for (const int stop = k + how.together; k < stop; ++k) group += terms.product(k);
      total += cut(group * scale);
    }
  total *= step;
  const Row last = unit_at_least(total, least) * two_to(-how.result_bits);
  total = (type == F16 ? nearest(total * inverse(last)) : cut(total * inverse(last))) * last;
  return (size_of(total) > FORMATS[type].most ? total * INFINITY : total) + 0.0;
}

// CDNA 3's.
static inline Row add_floored(const Summation& how, Type type, const Terms& terms, int first,
                              int end, Row sum) {
  const int ways = how.method == Summation::FLOORED_IN_TWO ? 2 : 1;
  auto floor_to = [](Row x, Row step) { return floored(x * inverse(step)) * step; };
  const double kept = two_to(-how.kept_bits);
  Row parts[2] = {}, unit{};
  for (int way = 0; way < ways; ++way) {
    const Row own = terms.largest_unit(first + way, end, ways, Row{} + two_to(how.least_exponent));
    parts[way] = terms.steps(first + way, end, ways, inverse(own * kept)) * own * kept;
    unit = larger(unit, own);
  }
  Row dot = floor_to(parts[0], unit * kept) + floor_to(parts[1], unit * kept);
  for (int k = first; k < end && FORMATS[type].exponent_bits == 8; ++k)
    dot += size_of(terms.product(k)) >= 0x1p128 ? terms.product(k) * INFINITY : Row{};
  const Row own = unit_at_least(sum, 0x1p-126);
  unit = larger(unit, own);
  if (ways == 2) sum = own < unit * kept / 2 && size_of(sum) < INFINITY ? Row{} : sum;
  sum = floor_to(sum, unit * kept) + floor_to(dot, unit * two_to(-how.result_bits - 1));
  return as_float(floor_to(sum, unit_at_least(sum, 0x1p-126) * two_to(-how.result_bits)));
}

// CDNA 2's.
static inline Row add_flushed(const Terms& terms, int first, int end, Row sum) {
  auto flushed = [](Row x) { return x = as_float(x), size_of(x) < 0x1p-126 ? x * 0 : x; };
  auto pair = [&](int k) {
    return flushed(flushed(terms.product(k)) + flushed(terms.product(k + 1)));
  };
  return flushed(sum + (end - first == 2 ? pair(first) : flushed(pair(first) + pair(first + 2))));
}

// CDNA 1's. Sums with their errors bring the whole value into the last two terms.
static inline Row add_exactly(const Terms& terms, int first, int end, Row sum) {
  Row parts[5] = {sum};
  const int last = end - first;
  for (int i = 1; i <= last; ++i) sum += parts[i] = terms.product(first + i - 1);
  for (int pass = 0; pass <= last; ++pass)
    for (int i = 1; i <= last; ++i) {
      const Row a = parts[i - 1], b = parts[i], both = a + b, part = both - a;
      parts[i - 1] = (a - (both - part)) + (b - part), parts[i] = both;
    }
  for (int j = 0; j < COLUMNS; ++j)
    if (std::isfinite(sum[j])) sum[j] = sum_to_odd(parts[last][j], parts[last - 1][j]);
  return as_float(sum);
}

static inline Row add_in_turn(const Product& p, const Terms& terms, Row sum) {
  for (int k = 0; k < p.k; ++k) {
    if (p.c == S32) sum += terms.product(k);
    else if (p.c == F64)
      for (int j = 0; j < COLUMNS; ++j) sum[j] = std::fma(terms.a[k], terms.b[k][j], sum[j]);
    else if (p.a == F32)
      for (int j = 0; j < COLUMNS; ++j) sum[j] = std::fmaf(terms.a[k], terms.b[k][j], sum[j]);
    else sum = as_float(sum + terms.product(k));
  }
  return sum;
}

static inline Row add_all(const Summation& how, const Product& p, const Terms& terms, Row sum) {
  if (how.method == Summation::CHAIN) return add_in_turn(p, terms, sum);
  Row later{};
  if (how.method == Summation::CUT_AS_HALVES) std::swap(sum, later);
  if (how.method == Summation::FLUSHED) sum = size_of(sum) < 0x1p-126 ? Row{} : sum;
  for (int first = 0; first < p.k; first += how.at_once) {
    const int end = std::min(p.k, first + how.at_once);
    switch (how.method) {
      case Summation::CUT:
      case Summation::CUT_AS_HALVES: sum = add_cut(how, p.c, terms, first, end, sum); break;
      case Summation::EXACT: sum = add_exactly(terms, first, end, sum); break;
      case Summation::FLUSHED: sum = add_flushed(terms, first, end, sum); break;
      default: sum = add_floored(how, p.a, terms, first, end, sum);
    }
  }
  return how.method == Summation::CUT_AS_HALVES ? sum + later : sum;
}

// The values as the unit takes them, and their units.
static void prepare(const Summation& how, Type type, int rows, int depth, const double* given,
                    const double* scales, const Scales* scaling, double* values, double* units) {
  const bool as_halves = how.method == Summation::CUT_AS_HALVES;
  const double least = least_normal(as_halves ? F16 : type);
  const int count = rows * depth;
  // Each register's low half comes first, and then each one's high half.
  if (as_halves) {
    for (int i = 0, k; i < count; ++i)
      k = i % depth, values[i - k + k / 2 % 2 * depth / 2 + k / 4 * 2 + k % 2] = given[i];
    given = values;
  }
  for (int i = 0; i < count; i += COLUMNS) {
    Row x = *(const Row*)(given + i);
    if (how.method == Summation::FLUSHED) x = size_of(x) < least ? Row{} : x;
    Row unit = unit_of(x, least);
    if (scales) {
      const Row scale = Row{} + scales[i / scaling->block];
      // Products that are added exactly are aligned by their scales alone.
      if (how.together > 1) unit = unit == 0 ? Row{} : Row{} + 1;
      x *= scale, unit *= unit_of(scale, scaling->type == UE4M3 ? least_normal(UE4M3) : 0);
    }
    *(Row*)(values + i) = x, *(Row*)(units + i) = unit;
  }
}

void multiply(const Summation& how, const Product& p, const double* a, const double* b,
              double* sums, const Scales* scales) {
  const int block = scales ? scales->block : p.k;
  double a_values[p.m * p.k], a_units[p.m * p.k];
  prepare(how, p.a, p.m, p.k, a, scales ? scales->a : nullptr, scales, a_values, a_units);
  for (int n = 0; n < p.n; n += COLUMNS) {
    double values[COLUMNS * MOST_DEPTH], units[COLUMNS * MOST_DEPTH];
    prepare(how, p.b, COLUMNS, p.k, b + n * p.k, scales ? scales->b + n * p.k / block : nullptr,
            scales, values, units);
    Row b_values[MOST_DEPTH], b_units[MOST_DEPTH];
    for (int j = 0; j < COLUMNS; ++j)
      for (int k = 0; k < p.k; ++k)
        ((double*)b_values)[k * COLUMNS + j] = values[j * p.k + k],
                                          ((double*)b_units)[k * COLUMNS + j] = units[j * p.k + k];
    for (int m = 0; m < p.m; ++m) {
      Row& sum = *(Row*)(sums + m * p.n + n);
      sum = add_all(how, p, {a_values + m * p.k, a_units + m * p.k, b_values, b_units}, sum);
    }
  }
}

void multiply_sparse(const Summation& how, const Product& p, const double* a, const uint8_t* places,
                     const double* b, double* sums) {
  const int kept = p.k / 2;
  double chosen[p.n * kept];
  for (int m = 0; m < p.m; ++m) {
    for (int n = 0; n < p.n; ++n)
      for (int i = 0; i < kept; ++i)
        chosen[n * kept + i] = b[n * p.k + i / 2 * 4 + places[m * kept + i]];
    multiply(how, {1, p.n, kept, p.a, p.b, p.c}, a + m * kept, chosen, sums + m * p.n);
  }
}

}  // namespace simt
