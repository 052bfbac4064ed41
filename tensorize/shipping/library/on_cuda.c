/* An export on an NVIDIA GPU. Each run of launches is captured once, and replayed as a graph. */
#include "driver.h"

/* Kernels load 16 bytes at a time. The others are the driver's numbers. */
enum { ARGUMENT_ALIGNMENT = 16, MAP_BYTES = 128, THREAD_LOCAL_CAPTURE = 1, PROMOTE_128_BYTES = 2 };

struct cuda_session {
  struct session session;
  struct walker walker;
  const struct loaded *loaded;
  struct gpu *gpu;
  /* The arena is followed by a place for each tensor. */
  address arena, state;
  /* By buffer: its own place, and where this run has it. */
  address *places, *addresses;
  /* By their first step. They hold the tensors' own places. */
  handle *graphs;
  int is_in_own_places;
  /* The table of sizes as the GPU has it. */
  int32_t *sent;
};

static struct cuda_session *of_walker(struct walker *walker) {
  return (struct cuda_session *)((char *)walker - offsetof(struct cuda_session, walker));
}

static word table_bytes(const struct program *program) {
  return (2 * program->symbols.count + STOP_WORDS) * sizeof(int32_t);
}

static word room_for(const struct program *program, const struct layout *layout, word buffer) {
  word bytes = buffer == program->inputs.count ? table_bytes(program) : layout->bytes[buffer];
  return bytes / LINE * LINE + LINE;
}

static void forget_graphs(struct cuda_session *own) {
  for (word at = 0; own->graphs && at < own->session.program->steps.count; at++)
    if (own->graphs[at]) own->gpu->cuGraphExecDestroy(own->graphs[at]), own->graphs[at] = 0;
}

static int new_state(struct cuda_session *own, const struct layout *layout, address *state) {
  const struct program *program = own->session.program;
  const struct layout *old = own->session.layout;
  struct gpu *gpu = own->gpu;
  word bytes = GREATER(layout->state_bytes, 1);
  if (CALL(gpu, cuMemAlloc_v2, state, bytes) ||
      CALL(gpu, cuMemsetD8Async, *state, 0, bytes, gpu->stream))
    return -1;
  for (word at = 0; old && at < program->buffers.count; at++)
    if (program->buffers.at[at].region == STATE && old->bytes[at] &&
        CALL(gpu, cuMemcpyDtoDAsync_v2, *state + layout->starts[at], own->state + old->starts[at],
             LESSER(old->bytes[at], layout->bytes[at]), gpu->stream))
      return -1;
  return CALL(gpu, cuStreamSynchronize, gpu->stream);
}

static int place(struct session *session, const struct layout *layout) {
  struct cuda_session *own = (struct cuda_session *)session;
  const struct program *program = session->program;
  struct gpu *gpu = own->gpu;
  word tensors = output_buffer(program, program->outputs.count), bytes = layout->arena_bytes;
  for (word at = 0; at < tensors; at++) bytes += room_for(program, layout, at);
  address arena = 0, state = 0;
  if (enter(gpu)) return -1;
  int failed = CALL(gpu, cuMemAlloc_v2, &arena, bytes) || new_state(own, layout, &state);
  address unwanted[] = {failed ? arena : own->arena, failed ? state : own->state};
  for (int at = 0; at < 2; at++)
    if (unwanted[at]) gpu->cuMemFree_v2(unwanted[at]);
  if (!failed) forget_graphs(own);
  leave(gpu);
  if (failed) return -1;
  own->arena = arena, own->state = state;
  address regions[] = {[WEIGHTS] = gpu->weights, arena, state}, next = arena + layout->arena_bytes;
  for (word at = 0; at < program->buffers.count; at++) {
    own->places[at] =
        at < tensors ? next : regions[program->buffers.at[at].region] + layout->starts[at];
    next += at < tensors ? room_for(program, layout, at) : 0;
  }
  return 0;
}

static address slot_address(const struct cuda_session *own, word at) {
  struct slot slot = own->session.program->slots.at[at];
  return own->addresses[slot.buffer] + slot.offset;
}

