// The part of OpenCL C that generated kernels use, for the host's compiler.
#pragma once
#include <stdint.h>

#include <type_traits>

#include "instructions.h"

// The emulator's own code, whose accesses are not the kernel's.
#define SIMT_UNCHECKED __attribute__((no_sanitize_thread, noinline)) static
#define SIMT_INLINE __attribute__((always_inline)) inline
#define SIMT_CALLER \
  simt_site { __builtin_return_address(0), nullptr }

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned;
using ulong = unsigned long;
#if defined(__aarch64__)
using half = __fp16;
#else
using half = _Float16;
#endif

// Vectors are only moved whole.
#define SIMT_VECTOR(T, N) \
  struct alignas(N * sizeof(T)) T##N { T parts[N]; };
#define SIMT_VECTORS(T)                           \
  struct alignas(2 * sizeof(T)) T##2 { T x, y; }; \
  SIMT_VECTOR(T, 4) SIMT_VECTOR(T, 8) SIMT_VECTOR(T, 16)
SIMT_VECTORS(short)
SIMT_VECTORS(ushort)
SIMT_VECTORS(int)
SIMT_VECTORS(uint)
SIMT_VECTORS(float)
SIMT_VECTORS(half)

namespace cl {

struct Chip {
  unsigned smallest_sub_group;
  size_t local_bytes;
};
extern const Chip chip;

// What a kernel's attributes and declarations ask for. 0 asks for nothing.
struct Needs {
  simt_index work_group;
  unsigned sub_group;
  size_t local_bytes;
};
static __thread bool requires_sub_group_size __attribute__((tls_model("initial-exec")));

template <class... Parameters>
SIMT_UNCHECKED void call_kernel(void (*kernel)(Parameters...), const uint64_t* arguments,
                                Needs needs) {
  const simt_index given = simt_here.block_size, wanted = needs.work_group;
  if (wanted.x && (given.x != wanted.x || given.y != wanted.y || given.z != wanted.z))
    simt_fault({}, "launch", "its work-groups are not of the size that it requires");
  if (needs.sub_group && (needs.sub_group < chip.smallest_sub_group || needs.sub_group > 32))
    simt_fault({}, "launch", "the chip has no sub-groups of %u", needs.sub_group);
  if (needs.local_bytes > chip.local_bytes)
    simt_fault({}, "launch", "the chip has no %zu bytes of local memory", needs.local_bytes);
  requires_sub_group_size = needs.sub_group;
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, (Parameters)*arguments++...};
}

}  // namespace cl

#define SIMT_PART(field, axis) \
  size_t((axis) == 0 ? simt_here.field.x : (axis) == 1 ? simt_here.field.y : simt_here.field.z)
#define get_local_id(axis) SIMT_PART(thread, axis)
#define get_group_id(axis) SIMT_PART(block, axis)
#define get_local_size(axis) SIMT_PART(block_size, axis)
#define get_num_groups(axis) SIMT_PART(grid_size, axis)
#define get_global_id(axis) (get_group_id(axis) * get_local_size(axis) + get_local_id(axis))
SIMT_INLINE uint get_sub_group_local_id() { return simt_here.lane; }
SIMT_INLINE uint get_sub_group_id() {
  uint row = get_local_id(2) * get_local_size(1) + get_local_id(1);
  return (row * uint(get_local_size(0)) + uint(get_local_id(0))) >> __builtin_ctz(simt_here.lanes);
}

enum { CLK_LOCAL_MEM_FENCE = 1, CLK_GLOBAL_MEM_FENCE = 2 };
SIMT_UNCHECKED void barrier(uint fences) {
  if (!(fences & CLK_LOCAL_MEM_FENCE))
    simt_fault(SIMT_CALLER, "unsupported", "the emulator knows no barrier without a local fence");
  if (fences & CLK_GLOBAL_MEM_FENCE) simt_barrier(SIMT_CALLER);
  else simt_shared_barrier(SIMT_CALLER);
}

#include "numbers.h"
#include "sub_groups.h"
