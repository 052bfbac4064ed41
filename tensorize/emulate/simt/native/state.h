// What the parts of the runtime share with each other, and with the scheduler of a front end.
#pragma once
#define SIMT_RUNTIME
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <vector>

#include "simt.h"

#define ALWAYS_INLINE __attribute__((always_inline)) inline
#define PER_THREAD __thread __attribute__((tls_model("initial-exec")))

namespace simt {

constexpr unsigned MAX_THREADS = 1024, MAX_LANES = 64, MAX_WARPS = 252, MAX_BLOCKS = 16;
constexpr unsigned MAX_ENGINES = 4096;
// The shared memory of a cluster's blocks lies side by side.
constexpr size_t SHARED_WINDOW = 64 << 20, BLOCK_WINDOW = 256 << 10, CHUNK = 16;

// An access's stamp is its time, then its warp (8 bits), then its lane (7 bits).
using Stamp = uint32_t;
constexpr Stamp TICK = 1 << 15, WHO = TICK - 1, WARP = 255 << 7, LANE = 127;
// In place of a lane: the warp as one, or some of its lanes, each for itself.
constexpr Stamp WHOLE_WARP = 126, SEVERAL_LANES = 127, SEVERAL_WARPS = 255 << 7;
// These are later than any time, and belong to no warp.
constexpr Stamp UNWRITTEN = ~WHO | 254 << 7, IN_FLIGHT = UNWRITTEN | 1;
// What is earlier than this is known to all.
constexpr Stamp START = 2 * TICK;

// Atomic, volatile, acquiring and releasing accesses are strong: they do not race with each other.
enum Mode { READ = SIMT_READ, WRITE = SIMT_WRITE, ATOMIC = SIMT_ATOMIC, STRONG_READ, STRONG_WRITE };
inline bool reads(Mode mode) { return mode != WRITE && mode != STRONG_WRITE; }
inline bool writes(Mode mode) { return mode != READ && mode != STRONG_READ; }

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

// An engine works beside the threads. Its work completes in steps, which count from 1.
struct Event {
  unsigned engine, step;
};
struct Engine {
  char name[96];
  unsigned last_step;
  simt_site site;
  Stamp starter;
};

// What engines have done to a chunk of memory. Engine 0 stands for none.
using PackedEvent = uint32_t;
struct Cell {
  static constexpr unsigned READS = 6;
  PackedEvent write, reads[READS];
  uint8_t layout, set_aside;  // the latter has a bit for each half
};
inline PackedEvent packed(Event event) { return event.step * MAX_ENGINES + event.engine; }

// A warp's last accesses to a chunk of shared memory: by lanes on their own, and as a whole.
struct Visit {
  Stamp by_lanes, as_whole;
  uint32_t lanes;
};

// What some threads know to have happened: see ordering.cc.
class Clock {
 public:
  void merge(const Clock& other);
  void add(Event event);
  bool holds(Event event) const;
  bool knows(Stamp stamp, bool as_fenced = false) const;
  uint32_t* times();

 private:
  std::vector<uint32_t> entries;
  unsigned epoch = 0;
};
struct Knowledge {
  uint32_t lanes;
  Clock clock;
};

struct GlobalBuffer : simt_buffer {
  // For each word, its last write and one of its last reads: block, bytes and stamp.
  uint64_t *writers, *readers;
  std::atomic<bool> written;
};

struct Core;
struct Launch : simt_launch {
  std::deque<GlobalBuffer> globals;
  std::atomic<uint64_t> next_block{0};
  std::atomic<bool> stopped{false};
  std::atomic<unsigned> running{0};
  std::mutex growing;
  std::vector<Core*> cores;

  void add_buffer(simt_buffer buffer);
};

// One host thread, and the cluster of blocks that it is running. Most clusters have one block.
struct Core {
  Launch* launch;
  pthread_t thread;
  char* stack;
  void *host, *scheduler;
  uint64_t cluster, block_numbers[MAX_BLOCKS];
  unsigned blocks, block_warps, warps, epoch;

  // Who is acting: these lanes of so many warps in a row.
  Stamp who, barrier_time, global_barrier_time, warp_time;
  uint32_t lanes;
  unsigned acting_warps;

  Stamp now, block_times[MAX_BLOCKS], warp_times[MAX_WARPS];
  // Whether a thread has touched another block's shared memory, or learnt of another cluster.
  bool has_remote, has_acquired;
  char* shared;
  Stamp *writer, *reader, *strong_writer, *strong_reader;
  std::vector<SharedArray> arrays;
  std::vector<Overwrite> overwrites;
  GlobalBuffer* last_buffer;

  // These are kept only once the cluster orders accesses with more than whole barriers.
  bool is_tracking;
  std::vector<Knowledge> knowledge[MAX_WARPS];
  std::vector<Engine> engines;
  Cell* cells;
  Visit* visits;

