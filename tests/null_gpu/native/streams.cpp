#include "streams.h"

#include "devices.h"
#include "errors.h"
#include "graphs.h"

namespace null_gpu {

// These follow real traces from NVIDIA cards.
constexpr size_t QUEUE_DEPTH = 1021;
constexpr int DEFAULT_STREAM_ID = 7;
constexpr Time START_DELAY = 4 * US, GAP_BETWEEN_WORK = 1 * US, WAKE_DELAY = 2 * US;

struct Streams {
  std::vector<cudaStream_t> all;  // each device's default stream comes first
  Streams() {
    for (int device = 0; device < MAX_DEVICES; device++)
      all.push_back(new CUstream_st{device, DEFAULT_STREAM_ID});
  }
};

std::vector<cudaStream_t>& all_streams() { return the<Streams>().all; }

cudaStream_t resolve(cudaStream_t handle) {
  if (handle && handle != cudaStreamLegacy && handle != cudaStreamPerThread) return handle;
  Lock lock;
  return all_streams()[current_device];
}

static Time when_there_is_room(cudaStream_t stream) {
  Lock lock;
  auto& pending = stream->pending;
  for (Time time = now(); !pending.empty() && pending.front() <= time;) pending.pop_front();
  return pending.size() < QUEUE_DEPTH ? 0 : pending.front();
}

cudaError_t submit(const Work& work, cudaStream_t handle, const Call& call) {
  RETURN_IF_FAILED(sticky_fault());
  need_context("queueing work");
  cudaStream_t stream = resolve(handle);
  if (stream->capture) return add_to_graph(stream->capture, work);
  wait_until(when_there_is_room(stream));
  Lock lock;
  Time start = std::max(now() + START_DELAY, stream->busy_until + GAP_BETWEEN_WORK);
  stream->busy_until = start + work.duration;
  stream->pending.push_back(stream->busy_until);
  trace_work(work, call, start, stream->device, stream->id);
  return cudaSuccess;
}

void wait_for_stream(cudaStream_t stream) { wait_until(stream->busy_until + WAKE_DELAY); }

static Time when_device_is_idle() {
  Lock lock;
  Time end = 0;
  for (cudaStream_t stream : all_streams())
    if (stream->device == current_device) end = std::max(end, stream->busy_until);
  return end;
}

void wait_for_device() { wait_until(when_device_is_idle() + WAKE_DELAY); }

}  // namespace null_gpu

using namespace null_gpu;

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  need_context(__func__);
  Lock lock;
  *stream = new CUstream_st{current_device, DEFAULT_STREAM_ID + int(all_streams().size())};
  all_streams().push_back(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return give(priority, 0); }
SUCCEEDS(cudaStreamDestroy)

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -5);
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  TRACE_CALL(cudaStreamQuery_v3020);
  RETURN_IF_FAILED(sticky_fault());
  return resolve(handle)->busy_until > now() ? fail(cudaErrorNotReady) : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  TRACE_CALL(cudaStreamSynchronize_v3020);
  RETURN_IF_FAILED(sticky_fault());
  cudaStream_t stream = resolve(handle);
  if (stream->capture) return invalidate(stream->capture, __func__);
  wait_for_stream(stream);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  TRACE_CALL(cudaDeviceSynchronize_v3020);
  RETURN_IF_FAILED(sticky_fault());
  need_context(__func__);
  if (cudaGraph_t graph = capture_in_progress()) return invalidate(graph, __func__);
  wait_for_device();
  return cudaSuccess;
}
