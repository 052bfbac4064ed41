// The scheduler for front ends whose kernels are compiled for the host, one thread at a time.
#pragma once
#include "../native/state.h"

namespace simt {

// More than a GPU thread may have. The odd size spreads the stacks over the cache's sets.
constexpr size_t STACK_BYTES = (576 << 10) + 832;

struct Access {
  uintptr_t site, address;
  uint32_t bytes;
  // Null for global memory.
  const char* counter;
};

struct Lane {
  void* stack_pointer;
  char* stack;
  simt_index index;
  unsigned number;  // within its warp
  enum State { NOTHING, COLLECTIVE, BARRIER, DONE } waits_for;
  bool aligned;
  simt_operation* operation;
  void* data;
  uint64_t mask;
  simt_site site;
  std::vector<Access> trace;
};

struct Fibers {
  void* scheduler;
  char* stacks;
  size_t stack_count;
  unsigned threads;
  uint64_t ready;
  bool in_collective, orders_global;
  Lane* warp;
  // What the collective under way has asked of global memory.
  std::vector<Range> request;
  Lane lanes[MAX_THREADS];
};

extern PER_THREAD Fibers* fibers;
extern PER_THREAD Lane* self;

void count_traces(Lane* warp, unsigned lanes);

}  // namespace simt
