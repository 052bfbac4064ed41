/* Loads a model's machine code from memory, and gives it our threads and our allocator. */
#include "cpu.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static void *cannot_load(const char *cause) {
  fail("Cannot load the model's code: %s. Check the process's limits (`ulimit -a`), or compile "
       "the model on this machine.", cause);
  return 0;
}

/* The loader takes a name that it knows for the same library, and descriptors are reused. */
static void spell_new_name(char *name, int file) {
  static _Atomic uint64_t opened;
  void *known;
  do {
    char *end = name + sprintf(name, "/proc/self/fd/");
    for (uint64_t number = ++opened; number; number /= 2)
      end = stpcpy(end, number & 1 ? "./" : "/");
    sprintf(end, "%d", file);
  } while ((known = dlopen(name, RTLD_NOW | RTLD_NOLOAD)) && !dlclose(known));
}

void *open_library(const void *content, size_t bytes, char name[NAME_BYTES]) {
  int file = memfd_create("tensorize-model", MFD_CLOEXEC);
  if (file < 0) return cannot_load(strerror(errno));
  ssize_t written = 0;
  for (size_t at = 0; at < bytes && written >= 0; at += written)
    written = write(file, (const char *)content + at, bytes - at);
  void *library = 0;
  if (written < 0) cannot_load(strerror(errno));
  else if (spell_new_name(name, file), !(library = dlopen(name, RTLD_NOW))) cannot_load(dlerror());
  close(file);
  return library;
}

static int find_text(struct dl_phdr_info *library, size_t size, void *data) {
  struct kernels *kernels = data;
  for (int at = 0; at < library->dlpi_phnum; at++) {
    const ElfW(Phdr) *segment = library->dlpi_phdr + at;
    const char *start = (const char *)library->dlpi_addr + segment->p_vaddr;
    const char *end = start + segment->p_memsz, *first = (const char *)kernels->at[0];
    if (segment->p_type == PT_LOAD && start <= first && first < end)
      return kernels->start = start, kernels->end = end, 1;
  }
  return 0;
}

static void note_loop(int64_t count) { local.passes = count; }
static void note_work(int64_t work, int64_t least) { local.is_small = work < least; }

/* A library has only the pointers that its kernels use. */
static void lend(void *library, const char *name, void *function) {
  void **pointer = dlsym(library, name);
  if (pointer) *pointer = function;
}

struct kernels *find_kernels(const struct program *program, void *library) {
  struct kernels *kernels =
      calloc(1, sizeof *kernels + (program->kernels.count + 1) * sizeof(void *));
  if (!kernels) return fail_for_memory(), NULL;
  for (word at = 0; at < program->kernels.count; at++)
    if (!(kernels->at[at] = dlsym(library, text_at(program, program->kernels.at[at].name))))
      return free(kernels), cannot_load(dlerror());
  dl_iterate_phdr(find_text, kernels);
  lend(library, "__TVMBackendParallelLaunch", share_out);
  lend(library, "__TVMBackendAllocWorkspace", borrow);
  lend(library, "__TVMBackendFreeWorkspace", give_back);
  lend(library, "tensorize_note_loop", note_loop);
  lend(library, "tensorize_note_work", note_work);
  count_pool_users(1);
  return kernels;
}

void free_kernels(struct kernels *kernels) {
  free(kernels);
  count_pool_users(-1);
}
