/* Finds a GPU that can run the model, and gives it the code and the weights, once. */
#include "driver.h"

#include <dlfcn.h>

/* The driver's numbers. */
enum { PROCESSORS = 16, MAJOR = 75, MINOR = 76, MOST_SHARED = 97, DYNAMIC_SHARED = 8 };
enum { OUT_OF_MEMORY = 2, NON_BLOCKING = 1 };

int driver_failure(const struct gpu *gpu, const char *function, int status) {
  if (!status) return 0;
  if (status < 0) return fail("The NVIDIA driver is too old: it lacks %s. Upgrade it.", function);
  const char *name = 0;
  gpu->cuGetErrorName(status, &name);
  fail("The CUDA driver's %s failed with ", function);
  name ? fail_further("%s. ", name) : fail_further("error %d. ", status);
  return fail_further(status == OUT_OF_MEMORY ? "Free memory on the GPU, or use a smaller batch."
                                              : "Check the GPU and its driver with `nvidia-smi`.");
}

int enter(struct gpu *gpu) {
  pthread_mutex_lock(&gpu->turn);
  return CALL(gpu, cuCtxPushCurrent_v2, gpu->context) ? (pthread_mutex_unlock(&gpu->turn), -1) : 0;
}

void leave(struct gpu *gpu) {
  gpu->cuCtxPopCurrent_v2(&(handle){0});
  pthread_mutex_unlock(&gpu->turn);
}

/* It is never unloaded, since it has threads of its own. */
static int find_driver(struct gpu *gpu) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver)
    return fail("There is no GPU to use: no NVIDIA driver was found (libcuda.so.1). Use a machine "
                "with an NVIDIA GPU, or compile the model for its processor.");
#define FIND(name, ...) gpu->name = dlsym(driver, #name);
#define NEED(name, ...) if (!gpu->name) return driver_failure(gpu, #name, -1);
  DRIVER_FUNCTIONS(FIND) FURTHER_FUNCTIONS(FIND) DRIVER_FUNCTIONS(NEED)
  return CALL(gpu, cuInit, 0);
}

static int check_chip(const struct loaded *loaded, struct gpu *gpu, int ordinal) {
  int major, minor, shared;
  if (CALL(gpu, cuDeviceGet, &gpu->device, ordinal) ||
      CALL(gpu, cuDeviceGetAttribute, &major, MAJOR, gpu->device) ||
      CALL(gpu, cuDeviceGetAttribute, &minor, MINOR, gpu->device) ||
      CALL(gpu, cuDeviceGetAttribute, &shared, MOST_SHARED, gpu->device) ||
      CALL(gpu, cuDeviceGetAttribute, &gpu->processors, PROCESSORS, gpu->device))
    return -1;
  const struct about *about = loaded->about.at;
  const char *why = 0;
  int capability = 10 * major + minor;
  EACH(launch, loaded->launches)
  why = launch->shared_bytes > shared ? "has too little shared memory" : why;
  if (capability > about->capability && about->is_for_one_chip)
    why = "lacks some of its instructions";
  if (capability < about->capability) why = "is older";
  if (!why) return 0;
  return fail("The model was compiled for %s, and this GPU (sm_%d) %s. Compile it with --target "
              "cuda:sm_%d.", text_at(&loaded->program, about->target), capability, why, capability);
}

static int choose(struct loaded *loaded, struct gpu *gpu) {
  int count;
  if (CALL(gpu, cuDeviceGetCount, &count)) return -1;
  for (loaded->gpu = 0; loaded->gpu < count; loaded->gpu++)
    if (!check_chip(loaded, gpu, loaded->gpu))
      return CALL(gpu, cuDevicePrimaryCtxRetain, &gpu->context, gpu->device);
  return count ? -1 : fail("There is no GPU to use: the NVIDIA driver sees none.");
}

/* The driver refuses a cubin that is not for its chip, and can then build the PTX. */
static int load_code(const struct loaded *loaded, struct gpu *gpu) {
  const struct program *program = &loaded->program;
  for (word at = 0; at < loaded->images.count / 2; at++) {
    const struct image *images = loaded->images.at + 2 * at;
    if (gpu->cuModuleLoadData(gpu->modules + at, loaded->file.start + images[0].start) &&
        CALL(gpu, cuModuleLoadData, gpu->modules + at, loaded->file.start + images[1].start))
      return gpu->modules[at] = 0, fail_further(" If the driver is older than the nvcc that built "
                                                "these kernels, upgrade it.");
  }
  for (word at = 0; at < program->kernels.count; at++) {
    const struct launch *launch = loaded->launches.at + at;
    const char *name = text_at(program, program->kernels.at[at].name);
    if (CALL(gpu, cuModuleGetFunction, gpu->kernels + at, gpu->modules[launch->module], name) ||
        (launch->shared_bytes &&
         CALL(gpu, cuFuncSetAttribute, gpu->kernels[at], DYNAMIC_SHARED, launch->shared_bytes)))
      return -1;
  }
  return 0;
}

int start_gpu(struct loaded *loaded) {
  word modules = loaded->images.count / 2, bytes = loaded->about.at->weight_bytes;
  struct gpu *gpu = calloc(1, sizeof *gpu + (modules + loaded->launches.count) * sizeof(handle));
  if (!(loaded->device = gpu)) return fail_for_memory();
  gpu->modules = (handle *)(gpu + 1), gpu->kernels = gpu->modules + modules;
  pthread_mutex_init(&gpu->turn, 0);
  if (find_driver(gpu) || choose(loaded, gpu) || enter(gpu)) return -1;
  const char *weights = loaded->file.start + loaded->about.at->weights;
  int failed =
      CALL(gpu, cuStreamCreate, &gpu->stream, NON_BLOCKING) || load_code(loaded, gpu) ||
      CALL(gpu, cuMemAlloc_v2, &gpu->weights, GREATER(bytes, 1)) ||
      (bytes && CALL(gpu, cuMemcpyHtoDAsync_v2, gpu->weights, weights, bytes, gpu->stream)) ||
      CALL(gpu, cuStreamSynchronize, gpu->stream);
  leave(gpu);
  return -failed;
}

void end_gpu(struct loaded *loaded) {
  struct gpu *gpu = loaded->device;
  if (gpu && gpu->context && !gpu->cuCtxPushCurrent_v2(gpu->context)) {
    for (word at = 0; at < loaded->images.count / 2; at++)
      if (gpu->modules[at]) gpu->cuModuleUnload(gpu->modules[at]);
    if (gpu->weights) gpu->cuMemFree_v2(gpu->weights);
    if (gpu->stream) gpu->cuStreamDestroy_v2(gpu->stream);
    gpu->cuCtxPopCurrent_v2(&(handle){0});
  }
  if (gpu && gpu->context) gpu->cuDevicePrimaryCtxRelease_v2(gpu->device);
  free(gpu);
}
