// Shares a launch's blocks among host threads, and gathers what they count and find.
#include <cstdarg>

#include "state.h"
#include "switch.h"

namespace simt {

// More blocks than this never run at once on a chip either.
constexpr unsigned MAX_CORES = 1024;
constexpr size_t SCHEDULER_STACK = 8 << 20;

PER_THREAD Core* core;

void* reserve(size_t bytes, int protection) {
  void* pages =
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) perror("cannot reserve memory"), _Exit(1);
  madvise(pages, bytes, MADV_NOHUGEPAGE);
  return pages;
}

static uint64_t volume(const unsigned* size) { return uint64_t(size[0]) * size[1] * size[2]; }

simt_index unflatten(uint64_t flat, const unsigned* size) {
  return {unsigned(flat % size[0]), unsigned(flat / size[0] % size[1]),
          unsigned(flat / size[0] / size[1])};
}

simt_index block_index(uint64_t cluster, unsigned rank) {
  const unsigned *grid = core->launch->grid, *size = core->launch->cluster;
  const unsigned clusters[] = {grid[0] / size[0], grid[1] / size[1], grid[2] / size[2]};
  const simt_index outer = unflatten(cluster, clusters), inner = unflatten(rank, size);
  return {outer.x * size[0] + inner.x, outer.y * size[1] + inner.y, outer.z * size[2] + inner.z};
}

bool claim_cluster(uint64_t& number) {
  Launch& launch = *core->launch;
  return !launch.stopped && (number = launch.next_block++) < launch.block_limit;
}

bool next_cluster() {
  Core& c = *core;
  if (!claim_cluster(c.cluster)) return false;
  for (unsigned rank = 0; rank < c.blocks; ++rank) {
    const auto [x, y, z] = block_index(c.cluster, rank);
    c.block_numbers[rank] = (uint64_t(z) * c.launch->grid[1] + y) * c.launch->grid[0] + x;
  }
  c.arrays.clear(), c.overwrites.clear();
  c.now = c.global_barrier_time = START, c.epoch = 0;
  std::fill_n(c.block_times, c.blocks, START), std::fill_n(c.warp_times, c.warps, 0);
  c.is_tracking = c.has_remote = c.has_acquired = false;
  return act_as(0), true;
}

static void scheduler_body() {
  run_clusters();
  void* finished;
  simt_switch(&finished, core->host);
}

// The scheduler has a stack of its own, so that a fault can leave from anywhere.
static void* run_core(void* own) {
  core = (Core*)own;
  simt_switch(&core->host, new_fiber(core->stack + SCHEDULER_STACK, scheduler_body));
  --core->launch->running;
  return nullptr;
}

static Core* prepare_core(Launch& launch) {
  static std::vector<Core*> made;
  if (launch.cores.size() == made.size()) {
    Core* c = made.emplace_back(new Core());
    c->stack = (char*)reserve(SCHEDULER_STACK), c->shared = (char*)reserve(SHARED_WINDOW);
    for (Stamp** stamps : {&c->writer, &c->reader, &c->strong_writer, &c->strong_reader})
      *stamps = (Stamp*)reserve(SHARED_WINDOW * sizeof(Stamp));
  }
  Core* c = made[launch.cores.size()];
  c->launch = &launch, c->fault_kind = nullptr, c->last_buffer = nullptr, c->counters.clear();
  c->requests = c->requested_bytes = c->sectors = 0;
  c->blocks = volume(launch.cluster);
  c->block_warps = (volume(launch.block) + launch.warp_size - 1) / launch.warp_size;
  c->warps = c->blocks * c->block_warps;
  return ++launch.running, c;
}

void add_core(Launch& launch) {
  const std::lock_guard<std::mutex> held(launch.growing);
  if (launch.next_block >= launch.block_limit || launch.cores.size() == MAX_CORES) return;
  Core* c = prepare_core(launch);
  if (pthread_create(&c->thread, nullptr, run_core, c)) --launch.running;
  else launch.cores.push_back(c);
}

static size_t shadow_words(const simt_buffer& buffer) { return buffer.bytes / 4 + 2; }

void Launch::add_buffer(simt_buffer buffer) {
  GlobalBuffer& added = globals.emplace_back();
  static_cast<simt_buffer&>(added) = buffer, added.written = false;
  added.writers = buffer.writable ? (uint64_t*)reserve(16 * shadow_words(buffer)) : nullptr;
  added.readers = added.writers + shadow_words(buffer);
}

static void run_cores(Launch& launch) {
  Core* first = launch.cores.emplace_back(prepare_core(launch));
  for (unsigned i = 1; i < std::min<uint64_t>(launch.host_threads, launch.block_limit); ++i)
    add_core(launch);
  run_core(first);
  for (size_t i = 1;; ++i) {
    std::unique_lock<std::mutex> held(launch.growing);
    if (i == launch.cores.size()) return;
    const pthread_t thread = launch.cores[i]->thread;
    held.unlock(), pthread_join(thread, nullptr);
  }
}

}  // namespace simt

int simt_run(const simt_launch* request, const simt_listener* listener) {
  using namespace simt;
  Launch launch{*request};
  for (unsigned i = 0; i < launch.buffer_count; ++i) launch.add_buffer(launch.buffers[i]);
  // From here on, these count clusters.
  const uint64_t size = volume(launch.cluster), all = volume(launch.grid) / size;
  launch.block_limit = std::min(all, (launch.block_limit + size - 1) / size ?: all);
  prepare_launch(launch), run_cores(launch);
  for (GlobalBuffer& buffer : launch.globals)
    if (buffer.writers) munmap(buffer.writers, 16 * shadow_words(buffer));

  Core* faulty = nullptr;
  for (Core* c : launch.cores) {
    c->counters.insert(c->counters.end(), {{"memory:requests", c->requests},
                                           {"memory:bytes", c->requested_bytes},
                                           {"memory:sectors", c->sectors}});
    for (Counter counter : c->counters)
      listener->count(listener->context, counter.name, counter.count);
    if (c->fault_kind && (!faulty || c->cluster < faulty->cluster)) faulty = c;
  }
  if (faulty)
    listener->fault(listener->context, faulty->fault_kind, faulty->fault_message,
                    faulty->fault_site);
  return faulty != nullptr;
}

void simt_count(const char* name, uint64_t count) {
  for (simt::Counter& counter : simt::core->counters)
    if (counter.name == name) return void(counter.count += count);
  simt::core->counters.push_back({name, count});
}

void simt_fault(simt_site site, const char* kind, const char* format, ...) {
  using namespace simt;
  Core& c = *core;
  char what[sizeof c.fault_message - 64];
  va_list values;
  va_start(values, format);
  vsnprintf(what, sizeof what, format, values);
  va_end(values);
  const unsigned lane = (c.who & LANE) < WHOLE_WARP ? c.who & LANE : __builtin_ctz(c.lanes);
  snprintf(c.fault_message, sizeof c.fault_message, "%s (block %llu, thread %u)", what,
           (unsigned long long)c.block_numbers[acting_block()],
           acting_warp() % c.block_warps * c.launch->warp_size + lane);
  c.fault_kind = kind, c.fault_site = site, c.launch->stopped = true;
  void* abandoned;
  simt_switch(&abandoned, c.host);
  __builtin_unreachable();
}
