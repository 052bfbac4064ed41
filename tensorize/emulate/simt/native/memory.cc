// Checks every access: bounds, alignment, and whether a barrier orders it after the last one.
#include "state.h"

namespace simt {

const char* verb_of(Mode mode) {
  return mode == ATOMIC ? "atomic update" : reads(mode) ? "read" : "write";
}

// What one thread, or one whole warp, knows to have happened without asking the clocks.
struct View {
  Stamp who, barrier_time, warp_time;

  ALWAYS_INLINE bool same_warp(Stamp stamp) const { return ((stamp ^ who) & WARP) == 0; }
  ALWAYS_INLINE bool follows(Stamp stamp) const {
    return (stamp < barrier_time) | ((stamp & WHO) == who) |
           (same_warp(stamp) & ((stamp < warp_time) | ((stamp & LANE) == WHOLE_WARP)));
  }
  // Stands for this access, and for the other too unless this one follows it.
  Stamp joined(Stamp other) const {
    return follows(other) ? who : same_warp(other) ? who | SEVERAL_LANES : SEVERAL_WARPS;
  }
};

Name name_of(Stamp stamp) {
  const Core& c = *core;
  const unsigned warp = (stamp & WARP) >> 7, lane = stamp & LANE, within = warp % c.block_warps;
  if ((stamp & WARP) == SEVERAL_WARPS) return {"other threads"};
  Name name;
  const int length = lane >= WHOLE_WARP
                         ? sprintf(name.text, "warp %u", within)
                         : sprintf(name.text, "thread %u", within * c.launch->warp_size + lane);
  if (warp / c.block_warps != acting_block())
    sprintf(name.text + length, " of block %llu",
            (unsigned long long)c.block_numbers[warp / c.block_warps]);
  return name;
}

void add_array(SharedArray array) {
  Core& c = *core;
  c.arrays.push_back(array);
  std::fill(c.writer + array.begin, c.writer + array.end, UNWRITTEN);
  std::fill(c.reader + array.begin, c.reader + array.end, 0);
}

unsigned shared_offset(uint32_t at) {
  for (SharedArray array : core->arrays)
    if (at >= array.begin && at < array.end) return at - array.begin;
  return at % BLOCK_WINDOW;
}

void advance_clock() {
  Core& c = *core;
  c.now += TICK;
  if (c.now < UNWRITTEN - 2 * TICK) return;
  // Out of bits: take all that has happened as ordered, and count again.
  for (SharedArray array : c.arrays) {
    for (uint32_t at = array.begin; at < array.end; ++at) {
      if (c.writer[at] && c.writer[at] < UNWRITTEN) c.writer[at] = TICK;
      c.reader[at] = 0;
    }
    if (c.is_tracking) std::fill(visits_of(array.begin), visits_of(array.end + CHUNK - 1), Visit{});
  }
  std::fill_n(c.warp_times, c.warps, 0), std::fill_n(c.block_times, c.blocks, START);
  c.now = c.barrier_time = START, c.warp_time = 0, ++c.epoch;
}

void check_alignment(uint64_t address, size_t alignment, Mode mode, simt_site site) {
  if (address & (alignment - 1))
    simt_fault(site, "misaligned", "misaligned %s: the address is %zu past a multiple of %zu",
               verb_of(mode), size_t(address % alignment), alignment);
}

// ---- Shared memory ----

// Threads may write the same value to one place. The value is known only after the store.
void check_overwrites() {
  for (Overwrite& write : core->overwrites) {
    if (write.old == core->shared[write.at]) continue;
    simt_fault(write.site, "race",
               "race in shared memory: no barrier between a write by %s and this write",
               name_of(write.other).text);
  }
  core->overwrites.clear();
}

__attribute__((noinline)) static void explain_shared(uint32_t at, size_t bytes, Mode mode,
                                                     View view, simt_site site) {
  Core& c = *core;
  const bool is_strong = mode >= ATOMIC;
  Stamp known_write = 0, known_read = 0;
  for (uint32_t byte = at; byte < at + bytes; ++byte) {
    const Stamp writer = c.writer[byte], reader = c.reader[byte];
    if (byte % CHUNK == 0) known_write = known_read = 0;
    if (writer == IN_FLIGHT)
      simt_fault(site, "not-awaited", "%s of shared memory whose asynchronous copy was not awaited",
                 verb_of(mode));
    if (writer == UNWRITTEN && reads(mode))
      simt_fault(site, "unwritten", "%s of shared memory that no thread has written yet",
                 verb_of(mode));
    if (writes(mode) && reader != known_read && !view.follows(reader) &&
        !(is_strong && reader == c.strong_reader[byte])) {
      if (Stamp other = unknown_access(reader, byte))
        simt_fault(site, "race",
                   "race in shared memory: no barrier between a read by %s and this %s",
                   name_of(other).text, verb_of(mode));
      known_read = reader;
    }
    if (writer == UNWRITTEN || writer == known_write || view.follows(writer)) continue;
    if (is_strong && writer == c.strong_writer[byte]) continue;
    if (!unknown_access(writer, byte)) known_write = writer;
    else if (mode == WRITE) c.overwrites.push_back({byte, writer, site, c.shared[byte]});
    else
      simt_fault(site, "race",
                 "race in shared memory: no barrier between a write by %s and this %s",
                 name_of(writer).text, verb_of(mode));
  }
}

static inline void note_visit(uint32_t at, size_t bytes, View view) {
  const Core& c = *core;
  for (const size_t end = at + bytes; at < end; at = (at / CHUNK + 1) * CHUNK) {
    Visit& last = visits_of(at)[acting_warp()];
    if ((view.who & LANE) == WHOLE_WARP) {
      last.as_whole = c.now;
      continue;
    }
    const bool is_past = last.by_lanes < std::max(view.barrier_time, view.warp_time);
    last.lanes = c.lanes | (is_past ? 0 : last.lanes), last.by_lanes = c.now;
  }
}

static void access_strongly(uint32_t at, size_t bytes, Mode mode, View view, simt_site site) {
  Core& c = *core;
  explain_shared(at, bytes, mode, view, site);
  for (uint32_t byte = at; byte < at + bytes; ++byte) {
    Stamp &writer = c.writer[byte], &reader = c.reader[byte];
    if (writes(mode)) {
      c.strong_writer[byte] = writer = c.now | (mode == ATOMIC ? view.joined(writer) : view.who);
      continue;
    }
    const bool are_all_strong =
        view.follows(reader) || reader == c.strong_reader[byte] || !unknown_access(reader, byte);
    reader = c.now | view.joined(reader);
    c.strong_reader[byte] = are_all_strong ? reader : 0;
  }
  if (c.is_tracking) note_visit(at, bytes, view);
}

// Inlined, so that the loops become vector code where the size is a constant.
static ALWAYS_INLINE void stamp_shared(uint32_t at, size_t bytes, Mode mode, simt_site site) {
  Core& c = *core;
  const View view{c.who, c.barrier_time, c.warp_time};
  if (mode >= ATOMIC) return access_strongly(at, bytes, mode, view, site);
  const Stamp now = c.now;
  Stamp* __restrict writer = c.writer + at;
  Stamp* __restrict reader = c.reader + at;
  Stamp suspect = 0;
  if (mode == READ) {
#pragma GCC unroll 1
    for (size_t i = 0; i < bytes; ++i) {
      suspect |= !view.follows(writer[i]);
      const Stamp with_others =
          view.same_warp(reader[i]) ? view.who | SEVERAL_LANES : SEVERAL_WARPS;
      reader[i] = now | (view.follows(reader[i]) ? view.who : with_others);
    }
    if (suspect) explain_shared(at, bytes, mode, view, site);
    return c.is_tracking ? note_visit(at, bytes, view) : void();
  }
#pragma GCC unroll 1
  for (size_t i = 0; i < bytes; ++i)
    suspect |= !(view.follows(writer[i]) | (writer[i] == UNWRITTEN)) | !view.follows(reader[i]);
  if (suspect) explain_shared(at, bytes, mode, view, site);
  for (size_t i = 0; i < bytes; ++i) writer[i] = now | view.who;
}

void access_shared(uint32_t at, size_t bytes, Mode mode, simt_site site) {
  if (!is_in_array(at, bytes))
    simt_fault(site, "out-of-bounds", "%s of %zu bytes outside every shared array", verb_of(mode),
               bytes);
  if (core->is_tracking) check_cells(at, bytes, mode, site);
  switch (bytes) {
    case 2: return stamp_shared(at, 2, mode, site);
    case 4: return stamp_shared(at, 4, mode, site);
    case 8: return stamp_shared(at, 8, mode, site);
    case 16: return stamp_shared(at, 16, mode, site);
    default: return stamp_shared(at, bytes, mode, site);
  }
}

// ---- Global memory ----

static Name name_of(const GlobalBuffer& buffer) {
  Name name{"the module's variables"};
  if (buffer.argument >= 0) sprintf(name.text, "argument %d", buffer.argument);
  return name;
}

__attribute__((noinline, cold)) static GlobalBuffer* find_buffer(const char* address, size_t bytes,
                                                                 Mode mode, simt_site site) {
  for (GlobalBuffer& buffer : core->launch->globals)
    if (size_t at = address - buffer.begin; at < buffer.bytes && bytes <= buffer.bytes - at)
      return &buffer;
  for (const GlobalBuffer& buffer : core->launch->globals) {
    const ptrdiff_t offset = address - buffer.begin, size = buffer.bytes;
    if (offset > -(1 << 24) && offset < size + (1 << 24))
      simt_fault(site, "out-of-bounds", "%s of %zu bytes at offset %td of %s, which has %td",
                 verb_of(mode), bytes, offset, name_of(buffer).text, size);
  }
  simt_fault(site, "out-of-bounds", "%s of %zu bytes far outside every buffer", verb_of(mode),
             bytes);
}

// A record of an access to a word has the cluster's number plus 1, a bit for each byte, and the
// stamp.
constexpr int CLUSTER_SHIFT = 36;

static bool is_before(uint64_t record, uint64_t own, View view) {
  const Core& c = *core;
  if ((record ^ own) >> CLUSTER_SHIFT) return c.has_acquired;
  return view.follows(Stamp(record)) || c.epoch || is_known(Stamp(record));
}

[[noreturn]] static void report_race(const GlobalBuffer& buffer, uint64_t record, Mode earlier,
                                     Mode mode, simt_site site) {
  const Core& c = *core;
  const uint64_t cluster = (record >> CLUSTER_SHIFT) - 1;
  if (cluster != c.cluster)
    simt_fault(site, "race", "race in %s: %s %llu %ss what this block %ss", name_of(buffer).text,
               c.blocks > 1 ? "cluster" : "block", (unsigned long long)cluster, verb_of(earlier),
               verb_of(mode));
  simt_fault(site, "race", "race in %s: no barrier between a %s by %s and this %s",
             name_of(buffer).text, verb_of(earlier), name_of(Stamp(record)).text, verb_of(mode));
}

// A word remembers its last write, and the first of its reads that no later one follows.
static void order_global(GlobalBuffer& buffer, size_t at, size_t bytes, Mode mode, simt_site site,
                         const char* value) {
  const Core& c = *core;
  const View view{c.who, c.global_barrier_time, c.warp_time};
  const uint64_t own = (c.cluster + 1) << CLUSTER_SHIFT | c.now | c.who;
  const bool is_written = buffer.written.load(std::memory_order_relaxed);
  auto load = [](const uint64_t& record) { return __atomic_load_n(&record, __ATOMIC_RELAXED); };
  for (size_t word = at / 4; word * 4 < at + bytes; ++word) {
    const size_t begin = std::max(at, word * 4), end = std::min(at + bytes, word * 4 + 4);
    const uint64_t touched = ((1ull << (end - begin)) - 1) << (32 + begin % 4);
    const uint64_t write = is_written ? load(buffer.writers[word]) : 0;
    const uint64_t read = load(buffer.readers[word]);
    // Threads may write the same value to one place.
    if (write & touched && !is_before(write, own, view) &&
        (mode == READ ||
         (value && memcmp(value + (begin - at), buffer.begin + begin, end - begin))))
      report_race(buffer, write, WRITE, mode, site);
    if (mode == WRITE && read & touched && !is_before(read, own, view))
      report_race(buffer, read, READ, mode, site);
    const bool is_stale = !read || (!((read ^ own) >> CLUSTER_SHIFT) && view.follows(Stamp(read)));
    if (mode == WRITE || is_stale)
      __atomic_store_n((mode == WRITE ? buffer.writers : buffer.readers) + word, own | touched,
                       __ATOMIC_RELAXED);
  }
}

void access_global(const char* address, size_t bytes, Mode mode, simt_site site,
                   const void* value) {
  GlobalBuffer*& buffer = core->last_buffer;
  if (!buffer || size_t(address - buffer->begin) >= buffer->bytes ||
      bytes > buffer->bytes - size_t(address - buffer->begin))
    buffer = find_buffer(address, bytes, mode, site);
  if (!buffer->writable && writes(mode))
    simt_fault(site, "read-only", "%s of %s, which may only be read", verb_of(mode),
               name_of(*buffer).text);
  if (!buffer->writable || mode >= ATOMIC) return;
  if (mode == WRITE && !buffer->written.load(std::memory_order_relaxed)) buffer->written = true;
  order_global(*buffer, address - buffer->begin, bytes, mode, site, (const char*)value);
}

}  // namespace simt
