// Copies take virtual time, but their bytes move at once. So no race shows here.
#include <cstring>

#include "errors.h"
#include "memory.h"
#include "settings.h"
#include "streams.h"

using namespace null_gpu;

constexpr size_t STAGED_BYTES = 64 << 10;  // a pageable upload up to this size does not wait
constexpr size_t SMALL_COPY_BYTES = 4 << 10, SMALL_FILL_BYTES = 1 << 20;
constexpr double PAGEABLE_GB_S = 8, PINNED_GB_S = 25, ON_DEVICE_GB_S = 1000, FILL_GB_S = 2000;

static cudaError_t copy(void* target, const void* source, size_t bytes, cudaStream_t handle, const Call& call,
                        bool blocking = false) {
  Place from = place_of(source), to = place_of(target);
  bool pageable = from.memory == Memory::pageable || to.memory == Memory::pageable;
  bool download = from.memory == Memory::device && to.memory != Memory::device;
  bool on_device = from.memory == Memory::device && to.memory == Memory::device && from.device == to.device;
  double speed = on_device ? ON_DEVICE_GB_S : pageable ? PAGEABLE_GB_S : PINNED_GB_S;

  cudaStream_t stream = resolve(handle);
  RETURN_IF_FAILED(submit({Work::copy, 1500 + Time(bytes / speed), nullptr, bytes, from, to}, stream, call));
  if (stream->capture) return cudaSuccess;
  if (download && is_set("NULL_GPU_READS_ZERO"))
    memset(target, 0, bytes);
  else if (bytes < SMALL_COPY_BYTES || !is_set("NULL_GPU_NOCOPY"))
    memmove(target, source, bytes);
  if (blocking || (pageable && (download || bytes > STAGED_BYTES))) wait_for_stream(stream);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind) {
  TRACE_CALL(cudaMemcpy_v3020);
  return copy(target, source, bytes, nullptr, call, true);
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                            cudaStream_t handle) {
  TRACE_CALL(cudaMemcpyAsync_v3020);
  return copy(target, source, bytes, handle, call);
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t bytes,
                                cudaStream_t handle) {
  TRACE_CALL(cudaMemcpyAsync_v3020);
  return copy(target, source, bytes, handle, call);
}

// A large fill is not carried out, which would cost the host far more than it costs a device.
cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t handle) {
  TRACE_CALL(cudaMemsetAsync_v3020);
  RETURN_IF_FAILED(submit({Work::fill, 1000 + Time(bytes / FILL_GB_S), nullptr, bytes}, handle, call));
  if (bytes < SMALL_FILL_BYTES && !resolve(handle)->capture) memset(target, value, bytes);
  return cudaSuccess;
}
