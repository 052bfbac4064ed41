// How fibers reach memory.
#include "fibers.h"

namespace simt {

constexpr unsigned DYNAMIC = ~0u;
// Shared arrays lie far apart, so that an index past one does not land in the next.
constexpr size_t SHARED_GAP = 256 << 10;

// Lanes ran one after another; this puts their accesses back in step. Where they diverged, the
// lane with the most accesses left leads, and the others join it when they reach its site.
void count_traces(Lane* warp, unsigned lanes) {
  const Access* next[MAX_LANES];
  size_t left[MAX_LANES];
  for (unsigned l = 0; l < lanes; ++l)
    next[l] = warp[l].trace.data(), left[l] = warp[l].trace.size();
  for (unsigned leader; left[leader = std::max_element(left, left + lanes) - left];) {
    const Access lead = *next[leader];
    uint32_t offsets[MAX_LANES];
    Range ranges[MAX_LANES];
    uint64_t joined = 0;
    unsigned count = 0;
    for (unsigned l = 0; l < lanes; ++l) {
      if (!left[l] || next[l]->site != lead.site) continue;
      const Access& own = *next[l]++;
      offsets[l] = own.address, ranges[count++] = {own.address, own.address + own.bytes};
      joined |= 1ull << l, --left[l];
    }
    if (lead.counter) count_conflicts(lead.counter, offsets, joined, lead.bytes);
    else count_request(ranges, count);
  }
  for (unsigned l = 0; l < lanes; ++l) warp[l].trace.clear();
}

static ALWAYS_INLINE void access(const void* address, size_t bytes, size_t alignment, Mode mode,
                                 simt_site site) {
  if (size_t((const char*)address - self->stack) < STACK_BYTES) return;
  check_alignment(uintptr_t(address), alignment, mode, site);
  const uintptr_t key = uintptr_t(site.at) * 31 + uintptr_t(site.caller);
  const size_t at = (const char*)address - core->shared;
  if (at >= SHARED_WINDOW) {
    access_global((const char*)address, bytes, mode, site);
    if (!fibers->in_collective) self->trace.push_back({key, uintptr_t(address), uint32_t(bytes)});
    else fibers->request.push_back({uintptr_t(address), uintptr_t(address) + bytes});
    return;
  }
  access_shared(at, bytes, mode, site);
  if (mode != ATOMIC && !fibers->in_collective && bytes <= 16)
    self->trace.push_back(
        {key, at, uint32_t(bytes), mode == READ ? "conflicts:load" : "conflicts:store"});
}

}  // namespace simt

using namespace simt;

void simt_access(const void* address, size_t bytes, size_t alignment, simt_mode mode,
                 simt_site site) {
  if (bytes) access(address, bytes, alignment, Mode(mode), site);
}

void* simt_shared(unsigned declaration, size_t bytes, size_t alignment) {
  Core& c = *core;
  for (SharedArray array : c.arrays)
    if (array.declaration == declaration) return c.shared + array.begin;
  // Aligned no better than was asked for, so that code which needs more is caught.
  size_t free = (c.arrays.empty() ? 0 : c.arrays.back().end) + SHARED_GAP;
  size_t begin = (free + 4095) / 4096 * 4096 + std::max<size_t>(alignment, 16);
  if (begin + bytes > SHARED_WINDOW) simt_fault({}, "launch", "too much shared memory is declared");
  add_array({declaration, uint32_t(begin), uint32_t(begin + bytes)});
  return c.shared + begin;
}

void* simt_dynamic_shared(size_t alignment) {
  return simt_shared(DYNAMIC, core->launch->dynamic_shared_bytes, alignment);
}

int simt_is_shared(const void* address) {
  return size_t((const char*)address - core->shared) < SHARED_WINDOW;
}

// Kernels are compiled with the compiler's sanitizers but not linked with them, so that each
// access in the unedited source calls one of these.
#define CALLER \
  simt_site { __builtin_return_address(0), nullptr }
#define HOOKS(n)                                                  \
  void __tsan_read##n(void* p) { access(p, n, n, READ, CALLER); } \
  void __tsan_write##n(void* p) { access(p, n, n, WRITE, CALLER); }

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
