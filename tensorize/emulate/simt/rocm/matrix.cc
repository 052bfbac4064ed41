// MFMA and WMMA, as arithmetic on lanes. Nothing here comes from the code generator's tables.
#include <algorithm>
#include <cstring>

#include "instructions.h"

namespace amd {

using namespace simt;

constexpr int MAX_SIDE = 32, MAX_DEPTH = 128;

struct Registers {
  const Form* form;
  const uint8_t *a, *b;
  void* sums;
  // A's places, or the scales of A and of B, from the lowest bits.
  uint32_t further[2];
  int64_t line;
};

// An element's lane, and its number among the elements that the lane holds.
struct Place {
  int lane, item;
};

// Of A[row][k], and of B[k][row].
static inline Place input_place(const Form& form, Type type, int depth, int row, int k) {
  if (form.unit == RDNA3) return {row, k};  // and again 16 lanes on
  // The halves of an RDNA 4 wave take turns, 64 bits each.
  if (form.unit == RDNA4 && (form.a == F16 || form.a == BF16))
    return {row + 16 * (k / 4 % 2), k % 4 + k / 8 * 4};
  // The lanes take turns with 128 bits each, if they have more.
  const int groups = (form.unit == RDNA4 ? 32 : 64) / form.side;
  const int held = std::min(depth / groups, 128 / FORMATS[type].bits);
  return {row + form.side * (k / held % groups), k % held + k / (held * groups) * held};
}

static inline Place result_place(const Form& form, int i, int j) {
  if (form.unit == RDNA3) return {j + 16 * (i % 2), i / 2};
  if (form.unit == RDNA4) return {j + 16 * (i / 8), i % 8};
  int height = form.a == F64 ? 1 : 4, groups = 64 / form.side;
  return {j + form.side * (i / height % groups), i % height + i / (height * groups) * height};
}

static void check_duplicates(const Registers* const* lanes) {
  const Form& form = *lanes[0]->form;
  int bytes = form.a == S4 || form.a == U4 ? 8 : form.a == S8 || form.a == U8 ? 16 : 32;
  for (int lane = 0; lane < 16; ++lane) {
    const Registers &low = *lanes[lane], &high = *lanes[lane + 16];
    if (memcmp(low.a, high.a, bytes) || memcmp(low.b, high.b, bytes))
      simt_fault(at_line(low.line), "operand", "lanes %d and %d must hold the same A and B", lane,
                 lane + 16);
  }
}

// Integer sums wrap around, as they do without the clamp bit.
static void multiply_registers(void* const* data) {
  auto* lanes = (const Registers* const*)data;
  const Form& form = *lanes[0]->form;
  if (form.unit == RDNA3) check_duplicates(lanes);
  const int side = form.side, depth = form.depth;
  const Type total = form.a == F64 ? F64 : form.a >= S8 && form.a <= U4 ? S32 : F32;
  double a[MAX_SIDE * MAX_DEPTH], b[MAX_SIDE * MAX_DEPTH], sums[MAX_SIDE * MAX_SIDE];
  auto read = [&](Type type, int depth, const uint8_t* Registers::* held, double* values) {
    // A lane holds runs of consecutive k.
    int run = 1;
    while (run < depth && input_place(form, type, depth, 0, run).lane == 0) ++run;
    for (int k = 0; k < depth; k += run) {
      const Place first = input_place(form, type, depth, 0, k);
      const int at = first.item * FORMATS[type].bits / 8;
      for (int row = 0; row < side; ++row)
        decode(type, lanes[first.lane + row]->*held + at, values + row * depth + k, run);
    }
  };
  const int kept = form.unit == SPARSE ? depth / 2 : depth;
  read(form.a, kept, &Registers::a, a), read(form.b, depth, &Registers::b, b);
  auto for_sums = [&](auto use) {
    for (int i = 0; i < side; ++i) {
      const Place first = result_place(form, i, 0);
      for (int j = 0; j < side; ++j) {
        void* held = lanes[first.lane + j]->sums;
        if (total == F64) use(sums[i * side + j], ((uint64_t*)held)[first.item]);
        else use(sums[i * side + j], ((uint32_t*)held)[first.item]);
      }
    }
  };
  for_sums([=](double& sum, auto bits) { sum = sum_of_bits(total, bits); });
  const Product product{side, side, depth, form.a, form.b, total};
  if (form.unit == SPARSE) {
    uint8_t places[MAX_SIDE * MAX_DEPTH];
    for (int i = 0; i < side * kept; ++i) {
      const Place at = input_place(form, form.a, kept, i / kept, i % kept);
      places[i] = lanes[at.lane]->further[0] >> 2 * at.item & 3;
      if (i % 2 && places[i] <= places[i - 1])
        simt_fault(at_line(lanes[0]->line), "operand", "lane %d has places out of order", at.lane);
    }
    multiply_sparse(form.summation, product, a, places, b, sums);
  } else if (form.unit == SCALED) {
    // Each lane has the scale of one block of 32.
    double of[2][64];
    for (int i = 0; i < 128; ++i)
      of[i / 64][i % side * (depth / 32) + i % 64 / side] =
          value_of(UE8M0, lanes[i % 64]->further[i / 64]);
    const Scales scales{of[0], of[1], 32, UE8M0};
    multiply(form.summation, product, a, b, sums, &scales);
  } else multiply(form.summation, product, a, b, sums);
  for_sums([=](double sum, auto& bits) { bits = bits_of_sum(total, sum); });
  simt_count(form.name, 1);
}

}  // namespace amd

AMD_EXPORT void amd_matrix(const amd::Form* form, const uint8_t* a, const uint8_t* b, void* sums,
                           uint32_t first, uint32_t second, int64_t line) {
  using namespace amd;
  Registers own{form, a, b, sums, {first, second}, line};
  simt_aligned_collective(multiply_registers, &own, at_line(line));
}
