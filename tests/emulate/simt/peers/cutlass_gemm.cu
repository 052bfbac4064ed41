// A GEMM from CUTLASS's builders. With DESCRIBE, this is a program that prints the launch, with
// made-up addresses in the kernel's parameters.
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/device_kernel.h>

using namespace cute;
using cutlass::half_t;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
namespace epilogue = cutlass::epilogue;
namespace gemm_ = cutlass::gemm;

#if CHIP == 90
using Chip = cutlass::arch::Sm90;
using Sides = Shape<_128, _64, _64>;
using Loop = gemm_::KernelTmaWarpSpecializedCooperative;
using Stores = epilogue::TmaWarpSpecializedCooperative;
#else
using Chip = cutlass::arch::Sm100;
using Sides = Shape<_256, _64, _64>;
using Loop = gemm_::KernelTmaWarpSpecialized2SmSm100;
using Stores = epilogue::TmaWarpSpecialized2Sm;
#endif
using Cluster = Shape<_2, _2, _1>;
using Unit = cutlass::arch::OpClassTensorOp;
using Epilogue = typename epilogue::collective::CollectiveBuilder<
    Chip, Unit, Sides, Cluster, epilogue::collective::EpilogueTileAuto, float, float, float,
    RowMajor, 4, float, RowMajor, 4, Stores>::CollectiveOp;
using Mainloop = typename gemm_::collective::CollectiveBuilder<
    Chip, Unit, half_t, RowMajor, 8, half_t, RowMajor, 8, float, Sides, Cluster,
    gemm_::collective::StageCount<3>, Loop>::CollectiveOp;
using Kernel = gemm_::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue>;

#ifndef DESCRIBE
extern "C" __global__ void __launch_bounds__(Kernel::MaxThreadsPerBlock, 1)
    product(const __grid_constant__ Kernel::Params parameters) {
  extern __shared__ char memory[];
  Kernel()(parameters, memory);
}
#else
#include "cuda/machine/tensor_map.h"

CUresult cuTensorMapEncodeTiled(CUtensorMap* made, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  ptx::TensorMap& map = *(ptx::TensorMap*)made = {uint64_t(address)};
  std::copy_n(extents, rank, map.extents), std::copy_n(strides, rank - 1, map.strides);
  std::copy_n(box, rank, map.box), std::copy_n(steps, rank, map.steps);
  map.type = type, map.rank = rank, map.swizzle = swizzle, map.seal = map.SEAL;
  return CUDA_SUCCESS;
}

template <class T> static T* address(uint64_t number) {
  return (T*)(0x7e5700000000 + (number << 24));
}

int main(int, char** sizes) {
  const int m = atoi(sizes[1]), n = atoi(sizes[2]), k = atoi(sizes[3]);
  const auto rows_of = [](int64_t length) { return make_stride(length, _1(), int64_t(0)); };
  Kernel::Arguments arguments{
      gemm_::GemmUniversalMode::kGemm,
      {m, n, k, 1},
      {address<half_t>(0), rows_of(k), address<half_t>(1), {_1(), int64_t(n), int64_t(0)}},
      {{2, 3}, address<float>(2), rows_of(n), address<float>(3), rows_of(n)}};
  arguments.hw_info.sm_count = 8;
  const Kernel::Params parameters = Kernel::to_underlying_arguments(arguments, nullptr);
  const dim3 grid = Kernel::get_grid_shape(parameters);
  printf("%u %u %u %u %d ", grid.x, grid.y, grid.z, Kernel::get_block_shape().x,
         Kernel::SharedStorageSize);
  for (size_t i = 0; i < sizeof parameters; ++i) printf("%02x", ((uint8_t*)&parameters)[i]);
}
#endif
