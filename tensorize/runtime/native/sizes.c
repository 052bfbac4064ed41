/* The arithmetic of sizes, and how they follow from the inputs' shapes. */
#include "runtime.h"

/* So far is a size looked for that the model takes, such as a U-Net's next multiple of 16. */
enum { NEAR = 256 };
/* Beyond any memory, and with room to add many such. */
#define VAST ((wide)1 << 110)

static wide product(wide a, wide b) {
  wide made;
  if (__builtin_mul_overflow(a, b, &made)) return (a < 0) == (b < 0) ? VAST : -VAST;
  return GREATER(LESSER(made, VAST), -VAST);
}

/* They round down, as Python's do. */
static wide modulo(wide a, wide b) { return b ? (a % b + b) % b : 0; }
static wide quotient(wide a, wide b) { return b ? (a - modulo(a, b)) / b : a; }

int32_t saturated(wide x) { return GREATER(LESSER(x, INT32_MAX), -INT32_MAX); }

static wide apply(word kind, wide a, wide b) {
  switch (kind) {
    case SUM: return a + b;
    case PRODUCT: return product(a, b);
    case QUOTIENT: return quotient(a, b);
    case REMAINDER: return modulo(a, b);
    default: return GREATER(a, b);
  }
}

wide value_of(const struct program *program, word formula, const int32_t *sizes) {
  struct formula x = program->formulas.at[formula];
  if (x.kind == NUMBER || x.kind == SYMBOL) return x.kind == NUMBER ? x.a : sizes[x.a];
  return apply(x.kind, value_of(program, x.a, sizes), value_of(program, x.b, sizes));
}

struct range range_of(const struct program *program, word formula, const struct range *symbols) {
  struct formula x = program->formulas.at[formula];
  if (x.kind == NUMBER) return (struct range){x.a, x.a};
  if (x.kind == SYMBOL) return symbols[x.a];
  struct range a = range_of(program, x.a, symbols), b = range_of(program, x.b, symbols);
  if (x.kind == QUOTIENT || x.kind == REMAINDER) /* a divisor is above 0 wherever it counts */
    b = (struct range){GREATER(b.low, 1), GREATER(b.high, 1)};
  if (x.kind == REMAINDER && (a.low < a.high || b.low < b.high))
    return (struct range){0, a.low >= 0 ? LESSER(a.high, b.high - 1) : b.high - 1};
  wide first = apply(x.kind, a.low, b.low);
  struct range made = {first, first};
  for (int corner = 1; corner < 4; corner++) {
    wide value = apply(x.kind, corner & 1 ? a.high : a.low, corner & 2 ? b.high : b.low);
    made = (struct range){LESSER(made.low, value), GREATER(made.high, value)};
  }
  return made;
}

void spell_shape(struct list shape) {
  fail_further("[");
  EACH(extent, shape) fail_further("%s%ld", extent > shape.at ? ", " : "", *extent);
  fail_further("]");
}

static void spell_sizes(const struct program *program, const int32_t *sizes) {
  EACH(solution, program->solutions)
    fail_further("%s%s=%d", solution > program->solutions.at ? ", " : "",
                 text_at(program, program->symbols.at[solution->symbol].name),
                 sizes[solution->symbol]);
}

/* `sizes` is null while they are not known. */
static int wrong_shape(const struct program *program, const struct tensor *input,
                       struct list shape, const int32_t *sizes) {
  const char *spelling = text_at(program, input->spelling);
  fail("The input '%s' has the shape ", text_at(program, input->name));
  spell_shape(shape);
  if (!program->solutions.count)
    return fail_further(", and the model was compiled for %s. Reshape it, or compile again with "
                        "--shape.", spelling);
  if (!sizes) return fail_further(", and the model takes %s. Reshape it.", spelling);
  fail_further(", and the model takes %s. With ", spelling);
  spell_sizes(program, sizes);
  word due[shape.count + 1];
  for (word axis = 0; axis < shape.count; axis++)
    due[axis] = value_of(program, list_at(program, input->shape).at[axis], sizes);
  fail_further(", give it ");
  spell_shape((struct list){due, shape.count});
  return fail_further(".");
}

static int out_of_range(const struct program *program, const struct symbol *symbol, word size) {
  const char *name = text_at(program, symbol->name);
  fail("The inputs make %s %ld, and the model takes from %ld ", name, size, symbol->low);
  symbol->high == INT32_MAX ? fail_further("up") : fail_further("to %ld", symbol->high);
  return fail_further(". Change the inputs, or compile again with --shape %s=LOW..HIGH.", name);
}

/* The first that does not hold, of those on one symbol or of all. */
static const struct item *unmet(const struct program *program, const int32_t *sizes, word symbol) {
  EACH(requirement, program->requirements) {
    int counts = symbol == NONE;
    struct list symbols = list_at(program, requirement->symbols);
    EACH(other, symbols) counts |= *other == symbol;
    if (counts && value_of(program, requirement->formula, sizes) < 0) return requirement;
  }
  return 0;
}

static int not_taken(const struct program *program, const struct item *missed, int32_t *sizes) {
  fail("The inputs have ");
  spell_sizes(program, sizes);
  fail_further(", and %s. Change the inputs", text_at(program, missed->text));
  for (word at = program->solutions.count; at--;) {
    word symbol = program->solutions.at[at].symbol, given = sizes[symbol];
    word last = LESSER(given + NEAR, program->symbols.at[symbol].high);
    while (sizes[symbol] < last && unmet(program, sizes, symbol)) sizes[symbol]++;
    if (unmet(program, sizes, symbol)) sizes[symbol] = given;
  }
  if (!unmet(program, sizes, NONE)) fail_further(", for example to "), spell_sizes(program, sizes);
  return fail_further(".");
}

int solve(const struct program *program, const struct list *shapes, int32_t *sizes) {
  const struct tensor *inputs = program->inputs.at;
  for (word at = 0; at < program->inputs.count; at++)
    if (shapes[at].count != list_at(program, inputs[at].shape).count)
      return wrong_shape(program, inputs + at, shapes[at], 0);
  EACH(x, program->solutions) {
    const struct symbol *symbol = program->symbols.at + x->symbol;
    wide slope = value_of(program, x->slope, sizes);
    wide rest = shapes[x->input].at[x->axis] - value_of(program, x->offset, sizes);
    wide size = slope ? quotient(rest, slope) : symbol->low;
    if ((sizes[x->symbol] = saturated(size)) != size) return out_of_range(program, symbol, size);
  }
  for (word at = 0; at < program->inputs.count; at++) {
    struct list declared = list_at(program, inputs[at].shape);
    for (word axis = 0; axis < declared.count; axis++)
      if (shapes[at].at[axis] != value_of(program, declared.at[axis], sizes))
        return wrong_shape(program, inputs + at, shapes[at], sizes);
  }
  EACH(x, program->solutions) {
    const struct symbol *symbol = program->symbols.at + x->symbol;
    if (sizes[x->symbol] < symbol->low || sizes[x->symbol] > symbol->high)
      return out_of_range(program, symbol, sizes[x->symbol]);
  }
  const struct item *missed = unmet(program, sizes, NONE);
  return missed ? not_taken(program, missed, sizes) : 0;
}
