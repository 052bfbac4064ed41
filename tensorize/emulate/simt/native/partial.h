/* The runtime's interface for kernels whose warps have different roles: barriers for some of a
   block's threads, and engines that work beside the threads. It knows no vendor.

   Where these speak of the caller, that is all the threads of a collective, or else one thread. */
#ifndef SIMT_PARTIAL_H
#define SIMT_PARTIAL_H
#include "simt.h"
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* The thread's number in its block; in a collective, the first thread's. */
unsigned simt_thread(void);
/* No two blocks that this process runs have the same. */
uint64_t simt_block_serial(void);
/* Whether this is the address of an argument that was passed by value. */
int simt_is_argument(const void* address);
/* From the start of its shared array. */
unsigned simt_shared_offset(const void* address);
/* The place in a shared array whose address is `low` modulo `period`, or null. */
char* simt_shared_modulo(uint32_t low, uint32_t period);

/* ---- Waiting ---- */

/* Writes what a thread waits for, as in "waits for TEXT". */
typedef void simt_explanation(const void* subject, char* text, size_t size);
/* Waits until the word changes. If no thread can go on, that is a deadlock. */
void simt_await(const unsigned* word, simt_explanation* explain, const void* subject,
                simt_site site);
/* Lets the warp's other lanes catch up. */
void simt_yield(void);
/* Waits for an aligned run of `threads`, all at this site. It orders none of their accesses. */
void simt_group_collective(simt_operation* operation, void* data, unsigned threads, simt_site site);

/* ---- Ordering ---- */

/* Holds what some threads knew to have happened. It lasts as long as the block. */
typedef unsigned simt_clock;
simt_clock simt_new_clock(void);
/* Adds what the caller has done and knows. A collective must be of one warp. */
void simt_release(simt_clock into);
void simt_acquire(simt_clock from);
void simt_merge_clock(simt_clock into, simt_clock from);
void simt_clear_clock(simt_clock clock);

/* ---- Engines ---- */

/* An engine's work completes in steps, which count from 1. */
typedef struct {
  unsigned engine, step;
} simt_event;
/* `name` is copied. It stands for a piece of the engine's work in messages. */
unsigned simt_new_engine(const char* name);
/* The caller learns that the step is complete, and all before it. */
void simt_observe(simt_event event);
int simt_has_observed(simt_event event);
int simt_clock_holds(simt_clock clock, simt_event event);

enum { SIMT_CHUNK = 16 };
/* The caller starts an access to these chunks of shared memory, which lasts until `end`. A write
   labels them with `layout`, from 0 to 7. A read returns a bit for each label that it meets. */
unsigned simt_engine_access(const uint32_t* chunks, size_t count, enum simt_mode mode,
                            simt_event end, unsigned layout, simt_site site);
/* Lets engines see what this thread has written to shared memory. */
void simt_engine_fence(void);

/* Sets 8 bytes of shared memory aside, so that no access may touch them, or gives them back. */
void simt_set_aside(const void* address, int is_set_aside, simt_site site);
/* Whether the last write to this byte of shared memory is known to the caller. */
int simt_has_seen_write(const void* address);

/* Registers are words of a thread's local variables. This thread's may now go to an engine. */
void simt_fence_registers(void);
/* An engine that writes a register forbids every access, and one that reads it forbids writes. */
void simt_lend_register(const void* address, enum simt_mode mode, simt_site site);
void simt_return_register(const void* address);
int simt_is_register(const void* address);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
