// A libcuda that runs kernels on the emulator. It is compiled against the toolkit's cuda.h, and is
// as strict as a driver may be: work waits for a synchronize, device addresses cannot be read by
// the host, and every call needs a current context. Its clock counts blocks, and measures nothing.
#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "cuda/machine/tensor_map.h"
#include "native/simt.h"

#undef cuEventElapsedTime  // drivers export the first version too, and old ones only that

using Work = std::vector<std::function<CUresult()>>;
struct CUstream_st {
  Work queued, captured;
  bool capturing;
};
struct CUgraph_st {
  Work work;
};
struct CUgraphExec_st {
  Work work;
};
struct CUevent_st {
  CUstream stream;
  double time = -1;
};
struct CUfunc_st {
  const void *entry, *run;
  unsigned lanes, cluster;
  std::vector<size_t> places;  // each parameter's offset and size
  bool hangs;
  int shared_limit = 48 << 10;
};
struct CUmod_st {
  std::map<std::string, CUfunc_st> functions;
};

constexpr CUdeviceptr DEVICE_BIT = 1ull << 62;
static std::map<CUdeviceptr, size_t> allocations;
static std::set<CUstream> streams;
static thread_local int context_depth;
static bool started;
static CUresult sticky;
static double clock_ms;
static int captures;
extern "C" {
int mock_handles, mock_graphs, mock_replays, mock_device_copies, mock_ptx_loads;
}
extern "C" int mock_context_depth() { return context_depth; }
extern "C" void mock_reset() { sticky = CUDA_SUCCESS; }

static int setting(const char* name, int usual) {
  return getenv(name) ? atoi(getenv(name)) : usual;
}
static int capability() { return setting("MOCK_CAPABILITY", 80); }

#define NEEDS(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error
#define IN_CONTEXT                       \
  NEEDS(context_depth, INVALID_CONTEXT); \
  if (sticky) return sticky
template <class T> static CUresult create(T** out, T* made) {
  return ++mock_handles, *out = made, CUDA_SUCCESS;
}
template <class T> static CUresult destroy(T* handle) {
  NEEDS(context_depth, INVALID_CONTEXT);
  return --mock_handles, delete handle, CUDA_SUCCESS;
}

// From the address to the end of its allocation.
static simt_buffer buffer_at(CUdeviceptr address) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin() || address > std::prev(after)->first + std::prev(after)->second)
    return {};
  return {(char*)(address & ~DEVICE_BIT),
          std::prev(after)->first + std::prev(after)->second - address, 1};
}
extern "C" char* mock_host_address(CUdeviceptr address, size_t bytes) {
  return buffer_at(address).bytes >= bytes ? buffer_at(address).begin : nullptr;
}

static CUresult enqueue(CUstream stream, std::function<CUresult()> job) {
  IN_CONTEXT;
  (stream->capturing ? stream->captured : stream->queued).push_back(job);
  return CUDA_SUCCESS;
}
extern "C" CUresult mock_enqueue(CUstream stream, double ms, std::function<void()> job) {
  return enqueue(stream, [=] { return clock_ms += ms, job(), CUDA_SUCCESS; });
}
static CUresult copy(void* to, const void* from, size_t bytes, CUstream stream) {
  NEEDS(to && from, INVALID_VALUE);
  return enqueue(stream, [=] { return memcpy(to, from, bytes), CUDA_SUCCESS; });
}

