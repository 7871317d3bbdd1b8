// The few driver calls that torch and Triton make: on contexts, and for kernels that are compiled as they run.
#include <cuda.h>
#include <dlfcn.h>

#include <string>

#include "devices.h"
#include "errors.h"
#include "kernels.h"

using namespace null_gpu;

struct CUctx_st {};
struct CUmod_st {};
struct CUfunc_st {
  std::string name;
};

static CUctx_st contexts[MAX_DEVICES];
static CUmod_st any_module;

template <typename Result, typename Value>
static CUresult answer(Result* result, Value value) {
  *result = value;
  return CUDA_SUCCESS;
}

static CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  if (status) *status = cudaDriverEntryPointSuccess;
  return give(function, found ? found : reinterpret_cast<void*>(unsupported));
}

// NVRTC asks for this, to use the driver's cache.
CUresult cuGetExportTable(const void**, const CUuuid*) { return unsupported(); }

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)

CUresult cuDriverGetVersion(int* version) { return answer(version, VERSION); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(which), device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, has_context(device));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  need_context(__func__, device);
  return answer(context, &contexts[device]);
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return answer(context, has_context(current_device) ? &contexts[current_device] : nullptr);
}

CUresult cuCtxGetLimit(size_t* value, CUlimit) { return answer(value, 1 << 20); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, current_device); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  return answer(text, cudaGetErrorString(cudaError_t(error)));
}

// Device memory is the host's, so every address is its own.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return unsupported();
  return answer(static_cast<CUdeviceptr*>(value), address);
}

CUresult cuModuleLoad(CUmodule* module, const char*) { return answer(module, &any_module); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return answer(module, &any_module); }

// Never freed, since a trace may name the kernel after its module has gone.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  return answer(function, new CUfunc_st{name});
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return answer(value, 1024);
  return answer(value, which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void**, void**) {
  return CUresult(launch(function->name.c_str(), 3 * US, stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
  return CUresult(launch(function->name.c_str(), 3 * US, config->hStream));
}
