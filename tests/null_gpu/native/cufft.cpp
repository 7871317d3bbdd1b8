// Fourier transforms take the time of 5 n log2(n) FLOPs. Each function declares only the arguments that it
// reads.
#include <cmath>
#include <map>

#include "devices.h"
#include "errors.h"
#include "kernels.h"

using namespace null_gpu;

constexpr int EXECUTION_FAILED = 6;  // CUFFT_EXEC_FAILED

struct Plan {
  double flops = 0;
  cudaStream_t stream = nullptr;
};

static Plan& plan(int handle) {
  Lock lock;
  return the<std::map<int, Plan>>()[handle];
}

using Unread = const void*;

extern "C" {

int cufftCreate(int* handle) {
  static int plans = 0;
  Lock lock;
  return give(handle, ++plans);
}

int cufftXtMakePlanMany(int handle, int rank, const int64_t* sizes, Unread, int64_t, int64_t, int, Unread,
                        int64_t, int64_t, int, int64_t batch, size_t* workspace) {
  double points = 1;
  for (int axis = 0; axis < rank; axis++) points *= sizes[axis];
  plan(handle).flops = 5 * points * std::log2(points) * batch;
  return give(workspace, 0);
}

int cufftSetStream(int handle, cudaStream_t stream) { return give(&plan(handle).stream, stream); }

int cufftXtExec(int handle) {
  return launch("null_fft", 5 * US + time_for(plan(handle).flops), plan(handle).stream) ? EXECUTION_FAILED
                                                                                        : 0;
}

SUCCEEDS(cufftDestroy)
SUCCEEDS(cufftSetAutoAllocation)
SUCCEEDS(cufftSetWorkArea)

}  // extern "C"
