/* A run that computes a size for which there is no room stops there, and starts again with more. */
#include "runtime.h"

struct session *new_session(const struct program *program, const struct device *device) {
  word symbols = program->symbols.count;
  struct session *session = calloc(1, device->session_bytes);
  /* A GPU's kernels and some of a CPU's count on a buffer's alignment. */
  size_t bytes = (2 * symbols + STOP_WORDS) * sizeof(int32_t) / LINE * LINE + LINE;
  int32_t *table = aligned_alloc(LINE, bytes);
  word *needed = calloc(symbols + 1, sizeof *needed);
  if (!session || !table || !needed)
    return free(session), free(table), free(needed), fail_for_memory(), NULL;
  *session = (struct session){program, device, 0, memset(table, 0, bytes), needed};
  return session;
}

void free_session(struct session *session) {
  if (session->device->drop) session->device->drop(session);
  free(session->layout), free(session->table), free(session->needed), free(session);
}

static int move_to(struct session *session, struct layout *layout) {
  if (!layout || session->device->place(session, layout)) return free(layout), -1;
  free(session->layout);
  session->layout = layout;
  return 0;
}

int reserve(struct session *session, const word *sizes) {
  return move_to(session, reserved(session->program, sizes));
}

/* Makes room for what is needed, and sets the table as a run starts with it. */
static int make_ready(struct session *session) {
  const struct program *program = session->program;
  word symbols = program->symbols.count;
  int fits = session->layout != 0;
  for (word at = 0; fits && at < symbols; at++)
    fits = session->needed[at] <= session->layout->most[at];
  if (!fits && move_to(session, grown(program, session->layout, session->needed))) return -1;
  for (word at = 0; at < symbols; at++) {
    int is_given = at < program->solutions.count;
    session->table[at] = is_given ? session->needed[at] : GREATER(program->symbols.at[at].low, 0);
    session->table[symbols + at] = session->layout->most[at];
  }
  session->table[2 * symbols] = 0;
  return 0;
}

int prepare(struct session *session, const struct list *shapes) {
  const struct program *program = session->program;
  if (shapes && solve(program, shapes, session->table)) return -1;
  for (word at = 0; at < program->symbols.count; at++)
    session->needed[at] = at < program->solutions.count ? session->table[at] : UNKNOWN;
  return make_ready(session);
}

int conclude(struct session *session) {
  const struct program *program = session->program;
  const int32_t *stop = session->table + 2 * program->symbols.count;
  if (!*stop) return 0;
  const struct item *item = program->items.at + *stop - 1;
  word value;
  memcpy(&value, stop + 1, sizeof value);
  if (explain_stop(program, item, value, session->table)) return -1;
  session->needed[item->symbol] = value;
  if (!make_ready(session)) return 1;
  return fail("%s makes %s %s. %s", text_at(program, item->text),
              text_at(program, program->symbols.at[item->symbol].name), grouped(value).text,
              last_error());
}

word output_extent(const struct session *session, word output, word axis) {
  const struct program *program = session->program;
  struct list shape = list_at(program, program->outputs.at[output].shape);
  wide extent = value_of(program, shape.at[axis], session->table);
  return GREATER(extent, 0);
}

word output_bytes(const struct session *session, word output) {
  const struct program *program = session->program;
  const struct tensor *tensor = program->outputs.at + output;
  if (tensor->is_late) return session->layout->bytes[output_buffer(program, output)];
  word bytes = tensor->item_bytes;
  for (word axis = 0; axis < list_at(program, tensor->shape).count; axis++)
    bytes *= output_extent(session, output, axis);
  return bytes;
}
