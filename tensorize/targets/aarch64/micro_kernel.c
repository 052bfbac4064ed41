/* What a model's kernels need of a runtime, for an object file that stands alone. */
#include <stdint.h>
#include <stdlib.h>
#include <sys/auxv.h>

static void *allocate(int device, int id, uint64_t bytes, int code, int bits) {
  return aligned_alloc(64, (bytes / 64 + 1) * 64);
}

static int release(int device, int id, void *data) {
  free(data);
  return 0;
}

/* The caller's thread takes all tasks. */
static int launch(int (*run)(int, void *, void *), void *data, int asked) {
  struct { void *barrier; int tasks; } alone = {0, 1};
  return run(0, &alone, data);
}

void tensorize_next_loop(int64_t count) {}
void *__TVMBackendAllocWorkspace = allocate;
void *__TVMBackendFreeWorkspace = release;
void *__TVMBackendParallelLaunch = launch;

extern const char weights[] __attribute__((visibility("hidden")));
__asm__(".pushsection .rodata\n.p2align 6\nweights:\n.incbin \"weights.bin\"\n.popsection");
