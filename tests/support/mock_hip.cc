// A libamdhip64, compiled against HIP's own header, that hands its work to the mock libcuda.
// MOCK_CHIPS lists its GPUs. Work is refused unless its stream's GPU is the current one.
#include <cuda.h>
#include <hip/hip_runtime_api.h>

#include <cstring>
#include <map>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float*, CUevent, CUevent);

static thread_local int current;
static thread_local hipError_t last_error;
static std::map<hipStream_t, int> owners;

static std::vector<std::string> chips() {
  std::istringstream listed(getenv("MOCK_CHIPS") ? getenv("MOCK_CHIPS") : "gfx942");
  std::vector<std::string> found;
  for (std::string chip; listed >> chip;) found.push_back(chip);
  return found;
}
static hipError_t failing(hipError_t error) { return error ? last_error = error : error; }

// The two drivers number their errors alike.
template <class Call> static hipError_t forward(Call call) {
  CUcontext context;
  cuDevicePrimaryCtxRetain(&context, 0), cuCtxPushCurrent(context);
  CUresult result = call();
  cuCtxPopCurrent(&context), cuDevicePrimaryCtxRelease(0);
  return failing(hipError_t(result));
}
#define FORWARD(call) return forward([&] { return call; })
#define ON_STREAM(call)                                                   \
  if (owners.at(stream) != current) return failing(hipErrorInvalidDevice); \
  FORWARD(call)
#define STREAM CUstream(stream)

extern "C" {
int mock_last_stream_device;

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }
const char* hipGetErrorName(hipError_t error) {
#define NAME(x) \
  if (error == x) return #x;
  NAME(hipErrorNoDevice)
  NAME(hipErrorInsufficientDriver)
  NAME(hipErrorInvalidDevice)
  NAME(hipErrorOutOfMemory)
  NAME(hipErrorIllegalAddress)
  NAME(hipErrorInvalidImage)
  return "hipErrorUnknown";
}
hipError_t hipRuntimeGetVersion(int* version) { return *version = 60342134, hipSuccess; }
hipError_t hipGetDeviceCount(int* count) {
  if (const char* error = getenv("MOCK_INIT_ERROR")) return failing(hipError_t(atoi(error)));
  return (*count = chips().size()) ? hipSuccess : failing(hipErrorNoDevice);
}
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  memset(properties, 'x', sizeof *properties);
  strcpy(properties->name, "Mock GPU");
  strcpy(properties->gcnArchName, (chips().at(device) + ":sramecc+:xnack-").c_str());
  return hipSuccess;
}
hipError_t hipGetDevice(int* device) { return *device = current, hipSuccess; }
hipError_t hipSetDevice(int device) { return current = device, hipSuccess; }

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  FORWARD(cuModuleLoadData((CUmodule*)module, image));
}
hipError_t hipModuleUnload(hipModule_t module) { FORWARD(cuModuleUnload(CUmodule(module))); }
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  FORWARD(cuModuleGetFunction((CUfunction*)function, CUmodule(module), name));
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz,
                                 unsigned bx, unsigned by, unsigned bz, unsigned shared,
                                 hipStream_t stream, void** parameters, void** extra) {
  // HIP has no limit to raise first.
  cuFuncSetAttribute(CUfunction(function), CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared);
  ON_STREAM(cuLaunchKernel(CUfunction(function), gx, gy, gz, bx, by, bz, shared, STREAM, parameters,
                           extra));
}

hipError_t hipMalloc(void** address, size_t bytes) {
  FORWARD(cuMemAlloc((CUdeviceptr*)address, bytes));
}
hipError_t hipFree(void* address) { FORWARD(cuMemFree(CUdeviceptr(address))); }
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, void* from, size_t bytes, hipStream_t stream) {
  ON_STREAM(cuMemcpyHtoDAsync(CUdeviceptr(to), from, bytes, STREAM));
}
hipError_t hipMemcpyDtoHAsync(void* to, hipDeviceptr_t from, size_t bytes, hipStream_t stream) {
  ON_STREAM(cuMemcpyDtoHAsync(to, CUdeviceptr(from), bytes, STREAM));
}
hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, size_t bytes,
                              hipStream_t stream) {
  ON_STREAM(cuMemcpyDtoDAsync(CUdeviceptr(to), CUdeviceptr(from), bytes, STREAM));
}
hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char byte, size_t bytes,
                            hipStream_t stream) {
  ON_STREAM(cuMemsetD8Async(CUdeviceptr(to), byte, bytes, STREAM));
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  hipError_t result = forward([&] { return cuStreamCreate((CUstream*)stream, flags); });
  return owners[*stream] = mock_last_stream_device = current, result;
}
hipError_t hipStreamDestroy(hipStream_t stream) { FORWARD(cuStreamDestroy(STREAM)); }
hipError_t hipStreamSynchronize(hipStream_t stream) { ON_STREAM(cuStreamSynchronize(STREAM)); }
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  ON_STREAM(cuStreamBeginCapture(STREAM, CUstreamCaptureMode(mode)));
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  ON_STREAM(cuStreamEndCapture(STREAM, (CUgraph*)graph));
}
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* out, hipGraph_t graph,
                                        unsigned long long flags) {
  FORWARD(cuGraphInstantiateWithFlags((CUgraphExec*)out, CUgraph(graph), flags));
}
hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream) {
  ON_STREAM(cuGraphLaunch(CUgraphExec(graph), STREAM));
}
hipError_t hipGraphExecDestroy(hipGraphExec_t graph) {
  FORWARD(cuGraphExecDestroy(CUgraphExec(graph)));
}
hipError_t hipGraphDestroy(hipGraph_t graph) { FORWARD(cuGraphDestroy(CUgraph(graph))); }

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  FORWARD(cuEventCreate((CUevent*)event, flags));
}
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  ON_STREAM(cuEventRecord(CUevent(event), STREAM));
}
hipError_t hipEventSynchronize(hipEvent_t event) { FORWARD(cuEventSynchronize(CUevent(event))); }
hipError_t hipEventElapsedTime(float* ms, hipEvent_t start, hipEvent_t stop) {
  FORWARD(cuEventElapsedTime(ms, CUevent(start), CUevent(stop)));
}
hipError_t hipEventDestroy(hipEvent_t event) { FORWARD(cuEventDestroy(CUevent(event))); }
}
