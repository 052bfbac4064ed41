#include "numbers.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cstring>

namespace simt {

const Format FORMATS[] = {
    {"f16", 16, 5, 10, 15, 65504, 0x7fff, true},
    {"bf16", 16, 8, 7, 127, 0x1.fep127, 0x7fff, true},
    {"tf32", 32, 8, 10, 127, 0x1.ffcp127, 0x7fffe000, true},
    {"f32", 32, 8, 23, 127, FLT_MAX, 0x7fffffff, true},
    {"f64", 64, 11, 52, 1023, DBL_MAX, 0, true},
    {"s32", 32},
    {"s8", 8},
    {"u8", 8},
    {"s4", 4},
    {"u4", 4},
    {"e4m3", 8, 4, 3, 7, 448, 0x7f},
    {"e5m2", 8, 5, 2, 15, 57344, 0x7f, true},
    {"e4m3fnuz", 8, 4, 3, 8, 240, 0x80},
    {"e5m2fnuz", 8, 5, 2, 16, 57344, 0x80},
    {"e2m3", 8, 2, 3, 1, 7.5},
    {"e3m2", 8, 3, 2, 3, 28},
    {"e2m1", 4, 2, 1, 1, 6},
    {"ue8m0", 8, 8, 0, 127, 0x1p127, 0xff},
    {"ue4m3", 8, 4, 3, 7, 448, 0x7f},
};

static double value_of_byte(Type type, unsigned bits) {
  const Format& format = FORMATS[type];
  if (type == S8 || type == U8) return type == S8 ? int(int8_t(bits)) : int(bits);
  if (type == S4 || type == U4) return type == S4 ? int(bits & 15 ^ 8) - 8 : int(bits & 15);
  if (type == E5M2) return widen_f16(bits << 8);
  if (type == UE8M0) return bits == 255 ? NAN : std::ldexp(1, int(bits) - 127);
  if (format.nan && (format.nan == 0x80 ? bits : bits & 127) == format.nan) return NAN;
  const int places = format.fraction_bits, width = format.exponent_bits + places;
  const int exponent = (bits & (1 << width) - 1) >> places, fraction = bits & (1 << places) - 1;
  const double size = std::ldexp(fraction + ((exponent > 0) << places),
                                 std::max(exponent, 1) - format.bias - places);
  return bits >> width & 1 && type != UE4M3 ? -size : size;
}

static const double* values_of_bytes(Type type) {
  static const auto tables = [] {
    std::array<std::array<double, 256>, TYPES> made;
    for (int type = S8; type < TYPES; ++type)
      for (int bits = 0; bits < 256; ++bits) made[type][bits] = value_of_byte(Type(type), bits);
    return made;
  }();
  return tables[type].data();
}

double value_of(Type type, uint64_t bits) {
  switch (type) {
    case F16: return widen_f16(bits);
    case BF16: return bit_cast<float>(uint32_t(bits << 16));
    case TF32: return bit_cast<float>(uint32_t(bits) & ~0x1fffu);
    case F32: return bit_cast<float>(uint32_t(bits));
    case F64: return bit_cast<double>(bits);
    case S32: return int32_t(bits);
    default: return values_of_bytes(type)[bits & 255];
  }
}

template <class Packed, Type TYPE>
static void decode_as(const void* packed, double* to, int count) {
  for (int i = 0; i < count; ++i) to[i] = value_of(TYPE, ((const Packed*)packed)[i]);
}

void decode(Type type, const void* packed, double* values, int count) {
  switch (type) {
    case F16: return decode_as<uint16_t, F16>(packed, values, count);
    case BF16: return decode_as<uint16_t, BF16>(packed, values, count);
    case TF32: return decode_as<uint32_t, TF32>(packed, values, count);
    case F32: return decode_as<uint32_t, F32>(packed, values, count);
    case F64: return void(memcpy(values, packed, 8 * count));
    case S32: return decode_as<uint32_t, S32>(packed, values, count);
  }
  const double* table = values_of_bytes(type);
  const uint8_t* bytes = (const uint8_t*)packed;
  if (FORMATS[type].bits == 8)
    for (int i = 0; i < count; ++i) values[i] = table[bytes[i]];
  else
    for (int i = 0; i < count; ++i) values[i] = table[bytes[i / 2] >> i % 2 * 4 & 15];
}

double rounded(double value, Rounding rounding) {
  switch (rounding) {
    case NEAREST: return std::nearbyint(value);
    case TO_ZERO: return std::trunc(value);
    case DOWN: return std::floor(value);
    case UP: return std::ceil(value);
    default: return std::round(value);
  }
}

static double power_of_two(int exponent) {
  return bit_cast<double>(uint64_t(exponent + 1023) << 52);
}

uint32_t narrow(Type type, double value, Rounding rounding, bool saturates) {
  const Format& format = FORMATS[type];
  const int places = format.fraction_bits, width = format.exponent_bits + places;
  if (value != value && format.nan) return format.nan;
  if (value != value) value = format.most;
  const bool is_negative = std::signbit(value), has_zero = type != UE8M0;
  const int least = has_zero - format.bias;
  auto exponent_of = [&](double x) {
    return std::clamp(int(bit_cast<uint64_t>(x) >> 52 & 2047) - 1023, least, 900);
  };
  const int last = exponent_of(value) - places;
  double size = std::fabs(rounded(value * power_of_two(-last), rounding)) * power_of_two(last);
  const bool is_cut = rounding == TO_ZERO || rounding == (is_negative ? UP : DOWN);
  if (size > format.most && (saturates || (is_cut && std::isfinite(value)))) size = format.most;
  if (size > format.most && !format.has_infinity) return format.nan;
  if (!has_zero) return exponent_of(size) + format.bias;
  const int exponent = exponent_of(size);
  const uint32_t bits = size > format.most ? ((1u << format.exponent_bits) - 1) << places
                                           : ((exponent - least) << places) +
                                                 uint32_t(size * power_of_two(places - exponent));
  return (bits | uint32_t(is_negative) << width) << (type == TF32 ? 13 : 0);
}

double sum_to_odd(double a, double b) {
  const double sum = a + b, part = sum - a, error = (a - (sum - part)) + (b - part);
  if (!std::isfinite(sum) || error == 0) return sum;
  return bit_cast<double>((bit_cast<uint64_t>(sum) - ((error < 0) != (sum < 0))) | 1);
}

}  // namespace simt
