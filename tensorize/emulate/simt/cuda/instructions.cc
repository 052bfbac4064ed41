// Data movement and conversions, from the PTX ISA.
#include <cmath>
#include <cstring>

#include "hopper.h"

namespace ptx {

constexpr int LANES = 32;

static char* shared_pointer(Word address) { return simt_shared_base() + uint32_t(address); }

char* pointer(Word address, bool shared, simt_site site) {
  char* target = shared ? shared_pointer(address) : (char*)address;
  if (shared && !simt_is_shared(target))
    simt_fault(site, "out-of-bounds", "%#x is not an address in shared memory", uint32_t(address));
  return target;
}

struct MatrixMove {
  Word* operands;
  simt_site site;
  int matrices;
  bool transposed;
};

// Lane 8m+r gives the address of row r of matrix m, which has 8x8 elements of 16 bits. Lane l gets
// elements 2(l%4) and 2(l%4)+1 of row l/4, or with .trans of column l/4.
static void load_matrices(void* const* lanes) {
  auto operands = [&](int lane) { return ((MatrixMove*)lanes[lane])->operands; };
  const MatrixMove load = *(MatrixMove*)lanes[0];
  for (int m = 0; m < load.matrices; ++m) {
    const void* rows[8];
    uint16_t matrix[8][8];
    for (int r = 0; r < 8; ++r) {
      rows[r] = pointer(operands(8 * m + r)[load.matrices], true, load.site);
      simt_access(rows[r], 16, 16, SIMT_READ, load.site);
      memcpy(matrix[r], rows[r], 16);
    }
    if (unsigned extra = simt_bank_conflicts(rows, 8, 16))
      simt_count("conflicts:matrix load", extra);
    for (int lane = 0; lane < LANES; ++lane) {
      int line = lane / 4, pair = lane % 4 * 2;
      operands(lane)[m] = load.transposed
                              ? matrix[pair][line] | uint32_t(matrix[pair + 1][line]) << 16
                              : matrix[line][pair] | uint32_t(matrix[line][pair + 1]) << 16;
    }
  }
}

void ldmatrix(Word* operands, simt_site site, int matrices, bool transposed) {
  MatrixMove load{operands, site, matrices, transposed};
  simt_aligned_collective(load_matrices, &load, site);
}

// The inverse of ldmatrix. The address is the first operand.
static void store_matrices(void* const* lanes) {
  auto operands = [&](int lane) { return ((MatrixMove*)lanes[lane])->operands; };
  const MatrixMove store = *(MatrixMove*)lanes[0];
  for (int m = 0; m < store.matrices; ++m) {
    void* rows[8];
    for (int r = 0; r < 8; ++r) {
      rows[r] = pointer(operands(8 * m + r)[0], true, store.site);
      simt_access(rows[r], 16, 16, SIMT_WRITE, store.site);
      for (int c = 0; c < 8; ++c) {
        int line = store.transposed ? c : r, along = store.transposed ? r : c;
        ((uint16_t*)rows[r])[c] = operands(4 * line + along / 2)[1 + m] >> along % 2 * 16;
      }
    }
    if (unsigned extra = simt_bank_conflicts(rows, 8, 16))
      simt_count("conflicts:matrix store", extra);
  }
}

void stmatrix(Word* operands, simt_site site, int matrices, bool transposed) {
  MatrixMove store{operands, site, matrices, transposed};
  simt_aligned_collective(store_matrices, &store, site);
}

void cp_async(Word* operands, simt_site site, bool has_source_size) {
  uint32_t bytes = operands[2], source_bytes = has_source_size ? operands[3] : bytes;
  simt_copy_async(shared_pointer(operands[0]), (void*)operands[1], bytes, source_bytes, site);
}

void ld(Word* operands, simt_site site, bool shared, int count, int bytes) {
  const char* from = pointer(operands[count], shared, site);
  simt_access(from, count * bytes, count * bytes, SIMT_READ, site);
  for (int i = 0; i < count; ++i) operands[i] = 0, memcpy(operands + i, from + i * bytes, bytes);
}

void st(Word* operands, simt_site site, bool shared, int count, int bytes) {
  char* to = pointer(operands[0], shared, site);
  simt_access(to, count * bytes, count * bytes, SIMT_WRITE, site);
  for (int i = 0; i < count; ++i) memcpy(to + i * bytes, operands + 1 + i, bytes);
}

void unsupported(const char* what, const void* caller) {
  simt_site site{__builtin_return_address(0), caller};
  simt_fault(site, "unsupported", "the emulator does not know %s", what);
}

bool compare_and_swap(void* address, int bytes, Word expected, Word value) {
  if (bytes == 2) return __sync_bool_compare_and_swap((uint16_t*)address, expected, value);
  if (bytes == 4) return __sync_bool_compare_and_swap((uint32_t*)address, expected, value);
  return __sync_bool_compare_and_swap((uint64_t*)address, expected, value);
}

struct Exchange {
  Shuffle mode;
  Word value, result;
  int operand, width;
};

static void exchange(void* const* lanes) {
  for (int lane = 0; lane < LANES; ++lane) {
    if (!lanes[lane]) continue;
    Exchange& own = *(Exchange*)lanes[lane];
    int first = lane & -own.width, last = first + own.width - 1, b = own.operand & 31, from = lane;
    switch (own.mode) {
      case Shuffle::index: from = first + (b & (own.width - 1)); break;
      case Shuffle::up:
        if (lane - b >= first) from = lane - b;
        break;
      case Shuffle::down:
        if (lane + b <= last) from = lane + b;
        break;
      case Shuffle::butterfly:
        if ((lane ^ b) <= last) from = lane ^ b;
        break;
    }
    // An absent lane's value is undefined. All ones is a NaN, so that using it shows.
    own.result = lanes[from] ? ((Exchange*)lanes[from])->value : ~Word(0);
  }
}

Word shuffle(Shuffle mode, unsigned mask, Word value, int operand, int width, simt_site site) {
  if (width < 1 || width > LANES || width & (width - 1))
    simt_fault(site, "operand", "a shuffle's width is %d, not a power of two up to 32", width);
  Exchange own{mode, value, 0, operand, width};
  simt_collective(exchange, &own, mask, site);
  return own.result;
}

static void gather_votes(void* const* lanes) {
  unsigned votes = 0;
  for (int lane = 0; lane < LANES; ++lane)
    votes |= lanes[lane] ? *(unsigned*)lanes[lane] << lane : 0;
  for (int lane = 0; lane < LANES; ++lane)
    if (lanes[lane]) *(unsigned*)lanes[lane] = votes;
}

unsigned ballot(unsigned mask, bool vote, simt_site site) {
  unsigned votes = vote;
  simt_collective(gather_votes, &votes, mask, site);
  return votes;
}

#if defined(__aarch64__)
using Half = __fp16;
#else
using Half = _Float16;
#endif

float from_f16(uint16_t bits) { return __builtin_bit_cast(Half, bits); }
float from_bf16(uint16_t bits) { return __builtin_bit_cast(float, uint32_t(bits) << 16); }

// Rounding to odd keeps what a second, coarser rounding needs to come out right.
static float round_to_odd(double value) {
  float nearest = value;
  if (double(nearest) == value || std::isnan(value)) return nearest;
  uint32_t bits = __builtin_bit_cast(uint32_t, nearest);
  return __builtin_bit_cast(float, (bits - (std::fabs(nearest) > std::fabs(value))) | 1);
}

uint16_t to_f16(double value) { return __builtin_bit_cast(uint16_t, Half(round_to_odd(value))); }

uint16_t to_bf16(double value) {
  uint32_t bits = __builtin_bit_cast(uint32_t, round_to_odd(value));
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

uint32_t to_tf32(uint32_t bits) {
  return std::isnan(__builtin_bit_cast(float, bits)) ? 0x7fffe000 : (bits + 0x1000) & ~0x1fffu;
}

uint32_t pair(uint16_t (*narrow)(double), uint32_t upper, uint32_t lower) {
  return uint32_t(narrow(__builtin_bit_cast(float, upper))) << 16 |
         narrow(__builtin_bit_cast(float, lower));
}

uint32_t exp2_flushed(uint32_t bits) {
  float power = std::exp2(__builtin_bit_cast(float, bits));
  return power < 0x1p-126f ? 0 : __builtin_bit_cast(uint32_t, power);
}

}  // namespace ptx
