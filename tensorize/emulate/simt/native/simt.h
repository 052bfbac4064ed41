/* The emulator's interface. It knows no vendor: a front end builds instructions on it. */
#ifndef SIMT_H
#define SIMT_H
#include <stddef.h>
#include <stdint.h>
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* ---- For the host ---- */

typedef struct {
  char* begin;
  size_t bytes;
  int writable;
  int argument; /* for messages; negative for the module's own variables */
} simt_buffer;

typedef struct {
  const void* kernel;
  /* As the kernel's signature lays them out. */
  const void* parameters;
  const simt_buffer* buffers; /* all the global memory that the kernel may touch */
  unsigned buffer_count, grid[3], block[3], cluster[3], warp_size, dynamic_shared_bytes;
  unsigned host_threads;
  /* Whether what a chip forgives, and its manual does not, is a fault. */
  unsigned is_strict;
  uint64_t block_limit; /* run only this many blocks; 0 runs all */
  uint64_t patience_ms; /* how long one block may take; 0 is for ever */
} simt_launch;

/* A place in the kernel's code: an instruction, and the call of the function that holds it.
   In place of an address, a front end may give the number of a line of the source. */
enum { SIMT_MOST_LINES = 1 << 24 };
typedef struct {
  const void *at, *caller;
} simt_site;

typedef struct {
  void* context;
  void (*count)(void* context, const char* name, uint64_t count);
  void (*fault)(void* context, const char* kind, const char* message, simt_site site);
} simt_listener;

/* Null if the file has no such kernel. */
const void* simt_open(const char* path, const char* symbol);
/* Returns 0, or 1 after a fault. One launch runs at a time. */
int simt_run(const simt_launch* launch, const simt_listener* listener);
/* The main function of a worker process: see worker.cc. */
int simt_serve(int argc, char** argv);

/* ---- For kernels whose threads are fibers ---- */

typedef struct {
  unsigned x, y, z;
} simt_index;
typedef struct {
  simt_index thread, block, block_size, grid_size;
  unsigned lane, lanes;
} simt_position;
#ifndef SIMT_RUNTIME
/* Constant for as long as one fiber can see. */
extern __thread const simt_position simt_here __attribute__((tls_model("initial-exec")));
#endif

void simt_barrier(simt_site site);
/* A barrier that orders no access to global memory. */
void simt_shared_barrier(simt_site site);

/* Runs once, with each lane's `data`, or null for a lane that takes no part. */
typedef void simt_operation(void* const* lanes);
/* Waits for the lanes in `mask` that have not exited, at any site. */
void simt_collective(simt_operation* operation, void* data, uint64_t mask, simt_site site);
/* Waits for every lane of the warp, all at this site. */
void simt_aligned_collective(simt_operation* operation, void* data, simt_site site);

/* `declaration` tells one array from another. */
void* simt_shared(unsigned declaration, size_t bytes, size_t alignment);
void* simt_dynamic_shared(size_t alignment);
int simt_is_shared(const void* address);

enum simt_mode { SIMT_READ, SIMT_WRITE, SIMT_ATOMIC };
/* Call before each access. Within a collective, it counts as made by the whole warp. */
void simt_access(const void* address, size_t bytes, size_t alignment, enum simt_mode mode,
                 simt_site site);

/* ---- For every front end ---- */

/* `name` must outlive the launch. */
void simt_count(const char* name, uint64_t count);
/* Ends the launch. */
__attribute__((noreturn, format(printf, 3, 4))) void simt_fault(simt_site site, const char* kind,
                                                                const char* format, ...);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
