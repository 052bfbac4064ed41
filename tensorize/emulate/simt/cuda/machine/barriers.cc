// Barriers of a block and of a cluster, what a warp's exit does to them, and setmaxnreg.
#include "machine.h"

namespace ptx {

constexpr unsigned NAMES = 16;

struct Barrier {
  // `threads` is 0 for all that have not exited.
  unsigned name, block, threads, votes, voters;
  uint32_t arrived, waiting;  // a bit for each warp
  simt_site site;
  Clock known;
};
struct Barriers {
  Barrier of[MAX_BLOCKS][NAMES];
  struct {
    const Barrier* awaits;
    unsigned votes, voters;
  } warps[MAX_WARPS];
};

static unsigned needed_warps(const Barrier& barrier) {
  return barrier.threads ? barrier.threads / LANES : machine->live_warps[barrier.block];
}

static void complete_if_full(Barrier& barrier) {
  if (!barrier.arrived || __builtin_popcount(barrier.arrived) < needed_warps(barrier)) return;
  Core& c = *core;
  const unsigned first = barrier.block * c.block_warps;
  if (__builtin_popcount(barrier.waiting) == machine->live_warps[barrier.block]) {
    order_block(barrier.block);
    if (c.blocks == 1) c.global_barrier_time = c.now;
  } else {
    FOR_LANES(w, barrier.waiting) act_as(first + w), order_lanes(true), release(barrier.known);
    FOR_LANES(w, barrier.waiting) act_as(first + w), acquire(barrier.known);
  }
  FOR_LANES(w, barrier.waiting)
    of_cluster<Barriers>().warps[first + w] = {nullptr, barrier.votes, barrier.voters};
  barrier = {};
}

// A chip lets a barrier of the whole block pass without threads that have exited.
static void check_all_reach(const Barrier& barrier) {
  if (!core->launch->is_strict || barrier.threads || !barrier.arrived) return;
  const unsigned* size = core->launch->block;
  const Warp* warps = machine->warps + barrier.block * core->block_warps;
  for (unsigned t = 0; t < size[0] * size[1] * size[2]; t += LANES)
    if (const unsigned lane = __builtin_ctzll(~uint64_t(warps[t / LANES].live));
        lane < LANES && t + lane < size[0] * size[1] * size[2])
      simt_fault(barrier.site, "divergence", "divergent barrier: thread %u does not reach it",
                 t + lane);
}

// The operands are the name, the threads and a vote. The options say whether it will wait, and
// whether the lanes must all be at this step.
INSTRUCTION(arrive) {
  const uint32_t name = x.uniform(0, "barriers"), threads = x.uniform(1, "counts of threads");
  const Instruction* steps[LANES];
  if ((x.option(1) && x.lanes != x.warp.live) || !x.gather(ALL, steps))
    return x.await(Group::LANES);
  const bool waits = x.option(0);
  x.act(), ++machine->effects;
  if (name >= NAMES || threads % LANES || (!threads && !waits))
    simt_fault(x.site(), "operand", "there is no barrier %u for %u threads", name, threads);
  Barriers& all = of_cluster<Barriers>();
  Barrier& barrier = all.of[x.warp.block][name];
  if (barrier.arrived && barrier.threads != threads &&
      (barrier.threads ?: LANES * core->block_warps) != (threads ?: LANES * core->block_warps))
    simt_fault(x.site(), "operand", "barrier %u is given %u threads here, and %u by another warp",
               name, threads, barrier.threads);
  if (barrier.arrived >> x.warp.within & 1)
    simt_fault(x.site(), "operand", "a warp arrives twice before barrier %u completes", name);
  if (barrier.arrived && !threads && core->launch->is_strict && barrier.site != x.site())
    simt_fault(barrier.site, "divergence", "divergent barrier: thread %u does not reach it",
               x.thread(0));
  barrier.name = name, barrier.block = x.warp.block, barrier.threads = threads,
  barrier.site = x.site();
  barrier.arrived |= 1u << x.warp.within, barrier.waiting |= uint32_t(waits) << x.warp.within;
  FOR_LANES(l, x.lanes) barrier.votes += x.at(steps[l]->operands[2])[l] & 1, ++barrier.voters;
  if (waits) all.warps[x.warp.number].awaits = &barrier;
  else act_as(x.warp.number), order_lanes(true), release(barrier.known);
  return check_all_reach(barrier), complete_if_full(barrier), DONE;
}

static std::string explain_barrier(const void* subject) {
  const Barrier& barrier = *(const Barrier*)subject;
  if (!barrier.threads && !barrier.name) return "the rest of the block";
  return "barrier " + std::to_string(barrier.name) + ", which has " +
         std::to_string(__builtin_popcount(barrier.arrived) * LANES) + " of its " +
         std::to_string(needed_warps(barrier) * LANES) + " threads";
}

// Its results, if it has any, are how many threads voted for, and how many voted.
INSTRUCTION(await_barrier) {
  const auto& own = of_cluster<Barriers>().warps[x.warp.number];
  if (own.awaits) return x.await(explain_barrier, own.awaits);
  if (x.count()) x.fill(0, own.votes), x.fill(1, own.voters);
  return DONE;
}

// ---- Clusters ----

struct ClusterBarrier {
  unsigned phase, phases[MAX_WARPS];
  Clock known, completed;
};

static void complete_if_full(ClusterBarrier& barrier) {
  for (unsigned w = 0; w < core->warps; ++w)
    if (machine->warps[w].live && barrier.phases[w] == barrier.phase) return;
  ++barrier.phase, barrier.completed = barrier.known;
}

INSTRUCTION(cluster_arrive) {
  if (!x.gather(ALL)) return x.await(Group::LANES);
  ClusterBarrier& barrier = of_cluster<ClusterBarrier>();
  act_as(x.warp.number), ++machine->effects;
  if (barrier.phases[x.warp.number]++ > barrier.phase)
    simt_fault(x.site(), "operand", "a warp arrives twice before the cluster's barrier completes");
  return order_lanes(true), release(barrier.known), complete_if_full(barrier), DONE;
}

INSTRUCTION(cluster_wait) {
  const ClusterBarrier& barrier = of_cluster<ClusterBarrier>();
  const unsigned own = barrier.phases[x.warp.number];
  if (own > barrier.phase || !own)
    return x.await([](const void*) -> std::string { return "the rest of the cluster"; }, nullptr);
  return x.act(), acquire(barrier.completed), DONE;
}

// Shared memory ends with its block, so others must be known to have finished with it.
static void check_others_have_left(unsigned block, simt_site site) {
  order_block(block), act_as(block * core->block_warps);
  for (SharedArray array : core->arrays)
    for (uint32_t at = array.begin; at < array.end && at / BLOCK_WINDOW == block; ++at)
      for (const Stamp* stamps : {core->reader, core->writer})
        if (stamps[at] < UNWRITTEN && (at % CHUNK == 0 || stamps[at] != stamps[at - 1]))
          if (Stamp other = unknown_access(stamps[at], at))
            simt_fault(site, "race", "the block ends while %s may still reach its shared memory",
                       name_of(other).text);
}

void note_exit(Warp& warp, simt_site site) {
  act_as(warp.number);
  if (core->blocks > 1) {
    ClusterBarrier& barrier = of_cluster<ClusterBarrier>();
    const bool is_awaited = std::any_of(barrier.phases, barrier.phases + core->warps,
                                        [&](unsigned phase) { return phase > barrier.phase; });
    if (release(barrier.known); is_awaited) complete_if_full(barrier);
  }
  if (--machine->live_warps[warp.block]) {
    for (Barrier& barrier : of_cluster<Barriers>().of[warp.block])
      check_all_reach(barrier), complete_if_full(barrier);
    return;
  }
  if (core->is_tracking) check_tensor_memory_is_free(warp.block);
  if (core->has_remote) check_others_have_left(warp.block, site);
}

// ---- Registers ----

struct RegisterPool {
  // For one lane of each warp. `held` is 0 until it changes.
  unsigned spare, held[LANES], wanted[LANES];
};

static std::string explain_registers(const void* subject) {
  const unsigned warp = (const Warp*)subject - machine->warps, within = warp % core->block_warps;
  const RegisterPool& pool =
      of_cluster<std::map<unsigned, RegisterPool>>()[warp / core->block_warps];
  return std::to_string(pool.wanted[within]) + " registers, having started with " +
         std::to_string(machine->kernel->registers_at_start) + ", while " +
         std::to_string(pool.spare / GROUP_WARPS) + " are spare";
}

// The options are the count, and whether it increases.
INSTRUCTION(setmaxnreg) {
  NEEDS_LANES(x.warp.live);
  const unsigned count = x.option(0), at_start = machine->kernel->registers_at_start;
  const bool increases = x.option(1);
  if (!at_start) return DONE;  // the assembler drops it
  RegisterPool& pool = of_cluster<std::map<unsigned, RegisterPool>>()[x.warp.block];
  unsigned& held = pool.held[x.warp.within];
  // ptxas starts a kernel with no more than its largest request.
  if (!held) held = increases ? std::min(at_start, count) : at_start;
  if (increases ? count < held : count > held)
    x.act(), simt_fault(x.site(), "operand", "setmaxnreg cannot %s %u registers to %u",
                        increases ? "raise" : "lower", held, count);
  // The warps of a group are served together.
  const unsigned first = x.warp.within / GROUP_WARPS * GROUP_WARPS;
  const unsigned unserved = std::count_if(pool.held + first, pool.held + first + GROUP_WARPS,
                                          [&](unsigned other) { return other != count; });
  if (count > held && (count - held) * unserved > pool.spare)
    return pool.wanted[x.warp.within] = count, x.await(explain_registers, &x.warp);
  return pool.spare += held - count, held = count, ++machine->effects, DONE;
}

}  // namespace ptx
