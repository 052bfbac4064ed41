// mma.sync and WMMA, from the PTX ISA. Nothing here comes from the code generator's tables.
#include "matrix.h"

namespace ptx {

Summation summation_at(const Step& x, int first) {
  auto at = [&](int i) { return int32_t(x.option(first + i)); };
  return {Summation::Method(at(0)), at(1), at(2), at(3), at(4), at(5)};
}

// By the registry's name for the instruction.
void count_product(const char* family, const Product& p, const Scales* scales) {
  struct Named {
    const char* family;
    Product product;
    int block;
    Type scale;
    char name[64];
    Named* next;
  };
  static std::atomic<Named*> known;
  const int block = scales ? scales->block : 0;
  const Type scale = scales ? scales->type : F32;
  for (Named* entry = known; entry; entry = entry->next)
    if (entry->family == family && !memcmp(&entry->product, &p, sizeof p) &&
        entry->block == block && entry->scale == scale)
      return simt_count(entry->name, 1);
  Named* entry = new Named{family, p, block, scale};
  const int length =
      sprintf(entry->name, "%s.m%dn%dk%d.%s%s.%s", family, p.m, p.n, p.k, FORMATS[p.a].name,
              FORMATS[p.a].bits <= 8 ? FORMATS[p.b].name : "", FORMATS[p.c].name);
  if (scales) sprintf(entry->name + length, ".%sx%d", FORMATS[scale].name, block);
  while (!known.compare_exchange_weak(entry->next, entry)) {
  }
  simt_count(entry->name, 1);
}

// The ISA gives formulas for each shape and type; in whole registers they all say the same. With
// g = lane / 4 and t = lane % 4, and a register holding consecutive k from its low bits up:
//   A: registers go down rows g and g + 8, then on along k; each is word t of a run of four.
//   B: column g; register r is word t of the r-th run of four along k.
//   C: elements 0 and 1 are row g, columns 2t and 2t + 1; elements 2 and 3 are row g + 8.
template <class Held>
static void read_factor(const Step& x, int first, int count, int rows, Held* dense) {
  const int halves = rows / 8, words = 4 * count / halves;
  for (int r = 0; r < count; ++r) {
    const Word* values = x[first + r];
    Held* to = dense + r % halves * 8 * words + r / halves * 4;
    for (int l = 0; l < LANES; ++l) to[l / 4 * words + l % 4] = values[l];
  }
}

// A thread's register has four scales, of which `byte` picks the first that is used. For A, two
// threads of each four hold rows g and g + 8; for B, one holds column g.
static void read_scales(const Step& x, int first, int rows, int count, Type type, double* scales) {
  const unsigned byte = x.uniform<uint16_t>(first + 1, "selectors"), holders = rows / 8;
  const unsigned thread = x.uniform<uint16_t>(first + 2, "selectors");
  if (byte % count || byte + count > 4 || thread >= 4 / holders)
    simt_fault(x.site(), "operand", "there is no scale at byte %u of thread %u", byte, thread);
  for (int row = 0; row < rows; ++row)
    for (int i = 0; i < count; ++i)
      scales[row * count + i] =
          value_of(type, x[first][row % 8 * 4 + thread * holders + row / 8] >> 8 * (byte + i));
}

static void check_filled(const Step& x) {
  const Unfilled& unfilled = of_cluster<Unfilled>();
  for (int i = x.option(D_REGISTERS); unfilled.was_read && i < x.count(); ++i)
    for (unsigned l = 0; l < LANES; ++l)
      if (uint32_t(x[i][l]) == Unfilled::PATTERN)
        x.act(), simt_fault(unfilled.site, "unwritten",
                            "read of shared memory that no thread has written yet");
}

// The operands are D, A, B and C, then for each factor its scales and their two selectors.
INSTRUCTION(mma) {
  NEEDS_LANES(ALL);
  check_filled(x);
  const Product p = product_of(x);
  const int of_d = x.option(D_REGISTERS), of_a = x.option(A_REGISTERS),
            of_b = x.option(B_REGISTERS);
  const int first_c = of_d + of_a + of_b;
  double a[16 * 64], b[8 * 64], sums[16 * 8];
  auto read = [&](Type type, int first, int count, int rows, double* values) {
    if (type == F64) return read_factor(x, first, count, rows, (Word*)values);
    uint32_t dense[16 * 8];
    read_factor(x, first, count, rows, dense);
    decode_held(type, dense, values, rows * p.k, count * 128 / rows == p.k);
  };
  read(p.a, of_d, of_a, p.m, a), read(p.b, of_d + of_a, of_b, p.n, b);
  auto place = [](int l, int i) { return (l / 4 + i / 2 * 8) * 8 + l % 4 * 2 + i % 2; };
  read_sums(x, x.warp, first_c, of_d, p.c, sums, place);

  x.act();
  double a_scales[16 * 4], b_scales[8 * 4];
  const Scales scales{a_scales, b_scales, int(x.option(BLOCK)), Type(x.option(SCALE_TYPE))};
  if (scales.block) {
    read_scales(x, first_c + of_d, p.m, p.k / scales.block, scales.type, a_scales);
    read_scales(x, first_c + of_d + 3, p.n, p.k / scales.block, scales.type, b_scales);
  }
  multiply(summation_at(x, SUMMATION), p, a, b, sums, scales.block ? &scales : nullptr);
  write_sums(x, x.warp, of_d, p.c, sums, place);
  return count_product("mma", p, scales.block ? &scales : nullptr), DONE;
}

// As `mma`, with the metadata last. Its selector and whether it must be ordered stand where a
// scale's options would. A has two of each four k, and four bits of metadata say which:
//   halves: of each four threads, a pair has k below 16 and above, each with rows g and g + 8;
//   bytes: the four have rows g and g + 8 for k below 32, and then for k above.
INSTRUCTION(sparse_mma) {
  NEEDS_LANES(ALL);
  check_filled(x);
  const Product p = product_of(x);
  const int of_d = x.option(D_REGISTERS), kept = p.k / 2;
  double a[16 * 32], b[8 * 64], sums[16 * 8];
  uint32_t dense[16 * 8];
  read_factor(x, of_d, 4, p.m, dense), decode(p.a, dense, a, p.m * kept);
  read_factor(x, of_d + 4, 4, p.n, dense), decode(p.b, dense, b, p.n * p.k);
  auto place = [](int l, int i) { return (l / 4 + i / 2 * 8) * 8 + l % 4 * 2 + i % 2; };
  read_sums(x, x.warp, of_d + 8, of_d, p.c, sums, place);
  x.act();
  uint8_t places[16 * 32];
  for (int row = 0; row < p.m; ++row)
    for (int i = 0; i < kept; i += 2) {
      const bool is_bytes = p.k == 64;
      const int thread = is_bytes ? i / 16 * 2 + row / 8 : x.option(BLOCK) * 2 + i / 8;
      const int bit = is_bytes ? i % 16 * 2 : row / 8 * 16 + i % 8 * 2;
      const unsigned pair = x[2 * of_d + 8][row % 8 * 4 + thread] >> bit & 15;
      if (pair % 4 == pair / 4 || (x.option(SCALE_TYPE) && pair % 4 > pair / 4))
        simt_fault(x.site(), "operand", "the metadata of row %d has the invalid pair %#x", row,
                   pair);
      places[row * kept + i] = pair % 4, places[row * kept + i + 1] = pair / 4;
    }
  multiply_sparse(summation_at(x, SUMMATION), p, a, places, b, sums);
  write_sums(x, x.warp, of_d, p.c, sums, place);
  return count_product("mma.sp", p), DONE;
}

// WMMA does not say which lane holds what, so any fixed choice is a faithful model. Here the lanes
// hold consecutive slices of A as [m][k], B as [n][k] and C as [m][n], and spare registers repeat.
struct Fragment {
  const Step& x;
  const int first, count, bytes, size;