// What both kinds of tensor map have.
static CUresult encode(CUtensorMap* out, ptx::TensorMap map, CUtensorMapDataType type,
                       unsigned rank, void* address, const cuuint64_t* extents,
                       const cuuint64_t* strides, const cuuint32_t* steps,
                       CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                       CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  IN_CONTEXT;
  NEEDS(capability() >= 90 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE, NOT_SUPPORTED);
  NEEDS(out && uintptr_t(out) % 64 == 0 && extents && strides && steps, INVALID_VALUE);
  NEEDS(rank <= 5 && unsigned(promotion) <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B, INVALID_VALUE);
  auto narrow = [](unsigned value) { return std::min(value, 255u); };
  map.address = uint64_t(address), map.type = narrow(type), map.rank = rank;
  map.swizzle = narrow(swizzle), map.fills_with_nan = narrow(fill), map.seal = map.SEAL;
  for (unsigned d = 0; d < rank; ++d) {
    map.extents[d] = extents[d], map.steps[d] = narrow(steps[d]);
    if (d) map.strides[d - 1] = strides[d - 1];
  }
  NEEDS(!map.broken_rule(), INVALID_VALUE);
  return memcpy(out, &map, sizeof map), CUDA_SUCCESS;
}
static uint16_t box_side(unsigned elements) { return std::min(elements, 65535u); }
static_assert(ptx::TensorMap::F16 == int(CU_TENSOR_MAP_DATA_TYPE_FLOAT16) &&
              ptx::TensorMap::BF16 == int(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16) &&
              ptx::TensorMap::TF32 == int(CU_TENSOR_MAP_DATA_TYPE_TFLOAT32) &&
              CU_TENSOR_MAP_SWIZZLE_128B == 3 && sizeof(CUtensorMap) == sizeof(ptx::TensorMap));

extern "C" {
CUresult cuInit(unsigned) {
  if (int error = setting("MOCK_INIT_ERROR", 0)) return CUresult(error);
  static pid_t awake;
  if (std::exchange(awake, getpid()) != getpid()) sleep(setting("MOCK_START_SECONDS", 0));
  return (started = setting("MOCK_GPUS", 1)) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}
CUresult cuDriverGetVersion(int* version) {
  return *version = setting("MOCK_DRIVER_VERSION", 13000), CUDA_SUCCESS;
}
CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAME(x) \
  if (error == CUDA_ERROR_##x) return *name = "CUDA_ERROR_" #x, CUDA_SUCCESS;
  NAME(NO_DEVICE)
  NAME(INVALID_VALUE)
  NAME(INVALID_CONTEXT)
  NAME(OUT_OF_MEMORY)
  NAME(NOT_FOUND)
  NAME(NO_BINARY_FOR_GPU)
  NAME(UNSUPPORTED_PTX_VERSION)
  NAME(ILLEGAL_ADDRESS)
  NAME(INVALID_IMAGE)
  NAME(NOT_SUPPORTED)
  NAME(SYSTEM_NOT_READY)
  NAME(SYSTEM_DRIVER_MISMATCH)
  NAME(DEVICE_UNAVAILABLE)
  return *name = nullptr, CUDA_ERROR_INVALID_VALUE;
}
CUresult cuDeviceGetCount(int* count) {
  NEEDS(started, NOT_INITIALIZED);
  return *count = setting("MOCK_GPUS", 1), CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return *device = 100 + ordinal, CUDA_SUCCESS;
}
CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  return strncpy(name, "Mock GPU", length), CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  NEEDS(device >= 100, INVALID_DEVICE);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return *value = capability() / 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return *value = capability() % 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return *value = (capability() == 86 ? 99 : capability() < 90 ? 163 : 227) << 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return *value = setting("MOCK_MULTIPROCESSORS", 132), CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  NEEDS(!setting("MOCK_BUSY", 0), DEVICE_UNAVAILABLE);
  return ++mock_handles, *context = CUcontext(&started), CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return --mock_handles, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) {
  NEEDS(context == CUcontext(&started), INVALID_CONTEXT);
  return ++context_depth, CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext*) {
  NEEDS(context_depth, INVALID_CONTEXT);
  return --context_depth, CUDA_SUCCESS;
}

