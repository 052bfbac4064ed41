// MFMA and WMMA, as arithmetic on lanes. Nothing here comes from the code generator's tables.
#include <cstring>

#include "instructions.h"

namespace amd {

using namespace simt;

constexpr int MAX_SIDE = 32, MAX_DEPTH = 64;

struct Registers {
  const Form* form;
  const uint8_t *a, *b;
  void* sums;
  int64_t line;
};

// An element's lane, and its number among the elements that the lane holds.
struct Place {
  int lane, item;
};

// Of A[row][k], and of B[k][row].
static inline Place input_place(const Form& form, int row, int k) {
  if (form.unit == RDNA3) return {row, k};  // and again 16 lanes on
  // The halves of an RDNA 4 wave take turns, 64 bits each.
  if (form.unit == RDNA4 && (form.a == F16 || form.a == BF16))
    return {row + 16 * (k / 4 % 2), k % 4 + k / 8 * 4};
  int held = form.depth * form.side / (form.unit == MFMA ? 64 : 32);
  return {row + form.side * (k / held), k % held};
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
  // A lane holds runs of consecutive k.
  int run = 1;
  while (run < depth && input_place(form, 0, run).lane == 0) ++run;
  double a[MAX_SIDE * MAX_DEPTH], b[MAX_SIDE * MAX_DEPTH], sums[MAX_SIDE * MAX_SIDE];
  for (int k = 0; k < depth; k += run) {
    const Place first = input_place(form, 0, k);
    const int at = first.item * FORMATS[form.a].bits / 8;
    for (int row = 0; row < side; ++row) {
      decode(form.a, lanes[first.lane + row]->a + at, a + row * depth + k, run);
      decode(form.b, lanes[first.lane + row]->b + at, b + row * depth + k, run);
    }
  }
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
  multiply(form.summation, {side, side, depth, form.a, form.b, total}, a, b, sums);
  for_sums([=](double sum, auto& bits) { bits = bits_of_sum(total, sum); });
  simt_count(form.name, 1);
}

}  // namespace amd

AMD_EXPORT void amd_matrix(const amd::Form* form, const uint8_t* a, const uint8_t* b, void* sums,
                           int64_t line) {
  using namespace amd;
  Registers own{form, a, b, sums, line};
  simt_aligned_collective(multiply_registers, &own, at_line(line));
}