  Fragment(const Step& x, int first, int count, int elements, Type type)
      : x(x),
        first(first),
        count(count),
        bytes(elements * FORMATS[type].bits / 8 / LANES),
        size(type == F64 ? 8 : 4) {}

  void read(char* dense) const {
    for (int l = 0; l < LANES; ++l)
      for (int at = 0; at < bytes; at += size)
        memcpy(dense + l * bytes + at, x[first + at / size] + l, size);
  }
  void write(const char* dense) const {
    for (int l = 0; l < LANES; ++l)
      for (int r = 0; r < count; ++r)
        memcpy(x[first + r] + l, dense + l * bytes + r * size % bytes, size);
  }
};
constexpr int MOST_BYTES = 1024;

// The operands are the fragment, the address and the stride. The options are the space, the offset,
// the rows, the columns, the type, whether memory has it transposed, and whether this stores.
INSTRUCTION(wmma_move) {
  NEEDS_LANES(ALL);
  const int count = x.count() - 2, rows = x.option(2), columns = x.option(3);
  const int bits = FORMATS[x.option(4)].bits, size = bits / 8;
  const bool is_transposed = x.option(5), stores = x.option(6);
  const Space space = Space(x.option(0));
  const Word address = x.option(1) + (space == SHARED ? x.uniform(count, "addresses")
                                                      : x.uniform<Word>(count, "addresses"));
  const size_t pitch = size_t(x.uniform(count + 1, "strides")) * bits / 8;
  const size_t line_bytes = (is_transposed ? rows : columns) * bits / 8;
  x.act();
  if (address % (core->launch->is_strict ? 32 : std::min<size_t>(line_bytes, 16)) ||
      pitch % (core->launch->is_strict ? 16 : std::min<size_t>(line_bytes, 16)))
    simt_fault(x.site(), "misaligned",
               "WMMA needs an address that is a multiple of 32 bytes, and a stride that is a "
               "multiple of 16 bytes");
  const Fragment fragment(x, 0, count, rows * columns, Type(x.option(4)));
  char dense[MOST_BYTES];
  Range ranges[32];
  unsigned global = 0;
  if (stores) fragment.read(dense);
  for (int line = 0; line < (is_transposed ? columns : rows); ++line) {
    Word start = address + line * pitch;
    char* memory = reach(x, space, start, line_bytes, 1, stores ? WRITE : READ);
    if (resolved(space, start) == GLOBAL) ranges[global++] = {start, start + line_bytes};
    auto move = [&](char* memory, char* held, size_t bytes) {
      stores ? memcpy(memory, held, bytes) : memcpy(held, memory, bytes);
    };
    if (!is_transposed) move(memory, dense + line * line_bytes, line_bytes);
    else
      for (int row = 0; row < rows; ++row)
        move(memory + row * size, dense + (row * columns + line) * size, size);
  }
  if (!stores) fragment.write(dense);
  return machine->effects += stores, check_overwrites(), count_request(ranges, global), DONE;
}

// As `mma`, but that C's type stands where a scale's would, since it need not be D's.
INSTRUCTION(wmma) {
  NEEDS_LANES(ALL);
  check_filled(x);
  Product p = product_of(x);
  const Type given = Type(x.option(SCALE_TYPE));
  const int of_d = x.option(D_REGISTERS), of_a = x.option(A_REGISTERS),
            of_b = x.option(B_REGISTERS);
  alignas(8) char dense[MOST_BYTES];
  double a[32 * 32], b[32 * 32], sums[256];
  auto read = [&](Type type, int first, int elements, double* values) {
    Fragment(x, first, 0, elements, type).read(dense), decode(type, dense, values, elements);
  };
  read(p.a, of_d, p.m * p.k, a), read(p.b, of_d + of_a, p.n * p.k, b);
  read(given, of_d + of_a + of_b, p.m * p.n, sums);
  multiply(summation_at(x, SUMMATION), p, a, b, sums);
  for (int i = 0, size = FORMATS[p.c].bits / 8; i < p.m * p.n; ++i) {
    const Word bits = bits_of_sum(p.c, sums[i], x.option(SATURATES));
    memcpy(dense + i * size, &bits, size);
  }
  Fragment(x, 0, of_d, p.m * p.n, p.c).write(dense);
  return count_product("wmma", p), DONE;
}

}  // namespace ptx
