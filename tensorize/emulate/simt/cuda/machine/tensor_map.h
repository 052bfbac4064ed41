// A tensor map, and the rules that the driver holds it to. A real one is opaque, so this layout is
// the emulator's own; tensor_map.py writes it too.
#pragma once
#include <stdint.h>

namespace ptx {

struct TensorMap {
  static constexpr uint32_t SEAL = 0x70616d74;
  // As CUtensorMapDataType numbers them.
  enum : uint8_t {
    U8, U16, U32, S32, U64, S64, F16, F32, F64, BF16, F32_FTZ, TF32, TF32_FTZ, TYPES
  };

  // Innermost dimension first. `strides` are in bytes, and start at the second dimension.
  uint64_t address, extents[5], strides[4];
  int32_t lower[3], upper[3];
  // In im2col mode, the channels of a pixel and the number of pixels.
  uint16_t box[5];
  // `swizzle` is 0 for none, then 1, 2 and 3 for spans of 32, 64 and 128 bytes, and 4 for 128
  // bytes in atoms of 32.
  uint8_t steps[5], type, rank, swizzle, fills_with_nan, is_im2col;
  uint32_t seal;

  unsigned element_bytes() const {
    constexpr uint8_t BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
    return BYTES[type];
  }

  unsigned span() const { return swizzle > 3 ? 128 : 16u << swizzle; }

  // The rule of cuTensorMapEncodeTiled or cuTensorMapEncodeIm2col that it breaks, or null.
  const char* broken_rule() const {
    if (seal != SEAL) return "it must be made by the driver";
    if (type >= TYPES || swizzle > 4 || fills_with_nan > 1) return "a type or mode is not known";
    if (rank < (is_im2col ? 3 : 1) || rank > 5)
      return "its rank must be 1 to 5, or 3 up for im2col";
    if (address % 16) return "its address must be a multiple of 16";
    for (int d = 0; d < rank; ++d) {
      if (extents[d] < 1 || extents[d] > 1ull << 32) return "an extent must be 1 to 2^32";
      if (d && strides[d - 1] % 16) return "a stride must be a multiple of 16 bytes";
      if (d && strides[d - 1] >> 40) return "a stride must be less than 2^40";
      if (steps[d] < 1 || steps[d] > 8) return "an element stride must be 1 to 8";
      if (!is_im2col && (box[d] < 1 || box[d] > 256)) return "a box's side must be 1 to 256";
    }
    const unsigned row_bytes = box[0] * element_bytes();
    if (row_bytes % 16) return "a box's rows must be a multiple of 16 bytes";
    if (swizzle && row_bytes > span()) return "a box's rows must fit the swizzle's span";
    if (fills_with_nan && type < F16) return "only floats can be filled with NaN";
    return is_im2col ? broken_im2col_rule() : nullptr;
  }

  const char* broken_im2col_rule() const {
    if (box[0] < 1 || box[0] > 256) return "a pixel must have 1 to 256 channels";
    if (box[1] < 1 || box[1] > 1024) return "a column must have 1 to 1024 pixels";
    const int limit = 1 << (16 / (rank - 2) - 1);
    for (int d = 0; d < rank - 2; ++d) {
      if (lower[d] < -limit || lower[d] >= limit || upper[d] < -limit || upper[d] >= limit)
        return "a corner must fit in 16, 8 or 5 bits, for rank 3, 4 or 5";
      if (int64_t(extents[d + 1]) + upper[d] <= lower[d]) return "its bounding box is empty";
    }
    return nullptr;
  }
};
static_assert(sizeof(TensorMap) == 128);

}  // namespace ptx
