// Checks every access: bounds, alignment, and whether a barrier orders it after the last one.
#include "state.h"

namespace simt {

constexpr unsigned DYNAMIC = ~0u;
static const char* const VERBS[] = {"read", "write", "atomic update"};

// What one thread, or one whole warp, knows to have happened already.
struct View {
  Stamp who, barrier_time, warp_time;

  bool same_warp(Stamp stamp) const { return ((stamp ^ who) & WARP) == 0; }
  bool follows(Stamp stamp) const {
    return (stamp < barrier_time) | ((stamp & WHO) == who) |
           (same_warp(stamp) & (stamp < warp_time));
  }
};

static inline View current_view(simt_mode mode) {
  if (mode == SIMT_ATOMIC) return {ATOMICS, core->barrier_time, 0};
  Stamp who = core->in_collective ? self->who | WHOLE_WARP : self->who;
  return {who, core->barrier_time, core->warp_time};
}

Name name_of(Stamp stamp) {
  Name name;
  unsigned warp = (stamp & WARP) >> 7, lane = stamp & WHOLE_WARP;
  if (warp == SEVERAL_WARPS >> 7) snprintf(name.text, sizeof name, "other threads");
  else if (lane == WHOLE_WARP) snprintf(name.text, sizeof name, "warp %u", warp);
  else snprintf(name.text, sizeof name, "thread %u", warp * core->launch->warp_size + lane);
  return name;
}

static void clear_reads(SharedArray array) {
  for (unsigned warp = 0; warp < std::min(core->warps, READING_WARPS); ++warp)
    std::fill(last_read(warp, array.begin), last_read(warp, array.end) + 1, 0);
}

void advance_clock() {
  Core& c = *core;
  c.now += TICK;
  if (c.now < UNWRITTEN - 2 * TICK) return;
  // Out of bits: take all that has happened as ordered, and count again.
  for (SharedArray array : c.arrays)
    for (uint32_t at = array.begin; at < array.end; ++at) {
      if (c.writer[at] < UNWRITTEN) c.writer[at] = TICK;
      c.reader[at] = 0;
    }
  for (SharedArray array : c.arrays) clear_reads(array);
  std::fill_n(c.warp_times, c.warps, 0), forget_times();
  c.now = c.barrier_time = 2 * TICK, c.warp_time = 0, c.clock_restarted = true;
}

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

__attribute__((noinline, cold)) static void explain_shared(uint32_t at, size_t bytes,
                                                           simt_mode mode, View view,
                                                           simt_site site) {
  Core& c = *core;
  Stamp known = 0;
  for (uint32_t byte = at; byte < at + bytes; ++byte) {
    Stamp writer = c.writer[byte], reader = c.reader[byte];
    if (writer == IN_FLIGHT)
      simt_fault(site, "not-awaited", "%s of shared memory whose asynchronous copy was not awaited",
                 VERBS[mode]);
    if (writer == UNWRITTEN && mode != SIMT_WRITE)
      simt_fault(site, "unwritten", "%s of shared memory that no thread has written yet",
                 VERBS[mode]);
    if (Stamp other = mode == SIMT_READ || view.follows(reader) ? 0 : unknown_access(reader, byte))
      simt_fault(site, "race", "race in shared memory: no barrier between a read by %s and this %s",
                 name_of(other).text, VERBS[mode]);
    if (writer == UNWRITTEN || writer == known || view.follows(writer)) continue;
    if (!unknown_access(writer, byte)) {
      if ((writer & WARP) != SEVERAL_WARPS) known = writer;
      continue;
    }
    if (mode != SIMT_WRITE || c.in_collective)
      simt_fault(site, "race",
                 "race in shared memory: no barrier between a write by %s and this %s",
                 name_of(writer).text, VERBS[mode]);
    c.overwrites.push_back({byte, writer, site, c.shared[byte]});
  }
}

static inline void note_read(uint32_t at, size_t bytes, View view) {
  const unsigned warp = self->who >> 7;
  if (view.who == ATOMICS) view.who = self->who;
  for (Stamp* last = last_read(warp, at); last <= last_read(warp, at + bytes - 1); ++last)
    *last = core->now | view.who | (view.follows(*last) ? 0 : WHOLE_WARP);
}

// Inlined, so that the loops become vector code where the size is a constant.
__attribute__((always_inline)) static inline void access_shared(uint32_t at, size_t bytes,
                                                                simt_mode mode, simt_site site) {
  Core& c = *core;
  if (!is_in_array(at, bytes)) {
    simt_fault(site, "out-of-bounds", "%s of %zu bytes outside every shared array", VERBS[mode],
               bytes);
  }
  if (c.clock_count) check_cells(at, bytes, mode, site);
  const View view = current_view(mode);
  const Stamp now = c.now;
  Stamp* __restrict writer = c.writer + at;
  Stamp* __restrict reader = c.reader + at;
  Stamp suspect = 0;
  if (mode == SIMT_READ) {
#pragma GCC unroll 1
    for (size_t i = 0; i < bytes; ++i) {
      suspect |= !view.follows(writer[i]);
      Stamp with_others = view.same_warp(reader[i]) ? view.who | WHOLE_WARP : SEVERAL_WARPS;
      reader[i] = now | (view.follows(reader[i]) ? view.who : with_others);
    }
    if (suspect) explain_shared(at, bytes, mode, view, site);
    return note_read(at, bytes, view);
  }
  const bool may_be_new = mode == SIMT_WRITE;
#pragma GCC unroll 1
  for (size_t i = 0; i < bytes; ++i)
    suspect |= !(view.follows(writer[i]) | (may_be_new & (writer[i] == UNWRITTEN))) |
               !view.follows(reader[i]);
  if (suspect) explain_shared(at, bytes, mode, view, site);
  for (size_t i = 0; i < bytes; ++i) writer[i] = now | view.who;
  if (mode == SIMT_ATOMIC) note_read(at, bytes, view);
}

__attribute__((noinline, cold, noreturn)) static void explain_bounds(const char* address,
                                                                     size_t bytes, simt_mode mode,
                                                                     simt_site site) {
  const Launch& launch = *core->launch;
  for (unsigned i = 0; i < launch.buffer_count; ++i) {
    ptrdiff_t offset = address - launch.globals[i].begin, size = launch.globals[i].bytes;
    if (offset > -(1 << 24) && offset < size + (1 << 24))
      simt_fault(site, "out-of-bounds",
                 "%s of %zu bytes at offset %td of argument %u, which has %td", VERBS[mode], bytes,
                 offset, i, size);
  }
  simt_fault(site, "out-of-bounds", "%s of %zu bytes far outside every buffer", VERBS[mode], bytes);
}

// Global memory remembers its last writer only, which finds reads of results that are not ready.
static void order_global(GlobalBuffer& buffer, size_t at, size_t bytes, simt_mode mode,
                         simt_site site) {
  Core& c = *core;
  View view = current_view(mode);
  view.barrier_time = c.global_barrier_time;
  const uint64_t block = (c.block + 1) << 36;
  for (size_t word = at / 4; word * 4 < at + bytes; ++word) {
    size_t begin = std::max(at, word * 4), end = std::min(at + bytes, word * 4 + 4);
    uint64_t touched = ((1ull << (end - begin)) - 1) << (32 + begin % 4);
    uint64_t* cell = buffer.writers + word;
    if (mode == SIMT_WRITE) {
      __atomic_store_n(cell, block | touched | c.now | view.who, __ATOMIC_RELAXED);
      continue;
    }
    uint64_t last = __atomic_load_n(cell, __ATOMIC_RELAXED);
    if (!(last & touched) || c.launch->fenced) continue;
    if (last >> 36 != block >> 36)
      simt_fault(site, "race", "race in argument %td: block %llu writes what this block reads",
                 &buffer - c.launch->globals, (unsigned long long)(last >> 36) - 1);
    if (!view.follows(Stamp(last)) && !c.clock_restarted && !is_known(Stamp(last)))
      simt_fault(site, "race",
                 "race in argument %td: no barrier between a write by %s and this read",
                 &buffer - c.launch->globals, name_of(Stamp(last)).text);
  }
}

static inline void access_global(const char* address, size_t bytes, simt_mode mode,
                                 simt_site site) {
  const Launch& launch = *core->launch;
  for (GlobalBuffer* buffer = launch.globals; buffer < launch.globals + launch.buffer_count;
       ++buffer) {
    size_t at = address - buffer->begin;
    if (at >= buffer->bytes || bytes > buffer->bytes - at) continue;
    bool written = buffer->written.load(std::memory_order_relaxed);
    if (mode == SIMT_READ) return written ? order_global(*buffer, at, bytes, mode, site) : void();
    if (!buffer->writable) {
      simt_fault(site, "read-only", "%s of argument %td, which is an input or a weight",
                 VERBS[mode], buffer - launch.globals);
    }
    if (mode == SIMT_ATOMIC) return;
    if (!written) buffer->written = true;
    return order_global(*buffer, at, bytes, mode, site);
  }
  explain_bounds(address, bytes, mode, site);
}

__attribute__((always_inline)) static inline void access(const void* address, size_t bytes,
                                                         size_t alignment, simt_mode mode,
                                                         simt_site site, const char* counter) {
  if (uintptr_t(address) & (alignment - 1)) {
    simt_fault(site, "misaligned", "misaligned %s: the address is %zu past a multiple of %zu",
               VERBS[mode], size_t(uintptr_t(address) % alignment), alignment);
  }
  size_t at = (const char*)address - core->shared;
  if (at >= SHARED_WINDOW) return access_global((const char*)address, bytes, mode, site);
  access_shared(at, bytes, mode, site);
  if (counter && !core->in_collective && bytes <= 16)
    self->trace.push_back(
        {uintptr_t(site.at) * 31 + uintptr_t(site.caller), uint32_t(at), uint32_t(bytes), counter});
}

static inline const char* counter_of(simt_mode mode) {
  return mode == SIMT_READ ? "conflicts:load" : mode == SIMT_WRITE ? "conflicts:store" : nullptr;
}

template <size_t BYTES, simt_mode MODE>
__attribute__((noinline)) static void access_of_size(const void* address, simt_site site) {
  access(address, BYTES, BYTES, MODE, site, counter_of(MODE));
}

static inline bool is_local(const void* address) {
  return size_t((const char*)address - self->stack) < STACK_BYTES;
}

}  // namespace simt

