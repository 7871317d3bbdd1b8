#include "memory.h"

#include <sys/mman.h>

#include <map>

#include "devices.h"
#include "errors.h"
#include "graphs.h"
#include "settings.h"

namespace null_gpu {

struct Block {
  size_t bytes;
  Place place;
};

struct Blocks {
  std::map<const char*, Block> by_address;
  size_t used[MAX_DEVICES] = {};
};

size_t device_bytes() { return setting("NULL_GPU_GB", 16) * (1 << 30); }

Place place_of(const void* pointer) {
  Lock lock;
  auto& blocks = the<Blocks>().by_address;
  auto after = blocks.upper_bound(static_cast<const char*>(pointer));
  if (after == blocks.begin()) return {};
  auto& [start, block] = *--after;
  return pointer < start + block.bytes ? block.place : Place{};
}

static cudaError_t allocate(void** pointer, size_t bytes, Memory memory, const char* call) {
  RETURN_IF_FAILED(sticky_fault());
  need_context(call);
  RETURN_IF_FAILED(forbidden_in_capture(call));
  log("%s of %zu bytes", call, bytes);
  if (!bytes) return give(pointer, nullptr);
  Lock lock;
  size_t& used = the<Blocks>().used[current_device];
  if (memory == Memory::device && used + bytes > device_bytes()) return fail(cudaErrorMemoryAllocation);
  void* start =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  the<Blocks>().by_address[static_cast<char*>(start)] = {bytes, {memory, current_device}};
  if (memory == Memory::device) used += bytes;
  return give(pointer, start);
}

// As in CUDA, freeing waits for the device.
static cudaError_t release(void* pointer) {
  wait_for_device();
  Lock lock;
  auto found = the<Blocks>().by_address.extract(static_cast<char*>(pointer));
  if (!found) return fail(cudaErrorInvalidValue);
  auto [bytes, place] = found.mapped();
  munmap(pointer, bytes);
  if (place.memory == Memory::device) the<Blocks>().used[place.device] -= bytes;
  return cudaSuccess;
}

}  // namespace null_gpu

using namespace null_gpu;

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  TRACE_CALL(cudaMalloc_v3020);
  return allocate(pointer, bytes, Memory::device, __func__);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  TRACE_CALL(cudaHostAlloc_v3020);
  return allocate(pointer, bytes, Memory::pinned, __func__);
}

cudaError_t cudaFree(void* pointer) {
  TRACE_CALL(cudaFree_v3020);
  need_context(__func__);
  if (!pointer) return cudaSuccess;
  RETURN_IF_FAILED(forbidden_in_capture(__func__));
  return release(pointer);
}

cudaError_t cudaFreeHost(void* pointer) {
  TRACE_CALL(cudaFreeHost_v3020);
  return pointer ? release(pointer) : cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  need_context(__func__);
  *total = device_bytes();
  return give(free, *total - std::min(*total, the<Blocks>().used[current_device]));
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  TRACE_CALL(cudaPointerGetAttributes_v4000);
  Place place = place_of(pointer);
  *attributes = {};
  attributes->type = place.memory == Memory::device   ? cudaMemoryTypeDevice
                     : place.memory == Memory::pinned ? cudaMemoryTypeHost
                                                      : cudaMemoryTypeUnregistered;
  attributes->device = place.device;
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(pointer);
  return cudaSuccess;
}
