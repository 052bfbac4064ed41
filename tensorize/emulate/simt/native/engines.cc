// Checks the accesses of engines to shared memory, against each other's and the threads'.
#include "state.h"

namespace simt {

bool is_over(PackedEvent event) {
  return !event || has_observed({event % MAX_ENGINES, event / MAX_ENGINES});
}
const char* engine_name(PackedEvent event) { return core->engines[event % MAX_ENGINES].name; }

void clear_cells(SharedArray array) {
  std::fill(core->cells + array.begin / CHUNK, core->cells + (array.end + CHUNK - 1) / CHUNK,
            Cell{});
  std::fill(visits_of(array.begin), visits_of(array.end + CHUNK - 1), Visit{});
}

// Remembers the events that were found to be over, since neighbouring chunks have the same.
struct CellCheck {
  const char* actor;
  Mode mode;
  simt_site site;
  Cell passed;

  void operator()(const Cell& cell, uint32_t at, size_t bytes) {
    const unsigned halves = (at % CHUNK < 8) | (at % CHUNK + bytes > 8) << 1;
    if (cell.set_aside & halves)
      simt_fault(site, "mbarrier", "%s %s byte %u of shared memory, where an mbarrier is", actor,
                 writes(mode) ? "writes" : "reads", shared_offset(at));
    if (cell.write != passed.write && !is_over(cell.write)) {
      if (writes(mode)) reused(at, "writing", cell.write);
      simt_fault(site, "not-awaited",
                 "a stage is read before its barrier completes: %s reads byte %u of shared "
                 "memory with no wait for %s",
                 actor, shared_offset(at), engine_name(cell.write));
    }
    passed.write = cell.write;
    if (!writes(mode)) return;
    for (unsigned i = 0; i < Cell::READS; ++i) {
      if (cell.reads[i] != passed.reads[i] && !is_over(cell.reads[i]))
        reused(at, "reading", cell.reads[i]);
      passed.reads[i] = cell.reads[i];
    }
  }

  [[noreturn]] void reused(uint32_t at, const char* doing, PackedEvent other) const {
    simt_fault(site, "reused",
               "a stage is reused before it is released: %s writes byte %u of shared memory, "
               "which %s may still be %s",
               actor, shared_offset(at), engine_name(other), doing);
  }
};

void check_cells(uint32_t at, size_t bytes, Mode mode, simt_site site) {
  CellCheck check{"this thread", mode, site};
  for (const size_t end = at + bytes; at < end; at = (at / CHUNK + 1) * CHUNK) {
    Cell& cell = core->cells[at / CHUNK];
    // Only the bytes of a deferred write have no stamp.
    if (core->writer[at] && core->writer[std::min(end, (at / CHUNK + 1) * CHUNK) - 1])
      check.passed.write = cell.write;
    check(cell, at, end - at), check.passed.write = 0;
    if (writes(mode)) cell.layout = 0;
  }
}

// Against what threads did to the chunk.
static void check_stamps(uint32_t chunk, Mode mode, const char* actor, simt_site site) {
  const Core& c = *core;
  const char* verb = mode == READ ? "reads" : "writes";
  for (uint32_t at = chunk; at < chunk + CHUNK; ++at) {
    const Stamp writer = c.writer[at], reader = c.reader[at];
    if (at > chunk && writer == c.writer[at - 1] && reader == c.reader[at - 1]) continue;
    if (Stamp other = mode == READ ? 0 : unknown_access(reader, at))
      simt_fault(site, "reused",
                 "a stage is reused before it is released: %s writes byte %u of shared memory, "
                 "which %s may still be reading",
                 actor, shared_offset(at), name_of(other).text);
    if (writer == IN_FLIGHT)
      simt_fault(site, "not-awaited", "%s %s shared memory whose asynchronous copy was not awaited",
                 actor, verb);
    if (writer == UNWRITTEN && mode == READ)
      simt_fault(site, "unwritten", "%s reads byte %u of shared memory, which nothing has written",
                 actor, shared_offset(at));
    if (writer == UNWRITTEN || writer < START) continue;
    if (Stamp other = unknown_access(writer, at))
      simt_fault(site, "race", "race in shared memory: no barrier between a write by %s and %s",
                 name_of(other).text, actor);
    if ((mode == READ || c.launch->is_strict) && !is_fenced(writer))
      simt_fault(site, "fence",
                 "%s %s byte %u of shared memory, which %s wrote, with no proxy fence between",
                 actor, verb, shared_offset(at), name_of(writer).text);
  }
}

void add_read(Cell& cell, PackedEvent event, simt_site site) {
  PackedEvent* const end = cell.reads + Cell::READS;
  PackedEvent* place = std::find_if(cell.reads, end, [&](PackedEvent other) {
    return !other || other % MAX_ENGINES == event % MAX_ENGINES;
  });
  if (place == end) place = std::find_if(cell.reads, end, is_over);
  if (place == end)
    simt_fault(site, "unsupported", "more reads are under way than the emulator can follow");
  *place = event;
}

unsigned engine_access(const uint32_t* chunks, size_t count, Mode mode, Event end, unsigned layout,
                       simt_site site) {
  Core& c = *core;
  const char* name = c.engines[end.engine].name;
  start_work(end, site);
  CellCheck check{name, mode, site};
  unsigned layouts = 0;
  for (const uint32_t* chunk = chunks; chunk < chunks + count; ++chunk) {
    const uint32_t at = *chunk;
    if (!is_in_array(at, CHUNK))
      simt_fault(site, "out-of-bounds", "%s reaches outside every shared array", name);
    Cell& cell = c.cells[at / CHUNK];
    check(cell, at, CHUNK);
    Stamp writers = 0, readers = 0;
    for (unsigned i = 0; i < CHUNK; ++i)
      writers |= c.writer[size_t(at) + i], readers |= c.reader[size_t(at) + i];
    if (writers || (readers && mode != READ)) check_stamps(at, mode, name, site);
    if (mode == READ) {
      layouts |= 1 << cell.layout, add_read(cell, packed(end), site);
      continue;
    }
    cell = {packed(end), {}, uint8_t(layout)};
    if (writers | readers)
      std::fill_n(c.writer + at, CHUNK, 0), std::fill_n(c.reader + at, CHUNK, 0);
  }
  return layouts;
}

void defer_write(uint32_t at, size_t bytes, Event end, simt_site site) {
  start_work(end, site);
  core->cells[at / CHUNK].write = packed(end);
  std::fill_n(core->writer + at, bytes, 0);
}

void set_aside(uint32_t at, bool is_set_aside) {
  uint8_t& halves = core->cells[at / CHUNK].set_aside;
  halves = halves & ~(1 << at / 8 % 2) | is_set_aside << at / 8 % 2;
}

}  // namespace simt