// MOCK_KERNELS lists, for each image that it may be given: IMAGE CAPABILITY RUNTIME LIBRARY SYMBOL
// ENTRY LANES COUNT PLACE*COUNT. A capability such as 90a is for that chip alone.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  IN_CONTEXT;
  CUmod_st found;
  bool is_ptx = memcmp(image, "\177ELF", 4);
  std::ifstream index(getenv("MOCK_KERNELS"));
  std::string path, chip, runtime, library, symbol, entry;
  for (unsigned lanes, cluster, count; index >> path >> chip >> runtime >> library >> symbol >>
                                       entry >> lanes >> cluster >> count;) {
    std::vector<size_t> places(count);
    for (size_t& number : places) index >> number;
    std::ifstream file(path);
    if (!std::equal(std::istreambuf_iterator<char>(file), {}, (const char*)image)) continue;
    const int built = std::stoi(chip);
    NEEDS(chip.back() != 'a' || built == capability(), NO_BINARY_FOR_GPU);
    NEEDS(built <= capability() && (is_ptx || built / 10 == capability() / 10), NO_BINARY_FOR_GPU);
    NEEDS(!is_ptx || !setting("MOCK_OLD_DRIVER", 0), UNSUPPORTED_PTX_VERSION);
    NEEDS(is_ptx || !setting("MOCK_NO_CUBINS", 0), INVALID_IMAGE);
    void* emulator = dlopen(runtime.c_str(), RTLD_NOW);
    NEEDS(emulator, INVALID_IMAGE);
    const auto open = (decltype(&simt_open))dlsym(emulator, "simt_open");
    found.functions[symbol] = {open(library.c_str(), entry.c_str()),
                               dlsym(emulator, "simt_run"),
                               lanes,
                               cluster,
                               places,
                               getenv("MOCK_HANGS") && symbol == getenv("MOCK_HANGS")};
  }
  NEEDS(!found.functions.empty(), INVALID_IMAGE);
  return mock_ptx_loads += is_ptx, create(module, new CUmod_st(found));
}
CUresult cuModuleUnload(CUmodule module) { return destroy(module); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  IN_CONTEXT;
  NEEDS(module->functions.count(name), NOT_FOUND);
  return *function = &module->functions[name], CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  NEEDS(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, INVALID_VALUE);
  return function->shared_limit = value, CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  IN_CONTEXT;
  NEEDS(bytes, INVALID_VALUE);
  NEEDS(bytes <= size_t(setting("MOCK_MEMORY", 1 << 30)), OUT_OF_MEMORY);
  void* memory = memset(aligned_alloc(256, (bytes + 511) / 256 * 256), 0xAB, bytes);
  return ++mock_handles, allocations[*address = CUdeviceptr(memory) | DEVICE_BIT] = bytes,
                                                                      CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr address) {
  NEEDS(context_depth, INVALID_CONTEXT);
  NEEDS(!captures, STREAM_CAPTURE_UNSUPPORTED);
  NEEDS(allocations.erase(address), INVALID_VALUE);
  return --mock_handles, free((void*)(address & ~DEVICE_BIT)), CUDA_SUCCESS;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  char* target = mock_host_address(to, bytes);
  NEEDS(target, INVALID_VALUE);
  std::string staged((const char*)from, bytes);  // pageable memory is read before the call returns
  return enqueue(stream, [=] { return staged.copy(target, bytes), CUDA_SUCCESS; });
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy(to, mock_host_address(from, bytes), bytes, stream);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return ++mock_device_copies,
         copy(mock_host_address(to, bytes), mock_host_address(from, bytes), bytes, stream);
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
  char* target = mock_host_address(to, bytes);
  NEEDS(target, INVALID_VALUE);
  return enqueue(stream, [=] { return memset(target, byte, bytes), CUDA_SUCCESS; });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  NEEDS(box && rank <= 5, INVALID_VALUE);
  ptx::TensorMap map{};
  std::transform(box, box + rank, map.box, box_side);
  return encode(out, map, type, rank, address, extents, strides, steps, interleave, swizzle,
                promotion, fill);
}
CUresult cuTensorMapEncodeIm2col(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank,
                                 void* address, const cuuint64_t* extents,
                                 const cuuint64_t* strides, const int* lower, const int* upper,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  NEEDS(lower && upper && rank >= 3 && rank <= 5, INVALID_VALUE);
  ptx::TensorMap map{};
  map.is_im2col = true, map.box[0] = box_side(channels), map.box[1] = box_side(pixels);
  std::copy_n(lower, rank - 2, map.lower), std::copy_n(upper, rank - 2, map.upper);
  return encode(out, map, type, rank, address, extents, strides, steps, interleave, swizzle,
                promotion, fill);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  IN_CONTEXT;
  return create(stream, *streams.insert(new CUstream_st{}).first);
}
CUresult cuStreamDestroy(CUstream stream) { return streams.erase(stream), destroy(stream); }
CUresult cuCtxSynchronize() {
  IN_CONTEXT;
  for (CUstream stream : streams) cuStreamSynchronize(stream);
  return sticky;
}
CUresult cuStreamSynchronize(CUstream stream) {
  IN_CONTEXT;
  NEEDS(!stream->capturing, STREAM_CAPTURE_UNSUPPORTED);
  for (auto& job : std::exchange(stream->queued, {})) sticky = sticky ? sticky : job();
  return sticky;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  IN_CONTEXT;
  NEEDS(!stream->capturing, ILLEGAL_STATE);
  return ++captures, stream->capturing = true, CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  NEEDS(stream->capturing, ILLEGAL_STATE);
  return --captures, stream->capturing = false,
                     create(graph, new CUgraph_st{std::exchange(stream->captured, {})});
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* out, CUgraph graph, unsigned long long) {
  IN_CONTEXT;
  return ++mock_graphs, create(out, new CUgraphExec_st{graph->work});
}
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  IN_CONTEXT;
  for (auto& job : graph->work) enqueue(stream, job);
  return ++mock_replays, CUDA_SUCCESS;
}
CUresult cuGraphExecDestroy(CUgraphExec graph) { return destroy(graph); }
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream,
                        void** parameters, void** extra) {
  NEEDS(
      gx && gy && gz && bx * by * bz - 1 < 1024 && int(shared) <= function->shared_limit && !extra,
      INVALID_VALUE);
  // Each is a pointer, or a tensor map, which starts with one.
  const std::vector<size_t>& places = function->places;
  std::vector<uint64_t> given(places.empty() ? 0 : (places.end()[-2] + places.back()) / 8);
  for (size_t i = 0; i < places.size(); i += 2)
    memcpy(&given[places[i] / 8], parameters[i / 2], places[i + 1]);
  return enqueue(stream, [=, kernel = *function] {
    if (kernel.hangs) {
      dprintf(STDERR_FILENO, "[process %d hangs]\n", getpid());
      while (true) pause();
    }
    std::vector<simt_buffer> buffers;
    std::vector<uint64_t> words = given;
    for (size_t i = 0; i < kernel.places.size(); i += 2) {
      uint64_t& address = words[kernel.places[i] / 8];
      address = uint64_t(buffers.emplace_back(buffer_at(address)).begin);
    }
    simt_launch launch{kernel.entry,
                       words.data(),
                       buffers.data(),
                       unsigned(buffers.size()),
                       {gx, gy, gz},
                       {bx, by, bz},
                       {kernel.cluster, 1, 1},
                       kernel.lanes,
                       shared,
                       1,
                       true};
    simt_listener silent{nullptr, [](void*, const char*, uint64_t) {},
                         [](void*, const char*, const char*, simt_site) {}};
    clock_ms += gx * gy * gz;
    auto run = (decltype(&simt_run))kernel.run;
    return run(&launch, &silent) ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
  });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  IN_CONTEXT;
  return create(event, new CUevent_st);
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return cuEventRecordWithFlags(event, stream, 0);
}
CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned flags) {
  NEEDS(stream->capturing == (flags == CU_EVENT_RECORD_EXTERNAL), ILLEGAL_STATE);
  return enqueue(event->stream = stream, [=] { return event->time = clock_ms, CUDA_SUCCESS; });
}
CUresult cuEventSynchronize(CUevent event) { return cuStreamSynchronize(event->stream); }
CUresult cuEventElapsedTime(float* ms, CUevent start, CUevent stop) {
  NEEDS(start->time >= 0 && stop->time >= 0, NOT_READY);
  return *ms = stop->time - start->time, CUDA_SUCCESS;
}
CUresult cuEventDestroy(CUevent event) { return destroy(event); }
}
