// The process that kernels run in, so that none can harm the user's.
//
// Arguments: the descriptor of the file that is the device's memory, the number of host threads,
// and the libraries. Each line of input is a launch:
//   LIBRARY_NUMBER ENTRY GRID*3 BLOCK*3 WARP SHARED BLOCK_LIMIT COUNT ARGUMENT*COUNT
// An argument is OFFSET BYTES WRITABLE LENGTH WORD*LENGTH. If it has words, the kernel gets them
// by value in place of the address, which is added to the first.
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
  std::vector<uint64_t> record;
};

static Mapping map_argument(int memory) {
  size_t offset = read_number(), bytes = read_number(), lead = offset % sysconf(_SC_PAGESIZE);
  int writable = read_number();
  size_t length = MARGIN + lead + bytes;
  char* pages = (char*)reserve(length, PROT_NONE);
  char* start = pages + MARGIN / 2;
  if (bytes && mmap(start, lead + bytes, PROT_READ | (writable ? PROT_WRITE : 0),
                    MAP_SHARED | MAP_FIXED, memory, offset - lead) == MAP_FAILED)
    give_up("cannot map an argument");
  std::vector<uint64_t> record(read_number());
  for (uint64_t& word : record) word = read_number();
  if (!record.empty()) record[0] += uintptr_t(start + lead);
  return {pages, length, {start + lead, bytes, writable}, record};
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
  char symbol[1024];
  while (scanf("%d %1023s", &number, symbol) == 2 && number + 3 < argc) {
    void* library = dlopen(argv[number + 3], RTLD_NOW);
    void* entry = library ? dlsym(library, symbol) : nullptr;
    if (!entry) give_up(dlerror());
    simt_launch launch{(void (*)(const uint64_t*))entry};
    for (unsigned& extent : launch.grid) extent = read_number();
    for (unsigned& extent : launch.block) extent = read_number();
    launch.warp_size = read_number(), launch.dynamic_shared_bytes = read_number();
    launch.block_limit = read_number(), launch.buffer_count = read_number();
    launch.host_threads = atoi(argv[2]);
    std::vector<Mapping> mappings;
    std::vector<simt_buffer> buffers;
    std::vector<uint64_t> arguments;
    for (unsigned i = 0; i < launch.buffer_count; ++i) {
      const Mapping& made = mappings.emplace_back(map_argument(atoi(argv[1])));
      buffers.push_back(made.buffer);
      const void* given = made.record.empty() ? (void*)made.buffer.begin : made.record.data();
      arguments.push_back(uintptr_t(given));
    }
    launch.buffers = buffers.data(), launch.arguments = arguments.data();
    const simt_listener listener{entry, print_count, print_fault};
    if (simt_run(&launch, &listener)) break;
    puts("done"), fflush(stdout);
    for (const Mapping& mapping : mappings) munmap(mapping.pages, mapping.length);
  }
  return 0;
}
