// An OpenCL layer that makes any device pass for the Intel GPU whose PCI id is MOCK_DEVICE_ID.
// It tells on stderr how each program is made.
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_layer.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

static cl_icd_dispatch ours;
static const cl_icd_dispatch* next;

static cl_int answer(const void* value, size_t size, size_t room, void* out, size_t* out_size) {
  if (out && room < size) return CL_INVALID_VALUE;
  if (out) memcpy(out, value, size);
  if (out_size) *out_size = size;
  return CL_SUCCESS;
}

static cl_ulong most_bytes() {
  return getenv("MOCK_ALLOCATION_BYTES") ? atoi(getenv("MOCK_ALLOCATION_BYTES")) : 1 << 30;
}

static void* allocate(cl_context context, cl_svm_mem_flags flags, size_t bytes, cl_uint alignment) {
  constexpr cl_svm_mem_flags UNRESTRICTED = 1 << 23;
  if (bytes > most_bytes() && !(flags & UNRESTRICTED)) return nullptr;
  return next->clSVMAlloc(context, flags & ~UNRESTRICTED, bytes, alignment);
}

static cl_int describe(cl_device_id device, cl_device_info question, size_t room, void* out,
                       size_t* size) {
  auto number = [&](auto value) { return answer(&value, sizeof value, room, out, size); };
  auto text = [&](const char* value) { return answer(value, strlen(value) + 1, room, out, size); };
  switch (question) {
    case CL_DEVICE_TYPE: return number(cl_device_type(CL_DEVICE_TYPE_GPU));
    case CL_DEVICE_VENDOR_ID: return number(cl_uint(0x8086));
    case CL_DEVICE_ID_INTEL: return number(cl_uint(atoi(getenv("MOCK_DEVICE_ID"))));
    case CL_DEVICE_MAX_MEM_ALLOC_SIZE: return number(most_bytes());
    case CL_DEVICE_NAME: return text("Mock GPU");
    case CL_DEVICE_EXTENSIONS: return text("cl_intel_subgroup_matrix_multiply_accumulate");
    default: return next->clGetDeviceInfo(device, question, room, out, size);
  }
}

static cl_int describe_platform(cl_platform_id platform, cl_platform_info question, size_t room,
                                void* out, size_t* size) {
  const char* vendor = getenv("MOCK_BROKEN_VENDOR");
  if (vendor && question == CL_PLATFORM_VENDOR)
    return answer(vendor, strlen(vendor) + 1, room, out, size);
  return next->clGetPlatformInfo(platform, question, room, out, size);
}

static cl_int list(cl_platform_id platform, cl_device_type type, cl_uint room, cl_device_id* out,
                   cl_uint* count) {
  if (getenv("MOCK_BROKEN_VENDOR")) return CL_OUT_OF_RESOURCES;
  return next->clGetDeviceIDs(platform, type, room, out, count);
}

static cl_program from_source(cl_context context, cl_uint count, const char** texts,
                              const size_t* lengths, cl_int* status) {
  fputs("[from source]\n", stderr);
  return next->clCreateProgramWithSource(context, count, texts, lengths, status);
}

// Its machine code is source that starts with a comment, and it refuses any other.
static cl_program from_binary(cl_context context, cl_uint, const cl_device_id*,
                              const size_t* lengths, const unsigned char** images, cl_int*,
                              cl_int* status) {
  if (images[0][0] != '/')
    return fputs("[binary refused]\n", stderr), *status = CL_INVALID_BINARY, nullptr;
  fputs("[from binary]\n", stderr);
  return next->clCreateProgramWithSource(context, 1, (const char**)images, lengths, status);
}

static cl_int build(cl_program program, cl_uint count, const cl_device_id* devices,
                    const char* options, void (*notify)(cl_program, void*), void* data) {
  fprintf(stderr, "[options %s]\n", options);
  std::string known = options;
  for (size_t at; (at = known.find("-cl-intel")) != known.npos;)
    known.erase(at, known.find(' ', at) - at);
  return next->clBuildProgram(program, count, devices, known.c_str(), notify, data);
}

extern "C" cl_int clGetLayerInfo(cl_layer_info question, size_t room, void* out, size_t* size) {
  cl_layer_api_version version = CL_LAYER_API_VERSION_100;
  if (question != CL_LAYER_API_VERSION) return CL_INVALID_VALUE;
  return answer(&version, sizeof version, room, out, size);
}

extern "C" cl_int clInitLayer(cl_uint entries, const cl_icd_dispatch* target, cl_uint* our_entries,
                              const cl_icd_dispatch** layer) {
  next = target;
  ours.clGetPlatformInfo = describe_platform;
  ours.clGetDeviceIDs = list;
  ours.clGetDeviceInfo = describe;
  ours.clCreateProgramWithSource = from_source;
  ours.clCreateProgramWithBinary = from_binary;
  ours.clSVMAlloc = allocate;
  ours.clBuildProgram = build;
  return *layer = &ours, *our_entries = sizeof ours / sizeof(void*), CL_SUCCESS;
}
