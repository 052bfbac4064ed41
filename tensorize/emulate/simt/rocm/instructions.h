// What translated IR calls. Each call gives the line of the IR that it stands for.
#pragma once
#include <stdint.h>

#include "../native/numbers.h"
#include "../native/simt.h"

namespace amd {

// As `forms.py` numbers them.
enum Unit : int32_t { MFMA, RDNA3, RDNA4, SPARSE, SCALED };

// A matrix instruction, whose results are `side` by `side`.
struct Form {
  const char* name;
  Unit unit;
  int32_t side, depth;
  simt::Type a, b;
  simt::Summation summation;
};

inline simt_site at_line(int64_t line) { return {(const void*)line, nullptr}; }

}  // namespace amd

#define AMD_EXPORT extern "C" __attribute__((visibility("default")))
