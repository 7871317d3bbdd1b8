// The few driver calls that torch makes: on contexts, and for the kernels that it compiles as it runs.
#include <cuda.h>
#include <dlfcn.h>

#include "devices.h"
#include "errors.h"
#include "kernels.h"

using namespace null_gpu;

struct CUctx_st {};
struct CUmod_st {};
struct CUfunc_st {};

static CUctx_st contexts[MAX_DEVICES];
static CUmod_st any_module;
static CUfunc_st any_function;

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

CUresult cuDriverGetVersion(int* version) { return answer(version, VERSION); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) { return answer(value, 0); }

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

CUresult cuModuleLoadData(CUmodule* module, const void*) { return answer(module, &any_module); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  return answer(function, &any_function);
}

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
  return CUresult(launch("null_jit_kernel", 3 * US, stream));
}
