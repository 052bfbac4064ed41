// Vector clocks, for clusters that order accesses with more than whole barriers.
//
// A clock has a time for each thread, before which all its accesses are known; another before which
// its writes are also fenced for the engines; and each engine's last step that is known to be
// complete. Lanes of a warp that know the same share one clock. Warps have 32 lanes here.
#include <cstdarg>

#include "state.h"

namespace simt {

static unsigned all_threads() { return 32 * core->warps; }
static unsigned engine_entry(unsigned engine) { return 2 * all_threads() + engine; }

uint32_t* Clock::times() {
  if (entries.size() < engine_entry(0)) entries.resize(engine_entry(0));
  if (epoch != core->epoch) std::fill_n(entries.data(), engine_entry(0), 0), epoch = core->epoch;
  return entries.data();
}

void Clock::merge(const Clock& other) {
  if (entries.size() < other.entries.size()) entries.resize(other.entries.size());
  uint32_t* __restrict into = times();
  const uint32_t* __restrict from = other.entries.data();
  for (size_t i = other.epoch == epoch ? 0 : engine_entry(0), end = other.entries.size(); i < end;
       ++i)
    into[i] = std::max(into[i], from[i]);
}

void Clock::add(Event event) {
  const unsigned at = engine_entry(event.engine);
  if (entries.size() <= at) entries.resize(at + 1);
  entries[at] = std::max(entries[at], event.step);
}

bool Clock::holds(Event event) const {
  const unsigned at = engine_entry(event.engine);
  return (at < entries.size() ? entries[at] : 0) >= event.step;
}

bool Clock::knows(Stamp stamp, bool as_fenced) const {
  const unsigned warp = (stamp & WARP) >> 7, lane = stamp & LANE;
  if (stamp < START) return true;
  if (entries.empty() || epoch != core->epoch || warp >= core->warps) return false;
  const uint32_t* known = entries.data() + as_fenced * all_threads() + 32 * warp;
  if (lane < WHOLE_WARP) return stamp < known[lane];
  auto is_later = [=](uint32_t time) { return stamp < time; };
  return lane == WHOLE_WARP ? std::any_of(known, known + 32, is_later)
                            : std::all_of(known, known + 32, is_later);
}

template <class Test> static bool holds_for_all(Test test) {
  const Core& c = *core;
  for (unsigned warp = acting_warp(); warp < acting_warp() + c.acting_warps; ++warp)
    for (const Knowledge& part : c.knowledge[warp])
      if (part.lanes & c.lanes && !test(part.clock, warp)) return false;
  return true;
}

// The acting lanes get clocks that the others do not share.
template <class Change> static void change_each(Change change) {
  Core& c = *core;
  start_tracking();
  for (unsigned warp = acting_warp(); warp < acting_warp() + c.acting_warps; ++warp) {
    std::vector<Knowledge>& parts = c.knowledge[warp];
    for (size_t i = 0, count = parts.size(); i < count; ++i) {
      if (!(parts[i].lanes & c.lanes)) continue;
      if (const uint32_t others = parts[i].lanes & ~c.lanes)
        parts.push_back({others, parts[i].clock}), parts[i].lanes &= c.lanes;
      change(parts[i], warp);
    }
  }
}

static void set_times(uint32_t* times, uint32_t lanes) {
  for (unsigned lane = 0; lane < 32; ++lane)
    times[lane] = lanes >> lane & 1 ? core->now : times[lane];
}

void start_tracking() {
  Core& c = *core;
  if (c.is_tracking) return;
  constexpr size_t CHUNKS = MAX_BLOCKS * BLOCK_WINDOW / CHUNK + 1;
  if (!c.cells) {
    c.cells = (Cell*)reserve(CHUNKS * sizeof(Cell));
    c.visits = (Visit*)reserve(CHUNKS * MAX_WARPS * sizeof(Visit));
  }
  c.is_tracking = true, c.engines.assign(1, {});
  for (unsigned warp = 0; warp < c.warps; ++warp) {
    const unsigned block = warp / c.block_warps;
    c.knowledge[warp].assign(1, {~0u});
    uint32_t* times = c.knowledge[warp][0].clock.times();
    std::fill_n(times + 32 * block * c.block_warps, 32 * c.block_warps, c.block_times[block]);
    std::fill_n(times + 32 * warp, 32, std::max(c.block_times[block], c.warp_times[warp]));
  }
  for (SharedArray array : c.arrays) clear_cells(array);
}

void order_lanes(bool is_whole_warp) {
  Core& c = *core;
  if (!is_whole_warp) start_tracking();
  advance_clock();
  if (is_whole_warp) c.warp_time = c.warp_times[acting_warp()] = c.now;
  if (!c.is_tracking) return;
  const uint32_t lanes = is_whole_warp ? ~0u : c.lanes;
  std::vector<Knowledge>& parts = c.knowledge[acting_warp()];
  if (parts.size() > 1 || parts[0].lanes != lanes) {
    Knowledge all{lanes};
    for (Knowledge& part : parts)
      if (part.lanes & lanes) all.clock.merge(part.clock), part.lanes &= ~lanes;
    parts.erase(std::remove_if(parts.begin(), parts.end(), [](auto& x) { return !x.lanes; }),
                parts.end());
    parts.push_back(std::move(all));
  }
  set_times(parts.back().clock.times() + 32 * acting_warp(), lanes);
}

void order_block(unsigned block) {
  Core& c = *core;
  advance_clock(), c.block_times[block] = c.now;
  if (!c.is_tracking) return;
  std::vector<Knowledge>* const first = c.knowledge + block * c.block_warps;
  Clock& all = first->front().clock;
  for (auto* parts = first; parts < first + c.block_warps; ++parts)
    for (const Knowledge& part : *parts)
      if (&part.clock != &all) all.merge(part.clock);
  std::fill_n(all.times() + 32 * block * c.block_warps, 32 * c.block_warps, c.now);
  for (auto* parts = first; parts < first + c.block_warps; ++parts)
    parts->resize(1), parts->front().lanes = ~0u, parts->front().clock = all;
}

void release(Clock& into) {
  start_tracking(), advance_clock();
  holds_for_all([&](const Clock& own, unsigned warp) {
    return into.merge(own), set_times(into.times() + 32 * warp, core->lanes), true;
  });
}

void acquire(const Clock& from) {
  change_each([&](Knowledge& own, unsigned) { own.clock.merge(from); });
}

bool is_known(Stamp stamp) {
  const Core& c = *core;
  if (!c.is_tracking) return false;
  // A lane knows its own accesses, and those of its whole warp.
  const bool may_be_own = (stamp & LANE) == WHOLE_WARP || (stamp & WHO) == c.who;
  return holds_for_all([=](const Clock& clock, unsigned warp) {
    return (may_be_own && (stamp & WARP) >> 7 == warp) || clock.knows(stamp);
  });
}

static Stamp unknown_visit(const Visit& visit, unsigned warp) {
  if (Stamp whole = visit.as_whole | warp << 7 | WHOLE_WARP; !is_known(whole)) return whole;
  for (uint32_t lanes = visit.lanes; lanes; lanes &= lanes - 1)
    if (Stamp own = visit.by_lanes | warp << 7 | __builtin_ctz(lanes); !is_known(own)) return own;
  return 0;
}

Stamp unknown_access(Stamp stamp, uint32_t at) {
  const Core& c = *core;
  if (stamp < c.barrier_time && (c.blocks == 1 || at / BLOCK_WINDOW == acting_block())) return 0;
  if (!c.is_tracking) return stamp;
  const unsigned warp = (stamp & WARP) >> 7;
  if (warp < c.warps) {
    if (is_known(stamp)) return 0;
    return (stamp & LANE) == SEVERAL_LANES ? unknown_visit(visits_of(at)[warp], warp) : stamp;
  }
  for (unsigned other = 0; other < c.warps; ++other)
    if (Stamp unknown = unknown_visit(visits_of(at)[other], other)) return unknown;
  return 0;
}

void fence_engines() {
  start_tracking(), advance_clock();
  change_each([](Knowledge& own, unsigned warp) {
    uint32_t *known = own.clock.times(), *fenced = known + all_threads();
    for (unsigned t = 0, end = all_threads(); t < end; ++t)
      fenced[t] = std::max(fenced[t], known[t]);
    set_times(fenced + 32 * warp, own.lanes);
  });
}

bool is_fenced(Stamp write) {
  // The writers are not known one by one, but all were before any fence that follows a barrier.
  if ((write & WARP) == SEVERAL_WARPS) write = write & ~WHO | acting_warp() << 7 | WHOLE_WARP;
  return holds_for_all([=](const Clock& clock, unsigned) { return clock.knows(write, true); });
}

unsigned new_engine(const char* name, ...) {
  start_tracking();
  if (core->engines.size() == MAX_ENGINES)
    simt_fault({}, "unsupported", "the block has more barriers than the emulator can follow");
  va_list values;
  va_start(values, name);
  vsnprintf(core->engines.emplace_back().name, sizeof(Engine::name), name, values);
  va_end(values);
  return core->engines.size() - 1;
}

void start_work(Event end, simt_site site) {
  Engine& engine = core->engines[end.engine];
  engine.last_step = end.step, engine.site = site, engine.starter = core->who;
}

void observe(Event event) {
  if (!has_observed(event)) change_each([=](Knowledge& own, unsigned) { own.clock.add(event); });
}

bool has_observed(Event event) {
  return holds_for_all([=](const Clock& clock, unsigned) { return clock.holds(event); });
}

void check_engines_are_idle() {
  Core& c = *core;
  if (!c.is_tracking) return;
  Clock all;
  for (unsigned warp = 0; warp < c.warps; ++warp)
    for (const Knowledge& part : c.knowledge[warp]) all.merge(part.clock);
  for (unsigned number = 1; number < c.engines.size(); ++number) {
    const Engine& engine = c.engines[number];
    if (all.holds({number, engine.last_step})) continue;
    c.who = engine.starter, c.lanes = ~0u;
    simt_fault(engine.site, "not-awaited", "the block ends, and no thread has waited for %s",
               engine.name);
  }
}

}  // namespace simt
