// Each GPU thread is a fiber. A warp runs until none of its lanes can, then the next does.
#include <pthread.h>

#include <cstdarg>

#include "state.h"
#include "switch.h"

extern "C" {
__attribute__((visibility("default"))) PER_THREAD simt_position simt_here;
}

namespace simt {

PER_THREAD Core* core;
PER_THREAD Lane* self;

void* reserve(size_t bytes, int protection) {
  void* pages =
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) perror("cannot reserve memory"), _Exit(1);
  madvise(pages, bytes, MADV_NOHUGEPAGE);
  return pages;
}

static uint64_t first_lanes(unsigned count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }
static simt_index unflatten(uint64_t flat, const unsigned* size) {
  return {unsigned(flat % size[0]), unsigned(flat / size[0] % size[1]),
          unsigned(flat / size[0] / size[1])};
}

// Hands the host thread to the warp's next ready lane, or else to the scheduler.
static inline void pass_on(void** save) {
  Core& c = *core;
  if (!c.ready) return simt_switch(save, c.scheduler);
  Lane* next = self = c.warp + __builtin_ctzll(c.ready);
  c.ready &= c.ready - 1;
  simt_here.thread = next->index, simt_here.lane = next->number;
  simt_switch(save, next->stack_pointer);
}

static inline void wait(Lane::State what, simt_site site) {
  if (!core->overwrites.empty()) check_overwrites();
  self->waits_for = what, self->site = site;
  pass_on(&self->stack_pointer);
}

void pause_lane(Lane::State what, simt_site site) { core->has_paused = true, wait(what, site); }

static void lane_body() {
  core->launch->entry(core->launch->arguments);
  wait(Lane::DONE, {});
}

static void order_warp(void* const* lanes) {
  Core& c = *core;
  const unsigned first = c.warp - c.lanes, size = c.launch->warp_size;
  advance_clock(), c.warp_time = c.warp_times[first / size] = c.now;
  if (c.clock_count) share_clocks(first, size, lanes);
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
    self = &first, core->in_collective = true, core->collective_size = core->launch->warp_size;
    first.operation(data);
    core->in_collective = false;
    released |= group;
  }
  return released;
}

// Returns whether any lane ran.
static bool run_warp(unsigned number) {
  Core& c = *core;
  const unsigned size = c.launch->warp_size, lanes = std::min(size, c.threads - number * size);
  Lane* warp = c.warp = c.lanes + number * size;
  c.warp_time = c.warp_times[number];
  for (bool ran = false;; ran = true) {
    uint64_t waiting = 0, live = 0, ready = 0;
    bool traced = false;
    for (unsigned l = 0; l < lanes; ++l) {
      const bool woken = warp[l].waits_for == Lane::WORD && *warp[l].word != warp[l].mask;
      ready |= uint64_t(woken || warp[l].waits_for == Lane::NOTHING) << l;
      waiting |= uint64_t(warp[l].waits_for == Lane::COLLECTIVE) << l;
      live |= uint64_t(warp[l].waits_for != Lane::DONE) << l;
      traced |= !warp[l].trace.empty();
    }
    if (traced) count_traced_conflicts(warp, lanes);
    c.ready = ready | run_collectives(warp, waiting, live);
    if (c.ready) {
      pass_on(&c.scheduler);
      continue;
    }
    if (!waiting || c.has_paused) return run_group_collective(warp) || ran;
    self = warp + __builtin_ctzll(waiting);
    simt_fault(self->site, "divergence",
               "a warp-wide instruction is not reached by all the lanes it needs");
  }
}

static void run_to_barrier() {
  Core& c = *core;
  for (unsigned t = 0; t < c.threads; ++t) c.lanes[t].waits_for = Lane::NOTHING;
  bool ran;
  do {
    ran = false;
    for (unsigned warp = 0; warp < c.warps; ++warp) ran |= run_warp(warp);
  } while (ran && c.has_paused);
  if (c.has_paused) report_stall();
}