  std::vector<Counter> counters;
  uint64_t requests, requested_bytes, sectors;
  const char* fault_kind;
  char fault_message[2048];
  simt_site fault_site;
};

extern PER_THREAD Core* core;

inline bool operator!=(simt_site a, simt_site b) { return a.at != b.at || a.caller != b.caller; }

// ---- A front end's scheduler ----

void prepare_launch(Launch& launch);
// Runs clusters on this core, for as long as `next_cluster` has any.
void run_clusters();

// ---- launch.cc ----

// Zero pages that cost nothing until they are touched.
void* reserve(size_t bytes, int protection = PROT_READ | PROT_WRITE);
simt_index unflatten(uint64_t flat, const unsigned* size);
// Takes a cluster that nobody has started, if there is one.
bool claim_cluster(uint64_t& number);
// The same, and clears the core for it.
bool next_cluster();
simt_index block_index(uint64_t cluster, unsigned rank);
// For a block that waits for one that has not started.
void add_core(Launch& launch);

// ---- memory.cc ----

inline unsigned acting_warp() { return core->who >> 7; }
inline unsigned acting_block() { return acting_warp() / core->block_warps; }
inline void act_as_lane(unsigned lane) {
  core->who = core->who & WARP | lane, core->lanes = 1u << lane % 32;
}
// These lanes of the warp act, and no one of them in particular.
inline void act_as(unsigned warp, uint32_t lanes = ~0u, unsigned warps = 1) {
  Core& c = *core;
  c.who = warp << 7 | (lanes & lanes - 1 ? WHOLE_WARP : __builtin_ctz(lanes));
  c.lanes = lanes, c.acting_warps = warps, c.warp_time = c.warp_times[warp];
  c.barrier_time = c.has_remote ? START : c.block_times[c.blocks > 1 ? acting_block() : 0];
}

struct Name {
  char text[48];
};
Name name_of(Stamp stamp);
const char* verb_of(Mode mode);

inline bool is_in_array(uint32_t at, size_t bytes) {
  bool inside = false;
  for (SharedArray array : core->arrays) inside |= at >= array.begin && at + bytes <= array.end;
  return inside;
}
inline Visit* visits_of(uint32_t at) { return core->visits + at / CHUNK * core->warps; }
void add_array(SharedArray array);
// From the start of its array.
unsigned shared_offset(uint32_t at);
void check_alignment(uint64_t address, size_t alignment, Mode mode, simt_site site);
// Call these before each access. `value` is what is about to be written, if that is known.
void access_shared(uint32_t at, size_t bytes, Mode mode, simt_site site);
void access_global(const char* address, size_t bytes, Mode mode, simt_site site,
                   const void* value = nullptr);
void advance_clock();
// Call it after writes to shared memory.
void check_overwrites();

// ---- requests.cc ----

struct Range {
  uintptr_t begin, end;
};
// What one instruction of a warp asks of global memory. It may reorder the ranges.
void count_request(Range* ranges, size_t count);
// The passes beyond the first that simultaneous accesses to shared memory take.
unsigned extra_passes(const uint32_t* offsets, unsigned count, unsigned bytes);
// The same for a warp's instruction, which is served 128 bytes at a time. `offsets` is by lane.
void count_conflicts(const char* counter, const uint32_t* offsets, uint64_t lanes, unsigned bytes);

// ---- ordering.cc. These speak of the lanes that are acting ----

void start_tracking();
// They tell each other all that they have done and know.
void order_lanes(bool is_whole_warp);
// Likewise all the threads of a block.
void order_block(unsigned block);
void release(Clock& into);
void acquire(const Clock& from);
// Whether the access is ordered before their next.
bool is_known(Stamp stamp);
// One of the accesses to this byte that the stamp stands for and that is not known, or else 0.
Stamp unknown_access(Stamp stamp, uint32_t at);
// Lets engines see the writes to shared memory that they have made, or know of.
void fence_engines();
bool is_fenced(Stamp write);
// `name` stands for a piece of the engine's work in messages.
__attribute__((format(printf, 1, 2))) unsigned new_engine(const char* name, ...);
void start_work(Event end, simt_site site);
// They learn that the step is complete, and all before it.
void observe(Event event);
bool has_observed(Event event);
void check_engines_are_idle();

// ---- engines.cc ----

bool is_over(PackedEvent event);
const char* engine_name(PackedEvent event);
void add_read(Cell& cell, PackedEvent event, simt_site site);
void clear_cells(SharedArray array);
void check_cells(uint32_t at, size_t bytes, Mode mode, simt_site site);
// Starts an access to these chunks of shared memory, which lasts until `end`. A write labels them
// with `layout`, from 0 to 7. A read returns a bit for each label that it meets.
unsigned engine_access(const uint32_t* chunks, size_t count, Mode mode, Event end, unsigned layout,
                       simt_site site);
// A write that has passed `access_shared` turns out to last until `end`.
void defer_write(uint32_t at, size_t bytes, Event end, simt_site site);
// Sets 8 bytes of shared memory aside, so that no access may touch them, or gives them back.
void set_aside(uint32_t at, bool is_set_aside);

}  // namespace simt
