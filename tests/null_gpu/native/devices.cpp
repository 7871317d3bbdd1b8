// The runtime's calls on devices. Each has the shape of an H100.
#include "devices.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "errors.h"
#include "memory.h"
#include "settings.h"

namespace null_gpu {

static bool contexts[MAX_DEVICES];

void need_context(const char* call, int device) {
  if (contexts[device]) return;
  contexts[device] = true;
  log("context created on GPU %d by %s", device, call);
}

bool has_context(int device) { return contexts[device]; }

static int device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && (!*visible || *visible == '-')) return 0;
  return std::min<int>(setting("NULL_GPU_COUNT", 1), MAX_DEVICES);
}

static cudaDeviceProp properties() {
  cudaDeviceProp device{};
  strcpy(device.name, "Null GPU");
  device.major = 9;
  device.totalGlobalMem = device_bytes();
  device.multiProcessorCount = 132;
  device.warpSize = 32;
  device.maxThreadsPerBlock = 1024;
  device.maxThreadsPerMultiProcessor = 2048;
  device.maxBlocksPerMultiProcessor = 32;
  device.sharedMemPerBlock = 49152;
  device.sharedMemPerBlockOptin = device.sharedMemPerMultiprocessor = 232448;
  device.regsPerBlock = device.regsPerMultiprocessor = 65536;
  device.maxThreadsDim[0] = device.maxThreadsDim[1] = 1024;
  device.maxThreadsDim[2] = 64;
  device.maxGridSize[0] = INT32_MAX;
  device.maxGridSize[1] = device.maxGridSize[2] = 65535;
  device.l2CacheSize = 50 << 20;
  device.unifiedAddressing = 1;
  return device;
}

static int attribute(cudaDeviceAttr which) {
  cudaDeviceProp device = properties();
  switch (which) {
    case cudaDevAttrMultiProcessorCount: return device.multiProcessorCount;
    case cudaDevAttrComputeCapabilityMajor: return device.major;
    case cudaDevAttrComputeCapabilityMinor: return device.minor;
    case cudaDevAttrWarpSize: return device.warpSize;
    case cudaDevAttrMaxGridDimX: return device.maxGridSize[0];
    case cudaDevAttrMaxSharedMemoryPerBlock: return device.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return device.sharedMemPerBlockOptin;
    case cudaDevAttrMaxRegistersPerBlock: return device.regsPerBlock;
    default: return 1024;  // most others are limits, and any generous one will do
  }
}

}  // namespace null_gpu

using namespace null_gpu;

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) { return give(device, current_device); }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice);
  current_device = device;
  need_context(__func__);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) { return give(device, properties()); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return give(value, attribute(which));
}
cudaError_t cudaDriverGetVersion(int* version) { return give(version, VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, VERSION); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }

SUCCEEDS(cudaProfilerStart)
SUCCEEDS(cudaProfilerStop)
