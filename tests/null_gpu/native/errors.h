// How calls succeed and fail.
#pragma once

#include <cuda_runtime_api.h>

namespace null_gpu {

// Returns the error, and keeps it for this thread's cudaGetLastError.
cudaError_t fail(cudaError_t error);

// The fault switch, NULL_GPU_FAULT. An event query asks whether it is the one to fail.
cudaError_t injected_fault();
// After a sticky fault, every call that needs the device fails.
cudaError_t sticky_fault();

// The whole of a call that only fills in its result.
template <typename Result, typename Value>
cudaError_t give(Result* result, Value value) {
  *result = value;
  return cudaSuccess;
}

}  // namespace null_gpu

// A call with nothing to do, whatever its arguments. Success is 0 in every CUDA library.
#define SUCCEEDS(name)              \
  int succeeds_##name() asm(#name); \
  int succeeds_##name() { return 0; }

#define RETURN_IF_FAILED(call) \
  if (cudaError_t error = (call)) return error
