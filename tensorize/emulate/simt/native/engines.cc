// Checks the accesses of engines to shared memory, against each other's and the threads'.
#include "state.h"

namespace simt {

static simt_event unpacked(PackedEvent event) { return {event % MAX_ENGINES, event / MAX_ENGINES}; }
static bool is_over(PackedEvent event) { return !event || simt_has_observed(unpacked(event)); }
static const char* engine_name(PackedEvent event) {
  return core->engines[event % MAX_ENGINES].name;
}

void clear_cells(SharedArray array) {
  std::fill(core->cells + array.begin / SIMT_CHUNK,
            core->cells + (array.end + SIMT_CHUNK - 1) / SIMT_CHUNK, Cell{});
}

// Remembers the events that were found to be over, since neighbouring chunks have the same.
struct CellCheck {
  const char* actor;
  simt_mode mode;
  simt_site site;
  Cell passed;

  void operator()(const Cell& cell, uint32_t at, size_t bytes) {
    const unsigned halves = (at % SIMT_CHUNK < 8) | (at % SIMT_CHUNK + bytes > 8) << 1;
    if (cell.set_aside & halves)
      simt_fault(site, "mbarrier", "%s %s byte %u of shared memory, where an mbarrier is", actor,
                 mode == SIMT_READ ? "reads" : "writes", offset(at));
    if (cell.write != passed.write && !is_over(cell.write)) {
      if (mode != SIMT_READ) reused(at, "writing", cell.write);
      simt_fault(site, "not-awaited",
                 "a stage is read before its barrier completes: %s reads byte %u of shared "
                 "memory with no wait for %s",
                 actor, offset(at), engine_name(cell.write));
    }
    passed.write = cell.write;
    if (mode == SIMT_READ) return;
    for (unsigned i = 0; i < Cell::READS; ++i) {
      if (cell.reads[i] != passed.reads[i] && !is_over(cell.reads[i]))
        reused(at, "reading", cell.reads[i]);
      passed.reads[i] = cell.reads[i];
    }
  }

  static unsigned offset(uint32_t at) { return simt_shared_offset(core->shared + at); }

  [[noreturn]] void reused(uint32_t at, const char* doing, PackedEvent other) const {
    simt_fault(site, "reused",
               "a stage is reused before it is released: %s writes byte %u of shared memory, "
               "which %s may still be %s",
               actor, offset(at), engine_name(other), doing);
  }
};

void check_cells(uint32_t at, size_t bytes, simt_mode mode, simt_site site) {
  CellCheck check{"this thread", mode, site};
  for (const size_t end = at + bytes; at < end; at = (at / SIMT_CHUNK + 1) * SIMT_CHUNK) {
    Cell& cell = core->cells[at / SIMT_CHUNK];
    check(cell, at, end - at);
    if (mode != SIMT_READ) cell.layout = 0;
  }
}

// Whether each thread that may have made the write has a fence after it that the caller knows of.
static bool is_fenced(Stamp write) {
  const Core& c = *core;
  const unsigned lanes = c.launch->warp_size, warp = (write & WARP) >> 7, lane = write & WHOLE_WARP;
  unsigned first = warp * lanes + lane, end = first + 1;
  if (warp >= c.warps) first = 0, end = c.threads;
  else if (lane == WHOLE_WARP) first = warp * lanes, end = std::min(first + lanes, c.threads);
  return std::all_of(c.lanes + first, c.lanes + end, [&](const Lane& writer) {
    auto fence = std::lower_bound(writer.fences.begin(), writer.fences.end(), write & ~WHO);
    return fence != writer.fences.end() && is_known(*fence | writer.who);
  });
}

// Against what threads did to the chunk.
static void check_stamps(uint32_t chunk, simt_mode mode, const char* actor, simt_site site) {
  const Core& c = *core;
  const char* verb = mode == SIMT_READ ? "reads" : "writes";
  for (uint32_t at = chunk; at < chunk + SIMT_CHUNK; ++at) {
    const Stamp writer = c.writer[at], reader = c.reader[at];
    if (at > chunk && writer == c.writer[at - 1] && reader == c.reader[at - 1]) continue;
    const unsigned offset = CellCheck::offset(at);
    if (Stamp other = mode == SIMT_READ ? 0 : unknown_access(reader, at))
      simt_fault(site, "reused",
                 "a stage is reused before it is released: %s writes byte %u of shared memory, "
                 "which %s may still be reading",
                 actor, offset, name_of(other).text);
    if (writer == IN_FLIGHT)
      simt_fault(site, "not-awaited",
                 "%s %s shared memory whose asynchronous copy was not awaited", actor, verb);
    if (writer == UNWRITTEN && mode == SIMT_READ)
      simt_fault(site, "unwritten", "%s reads byte %u of shared memory, which nothing has written",
                 actor, offset);
    if (writer == UNWRITTEN || writer <= TICK) continue;
    if (Stamp other = unknown_access(writer, at))
      simt_fault(site, "race", "race in shared memory: no barrier between a write by %s and %s",
                 name_of(other).text, actor);
    if (!is_fenced(writer))
      simt_fault(site, "fence",
                 "%s %s byte %u of shared memory, which %s wrote with no proxy fence after the "
                 "write and before the barrier",
                 actor, verb, offset, name_of(writer).text);
  }
}

static void add_read(Cell& cell, PackedEvent event, simt_site site) {
  PackedEvent* const end = cell.reads + Cell::READS;
  PackedEvent* place = std::find_if(cell.reads, end, [&](PackedEvent other) {
    return !other || other % MAX_ENGINES == event % MAX_ENGINES;
  });
  if (place == end) place = std::find_if(cell.reads, end, is_over);
  if (place == end)
    simt_fault(site, "unsupported", "more reads are under way than the emulator can follow");
  *place = event;
}

}  // namespace simt

