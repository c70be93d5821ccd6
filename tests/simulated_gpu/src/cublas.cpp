// cuBLAS and cuBLASLt: one kernel for each call, named as an H100's for that precision. A card may launch more.
#include <library_types.h>

#include "simulator.h"

using namespace simulator;

namespace {

constexpr int TF32_MATH_MODE = 3;      // CUBLAS_TF32_TENSOR_OP_MATH
constexpr int TF32_COMPUTE_TYPE = 77;  // CUBLAS_COMPUTE_32F_FAST_TF32

// A cuBLAS handle, or the description of a cuBLASLt product.
struct Settings {
  bool allows_tf32;
};

struct Layout {
  cudaDataType type;
  uint64_t rows, columns;
};

int gemm(const Settings *settings, cudaDataType type, double multiply_adds, bool is_aligned = true) {
  bool is_tf32 = type == CUDA_R_32F && settings->allows_tf32;
  bool is_half = type == CUDA_R_16F || type == CUDA_R_16BF;
  if (is_half && !is_aligned)
    return launch({"cutlass_75_tensorop_s1688gemm_f16_nn_align1", microseconds_for_products(3 * multiply_adds, true)});
  const char *name = is_half              ? "nvjet_tst_128x256_64x4_2x1_v_bz_TNT"
                     : is_tf32            ? "sm90_xmma_gemm_f32f32_tf32f32_f32_tn_n_tilesize128x128x32"
                     : type == CUDA_R_64F ? "sm90_xmma_gemm_f64f64_f64f64_f64_tn_n_tilesize64x64x16"
                                          : "sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize128x128x8_ffma";
  return launch({name, microseconds_for_products(multiply_adds, is_half || is_tf32)});
}

// The fast half-precision kernels need each row to begin on a multiple of 16 bytes.
bool rows_are_aligned(long left_stride, long right_stride) { return left_stride % 8 == 0 && right_stride % 8 == 0; }

int gemv(double multiply_adds) { return launch({"gemv2T_kernel_val", microseconds_for_threads(multiply_adds / 4)}); }
int dot(int length) { return launch({"dot_kernel", microseconds_for_threads(length / 4)}); }

}  // namespace

REPLACES int cublasCreate_v2(Settings **handle) {
  *handle = new Settings{};
  return SUCCESS;
}

REPLACES int cublasSetMathMode(Settings *handle, int mode) {
  handle->allows_tf32 = mode == TF32_MATH_MODE;
  return SUCCESS;
}

REPLACES int cublasSdot_v2(void *, int length) { return dot(length); }
REPLACES int cublasDdot_v2(void *, int length) { return dot(length); }
REPLACES int cublasDotEx(void *, int length) { return dot(length); }
REPLACES int cublasSgemv_v2(void *, int, int m, int n) { return gemv(1.0 * m * n); }
REPLACES int cublasDgemv_v2(void *, int, int m, int n) { return gemv(1.0 * m * n); }

REPLACES int cublasSgemm_v2(Settings *handle, int, int, int m, int n, int k) {
  return gemm(handle, CUDA_R_32F, 1.0 * m * n * k);
}

REPLACES int cublasDgemm_v2(Settings *handle, int, int, int m, int n, int k) {
  return gemm(handle, CUDA_R_64F, 1.0 * m * n * k);
}

REPLACES int cublasGemmEx(Settings *handle, int, int, int m, int n, int k, void *, void *, cudaDataType type,
                          int left_stride, void *, int, int right_stride) {
  return gemm(handle, type, 1.0 * m * n * k, rows_are_aligned(left_stride, right_stride));
}

REPLACES int cublasSgemmStridedBatched(Settings *handle, int, int, int m, int n, int k, void *, void *, int, long,
                                       void *, int, long, void *, void *, int, long, int batch) {
  return gemm(handle, CUDA_R_32F, 1.0 * batch * m * n * k);
}

REPLACES int cublasDgemmStridedBatched(Settings *handle, int, int, int m, int n, int k, void *, void *, int, long,
                                       void *, int, long, void *, void *, int, long, int batch) {
  return gemm(handle, CUDA_R_64F, 1.0 * batch * m * n * k);
}

REPLACES int cublasGemmStridedBatchedEx(Settings *handle, int, int, int m, int n, int k, void *, void *,
                                        cudaDataType type, int left_stride, long, void *, int, int right_stride, long,
                                        void *, void *, int, int, long, int batch) {
  return gemm(handle, type, 1.0 * batch * m * n * k, rows_are_aligned(left_stride, right_stride));
}

REPLACES int cublasLtCreate(Settings **handle) { return cublasCreate_v2(handle); }

REPLACES int cublasLtMatmulDescCreate(Settings **product, int compute_type) {
  *product = new Settings{compute_type == TF32_COMPUTE_TYPE};
  return SUCCESS;
}

REPLACES int cublasLtMatmulDescDestroy(Settings *product) {
  delete product;
  return SUCCESS;
}

REPLACES int cublasLtMatrixLayoutCreate(Layout **layout, cudaDataType type, uint64_t rows, uint64_t columns) {
  *layout = new Layout{type, rows, columns};
  return SUCCESS;
}

REPLACES int cublasLtMatrixLayoutDestroy(Layout *layout) {
  delete layout;
  return SUCCESS;
}

REPLACES int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int, void *,
                                            int *algorithms_found) {
  *algorithms_found = 1;
  return SUCCESS;
}

REPLACES int cublasLtMatmul(void *, Settings *product, void *, void *, Layout *left, void *, void *, void *, void *,
                            Layout *result) {
  return gemm(product, left->type, 1.0 * left->rows * left->columns * result->columns,
              rows_are_aligned(left->rows, result->rows));
}
