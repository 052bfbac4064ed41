// Waits that end when another warp acts, and the report when none can.
#include <string>

#include "state.h"

namespace simt {

bool run_group_collective(Lane* member) {
  Core& c = *core;
  if (member->waits_for != Lane::GROUP) return false;
  const unsigned size = member->mask, start = (member - c.lanes) / size * size;
  if (start + size > c.threads) return false;
  Lane* group = c.lanes + start;
  void* data[MAX_THREADS];
  for (unsigned t = 0; t < size; ++t) {
    const Lane& lane = group[t];
    if (lane.waits_for != Lane::GROUP || lane.operation != member->operation ||
        lane.site != member->site)
      return false;
    data[t] = lane.data;
  }
  self = group, c.in_collective = true, c.collective_size = size;
  member->operation(data);
  c.in_collective = false;
  for (unsigned t = 0; t < size; ++t) group[t].waits_for = Lane::NOTHING;
  return true;
}

static bool have_split(const Lane& lane, const Lane& next) {
  const bool first_waits = lane.waits_for == Lane::GROUP;
  const Lane &member = first_waits ? lane : next, &other = first_waits ? next : lane;
  if (member.waits_for != Lane::GROUP || (&next - core->lanes) % member.mask == 0) return false;
  return other.waits_for == Lane::DONE ||
         (other.waits_for == Lane::GROUP && other.site != member.site);
}

static std::string awaited_by(const Lane& lane) {
  char text[200];
  switch (lane.waits_for) {
    case Lane::WORD: return lane.explain(lane.data, text, sizeof text), text;
    case Lane::GROUP: return "the rest of their warp group";
    case Lane::COLLECTIVE: return "the rest of their warp";
    case Lane::BARRIER: return "the rest of the block";
    default: return "";
  }
}

void report_stall() {
  Core& c = *core;
  Lane *const end = c.lanes + c.threads, *stuck = nullptr;
  for (auto cause : {Lane::WORD, Lane::GROUP, Lane::COLLECTIVE})
    for (Lane* lane = c.lanes; lane < end && !stuck; ++lane)
      if (lane->waits_for == cause) stuck = lane;
  if (!stuck) return;
  // A group that has split is the cause of whatever else waits.
  for (Lane* lane = c.lanes; lane + 1 < end; ++lane)
    if (have_split(*lane, lane[1])) stuck = lane->waits_for == Lane::GROUP ? lane : lane + 1;
  // Static, since a fault does not return to free it.
  static thread_local std::string states;
  states.clear();
  for (Lane *first = c.lanes, *last; first < end; first = last + 1) {
    const std::string awaited = awaited_by(*first);
    for (last = first; last + 1 < end && awaited_by(last[1]) == awaited;) ++last;
    const bool one = first == last;
    states += first == c.lanes ? "" : "; ";
    states += (one ? "thread " : "threads ") + std::to_string(first - c.lanes);
    states += one ? "" : "-" + std::to_string(last - c.lanes);
    if (awaited.empty()) states += one ? " has exited" : " have exited";
    else states += (one ? " waits for " : " wait for ") + awaited;
  }
  self = stuck;
  if (stuck->waits_for == Lane::WORD)
    simt_fault(stuck->site, "deadlock", "deadlock: %s", states.c_str());
  simt_fault(stuck->site, "divergence", "an instruction is not reached by all its threads: %s",
             states.c_str());
}

}  // namespace simt

using namespace simt;

unsigned simt_thread() { return self - core->lanes; }
uint64_t simt_block_serial() { return core->serial; }

void simt_await(const unsigned* word, simt_explanation* explain, const void* subject,
                simt_site site) {
  self->word = word, self->mask = *word, self->explain = explain, self->data = (void*)subject;
  pause_lane(Lane::WORD, site);
}

void simt_yield() { pause_lane(Lane::NOTHING, {}); }

void simt_group_collective(simt_operation* operation, void* data, unsigned threads,
                           simt_site site) {
  self->operation = operation, self->data = data, self->mask = threads;
  pause_lane(Lane::GROUP, site);
}
