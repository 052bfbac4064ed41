/* The functions of tensorize.h. */
#include "export.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>

struct seat { struct session *session; struct seat *next; };
/* Runs that share a state or a GPU take turns. Others each take a session that is idle. */
struct tz_model {
  struct loaded *loaded;
  pthread_mutex_t lock;
  struct seat *idle;
  int takes_turns;
};

const char *tz_error(void) { return last_error(); }

static int is_null(const void *pointer, const char *what) {
  if (!pointer) fail("%s is a null pointer. Give one that is not.", what);
  return !pointer;
}

/* Those that this process may use, also by its container's quota. */
static int cores(void) {
  cpu_set_t allowed;
  long count = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed), quota,
       period;
  FILE *limit = fopen("/sys/fs/cgroup/cpu.max", "re");
  if (limit && fscanf(limit, "%ld %ld", &quota, &period) == 2 && period > 0)
    count = LESSER(count, GREATER(quota / period, 1));
  if (limit) fclose(limit);
  return count;
}

static int is_fixed(const struct program *program, word formula) {
  return program->formulas.at[formula].kind == NUMBER;
}

static int describe(struct loaded *loaded) {
  const struct program *program = &loaded->program;
  word count = loaded->elements.count, inputs = program->inputs.count, ranks = 0;
  const struct tensor *tensors[count + 1];
  for (word at = 0; at < count; ranks += list_at(program, tensors[at++]->shape).count)
    tensors[at] = at < inputs ? program->inputs.at + at : program->outputs.at + at - inputs;
  if (!(loaded->infos = malloc((count + 1) * sizeof *loaded->infos + ranks * sizeof(word))))
    return fail_for_memory();
  word *extents = (word *)(loaded->infos + count);
  for (word at = 0; at < count; at++) {
    struct list shape = list_at(program, tensors[at]->shape);
    DLDataType type = {loaded->elements.at[at].code, loaded->elements.at[at].bits, 1};
    loaded->infos[at] = (tz_tensor_info){text_at(program, tensors[at]->name), type, shape.count,
        extents, text_at(program, tensors[at]->type), text_at(program, tensors[at]->spelling)};
    EACH(formula, shape) *extents++ =
        is_fixed(program, *formula) ? value_of(program, *formula, 0) : -1;
  }
  return 0;
}

static void release(struct loaded *loaded) {
  if (--loaded->users) return;
  if (loaded->platform) loaded->platform->end(loaded);
  unmap_block(loaded->file), free(loaded->infos), free(loaded);
}

static struct seat *new_seat(struct loaded *loaded) {
  struct seat *seat = calloc(1, sizeof *seat);
  if (!seat) return fail_for_memory(), NULL;
  if (!(seat->session = loaded->platform->new_session(loaded))) return free(seat), NULL;
  if (!reserve(seat->session, loaded->expected_sizes.at)) return seat;
  return free_session(seat->session), free(seat), NULL;
}

static tz_model *new_model(struct loaded *loaded) {
  const struct program *program = &loaded->program;
  tz_model *model = malloc(sizeof *model);
  if (!model) return fail_for_memory(), NULL;
  *model =
      (tz_model){loaded, PTHREAD_MUTEX_INITIALIZER, new_seat(loaded), loaded->platform != &ON_CPU};
  if (!model->idle) return free(model), NULL;
  EACH(slot, program->slots)
  model->takes_turns |= program->buffers.at[slot->buffer].region == STATE;
  loaded->users++;
  return model;
}

tz_model *tz_load(const char *folder, int threads) {
  if (is_null(folder, "The folder")) return 0;
  if (threads < 0)
    return fail("Cannot run on %d threads. Give 0 for every core, or more.", threads), NULL;
  struct loaded *loaded = calloc(1, sizeof *loaded);
  if (!loaded) return fail_for_memory(), NULL;
  loaded->threads = threads ?: cores();
  loaded->users = 1;
  tz_model *model = 0;
  if (!read_model(loaded, folder) && !describe(loaded)) {
    loaded->platform = loaded->about.at->capability ? &ON_CUDA : &ON_CPU;
    if (!loaded->platform->start(loaded)) model = new_model(loaded);
  }
  release(loaded);
  return model;
}

tz_model *tz_fork(tz_model *model) {
  return is_null(model, "The model") ? 0 : new_model(model->loaded);
}

void tz_free(tz_model *model) {
  if (!model) return;
  for (struct seat *seat; (seat = model->idle); free(seat))
    model->idle = seat->next, free_session(seat->session);
  release(model->loaded);
  free(model);
}

size_t tz_input_count(const tz_model *model) {
  return is_null(model, "The model") ? 0 : model->loaded->program.inputs.count;
}

size_t tz_output_count(const tz_model *model) {
  return is_null(model, "The model") ? 0 : model->loaded->program.outputs.count;
}

const tz_tensor_info *tz_input(const tz_model *model, size_t index) {
  if (index < tz_input_count(model)) return model->loaded->infos + index;
  if (model) fail("There is no input %zu: the model has %zu.", index, tz_input_count(model));
  return 0;
}

const tz_tensor_info *tz_output(const tz_model *model, size_t index) {
  if (index < tz_output_count(model)) return model->loaded->infos + tz_input_count(model) + index;
  if (model) fail("There is no output %zu: the model has %zu.", index, tz_output_count(model));
  return 0;
}

