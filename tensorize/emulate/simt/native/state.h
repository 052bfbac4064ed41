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

#include "simt.h"

#define PER_THREAD __thread __attribute__((tls_model("initial-exec")))

namespace simt {

constexpr unsigned MAX_THREADS = 1024, MAX_LANES = 64;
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

struct Lane {
  void* stack_pointer;
  char* stack;
  simt_index index;
  unsigned number;  // within its warp
  Stamp who;
  enum { COLLECTIVE, BARRIER, DONE } waits_for;
  bool aligned;
  simt_operation* operation;
  uint64_t mask;
  simt_site site;
  uint32_t copy_group;
  std::vector<Copy> copies;
  std::vector<SharedAccess> trace;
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
  uint64_t block, ready;
  Lane* warp;
  void *scheduler, *host;
  void* data[MAX_LANES];
  bool in_collective, clock_restarted, orders_global;
  Stamp now, barrier_time, global_barrier_time, warp_time;
  char *stacks, *shared;
  Stamp *writer, *reader;
  size_t stack_count;
  std::vector<SharedArray> arrays;
  std::vector<Overwrite> overwrites;
  std::vector<Counter> counters;
  const char* fault_kind;
  char fault_message[512];
  simt_site fault_site;
  Lane lanes[MAX_THREADS];
};

extern PER_THREAD Core* core;
extern PER_THREAD Lane* self;

// Zero pages that cost nothing until they are touched.
void* reserve(size_t bytes, int protection = PROT_READ | PROT_WRITE);
void advance_clock();
void check_overwrites();
void count_traced_conflicts(Lane* warp, unsigned lanes);

}  // namespace simt
