// All but the matrix instructions.
#include "instructions.h"

#include <cmath>
#include <cstring>

using amd::at_line;

AMD_EXPORT uint32_t amd_workitem(int axis) { return (&simt_here.thread.x)[axis]; }
AMD_EXPORT uint32_t amd_workgroup(int axis) { return (&simt_here.block.x)[axis]; }

// V_MBCNT: adds the number of bits that are set for lower lanes, in one half of a 64-bit mask.
AMD_EXPORT uint32_t amd_mbcnt(int half, uint32_t mask, uint32_t total) {
  uint64_t lower = (1ull << simt_here.lane) - 1;
  return total + __builtin_popcount(mask & uint32_t(lower >> 32 * half));
}

AMD_EXPORT void amd_barrier(int is_fenced, int64_t line) {
  if (!is_fenced)
    simt_fault(at_line(line), "race", "a barrier without fences does not wait for memory accesses");
  simt_barrier(at_line(line));
}

namespace amd {

struct Permutation {
  uint32_t address, value, result, lanes;
};

static void permute(void* const* lanes) {
  for (unsigned lane = 0, count = 64; lane < count; ++lane) {
    if (!lanes[lane]) continue;
    Permutation& own = *(Permutation*)lanes[lane];
    count = own.lanes;
    auto* other = (Permutation*)lanes[own.address / 4 % count];
    own.result = other ? other->value : 0;
  }
}

}  // namespace amd

// DS_BPERMUTE_B32: each lane reads from the one whose number, times 4, it gives.
AMD_EXPORT uint32_t amd_bpermute(uint32_t address, uint32_t value, uint32_t lanes, int64_t line) {
  amd::Permutation own{address, value, 0, lanes};
  simt_collective(amd::permute, &own, ~0ull >> (64 - lanes), at_line(line));
  return own.result;
}

// V_PERMLANEX16_B32: each lane reads from the other row of 16, where its four bits of the two
// selectors say.
AMD_EXPORT uint32_t amd_permlanex16(uint32_t value, uint32_t low, uint32_t high, int64_t line) {
  unsigned lane = simt_here.lane, chosen = (uint64_t(high) << 32 | low) >> lane % 16 * 4 & 15;
  amd::Permutation own{4 * (~lane & 16 | chosen), value, 0, 32};
  simt_aligned_collective(amd::permute, &own, at_line(line));
  return own.result;
}

namespace amd {

// The lane that a DPP control reads from, or a negative number if there is none.
static int source_of(int control, int lane, int64_t line) {
  const int row = lane & ~15, within = lane & 15, by = control & 15;
  if (control < 0x100) return lane & ~3 | control >> lane % 4 * 2 & 3;
  if (by && control >> 4 == 0x10) return within + by < 16 ? lane + by : -1;
  if (by && control >> 4 == 0x11) return within >= by ? lane - by : -1;
  if (by && control >> 4 == 0x12) return row | within - by & 15;
  switch (control) {
    case 0x140: return lane ^ 15;
    case 0x141: return lane ^ 7;
    case 0x142: return row - 1;
    case 0x143: return lane >= 32 ? 31 : -1;
  }
  simt_fault(at_line(line), "unsupported", "the emulator does not know the DPP control %#x", control);
}

static uint32_t read_from(unsigned lane, uint32_t value, int64_t line) {
  Permutation own{4 * lane, value, 0, simt_here.lanes};
  return simt_aligned_collective(permute, &own, at_line(line)), own.result;
}

}  // namespace amd

// V_READLANE_B32. With every lane active, V_READFIRSTLANE_B32 reads lane 0.
AMD_EXPORT uint32_t amd_readlane(uint32_t value, uint32_t lane, int64_t line) {
  return amd::read_from(lane, value, line);
}

// A move with DPP. Each bit of `rows` enables 16 lanes, and each of `banks` four of every 16.
AMD_EXPORT uint32_t amd_dpp(uint32_t old, uint32_t value, int control, int rows, int banks,
                            int reads_zero, int64_t line) {
  const int lane = simt_here.lane, source = amd::source_of(control, lane, line);
  const uint32_t read = amd::read_from(source < 0 ? lane : source, value, line);
  if (!(rows >> lane / 16 & banks >> lane / 4 % 4 & 1)) return old;
  return source >= 0 ? read : reads_zero ? 0 : old;
}

// DS_SWIZZLE_B32, within fours or by three masks of five bits.
AMD_EXPORT uint32_t amd_swizzle(uint32_t value, int pattern, int64_t line) {
  const int lane = simt_here.lane;
  if (pattern >> 8 == 0x80) return amd::read_from(amd::source_of(pattern & 255, lane, line), value, line);
  if (pattern >> 15)
    simt_fault(at_line(line), "unsupported", "the emulator does not know the swizzle %#x", pattern);
  const int source = (lane & pattern | pattern >> 5) ^ pattern >> 10;
  return amd::read_from(lane & 32 | source & 31, value, line);
}

// Where a buffer instruction goes. Past the resource's end, it reads zeros and writes nothing.
AMD_EXPORT void* amd_buffer(char* base, uint64_t size, uint32_t offset, uint32_t common,
                            int64_t bytes, int64_t alignment, int mode, int64_t line) {
  alignas(16) static thread_local char nowhere[16];
  if (offset >= size) return memset(nowhere, 0, sizeof nowhere);
  if (offset + bytes > size)
    simt_fault(at_line(line), "unsupported", "an access lies across the end of a buffer resource");
  return simt_access(base + offset + common, bytes, alignment, simt_mode(mode), at_line(line)),
         base + offset + common;
}

// V_EXP_F32 has no subnormal results.
AMD_EXPORT float amd_exp2(float x) {
  float power = std::exp2(x);
  return power < 0x1p-126f ? 0 : power;
}

AMD_EXPORT void amd_access(const void* address, int64_t bytes, int64_t alignment, int mode,
                           int64_t line) {
  simt_access(address, bytes, alignment, simt_mode(mode), at_line(line));
}

AMD_EXPORT void amd_private_access(const char* address, int64_t bytes, int64_t alignment,
                                   const char* array, int64_t array_bytes, int64_t line) {
  if (address < array || address + bytes > array + array_bytes)
    simt_fault(at_line(line), "out-of-bounds", "an index is outside its array");
  if (uintptr_t(address) & (alignment - 1))
    simt_fault(at_line(line), "misaligned", "misaligned access to a local array");
}

// All ones is a NaN, so that a register that was never written shows.
AMD_EXPORT void amd_poison(void* array, int64_t bytes) { memset(array, 0xff, bytes); }

AMD_EXPORT void amd_divisor(int is_zero, int64_t line) {
  if (is_zero) simt_fault(at_line(line), "operand", "integer division by zero");
}

AMD_EXPORT void amd_trap(int64_t line) {
  simt_fault(at_line(line), "trap", "the kernel called llvm.trap");
}

AMD_EXPORT void amd_unsupported(const char* what, int64_t line) {
  simt_fault(at_line(line), "unsupported", "the emulator does not know %s", what);
}