int tz_token(const tz_model *model, int64_t id, tz_token_info *info) {
  if (is_null(model, "The model") || is_null(info, "The token's description")) return -1;
  const struct loaded *loaded = model->loaded;
  if (!loaded->tokens.count)
    return fail("This is no language model. Compile the folder that holds tokenizer.json.");
  if (id < 0 || id >= loaded->tokens.count)
    return fail("The token %ld is out of range: they go from 0 to %ld.", id,
                loaded->tokens.count - 1);
  struct token token = loaded->tokens.at[id];
  *info = (tz_token_info){text_at(&loaded->program, token.text), token.length, token.is_stop};
  return 0;
}

/* One call's tensors. Either `given` or `made` is null. */
struct call { const DLTensor *inputs, *given; DLManagedTensor **made; struct span *spans; };

static int check_side(const void *tensors, size_t count, word wanted,
                      const tz_tensor_info *infos, const char *role) {
  if (count != (size_t)wanted) {
    fail("The count of %ss is %zu, and the model has %ld", role, count, wanted);
    for (word at = 0; at < wanted; at++) fail_further("%s%s", at ? ", " : ": ", infos[at].name);
    return fail_further(". Give one for each, in that order.");
  }
  return count && !tensors ? fail("The list of %ss is a null pointer. Give one.", role) : 0;
}

static int check_apart(const struct loaded *loaded, const struct span *spans) {
  for (word at = loaded->program.inputs.count; at < loaded->elements.count; at++)
    for (word other = 0; other < at; other++) {
      uintptr_t a = (uintptr_t)spans[at].data, b = (uintptr_t)spans[other].data;
      if (GREATER(a, b) < LESSER(a + spans[at].bytes, b + spans[other].bytes))
        return fail("The output '%s' shares memory with '%s'. Give it a tensor of its own.",
                    loaded->infos[at].name, loaded->infos[other].name);
    }
  return 0;
}

static int take_outputs(const struct loaded *loaded, struct session *session, struct call call) {
  word inputs = loaded->program.inputs.count;
  for (word at = 0; at < loaded->program.outputs.count; at++) {
    struct span *span = call.spans + inputs + at;
    if (call.given) {
      if (take_output(session, at, call.given + at, span)) return -1;
      continue;
    }
    free(call.made[at]);
    span->bytes = output_bytes(session, at);
    if (!(call.made[at] = new_output(loaded->infos + inputs + at, span->bytes))) return -1;
    span->data = call.made[at]->dl_tensor.data;
  }
  return call.given ? check_apart(loaded, call.spans) : 0;
}

static int run_in(const struct loaded *loaded, struct session *session, struct call call) {
  word inputs = loaded->program.inputs.count;
  struct list shapes[inputs + 1];
  for (word at = 0; at < inputs; at++)
    shapes[at] = (struct list){call.inputs[at].shape, call.inputs[at].ndim};
  if (prepare(session, shapes)) return -1;
  for (word at = 0; at < inputs; at++)
    if (take_input(call.inputs + at, loaded->infos + at, call.spans + at)) return -1;
  for (int is_short = 1; is_short;)
    if (take_outputs(loaded, session, call) ||
        loaded->platform->run(session, call.spans, call.spans + inputs) ||
        (is_short = conclude(session)) < 0)
      return -1;
  for (word at = 0; call.made && at < loaded->program.outputs.count; at++)
    call.made[at] = finished(session, at, call.made[at], call.spans[inputs + at].bytes);
  return 0;
}

static int run_seated(tz_model *model, struct call call) {
  pthread_mutex_lock(&model->lock);
  struct seat *seat = model->idle;
  if (seat) model->idle = seat->next;
  if (!model->takes_turns) pthread_mutex_unlock(&model->lock);
  int failed =
      !(seat = seat ?: new_seat(model->loaded)) || run_in(model->loaded, seat->session, call);
  if (!model->takes_turns) pthread_mutex_lock(&model->lock);
  if (seat) seat->next = model->idle, model->idle = seat;
  pthread_mutex_unlock(&model->lock);
  return -failed;
}

static int run(tz_model *model, struct call call, size_t inputs, size_t outputs) {
  if (is_null(model, "The model")) return -1;
  const struct loaded *loaded = model->loaded;
  const struct program *program = &loaded->program;
  const tz_tensor_info *infos = loaded->infos, *results = infos + program->inputs.count;
  const void *wanted = call.made ? (void *)call.made : call.given;
  if (check_side(wanted, outputs, program->outputs.count, results, "output")) return -1;
  if (call.made) memset(call.made, 0, outputs * sizeof *call.made);
  if (check_side(call.inputs, inputs, program->inputs.count, infos, "input")) return -1;
  for (size_t at = 0; at < inputs; at++)
    if (check_tensor(loaded, call.inputs + at, infos + at, "input")) return -1;
  for (size_t at = 0; call.given && at < outputs; at++)
    if (check_tensor(loaded, call.given + at, results + at, "output")) return -1;
  struct span spans[inputs + outputs + 1];
  call.spans = memset(spans, 0, sizeof spans);
  int failed = run_seated(model, call);
  for (size_t at = 0; at < inputs; at++) free(spans[at].copy);
  for (size_t at = 0; failed && call.made && at < outputs; at++)
    free(call.made[at]), call.made[at] = 0;
  return failed;
}

int tz_run(tz_model *model, const DLTensor *inputs, size_t input_count, DLManagedTensor **outputs,
           size_t output_count) {
  return run(model, (struct call){inputs, .made = outputs}, input_count, output_count);
}

int tz_run_into(tz_model *model, const DLTensor *inputs, size_t input_count,
                const DLTensor *outputs, size_t output_count) {
  return run(model, (struct call){inputs, .given = outputs}, input_count, output_count);
}
