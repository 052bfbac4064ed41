// wgmma's matrices in shared memory, from the PTX ISA's canonical layouts.
#pragma once
#include <cstring>

#include "internal.h"

namespace ptx {

// Every wgmma takes this much of each row of A and column of B.
constexpr unsigned DEPTH_BYTES = 32;

// A matrix is made of atoms, each of 8 lines of `span` bytes: 16 with no swizzle.
//   K-major: a line is part of a row. `stride` leads to the next 8 rows. With no swizzle,
//     `leading` leads to the next 16 bytes along k; with one, they are in the same line.
//   MN-major: a line is consecutive rows at one k. With a swizzle, `leading` leads to the next
//     rows and `stride` to the next 8 of k. With none it is the other way round.
class SharedMatrix {
 public:
  SharedMatrix(char name, Word descriptor, unsigned rows, bool mn_major, simt_site site)
      : name(name), descriptor(descriptor), rows(rows), mn_major(mn_major), site(site) {
    if (descriptor & ~0xc00e3fff3fff3fffull) refuse("it sets bits that belong to no field");
    swizzle = -(descriptor >> 62) & 3, span = SIMT_CHUNK << swizzle;
    if (descriptor >> 49 & 7) {
      if (!swizzle) refuse("it has a base offset and no swizzle");
      unsupported("a matrix descriptor with a base offset", site.at);
    }
    const char* first = simt_shared_modulo(field(0), 1 << 18);
    if (!first) refuse("it starts outside every shared array");
    start = first - simt_shared_base();
    const uint32_t leading = field(16), stride = field(32);
    if (mn_major && swizzle) next_rows = leading, next_depth = stride;
    else next_rows = stride, next_depth = swizzle ? SIMT_CHUNK : leading;
    check_atoms();
  }

  // Starts the read, and copies the matrix to `dense` as [row][k].
  void read(char* dense, simt_event end) const {
    uint32_t chunks[256 * DEPTH_BYTES / SIMT_CHUNK];
    const unsigned count = rows * DEPTH_BYTES / SIMT_CHUNK;
    for (unsigned i = 0; i < count; ++i) {
      const uint32_t offset = mn_major ? of_eight_rows(i / 16 * 8, i % 16) : of_row(i / 2, i % 2);
      chunks[i] = swizzled(start + offset, swizzle);
    }
    // What was written with no swizzle may hold any layout.
    const unsigned others =
        simt_engine_access(chunks, count, SIMT_READ, end, 0, site) & ~1 & ~(1 << swizzle);
    if (others) refuse("its swizzle is not the one that its data was copied with");
    for (unsigned i = 0; i < count; ++i) {
      const uint16_t* from = (const uint16_t*)(simt_shared_base() + chunks[i]);
      if (!mn_major) memcpy(dense + i * SIMT_CHUNK, from, SIMT_CHUNK);
      else
        for (unsigned r = 0; r < 8; ++r)
          ((uint16_t*)dense)[(i / 16 * 8 + r) * 16 + i % 16] = from[r];
    }
  }

 private:
  const char name;
  const Word descriptor;
  const unsigned rows;
  const bool mn_major;
  const simt_site site;
  uint32_t swizzle, span, start, next_rows, next_depth;

  uint32_t field(int bit) const { return (descriptor >> bit & 0x3fff) << 4; }

  uint32_t of_row(unsigned row, unsigned chunk) const {
    return row / 8 * next_rows + row % 8 * span + chunk * next_depth;
  }

  // Only 16-bit types can be MN-major.
  uint32_t of_eight_rows(unsigned row, unsigned k) const {
    return 2 * row / span * next_rows + 2 * row % span + k / 8 * next_depth + k % 8 * span;
  }

  void check_atoms() const {
    const uint32_t atom = 8 * span, line_bytes = mn_major ? 2 * rows : DEPTH_BYTES;
    const bool has_next_rows = mn_major ? line_bytes > span : rows > 8;
    const bool has_next_depth = mn_major || !swizzle;
    if ((has_next_rows && next_rows < atom) || (has_next_depth && next_depth < atom) ||
        (has_next_rows && has_next_depth && next_rows == next_depth))
      refuse("its byte offsets make parts of the matrix overlap");
    if (!swizzle) return;
    if (start % atom >= span)
      refuse("it does not start in the first line of a swizzle pattern, and has no base offset");
    if (start % span && start % span + line_bytes > span)
      refuse("it starts so late in a line that it runs past the swizzle's span");
    if ((has_next_rows && next_rows % atom) || (has_next_depth && next_depth % atom))
      refuse("a byte offset is not a whole number of swizzle patterns");
  }

  [[noreturn]] void refuse(const char* why) const {
    simt_fault(site, "descriptor", "the descriptor of %c, %#018llx, is not valid: %s", name,
               (unsigned long long)descriptor, why);
  }
};

}  // namespace ptx