static int encode(struct gpu *gpu, const struct tensor_map *map, const address *arguments,
                  void *to) {
  int box[MOST_MAP_RANK], upper[MOST_MAP_RANK], steps[MOST_MAP_RANK];
  for (int at = 0; at < MOST_MAP_RANK; at++)
    box[at] = map->box[at], upper[at] = map->upper[at], steps[at] = map->steps[at];
  address start = arguments[map->argument] + map->offset;
  if (map->is_im2col)
    return CALL(gpu, cuTensorMapEncodeIm2col, to, map->type, map->rank, start, map->extents,
                map->strides, box, upper, map->channels, map->pixels, steps, 0, map->swizzle,
                PROMOTE_128_BYTES, 0);
  return CALL(gpu, cuTensorMapEncodeTiled, to, map->type, map->rank, start, map->extents,
              map->strides, box, steps, 0, map->swizzle, PROMOTE_128_BYTES, 0);
}

static int launch_step(struct cuda_session *own, const struct step *step) {
  const struct launch *launch = own->loaded->launches.at + step->kernel;
  struct gpu *gpu = own->gpu;
  address arguments[step->slots + 1];
  _Alignas(MAP_BYTES) char maps[launch->maps + 1][MAP_BYTES];
  void *parameters[step->slots + launch->maps + 1];
  for (word at = 0; at < step->slots; at++)
    arguments[at] = slot_address(own, step->first_slot + at), parameters[at] = arguments + at;
  for (word at = 0; at < launch->maps; at++)
    if (encode(gpu, own->loaded->maps.at + launch->first_map + at, arguments,
               parameters[step->slots + at] = maps[at]))
      return -1;
  word blocks =
      launch->grid[0] ?: blocks_of(own->session.program, own->session.layout, step->kernel);
  /* A persistent kernel's blocks share the tiles, however many there are. */
  word cluster = launch->sharing_cluster;
  if (cluster) blocks = LESSER(blocks, gpu->processors / cluster * cluster);
  return CALL(gpu, cuLaunchKernel, gpu->kernels[step->kernel], blocks, launch->grid[1],
              launch->grid[2], launch->block[0], launch->block[1], launch->block[2],
              launch->shared_bytes, gpu->stream, parameters, 0);
}

static int launch_each(struct cuda_session *own, word first, word end) {
  for (word at = first; at < end; at++)
    if (launch_step(own, own->session.program->steps.at + at)) return -1;
  return 0;
}

static int capture(struct cuda_session *own, word first, word end) {
  struct gpu *gpu = own->gpu;
  handle graph = 0;
  if (CALL(gpu, cuStreamBeginCapture_v2, gpu->stream, THREAD_LOCAL_CAPTURE)) return -1;
  int failed = launch_each(own, first, end), ended = gpu->cuStreamEndCapture(gpu->stream, &graph);
  failed = failed || driver_failure(gpu, "cuStreamEndCapture", ended) ||
           CALL(gpu, cuGraphInstantiateWithFlags, own->graphs + first, graph, 0);
  if (graph) gpu->cuGraphDestroy(graph);
  return -failed;
}

/* The driver has read pageable memory, as this is, by the time that it returns. */
static int send_table(struct cuda_session *own) {
  const struct program *program = own->session.program;
  word bytes = table_bytes(program);
  if (!program->symbols.count || !memcmp(own->sent, own->session.table, bytes)) return 0;
  return CALL(own->gpu, cuMemcpyHtoDAsync_v2, own->places[program->inputs.count],
              memcpy(own->sent, own->session.table, bytes), bytes, own->gpu->stream);
}

static int launch(struct walker *walker, word first, word end) {
  struct cuda_session *own = of_walker(walker);
  if (first == end) return 0;
  if (send_table(own)) return -1;
  if (!own->is_in_own_places) return launch_each(own, first, end);
  if (!own->graphs[first] && capture(own, first, end)) return -1;
  return CALL(own->gpu, cuGraphLaunch, own->graphs[first], own->gpu->stream);
}

static int read_slot(struct walker *walker, word slot, int64_t *value) {
  struct cuda_session *own = of_walker(walker);
  struct gpu *gpu = own->gpu;
  return CALL(gpu, cuMemcpyDtoHAsync_v2, value, slot_address(own, slot), sizeof *value, gpu->stream)
             ?: CALL(gpu, cuStreamSynchronize, gpu->stream);
}

