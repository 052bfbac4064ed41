/* Runs under QEMU: loads a model's library, and calls it on memory that Python has laid out.
 *
 *   runner                                         prints the known answers
 *   runner LIBRARY PROGRAM MEMORY THREADS [TVM]... the last are TVM's libraries, if it needs them
 */
#include "cpu.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

/* No page is larger. */
enum { FENCE = 1 << 16, ALIGNMENT = 64 };
enum { KERNEL_FAILED = 10, SIGNALLED = 11, CANNOT_START = 12 };

/* The start of the memory. All of `items` but the counts are offsets in it. */
struct header { int64_t guard_before, slots, fences, items[]; };
static struct header *memory;

static void stop(const char *cause) {
  fprintf(stderr, "%s\n", cause ? cause : "unknown cause");
  exit(CANNOT_START);
}

static void report(int number, siginfo_t *info, void *context) {
  dprintf(1, "%d %ld\n", number, (char *)info->si_addr - (char *)memory);
  _exit(SIGNALLED);
}

/* A kernel's own memory: a note of its size, a fence, the bytes, and a fence. */
static void *allocate(int device, int id, uint64_t bytes, int code, int bits) {
  bytes += !bytes;
  size_t room = (bytes + FENCE - 1) / FENCE * FENCE, all = room + 4 * FENCE;
  char *mapped = mmap(0, all, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return 0;
  char *note = mapped + -(uintptr_t)mapped % FENCE, *data = note + 2 * FENCE;
  if (mprotect(note, FENCE, PROT_READ | PROT_WRITE) || mprotect(data, room, PROT_READ | PROT_WRITE))
    return 0;
  ((char **)note)[0] = mapped, ((char **)note)[1] = mapped + all;
  return memory->guard_before ? data : data + (room - bytes) / ALIGNMENT * ALIGNMENT;
}

static int release(int device, int id, void *data) {
  char **note = (char **)((uintptr_t)data / FENCE * FENCE - 2 * FENCE);
  return munmap(note[0], note[1] - note[0]);
}

static void *symbol(void *library, const char *name) {
  void *found = dlsym(library, name);
  if (!found) stop(dlerror());
  return found;
}

/* TVM's loader gives a library the functions that it calls by name. Tag 8 is a C string. */
static void load_as_module(const char *path) {
  struct any { int tag, unused; const void *value; } argument = {8, 0, path}, module = {0};
  struct text { const char *data; size_t size; } name = {"ffi.ModuleLoadFromFile", 22};
  int (*find)(struct text *, void **) = symbol(RTLD_DEFAULT, "TVMFFIFunctionGetGlobal");
  int (*call)(void *, struct any *, int, struct any *) = symbol(RTLD_DEFAULT, "TVMFFIFunctionCall");
  void *load = 0;
  if (find(&name, &load) || !load || call(load, &argument, 1, &module))
    stop("TVM's runtime did not load the library");
}

/* One row by four columns of signed bytes, with SME2's load. Older assemblers lack that. */
static int print_known_answers(void) {
  static const int8_t operands[1024] = {1, -2, 3, -4, 5, 6, -7, 8, 9, 10, 11, -12, -128, 127, 1, 2};
  int32_t sums[64] = {0};
  uint64_t bytes;
  if (!(getauxval(AT_HWCAP2) >> 37 & 1)) stop("it has no SME2");
  register const void *from asm("x0") = operands;
  asm volatile(".arch_extension sme\n smstart\n rdsvl %0, #1\n ptrue p0.b\n"
               ".inst 0x25207810 // ptrue pn8.b\n"
               ".inst 0xa0400000 // ld1b {z0.b, z1.b}, pn8/z, [x0]\n"
               "smopa za1.s, p0/m, p0/m, z0.b, z0.b\n mov w12, #1\n"
               "st1w {za1h.s[w12, 0]}, p0, [%2]\n smstop"
               : "=&r"(bytes) : "r"(from), "r"(sums)
               : "x12", "d8", "d9", "d10", "d11", "d12", "d13", "d14", "d15", "memory");
  printf("%lu %d %d %d %d\n", bytes * 8, sums[0], sums[1], sums[2], sums[3]);
  return 0;
}

static void *mapped(const char *path) {
  int file = open(path, O_RDWR);
  void *start = mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (start == MAP_FAILED) stop("the model's memory cannot be mapped");
  return start;
}

int main(int count, char **words) {
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  if (count == 1) return print_known_answers();

  struct program program;
  read_program(&program, mapped(words[2]));
  memory = mapped(words[3]);
  void **addresses = calloc(memory->slots + 1, sizeof *addresses);
  for (int64_t i = 0; i < memory->slots; i++) addresses[i] = (char *)memory + memory->items[i];
  for (int64_t i = 0; i < memory->fences; i++)
    if (mprotect((char *)memory + memory->items[memory->slots + i], FENCE, PROT_NONE))
      stop("the guard pages cannot be set");

  for (int i = 5; i < count; i++)
    if (!dlopen(words[i], RTLD_NOW | RTLD_GLOBAL)) stop(dlerror());
  void *library = dlopen(words[1], RTLD_NOW);
  if (!library) stop(dlerror());
  if (count > 5) load_as_module(words[1]);
  /* A flow's table of sizes is its last slot. */
  struct cpu_run run = {.program = &program, .kernels = find_kernels(&program, library),
                        .addresses = addresses, .table = addresses[GREATER(memory->slots, 1) - 1],
                        .threads = atoi(words[4])};
  if (!run.kernels) stop(last_error());
  void **allocator = dlsym(library, "__TVMBackendAllocWorkspace");
  void **releaser = dlsym(library, "__TVMBackendFreeWorkspace");
  if (allocator && releaser) *allocator = allocate, *releaser = release;

  struct sigaction action = {.sa_sigaction = report, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &action, 0), sigaction(SIGBUS, &action, 0), sigaction(SIGILL, &action, 0);
  _exit(run_steps(&run, program.flow_end) ? (dprintf(2, "%s\n", last_error()), KERNEL_FAILED) : 0);
}
