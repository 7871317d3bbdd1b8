// What the profiler is told of: the host's calls, and the device's work.
#pragma once

#include <cupti_runtime_cbid.h>
#include <stddef.h>

#include "clock.h"

namespace null_gpu {

enum class Memory { pageable, pinned, device };

struct Place {
  Memory memory = Memory::pageable;
  int device = 0;
};

struct Work {
  enum Kind { kernel, copy, fill } kind;
  Time duration;
  const char* name = nullptr;  // of a kernel
  size_t bytes = 0;            // of a copy or a fill
  Place from{}, to{};          // of a copy
};

// A call into the runtime, which lasts as long as this object does.
struct Call {
  explicit Call(CUpti_runtime_api_trace_cbid which);
  ~Call();
  const CUpti_runtime_api_trace_cbid which;
  const unsigned correlation;  // links the call to the work that it queued
  const Time start = now();
};

void trace_work(const Work& work, const Call& call, Time start, int device, int stream);

}  // namespace null_gpu

#define TRACE_CALL(name) null_gpu::Call call(CUPTI_RUNTIME_TRACE_CBID_##name)