/* Kernels use a tensor where it lies, if they can. */
static int bind(struct cuda_session *own, word buffer, struct span span) {
  if (!span.is_on_gpu || !span.bytes) return 0;
  if ((address)span.data % ARGUMENT_ALIGNMENT == 0)
    own->addresses[buffer] = (address)span.data, own->is_in_own_places = 0;
  return 1;
}

static int move(struct cuda_session *own, word buffer, struct span span, int is_input) {
  struct gpu *gpu = own->gpu;
  address ours = own->addresses[buffer], theirs = (address)span.data;
  if (!span.bytes || (span.is_on_gpu && ours == theirs)) return 0;
  if (span.is_on_gpu)
    return CALL(gpu, cuMemcpyDtoDAsync_v2, is_input ? ours : theirs, is_input ? theirs : ours,
                span.bytes, gpu->stream);
  if (is_input) return CALL(gpu, cuMemcpyHtoDAsync_v2, ours, span.data, span.bytes, gpu->stream);
  return CALL(gpu, cuMemcpyDtoHAsync_v2, span.data, ours, span.bytes, gpu->stream);
}

static int queue(struct cuda_session *own, const struct span *inputs, const struct span *outputs) {
  const struct program *program = own->session.program;
  int has_callers_memory = 0;
  memcpy(own->addresses, own->places, program->buffers.count * sizeof(address));
  memset(own->sent, 0xFF, table_bytes(program));
  own->is_in_own_places = 1;
  for (word at = 0; at < program->inputs.count; at++)
    has_callers_memory |= bind(own, at, inputs[at]);
  for (word at = 0; at < program->outputs.count; at++)
    has_callers_memory |= bind(own, output_buffer(program, at), outputs[at]);
  /* Any stream may still be using it. */
  if (has_callers_memory && CALL(own->gpu, cuCtxSynchronize)) return -1;
  for (word at = 0; at < program->inputs.count; at++)
    if (move(own, at, inputs[at], 1)) return -1;
  int status = walk(program, 0, program->items.count, own->session.table, &own->walker);
  for (word at = 0; !status && at < program->outputs.count; at++)
    status = move(own, output_buffer(program, at), outputs[at], 0);
  return status < 0 ? -1 : 0;
}

static int run(struct session *session, const struct span *inputs, const struct span *outputs) {
  struct cuda_session *own = (struct cuda_session *)session;
  struct gpu *gpu = own->gpu;
  if (enter(gpu)) return -1;
  /* The tensors must outlive the work that is queued on them, even after a failure. */
  int failed = queue(own, inputs, outputs), waited = gpu->cuStreamSynchronize(gpu->stream);
  leave(gpu);
  return failed ?: driver_failure(gpu, "cuStreamSynchronize", waited);
}

static void drop(struct session *session) {
  struct cuda_session *own = (struct cuda_session *)session;
  if (own->arena && !enter(own->gpu)) {
    forget_graphs(own);
    own->gpu->cuMemFree_v2(own->arena), own->gpu->cuMemFree_v2(own->state);
    leave(own->gpu);
  }
  free(own->places), free(own->graphs), free(own->sent);
}

static const struct device CUDA = {sizeof(struct cuda_session), place, drop};

static struct session *session_of(struct loaded *loaded) {
  const struct program *program = &loaded->program;
  struct cuda_session *own = (struct cuda_session *)new_session(program, &CUDA);
  if (!own) return 0;
  own->walker = (struct walker){launch, read_slot}, own->loaded = loaded, own->gpu = loaded->device;
  own->places = calloc(2 * program->buffers.count, sizeof(address));
  own->graphs = calloc(program->steps.count + 1, sizeof(handle));
  own->sent = malloc(table_bytes(program));
  if (!own->places || !own->graphs || !own->sent)
    return free_session(&own->session), fail_for_memory(), NULL;
  own->addresses = own->places + program->buffers.count;
  return &own->session;
}

const struct platform ON_CUDA = {start_gpu, end_gpu, session_of, run};