static void run_block() {
  static std::atomic<uint64_t> serials;
  Core& c = *core;
  const unsigned threads = c.threads;
  c.serial = ++serials, c.clock_count = 0;
  c.arrays.clear(), c.overwrites.clear();
  std::fill_n(c.warp_times, c.warps, 0);
  c.now = c.barrier_time = c.global_barrier_time = 2 * TICK;
  c.clock_restarted = c.in_collective = c.has_paused = false;
  for (Lane* lane = c.lanes; lane < c.lanes + threads; ++lane) {
    lane->stack_pointer = new_fiber(lane->stack + STACK_BYTES, lane_body);
    lane->copy_group = lane->register_fence = 0;
    lane->copies.clear(), lane->trace.clear(), lane->fences.clear();
  }
  do {
    run_to_barrier();
    for (Lane* lane = c.lanes; lane < c.lanes + threads; ++lane) {
      if (lane->waits_for == c.lanes->waits_for && !(lane->site != c.lanes->site)) continue;
      bool other_waits = c.lanes->waits_for == Lane::DONE;
      self = other_waits ? lane : c.lanes;
      simt_fault(self->site, "divergence", "divergent barrier: thread %td does not reach it",
                 other_waits ? 0 : lane - c.lanes);
    }
    advance_clock(), c.barrier_time = c.now;
    if (c.orders_global) c.global_barrier_time = c.now;
    if (c.clock_count) share_clocks(0, threads, nullptr);
  } while (c.lanes->waits_for != Lane::DONE && !c.launch->stopped);
  if (c.clock_count && !c.launch->stopped) check_engines_are_idle();
}

static void scheduler_body() {
  Core& c = *core;
  Launch& launch = *c.launch;
  c.threads = launch.block[0] * launch.block[1] * launch.block[2];
  c.warps = (c.threads + launch.warp_size - 1) / launch.warp_size;
  for (unsigned t = 0; t < c.threads; ++t) {
    Lane& lane = c.lanes[t];
    lane.stack = c.stacks + (t + 1) * STACK_BYTES;
    lane.index = unflatten(t, launch.block);
    lane.number = t % launch.warp_size;
    lane.who = t / launch.warp_size << 7 | lane.number;
  }
  simt_here.lanes = launch.warp_size;
  simt_here.block_size = {launch.block[0], launch.block[1], launch.block[2]};
  simt_here.grid_size = {launch.grid[0], launch.grid[1], launch.grid[2]};
  while (!launch.stopped && (c.block = launch.next_block++) < launch.block_limit) {
    simt_here.block = unflatten(c.block, launch.grid);
    run_block();
  }
  simt_switch(&c.scheduler, c.host);
}

// The scheduler is a fiber too, so that a fault can leave from anywhere.
static void* run_core(void* own) {
  core = (Core*)own;
  simt_switch(&core->host, new_fiber(core->stacks + STACK_BYTES, scheduler_body));
  free_marks();
  return nullptr;
}

static Core* prepare_core(unsigned number, Launch& launch) {
  static std::vector<Core*> cores;
  if (number == cores.size()) {
    Core* c = cores.emplace_back(new Core());
    c->shared = (char*)reserve(SHARED_WINDOW);
    c->writer = (Stamp*)reserve(SHARED_WINDOW * sizeof(Stamp));
    c->reader = (Stamp*)reserve(SHARED_WINDOW * sizeof(Stamp));
    c->warp_reads = (Stamp*)reserve(READING_WARPS * SHARED_WINDOW / SIMT_CHUNK * sizeof(Stamp));
  }
  Core* c = cores[number];
  size_t stacks = launch.block[0] * launch.block[1] * launch.block[2] + 1;
  if (c->stack_count < stacks) {
    if (c->stacks) munmap(c->stacks, c->stack_count * STACK_BYTES);
    c->stacks = (char*)reserve(stacks * STACK_BYTES), c->stack_count = stacks;
  }
  c->launch = &launch, c->fault_kind = nullptr, c->counters.clear();
  return c;
}