using namespace simt;

void simt_access(const void* address, size_t bytes, size_t alignment, simt_mode mode,
                 simt_site site) {
  if (bytes == 0) return;
  if (is_local(address))
    return self->register_fence ? touch_registers(address, bytes, mode, site) : void();
  if (bytes == 16 && alignment == 16 && mode == SIMT_READ)
    return access_of_size<16, SIMT_READ>(address, site);
  access(address, bytes, alignment, mode, site, counter_of(mode));
}

void* simt_shared(unsigned declaration, size_t bytes, size_t alignment) {
  Core& c = *core;
  for (SharedArray array : c.arrays)
    if (array.declaration == declaration) return c.shared + array.begin;
  // Aligned no better than was asked for, so that code which needs more is caught.
  size_t free = (c.arrays.empty() ? 0 : c.arrays.back().end) + SHARED_GAP;
  size_t begin = (free + 4095) / 4096 * 4096 + std::max<size_t>(alignment, 16);
  if (begin + bytes > SHARED_WINDOW) simt_fault({}, "launch", "too much shared memory is declared");
  c.arrays.push_back({declaration, uint32_t(begin), uint32_t(begin + bytes)});
  std::fill_n(c.writer + begin, bytes, UNWRITTEN);
  std::fill_n(c.reader + begin, bytes, 0);
  clear_reads(c.arrays.back());
  if (c.clock_count) clear_cells(c.arrays.back());
  return c.shared + begin;
}

