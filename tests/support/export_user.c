/* A user of an export. It reads each case's inputs, runs them from several threads at once, and
 * writes the outputs if all agree. Then it makes each mistake, and prints what it is told.
 *
 *   export_user FOLDER THREADS CASE...    a tensor in a file is its rank, its shape and its bytes
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensorize.h"

enum { MOST = 16 };
static tz_model *model;
static size_t inputs, outputs;
static int cases;
static DLTensor given[MOST][MOST];
typedef DLManagedTensor *results[MOST][MOST];

static void expect(int holds, const char *what) {
  if (!holds) printf("failed: %s: %s\n", what, tz_error()), exit(1);
}

static size_t bytes_of(const DLTensor *tensor) {
  size_t bytes = tensor->dtype.bits / 8;
  for (int axis = 0; axis < tensor->ndim; axis++) bytes *= tensor->shape[axis];
  return bytes;
}

static void read_case(const char *path, DLTensor *tensors) {
  FILE *file = fopen(path, "rb");
  for (size_t at = 0; at < inputs; at++) {
    int64_t rank, *shape = malloc(8 * sizeof *shape);
    expect(fread(&rank, 8, 1, file) == 1 && fread(shape, 8, rank, file) == (size_t)rank, path);
    tensors[at] = (DLTensor){0, {kDLCPU, 0}, rank, tz_input(model, at)->dtype, shape, 0, 0};
    size_t bytes = bytes_of(tensors + at);
    expect(fread(tensors[at].data = malloc(bytes), 1, bytes, file) == bytes, path);
  }
  fclose(file);
}

static void *run_all(void *into) {
  for (int at = 0; at < cases; at++)
    expect(!tz_run(model, given[at], inputs, (*(results *)into)[at], outputs), "tz_run");
  return 0;
}

static void write_case(const char *name, DLManagedTensor **made) {
  char path[4096];
  snprintf(path, sizeof path, "%s.out", name);
  FILE *file = fopen(path, "wb");
  for (size_t at = 0; at < outputs; at++) {
    DLTensor *tensor = &made[at]->dl_tensor;
    fwrite(&(int64_t){tensor->ndim}, 8, 1, file), fwrite(tensor->shape, 8, tensor->ndim, file);
    fwrite(tensor->data, 1, bytes_of(tensor), file);
  }
  fclose(file);
}

#define REFUSED(name, call) (expect(call, name), printf("%s: %s\n", name, tz_error()))
#define CHANGED(name, change)                 \
  (memcpy(bad, given[0], sizeof bad), change, \
   REFUSED(name, tz_run(model, bad, inputs, made, outputs)))

static void make_mistakes(void) {
  DLManagedTensor *made[MOST];
  DLTensor bad[MOST];
  int64_t shape[8];
  REFUSED("no folder", !tz_load(0, 1));
  REFUSED("missing folder", !tz_load("/no/such", 1));
  REFUSED("threads", !tz_load(".", -1));
  REFUSED("no model", tz_run(0, given[0], inputs, made, outputs));
  REFUSED("no inputs", tz_run(model, 0, inputs, made, outputs));
  REFUSED("no outputs", tz_run(model, given[0], inputs, 0, outputs));
  REFUSED("input count", tz_run(model, given[0], inputs + 1, made, outputs));
  REFUSED("output count", tz_run(model, given[0], inputs, made, outputs - 1));
  REFUSED("index", !tz_output(model, 99));
  REFUSED("token", tz_token(model, -1, &(tz_token_info){0}));
  CHANGED("no data", bad->data = 0);
  CHANGED("no shape", bad->shape = 0);
  CHANGED("type", bad->dtype.code = kDLUInt);
  CHANGED("rank", bad->ndim = -1);
  CHANGED("device", bad->device.device_type = kDLMetal);
  memcpy(shape, given[0]->shape, given[0]->ndim * sizeof *shape);
  CHANGED("shape", (bad->shape = shape, shape[bad->ndim - 1]++));
  shape[given[0]->ndim - 1]--;
  CHANGED("negative", (bad->shape = shape, shape[0] = -5));
  CHANGED("vast", (bad->shape = shape, shape[0] = INT64_MAX));
  expect(!made[0], "an output of a run that failed");
  tz_free(0);
}

int main(int count, char **arguments) {
  int threads = atoi(arguments[2]);
  expect((model = tz_load(arguments[1], 2)) != 0, "tz_load");
  inputs = tz_input_count(model), outputs = tz_output_count(model), cases = count - 3;
  for (int at = 0; at < cases; at++) read_case(arguments[3 + at], given[at]);
  make_mistakes();
  results made[threads];
  pthread_t callers[threads];
  for (int at = 0; at < threads; at++) pthread_create(callers + at, 0, run_all, made + at);
  for (int at = 0; at < threads; at++) pthread_join(callers[at], 0);
  tz_free(model);
  for (int at = 0; at < cases; at++) {
    write_case(arguments[3 + at], made[0][at]);
    for (int thread = threads; thread--;)
      for (size_t output = 0; output < outputs; output++) {
        DLManagedTensor *first = made[0][at][output], *own = made[thread][at][output];
        size_t bytes = bytes_of(&own->dl_tensor);
        expect(!memcmp(first->dl_tensor.data, own->dl_tensor.data, bytes), "the threads agree");
        own->deleter(own);
      }
    for (size_t input = 0; input < inputs; input++)
      free(given[at][input].data), free(given[at][input].shape);
  }
  return 0;
}
