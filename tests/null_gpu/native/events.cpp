// An event fires when the work queued before it ends.
#include "devices.h"
#include "errors.h"
#include "graphs.h"
#include "streams.h"

using namespace null_gpu;

constexpr Time FIRING_DELAY = 2 * US;

struct CUevent_st {
  int device;
  Time fires = 0;                 // 0 until it is recorded
  cudaGraph_t capture = nullptr;  // in which it was recorded
};

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  RETURN_IF_FAILED(sticky_fault());
  need_context(__func__);
  return give(event, new CUevent_st{current_device});
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  TRACE_CALL(cudaEventRecord_v3020);
  RETURN_IF_FAILED(sticky_fault());
  cudaStream_t stream = resolve(handle);
  if (event->device != stream->device) return fail(cudaErrorInvalidResourceHandle);
  event->capture = stream->capture;
  event->fires = std::max(now() + FIRING_DELAY, stream->busy_until);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
  return cudaEventRecord(event, handle);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  TRACE_CALL(cudaEventQuery_v3020);
  RETURN_IF_FAILED(sticky_fault());
  RETURN_IF_FAILED(injected_fault());
  RETURN_IF_FAILED(forbidden_in_capture(__func__));
  return event->fires > now() ? fail(cudaErrorNotReady) : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  TRACE_CALL(cudaEventSynchronize_v3020);
  RETURN_IF_FAILED(sticky_fault());
  RETURN_IF_FAILED(forbidden_in_capture(__func__));
  wait_until(event->fires);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  RETURN_IF_FAILED(sticky_fault());
  if (!start->fires || !end->fires || start->device != end->device)
    return fail(cudaErrorInvalidResourceHandle);
  if (std::max(start->fires, end->fires) > now()) return fail(cudaErrorNotReady);
  return give(ms, double(end->fires - start->fires) / MS);
}

// To wait for an event of a capture is to join that capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  TRACE_CALL(cudaStreamWaitEvent_v3020);
  RETURN_IF_FAILED(sticky_fault());
  Lock lock;
  cudaStream_t stream = resolve(handle);
  if (event->capture && event->capture == capture_in_progress())
    stream->capture = event->capture;
  else
    stream->busy_until = std::max(stream->busy_until, event->fires);
  return cudaSuccess;
}