void* simt_dynamic_shared(size_t alignment) {
  return simt_shared(DYNAMIC, core->launch->dynamic_shared_bytes, alignment);
}

char* simt_shared_base() { return core->shared; }

int simt_is_shared(const void* address) {
  return size_t((const char*)address - core->shared) < SHARED_WINDOW;
}

unsigned simt_shared_offset(const void* address) {
  const uint32_t at = (const char*)address - core->shared;
  for (SharedArray array : core->arrays)
    if (at >= array.begin && at < array.end) return at - array.begin;
  return at;
}

char* simt_shared_modulo(uint32_t low, uint32_t period) {
  for (SharedArray array : core->arrays)
    if (uint32_t offset = (low - array.begin) % period; offset < array.end - array.begin)
      return core->shared + array.begin + offset;
  return nullptr;
}

int simt_is_argument(const void* address) {
  const Launch& launch = *core->launch;
  for (unsigned i = 0; i < launch.buffer_count; ++i)
    if (launch.arguments[i] == uintptr_t(address)) return address != launch.buffers[i].begin;
  return false;
}

// The bytes move at once: any look at them before the wait is a fault.
void simt_copy_async(void* to, const void* from, size_t bytes, size_t source_bytes,
                     simt_site site) {
  if (!simt_is_shared(to) || (source_bytes && (simt_is_shared(from) || is_local(from))))
    simt_fault(site, "out-of-bounds", "an asynchronous copy must go from global to shared memory");
  if (source_bytes > bytes)
    simt_fault(site, "operand", "an asynchronous copy reads more than it writes");
  if (source_bytes) access(from, source_bytes, bytes, SIMT_READ, site, nullptr);
  if (bytes == 16) access(to, 16, 16, SIMT_WRITE, site, "conflicts:copy");
  else access(to, bytes, bytes, SIMT_WRITE, site, "conflicts:copy");
  if (source_bytes) memcpy(to, from, source_bytes);
  memset((char*)to + source_bytes, 0, bytes - source_bytes);
  uint32_t at = (char*)to - core->shared;
  std::fill_n(core->writer + at, bytes, IN_FLIGHT);
  self->copies.push_back({at, uint32_t(bytes), self->copy_group});
}

