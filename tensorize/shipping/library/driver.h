/* What is used of the CUDA driver. It is found as the model loads, so nothing links with it. */
#ifndef TENSORIZE_DRIVER_H
#define TENSORIZE_DRIVER_H
#include "export.h"

#include <pthread.h>

typedef uint64_t address;
typedef void *handle;
/* Those that every model needs. */
#define DRIVER_FUNCTIONS(X) \
  X(cuInit, unsigned) \
  X(cuGetErrorName, int, const char **) \
  X(cuDeviceGetCount, int *) \
  X(cuDeviceGet, int *, int) \
  X(cuDeviceGetAttribute, int *, int, int) \
  X(cuDevicePrimaryCtxRetain, handle *, int) \
  X(cuDevicePrimaryCtxRelease_v2, int) \
  X(cuCtxPushCurrent_v2, handle) \
  X(cuCtxPopCurrent_v2, handle *) \
  X(cuModuleLoadData, handle *, const void *) \
  X(cuModuleUnload, handle) \
  X(cuModuleGetFunction, handle *, handle, const char *) \
  X(cuFuncSetAttribute, handle, int, int) \
  X(cuMemAlloc_v2, address *, size_t) \
  X(cuMemFree_v2, address) \
  X(cuMemcpyHtoDAsync_v2, address, const void *, size_t, handle) \
  X(cuMemcpyDtoHAsync_v2, void *, address, size_t, handle) \
  X(cuMemcpyDtoDAsync_v2, address, address, size_t, handle) \
  X(cuMemsetD8Async, address, unsigned char, size_t, handle) \
  X(cuStreamCreate, handle *, unsigned) \
  X(cuStreamDestroy_v2, handle) \
  X(cuStreamSynchronize, handle) \
  X(cuStreamBeginCapture_v2, handle, int) \
  X(cuStreamEndCapture, handle, handle *) \
  X(cuGraphInstantiateWithFlags, handle *, handle, unsigned long long) \
  X(cuGraphLaunch, handle, handle) \
  X(cuGraphDestroy, handle) \
  X(cuGraphExecDestroy, handle) \
  X(cuLaunchKernel, handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    handle, void **, void **)
/* And those that only some runs do. */
#define FURTHER_FUNCTIONS(X) \
  X(cuCtxSynchronize, void) \
  X(cuTensorMapEncodeTiled, void *, int, unsigned, address, const word *, const word *, \
    const int *, const int *, int, int, int, int) \
  X(cuTensorMapEncodeIm2col, void *, int, unsigned, address, const word *, const word *, \
    const int *, const int *, unsigned, unsigned, const int *, int, int, int, int)

/* One GPU's primary context, which other libraries share, with the model's code and weights. */
struct gpu {
#define POINTER(name, ...) int (*name)(__VA_ARGS__);
  DRIVER_FUNCTIONS(POINTER) FURTHER_FUNCTIONS(POINTER)
#undef POINTER
  pthread_mutex_t turn;
  int device, processors;
  handle context, stream, *modules, *kernels;
  address weights;
};

int driver_failure(const struct gpu *, const char *function, int status);
/* Gives -1 if it fails. */
#define CALL(gpu, function, ...) \
  driver_failure(gpu, #function, (gpu)->function ? (gpu)->function(__VA_ARGS__) : -1)

/* The driver is called between these. */
int enter(struct gpu *);
void leave(struct gpu *);
int start_gpu(struct loaded *);
void end_gpu(struct loaded *);
#endif
