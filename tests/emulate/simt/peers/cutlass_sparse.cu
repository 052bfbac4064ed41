// CUTLASS's sparse GEMM for sm_80, on one tile of 64 by 64.
#include <cutlass/gemm/device/gemm_sparse.h>

using namespace cutlass;
using gemm::GemmShape;

template <class Factor, class Sum, int K>
__device__ void multiply(Factor* a, Factor* b, Sum* c, void* places, int k) {
  using Gemm = gemm::device::SparseGemm<
      Factor, layout::RowMajor, Factor, layout::ColumnMajor, Sum, layout::RowMajor, Sum,
      arch::OpClassTensorOp, arch::Sm80, GemmShape<64, 64, 2 * K>, GemmShape<32, 32, 2 * K>,
      GemmShape<16, 8, K>, epilogue::thread::LinearCombination<Sum, 4, Sum, Sum>,
      gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3>;
  using Kernel = typename Gemm::GemmKernel;
  const auto order = Gemm::LayoutE::packed({64, k / 2 / Gemm::kElementsPerElementE});
  const typename Kernel::Params parameters({64, 64, k}, {1, 1, 1}, {a, k / 2}, {b, k}, {c, 64},
                                           {c, 64}, {(typename Gemm::ElementE*)places, order});
  extern __shared__ int shared[];
  Kernel()(parameters, *(typename Kernel::SharedStorage*)shared);
}

extern "C" __global__ void halves(half_t* a, half_t* b, float* c, void* places, int k) {
  multiply<half_t, float, 32>(a, b, c, places, k);
}

extern "C" __global__ void bytes(int8_t* a, int8_t* b, int* c, void* places, int k) {
  multiply<int8_t, int, 64>(a, b, c, places, k);
}