void simt_copy_commit() { ++self->copy_group; }

void simt_copy_wait(unsigned groups_left) {
  auto copy = self->copies.begin();
  for (; copy != self->copies.end() && copy->group + groups_left < self->copy_group; ++copy)
    std::fill_n(core->writer + copy->at, copy->bytes, core->now | self->who);
  self->copies.erase(self->copies.begin(), copy);
}

// Kernels are compiled with the compiler's sanitizers but not linked with them, so that each
// access in the unedited source calls one of these.
#define CALLER \
  simt_site { __builtin_return_address(0), nullptr }
#define HOOK(name, n, mode)                                             \
  void name(void* p) {                                                  \
    if (!is_local(p)) access_of_size<n, mode>(p, CALLER);               \
    else if (self->register_fence) touch_registers(p, n, mode, CALLER); \
  }
#define HOOKS(n) HOOK(__tsan_read##n, n, SIMT_READ) HOOK(__tsan_write##n, n, SIMT_WRITE)

#pragma GCC visibility push(default)
extern "C" {
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
void __tsan_read_range(void* p, size_t n) { simt_access(p, n, 1, SIMT_READ, CALLER); }
void __tsan_write_range(void* p, size_t n) { simt_access(p, n, 1, SIMT_WRITE, CALLER); }
void __tsan_init() {}

void __ubsan_handle_out_of_bounds(void*, void*) {
  simt_fault(CALLER, "out-of-bounds", "an index is outside its array");
}

void __ubsan_handle_divrem_overflow(void*, void*, void*) {
  simt_fault(CALLER, "operand", "integer division by zero");
}
}
#pragma GCC visibility pop
