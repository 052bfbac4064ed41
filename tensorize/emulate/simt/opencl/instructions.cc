// Data movement, from cl_intel_subgroups, cl_intel_subgroup_2d_block_io and SPV_INTEL_2d_block_io.
#include "instructions.h"

#include <algorithm>
#include <cstring>

namespace cl {
namespace {

struct BlockRead {
  char* to;
  const char* from;
  unsigned word_bytes, words;
  simt_site site;
};

void read_block(void* const* lanes) {
  const BlockRead first = *(BlockRead*)lanes[0];
  const unsigned size = simt_here.lanes, word = first.word_bytes;
  simt_access(first.from, size * word * first.words, simt_is_shared(first.from) ? 16 : 4, SIMT_READ,
              first.site);
  for (unsigned lane = 0; lane < size; ++lane) {
    const BlockRead& own = *(BlockRead*)lanes[lane];
    if (own.from != first.from)
      simt_fault(first.site, "operand", "the address of a block read differs between lanes");
    for (unsigned i = 0; i < first.words; ++i)
      memcpy(own.to + i * word, first.from + (i * size + lane) * word, word);
  }
}

struct RegionRead {
  Block block;
  Region region;
  char* to;
  simt_site site;
};

const char* broken_restriction(const Block& block, const Region& region) {
  constexpr int MOST = 1 << 24;
  if (simt_is_shared(region.base)) return "it is not in global memory";
  if (region.x * block.element_bytes % 4) return "its x is not a multiple of 4 bytes";
  if (region.width < 64 || region.width > MOST) return "its width is not from 64 to 2^24 bytes";
  if (region.width % 4) return "its width is not a multiple of 4 bytes";
  if (region.height < 1 || region.height > MOST) return "its height is not from 1 to 2^24";
  if (region.pitch < region.width) return "its pitch is less than its width";
  return region.pitch % 16 ? "its pitch is not a multiple of 16 bytes" : nullptr;
}

bool operator!=(const Region& a, const Region& b) {
  return a.base != b.base || a.width != b.width || a.height != b.height || a.pitch != b.pitch ||
         a.x != b.x || a.y != b.y;
}

void read_region(void* const* lanes) {
  constexpr int LANES = 16;
  const auto [block, region, _, site] = *(RegionRead*)lanes[0];
  for (int lane = 1; lane < LANES; ++lane)
    if (((RegionRead*)lanes[lane])->region != region)
      simt_fault(site, "operand", "the arguments of a 2D block read differ between lanes");
  if (uintptr_t(region.base) % 64)
    simt_fault(site, "misaligned", "a 2D block's region does not start on a multiple of 64 bytes");
  if (const char* why = broken_restriction(block, region))
    simt_fault(site, "operand", "a 2D block read is undefined: %s", why);

  // What lies outside the region is zero.
  char rows[32][64] = {};
  const int size = block.element_bytes;
  const long left = long(region.x) * size, begin = std::max(left, 0l);
  const long end = std::min(left + block.count * block.columns * size, long(region.width));
  for (int row = 0; row < block.rows && begin < end; ++row) {
    const long y = long(region.y) + row;
    if (y < 0 || y >= region.height) continue;
    simt_access(region.base + y * region.pitch + begin, end - begin, 1, SIMT_READ, site);
    memcpy(rows[row] + (begin - left), region.base + y * region.pitch + begin, end - begin);
  }
  if (block.arrangement == Arrangement::prefetch) return;

  for (int lane = 0; lane < LANES; ++lane) {
    char* to = ((RegionRead*)lanes[lane])->to;
    if (block.arrangement == Arrangement::transpose) {
      memcpy(to, rows[lane], block.columns * size);
      continue;
    }
    // A work-item gets its column of each block. The transform only regroups that in words.
    for (int number = 0; number < block.count; ++number)
      for (int row = 0; row < block.rows; ++row, to += size)
        memcpy(to, rows[row] + (number * block.columns + lane) * size, size);
  }
}

struct Exchange {
  uint64_t bits, result;
  unsigned distance;
};

void exchange(void* const* lanes) {
  for (unsigned lane = 0; lane < simt_here.lanes; ++lane) {
    Exchange& own = *(Exchange*)lanes[lane];
    const unsigned from = lane ^ own.distance;
    // An absent lane's value is undefined. All ones is a NaN, so that using it shows.
    own.result = from < simt_here.lanes ? ((Exchange*)lanes[from])->bits : ~uint64_t(0);
  }
}

}  // namespace

void block_read(void* to, const void* from, unsigned word_bytes, unsigned words, simt_site site) {
  BlockRead own{(char*)to, (const char*)from, word_bytes, words, site};
  simt_aligned_collective(read_block, &own, site);
}

void block_read_2d(Block block, Region region, void* to, simt_site site) {
  RegionRead own{block, region, (char*)to, site};
  simt_aligned_collective(read_region, &own, site);
}

uint64_t shuffle_xor(uint64_t bits, unsigned distance, simt_site site) {
  Exchange own{bits, 0, distance};
  simt_aligned_collective(exchange, &own, site);
  return own.result;
}

}  // namespace cl
