/* Follows a plan's branches and loops, and says why a check ended a run. */
#include "runtime.h"

/* What a guard holds when all is well. */
#define NO_FAULT INT64_MIN
/* Stands for the value in a guard's message. */
#define VALUE_MARK '\x1a'

static int check(const struct program *program, const struct item *item, int32_t *table,
                 struct walker *walker) {
  int64_t value = 0;
  word symbols = program->symbols.count;
  if (item->slot != NONE && walker->read(walker, item->slot, &value)) return -1;
  if (item->kind == LET) {
    value = saturated(item->slot == NONE ? value_of(program, item->formula, table) : value);
    table[item->symbol] = value;
    if (value >= program->symbols.at[item->symbol].low && value <= table[symbols + item->symbol])
      return 0;
  } else if (item->kind == GUARD ? value == NO_FAULT : value_of(program, item->formula, table) >= 0)
    return 0;
  table[2 * symbols] = 1 + (item - program->items.at);
  memcpy(table + 2 * symbols + 1, &value, sizeof value);
  return 1;
}

static int repeat(const struct program *program, word at, int32_t *table, struct walker *walker) {
  const struct item *loop = program->items.at + at;
  int status = 0;
  while (!status && value_of(program, loop->formula, table) > 0) {
    /* Launching nothing lets the walker end a loop that has no steps. */
    status = walk(program, at + 1, loop->end, table, walker) ?: walker->launch(walker, 0, 0);
    walker->is_backwards = !walker->is_backwards;
  }
  walker->is_backwards = 0;
  return status;
}

int walk(const struct program *program, word first, word end, int32_t *table,
         struct walker *walker) {
  int status = 0;
  for (word at = first; !status && at < end;) {
    const struct item *item = program->items.at + at;
    if (item->kind == LAUNCHES) status = walker->launch(walker, item->middle, item->end);
    else if (item->kind == LOOP) status = repeat(program, at, table, walker);
    else if (item->kind != IF) status = check(program, item, table, walker);
    else if (value_of(program, item->formula, table) > 0)
      status = walk(program, at + 1, item->middle, table, walker);
    else status = walk(program, item->middle, item->end, table, walker);
    at = item->kind == IF || item->kind == LOOP ? item->end : at + 1;
  }
  return status;
}

int explain_stop(const struct program *program, const struct item *item, word value,
                 const int32_t *table) {
  const char *text = text_at(program, value < 0 ? item->negative_text : item->text);
  if (item->kind == GUARD) {
    const char *mark = strchr(text, VALUE_MARK);
    if (!mark) return fail("%s", text);
    return fail("%.*s%ld%s", (int)(mark - text), text, value, mark + 1);
  }
  if (item->kind == REQUIRE) {
    struct list symbols = list_at(program, item->symbols);
    fail("%s", text);
    EACH(at, symbols)
      fail_further("%s%s=%d", at > symbols.at ? ", " : ", and this run has ",
                   text_at(program, program->symbols.at[*at].name), table[*at]);
    return fail_further(". Change the inputs.");
  }
  const struct symbol *symbol = program->symbols.at + item->symbol;
  if (value >= symbol->low && value <= symbol->high) return 0;
  return fail("%s makes %s %s%s, and it must be at %s %s. Change the inputs.", text,
              text_at(program, symbol->name), grouped(value).text,
              labs(value) == INT32_MAX ? " or beyond" : "", value < symbol->low ? "least" : "most",
              grouped(value < symbol->low ? symbol->low : symbol->high).text);
}
