// Vector clocks, for blocks that order accesses with more than whole barriers.
//
// A clock has an entry for each thread and each warp, which is a time before which all its
// accesses are known, and one for each engine, which is the last step known to be complete.
// The first clocks are the threads' own.
#include "state.h"

namespace simt {

constexpr unsigned MAX_CLOCKS = 2 * MAX_THREADS;

static unsigned engine_entry(unsigned engine) { return core->threads + core->warps + engine; }
static unsigned clock_stride() { return engine_entry(MAX_ENGINES); }
static uint32_t* entries_of(unsigned clock) { return core->clocks + clock * clock_stride(); }

static void merge_entries(uint32_t* __restrict into, const uint32_t* __restrict from) {
  for (unsigned i = 0, used = engine_entry(core->engines.size()); i < used; ++i)
    into[i] = std::max(into[i], from[i]);
}

// The threads that are acting.
struct Callers {
  unsigned first, end;
};
static Callers callers() {
  const unsigned size = core->in_collective ? core->collective_size : 1;
  const unsigned first = simt_thread() / size * size;
  return {first, std::min(first + size, core->threads)};
}

void start_tracking() {
  Core& c = *core;
  if (c.clock_count) return;
  if (!c.clocks) {
    c.clocks = (uint32_t*)reserve(MAX_CLOCKS * (MAX_THREADS + MAX_WARPS + MAX_ENGINES) * 4);
    c.cells = (Cell*)reserve(SHARED_WINDOW / SIMT_CHUNK * sizeof(Cell));
  }
  c.clock_count = c.threads, c.engines.assign(1, {});
  std::fill_n(c.clocks, c.threads * clock_stride(), 0);
  for (SharedArray array : c.arrays) clear_cells(array);
}

void forget_times() {
  for (unsigned clock = 0; clock < core->clock_count; ++clock)
    std::fill_n(entries_of(clock), engine_entry(0), 0);
  for (unsigned t = 0; t < core->threads; ++t) core->lanes[t].fences.clear();
}

void share_clocks(unsigned first, unsigned count, void* const* present) {
  uint32_t* all = nullptr;
  for (unsigned t = 0; t < count; ++t) {
    if (present && !present[t]) continue;
    if (all) merge_entries(all, entries_of(first + t));
    else all = entries_of(first + t);
  }
  for (unsigned t = 0; t < count; ++t)
    if ((!present || present[t]) && entries_of(first + t) != all)
      std::copy_n(all, engine_entry(core->engines.size()), entries_of(first + t));
}

static bool thread_knows(unsigned thread, Stamp stamp) {
  const Core& c = *core;
  const unsigned lanes = c.launch->warp_size, warp = (stamp & WARP) >> 7, lane = stamp & WHOLE_WARP;
  if (warp >= c.warps) return false;
  if ((stamp & WHO) == c.lanes[thread].who) return true;
  if (thread / lanes == warp && stamp < c.warp_times[warp]) return true;
  const uint32_t* known = entries_of(thread);
  if (stamp < known[c.threads + warp]) return true;
  if (lane != WHOLE_WARP) return stamp < known[warp * lanes + lane];
  return std::all_of(known + warp * lanes, known + std::min(c.threads, (warp + 1) * lanes),
                     [&](uint32_t time) { return stamp < time; });
}

bool is_known(Stamp stamp) {
  if (!core->clock_count) return false;
  if (stamp < core->barrier_time) return true;
  for (auto [t, end] = callers(); t < end; ++t)
    if (!thread_knows(t, stamp)) return false;
  return true;
}

Stamp unknown_access(Stamp stamp, uint32_t at) {
  const Core& c = *core;
  if (!c.clock_count || (stamp & WARP) != SEVERAL_WARPS || stamp < c.barrier_time)
    return is_known(stamp) ? 0 : stamp;
  for (unsigned warp = 0; warp < c.warps; ++warp)
    if (Stamp last = *last_read(warp, at); !is_known(last)) return last;
  return 0;
}

void check_engines_are_idle() {
  Core& c = *core;
  for (unsigned number = 1; number < c.engines.size(); ++number) {
    const Engine& engine = c.engines[number];
    unsigned complete = 0;
    for (unsigned t = 0; t < c.threads; ++t)
      complete = std::max(complete, entries_of(t)[engine_entry(number)]);
    if (complete >= engine.last_step) continue;
    self = engine.starter;
    simt_fault(engine.site, "not-awaited", "the block ends, and no thread has waited for %s",
               engine.name);
  }
}

}  // namespace simt

using namespace simt;

simt_clock simt_new_clock() {
  start_tracking();
  if (core->clock_count == MAX_CLOCKS)
    simt_fault({}, "unsupported", "the block has more barriers than the emulator can follow");
  simt_clear_clock(core->clock_count);
  return core->clock_count++;
}

void simt_release(simt_clock into) {
  Core& c = *core;
  advance_clock();
  const unsigned warp = simt_thread() / c.launch->warp_size;
  if (c.in_collective) c.warp_time = c.warp_times[warp] = c.now;
  uint32_t* known = entries_of(into);
  for (auto [t, end] = callers(); t < end; ++t)
    merge_entries(known, entries_of(t)), known[t] = c.now;
  known[c.threads + warp] = std::max(known[c.threads + warp], c.warp_time);
}

void simt_acquire(simt_clock from) {
  for (auto [t, end] = callers(); t < end; ++t) merge_entries(entries_of(t), entries_of(from));
}

void simt_merge_clock(simt_clock into, simt_clock from) {
  merge_entries(entries_of(into), entries_of(from));
}

void simt_clear_clock(simt_clock clock) { std::fill_n(entries_of(clock), clock_stride(), 0); }

unsigned simt_new_engine(const char* name) {
  start_tracking();
  if (core->engines.size() == MAX_ENGINES)
    simt_fault({}, "unsupported", "the block has more barriers than the emulator can follow");
  snprintf(core->engines.emplace_back().name, sizeof(Engine::name), "%s", name);
  return core->engines.size() - 1;
}

void simt_observe(simt_event event) {
  for (auto [t, end] = callers(); t < end; ++t) {
    uint32_t& step = entries_of(t)[engine_entry(event.engine)];
    step = std::max(step, event.step);
  }
}

int simt_clock_holds(simt_clock clock, simt_event event) {
  return entries_of(clock)[engine_entry(event.engine)] >= event.step;
}

int simt_has_observed(simt_event event) {
  for (auto [t, end] = callers(); t < end; ++t)
    if (!simt_clock_holds(t, event)) return false;
  return true;
}
