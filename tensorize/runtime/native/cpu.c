/* A session's memory on the processor. */
#include "cpu.h"

#include <sys/mman.h>

enum { PIECE_BYTES = 1 << 12, LEAST_HUGE_BYTES = 1 << 22 };

/* Zeros that take memory only once they are written. */
int map_block(struct block *block, word bytes, int advice) {
  if (check_room(bytes)) return -1;
  bytes = GREATER(bytes, 1);
  char *start = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return fail_for_memory();
  if (advice != MADV_HUGEPAGE || bytes >= LEAST_HUGE_BYTES) madvise(start, bytes, advice);
  *block = (struct block){start, bytes};
  return 0;
}

void unmap_block(struct block block) {
  if (block.start) munmap(block.start, block.bytes);
}

static void carry_over(struct cpu_session *own, const struct layout *layout, char *state) {
  static const char zeros[PIECE_BYTES];
  const struct program *program = own->session.program;
  const struct layout *old = own->session.layout;
  for (word buffer = 0; old && buffer < program->buffers.count; buffer++) {
    if (program->buffers.at[buffer].region != STATE) continue;
    const char *from = own->state.start + old->starts[buffer];
    word kept = LESSER(old->bytes[buffer], layout->bytes[buffer]);
    for (word at = 0; at < kept; at += PIECE_BYTES) {
      word bytes = LESSER(PIECE_BYTES, kept - at);
      if (memcmp(from + at, zeros, bytes))
        memcpy(state + layout->starts[buffer] + at, from + at, bytes);
    }
  }
}

static int place(struct session *session, const struct layout *layout) {
  struct cpu_session *own = (struct cpu_session *)session;
  const struct program *program = session->program;
  struct block arena, state;
  if (map_block(&arena, layout->arena_bytes, MADV_HUGEPAGE)) return -1;
  if (!session->layout || session->layout->state_bytes != layout->state_bytes) {
    /* By small pages, so that a cache takes no more memory than is used of it. */
    if (map_block(&state, layout->state_bytes, MADV_NOHUGEPAGE)) return unmap_block(arena), -1;
    carry_over(own, layout, state.start);
    unmap_block(own->state), own->state = state;
  }
  unmap_block(own->arena), own->arena = arena;
  const char *regions[] = {[WEIGHTS] = own->weights, arena.start, own->state.start};
  for (word at = 0; at < program->slots.count; at++) {
    struct slot slot = program->slots.at[at];
    word region = program->buffers.at[slot.buffer].region;
    if (region != TENSOR)
      own->run.addresses[at] = (char *)regions[region] + layout->starts[slot.buffer] + slot.offset;
  }
  return 0;
}

int run_on_cpu(struct cpu_session *own, void *const *inputs, void *const *outputs) {
  struct session *session = &own->session;
  const struct program *program = session->program;
  for (word *slot = own->open_slots; slot < own->open_slots + own->open_count; slot++) {
    word at = program->slots.at[*slot].buffer, past = at - program->inputs.count;
    own->run.addresses[*slot] = past < 0 ? inputs[at] : past ? outputs[past - 1] : session->table;
  }
  return run_steps(&own->run, program->items.count);
}

static void drop(struct session *session) {
  struct cpu_session *own = (struct cpu_session *)session;
  unmap_block(own->arena), unmap_block(own->state), free_spares(&own->run.spares);
  free(own->run.addresses), free(own->run.times), free(own->open_slots);
}

static const struct device CPU = {sizeof(struct cpu_session), place, drop};

struct cpu_session *new_cpu_session(const struct program *program, const struct kernels *kernels,
                                    const void *weights, int threads) {
  struct cpu_session *own = (struct cpu_session *)new_session(program, &CPU);
  if (!own) return 0;
  own->weights = weights, own->open_slots = calloc(program->slots.count + 1, sizeof(word));
  own->run = (struct cpu_run){
      .program = program, .kernels = kernels, .table = own->session.table,
      .addresses = calloc(program->slots.count + 1, sizeof(void *)),
      .threads = LESSER(threads, MOST_THREADS)};
  if (!own->open_slots || !own->run.addresses)
    return free_session(&own->session), fail_for_memory(), NULL;
  for (word at = 0; at < program->slots.count; at++)
    if (program->buffers.at[program->slots.at[at].buffer].region == TENSOR)
      own->open_slots[own->open_count++] = at;
  return own;
}
