/* Runs a text encoder, such as MiniLM, on made-up tokens at each length that is given.
 *
 *   encode FOLDER LENGTH...
 */
#define _POSIX_C_SOURCE 199309L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "tensorize.h"

enum { MOST_TENSORS = 8, RUNS = 21 };

static void check(int failed) {
  if (failed) fprintf(stderr, "error: %s\n", tz_error()), exit(1);
}

static double seconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static int by_value(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void encode(tz_model *model, int64_t length) {
  size_t input_count = tz_input_count(model), output_count = tz_output_count(model);
  int64_t shape[] = {1, length}, *values = calloc(input_count * length + 1, sizeof *values);
  DLTensor inputs[MOST_TENSORS];
  DLManagedTensor *outputs[MOST_TENSORS];
  for (size_t at = 0; at < input_count; at++) {
    const char *name = tz_input(model, at)->name;
    for (int64_t token = 0; token < length; token++)
      values[at * length + token] = strstr(name, "mask") ? 1 : strstr(name, "type") ? 0 : token;
    inputs[at] = (DLTensor){values + at * length, {kDLCPU, 0}, 2, {kDLInt, 64, 1}, shape, NULL, 0};
  }
  double times[RUNS], first = 0;
  for (int run = 0; run < RUNS; run++) {
    double started = seconds();
    check(tz_run(model, inputs, input_count, outputs, output_count));
    times[run] = seconds() - started;
    first = *(float *)outputs[0]->dl_tensor.data;
    for (size_t at = 0; at < output_count; at++) outputs[at]->deleter(outputs[at]);
  }
  qsort(times, RUNS, sizeof *times, by_value);
  printf("%ld tokens: %s starts with %.6f, in %.4f ms\n", (long)length, tz_output(model, 0)->name,
         first, 1e3 * times[RUNS / 2]);
  free(values);
}

int main(int count, char **arguments) {
  if (count < 3) return fprintf(stderr, "usage: encode FOLDER LENGTH...\n"), 2;
  tz_model *model = tz_load(arguments[1], 0);
  check(!model);
  if (tz_input_count(model) > MOST_TENSORS || tz_output_count(model) > MOST_TENSORS)
    return fprintf(stderr, "error: This model is no text encoder.\n"), 1;
  for (int at = 2; at < count; at++) encode(model, labs(atol(arguments[at])));
  tz_free(model);
  return 0;
}
