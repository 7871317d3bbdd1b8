// torch's own kernels, and the calls that nvcc writes to register and launch them.
#include "kernels.h"

#include <cstring>
#include <unordered_map>

#include "devices.h"
#include "errors.h"
#include "settings.h"
#include "streams.h"

namespace null_gpu {

constexpr Time LAUNCH_COST = 3 * US;  // on the host
constexpr Time TIME_PER_BLOCK = 4;
constexpr double CYCLES_PER_NS = 1.7;

cudaError_t launch(const char* name, Time duration, cudaStream_t handle) {
  TRACE_CALL(cudaLaunchKernel_v7000);
  wait_until(call.start + LAUNCH_COST);
  return submit({Work::kernel, duration, name}, handle, call);
}

Time time_for(double flops) { return flops / setting("NULL_GPU_TFLOPS", 20) / 1000; }

struct Names : std::unordered_map<const void*, const char*> {};

static const char* name_of(const void* function) {
  Lock lock;
  auto found = the<Names>().find(function);
  return found == the<Names>().end() ? "kernel" : found->second;
}

// What stands between <<< and >>>.
struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};
static thread_local Configuration pushed;

}  // namespace null_gpu

using namespace null_gpu;

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3, void** arguments, size_t,
                             cudaStream_t handle) {
  const char* name = name_of(function);
  if (strstr(name, "spin_kernel"))  // torch.cuda._sleep(cycles)
    return launch(name, *static_cast<int64_t*>(arguments[0]) / CYCLES_PER_NS, handle);
  Time blocks = Time(grid.x) * grid.y * grid.z;
  return launch(name, setting("NULL_GPU_KERNEL_US", 2) * US + blocks * TIME_PER_BLOCK, handle);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                   unsigned) {
  return give(blocks, 2);
}

SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(__cudaRegisterVar)

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  Lock lock;
  the<Names>()[function] = name;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) { return give(kernel, function); }

cudaError_t __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  return give(&pushed, Configuration{grid, block, shared_bytes, stream});
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  return give(stream, pushed.stream);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"
