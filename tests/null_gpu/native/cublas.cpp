// Matrix products take their FLOPs' time, whatever their type.
// cuBLAS's headers need the compiler's, so each function here declares only the leading arguments that it
// reads.
#include <cmath>
#include <cstdint>

#include "errors.h"
#include "kernels.h"

using namespace null_gpu;

constexpr int EXECUTION_FAILED = 13;   // CUBLAS_STATUS_EXECUTION_FAILED
constexpr int LAYOUT_BATCH_COUNT = 5;  // CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT

struct Handle {
  cudaStream_t stream = nullptr;
};

struct Layout {
  double elements;
  int batch = 1;
};

static int product(double multiply_adds, cudaStream_t stream) {
  return launch("null_gemm", 3 * US + time_for(2 * multiply_adds), stream) ? EXECUTION_FAILED : 0;
}

using Unread = const void*;

extern "C" {

int cublasCreate_v2(Handle** handle) { return give(handle, new Handle); }
int cublasSetStream_v2(Handle* handle, cudaStream_t stream) { return give(&handle->stream, stream); }
int cublasGetMathMode(Handle*, int* mode) { return give(mode, 0); }
int cublasGetPointerMode_v2(Handle*, int* mode) { return give(mode, 0); }
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetSmCountTarget)

#define DOT(name) \
  int name(Handle* handle, int n) { return product(n, handle->stream); }
DOT(cublasSdot_v2)
DOT(cublasDdot_v2)
DOT(cublasDotEx)

#define GEMV(name) \
  int name(Handle* handle, int, int m, int n) { return product(1.0 * m * n, handle->stream); }
GEMV(cublasSgemv_v2)
GEMV(cublasDgemv_v2)
GEMV(cublasCgemv_v2)

#define GEMM(name) \
  int name(Handle* handle, int, int, int m, int n, int k) { return product(1.0 * m * n * k, handle->stream); }
GEMM(cublasSgemm_v2)
GEMM(cublasDgemm_v2)
GEMM(cublasCgemm_v2)
GEMM(cublasSgemmEx)
GEMM(cublasGemmEx)

// The arguments that describe one operand come between the sizes and the batch.
#define BATCHED_GEMM(name, ...)                                                                     \
  int name(Handle* handle, int, int, int m, int n, int k, Unread, __VA_ARGS__, __VA_ARGS__, Unread, \
           __VA_ARGS__, int batch) {                                                                \
    return product(1.0 * m * n * k * batch, handle->stream);                                        \
  }
BATCHED_GEMM(cublasSgemmStridedBatched, Unread, int, int64_t)
BATCHED_GEMM(cublasDgemmStridedBatched, Unread, int, int64_t)
BATCHED_GEMM(cublasCgemmStridedBatched, Unread, int, int64_t)
BATCHED_GEMM(cublasGemmStridedBatchedEx, Unread, int, int, int64_t)

// cuBLASLt

static char any_descriptor;
int cublasLtMatmulDescCreate(void** descriptor) { return give(descriptor, &any_descriptor); }
int cublasLtMatmulPreferenceCreate(void** descriptor) { return give(descriptor, &any_descriptor); }
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)

int cublasLtMatrixLayoutCreate(Layout** layout, int, uint64_t rows, uint64_t columns) {
  return give(layout, new Layout{1.0 * rows * columns});
}

int cublasLtMatrixLayoutSetAttribute(Layout* layout, int attribute, const int* value) {
  return attribute == LAYOUT_BATCH_COUNT ? give(&layout->batch, *value) : 0;
}

int cublasLtMatrixLayoutDestroy(Layout* layout) {
  delete layout;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(Unread, Unread, Unread, Unread, Unread, Unread, Unread, int, Unread,
                                   int* found) {
  return give(found, 1);
}

// The three matrices hold m*k, k*n and m*n elements.
int cublasLtMatmul(Unread, Unread, Unread, Unread, Layout* a, Unread, Layout* b, Unread, Unread, Unread,
                   Unread, Layout* result, Unread, Unread, size_t, cudaStream_t stream) {
  return product(std::sqrt(a->elements * b->elements * result->elements) * result->batch, stream);
}

}  // extern "C"
