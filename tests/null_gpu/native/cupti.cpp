// The activity interface, through which torch.profiler learns of calls and of device work.
#include <cupti.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <vector>

#include "activity.h"
#include "devices.h"
#include "errors.h"
#include "settings.h"

namespace null_gpu {

// All records have one size, which makes a buffer of them easy to walk.
union Record {
  CUpti_Activity any;
  CUpti_ActivityAPI call;
  CUpti_ActivityKernel10 kernel;
  CUpti_ActivityMemcpy6 copy;
  CUpti_ActivityMemset4 fill;
};

struct Activity {
  Time start, end;
  unsigned correlation;
  CUpti_runtime_api_trace_cbid call;  // INVALID for device work
  unsigned thread;
  Work work;
  int device, stream;
};

struct Buffer {
  uint8_t* start = nullptr;
  size_t size = 0, used = 0;
};

// The same moment on our clock and on the profiler's.
struct Moment {
  Time ours;
  uint64_t theirs;
};

static std::atomic<bool> tracing_calls{false}, tracing_work{false};
static std::atomic<unsigned> correlations{0};
static CUpti_BuffersCallbackRequestFunc request_buffer;
static CUpti_BuffersCallbackCompleteFunc complete_buffer;
static CUpti_TimestampCallbackFunc profiler_clock;
static Buffer buffer;
static Moment began;

static void keep(const Activity& activity) {
  Lock lock;
  the<std::vector<Activity>>().push_back(activity);
}

Call::Call(CUpti_runtime_api_trace_cbid which) : which(which), correlation(++correlations) {}

Call::~Call() {
  if (tracing_calls) keep({start, now(), correlation, which, unsigned(pthread_self()), {}, 0, 0});
}

void trace_work(const Work& work, const Call& call, Time start, int device, int stream) {
  if (tracing_work)
    keep({start, start + work.duration, call.correlation, CUPTI_RUNTIME_TRACE_CBID_INVALID, 0, work, device,
          stream});
}

// Reads both clocks again if the thread was interrupted in between.
static Moment this_moment() {
  for (;;) {
    Time before = now();
    uint64_t theirs = profiler_clock ? profiler_clock() : now(CLOCK_REALTIME);
    if (now() - before < 5 * US) return {before, theirs};
  }
}

static CUpti_ActivityMemoryKind memory_kind(Place place) {
  return place.memory == Memory::device   ? CUPTI_ACTIVITY_MEMORY_KIND_DEVICE
         : place.memory == Memory::pinned ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED
                                          : CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
}

static CUpti_ActivityMemcpyKind copy_kind(Place from, Place to) {
  if (from.memory != Memory::device)
    return to.memory == Memory::device ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD : CUPTI_ACTIVITY_MEMCPY_KIND_HTOH;
  if (to.memory != Memory::device) return CUPTI_ACTIVITY_MEMCPY_KIND_DTOH;
  return from.device == to.device ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOD : CUPTI_ACTIVITY_MEMCPY_KIND_PTOP;
}

static Record record_of(const Activity& activity, uint64_t start, uint64_t end) {
  Record record;
  memset(&record, 0, sizeof record);
  auto span = [&](auto& fields, CUpti_ActivityKind kind) {
    fields.kind = kind;
    fields.start = start;
    fields.end = end;
    fields.correlationId = activity.correlation;
  };
  auto device_span = [&](auto& fields, CUpti_ActivityKind kind) {
    span(fields, kind);
    fields.deviceId = activity.device;
    fields.contextId = activity.device + 1;
    fields.streamId = activity.stream;
  };
  const Work& work = activity.work;
  if (activity.call != CUPTI_RUNTIME_TRACE_CBID_INVALID) {
    span(record.call, CUPTI_ACTIVITY_KIND_RUNTIME);
    record.call.cbid = activity.call;
    record.call.processId = getpid();
    record.call.threadId = activity.thread;
  } else if (work.kind == Work::kernel) {
    auto& kernel = record.kernel;
    device_span(kernel, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    kernel.name = work.name;
    kernel.gridX = kernel.gridY = kernel.gridZ = kernel.blockY = kernel.blockZ = 1;
    kernel.blockX = 128;
    kernel.registersPerThread = 32;
  } else if (work.kind == Work::copy) {
    device_span(record.copy, CUPTI_ACTIVITY_KIND_MEMCPY);
    record.copy.bytes = work.bytes;
    record.copy.copyKind = copy_kind(work.from, work.to);
    record.copy.srcKind = memory_kind(work.from);
    record.copy.dstKind = memory_kind(work.to);
  } else {
    device_span(record.fill, CUPTI_ACTIVITY_KIND_MEMSET);
    record.fill.bytes = work.bytes;
    record.fill.memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
  }
  return record;
}

static void take_buffer() {
  size_t most_records;
  buffer = {};
  request_buffer(&buffer.start, &buffer.size, &most_records);
}

static void hand_over_buffer() {
  complete_buffer(nullptr, 0, buffer.start, buffer.size, buffer.used);
  buffer = {};
}

static std::vector<Activity> take_activities() {
  Lock lock;
  return std::move(the<std::vector<Activity>>());
}

// Work that has not ended yet is dropped, and so is all that the profiler gives no buffer for.
static void flush() {
  std::vector<Activity> activities = take_activities();
  Moment ended = this_moment();
  double rate = double(ended.theirs - began.theirs) / (ended.ours - began.ours);
  auto theirs = [&](Time time) { return began.theirs + Time((time - began.ours) * rate); };
  for (const Activity& activity : activities) {
    if (activity.end > ended.ours) continue;
    if (buffer.used + sizeof(Record) > buffer.size) {
      hand_over_buffer();
      take_buffer();
      if (!buffer.start) return;
    }
    Record record = record_of(activity, theirs(activity.start), theirs(activity.end));
    memcpy(buffer.start + buffer.used, &record, sizeof record);
    buffer.used += sizeof record;
  }
  hand_over_buffer();
}

static void start_tracing_work() {
  static bool started_before = false;
  if (!started_before) wait_until(now() + setting("NULL_GPU_CUPTI_INIT_MS", 0) * MS);
  started_before = true;
  if (!buffer.start) take_buffer();
  began = this_moment();
  tracing_work = true;
}

}  // namespace null_gpu

using namespace null_gpu;

CUptiResult cuptiGetVersion(uint32_t* version) {
  *version = CUPTI_API_VERSION;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* subscriber, CUpti_CallbackFunc, void*) {
  *subscriber = reinterpret_cast<CUpti_SubscriberHandle>(&buffer);  // anything but null
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
  profiler_clock = clock;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  request_buffer = request;
  complete_buffer = complete;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  if (kind == CUPTI_ACTIVITY_KIND_RUNTIME) tracing_calls = true;
  if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) start_tracing_work();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  if (kind == CUPTI_ACTIVITY_KIND_RUNTIME) tracing_calls = false;
  if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) tracing_work = false;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t forced) {
  if (forced && buffer.start) flush();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* start, size_t used, CUpti_Activity** record) {
  uint8_t* next = *record ? reinterpret_cast<uint8_t*>(*record) + sizeof(Record) : start;
  if (next + sizeof(Record) > start + used) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
  *dropped = 0;
  return CUPTI_SUCCESS;
}

SUCCEEDS(cuptiUnsubscribe)
SUCCEEDS(cuptiFinalize)
SUCCEEDS(cuptiEnableCallback)
SUCCEEDS(cuptiEnableDomain)
SUCCEEDS(cuptiActivitySetAttribute)
SUCCEEDS(cuptiActivityEnableDriverApi)
SUCCEEDS(cuptiActivityEnableRuntimeApi)
SUCCEEDS(cuptiActivityEnableCudaEventDeviceTimestamps)
SUCCEEDS(cuptiActivityPushExternalCorrelationId)
SUCCEEDS(cuptiActivityPopExternalCorrelationId)
