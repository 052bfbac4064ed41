// What gives warps roles of their own: named barriers, elect.sync and setmaxnreg, from the PTX ISA.
#include <algorithm>
#include <cstdio>

#include "internal.h"

namespace ptx {

constexpr unsigned WARP = 32, NAMED_BARRIERS = 16;

static unsigned block_threads() {
  return simt_here.block_size.x * simt_here.block_size.y * simt_here.block_size.z;
}

struct NamedBarriers {
  struct Barrier {
    unsigned name, threads;
    uint32_t arrived, waiting;  // a bit for each warp
    simt_clock known;
  } barriers[NAMED_BARRIERS];
  struct Warp {
    unsigned releases;
    simt_clock told;
  } warps[32];
};

struct Arrival {
  uint32_t name, threads;
  bool waits;
  simt_site site;
};

static void arrive_at_name(void* const* lanes) {
  const Arrival own = *(Arrival*)lanes[0];
  for (unsigned lane = 0; lane < WARP; ++lane) {
    const Arrival& other = *(Arrival*)lanes[lane];
    if (other.name != own.name || other.threads != own.threads)
      simt_fault(own.site, "operand", "the lanes of a warp give different barriers or counts");
  }
  auto& [barriers, warps] = of_block<NamedBarriers>();
  auto& barrier = barriers[own.name];
  const unsigned warp = simt_thread() / WARP;
  if (!barrier.known) barrier.known = simt_new_clock();
  if (!warps[warp].told) warps[warp].told = simt_new_clock();
  if (barrier.arrived && barrier.threads != own.threads)
    simt_fault(own.site, "operand", "barrier %u is given %u threads here, and %u by another warp",
               own.name, own.threads, barrier.threads);
  if (barrier.arrived >> warp & 1)
    simt_fault(own.site, "operand", "a warp arrives twice before barrier %u completes", own.name);
  barrier.name = own.name, barrier.threads = own.threads;
  barrier.arrived |= 1u << warp, barrier.waiting |= uint32_t(own.waits) << warp;
  simt_release(barrier.known);
  if (__builtin_popcount(barrier.arrived) * WARP < own.threads) return;
  for (unsigned w = 0; w < 32; ++w)
    if (barrier.waiting >> w & 1)
      ++warps[w].releases, simt_merge_clock(warps[w].told, barrier.known);
  barrier.arrived = barrier.waiting = 0, simt_clear_clock(barrier.known);
}

static void explain_name(const void* subject, char* text, size_t size) {
  const auto& barrier = *(const NamedBarriers::Barrier*)subject;
  snprintf(text, size, "barrier %u, which has %u of its %u threads", barrier.name,
           __builtin_popcount(barrier.arrived) * WARP, barrier.threads);
}

void named_barrier(uint32_t name, uint32_t threads, bool waits, simt_site site) {
  if (name == 0 && threads == 0 && waits) return simt_barrier(site);
  if (name >= NAMED_BARRIERS || threads % WARP || (!threads && !waits))
    simt_fault(site, "operand", "there is no barrier %u for %u threads", name, threads);
  NamedBarriers& state = of_block<NamedBarriers>();
  const auto& warp = state.warps[simt_thread() / WARP];
  const unsigned releases = warp.releases;
  Arrival own{name, threads ? threads : block_threads(), waits, site};
  simt_aligned_collective(arrive_at_name, &own, site);
  if (!waits) return;
  if (warp.releases == releases)
    simt_await(&warp.releases, explain_name, state.barriers + name, site);
  simt_acquire(warp.told);
}

// The ISA promises only the same lane each time. It is the last here, so that no kernel can count
// on the first.
void elect(Word* operands, simt_site site) {
  const unsigned leader = 31 - __builtin_clz(ballot(operands[2], true, site));
  operands[0] = leader, operands[1] = simt_here.lane == leader;
}

struct RegisterPool {
  // For one thread of each warp group. `held` is 0 until it changes.
  unsigned at_start, spare, held[WARP_GROUPS];
};

struct RegisterRequest {
  uint32_t count;
  bool increases, is_granted;
  simt_site site;
};

void start_with_registers(unsigned count) { of_block<RegisterPool>().at_start = count; }

static void move_registers(void* const* threads) {
  RegisterPool& pool = of_block<RegisterPool>();
  const RegisterRequest request = *(RegisterRequest*)threads[0];
  unsigned& held = pool.held[simt_thread() / WARP_GROUP];
  // ptxas starts a kernel with no more than its largest request.
  if (!held) held = request.increases ? std::min(pool.at_start, request.count) : pool.at_start;
  if (request.increases ? request.count < held : request.count > held)
    simt_fault(request.site, "operand", "setmaxnreg cannot %s %u registers to %u",
               request.increases ? "raise" : "lower", held, request.count);
  const bool is_granted = request.count <= held + pool.spare;
  if (is_granted) pool.spare += held - request.count, held = request.count;
  for (unsigned t = 0; t < WARP_GROUP; ++t) ((RegisterRequest*)threads[t])->is_granted = is_granted;
}

static void explain_registers(const void* subject, char* text, size_t size) {
  const RegisterPool& pool = of_block<RegisterPool>();
  snprintf(text, size, "%u registers, having started with %u, while %u are spare",
           ((const RegisterRequest*)subject)->count, pool.at_start, pool.spare);
}

void setmaxnreg(uint32_t count, bool increases, simt_site site) {
  if (count < 24 || count > 256 || count % 8)
    simt_fault(site, "operand", "setmaxnreg takes a multiple of 8 from 24 to 256, not %u", count);
  const RegisterPool& pool = of_block<RegisterPool>();
  if (!pool.at_start) return;  // the compiler drops it
  for (RegisterRequest request{count, increases, false, site};;) {
    simt_group_collective(move_registers, &request, WARP_GROUP, site);
    if (request.is_granted) return;
    while (count > pool.held[simt_thread() / WARP_GROUP] + pool.spare)
      simt_await(&pool.spare, explain_registers, &request, site);
  }
}

}  // namespace ptx
