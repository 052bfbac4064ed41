/* Continues a prompt of token ids with a language model, greedily.
 *
 *   generate FOLDER MOST_TOKENS ID...
 */
#define _POSIX_C_SOURCE 199309L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "tensorize.h"

static void check(int failed) {
  if (failed) fprintf(stderr, "error: %s\n", tz_error()), exit(1);
}

static double seconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Puts the tokens in the model's cache from `position` on, and gives the likeliest next one. */
static int64_t feed(tz_model *model, int64_t *tokens, int64_t count, int64_t position) {
  int64_t shape[] = {1, count}, best = 0;
  DLTensor inputs[] = {{tokens, {kDLCPU, 0}, 2, {kDLInt, 64, 1}, shape, NULL, 0},
                       {&position, {kDLCPU, 0}, 0, {kDLInt, 64, 1}, NULL, NULL, 0}};
  DLManagedTensor *result;
  check(tz_run(model, inputs, 2, &result, 1));
  const float *logits = result->dl_tensor.data;
  float highest = logits[0];
  for (int64_t token = 1; token < result->dl_tensor.shape[0]; token++)
    if (logits[token] > highest) highest = logits[best = token];
  result->deleter(result);
  return best;
}

int main(int count, char **arguments) {
  if (count < 4) return fprintf(stderr, "usage: generate FOLDER MOST_TOKENS ID...\n"), 2;
  tz_model *model = tz_load(arguments[1], 0);
  check(!model);
  int64_t most = atol(arguments[2]), length = count - 3, prompt[length], steps = 0;
  for (int at = 0; at < length; at++) prompt[at] = atol(arguments[3 + at]);

  int64_t token = feed(model, prompt, length, 0);
  double started = seconds();
  for (tz_token_info info; steps < most; token = feed(model, &token, 1, length + steps++)) {
    check(tz_token(model, token, &info));
    if (info.ends_generation) break;
    fwrite(info.text, 1, info.length, stdout), fflush(stdout);
    if (steps + 1 == most) break;
  }
  fprintf(stderr, "\n%.1f tokens a second\n", steps / (seconds() - started));
  tz_free(model);
  return 0;
}
