// A stream runs its work in order. Streams do not slow each other down.
#pragma once

#include <cuda_runtime_api.h>
#include <pthread.h>

#include <deque>
#include <vector>

#include "activity.h"

// These structs are what CUDA's opaque handles point to.
struct CUgraph_st {
  unsigned long long id;
  std::vector<null_gpu::Work> nodes;
  cudaStreamCaptureMode mode;
  pthread_t thread;  // which began the capture
  bool invalidated = false;
};

struct CUstream_st {
  int device, id;
  null_gpu::Time busy_until = 0;
  std::deque<null_gpu::Time> pending{};  // when each queued piece of work ends
  cudaGraph_t capture = nullptr;         // takes the work in place of the queue
};

namespace null_gpu {

// The stream itself, given a handle that may stand for the default one.
cudaStream_t resolve(cudaStream_t handle);
std::vector<cudaStream_t>& all_streams();

// Books the work after all that is queued, or adds it to the graph being captured. Blocks while the queue is
// full.
cudaError_t submit(const Work& work, cudaStream_t handle, const Call& call);

void wait_for_stream(cudaStream_t stream);
void wait_for_device();

}  // namespace null_gpu
