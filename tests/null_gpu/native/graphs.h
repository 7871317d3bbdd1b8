// Stream capture, one graph at a time, and the calls that spoil it.
#pragma once

#include "streams.h"

namespace null_gpu {

cudaGraph_t capture_in_progress();
cudaError_t add_to_graph(cudaGraph_t graph, const Work& work);
cudaError_t invalidate(cudaGraph_t graph, const char* call);

// For calls that CUDA deems unsafe. Whether they spoil a capture depends on its mode and on the thread's.
cudaError_t forbidden_in_capture(const char* call);

}  // namespace null_gpu
