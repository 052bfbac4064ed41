// nvcuda::wmma, as the CUDA programming guide describes it.
#pragma once

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };
namespace precision {
struct tf32;
}
namespace experimental::precision {
struct s4;
struct u4;
}  // namespace experimental::precision

template <class T> struct Element;
#define SIMT_ELEMENT(T, name, Held)                    \
  template <> struct Element<T> {                      \
    static constexpr ptx::Type type = ptx::Type::name; \
    using Storage = Held;                              \
  };
SIMT_ELEMENT(half, f16, half)
SIMT_ELEMENT(nv_bfloat16, bf16, nv_bfloat16)
SIMT_ELEMENT(precision::tf32, tf32, float)
SIMT_ELEMENT(float, f32, float)
SIMT_ELEMENT(double, f64, double)
SIMT_ELEMENT(int, s32, int)
SIMT_ELEMENT(signed char, s8, signed char)
SIMT_ELEMENT(unsigned char, u8, unsigned char)
SIMT_ELEMENT(experimental::precision::s4, s4, int)
SIMT_ELEMENT(experimental::precision::u4, u4, unsigned)

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment {
  using Storage = typename Element<T>::Storage;
  static constexpr ptx::Type type = Element<T>::type;
  static constexpr bool is_b = std::is_same_v<Use, matrix_b>,
                        is_c = std::is_same_v<Use, accumulator>;
  static constexpr int rows = is_b ? N : M, columns = is_c ? N : K, bits = ptx::bits_of(type);
  static constexpr bool transposed = std::is_same_v<Layout, col_major> != is_b;
  static constexpr int num_elements = rows * columns / 32;
  static constexpr int num_storage_elements = num_elements * bits / (8 * sizeof(Storage));
  static_assert(!is_c || bits >= 32, "the emulator has no 16-bit accumulators");
  static_assert(bits >= 8 || !transposed, "4-bit fragments run along k");
  Storage x[num_storage_elements];
};

template <class F, class T> SIMT_UNCHECKED void fill_fragment(F& f, T value) {
  static_assert(F::bits >= 8, "the emulator does not fill 4-bit fragments");
  for (int i = 0; i < F::num_storage_elements; ++i) f.x[i] = value;
}

template <class F> SIMT_UNCHECKED void load_matrix_sync(F& f, const void* memory, unsigned stride) {
  static_assert(!F::is_c, "an accumulator is loaded with a layout");
  ptx::wmma_load(f.x, memory, stride, {F::rows, F::columns, F::bits}, F::transposed, SIMT_CALLER);
}

template <class F>
SIMT_UNCHECKED void load_matrix_sync(F& f, const void* memory, unsigned stride, layout_t layout) {
  ptx::wmma_load(f.x, memory, stride, {F::rows, F::columns, F::bits}, layout == mem_col_major,
                 SIMT_CALLER);
}

template <class F>
SIMT_UNCHECKED void store_matrix_sync(void* memory, const F& f, unsigned stride, layout_t layout) {
  ptx::wmma_store(f.x, memory, stride, {F::rows, F::columns, F::bits}, layout == mem_col_major,
                  SIMT_CALLER);
}

template <class C, class A, class B>
SIMT_UNCHECKED void mma_sync(C& d, const A& a, const B& b, const C& c, bool saturate = false) {
  if (saturate) ptx::unsupported("saturating WMMA", __builtin_return_address(0));
  ptx::wmma_mma(d.x, a.x, b.x, c.x, {C::rows, C::columns, A::columns, A::type, B::type, C::type},
                SIMT_CALLER);
}

SIMT_INLINE float __float_to_tf32(float x) {
  return __uint_as_float(ptx::to_tf32(__float_as_uint(x)));
}

}  // namespace nvcuda::wmma
