// Each GPU thread is a fiber. A warp runs until none of its lanes can, then the next does.
#include "fibers.h"

#include <dlfcn.h>

#include <string>

#include "../native/switch.h"

extern "C" {
__attribute__((visibility("default"))) PER_THREAD simt_position simt_here;
}

namespace simt {

PER_THREAD Fibers* fibers;
PER_THREAD Lane* self;

static uint64_t first_lanes(unsigned count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

static void blame(Lane* lane) {
  act_as((lane - fibers->lanes) / core->launch->warp_size), act_as_lane(lane->number);
}

// Hands the host thread to the warp's next ready lane, or else to the scheduler.
static inline void pass_on(void** save) {
  Fibers& f = *fibers;
  if (!f.ready) return simt_switch(save, f.scheduler);
  Lane* next = self = f.warp + __builtin_ctzll(f.ready);
  f.ready &= f.ready - 1;
  simt_here.thread = next->index, simt_here.lane = next->number, act_as_lane(next->number);
  simt_switch(save, next->stack_pointer);
}

static inline void wait(Lane::State what, simt_site site) {
  if (!core->overwrites.empty()) check_overwrites();
  self->waits_for = what, self->site = site;
  pass_on(&self->stack_pointer);
}

static void lane_body() {
  ((void (*)(const void*))core->launch->kernel)(core->launch->parameters);
  wait(Lane::DONE, {});
}

// Runs the collectives that all their lanes have reached, and returns those lanes.
static uint64_t run_collectives(Lane* warp, uint64_t waiting, uint64_t live) {
  uint64_t released = 0;
  while (waiting) {
    Lane& first = warp[__builtin_ctzll(waiting)];
    uint64_t group = 0;
    for (uint64_t rest = waiting; rest; rest &= rest - 1) {
      Lane& lane = warp[__builtin_ctzll(rest)];
      if (lane.operation == first.operation && lane.mask == first.mask &&
          !(first.aligned && lane.site != first.site))
        group |= 1ull << lane.number;
    }
    waiting &= ~group;
    if (group != (first.aligned ? first.mask : first.mask & live)) continue;
    void* data[MAX_LANES];
    for (unsigned l = 0; l < core->launch->warp_size; ++l)
      data[l] = group >> l & 1 ? warp[l].data : nullptr;
    self = &first, fibers->in_collective = true, act_as(acting_warp());
    first.operation(data);
    count_request(fibers->request.data(), fibers->request.size());
    fibers->in_collective = false, fibers->request.clear();
    released |= group;
  }
  return released;
}

static void run_warp(unsigned number) {
  Fibers& f = *fibers;
  const unsigned size = core->launch->warp_size, lanes = std::min(size, f.threads - number * size);
  Lane* warp = f.warp = f.lanes + number * size;
  for (act_as(number);; pass_on(&f.scheduler)) {
    uint64_t waiting = 0, live = 0, ready = 0;
    bool traced = false;
    for (unsigned l = 0; l < lanes; ++l) {
      ready |= uint64_t(warp[l].waits_for == Lane::NOTHING) << l;
      waiting |= uint64_t(warp[l].waits_for == Lane::COLLECTIVE) << l;
      live |= uint64_t(warp[l].waits_for != Lane::DONE) << l;
      traced |= !warp[l].trace.empty();
    }
    if (traced) count_traces(warp, lanes);
    if ((f.ready = ready | run_collectives(warp, waiting, live))) continue;
    if (!waiting) return;
    blame(self = warp + __builtin_ctzll(waiting));
    simt_fault(self->site, "divergence",
               "a warp-wide instruction is not reached by all the lanes it needs");
  }
}

static void run_block() {
  Core& c = *core;
  Lane *const first = fibers->lanes, *const end = first + fibers->threads;
  for (Lane* lane = first; lane < end; ++lane)
    lane->stack_pointer = new_fiber(lane->stack + STACK_BYTES, lane_body), lane->trace.clear();
  do {
    for (Lane* lane = first; lane < end; ++lane) lane->waits_for = Lane::NOTHING;
    for (unsigned warp = 0; warp < c.warps; ++warp) run_warp(warp);
    for (Lane* lane = first; lane < end; ++lane) {
      if (lane->waits_for == first->waits_for && !(lane->site != first->site)) continue;
      const bool other_waits = first->waits_for == Lane::DONE;
      blame(self = other_waits ? lane : first);
      simt_fault(self->site, "divergence", "divergent barrier: thread %td does not reach it",
                 other_waits ? 0 : lane - first);
    }
    order_block(0);
    if (fibers->orders_global) c.global_barrier_time = c.now;
  } while (first->waits_for != Lane::DONE && !c.launch->stopped);
}

void prepare_launch(Launch&) {}

void run_clusters() {
  const Launch& launch = *core->launch;
  Fibers& f = *(fibers = (Fibers*)(core->scheduler = core->scheduler ?: new Fibers()));
  f.threads = launch.block[0] * launch.block[1] * launch.block[2];
  f.in_collective = false, f.request.clear();
  if (f.stack_count < f.threads) {
    if (f.stacks) munmap(f.stacks, f.stack_count * STACK_BYTES);
    f.stacks = (char*)reserve(f.threads * STACK_BYTES), f.stack_count = f.threads;
  }
  for (unsigned t = 0; t < f.threads; ++t) {
    Lane& lane = f.lanes[t];
    lane.stack = f.stacks + t * STACK_BYTES;
    lane.index = unflatten(t, launch.block), lane.number = t % launch.warp_size;
  }
  simt_here.lanes = launch.warp_size;
  simt_here.block_size = {launch.block[0], launch.block[1], launch.block[2]};
  simt_here.grid_size = {launch.grid[0], launch.grid[1], launch.grid[2]};
  while (next_cluster()) simt_here.block = block_index(core->cluster, 0), run_block();
}

static inline void join(simt_operation* operation, void* data, uint64_t mask, bool aligned,
                        simt_site site) {
  self->operation = operation, self->mask = mask, self->aligned = aligned, self->data = data;
  wait(Lane::COLLECTIVE, site);
}

}  // namespace simt

using namespace simt;

const void* simt_open(const char* path, const char* symbol) {
  void* library = dlopen(path, RTLD_NOW);
  if (!library) fprintf(stderr, "%s\n", dlerror());
  return library ? dlsym(library, (std::string("simt_entry_") + symbol).c_str()) : nullptr;
}

void simt_barrier(simt_site site) { fibers->orders_global = true, wait(Lane::BARRIER, site); }
void simt_shared_barrier(simt_site site) {
  fibers->orders_global = false, wait(Lane::BARRIER, site);
}

void simt_collective(simt_operation* operation, void* data, uint64_t mask, simt_site site) {
  if (!(mask >> self->number & 1))
    simt_fault(site, "divergence", "the lane is not in its own mask");
  join(operation, data, mask, false, site);
}

void simt_aligned_collective(simt_operation* operation, void* data, simt_site site) {
  join(operation, data, first_lanes(core->launch->warp_size), true, site);
}
