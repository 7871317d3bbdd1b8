#include "errors.h"

#include <atomic>
#include <cstring>

#include "settings.h"

namespace null_gpu {

static thread_local cudaError_t last_error = cudaSuccess;
static std::atomic<cudaError_t> sticky_error{cudaSuccess};
static std::atomic<long> queries{0};  // since the fault switch was set

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t sticky_fault() { return sticky_error; }

cudaError_t injected_fault() {
  if (!is_set("NULL_GPU_FAULT")) {
    queries = 0;
    return cudaSuccess;
  }
  if (queries++ != setting("NULL_GPU_FAULT_AFTER", 0)) return cudaSuccess;
  log("%s fault injected", getenv("NULL_GPU_FAULT"));
  bool sticky = strcmp(getenv("NULL_GPU_FAULT"), "sticky") == 0;
  // Spent, until it is set again.
  unsetenv("NULL_GPU_FAULT");
  queries = 0;
  if (!sticky) return fail(cudaErrorLaunchFailure);
  sticky_error = cudaErrorAssert;
  return sticky_error;
}

}  // namespace null_gpu

using namespace null_gpu;

cudaError_t cudaPeekAtLastError() { return sticky_fault() ? sticky_fault() : last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}
