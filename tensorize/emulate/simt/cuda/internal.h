// What the instructions share with each other, and not with kernels.
#pragma once
#include "hopper.h"

namespace ptx {

constexpr unsigned WARP_GROUP = 128, WARP_GROUPS = 8;

// The block's one `State`, which starts as `State{}`.
template <class State> State& of_block() {
  static thread_local State state;
  static thread_local uint64_t serial;
  if (serial != simt_block_serial()) state = State{}, serial = simt_block_serial();
  return state;
}

// Each 128 bytes of shared memory hold eight chunks. A swizzle of 1, 2 or 3 bits (a span of 32, 64
// or 128 bytes) XORs a chunk's number with as many low bits of the number of its 128 bytes.
inline uint32_t swizzled(uint32_t address, unsigned bits) {
  return address ^ (address >> 7 & (1 << bits) - 1) << 4;
}

// A copy that signals the barrier asks when it will be known to be over, and then counts its bytes.
simt_event mbarrier_copy_event(char* barrier, simt_site site);
void mbarrier_complete_bytes(char* barrier, uint32_t bytes, simt_site site);

// sums[m][n] += a[m][k] * b[n][k], for a product of any size that wgmma has.
void multiply_by_warp_group(Product product, const void* a, const void* b, void* sums);

}  // namespace ptx
