#include "graphs.h"

#include "devices.h"
#include "errors.h"
#include "settings.h"

namespace null_gpu {

static cudaGraph_t capturing = nullptr;
static thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

cudaGraph_t capture_in_progress() { return capturing; }

cudaError_t add_to_graph(cudaGraph_t graph, const Work& work) {
  if (graph->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
  Lock lock;
  graph->nodes.push_back(work);
  return cudaSuccess;
}

cudaError_t invalidate(cudaGraph_t graph, const char* call) {
  graph->invalidated = true;
  log("capture invalidated by %s", call);
  return fail(cudaErrorStreamCaptureUnsupported);
}

cudaError_t forbidden_in_capture(const char* call) {
  cudaGraph_t graph = capturing;
  if (!graph || graph->mode == cudaStreamCaptureModeRelaxed || thread_mode == cudaStreamCaptureModeRelaxed)
    return cudaSuccess;
  bool global = graph->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
  return global || pthread_equal(graph->thread, pthread_self()) ? invalidate(graph, call) : cudaSuccess;
}

static cudaStreamCaptureStatus status_of(cudaGraph_t graph) {
  if (!graph) return cudaStreamCaptureStatusNone;
  return graph->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

}  // namespace null_gpu

using namespace null_gpu;

struct CUgraphExec_st {
  std::vector<Work> nodes;
};

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  TRACE_CALL(cudaStreamIsCapturing_v10000);
  cudaStream_t stream = resolve(handle);
  need_context(__func__, stream->device);
  return give(status, status_of(stream->capture));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  cudaGraph_t capture = resolve(handle)->capture;
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = capture;
  if (dependencies) *dependencies = nullptr;
  if (edges) *edges = nullptr;
  if (count) *count = 0;
  return give(status, status_of(capture));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  TRACE_CALL(cudaStreamBeginCapture_v10000);
  static unsigned long long captures = 0;
  Lock lock;
  resolve(handle)->capture = capturing = new CUgraph_st{++captures, {}, mode, pthread_self()};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  TRACE_CALL(cudaStreamEndCapture_v10000);
  Lock lock;
  cudaGraph_t captured = resolve(handle)->capture;
  *graph = nullptr;
  if (!captured) return fail(cudaErrorIllegalState);
  for (cudaStream_t stream : all_streams()) stream->capture = nullptr;
  capturing = nullptr;
  return captured->invalidated ? fail(cudaErrorStreamCaptureInvalidated) : give(graph, captured);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return give(count, graph->nodes.size());
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  return give(ready, new CUgraphExec_st{graph->nodes});
}

// The nodes take their time in order, but no bytes move.
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t handle) {
  TRACE_CALL(cudaGraphLaunch_v10000);
  for (const Work& node : ready->nodes) RETURN_IF_FAILED(submit(node, handle, call));
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  delete ready;
  return cudaSuccess;
}

SUCCEEDS(cudaGraphDestroy)  // events may still point to it
