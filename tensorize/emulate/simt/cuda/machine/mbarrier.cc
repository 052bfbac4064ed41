// mbarriers, from the PTX ISA. The first options of each step are its space and its offset.
//
// To the runtime a barrier is an engine, whose steps are its phases. So each thread has a count of
// the phases that it knows to be complete, however the threads happen to take turns. It must know
// enough for a parity to mean one phase only.
#include "machine.h"

namespace ptx {

constexpr int64_t MOST_COUNTED = (1 << 20) - 1;

struct MemoryBarrier {
  bool is_valid, is_fenced;
  unsigned offset, phase, expected, engine, epoch;
  int64_t pending, bytes;
  // What the arrivals so far knew, and those of the complete phases.
  Clock arrived, completed;
  // For each warp, the lanes whose last try failed, and its first wait that the last phase ended.
  struct Waiter {
    uint32_t retrying;
    Stamp passed;
  };
  std::map<unsigned, Waiter> waiters;
};
using MemoryBarriers = std::map<uint32_t, MemoryBarrier>;

static MemoryBarrier& barrier_at(const Step& x, uint32_t at) {
  auto& barriers = of_cluster<MemoryBarriers>();
  const auto found = barriers.find(at);
  if (found == barriers.end() || !found->second.is_valid)
    simt_fault(x.site(), "mbarrier", "no mbarrier has been initialised at byte %u of shared memory",
               shared_offset(at));
  if (!is_known(core->writer[at]))
    simt_fault(x.site(), "race", "no barrier between the mbarrier.init at byte %u and this use",
               found->second.offset);
  return found->second;
}

static MemoryBarrier& barrier_to_signal(const Step& x, uint32_t at, const char* signal) {
  MemoryBarrier& barrier = barrier_at(x, at);
  if (!has_observed({barrier.engine, barrier.phase}))
    simt_fault(x.site(), "reused",
               "a stage is reused before it is released: %s falls in phase %u of the mbarrier at "
               "byte %u, and no wait for phase %u precedes it. A wait is missing, or that phase "
               "counted too few arrivals or bytes",
               signal, barrier.phase, barrier.offset, barrier.phase - 1);
  return ++machine->effects, barrier;
}

// A phase that can complete before a wait for the one before it begins would leave that waiting.
// One warp of a warp group is taken to stand for the others.
static void check_no_wait_is_overtaken(const Step& x, MemoryBarrier& barrier) {
  uint64_t waited = 0, known = 0;
  for (auto& [warp, waiter] : barrier.waiters) {
    const Warp& own = machine->warps[warp];
    const uint64_t group = 1ull << (own.number - own.within % GROUP_WARPS) / GROUP_WARPS;
    waited |= waiter.passed ? group : 0;
    known |= waiter.passed && barrier.arrived.knows(waiter.passed) ? group : 0;
    waiter.passed = 0;
  }
  if (waited != known && barrier.epoch == core->epoch)
    simt_fault(x.site(), "deadlock",
               "possible deadlock: phase %u of the mbarrier at byte %u can complete before warp "
               "group %d starts its wait for the phase before, and so change the parity back",
               barrier.phase, barrier.offset, __builtin_ctzll(waited & ~known));
  barrier.epoch = core->epoch;
}

static void count_down(const Step& x, MemoryBarrier& barrier, int64_t arrivals, int64_t bytes) {
  barrier.pending -= arrivals, barrier.bytes -= bytes;
  if (barrier.pending < 0)
    simt_fault(x.site(), "mbarrier", "the mbarrier at byte %u gets more than its %u arrivals",
               barrier.offset, barrier.expected);
  if (barrier.bytes > MOST_COUNTED || barrier.bytes < -MOST_COUNTED)
    simt_fault(x.site(), "mbarrier", "the mbarrier at byte %u cannot count %lld bytes",
               barrier.offset, (long long)barrier.bytes);
  if (barrier.pending || barrier.bytes > 0) return;
  if (barrier.bytes)
    simt_fault(x.site(), "mbarrier", "the mbarrier at byte %u gets %lld bytes more than it expects",
               barrier.offset, (long long)-barrier.bytes);
  check_no_wait_is_overtaken(x, barrier);
  ++barrier.phase, barrier.pending = barrier.expected, barrier.completed.merge(barrier.arrived);
}

unsigned mbarrier_arrive(const Step& x, uint32_t at, uint32_t count, int64_t bytes, Event brings) {
  MemoryBarrier& barrier = barrier_to_signal(x, at, count ? "this arrival" : "this count of bytes");
  const unsigned phase = barrier.phase;
  if (count) release(barrier.arrived), barrier.arrived.add(brings);
  return count_down(x, barrier, count, -bytes), phase;
}

Event mbarrier_copy_event(const Step& x, uint32_t at, bool needs_fence) {
  const MemoryBarrier& barrier = barrier_to_signal(x, at, "this copy");
  // Triton's kernels leave the fence out within one block.
  needs_fence &= core->launch->is_strict || at / BLOCK_WINDOW != x.warp.block;
  if (needs_fence && !barrier.is_fenced && !is_fenced(core->writer[at]))
    simt_fault(x.site(), "fence",
               "no fence.mbarrier_init or proxy fence is between the mbarrier.init at byte %u and "
               "this copy",
               barrier.offset);
  return {barrier.engine, barrier.phase + 1};
}

void mbarrier_complete_bytes(const Step& x, uint32_t at, uint32_t bytes) {
  // Whoever sees a copy's end knows what came before its start. Multicast pipelines count on that.
  MemoryBarrier& barrier = barrier_at(x, at);
  release(barrier.arrived), count_down(x, barrier, 0, bytes);
}

// Calls `use` with each barrier that the lanes name in the last operand, while those lanes act.
template <class Use> static void for_barriers(const Step& x, Use use) {
  const Word* addresses = x[x.count() - 1];
  for (uint32_t left = x.lanes, same; left; left &= ~same) {
    const Word address = addresses[__builtin_ctz(left)];
    same = 0;
    FOR_LANES(l, left) same |= uint32_t(uint32_t(addresses[l]) == uint32_t(address)) << l;
    act_as(x.warp.number, same);
    use(shared_at(x, Space(x.option(0)), address + x.option(1)), same);
  }
}

INSTRUCTION(mbarrier_init) {
  start_tracking(), ++machine->effects;
  for_barriers(x, [&](uint32_t at, uint32_t lanes) {
    const uint32_t count = x[0][__builtin_ctz(lanes)];
    if (count < 1 || count > MOST_COUNTED)
      simt_fault(x.site(), "mbarrier", "an mbarrier cannot expect %u arrivals", count);
    MemoryBarrier& barrier = of_cluster<MemoryBarriers>()[at];
    // A chip lets a barrier start again, and lets several threads start one.
    if (barrier.is_valid && !core->launch->is_strict) set_aside(at, false);
    check_alignment(at, 8, WRITE, x.site()), access_shared(at, 8, WRITE, x.site());
    // Its bytes are opaque, so they are never those that another thread wrote.
    if (!barrier.is_valid) core->shared[at] ^= 1;
    check_overwrites(), set_aside(at, true);
    const unsigned engine =
        new_engine("the copy that signals the mbarrier at byte %u", shared_offset(at));
    barrier = {true, false, shared_offset(at), 0, count, engine, core->epoch, count};
  });
  return DONE;
}

INSTRUCTION(mbarrier_inval) {
  for_barriers(x, [&](uint32_t at, uint32_t) {
    MemoryBarrier& barrier = barrier_at(x, at);
    for (const auto& [warp, waiter] : barrier.waiters)
      if (waiter.passed && barrier.epoch == core->epoch && !is_known(waiter.passed))
        simt_fault(x.site(), "race", "the mbarrier at byte %u ends while %s may still wait for it",
                   barrier.offset, name_of(waiter.passed).text);
    barrier.is_valid = false, set_aside(at, false), access_shared(at, 8, WRITE, x.site());
    core->overwrites.clear();
  });
  return DONE;
}

INSTRUCTION(mbarrier_init_fence) {
  x.act();
  for (auto& [at, barrier] : of_cluster<MemoryBarriers>())
    barrier.is_fenced |=
        (core->writer[at] & WARP) >> 7 == x.warp.number || is_known(core->writer[at]);
  return DONE;
}

// The operands are the state that it returns, the count and the bytes. The third option says
// whether the threads drop out.
INSTRUCTION(mbarrier_arrive) {
  Word states[LANES];
  for_barriers(x, [&](uint32_t at, uint32_t lanes) {
    int64_t count = 0, bytes = 0;
    FOR_LANES(l, lanes) count += uint32_t(x[1][l]), bytes += int32_t(x[2][l]);
    if (x.option(2)) barrier_at(x, at).expected -= count;
    const unsigned phase = mbarrier_arrive(x, at, std::min(count, MOST_COUNTED + 1), bytes);
    FOR_LANES(l, lanes) states[l] = phase;
  });
  return x.put(0, states), DONE;
}

static std::string explain_phase(const void* subject) {
  const MemoryBarrier& barrier = *(const MemoryBarrier*)subject;
  char text[160];
  snprintf(text, sizeof text,
           "phase %u of the mbarrier at byte %u, which lacks %lld of %u arrivals and %lld bytes",
           barrier.phase, barrier.offset, (long long)barrier.pending, barrier.expected,
           (long long)barrier.bytes);
  return text;
}

// The first try fails whenever it could on a chip, so that a wait with no loop is caught.
static bool try_wait(const Step& x, MemoryBarrier& barrier, uint32_t lanes, bool is_complete) {
  MemoryBarrier::Waiter& waiter = barrier.waiters[x.warp.number];
  const bool is_certain = is_complete && has_observed({barrier.engine, barrier.phase});
  if (!is_certain && (!is_complete || lanes & ~waiter.retrying))
    return waiter.retrying |= lanes, false;
  waiter.retrying &= ~lanes, machine->effects += !is_certain;
  if (barrier.phase > 1 && !has_observed({barrier.engine, barrier.phase - 1}))
    simt_fault(x.site(), "mbarrier",
               "this wait ends with phase %u of the mbarrier at byte %u, but could end two phases "
               "sooner: nothing has told the thread that phase %u is complete",
               barrier.phase - 1, barrier.offset, barrier.phase - 2);
  acquire(barrier.completed), observe({barrier.engine, barrier.phase});
  if (!waiter.passed) waiter.passed = core->now | x.warp.number << 7 | WHOLE_WARP;
  return true;
}

// The operands are the result and the parity.
INSTRUCTION(mbarrier_try_wait) {
  Word results[LANES];
  const MemoryBarrier* incomplete = nullptr;
  for_barriers(x, [&](uint32_t at, uint32_t lanes) {
    MemoryBarrier& barrier = barrier_at(x, at);
    uint32_t by_parity[2] = {};
    FOR_LANES(l, lanes) {
      if (uint32_t(x[1][l]) > 1 && core->launch->is_strict)
        simt_fault(x.site(), "mbarrier", "a phase's parity is 0 or 1, not %u", uint32_t(x[1][l]));
      by_parity[x[1][l] & 1] |= 1u << l;
    }
    for (unsigned parity : {0, 1}) {
      if (!by_parity[parity]) continue;
      const bool is_complete = barrier.phase % 2 != parity;
      act_as(x.warp.number, by_parity[parity]);
      const bool passes = try_wait(x, barrier, by_parity[parity], is_complete);
      FOR_LANES(l, by_parity[parity]) results[l] = passes;
      if (!is_complete) incomplete = &barrier;
    }
  });
  x.put(0, results);
  return incomplete ? x.await(explain_phase, incomplete, YIELDS) : DONE;
}

}  // namespace ptx
