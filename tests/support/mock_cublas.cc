// cuBLAS's column-major product for the mock GPU, from float16 to float32 or float16 only.
#include <cuda.h>
#include <library_types.h>

#include <functional>

#if defined(__aarch64__)
using Half = __fp16;
#else
using Half = _Float16;
#endif
constexpr int INVALID_VALUE = 7, NOT_SUPPORTED = 15, COMPUTE_32F = 68;
static CUstream stream;

extern "C" {
char* mock_host_address(CUdeviceptr address, size_t bytes);
CUresult mock_enqueue(CUstream stream, double ms, std::function<void()> job);

int cublasCreate_v2(void** handle) { return *handle = &stream, 0; }
int cublasGetVersion_v2(void*, int* version) { return *version = 130000, 0; }
int cublasSetStream_v2(void*, CUstream given) { return stream = given, 0; }
int cublasSetWorkspace_v2(void*, CUdeviceptr at, size_t bytes) {
  return mock_host_address(at, bytes) ? 0 : INVALID_VALUE;
}

int cublasGemmStridedBatchedEx(void*, int turn_a, int turn_b, int m, int n, int k, float* alpha,
                               CUdeviceptr at_a, int a_type, int lda, long long a_step,
                               CUdeviceptr at_b, int b_type, int ldb, long long b_step, float* beta,
                               CUdeviceptr at_c, int c_type, int ldc, long long c_step, int batch,
                               int compute, int) {
  bool is_wide = c_type == CUDA_R_32F;
  if (a_type != CUDA_R_16F || b_type != a_type || compute != COMPUTE_32F) return NOT_SUPPORTED;
  if (!is_wide && c_type != a_type) return NOT_SUPPORTED;
  auto a = (Half*)mock_host_address(at_a, 2 * batch * m * k);
  auto b = (Half*)mock_host_address(at_b, 2 * batch * n * k);
  auto c = mock_host_address(at_c, (is_wide ? 4 : 2) * batch * m * n);
  if (!a || !b || !c || *alpha != 1 || *beta != 0) return INVALID_VALUE;
  if (lda < (turn_a ? k : m) || ldb < (turn_b ? n : k) || ldc < m) return INVALID_VALUE;
  return mock_enqueue(stream, turn_a ? 3 : 5, [=] {
    for (int z = 0; z < batch; ++z)
      for (int i = 0; i < m; ++i)
        for (int j = 0; j < n; ++j) {
          float sum = 0;
          for (int l = 0; l < k; ++l)
            sum += float(a[z * a_step + (turn_a ? l + i * lda : i + l * lda)]) *
                   float(b[z * b_step + (turn_b ? j + l * ldb : l + j * ldb)]);
          auto at = z * c_step + i + j * ldc;
          if (is_wide) ((float*)c)[at] = sum;
          else ((Half*)c)[at] = sum;
        }
  });
}

int cublasGemmEx(void* handle, int turn_a, int turn_b, int m, int n, int k, float* alpha,
                 CUdeviceptr a, int a_type, int lda, CUdeviceptr b, int b_type, int ldb,
                 float* beta, CUdeviceptr c, int c_type, int ldc, int compute, int algorithm) {
  return cublasGemmStridedBatchedEx(handle, turn_a, turn_b, m, n, k, alpha, a, a_type, lda, 0, b,
                                    b_type, ldb, 0, beta, c, c_type, ldc, 0, 1, compute, algorithm);
}
}