using namespace simt;

unsigned simt_engine_access(const uint32_t* chunks, size_t count, simt_mode mode, simt_event end,
                            unsigned layout, simt_site site) {
  Core& c = *core;
  Engine& engine = c.engines[end.engine];
  engine.last_step = end.step, engine.site = site, engine.starter = self;
  const PackedEvent event = end.step * MAX_ENGINES + end.engine;
  CellCheck check{engine.name, mode, site};
  unsigned layouts = 0;
  for (const uint32_t* chunk = chunks; chunk < chunks + count; ++chunk) {
    const uint32_t at = *chunk;
    if (!is_in_array(at, SIMT_CHUNK))
      simt_fault(site, "out-of-bounds", "%s reaches outside every shared array", engine.name);
    Cell& cell = c.cells[at / SIMT_CHUNK];
    check(cell, at, SIMT_CHUNK);
    Stamp writers = 0, readers = 0;
    for (unsigned i = 0; i < SIMT_CHUNK; ++i)
      writers |= c.writer[size_t(at) + i], readers |= c.reader[size_t(at) + i];
    if (writers || (readers && mode != SIMT_READ)) check_stamps(at, mode, engine.name, site);
    if (mode == SIMT_READ) {
      layouts |= 1 << cell.layout, add_read(cell, event, site);
      continue;
    }
    cell = {event, {}, uint8_t(layout)};
    if (writers | readers)
      std::fill_n(c.writer + at, SIMT_CHUNK, 0), std::fill_n(c.reader + at, SIMT_CHUNK, 0);
  }
  return layouts;
}

void simt_engine_fence() {
  self->fences.push_back(core->now);
  advance_clock();
}

void simt_set_aside(const void* address, int is_set_aside, simt_site site) {
  start_tracking();
  const uint32_t at = (const char*)address - core->shared;
  if (is_set_aside) simt_access(address, 8, 8, SIMT_WRITE, site);
  uint8_t& halves = core->cells[at / SIMT_CHUNK].set_aside;
  halves = halves & ~(1 << at / 8 % 2) | bool(is_set_aside) << at / 8 % 2;
}

int simt_has_seen_write(const void* address) {
  return is_known(core->writer[(const char*)address - core->shared]);
}
