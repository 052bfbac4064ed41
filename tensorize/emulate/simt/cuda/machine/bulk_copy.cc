// cp.async.bulk, with and without a tensor map, from the PTX ISA. The bytes move at once: any look
// at them before the wait is a fault.
#include "machine.h"
#include "tensor_map.h"

namespace ptx {

struct Scratch {
  std::vector<char*> rows;
  std::vector<uint32_t> chunks;
  std::vector<Range> ranges;
  std::vector<char> bytes;
};

static TensorMap tensor_map_at(const Step& x, Word address) {
  Word within = address;
  if (const Space space = resolved(GENERIC, within); space != GLOBAL && space != PARAMETER)
    simt_fault(x.site(), "tensor-map",
               "a tensor map must be a __grid_constant__ parameter, or in global memory");
  TensorMap map;
  memcpy(&map, reach(x, GENERIC, address, sizeof map, 64, READ), sizeof map);
  if (const char* rule = map.broken_rule())
    simt_fault(x.site(), "tensor-map", "a tensor map is not valid: %s", rule);
  return map;
}

INSTRUCTION(check_map) {
  if (core->launch->is_strict) x.act(), tensor_map_at(x, x[0][x.first()]);
  return DONE;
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
static Box box_at(const Step& x, const TensorMap& map, const int64_t* coordinates, int rank,
                  const Word* offsets) {
  const simt_site site = x.site();
  if (map.rank != rank || map.is_im2col != bool(offsets))
    simt_fault(site, "tensor-map", "a %dd %s copy is given a %ud %s tensor map", rank,
               offsets ? "im2col" : "tiled", map.rank, map.is_im2col ? "im2col" : "tiled");
  const int64_t size = map.element_bytes(), row_bytes = map.box[0] * size;
  if (map.steps[0] != 1)
    simt_fault(site, "tensor-map", "the innermost element stride must be 1, not %u", map.steps[0]);
  // The ISA does not say what these do.
  if (map.swizzle && row_bytes < map.span())
    unsupported(x, "a box whose rows are shorter than its swizzle's span");
  if (offsets && map.steps[rank - 1] != 1) unsupported(x, "im2col that skips images");
  if (map.type == TensorMap::F32_FTZ || map.type == TensorMap::TF32_FTZ)
    unsupported(x, "tensor maps that flush to zero");
  int64_t corner[5], volume = row_bytes;
  for (int d = 1; d < rank && !offsets; ++d) volume *= (map.box[d] - 1) / map.steps[d] + 1;
  if (volume > BLOCK_WINDOW) simt_fault(site, "tensor-map", "a box is larger than shared memory");
  std::copy_n(coordinates, rank, corner);
  if (corner[0] * size % 16)
    simt_fault(site, "misaligned", "a box starts %lld bytes into a row, not a multiple of 16",
               (long long)(corner[0] * size));
  std::vector<char*>& rows = of_cluster<Scratch>().rows;
  rows.clear();
  Box box{map, unsigned(row_bytes), std::max<int64_t>(-corner[0] * size, 0),
          std::min<int64_t>(row_bytes, (map.extents[0] - corner[0]) * size), rows};
  if (offsets) box.add_pixels(corner, offsets, site);
  else box.add_tile(corner);
  return box;
}

// Starts an access to a run of shared memory, and returns where its chunks are.
static const uint32_t* start_access(const Step& x, uint32_t at, size_t bytes, unsigned alignment,
                                    unsigned swizzle, Mode mode, Event end) {
  if (at % alignment || bytes % CHUNK)
    simt_fault(x.site(), "misaligned",
               "a bulk copy needs shared memory at a multiple of %u bytes, and a size that is a "
               "multiple of 16",
               alignment);
  if (bytes > BLOCK_WINDOW - at % BLOCK_WINDOW)
    simt_fault(x.site(), "out-of-bounds", "a bulk copy reaches outside every shared array");
  std::vector<uint32_t>& chunks = of_cluster<Scratch>().chunks;
  chunks.resize(bytes / CHUNK);
  for (size_t i = 0; i < chunks.size(); ++i) chunks[i] = swizzled(at + i * CHUNK, swizzle);
  engine_access(chunks.data(), chunks.size(), mode, end, swizzle, x.site());
  return ++machine->effects, chunks.data();
}

static void round_to_tf32(char* row, unsigned bytes) {
  for (uint32_t* bits = (uint32_t*)row; bits < (uint32_t*)(row + bytes); ++bits)
    if ((*bits & 0x7fffffff) < 0x7f800000) *bits = (*bits + 0xfff + (*bits >> 13 & 1)) & ~0x1fffu;
}

// The options that every bulk copy has. Its first operands are the shared address, the other one,
// the barrier and the mask of blocks. The rest are its size, or its coordinates.
enum BulkOption {
  SHARED_OFFSET,
  OTHER_OFFSET,
  BARRIER_OFFSET,
  SPACE,
  BY_PAIRS,
  RANK,
  OPERATION,
  TYPE,
  BYTES
};
constexpr int FIRST_COORDINATE = 4;

// Writes the bytes to one block's shared memory, or to the same place of several.
static void deliver(const Step& x, unsigned lane, const char* from, size_t bytes,
                    unsigned alignment, unsigned swizzle) {
  const Space space = Space(x.option(SPACE));
  const uint32_t at = shared_at(x, space, x[0][lane] + x.option(SHARED_OFFSET));
  const uint32_t barrier =
      shared_at(x, x.option(BY_PAIRS) ? CLUSTER : space, x[2][lane] + x.option(BARRIER_OFFSET));
  const uint32_t mask = uint16_t(x[3][lane]);
  if (mask >> core->blocks)
    simt_fault(x.site(), "operand", "a multicast names a block that the cluster does not have");
  FOR_LANES(block, mask ?: 1u << at / BLOCK_WINDOW) {
    // A pair's copies may all signal one of its two blocks.
    const unsigned told = x.option(BY_PAIRS) ? block & ~1 | barrier / BLOCK_WINDOW & 1 : block;
    const Event end = mbarrier_copy_event(x, in_block(barrier, told));
    const uint32_t* chunks =
        start_access(x, in_block(at, block), bytes, alignment, swizzle, WRITE, end);
    for (size_t i = 0; i < bytes / CHUNK; ++i)
      memcpy(core->shared + chunks[i], from + i * CHUNK, CHUNK);
    mbarrier_complete_bytes(x, in_block(barrier, told), bytes);
  }
}

struct Tensor {
  TensorMap map;
  int64_t corner[5];
  Word offsets[3];

  Tensor(const Step& x, unsigned lane)
      : map(tensor_map_at(x, x[1][lane] + x.option(OTHER_OFFSET))) {
    const int rank = x.option(RANK);
    for (int i = 0; i < x.count() - FIRST_COORDINATE; ++i) {
      if (i < rank) corner[i] = int32_t(x[FIRST_COORDINATE + i][lane]);
      else offsets[i - rank] = x[FIRST_COORDINATE + i][lane];
    }
  }
  Box box(const Step& x) const {
    const int rank = x.option(RANK);
    return box_at(x, map, corner, rank, x.count() > FIRST_COORDINATE + rank ? offsets : nullptr);
  }
};

static void count_rows(const Box& box) {
  std::vector<Range>& ranges = of_cluster<Scratch>().ranges;
  ranges.clear();
  for (const char* row : box.rows)
    if (row) ranges.push_back({uintptr_t(row + box.begin), uintptr_t(row + box.end)});
  count_request(ranges.data(), ranges.size());
}

INSTRUCTION(tensor_load) {
  FOR_LANES(l, x.lanes) {
    act_as(x.warp.number, 1u << l);
    const Tensor tensor(x, l);
    const Box box = tensor.box(x);
    std::vector<char>& bytes = of_cluster<Scratch>().bytes;
    bytes.assign(box.rows.size() * box.row_bytes, box.map.fills_with_nan ? 0xff : 0);
    char* row = bytes.data();
    for (const char* from : box.rows) {
      if (from) {
        access_global(from + box.begin, box.end - box.begin, READ, x.site());
        memcpy(row + box.begin, from + box.begin, box.end - box.begin);
      }
      row += box.row_bytes;
    }
    if (box.map.type == TensorMap::TF32) round_to_tf32(bytes.data(), bytes.size());
    count_rows(box), deliver(x, l, bytes.data(), bytes.size(), 128, box.map.swizzle);
  }
  return DONE;
}

INSTRUCTION(bulk_load) {
  FOR_LANES(l, x.lanes) {
    act_as(x.warp.number, 1u << l);
    const Word from = x[1][l] + x.option(OTHER_OFFSET);
    const uint32_t bytes = x[FIRST_COORDINATE][l];
    Range range{from, from + bytes};
    if (bytes) reach(x, GLOBAL, from, bytes, CHUNK, READ), count_request(&range, 1);
    deliver(x, l, (const char*)from, bytes, CHUNK, 0);
  }
  return DONE;
}

// From this block's shared memory to another's.
INSTRUCTION(bulk_send) {
  FOR_LANES(l, x.lanes) {
    act_as(x.warp.number, 1u << l);
    const uint32_t from = shared_at(x, SHARED, x[1][l] + x.option(OTHER_OFFSET));
    const uint32_t barrier = shared_at(x, CLUSTER, x[2][l] + x.option(BARRIER_OFFSET));
    const uint32_t bytes = x[FIRST_COORDINATE][l];
    start_access(x, from, bytes, CHUNK, 0, READ, mbarrier_copy_event(x, barrier));
    deliver(x, l, core->shared + from, bytes, CHUNK, 0);
  }
  return DONE;
}

// A thread's stores are an engine, whose steps are its groups. Lanes that start together share it.
struct BulkGroups {
  unsigned engine, committed;
};
using AllBulkGroups = std::map<unsigned, BulkGroups>;

static Event open_group(const Step& x, unsigned lane) {
  AllBulkGroups& all = of_cluster<AllBulkGroups>();
  const BulkGroups& own = all[x.warp.number * LANES + lane];
  if (!own.engine) {
    const unsigned engine = new_engine("a bulk store of thread %u", x.thread(lane));
    FOR_LANES(l, x.lanes)
      if (unsigned& other = all[x.warp.number * LANES + l].engine; !other) other = engine;
  }
  return {own.engine, own.committed + 1};
}

// CUTLASS has every lane of a warp ask for the same store.
static bool repeats_first(const Step& x, unsigned lane) {
  const AllBulkGroups& all = of_cluster<AllBulkGroups>();
  const auto own = all.find(x.warp.number * LANES + lane);
  if (lane == x.first() || x.option(OPERATION) != Update::EXCH || own == all.end()) return false;
  const Event first = open_group(x, x.first());
  bool is_same = own->second.engine == first.engine && own->second.committed + 1 == first.step;
  for (int i = 0; i < x.count(); ++i) is_same &= x[i][lane] == x[i][x.first()];
  return is_same;
}

static void write_out(const Step& x, const Update& update, char* to, const char* from,
                      size_t bytes) {
  if (update.operation == Update::EXCH)
    return access_global(to, bytes, WRITE, x.site(), from), void(memcpy(to, from, bytes));
  access_global(to, bytes, ATOMIC, x.site());
  const std::lock_guard<std::mutex> held(updating);
  for (size_t at = 0; at < bytes; at += update.bytes) {
    Word value = 0;
    memcpy(&value, from + at, update.bytes), update.apply(to + at, value, 0, true);
  }
}

INSTRUCTION(tensor_store) {
  // By a tensor map's types.
  constexpr Type ARITHMETIC[] = {U8, U8, U8, S32, U8, S32, F16, F32, F64, BF16, F32, F32, F32};
  FOR_LANES(l, x.lanes) {
    if (repeats_first(x, l)) continue;
    act_as(x.warp.number, 1u << l);
    const Tensor tensor(x, l);
    const Box box = tensor.box(x);
    if (std::any_of(tensor.corner, tensor.corner + box.map.rank, [](int64_t at) { return at < 0; }))
      simt_fault(x.site(), "tensor-map", "a store's coordinates must not be negative");
    const Update update{Update::Operation(x.option(OPERATION)), ARITHMETIC[box.map.type],
                        int(box.map.element_bytes())};
    const uint32_t* chunk =
        start_access(x, shared_at(x, SHARED, x[0][l] + x.option(SHARED_OFFSET)),
                     box.rows.size() * box.row_bytes, 128, box.map.swizzle, READ, open_group(x, l));
    for (char* to : box.rows) {
      char row[256 * 8];
      for (unsigned at = 0; at < box.row_bytes; at += CHUNK)
        memcpy(row + at, core->shared + *chunk++, CHUNK);
      if (to) write_out(x, update, to, row, box.end);
    }
    count_rows(box);
  }
  return DONE;
}

INSTRUCTION(bulk_store) {
  const Update update{Update::Operation(x.option(OPERATION)), Type(x.option(TYPE)),
                      int(x.option(BYTES))};
  FOR_LANES(l, x.lanes) {
    act_as(x.warp.number, 1u << l);
    const uint32_t from = shared_at(x, SHARED, x[0][l] + x.option(SHARED_OFFSET));
    const uint32_t bytes = x[FIRST_COORDINATE][l];
    const Word to = x[1][l] + x.option(OTHER_OFFSET);
    Range range{to, to + bytes};
    start_access(x, from, bytes, CHUNK, 0, READ, open_group(x, l));
    check_alignment(to, CHUNK, WRITE, x.site());
    if (bytes)
      write_out(x, update, (char*)to, core->shared + from, bytes), count_request(&range, 1);
  }
  return DONE;
}

// Threads that have never stored have no groups to count.
template <class Use> static Outcome for_storers(const Step& x, Use use) {
  AllBulkGroups& all = of_cluster<AllBulkGroups>();
  const unsigned first = x.warp.number * LANES;
  for (auto own = all.lower_bound(first); own != all.end() && own->first < first + LANES; ++own)
    if (const uint32_t lane = 1u << own->first % LANES; x.lanes & lane)
      act_as(x.warp.number, lane), use(own->second);
  return DONE;
}

INSTRUCTION(bulk_commit) {
  return for_storers(x, [](BulkGroups& groups) { ++groups.committed; });
}

INSTRUCTION(bulk_wait) {
  return for_storers(x, [&](BulkGroups& groups) {
    if (groups.committed > x.option(0))
      observe({groups.engine, unsigned(groups.committed - x.option(0))});
  });
}

// clusterlaunchcontrol.try_cancel. The answer is opaque: here it is a block's index, and whether
// there is one. The operands and options are those of a bulk copy.
INSTRUCTION(take_cluster) {
  FOR_LANES(l, x.lanes) {
    act_as(x.warp.number, 1u << l);
    uint64_t number;
    const bool is_taken = claim_cluster(number);
    const simt_index first = is_taken ? block_index(number, 0) : simt_index{~0u, ~0u, ~0u};
    const uint32_t answer[] = {first.x, first.y, first.z, is_taken};
    deliver(x, l, (const char*)answer, CHUNK, CHUNK, 0);
  }
  return DONE;
}

// ---- Tensor maps that a kernel makes ----

// tensormap.replace. The operands are the address and the value. The options are the space, the
// offset, the field as `copies.py` numbers them, and the dimension.
INSTRUCTION(replace_in_map) {
  enum {
    ADDRESS,
    DIMENSIONS,
    BOX,
    EXTENT,
    STRIDE,
    STEP,
    ELEMENT,
    INTERLEAVE,
    SWIZZLE,
    ATOMS,
    FILL
  };
  // The ISA numbers the types in another order than the driver does.
  constexpr uint8_t KINDS[] = {0, 1, 2, 3, 4, 5, 6, 7, 10, 8, 9, 11, 12};
  FOR_LANES(l, x.lanes) {
    act_as(x.warp.number, 1u << l);
    TensorMap& map =
        *(TensorMap*)reach(x, Space(x.option(0)), x[0][l] + x.option(1), 128, 64, WRITE);
    const uint32_t value = x[1][l], d = x.option(3);
    switch (x.option(2)) {
      case ADDRESS: map.address = x[1][l], map.seal = TensorMap::SEAL; break;
      case DIMENSIONS: map.rank = std::min(value, 9u) + 1; break;
      case BOX: map.box[d] = std::min(value, 0xffffu); break;
      case EXTENT: map.extents[d] = value; break;
      case STRIDE:
        if (d < 4) map.strides[d] = x[1][l];
        break;
      case STEP: map.steps[d] = std::min(value, 255u); break;
      case ELEMENT:
        if (value >= sizeof KINDS) unsupported(x, "tensor maps of 4-bit and 6-bit elements");
        map.type = KINDS[value];
        break;
      case INTERLEAVE:
        if (value) unsupported(x, "interleaved tensor maps");
        break;
      case SWIZZLE: map.swizzle = value > 3 ? 255 : value; break;
      case ATOMS:
        if (value > 1) unsupported(x, "this atomicity of a swizzle");
        if (map.swizzle >= 3) map.swizzle = 3 + value;
        break;
      case FILL: map.fills_with_nan = std::min(value, 2u); break;
    }
    check_overwrites();
  }
  return DONE;
}

// tensormap.cp_fenceproxy. The operands are the target and the source, and the options their
// offsets.
INSTRUCTION(publish_map) {
  NEEDS_LANES(x.warp.live);
  x.act(), order_lanes(true);
  const char* from = reach(x, SHARED, x.uniform(1, "addresses") + x.option(1), 128, 64, READ);
  memcpy(reach(x, GLOBAL, x.uniform<Word>(0, "addresses") + x.option(0), 128, 64, WRITE, from),
         from, 128);
  return ++machine->effects, DONE;
}

}  // namespace ptx
