/* What runs a launch plan, for Python and for an export alike. It knows no device but by `device`.
 *
 * A function that returns an int gives -1 when it fails, and `last_error` then says why.
 */
#ifndef TENSORIZE_RUNTIME_H
#define TENSORIZE_RUNTIME_H
#define _GNU_SOURCE 1
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef int64_t word;
/* A formula may multiply several sizes before any of them is checked. */
typedef __int128 wide;
enum { LINE = 64, STOP_WORDS = 3, NONE = -1 };
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

/* errors.c */
const char *last_error(void);
int fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
int fail_further(const char *format, ...) __attribute__((format(printf, 1, 2)));
int fail_for_memory(void);
struct digits { char text[32]; };
struct digits grouped(word number);

/* program.c: the tables that program.py writes. Rows name each other by number, a text by its
 * offset in `text`, and a list by its offset in `lists`, where its length comes first. */
struct symbol { word name, low, high, takes_room; };
enum { NUMBER, SYMBOL, SUM, PRODUCT, QUOTIENT, REMAINDER, MAXIMUM };
struct formula { word kind, a, b; };
/* The extent of an input's axis is `slope * symbol + offset`. */
struct solution { word symbol, input, axis, slope, offset; };
/* `is_late` where only the run finds out its shape. */
struct tensor { word name, type, item_bytes, shape, spelling, is_late; };
/* The inputs come first, then the table of sizes, then the outputs. */
enum { TENSOR, WEIGHTS, ARENA, STATE };
struct buffer { word region, bytes, first_use, last_use; };
struct slot { word buffer, offset; };
struct step { word kernel, first_slot, slots; };
struct kernel { word name, blocks; };
/* A branch's or a loop's items follow it: those before `middle` if it holds, and then up to `end`.
 * Launches are the steps from `middle` to `end`. */
enum { LAUNCHES, IF, LOOP, LET, REQUIRE, GUARD };
struct item { word kind, formula, slot, symbol, middle, end, symbols, text, negative_text; };

#define TABLE(row) struct { const row *at; word count; }
#define READ_TABLE(table, words) \
  ((table).count = *(words)++, (table).at = (const void *)(words), \
   (words) += ((table).count * sizeof *(table).at + sizeof(word) - 1) / sizeof(word))
#define EACH(row, table) \
  for (__auto_type row = (table).at; row < (table).at + (table).count; row++)

struct program {
  /* The items after the flow's are the guards that are read once it has ended. */
  word flow_end;
  TABLE(struct symbol) symbols;
  TABLE(struct formula) formulas;
  TABLE(struct solution) solutions;
  TABLE(struct tensor) inputs, outputs;
  TABLE(struct buffer) buffers;
  TABLE(struct slot) slots;
  TABLE(struct step) steps;
  TABLE(struct kernel) kernels;
  TABLE(struct item) items, requirements;
  TABLE(word) lists;
  TABLE(char) text;
};
struct list { const word *at; word count; };
/* Gives the first word after the program. */
const word *read_program(struct program *, const word *words);
struct list list_at(const struct program *, word offset);
const char *text_at(const struct program *, word offset);
word output_buffer(const struct program *, word output);

/* sizes.c */
struct range { wide low, high; };
wide value_of(const struct program *, word formula, const int32_t *sizes);
struct range range_of(const struct program *, word formula, const struct range *symbols);
int32_t saturated(wide);
/* Finds the inputs' symbols from their shapes, and checks both. */
int solve(const struct program *, const struct list *shapes, int32_t *sizes);
void spell_shape(struct list);

/* layout.c: room for all sizes up to `most`. */
struct layout { word *most, *bytes, *starts, arena_bytes, state_bytes, total_bytes; };
#define UNKNOWN INT64_MIN
/* Each gives one block for `free`, or null. `old` may be null, and sizes `UNKNOWN`. */
struct layout *reserved(const struct program *, const word *sizes);
struct layout *grown(const struct program *, const struct layout *old, const word *sizes);
word blocks_of(const struct program *, const struct layout *, word kernel);
int check_room(word bytes);

/* flow.c */
struct walker {
  int (*launch)(struct walker *, word first, word end);
  int (*read)(struct walker *, word slot, int64_t *value);
  /* Every other iteration of a loop starts on the weights that the last one left in the cache. */
  int is_backwards;
};
/* Gives 1 if an item stopped it, whose number and value are then the table's last words. */
int walk(const struct program *, word first, word end, int32_t *table, struct walker *);
/* Fails, unless the item is a `LET` that needs only more room. */
int explain_stop(const struct program *, const struct item *, word value, const int32_t *table);

/* session.c: the memory and the state of a model, for one run at a time. A run is `prepare`, and
 * then a try on the device and `conclude`, for as long as that gives 1. */
struct session {
  const struct program *program;
  const struct device *device;
  struct layout *layout;
  /* Each symbol's value, the most that there is room for, and why the run stopped. */
  int32_t *table;
  word *needed;
};
struct device {
  /* Of its sessions, which start with a `struct session`. */
  size_t session_bytes;
  /* Takes memory for a new layout and carries the state over, or else changes nothing. */
  int (*place)(struct session *, const struct layout *);
  void (*drop)(struct session *);
};
struct session *new_session(const struct program *, const struct device *);
void free_session(struct session *);
int reserve(struct session *, const word *sizes);
int prepare(struct session *, const struct list *shapes);
int conclude(struct session *);
word output_extent(const struct session *, word output, word axis);
/* What to set aside for it before the run. */
word output_bytes(const struct session *, word output);
#endif
