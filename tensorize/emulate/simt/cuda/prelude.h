// The part of CUDA C++ that generated kernels use, for the host's compiler.
#pragma once
#include <stdint.h>

#include <type_traits>

#include "hopper.h"

// The emulator's own code, whose accesses are not the kernel's.
#define SIMT_UNCHECKED __attribute__((no_sanitize_thread, noinline)) static
#define SIMT_INLINE __attribute__((always_inline)) inline
#define SIMT_CALLER \
  simt_site { __builtin_return_address(0), nullptr }

using uint3 = simt_index;
using dim3 = simt_index;
#define threadIdx (simt_here.thread)
#define blockIdx (simt_here.block)
#define blockDim (simt_here.block_size)
#define gridDim (simt_here.grid_size)
constexpr int warpSize = 32;

#define SIMT_VECTORS(name, T)                                                   \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct name##3 { T x, y, z; };                                                \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  SIMT_INLINE name##2 make_##name##2(T x, T y) { return {x, y}; }               \
  SIMT_INLINE name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }       \
  SIMT_INLINE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIMT_VECTORS(char, signed char)
SIMT_VECTORS(uchar, unsigned char)
SIMT_VECTORS(short, short)
SIMT_VECTORS(ushort, unsigned short)
SIMT_VECTORS(int, int)
SIMT_VECTORS(float, float)
SIMT_VECTORS(double, double)
SIMT_VECTORS(longlong, long long)
SIMT_VECTORS(ulonglong, unsigned long long)
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
SIMT_INLINE uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
SIMT_INLINE uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }
SIMT_INLINE uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) {
  return {x, y, z, w};
}

struct CUtensorMap {
  uint64_t opaque[16];
};

namespace ptx {

template <int BYTES>
using Bits = std::conditional_t<
    BYTES == 1, uint8_t,
    std::conditional_t<BYTES == 2, uint16_t, std::conditional_t<BYTES == 4, uint32_t, uint64_t>>>;
template <class T> SIMT_INLINE Word to_word(T value) {
  return __builtin_bit_cast(Bits<sizeof(T)>, value);
}
template <class T> SIMT_INLINE T from_word(Word word) {
  return __builtin_bit_cast(T, Bits<sizeof(T)>(word));
}

// Where a register lives, if `Declared` is a reference. A parameter that holds a copy does not
// outlast its function.
template <class Declared> SIMT_INLINE Word place_of(Declared value) {
  if constexpr (std::is_reference_v<Declared>) return Word(&value);
  else return 0;
}

// One statement of an asm block. Its results replace its first operands.
struct Results {
  Word word[4];
};
template <class Meaning, class... Words>
SIMT_UNCHECKED Results execute(Meaning meaning, const void* caller, Words... words) {
  Word operands[sizeof...(words) + 4];
  Word* next = operands;
  ((*next++ = words), ...);
  meaning(operands, simt_site{__builtin_return_address(0), caller});
  return {{operands[0], operands[1], operands[2], operands[3]}};
}

// All that a kernel takes by value are tensor maps. A `__grid_constant__` one is a reference here.
template <class Parameter> SIMT_UNCHECKED Parameter argument(Word word) {
  if constexpr (std::is_pointer_v<Parameter>) return Parameter(word);
  else return *(std::decay_t<Parameter>*)&tensor_map_at(word, {});
}

template <class... Parameters>
SIMT_UNCHECKED void call_kernel(void (*kernel)(Parameters...), const uint64_t* arguments) {
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  InOrder{kernel, argument<Parameters>(*arguments++)...};
}

template <class T, class Update>
SIMT_UNCHECKED T atomic(T* address, simt_site site, Update update) {
  simt_access(address, sizeof(T), sizeof(T), SIMT_ATOMIC, site);
  for (;;) {
    Word old = to_word(*address);
    if (compare_and_swap(address, sizeof(T), old, to_word(update(from_word<T>(old)))))
      return from_word<T>(old);
  }
}

}  // namespace ptx

SIMT_UNCHECKED void __syncthreads() { simt_barrier(SIMT_CALLER); }
SIMT_UNCHECKED void __syncwarp(unsigned mask = ~0u) { simt_warp_barrier(mask, SIMT_CALLER); }
SIMT_UNCHECKED void __threadfence() { simt_device_fence(); }
SIMT_UNCHECKED void __trap() { simt_fault(SIMT_CALLER, "trap", "the kernel called __trap"); }
// All lanes: the emulator's have no program counter in common.
SIMT_INLINE unsigned __activemask() { return ~0u; }
SIMT_UNCHECKED unsigned __ballot_sync(unsigned mask, int vote) {
  return ptx::ballot(mask, vote, SIMT_CALLER);
}
SIMT_UNCHECKED int __any_sync(unsigned mask, int vote) {
  return ptx::ballot(mask, vote, SIMT_CALLER) != 0;
}
SIMT_UNCHECKED int __all_sync(unsigned mask, int vote) {
  return ptx::ballot(mask, !vote, SIMT_CALLER) == 0;
}

#define SIMT_SHUFFLE(name, mode)                                                                   \
  template <class T> SIMT_UNCHECKED T name(unsigned mask, T value, int operand, int width = 32) {  \
    return ptx::from_word<T>(                                                                      \
        ptx::shuffle(ptx::Shuffle::mode, mask, ptx::to_word(value), operand, width, SIMT_CALLER)); \
  }
SIMT_SHUFFLE(__shfl_sync, index)
SIMT_SHUFFLE(__shfl_up_sync, up)
SIMT_SHUFFLE(__shfl_down_sync, down)
SIMT_SHUFFLE(__shfl_xor_sync, butterfly)

#define SIMT_ATOMIC_OF(name, result)                                                  \
  template <class T> SIMT_UNCHECKED T name(T* address, std::decay_t<T> value) {       \
    return ptx::atomic(address, SIMT_CALLER, [value](T old) -> T { return result; }); \
  }
SIMT_ATOMIC_OF(atomicAdd, old + value)
SIMT_ATOMIC_OF(atomicSub, old - value)
SIMT_ATOMIC_OF(atomicMin, value < old ? value : old)
SIMT_ATOMIC_OF(atomicMax, value > old ? value : old)
SIMT_ATOMIC_OF(atomicAnd, old& value)
SIMT_ATOMIC_OF(atomicOr, old | value)
SIMT_ATOMIC_OF(atomicXor, old ^ value)
SIMT_ATOMIC_OF(atomicExch, value)
SIMT_ATOMIC_OF(atomicInc, old >= value ? 0 : old + 1)
template <class T>
SIMT_UNCHECKED T atomicCAS(T* address, std::decay_t<T> expected, std::decay_t<T> value) {
  return ptx::atomic(address, SIMT_CALLER, [=](T old) { return old == expected ? value : old; });
}

SIMT_INLINE size_t __cvta_generic_to_shared(const void* address) {
  return (const char*)address - simt_shared_base();
}
SIMT_INLINE void* __cvta_shared_to_generic(size_t address) { return simt_shared_base() + address; }
template <class T> SIMT_INLINE T __ldg(const T* address) { return *address; }

SIMT_UNCHECKED void* simt_memcpy(void* to, const void* from, size_t bytes) {
  simt_access(from, bytes, 1, SIMT_READ, SIMT_CALLER),
      simt_access(to, bytes, 1, SIMT_WRITE, SIMT_CALLER);
  return __builtin_memcpy(to, from, bytes);
}
#define memcpy simt_memcpy

#include "numbers.h"
#include "wmma.h"
