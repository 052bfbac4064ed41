/* Runs a model that `tensorize export` wrote. Link with -ltensorize.
 *
 * No function aborts or prints. One that fails gives NULL or a status that is not 0, and
 * `tz_error` then says why. Any number of threads may call one model at once.
 */
#ifndef TENSORIZE_H
#define TENSORIZE_H
#include <stddef.h>
#include <stdint.h>

#include "dlpack/dlpack.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct tz_model tz_model;

/* The folder holds machine code, so load only those that you trust. 0 threads means every core. */
tz_model *tz_load(const char *folder, int threads);

/* Inputs and outputs are in the model's order. Inputs may have any strides, and are not copied if
 * they are contiguous. Each output is new and in host memory: give it to its own `deleter`. */
int tz_run(tz_model *, const DLTensor *inputs, size_t input_count, DLManagedTensor **outputs,
           size_t output_count);

/* The same, into contiguous tensors of the caller's, which may be on the model's GPU. */
int tz_run_into(tz_model *, const DLTensor *inputs, size_t input_count, const DLTensor *outputs,
                size_t output_count);

/* This thread's last failure. The text lasts until its next. */
const char *tz_error(void);

/* No call on the model may be in progress. Its outputs and its forks stay valid. */
void tz_free(tz_model *);

/* The same code and weights with a fresh state, as for a language model's next sequence. */
tz_model *tz_fork(tz_model *);

/* It lasts as long as its model. */
typedef struct {
  const char *name;
  DLDataType dtype;
  int32_t ndim;
  /* -1 for an extent that varies. */
  const int64_t *shape;
  /* As people read them, such as "int64" and "[batch, 2*length]". */
  const char *dtype_text, *shape_text;
} tz_tensor_info;

size_t tz_input_count(const tz_model *);
size_t tz_output_count(const tz_model *);
const tz_tensor_info *tz_input(const tz_model *, size_t index);
const tz_tensor_info *tz_output(const tz_model *, size_t index);

/* A language model's token. Its text may be part of a character in UTF-8; a special one's is "". */
typedef struct {
  const char *text;
  size_t length;
  int ends_generation;
} tz_token_info;

int tz_token(const tz_model *, int64_t id, tz_token_info *);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
