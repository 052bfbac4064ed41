// tcgen05's products and copies, from the PTX ISA. One thread starts each, for its block or for a
// pair of blocks. They are computed at once, and are known to be over only through a commit.
#include "descriptor.h"
#include "matrix.h"
#include "tensor_memory.h"

namespace ptx {

// As `tcgen05.py` numbers them.
enum Kind { HALVES, TRUNCATED, NARROW, INTEGERS, SCALED_NARROW, SCALED_FOURS };
// The operands of a product are D, A, B, its description, whether to add, and then either the two
// addresses of scales or the lanes to leave alone. These are its options.
enum TensorOption {
  BLOCKS,
  KIND,
  A_IS_HELD,
  SCALE_BLOCK,
  SHRINK,
  SUMS_IN_F32,
  SUMS_IN_F16 = SUMS_IN_F32 + 6
};

struct Description {
  Product product;
  bool a_is_across, b_is_across, negates, saturates;
  Type scale;
  unsigned a_scale_byte, b_scale_byte;
};

static Description described(const Step& x, uint32_t bits) {
  constexpr Type NONE = TYPES;
  constexpr Type FACTORS[][8] = {{F16, BF16, NONE, NONE, NONE, NONE, NONE, NONE},
                                 {NONE, NONE, TF32, NONE, NONE, NONE, NONE, NONE},
                                 {E4M3, E5M2, NONE, E2M3, E3M2, E2M1, NONE, NONE},
                                 {U8, S8, NONE, NONE, NONE, NONE, NONE, NONE},
                                 {E4M3, E5M2, NONE, E2M3, E3M2, E2M1, NONE, NONE},
                                 {NONE, E2M1, NONE, NONE, NONE, NONE, NONE, NONE}};
  constexpr Type SUMS[] = {F16, F32, S32, NONE};
  constexpr int DEPTHS[] = {16, 8, 32, 32, 32, 64};
  auto field = [=](int first, int width) { return bits >> first & (1u << width) - 1; };
  const int kind = x.option(KIND), blocks = x.option(BLOCKS);
  const bool is_scaled = kind >= SCALED_NARROW;
  const Product p{
      int(field(24, 5) << 4),     int(field(17, 6) << 3),      DEPTHS[kind],
      FACTORS[kind][field(7, 3)], FACTORS[kind][field(10, 3)], is_scaled ? F32 : SUMS[field(4, 2)]};
  if (field(2, 1)) unsupported(x, "sparse products in tensor memory");
  if (is_scaled && field(31, 1)) unsupported(x, "products with a depth of 96");
  const int rows = p.m / blocks;
  const char* broken =
      p.a == NONE || p.b == NONE || p.c == NONE || (p.c == S32) != (kind == INTEGERS) ||
              (p.c == F16 && (p.a == BF16 || p.a == TF32))
          ? "its types are not those of its kind"
      : (rows != 64 && rows != 128) || (is_scaled && p.m < 128)
          ? "its m is not one that the chip has"
      : p.n < 8 || p.n > 256 || p.n % (8 * blocks) ? "its n is not one that the chip has"
      : (field(15, 1) && x.option(A_IS_HELD)) || (field(15, 1) && p.a >= E2M3) ||
              (field(16, 1) && p.b >= E2M3)
          ? "an operand that must be K-major is not"
          : nullptr;
  if (broken)
    simt_fault(x.site(), "descriptor", "the instruction descriptor %#010x is not valid: %s", bits,
               broken);
  if (is_scaled && rows == 64) unsupported(x, "scaled products with 64 rows for each block");
  return {p,
          bool(field(15, 1)),
          bool(field(16, 1)),
          field(13, 1) != field(14, 1),
          bool(field(3, 1)),
          field(23, 1) ? UE8M0 : UE4M3,
          field(29, 2),
          field(4, 2)};
}

// In shared memory, sixteen elements of 4 or 6 bits are packed at the start of each 16 bytes.
static void decode_shared(Type type, int depth, const char* dense, double* values, int rows) {
  if (type < E2M3 || depth > DEPTH_BYTES) return decode(type, dense, values, rows * depth);
  const int bits = type == E2M1 ? 4 : 6;
  for (int i = 0; i < rows * depth; ++i) {
    const int at = i % 16 * bits;
    const uint8_t* from = (const uint8_t*)dense + i / 16 * 16 + at / 8;
    values[i] = value_of(type, (from[0] | from[1] << 8) >> at % 8 & (1 << bits) - 1);
  }
}

// With 128 rows, each has its lane. With 64 for one block, each quarter of the lanes has 16. With
// 64 for each of a pair, the first 64 lanes have the left half of D and the others the right half.
struct Placement {
  int rows, blocks;

