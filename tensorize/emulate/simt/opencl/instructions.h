// What the prelude hands to the runtime: operations that a whole sub-group does together.
#pragma once
#include "../native/simt.h"

#pragma GCC visibility push(default)
namespace cl {

enum class Element { f16, bf16, tf32, i8, u8, i4, u4 };

// `lanes` is the sub-group size that the function's signature is for. `sums` is updated.
void matrix_mad(Element a_type, Element b_type, unsigned lanes, const void* a, const void* b,
                void* sums, const char* name, simt_site site);

void block_read(void* to, const void* from, unsigned word_bytes, unsigned words, simt_site site);

enum class Arrangement { plain, transform, transpose, prefetch };
struct Block {
  Arrangement arrangement;
  int element_bytes, rows, columns, count;
};
// The width and the pitch are in bytes, and x is in elements.
struct Region {
  const char* base;
  int width, height, pitch, x, y;
};
void block_read_2d(Block block, Region region, void* to, simt_site site);

uint64_t shuffle_xor(uint64_t bits, unsigned distance, simt_site site);

}  // namespace cl
#pragma GCC visibility pop
