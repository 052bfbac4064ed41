// MFMA and WMMA, as arithmetic on lanes. Nothing here comes from the code generator's tables.
#include <cmath>
#include <cstring>
#include <type_traits>

#include "instructions.h"

namespace amd {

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

template <class T> static inline T item_of(const uint8_t* registers, int item) {
  T value;
  memcpy(&value, registers + item * sizeof(T), sizeof(T));
  return value;
}

// A finite number, from a sign, an exponent and a fraction.
static inline float unpack(uint32_t bits, int exponent_bits, int fraction_bits, int bias) {
  int exponent = bits >> fraction_bits & ((1 << exponent_bits) - 1);
  int fraction = (bits & ((1 << fraction_bits) - 1)) | (exponent > 0) << fraction_bits;
  uint32_t scale = uint32_t(127 + exponent + !exponent - bias - fraction_bits) << 23;
  return fraction * __builtin_bit_cast(float, scale | bits >> (exponent_bits + fraction_bits) << 31);
}

static inline float from_f16(uint16_t bits) {
  if ((bits & 0x7c00) != 0x7c00) return unpack(bits, 5, 10, 15);
  return bits & 0x3ff ? NAN : bits >> 15 ? -INFINITY : INFINITY;
}

static inline double decode(Type type, const uint8_t* registers, int item) {
  auto from_bits = [](uint32_t bits) { return __builtin_bit_cast(float, bits); };
  auto nibble = [&] { return registers[item / 2] >> item % 2 * 4 & 15; };
  switch (type) {
    case F16: return from_f16(item_of<uint16_t>(registers, item));
    case BF16: return from_bits(uint32_t(item_of<uint16_t>(registers, item)) << 16);
    case XF32: return from_bits(item_of<uint32_t>(registers, item) & ~0x1fffu);
    case F32: return item_of<float>(registers, item);
    case F64: return item_of<double>(registers, item);
    case S8: return int8_t(registers[item]);
    case U8: return registers[item];
    case S4: return (nibble() ^ 8) - 8;
    case U4: return nibble();
    case E4M3: return (registers[item] & 127) == 127 ? NAN : unpack(registers[item], 4, 3, 7);
    case E5M2: return from_f16(registers[item] << 8);
    case E4M3FNUZ: return registers[item] == 128 ? NAN : unpack(registers[item], 4, 3, 8);
    case E5M2FNUZ: return registers[item] == 128 ? NAN : unpack(registers[item], 5, 2, 16);
  }
  return NAN;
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

// Integer sums are unsigned, so that they wrap around as they do without the clamp bit.
template <class Sum> static void multiply(void* const* data) {
  auto* lanes = (const Registers* const*)data;
  const Form& form = *lanes[0]->form;
  if (form.unit == RDNA3) check_duplicates(lanes);
  using Value = std::conditional_t<std::is_integral_v<Sum>, int32_t, Sum>;
  Sum a[MAX_DEPTH][MAX_SIDE], b[MAX_DEPTH][MAX_SIDE];
  for (int k = 0; k < form.depth; ++k) {
    const Place first = input_place(form, 0, k);
    for (int row = 0; row < form.side; ++row) {
      const Registers& lane = *lanes[first.lane + row];
      a[k][row] = Value(decode(form.a, lane.a, first.item));
      b[k][row] = Value(decode(form.b, lane.b, first.item));
    }
  }
  for (int i = 0; i < form.side; ++i) {
    const Place first = result_place(form, i, 0);
    auto sum_of = [&](int j) -> Sum& { return ((Sum*)lanes[first.lane + j]->sums)[first.item]; };
    for (int from = 0; from < form.side; from += 16) {
      Sum sums[16];
      for (int j = 0; j < 16; ++j) sums[j] = sum_of(from + j);
      for (int k = 0; k < form.depth; ++k)
#pragma GCC unroll 1
        for (int j = 0; j < 16; ++j) sums[j] += a[k][i] * b[k][from + j];
      for (int j = 0; j < 16; ++j) sum_of(from + j) = sums[j];
    }
  }
  simt_count(form.name, 1);
}

}  // namespace amd

AMD_EXPORT void amd_matrix(const amd::Form* form, const uint8_t* a, const uint8_t* b, void* sums,
                           int64_t line) {
  using namespace amd;
  Registers own{form, a, b, sums, line};
  bool is_integer = form->a >= S8 && form->a <= U4;
  simt_aligned_collective(
      form->a == F64 ? multiply<double> : is_integer ? multiply<uint32_t> : multiply<float>, &own,
      at_line(line));
}
