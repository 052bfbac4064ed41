// mbarriers, from the PTX ISA.
//
// To the runtime a barrier is an engine, whose steps are its phases. So each thread has a count of
// the phases that it knows to be complete, however the threads happen to take turns. It must know
// enough for a parity to mean one phase only.
#include <bitset>
#include <cstdio>
#include <map>

#include "internal.h"

namespace ptx {

constexpr int64_t MOST_COUNTED = (1 << 20) - 1;

struct MemoryBarrier {
  bool is_valid;
  unsigned offset, phase, expected, engine;
  int64_t pending, bytes;
  // What the arrivals so far knew, and those of the complete phases.
  simt_clock arrived, completed;
  // The threads whose last try failed.
  std::bitset<WARP_GROUP * WARP_GROUPS> retrying;
  // Each warp group's first wait that the last phase has ended. Step 0 stands for none.
  simt_event passed[WARP_GROUPS];
};
using MemoryBarriers = std::map<char*, MemoryBarrier>;

static MemoryBarrier& barrier_at(char* address, simt_site site) {
  auto& barriers = of_block<MemoryBarriers>();
  auto found = barriers.find(address);
  if (found == barriers.end() || !found->second.is_valid)
    simt_fault(site, "mbarrier", "no mbarrier has been initialised at byte %u of shared memory",
               simt_shared_offset(address));
  if (!simt_has_seen_write(address))
    simt_fault(site, "race", "no barrier between the mbarrier.init at byte %u and this use",
               found->second.offset);
  return found->second;
}

static MemoryBarrier& barrier_to_signal(char* address, const char* signal, simt_site site) {
  MemoryBarrier& barrier = barrier_at(address, site);
  if (!simt_has_observed({barrier.engine, barrier.phase}))
    simt_fault(site, "reused",
               "a stage is reused before it is released: %s falls in phase %u of the mbarrier at "
               "byte %u, and no wait for phase %u precedes it. A wait is missing, or that phase "
               "counted too few arrivals or bytes",
               signal, barrier.phase, barrier.offset, barrier.phase - 1);
  return barrier;
}

// Numbers the waits that a warp group gets past, so that others can come to know of them.
static simt_event pass_wait() {
  struct Waits {
    simt_event last[WARP_GROUPS];
  };
  simt_event& last = of_block<Waits>().last[simt_thread() / WARP_GROUP];
  if (!last.engine) last.engine = simt_new_engine("a wait");
  return ++last.step, last;
}

// A phase that can complete before a wait for the one before it begins would leave that waiting.
static void check_no_wait_is_overtaken(MemoryBarrier& barrier, simt_site site) {
  for (simt_event& wait : barrier.passed) {
    if (wait.step && !simt_clock_holds(barrier.arrived, wait))
      simt_fault(site, "deadlock",
                 "possible deadlock: phase %u of the mbarrier at byte %u can complete before warp "
                 "group %td starts its wait for the phase before, and so change the parity back",
                 barrier.phase, barrier.offset, &wait - barrier.passed);
    wait = {};
  }
}

static void count_down(MemoryBarrier& barrier, int64_t arrivals, int64_t bytes, simt_site site) {
  barrier.pending -= arrivals, barrier.bytes -= bytes;
  if (barrier.pending < 0)
    simt_fault(site, "mbarrier", "the mbarrier at byte %u gets more than its %u arrivals",
               barrier.offset, barrier.expected);
  if (barrier.bytes > MOST_COUNTED || barrier.bytes < -MOST_COUNTED)
    simt_fault(site, "mbarrier", "the mbarrier at byte %u cannot count %lld bytes", barrier.offset,
               (long long)barrier.bytes);
  if (barrier.pending || barrier.bytes > 0) return;
  if (barrier.bytes)
    simt_fault(site, "mbarrier", "the mbarrier at byte %u gets %lld bytes more than it expects",
               barrier.offset, (long long)-barrier.bytes);
  check_no_wait_is_overtaken(barrier, site);
  ++barrier.phase, barrier.pending = barrier.expected;
  simt_merge_clock(barrier.completed, barrier.arrived);
}

void mbarrier_init(char* address, uint32_t count, simt_site site) {
  if (!simt_is_shared(address))
    simt_fault(site, "out-of-bounds", "an mbarrier must be in shared memory");
  if (count < 1 || count > MOST_COUNTED)
    simt_fault(site, "mbarrier", "an mbarrier cannot expect %u arrivals", count);
  simt_set_aside(address, true, site);
  const unsigned offset = simt_shared_offset(address);
  char name[96];
  snprintf(name, sizeof name, "the copy that signals the mbarrier at byte %u", offset);
  of_block<MemoryBarriers>()[address] = {
      true, offset, 0, count, simt_new_engine(name), count, 0, simt_new_clock(), simt_new_clock()};
}

void mbarrier_inval(char* address, simt_site site) {
  barrier_at(address, site).is_valid = false;
  simt_set_aside(address, false, site);
}

Word mbarrier_arrive(char* address, uint32_t count, uint32_t bytes, simt_site site) {
  // A read that several lanes make has one time, which must come before any of their arrivals.
  simt_yield();
  MemoryBarrier& barrier = barrier_to_signal(address, count ? "this arrival" : "expect_tx", site);
  const unsigned phase = barrier.phase;
  if (count) simt_release(barrier.arrived);
  count_down(barrier, count, -int64_t(bytes), site);
  return phase;
}

simt_event mbarrier_copy_event(char* address, simt_site site) {
  const MemoryBarrier& barrier = barrier_to_signal(address, "this copy", site);
  return {barrier.engine, barrier.phase + 1};
}

void mbarrier_complete_bytes(char* address, uint32_t bytes, simt_site site) {
  count_down(barrier_at(address, site), 0, bytes, site);
}

static void explain_phase(const void* subject, char* text, size_t size) {
  const MemoryBarrier& barrier = *(const MemoryBarrier*)subject;
  snprintf(text, size,
           "phase %u of the mbarrier at byte %u, which lacks %lld of %u arrivals and %lld bytes",
           barrier.phase, barrier.offset, (long long)barrier.pending, barrier.expected,
           (long long)barrier.bytes);
}

// The first try fails whenever it could on a GPU, so that a wait with no loop is caught. The second
// waits, so that a loop that would never end is a deadlock.
bool mbarrier_try_wait(char* address, uint32_t parity, simt_site site) {
  MemoryBarrier& barrier = barrier_at(address, site);
  if (parity > 1) simt_fault(site, "mbarrier", "a phase's parity is 0 or 1, not %u", parity);
  auto is_complete = [&] { return barrier.phase % 2 != parity; };
  auto retrying = barrier.retrying[simt_thread()];
  const bool is_certain = is_complete() && simt_has_observed({barrier.engine, barrier.phase});
  if (!is_certain && !retrying) return retrying = true, false;
  retrying = false;
  while (!is_complete()) simt_await(&barrier.phase, explain_phase, &barrier, site);
  if (barrier.phase > 1 && !simt_has_observed({barrier.engine, barrier.phase - 1}))
    simt_fault(site, "mbarrier",
               "this wait ends with phase %u of the mbarrier at byte %u, but could end two phases "
               "sooner: nothing has told the thread that phase %u is complete",
               barrier.phase - 1, barrier.offset, barrier.phase - 2);
  simt_acquire(barrier.completed), simt_observe({barrier.engine, barrier.phase});
  simt_event& passed = barrier.passed[simt_thread() / WARP_GROUP];
  if (!passed.step) passed = pass_wait();
  simt_observe(passed);
  return true;
}

}  // namespace ptx
