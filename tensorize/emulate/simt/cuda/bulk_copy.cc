// cp.async.bulk, with and without a tensor map, from the PTX ISA. The bytes move at once: any look
// at them before the wait is a fault.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <vector>

#include "internal.h"

namespace ptx {

const TensorMap& tensor_map_at(Word address, simt_site site) {
  if (!simt_is_argument((const void*)address))
    simt_fault(site, "tensor-map", "a tensor map must be a __grid_constant__ parameter");
  const TensorMap& map = *(const TensorMap*)address;
  if (const char* rule = map.broken_rule())
    simt_fault(site, "tensor-map", "a tensor map is not valid: %s", rule);
  return map;
}

// The rows of a box, which lie one after another in shared memory, before the swizzle.
struct Box {
  const TensorMap& map;
  unsigned row_bytes;
  // The bytes of each row that are inside the tensor.
  int64_t begin, end;
  // Where each row starts in global memory, or null if it is outside the tensor.
  std::vector<char*>& rows;

  void add_row(const int64_t* place) {
    char* row = (char*)map.address + place[0] * map.element_bytes();
    for (int d = 1; d < map.rank && row; ++d)
      row = uint64_t(place[d]) < map.extents[d] ? row + place[d] * map.strides[d - 1] : nullptr;
    rows.push_back(begin < end ? row : nullptr);
  }

  void add_tile(const int64_t* corner) {
    int64_t place[5];
    std::copy_n(corner, map.rank, place);
    for (int d = 0; d < map.rank;) {
      add_row(place);
      for (d = 1; d < map.rank && (place[d] += map.steps[d]) >= corner[d] + map.box[d]; ++d)
        place[d] = corner[d];
    }
  }

