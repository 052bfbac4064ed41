// What translated IR calls. Each call gives the line of the IR that it stands for.
#pragma once
#include <stdint.h>

#include "../native/simt.h"

namespace amd {

// As `forms.py` numbers them.
enum Unit : int32_t { MFMA, RDNA3, RDNA4 };
enum Type : int32_t {
  F16, BF16, XF32, F32, F64, S8, U8, S4, U4, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ
};

// A matrix instruction, whose results are `side` by `side`.
struct Form {
  const char* name;
  Unit unit;
  int32_t side, depth;
  Type a, b;
};

inline simt_site at_line(int64_t line) { return {(const void*)line, nullptr}; }

}  // namespace amd

#define AMD_EXPORT extern "C" __attribute__((visibility("default")))
