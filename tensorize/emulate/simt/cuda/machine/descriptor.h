// The matrices that wgmma and tcgen05 read from shared memory, from the PTX ISA's canonical
// layouts.
#pragma once
#include "machine.h"

namespace ptx {

// Every product takes this much of each row of A and column of B.
constexpr unsigned DEPTH_BYTES = 32;

// A matrix is made of atoms, each of 8 lines of `span` bytes: 16 with no swizzle.
//   K-major: a line is part of a row. `stride` leads to the next 8 rows. With no swizzle,
//     `leading` leads to the next 16 bytes along k; with one, they are in the same line.
//   MN-major: a line is consecutive rows at one k. With a swizzle, `leading` leads to the next
//     rows and `stride` to the next 8 of k. With none it is the other way round. An atom of the
//     swizzle WIDE_ATOMS has only 4 lines.
class SharedMatrix {
 public:
  struct Shape {
    unsigned rows;
    // An element's bytes if the matrix is MN-major, and else 0.
    unsigned across;
    unsigned depth_bytes = DEPTH_BYTES;
  };

  SharedMatrix(const Step& x, char name, Word descriptor, bool is_blackwell, unsigned block,
               Shape shape)
      : x(x), name(name), descriptor(descriptor), shape(shape) {
    // A chip ignores them.
    if (core->launch->is_strict &&
        descriptor & ~(is_blackwell ? 0xe01e7fff3fff3fff : 0xc00e3fff3fff3fff))
      refuse("it sets bits that belong to no field");
    const unsigned mode = descriptor >> 61 & (is_blackwell ? 7 : 6);
    if (mode > 1 && mode % 2) refuse("it names no swizzle");
    if (is_blackwell && (descriptor >> 46 & 7) != 1) refuse("its bits 46 to 48 are not 1");
    if (is_blackwell && descriptor >> 52 & 1)
      unsupported(x, "a descriptor with an absolute address");
    swizzle = mode == 1 ? WIDE_ATOMS : -(mode / 2) & 3;
    span = CHUNK << std::min(swizzle, 3u), lines = mode == 1 ? 4 : 8;
    if (descriptor >> 49 & 7) {
      if (!swizzle) refuse("it has a base offset and no swizzle");
      unsupported(x, "a matrix descriptor with a base offset");
    }
    start = in_block(field(0), block);
    if (!is_in_array(start, 1)) refuse("it starts outside every shared array");
    const uint32_t leading = field(16), stride = field(32);
    if (shape.across && swizzle) next_rows = leading, next_depth = stride;
    else next_rows = stride, next_depth = swizzle ? CHUNK : leading;
    check_atoms();
  }

  // Starts the read, and copies the matrix to `dense` as [row][k].
  void read(char* dense, Event end) const {
    const auto [rows, size, depth_bytes] = shape;
    uint32_t chunks[256 * DEPTH_BYTES / CHUNK];
    const unsigned along = depth_bytes / (size ?: CHUNK), height = size ? CHUNK / size : 1;
    const unsigned count = (rows + height - 1) / height * along;
    for (unsigned i = 0; i < count; ++i) {
      const uint32_t offset =
          size ? of_rows(i / along * CHUNK, i % along) : of_row(i / along, i % along);
      if (start % BLOCK_WINDOW + offset >= BLOCK_WINDOW) refuse("it runs past shared memory");
      chunks[i] = swizzled(start + offset, swizzle);
    }
    // What was written with no swizzle may hold any layout. Other kernels also read one layout as
    // another on purpose.
    const unsigned others =
        engine_access(chunks, count, READ, end, 0, x.site()) & ~1 & ~(1 << swizzle);
    if (others && core->launch->is_strict)
      refuse("its swizzle is not the one that its data was copied with");
    for (unsigned i = 0; i < count; ++i) {
      const char* from = core->shared + chunks[i];
      if (!size) memcpy(dense + i * CHUNK, from, CHUNK);
      else if (size == 2) spread<uint16_t>(dense, from, i / along * height, i % along);
      else if (size == 4) spread<uint32_t>(dense, from, i / along * height, i % along);
      else spread<uint8_t>(dense, from, i / along * height, i % along);
    }
  }

 private:
  const Step& x;
  const char name;
  const Word descriptor;
  const Shape shape;
  uint32_t swizzle, span, lines, start, next_rows, next_depth;

  uint32_t field(int bit) const { return (descriptor >> bit & 0x3fff) << 4; }

  uint32_t of_row(unsigned row, unsigned chunk) const {
    return row / 8 * next_rows + row % 8 * span + chunk * next_depth;
  }

  // Of the chunk that starts `bytes` along the rows.
  uint32_t of_rows(unsigned bytes, unsigned k) const {
    return bytes / span * next_rows + bytes % span + k / lines * next_depth + k % lines * span;
  }

  template <class Element>
  void spread(char* dense, const char* chunk, unsigned row, unsigned k) const {
    for (unsigned r = 0; r < CHUNK / sizeof(Element) && row + r < shape.rows; ++r)
      ((Element*)(dense + (row + r) * DEPTH_BYTES))[k] = ((const Element*)chunk)[r];
  }

  void check_atoms() const {
    const uint32_t atom = lines * span;
    const uint32_t line_bytes = shape.across ? shape.across * shape.rows : shape.depth_bytes;
    const bool has_next_rows = shape.across ? line_bytes > span : shape.rows > 8;
    const bool has_next_depth =
        shape.across ? DEPTH_BYTES / shape.across > lines : !swizzle && shape.depth_bytes > CHUNK;
    // A chip swizzles the address that it comes to, whatever that is.
    if (!core->launch->is_strict) return;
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
    simt_fault(x.site(), "descriptor", "the descriptor of %c, %#018llx, is not valid: %s", name,
               (unsigned long long)descriptor, why);
  }
};

}  // namespace ptx
