// What the products that work on registers share.
#pragma once
#include "machine.h"

namespace ptx {

// The options of such a product.
enum ProductOption {
  ROWS,
  COLUMNS,
  DEPTH,
  A_TYPE,
  B_TYPE,
  D_TYPE,
  D_REGISTERS,
  A_REGISTERS,
  B_REGISTERS,
  SATURATES,
  BLOCK,
  SCALE_TYPE,
  SUMMATION
};

inline Product product_of(const Step& x) {
  return {int(x.option(ROWS)),    int(x.option(COLUMNS)), int(x.option(DEPTH)),
          Type(x.option(A_TYPE)), Type(x.option(B_TYPE)), Type(x.option(D_TYPE))};
}

// Where each element has a byte, one of 4 bits is in its middle.
inline void decode_held(Type type, const void* dense, double* values, int count, bool has_bytes) {
  if (type != E2M1 || !has_bytes) return decode(type, dense, values, count);
  for (int i = 0; i < count; ++i) values[i] = value_of(type, ((const uint8_t*)dense)[i] >> 2 & 15);
}

// `place` gives the index of a lane's element among the sums. A register holds two halves.
template <class Place>
inline void read_sums(const Step& x, const Warp& warp, int first, int count, Type type,
                      double* sums, Place place) {
  for (int r = 0; r < count; ++r) {
    const int64_t slot = x.instruction->operands[first + r];
    const Word* values = slot < 0 ? x.at(slot) : warp.registers[slot].lanes;
    for (int l = 0; l < LANES; ++l) {
      if (type != F16) sums[place(l, r)] = sum_of_bits(type, values[l]);
      else
        for (int half = 0; half < 2; ++half)
          sums[place(l, 2 * r + half)] = widen_f16(values[l] >> 16 * half);
    }
  }
}

template <class Place>
inline void write_sums(const Step& x, const Warp& warp, int count, Type type, const double* sums,
                       Place place) {
  const bool saturates = x.option(SATURATES);
  for (int r = 0; r < count; ++r) {
    Word* values = warp.registers[x.instruction->operands[r]].lanes;
    for (int l = 0; l < LANES; ++l)
      values[l] = type != F16 ? bits_of_sum(type, sums[place(l, r)], saturates)
                              : narrow(F16, sums[place(l, 2 * r)]) |
                                    narrow(F16, sums[place(l, 2 * r + 1)]) << 16;
  }
}

}  // namespace ptx
