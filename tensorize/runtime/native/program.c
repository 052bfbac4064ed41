/* A program is read where it lies. */
#include "runtime.h"

const word *read_program(struct program *program, const word *words) {
  program->flow_end = *words++;
  READ_TABLE(program->symbols, words);
  READ_TABLE(program->formulas, words);
  READ_TABLE(program->solutions, words);
  READ_TABLE(program->inputs, words);
  READ_TABLE(program->outputs, words);
  READ_TABLE(program->buffers, words);
  READ_TABLE(program->slots, words);
  READ_TABLE(program->steps, words);
  READ_TABLE(program->kernels, words);
  READ_TABLE(program->items, words);
  READ_TABLE(program->requirements, words);
  READ_TABLE(program->lists, words);
  READ_TABLE(program->text, words);
  return words;
}

struct list list_at(const struct program *program, word offset) {
  return (struct list){program->lists.at + offset + 1, program->lists.at[offset]};
}

const char *text_at(const struct program *program, word offset) {
  return program->text.at + offset;
}

word output_buffer(const struct program *program, word output) {
  return program->inputs.count + 1 + output;
}
