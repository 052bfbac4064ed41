// What the parts of the runtime share.
#pragma once
#define SIMT_RUNTIME
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "partial.h"

#define PER_THREAD __thread __attribute__((tls_model("initial-exec")))

namespace simt {

constexpr unsigned MAX_THREADS = 1024, MAX_LANES = 64, MAX_WARPS = 128, MAX_ENGINES = 256;
// More than a GPU thread may have. The odd size spreads the stacks over the cache's sets.
constexpr size_t STACK_BYTES = (576 << 10) + 832;
// Shared arrays lie far apart, so that an index past one does not land in the next.
constexpr size_t SHARED_WINDOW = 64 << 20, SHARED_GAP = 256 << 10;

// An access's stamp is its time, then its warp (8 bits), then its lane (7 bits). A warp has 8 lanes
// or more, so the highest numbers are free.
using Stamp = uint32_t;
constexpr Stamp TICK = 1 << 15, WHO = TICK - 1, WARP = 255 << 7, WHOLE_WARP = 127;
constexpr Stamp SEVERAL_WARPS = 255 << 7, ATOMICS = SEVERAL_WARPS | 1;
// These are later than any time, and belong to no warp.
constexpr Stamp UNWRITTEN = ~WHO | 254 << 7, IN_FLIGHT = UNWRITTEN | 1;

struct Copy {
  uint32_t at, bytes, group;
};
struct SharedAccess {
  uintptr_t site;
  uint32_t at, bytes;
  const char* counter;
};
struct Overwrite {
  uint32_t at;
  Stamp other;
  simt_site site;
  char old;
};
struct SharedArray {
  unsigned declaration;
  uint32_t begin, end;
};
struct Counter {
  const char* name;
  uint64_t count;
};

// What engines have done to a chunk of shared memory. Engine 0 stands for none.
using PackedEvent = uint32_t;
struct Cell {
  static constexpr unsigned READS = 6;
  PackedEvent write, reads[READS];
  uint8_t layout, set_aside;  // the latter has a bit for each half
};

struct Lane {
  void* stack_pointer;
  char* stack;
  simt_index index;
  unsigned number;  // within its warp
  Stamp who;
  enum State { NOTHING, COLLECTIVE, GROUP, WORD, BARRIER, DONE } waits_for;
  bool aligned;
  simt_operation* operation;
  void* data;
  uint64_t mask;  // a collective's lanes, a group's size, or the value that a word must leave
  const unsigned* word;
  simt_explanation* explain;
  simt_site site;
  uint32_t copy_group, register_fence;
  std::vector<Stamp> fences;
  std::vector<Copy> copies;
  std::vector<SharedAccess> trace;
};

struct Engine {
  char name[96];
  unsigned last_step;
  simt_site site;
  Lane* starter;
};

struct GlobalBuffer : simt_buffer {
  uint64_t* writers;  // for each word: block, written bytes and stamp
  std::atomic<bool> written;
};

struct Launch : simt_launch {
  GlobalBuffer* globals;
  std::atomic<uint64_t> next_block{0};
  std::atomic<bool> stopped{false}, fenced{false};
};

// One host thread, and the block that it is running.
struct Core {
  Launch* launch;
  uint64_t block, serial, ready;
  unsigned threads, warps, collective_size;
  Lane* warp;
  void *scheduler, *host;
  bool in_collective, clock_restarted, orders_global, has_paused;
  Stamp now, barrier_time, global_barrier_time, warp_time, warp_times[MAX_WARPS];
  char *stacks, *shared;
  Stamp *writer, *reader, *warp_reads;
  // Clocks and cells are kept only once the block has asked for a clock or an engine.
  unsigned clock_count;
  uint32_t *clocks, *marks, register_time;
  Cell* cells;
  std::vector<Engine> engines;
  size_t stack_count;
  std::vector<SharedArray> arrays;
  std::vector<Overwrite> overwrites;
  std::vector<Counter> counters;
  const char* fault_kind;
  char fault_message[2048];
  simt_site fault_site;
  Lane lanes[MAX_THREADS];
};

extern PER_THREAD Core* core;
extern PER_THREAD Lane* self;

inline bool operator!=(simt_site a, simt_site b) { return a.at != b.at || a.caller != b.caller; }

// A byte's one reader may stand for several warps. This is each one's last read of its chunk.
constexpr unsigned READING_WARPS = 32;
inline Stamp* last_read(unsigned warp, uint32_t at) {
  return core->warp_reads + (warp % READING_WARPS * SHARED_WINDOW + at) / SIMT_CHUNK;
}

inline bool is_in_array(uint32_t at, size_t bytes) {
  bool inside = false;
  for (SharedArray array : core->arrays) inside |= at >= array.begin && at + bytes <= array.end;
  return inside;
}

struct Name {
  char text[32];
};
Name name_of(Stamp stamp);

// Zero pages that cost nothing until they are touched.
void* reserve(size_t bytes, int protection = PROT_READ | PROT_WRITE);
void advance_clock();
void check_overwrites();
void count_traced_conflicts(Lane* warp, unsigned lanes);

// For a wait that the scheduler must come back to.
void pause_lane(Lane::State what, simt_site site);
// Runs the group collective that this thread is at, if all the others have reached it.
bool run_group_collective(Lane* member);
// A fault, unless every thread has exited or is at the block's barrier.
void report_stall();

void start_tracking();
void forget_times();
// These threads tell each other all that they know. `present` may pick some of them.
void share_clocks(unsigned first, unsigned count, void* const* present);
// Whether the clocks order the access before the caller's next.
bool is_known(Stamp stamp);
// One of the accesses to this byte that the stamp stands for and that is not known, or else 0.
Stamp unknown_access(Stamp stamp, uint32_t at);
void clear_cells(SharedArray array);
void check_cells(uint32_t at, size_t bytes, simt_mode mode, simt_site site);
void check_engines_are_idle();
void touch_registers(const void* address, size_t bytes, simt_mode mode, simt_site site);
void free_marks();

}  // namespace simt
