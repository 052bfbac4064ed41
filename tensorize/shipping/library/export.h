/* An export's model, as tensorize/shipping/model_file.py writes it, and the devices that run it. */
#ifndef TENSORIZE_EXPORT_H
#define TENSORIZE_EXPORT_H
#include "cpu.h"
#include "tensorize.h"

enum { MOST_MAP_RANK = 5 };

/* `capability` is 80 for sm_80, or 0 for a processor's code. */
struct about { word target, architecture, capability, is_for_one_chip, weights, weight_bytes; };
/* In CPUID, with the registers that the system must save; or, with no `leaf`, in a word of auxv. */
struct feature { word name, leaf, subleaf, source, bit, saved; };
/* A processor's library; or for each of a GPU's modules, its cubin and then its PTX. */
struct image { word start, bytes; };
struct element { word code, bits; };
/* A grid's first extent is 0 where it varies. */
/* `sharing_cluster` is the size of a persistent kernel's clusters, and 0 for any other. */
struct launch { word module, grid[3], block[3], shared_bytes, sharing_cluster, first_map, maps; };
struct tensor_map {
  word argument, offset, type, rank, swizzle, is_im2col, channels, pixels;
  word extents[MOST_MAP_RANK], strides[MOST_MAP_RANK], steps[MOST_MAP_RANK];
  word box[MOST_MAP_RANK], upper[MOST_MAP_RANK];
};
struct token { word text, length, is_stop; };

/* What a model and its forks share. */
struct loaded {
  struct block file;
  struct program program;
  TABLE(struct about) about;
  TABLE(struct feature) features;
  TABLE(struct image) images;
  /* Of the inputs, and then of the outputs. */
  TABLE(struct element) elements;
  TABLE(struct launch) launches;
  TABLE(struct tensor_map) maps;
  TABLE(struct token) tokens;
  TABLE(word) expected_sizes;
  tz_tensor_info *infos;
  const struct platform *platform;
  void *device;
  int threads, gpu;
  _Atomic int users;
};

/* A contiguous tensor. `copy` is ours to free. */
struct span { void *data, *copy; word bytes; int is_on_gpu; };
struct platform {
  int (*start)(struct loaded *);
  /* Also after a start that failed. */
  void (*end)(struct loaded *);
  struct session *(*new_session)(struct loaded *);
  int (*run)(struct session *, const struct span *inputs, const struct span *outputs);
};
extern const struct platform ON_CPU, ON_CUDA;

/* file.c */
int read_model(struct loaded *, const char *folder);

/* tensors.c. Each gives the caller's tensor as a span, once `check_tensor` has passed it. */
int check_tensor(const struct loaded *, const DLTensor *, const tz_tensor_info *, const char *role);
int take_input(const DLTensor *, const tz_tensor_info *, struct span *);
int take_output(const struct session *, word at, const DLTensor *, struct span *);
DLManagedTensor *new_output(const tz_tensor_info *, word bytes);
/* Gives it its shape, once the run is over. It may move. */
DLManagedTensor *finished(const struct session *, word at, DLManagedTensor *, word bytes);
#endif
