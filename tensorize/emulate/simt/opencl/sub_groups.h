// Intel's sub-group functions, under the extensions' names and under the compiler's older ones.
#pragma once

namespace cl {

// Matrix products and 2D blocks exist at the chip's smallest sub-group size only.
SIMT_UNCHECKED void require_lanes(unsigned lanes, simt_site site) {
  if (chip.smallest_sub_group != lanes)
    simt_fault(site, "operand", "this function is for chips with sub-groups of %u", lanes);
  if (!requires_sub_group_size || simt_here.lanes != lanes)
    simt_fault(site, "operand", "this function needs a kernel that requires sub-groups of %u",
               lanes);
}

SIMT_UNCHECKED void read_2d(Block block, Region region, void* to, simt_site site) {
  require_lanes(16, site), block_read_2d(block, region, to, site);
}

}  // namespace cl

#define SIMT_MAD(function, lanes, A, B, C, a_type, b_type, name)                               \
  SIMT_UNCHECKED C function(A a, B b, C sums) {                                                \
    cl::require_lanes(lanes, SIMT_CALLER);                                                     \
    cl::matrix_mad(cl::Element::a_type, cl::Element::b_type, lanes, &a, &b, &sums,             \
                   "dpas.m8n" #lanes name, SIMT_CALLER);                                       \
    return sums;                                                                               \
  }
#define SIMT_MADS(a_type, b_type, k, a_sign, B, C, name)                                       \
  SIMT_MAD(intel_sub_group_##a_type##_##b_type##_matrix_mad_##k, 8, a_sign##int8, B, C, a_type, \
           b_type, #k name)                                                                    \
  SIMT_MAD(intel_sub_group_##a_type##_##b_type##_matrix_mad_##k, 16, a_sign##short8, B, C,     \
           a_type, b_type, #k name)
SIMT_MADS(f16, f16, k16, , int8, float8, ".f16.f32")
SIMT_MADS(bf16, bf16, k16, , int8, float8, ".bf16.f32")
SIMT_MADS(i8, i8, k32, , int8, int8, ".s8s8.s32")
SIMT_MADS(i8, u8, k32, , uint8, int8, ".s8u8.s32")
SIMT_MADS(u8, i8, k32, u, int8, int8, ".u8s8.s32")
SIMT_MADS(u8, u8, k32, u, uint8, int8, ".u8u8.s32")
SIMT_MADS(i4, i4, k64, , int8, int8, ".s4s4.s32")
SIMT_MADS(i4, u4, k64, , uint8, int8, ".s4u4.s32")
SIMT_MADS(u4, i4, k64, u, int8, int8, ".u4s4.s32")
SIMT_MADS(u4, u4, k64, u, uint8, int8, ".u4u4.s32")
SIMT_MAD(intel_sub_group_tf32_tf32_matrix_mad_k8, 16, float4, float8, float8, tf32, tf32,
         "k8.tf32.f32")
SIMT_INLINE float8 __builtin_IB_sub_group16_fdpas_f_f_tf32_tf32_8_8(float8 c, float4 a, float8 b) {
  return intel_sub_group_tf32_tf32_matrix_mad_k8(a, b, c);
}

#define SIMT_BLOCK_READ(suffix, T, N)                                     \
  SIMT_UNCHECKED T##N intel_sub_group_block_read##suffix##N(const T* p) { \
    T##N words;                                                           \
    cl::block_read(&words, p, sizeof(T), N, SIMT_CALLER);                 \
    return words;                                                         \
  }
SIMT_BLOCK_READ(, uint, 2)
SIMT_BLOCK_READ(, uint, 4)
SIMT_BLOCK_READ(, uint, 8)
SIMT_BLOCK_READ(_us, ushort, 2)
SIMT_BLOCK_READ(_us, ushort, 4)
SIMT_BLOCK_READ(_us, ushort, 8)

// The older functions take each measure less one.
#define SIMT_READ_2D(name, older, T, N, arrangement, ...)                                        \
  SIMT_UNCHECKED void intel_sub_group_2d_block_read_##name(void* base, int width, int height,    \
                                                           int pitch, int2 at, T* to) {          \
    cl::read_2d({cl::Arrangement::arrangement, __VA_ARGS__},                                     \
                {(char*)base, width, height, pitch, at.x, at.y}, to, SIMT_CALLER);               \
  }                                                                                              \
  SIMT_UNCHECKED T##N __builtin_IB_subgroup_block_read_flat_##older(                             \
      long base, int width, int height, int pitch, int2 at) {                                    \
    T##N words;                                                                                  \
    cl::read_2d({cl::Arrangement::arrangement, __VA_ARGS__},                                     \
                {(char*)base, width + 1, height + 1, pitch + 1, at.x, at.y}, &words, SIMT_CALLER); \
    return words;                                                                                \
  }
SIMT_READ_2D(16b_8r16x2c, u16_m8k16v2, ushort, 16, plain, 2, 8, 16, 2)
SIMT_READ_2D(transform_16b_16r16x1c, transform_u16_k16, uint, 8, transform, 2, 16, 16, 1)
SIMT_READ_2D(transform_8b_32r16x1c, transform_u8_k32, uint, 8, transform, 1, 32, 16, 1)
SIMT_READ_2D(transpose_32b_16r8x1c, transpose_u32_k8, uint, 8, transpose, 4, 16, 8, 1)

// A prefetch changes nothing, but its address must be as good as a read's.
SIMT_UNCHECKED void intel_sub_group_2d_block_prefetch_16b_16r16x2c(void* base, int width,
                                                                   int height, int pitch, int2 at) {
  cl::read_2d({cl::Arrangement::prefetch, 2, 16, 16, 2},
              {(char*)base, width, height, pitch, at.x, at.y}, nullptr, SIMT_CALLER);
}
SIMT_UNCHECKED void __builtin_IB_lsc_prefetch_global_uchar(const uchar* base, int offset, int) {
  simt_access(base + offset, 1, 1, SIMT_READ, SIMT_CALLER);
}

template <class T> SIMT_UNCHECKED T intel_sub_group_shuffle_xor(T value, uint distance) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = cl::shuffle_xor(bits, distance, SIMT_CALLER);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
