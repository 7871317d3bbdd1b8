// A kernel computes nothing. It has a name, and takes time.
#pragma once

#include <cuda_runtime_api.h>

#include "clock.h"

namespace null_gpu {

cudaError_t launch(const char* name, Time duration, cudaStream_t handle);
Time time_for(double flops);

}  // namespace null_gpu
