// The process that kernels run in, so that none can harm the user's.
//
// Arguments: the descriptor of the file that is the device's memory, the number of host threads,
// and the libraries. Each line of input is a launch:
//   LIBRARY_NUMBER SYMBOL GRID*3 BLOCK*3 CLUSTER*3 WARP SHARED STRICT BLOCK_LIMIT PATIENCE
//   COUNT BUFFER*COUNT COUNT WORD*COUNT COUNT ADDRESS*COUNT
// A buffer is OFFSET BYTES WRITABLE ARGUMENT. The words are the parameters. An address is WORD
// BUFFER: where that buffer starts is added to that word.
// It is answered by lines `count N NAME`, then `done` or `fault KIND PLACE CALLER MESSAGE`.
// A place is an address in the library, or `line:NUMBER`.
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cinttypes>

#include "state.h"

namespace simt {

// Each argument is mapped on its own, so that an index past one does not land in its neighbour.
constexpr size_t MARGIN = size_t(1) << 30;

[[noreturn]] static void give_up(const char* why) { fprintf(stderr, "%s\n", why), _Exit(1); }

static uint64_t read_number() {
  uint64_t number;
  if (scanf("%" SCNu64, &number) != 1) give_up("malformed launch");
  return number;
}

struct Mapping {
  char* pages;
  size_t length;
  simt_buffer buffer;
};

static Mapping map_argument(int memory) {
  size_t offset = read_number(), bytes = read_number(), lead = offset % sysconf(_SC_PAGESIZE);
  const int writable = read_number(), argument = read_number();
  size_t length = MARGIN + lead + bytes;
  char* pages = (char*)reserve(length, PROT_NONE);
  char* start = pages + MARGIN / 2;
  if (bytes && mmap(start, lead + bytes, PROT_READ | (writable ? PROT_WRITE : 0),
                    MAP_SHARED | MAP_FIXED, memory, offset - lead) == MAP_FAILED)
    give_up("cannot map an argument");
  return {pages, length, {start + lead, bytes, writable, argument}};
}

// Of the call that returns there, within the kernel's library; 0 if it is elsewhere.
static size_t file_address(const void* code, void* entry) {
  Dl_info found, kernel;
  if (!code || !dladdr(code, &found) || !dladdr(entry, &kernel)) return 0;
  return found.dli_fbase == kernel.dli_fbase ? (char*)code - (char*)found.dli_fbase - 1 : 0;
}

static void print_count(void*, const char* name, uint64_t count) {
  printf("count %" PRIu64 " %s\n", count, name);
}

static void print_fault(void* entry, const char* kind, const char* message, simt_site site) {
  printf("fault %s ", kind);
  for (const void* place : {site.at, site.caller}) {
    if (place && size_t(place) < SIMT_MOST_LINES) printf("line:%zu ", size_t(place));
    else printf("%zx ", file_address(place, entry));
  }
  puts(message);
}

// A kernel that never ends must not outlive the process that waits for it.
static void* exit_with_listener(void*) {
  pollfd output{STDOUT_FILENO, 0, 0};
  while (poll(&output, 1, -1) < 1) {
  }
  _Exit(1);
}

}  // namespace simt

int simt_serve(int argc, char** argv) {
  using namespace simt;
  const rlimit no_core_dump{0, 0};
  setrlimit(RLIMIT_CORE, &no_core_dump);
  pthread_t watcher;
  pthread_create(&watcher, nullptr, exit_with_listener, nullptr);
  int number;
  for (char* symbol; scanf("%d %ms", &number, &symbol) == 2 && number + 3 < argc; free(symbol)) {
    simt_launch launch{simt_open(argv[number + 3], symbol)};
    if (!launch.kernel) give_up("a kernel cannot be loaded");
    for (unsigned* extents : {launch.grid, launch.block, launch.cluster})
      for (int axis = 0; axis < 3; ++axis) extents[axis] = read_number();
    launch.warp_size = read_number(), launch.dynamic_shared_bytes = read_number();
    launch.is_strict = read_number(), launch.block_limit = read_number();
    launch.patience_ms = read_number(), launch.buffer_count = read_number();
    launch.host_threads = atoi(argv[2]);
    std::vector<Mapping> mappings;
    std::vector<simt_buffer> buffers;
    for (unsigned i = 0; i < launch.buffer_count; ++i)
      buffers.push_back(mappings.emplace_back(map_argument(atoi(argv[1]))).buffer);
    std::vector<uint64_t> parameters(read_number());
    for (uint64_t& word : parameters) word = read_number();
    for (uint64_t left = read_number(); left; --left) {
      uint64_t& word = parameters[read_number()];
      word += uintptr_t(buffers[read_number()].begin);
    }
    launch.buffers = buffers.data(), launch.parameters = parameters.data();
    const simt_listener listener{(void*)launch.kernel, print_count, print_fault};
    if (simt_run(&launch, &listener)) break;
    puts("done"), fflush(stdout);
    for (const Mapping& mapping : mappings) munmap(mapping.pages, mapping.length);
  }
  return 0;
}