static inline void join(simt_operation* operation, void* data, uint64_t mask, bool aligned,
                        simt_site site) {
  self->operation = operation, self->mask = mask, self->aligned = aligned, self->data = data;
  wait(Lane::COLLECTIVE, site);
}

}  // namespace simt

using namespace simt;

int simt_run(const simt_launch* request, const simt_listener* listener) {
  std::vector<GlobalBuffer> globals(request->buffer_count);
  auto shadow_bytes = [](const simt_buffer& buffer) { return (buffer.bytes / 4 + 2) * 8; };
  for (unsigned i = 0; i < globals.size(); ++i) {
    static_cast<simt_buffer&>(globals[i]) = request->buffers[i];
    if (globals[i].writable) globals[i].writers = (uint64_t*)reserve(shadow_bytes(globals[i]));
  }
  Launch launch{*request, globals.data()};
  uint64_t blocks = uint64_t(launch.grid[0]) * launch.grid[1] * launch.grid[2];
  launch.block_limit = launch.block_limit ? std::min(blocks, launch.block_limit) : blocks;

  std::vector<Core*> cores{prepare_core(0, launch)};
  std::vector<pthread_t> helpers;
  while (cores.size() < std::min<uint64_t>(launch.host_threads, launch.block_limit)) {
    pthread_t helper;
    Core* c = prepare_core(cores.size(), launch);
    if (pthread_create(&helper, nullptr, run_core, c)) break;
    cores.push_back(c), helpers.push_back(helper);
  }
  run_core(cores[0]);
  for (pthread_t helper : helpers) pthread_join(helper, nullptr);
  for (GlobalBuffer& buffer : globals)
    if (buffer.writers) munmap(buffer.writers, shadow_bytes(buffer));

  Core* faulty = nullptr;
  for (Core* c : cores) {
    for (Counter counter : c->counters)
      listener->count(listener->context, counter.name, counter.count);
    if (c->fault_kind && (!faulty || c->block < faulty->block)) faulty = c;
  }
  if (faulty)
    listener->fault(listener->context, faulty->fault_kind, faulty->fault_message,
                    faulty->fault_site);
  return faulty != nullptr;
}

void simt_barrier(simt_site site) { core->orders_global = true, wait(Lane::BARRIER, site); }
void simt_shared_barrier(simt_site site) { core->orders_global = false, wait(Lane::BARRIER, site); }

void simt_warp_barrier(uint64_t mask, simt_site site) {
  simt_collective(order_warp, self, mask, site);
}

void simt_device_fence() { core->launch->fenced = true; }

void simt_collective(simt_operation* operation, void* data, uint64_t mask, simt_site site) {
  if (!(mask >> self->number & 1))
    simt_fault(site, "divergence", "the lane is not in its own mask");
  join(operation, data, mask, false, site);
}

void simt_aligned_collective(simt_operation* operation, void* data, simt_site site) {
  join(operation, data, first_lanes(core->launch->warp_size), true, site);
}

void simt_count(const char* name, uint64_t count) {
  for (Counter& counter : core->counters)
    if (counter.name == name) return void(counter.count += count);
  core->counters.push_back({name, count});
}

void simt_fault(simt_site site, const char* kind, const char* format, ...) {
  Core& c = *core;
  char what[sizeof c.fault_message - 64];
  va_list values;
  va_start(values, format);
  vsnprintf(what, sizeof what, format, values);
  va_end(values);
  snprintf(c.fault_message, sizeof c.fault_message, "%s (block %llu, thread %td)", what,
           (unsigned long long)c.block, self - c.lanes);
  c.fault_kind = kind, c.fault_site = site, c.launch->stopped = true;
  void* abandoned;
  simt_switch(&abandoned, c.host);
  __builtin_unreachable();
}
