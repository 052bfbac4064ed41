// From cl_intel_subgroup_matrix_multiply_accumulate and its tf32 extension.
#include <cstring>

#include "instructions.h"

namespace cl {
namespace {

constexpr int M = 8, LINE_BYTES = 32;

struct Product {
  Element a_type, b_type;
  unsigned lanes;
  const char *a, *b;
  void* sums;
  const char* name;
};

#if defined(__aarch64__)
using Half = __fp16;
#else
using Half = _Float16;
#endif

// The K values in 256 bits, lowest bits first.
template <int K> void decode(Element type, const char* line, float* values) {
  for (int k = 0; k < K; ++k) {
    uint32_t bits = 0;
    memcpy(&bits, line + k * LINE_BYTES / K, LINE_BYTES / K);
    if (type == Element::f16) values[k] = __builtin_bit_cast(Half, uint16_t(bits));
    else if (type == Element::bf16) values[k] = __builtin_bit_cast(float, bits << 16);
    else values[k] = __builtin_bit_cast(float, bits & ~0x1fffu);  // ten bits of mantissa count
  }
}

template <int K> void decode(Element type, const char* line, uint32_t* values) {
  constexpr int BITS = 8 * LINE_BYTES / K;
  const uint32_t sign = type == Element::i8 || type == Element::i4 ? 1 << (BITS - 1) : 0;
  for (int k = 0; k < K; ++k) {
    uint32_t bits = uint8_t(line[k * BITS / 8]) >> k * BITS % 8 & ((1 << BITS) - 1);
    values[k] = (bits ^ sign) - sign;
  }
}

template <class Sum, int K> void multiply(void* const* lanes) {
  auto of = [&](int lane) -> Product& { return *(Product*)lanes[lane]; };
  const int n_lanes = of(0).lanes, share = LINE_BYTES / n_lanes;
  Sum a[K][M];
  for (int m = 0; m < M; ++m) {
    char line[LINE_BYTES];
    if (of(0).a_type == Element::tf32) {
      // The first K work-items give the even rows, and the rest the odd ones.
      for (int k = 0; k < K; ++k) memcpy(line + 4 * k, of(m % 2 * K + k).a + m / 2 * 4, 4);
    } else {
      // Component m of each work-item is its part of row m.
      for (int l = 0; l < n_lanes; ++l) memcpy(line + l * share, of(l).a + m * share, share);
    }
    Sum row[K];
    decode<K>(of(0).a_type, line, row);
    for (int k = 0; k < K; ++k) a[k][m] = row[k];
  }
  // Each work-item gives one column of b and of the sums.
  for (int n = 0; n < n_lanes; ++n) {
    Sum b[K], sums[M];
    decode<K>(of(0).b_type, of(n).b, b);
    memcpy(sums, of(n).sums, sizeof sums);
    for (int k = 0; k < K; ++k)
      for (int m = 0; m < M; ++m) sums[m] += a[k][m] * b[k];
    memcpy(of(n).sums, sums, sizeof sums);
  }
  simt_count(of(0).name, 1);
}

}  // namespace

void matrix_mad(Element a_type, Element b_type, unsigned lanes, const void* a, const void* b,
                void* sums, const char* name, simt_site site) {
  Product own{a_type, b_type, lanes, (const char*)a, (const char*)b, sums, name};
  simt_operation* operation = multiply<float, 16>;
  if (a_type == Element::tf32) operation = multiply<float, 8>;
  if (a_type == Element::i8 || a_type == Element::u8) operation = multiply<uint32_t, 32>;
  if (a_type == Element::i4 || a_type == Element::u4) operation = multiply<uint32_t, 64>;
  simt_aligned_collective(operation, &own, site);
}

}  // namespace cl