  // A filter's base walks over the bounding box, then on to the next image. Each row is the pixel
  // at the offsets from it.
  void add_pixels(int64_t* base, const Word* offsets, simt_site site) {
    const int image = map.rank - 1;
    auto limit = [&](int d) { return int64_t(map.extents[d]) + map.upper[d - 1]; };
    for (int d = 1; d < image; ++d) {
      if (base[d] < map.lower[d - 1] || base[d] >= limit(d))
        simt_fault(site, "tensor-map", "coordinate %d is %lld, outside im2col's bounding box", d,
                   (long long)base[d]);
      if (uint16_t(offsets[d - 1]) >> 16 / (map.rank - 2))
        simt_fault(site, "tensor-map", "an im2col offset of %u is too large for rank %u",
                   uint16_t(offsets[d - 1]), map.rank);
    }
    for (int pixel = 0, d; pixel < map.box[1]; ++pixel) {
      int64_t place[5];
      for (d = 0; d <= image; ++d)
        place[d] = base[d] + (d && d < image ? uint16_t(offsets[d - 1]) : 0);
      add_row(place);
      for (d = 1; d < image && (base[d] += map.steps[d]) >= limit(d); ++d)
        base[d] = map.lower[d - 1];
      base[image] += d == image;
    }
  }
};

// `offsets` are im2col's, or null.
static Box box_at(Word address, const Word* coordinates, int rank, const Word* offsets,
                  simt_site site) {
  const TensorMap& map = tensor_map_at(address, site);
  if (map.rank != rank || map.is_im2col != bool(offsets))
    simt_fault(site, "tensor-map", "a %dd %s copy is given a %ud %s tensor map", rank,
               offsets ? "im2col" : "tiled", map.rank, map.is_im2col ? "im2col" : "tiled");
  const int64_t size = map.element_bytes(), row_bytes = map.box[0] * size;
  if (map.steps[0] != 1)
    simt_fault(site, "tensor-map", "the innermost element stride must be 1, not %u", map.steps[0]);
  // The ISA does not say what these do.
  if (map.swizzle && row_bytes < 16 << map.swizzle)
    unsupported("a box whose rows are shorter than its swizzle's span", site.at);
  if (offsets && map.steps[rank - 1] != 1) unsupported("im2col that skips images", site.at);
  if (map.type == TensorMap::F32_FTZ || map.type == TensorMap::TF32_FTZ)
    unsupported("tensor maps that flush to zero", site.at);
  int64_t corner[5];
  for (int d = 0; d < rank; ++d) corner[d] = int32_t(coordinates[d]);
  if (corner[0] * size % 16)
    simt_fault(site, "misaligned", "a box starts %lld bytes into a row, not a multiple of 16",
               (long long)(corner[0] * size));
  static thread_local std::vector<char*> rows;
  rows.clear();
  Box box{map, unsigned(row_bytes), std::max<int64_t>(-corner[0] * size, 0),
          std::min<int64_t>(row_bytes, (map.extents[0] - corner[0]) * size), rows};
  if (offsets) box.add_pixels(corner, offsets, site);
  else box.add_tile(corner);
  return box;
}

// Starts an access to a run of shared memory, and returns where its chunks are.
static const uint32_t* start_access(Word address, size_t bytes, unsigned alignment,
                                    unsigned swizzle, simt_mode mode, simt_event end,
                                    simt_site site) {
  if (uint32_t(address) % alignment || bytes % SIMT_CHUNK)
    simt_fault(site, "misaligned",
               "a bulk copy needs shared memory at a multiple of %u bytes, and a size that is a "
               "multiple of 16",
               alignment);
  static thread_local std::vector<uint32_t> chunks;
  chunks.resize(bytes / SIMT_CHUNK);
  for (size_t i = 0; i < chunks.size(); ++i)
    chunks[i] = swizzled(address + i * SIMT_CHUNK, swizzle);
  simt_engine_access(chunks.data(), chunks.size(), mode, end, swizzle, site);
  return chunks.data();
}

static void round_to_tf32(char* row, unsigned bytes) {
  for (uint32_t* bits = (uint32_t*)row; bits < (uint32_t*)(row + bytes); ++bits)
    if ((*bits & 0x7fffffff) < 0x7f800000) *bits = (*bits + 0xfff + (*bits >> 13 & 1)) & ~0x1fffu;
}

void tensor_load(Word* operands, simt_site site, int rank, bool im2col) {
  const Box box = box_at(operands[1], operands + 2, rank, im2col ? operands + 3 + rank : 0, site);
  char* barrier = pointer(operands[2 + rank], true, site);
  const size_t bytes = box.rows.size() * box.row_bytes;
  const uint32_t* chunk = start_access(operands[0], bytes, 128, box.map.swizzle, SIMT_WRITE,
                                       mbarrier_copy_event(barrier, site), site);
  for (const char* from : box.rows) {
    alignas(4) char row[256 * 8];
    memset(row, box.map.fills_with_nan ? 0xff : 0, box.row_bytes);
    if (from) {
      simt_access(from + box.begin, box.end - box.begin, 1, SIMT_READ, site);
      memcpy(row + box.begin, from + box.begin, box.end - box.begin);
    }
    if (box.map.type == TensorMap::TF32) round_to_tf32(row, box.row_bytes);
    for (unsigned at = 0; at < box.row_bytes; at += SIMT_CHUNK)
      memcpy(simt_shared_base() + *chunk++, row + at, SIMT_CHUNK);
  }
  mbarrier_complete_bytes(barrier, bytes, site);
}

void bulk_load(Word* operands, simt_site site) {
  const uint32_t bytes = operands[2];
  char* barrier = pointer(operands[3], true, site);
  start_access(operands[0], bytes, 16, 0, SIMT_WRITE, mbarrier_copy_event(barrier, site), site);
  simt_access((const void*)operands[1], bytes, 16, SIMT_READ, site);
  memcpy(pointer(operands[0], true, site), (const void*)operands[1], bytes);
  mbarrier_complete_bytes(barrier, bytes, site);
}

// A thread's stores are an engine, whose steps are its groups.
struct BulkGroups {
  unsigned engine, committed;
};
static BulkGroups& own_groups() {
  return of_block<std::map<unsigned, BulkGroups>>()[simt_thread()];
}

static simt_event open_group() {
  BulkGroups& groups = own_groups();
  if (!groups.engine) {
    char name[64];
    snprintf(name, sizeof name, "a bulk store of thread %u", simt_thread());
    groups.engine = simt_new_engine(name);
  }
  return {groups.engine, groups.committed + 1};
}

void tensor_store(Word* operands, simt_site site, int rank) {
  const Box box = box_at(operands[0], operands + 1, rank, nullptr, site);
  if (std::any_of(operands + 1, operands + 1 + rank, [](int32_t x) { return x < 0; }))
    simt_fault(site, "tensor-map", "a store's coordinates must not be negative");
  const uint32_t* chunk = start_access(operands[1 + rank], box.rows.size() * box.row_bytes, 128,
                                       box.map.swizzle, SIMT_READ, open_group(), site);
  for (char* to : box.rows) {
    char row[256 * 8];
    for (unsigned at = 0; at < box.row_bytes; at += SIMT_CHUNK)
      memcpy(row + at, simt_shared_base() + *chunk++, SIMT_CHUNK);
    if (to) simt_access(to, box.end, 1, SIMT_WRITE, site), memcpy(to, row, box.end);
  }
}

void bulk_store(Word* operands, simt_site site) {
  const uint32_t bytes = operands[2];
  start_access(operands[1], bytes, 16, 0, SIMT_READ, open_group(), site);
  simt_access((const void*)operands[0], bytes, 16, SIMT_WRITE, site);
  memcpy((void*)operands[0], pointer(operands[1], true, site), bytes);
}

void bulk_commit() { ++own_groups().committed; }

void bulk_wait(uint32_t groups_left) {
  const BulkGroups groups = own_groups();
  if (groups.engine && groups.committed > groups_left)
    simt_observe({groups.engine, groups.committed - groups_left});
}

}  // namespace ptx
