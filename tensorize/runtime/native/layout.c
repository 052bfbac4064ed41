/* Where each buffer lies.
 *
 * Kernels take only addresses, and read the sizes from a table. So a layout with room for the
 * largest sizes so far serves all smaller ones.
 */
#include "runtime.h"

#include <unistd.h>

/* Room for the largest of each size so far is kept, unless it takes this many times more memory. */
enum { MOST_WASTE = 4 };
/* More than any machine has, and small enough to add up. */
#define MOST_BYTES ((word)1 << 60)

static word installed_bytes(void) { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }
static word in_lines(word bytes) { return (bytes + LINE - 1) / LINE * LINE; }
static word added(word a, word b) { return LESSER(a + b, MOST_BYTES); }
static word least(const struct symbol *x) { return LESSER(GREATER(x->low, 1), x->high); }

/* Linux may grant more than it has, and end the process only once that is used. */
int check_room(word bytes) {
  word installed = installed_bytes(), half = 1 << 29;
  if (bytes <= installed) return 0;
  return fail("This takes at least %s GiB of memory, and the machine has %s GiB. Give smaller "
              "sizes.", grouped((bytes + half) >> 30).text, grouped((installed + half) >> 30).text);
}

static void ranges_in(const struct program *program, const word *most, struct range *ranges) {
  for (word at = 0; at < program->symbols.count; at++)
    ranges[at] = (struct range){program->symbols.at[at].low, most[at]};
}

static word largest(const struct program *program, word formula, const struct range *ranges) {
  wide high = range_of(program, formula, ranges).high;
  return GREATER(LESSER(high, MOST_BYTES), 0);
}

word blocks_of(const struct program *program, const struct layout *layout, word kernel) {
  struct range ranges[program->symbols.count + 1];
  ranges_in(program, layout->most, ranges);
  word blocks = largest(program, program->kernels.at[kernel].blocks, ranges);
  return GREATER(blocks, 1);
}

/* Each goes in the first gap that holds it. `live` are those in use, in the order of memory. */
static void fill_arena(const struct program *program, struct layout *layout, word *live) {
  const struct buffer *buffers = program->buffers.at;
  word count = 0, *starts = layout->starts;
  for (word at = 0; at < program->buffers.count; at++) {
    if (buffers[at].region != ARENA) continue;
    word kept = 0, gap = 0, start = 0, bytes = in_lines(layout->bytes[at]);
    for (word other = 0; other < count; other++)
      if (buffers[live[other]].last_use >= buffers[at].first_use) live[kept++] = live[other];
    for (; gap < kept && start + bytes > starts[live[gap]]; gap++)
      start = GREATER(start, added(starts[live[gap]], in_lines(layout->bytes[live[gap]])));
    memmove(live + gap + 1, live + gap, (kept - gap) * sizeof *live);
    live[gap] = at, starts[at] = start, count = kept + 1;
    layout->arena_bytes = GREATER(layout->arena_bytes, added(start, bytes));
  }
}

static struct layout *laid_out(const struct program *program, const word *most,
                               const struct layout *old) {
  word symbols = program->symbols.count, buffers = program->buffers.count;
  struct layout *layout = calloc(1, sizeof *layout + (symbols + 3 * buffers) * sizeof(word));
  if (!layout) return fail_for_memory(), NULL;
  layout->most = (word *)(layout + 1), layout->bytes = layout->most + symbols;
  layout->starts = layout->bytes + buffers;
  for (word at = 0; at < symbols; at++)
    layout->most[at] = program->symbols.at[at].takes_room ? most[at] : program->symbols.at[at].high;
  struct range ranges[symbols + 1];
  ranges_in(program, layout->most, ranges);
  for (word at = 0; at < buffers; at++) {
    word bytes = largest(program, program->buffers.at[at].bytes, ranges);
    if (program->buffers.at[at].region == STATE) { /* it must keep all that it holds */
      bytes = old ? GREATER(bytes, old->bytes[at]) : bytes;
      layout->starts[at] = layout->state_bytes;
      layout->state_bytes = added(layout->state_bytes, in_lines(GREATER(bytes, 1)));
    }
    layout->bytes[at] = bytes;
  }
  fill_arena(program, layout, layout->starts + buffers);
  layout->total_bytes = added(layout->arena_bytes, layout->state_bytes);
  for (word at = 0; at < program->outputs.count; at++)
    layout->total_bytes = added(layout->total_bytes, layout->bytes[output_buffer(program, at)]);
  return layout;
}

/* For those sizes, or for a part of them that leaves most of the memory free. */
struct layout *reserved(const struct program *program, const word *sizes) {
  word most[program->symbols.count + 1];
  for (int halvings = 0;; halvings++) {
    int is_least = 1;
    for (word at = 0; at < program->symbols.count; at++) {
      const struct symbol *symbol = program->symbols.at + at;
      most[at] = GREATER(LESSER(sizes[at], symbol->high) >> halvings, least(symbol));
      is_least &= most[at] == least(symbol);
    }
    struct layout *layout = laid_out(program, most, 0);
    if (!layout || is_least || layout->total_bytes <= installed_bytes() / 8) return layout;
    free(layout);
  }
}

/* With the sizes that would follow by formulas, so that one new layout is enough for them all. */
static void foresee(const struct program *program, const word *sizes, word *likely) {
  struct range ranges[program->symbols.count + 1];
  for (word at = 0; at < program->symbols.count; at++) {
    int is_known = (likely[at] = sizes[at]) != UNKNOWN;
    ranges[at] = is_known ? (struct range){sizes[at], sizes[at]}
                          : (struct range){-INT32_MAX, INT32_MAX};
  }
  EACH(item, program->items) {
    if (item->kind != LET || item->slot != NONE || likely[item->symbol] != UNKNOWN) continue;
    struct range value = range_of(program, item->formula, ranges);
    if (value.low == value.high && value.low > 0 &&
        value.low <= program->symbols.at[item->symbol].high)
      likely[item->symbol] = value.low, ranges[item->symbol] = value;
  }
}

static word power_of_two(word size) {
  word power = 1;
  while (power < size) power *= 2;
  return power;
}

/* For sizes that the old one is too small for, in powers of two if memory allows. */
struct layout *grown(const struct program *program, const struct layout *old, const word *sizes) {
  word count = program->symbols.count + 1, likely[count], exact[count], lean[count], roomy[count];
  foresee(program, sizes, likely);
  for (word at = 0; at < program->symbols.count; at++) {
    const struct symbol *symbol = program->symbols.at + at;
    exact[at] = GREATER(sizes[at], least(symbol));
    word ample = LESSER(symbol->high, power_of_two(GREATER(likely[at], exact[at])));
    roomy[at] = old ? GREATER(ample, old->most[at]) : ample;
    /* A size from the data that this run has yet to reach says nothing about waste. */
    lean[at] = likely[at] == UNKNOWN ? roomy[at] : ample;
  }
  struct layout *small = laid_out(program, lean, old), *large = laid_out(program, roomy, old);
  if (!small || !large) return free(small), free(large), NULL;
  int is_wasteful = large->total_bytes > MOST_WASTE * small->total_bytes;
  struct layout *layout = is_wasteful ? small : large;
  free(is_wasteful ? large : small);
  if (!program->symbols.count || layout->total_bytes <= installed_bytes() / 2) return layout;
  free(layout);
  layout = laid_out(program, exact, old);
  return layout && check_room(layout->total_bytes) ? (free(layout), NULL) : layout;
}