  int parts() const { return rows == 64 && blocks == 1 ? 4 : 1; }
  int sides() const { return rows == 64 && blocks == 2 ? 2 : 1; }
  int lane_of(int row) const { return parts() > 1 ? row / 16 * 32 + row % 16 : row; }

  uint32_t* reach(const Step& x, unsigned block, uint32_t address, int columns, Mode mode) const {
    if (parts() == 1) return reach_tensor(x, block, address, TENSOR_LANES, columns, mode, PRODUCTS);
    for (int part = 3;; --part) {
      uint32_t* first =
          reach_tensor(x, block, address + (32 * part << 16), 16, columns, mode, PRODUCTS);
      if (!part) return first;
    }
  }
};

// Every quarter of the lanes has all the scales. Row r has lane r % 32 and column r / 32.
static void read_scales(const Step& x, unsigned block, uint32_t address, int rows, unsigned byte,
                        int count, Type type, double* scales) {
  if (byte % count || byte + count > 4)
    simt_fault(x.site(), "descriptor", "%d scales cannot start at byte %u of a column", count,
               byte);
  const uint32_t* words =
      reach_tensor(x, block, address & 0x3fffffff, TENSOR_LANES, (rows + 31) / 32, READ, PRODUCTS);
  for (int row = 0; row < rows; ++row) {
    const uint32_t* own = words + row % 32 * TENSOR_COLUMNS + row / 32;
    for (int i = 0; i < count; ++i)
      scales[row * count + i] = value_of(type, *own >> 8 * (byte + i));
  }
}

static unsigned first_of_pair(const Step& x) {
  if (x.option(BLOCKS) == 2 && (x.warp.block | 1) >= core->blocks)
    simt_fault(x.site(), "launch", "this needs a pair of blocks, and the cluster has none");
  return x.warp.block & -x.option(BLOCKS);
}

static void multiply_in_tensor_memory(const Step& x, unsigned lane) {
  const Description d = described(x, x[3][lane]);
  const int blocks = x.option(BLOCKS), size = std::max(FORMATS[d.product.a].bits / 8, 1);
  const unsigned first = first_of_pair(x);
  Product p = d.product;
  const Placement placed{p.m /= blocks, blocks};
  const Event end = open_step(x, PRODUCTS);
  uint32_t dense[256 * DEPTH_BYTES / 4];
  double a[128 * 64], b[256 * 64], sums[128 * 256], a_scales[128 * 4], b_scales[256 * 4];
  auto read = [&](char name, unsigned block, unsigned rows, bool is_across, Type type,
                  double* values) {
    SharedMatrix(x, name, x[name - 'A' + 1][lane], true, block, {rows, unsigned(is_across * size)})
        .read((char*)dense, end);
    decode_shared(type, p.k, (const char*)dense, values, rows);
  };
  for (int i = 0; i < blocks; ++i)
    read('B', first + i, p.n / blocks, d.b_is_across, p.b, b + i * p.n / blocks * p.k);
  const Scales scales{a_scales, b_scales, int(x.option(SCALE_BLOCK)), d.scale};
  for (unsigned block = first; block < first + blocks; ++block) {
    if (x.option(A_IS_HELD)) {
      const uint32_t* words = placed.reach(x, block, x[1][lane], DEPTH_BYTES / 4, READ);
      for (int row = 0; row < p.m; ++row)
        memcpy(dense + row * 8, words + placed.lane_of(row) * TENSOR_COLUMNS, DEPTH_BYTES);
      decode_held(p.a, dense, a, p.m * p.k, p.k == DEPTH_BYTES);
    } else read('A', block, p.m, d.a_is_across, p.a, a);
    if (d.negates) std::transform(a, a + p.m * p.k, a, std::negate<>());
    if (scales.block) {
      read_scales(x, block, x[5][lane], p.m, d.a_scale_byte, p.k / scales.block, d.scale, a_scales);
      read_scales(x, block, x[6][lane], p.n, d.b_scale_byte, p.k / scales.block, d.scale, b_scales);
    }
    const int width = p.n / placed.sides();
    uint32_t* const words = placed.reach(x, block, x[0][lane], width, WRITE);
    auto for_sums = [&](auto use) {
      for (int row = 0; row < p.m; ++row)
        for (int side = 0; side < placed.sides(); ++side)
          use(placed.lane_of(row) + 64 * side, sums + row * p.n + side * width);
    };
    const bool adds = x[4][lane] & 1;
    const double shrink = std::ldexp(1, -x.option(SHRINK));
    for_sums([&](int at, double* own) {
      for (int j = 0; j < width; ++j)
        own[j] = adds ? sum_of_bits(p.c, words[at * TENSOR_COLUMNS + j]) * shrink : 0;
    });
    multiply(summation_at(x, p.c == F16 ? SUMS_IN_F16 : SUMS_IN_F32), p, a, b, sums,
             scales.block ? &scales : nullptr);
    count_product("tcgen05", p, scales.block ? &scales : nullptr);
    for_sums([&](int at, const double* own) {
      const int mask = 5 + (block - first) * 4 + at / 32;
      if (!scales.block && mask < x.count() && x[mask][lane] >> at % 32 & 1) return;
      for (int j = 0; j < width; ++j)
        words[at * TENSOR_COLUMNS + j] = bits_of_sum(p.c, own[j], d.saturates);
    });
  }
}

INSTRUCTION(tensor_mma) {
  FOR_LANES(l, x.lanes) act_as(x.warp.number, 1u << l), multiply_in_tensor_memory(x, l);
  return DONE;
}

// The operands are the address and the descriptor. The options are the blocks, the rows, their
// bytes, and for each quarter of the lanes, two bits that say which 32 rows it gets.
INSTRUCTION(tensor_copy) {
  const unsigned rows = x.option(1), bytes = x.option(2);
  FOR_LANES(l, x.lanes) {
    act_as(x.warp.number, 1u << l);
    for (unsigned first = first_of_pair(x), block = first; block < first + x.option(BLOCKS);
         ++block) {
      char dense[TENSOR_LANES * DEPTH_BYTES];
      SharedMatrix(x, 'S', x[1][l], true, block, {rows, 0, bytes})
          .read(dense, open_step(x, PRODUCTS));
      uint32_t* words = reach_tensor(x, block, x[0][l], TENSOR_LANES, bytes / 4, WRITE, PRODUCTS);
      for (unsigned lane = 0; lane < TENSOR_LANES; ++lane)
        memcpy(words + lane * TENSOR_COLUMNS,
               dense + ((x.option(3) >> lane / 32 * 2 & 3) * 32 + lane % 32) * bytes, bytes);
    }
  }
  return DONE;
}

// The operands are the barrier and a mask of blocks. The options are the space and the offset.
INSTRUCTION(tensor_commit) {
  FOR_LANES(l, x.lanes) {
    act_as(x.warp.number, 1u << l);
    const uint32_t at = shared_at(x, Space(x.option(0)), x[0][l] + x.option(1)),
                   mask = uint16_t(x[1][l]);
    const Event step = close_step(x, PRODUCTS);
    FOR_LANES(block, mask ?: 1u << at / BLOCK_WINDOW)
      mbarrier_arrive(x, in_block(at, block), 1, 0, step);
  }
  return DONE;
}

}  // namespace ptx
