// Convolutions, which take their FLOPs' time, and batch norm. This is cuDNN's older interface, which torch
// uses under TORCH_CUDNN_V8_API_DISABLED=1. Each function declares only the leading arguments that it reads.
#include "errors.h"
#include "kernels.h"

using namespace null_gpu;

constexpr int EXECUTION_FAILED = 5000;  // CUDNN_STATUS_EXECUTION_FAILED
constexpr int NOT_SUPPORTED = 3000;     // CUDNN_STATUS_NOT_SUPPORTED
constexpr int BENCHMARK_TRIALS = 8;

struct Handle {
  cudaStream_t stream = nullptr;
};

struct Descriptor {
  double elements = 1, first_size = 1;
};

// The layout of cudnnConvolutionFwdAlgoPerf_t and its two siblings.
struct Algorithm {
  int id = 1, status = 0;
  float ms = 1;
  size_t workspace = 0;
  int deterministic = 1, math_type = 0, reserved[3] = {};
};

static int describe(Descriptor* descriptor, int rank, const int* sizes) {
  *descriptor = {1, double(sizes[0])};
  for (int axis = 0; axis < rank; axis++) descriptor->elements *= sizes[axis];
  return 0;
}

static int run(Handle* handle, const char* name, Time duration) {
  return launch(name, duration, handle->stream) ? EXECUTION_FAILED : 0;
}

// Each output element takes one multiply-add for each weight of one filter. Both gradients cost the same.
static int convolve(Handle* handle, Descriptor* output, Descriptor* filters) {
  double flops = 2 * output->elements * filters->elements / filters->first_size;
  return run(handle, "null_convolution", 5 * US + time_for(flops));
}

static int choose(int* count, Algorithm* algorithms) {
  *count = 1;
  return give(algorithms, Algorithm{});
}

// What torch.backends.cudnn.benchmark does for each new shape.
static int benchmark(Handle* handle, int* count, Algorithm* algorithms) {
  for (int trial = 0; trial < BENCHMARK_TRIALS; trial++) {
    run(handle, "null_convolution_trial", 400 * US);
    cudaStreamSynchronize(handle->stream);
  }
  return choose(count, algorithms);
}

using Unread = const void*;

extern "C" {

int cudnnCreate(Handle** handle) { return give(handle, new Handle); }
int cudnnSetStream(Handle* handle, cudaStream_t stream) { return give(&handle->stream, stream); }
SUCCEEDS(cudnnDestroy)

#define DESCRIPTOR(kind)                                                                      \
  int cudnnCreate##kind##Descriptor(Descriptor** made) { return give(made, new Descriptor); } \
  int cudnnDestroy##kind##Descriptor(Descriptor* made) {                                      \
    delete made;                                                                              \
    return 0;                                                                                 \
  }
DESCRIPTOR(Tensor)
DESCRIPTOR(Filter)
DESCRIPTOR(Convolution)
DESCRIPTOR(Activation)

// Other layers are refused at their first call. The real cuDNN would take our handles for its own.
int cudnnCreateDropoutDescriptor() { return NOT_SUPPORTED; }
int cudnnCreateRNNDescriptor() { return NOT_SUPPORTED; }
int cudnnCreateRNNDataDescriptor() { return NOT_SUPPORTED; }
int cudnnCreateCTCLossDescriptor() { return NOT_SUPPORTED; }
int cudnnCreateSpatialTransformerDescriptor() { return NOT_SUPPORTED; }

int cudnnSetTensorNdDescriptor(Descriptor* tensor, int, int rank, const int* sizes) {
  return describe(tensor, rank, sizes);
}

int cudnnSetFilterNdDescriptor(Descriptor* filters, int, int, int rank, const int* sizes) {
  return describe(filters, rank, sizes);
}

SUCCEEDS(cudnnSetConvolutionNdDescriptor)
SUCCEEDS(cudnnSetConvolutionGroupCount)
SUCCEEDS(cudnnSetConvolutionMathType)

#define ALGORITHMS(pass)                                                                                \
  int cudnnGetConvolution##pass##Algorithm_v7(Handle*, Unread, Unread, Unread, Unread, int, int* count, \
                                              Algorithm* algorithms) {                                  \
    return choose(count, algorithms);                                                                   \
  }                                                                                                     \
  int cudnnFindConvolution##pass##AlgorithmEx(Handle* handle, Unread, Unread, Unread, Unread, Unread,   \
                                              Unread, Unread, int, int* count, Algorithm* algorithms) { \
    return benchmark(handle, count, algorithms);                                                        \
  }                                                                                                     \
  int cudnnGetConvolution##pass##WorkspaceSize(Handle*, Unread, Unread, Unread, Unread, int,            \
                                               size_t* bytes) {                                         \
    return give(bytes, 0);                                                                              \
  }
ALGORITHMS(Forward)
ALGORITHMS(BackwardData)
ALGORITHMS(BackwardFilter)

int cudnnConvolutionForward(Handle* handle, Unread, Unread, Unread, Descriptor* filters, Unread, Unread, int,
                            Unread, size_t, Unread, Descriptor* output) {
  return convolve(handle, output, filters);
}

int cudnnConvolutionBackwardData(Handle* handle, Unread, Descriptor* filters, Unread, Descriptor* output) {
  return convolve(handle, output, filters);
}

int cudnnConvolutionBackwardFilter(Handle* handle, Unread, Unread, Unread, Descriptor* output, Unread, Unread,
                                   int, Unread, size_t, Unread, Descriptor* filters) {
  return convolve(handle, output, filters);
}

int cudnnBatchNormalizationForwardTrainingEx(Handle* handle) {
  return run(handle, "null_batch_norm", 10 * US);
}
int cudnnBatchNormalizationForwardInference(Handle* handle) {
  return run(handle, "null_batch_norm", 10 * US);
}
int cudnnBatchNormalizationBackwardEx(Handle* handle) {
  return run(handle, "null_batch_norm_backward", 10 * US);
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Handle*, int, int, Unread, Unread, Unread,
                                                             Unread, Unread, size_t* bytes) {
  return give(bytes, 0);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Handle*, int, int, Unread, Unread, Unread, Unread,
                                                      Unread, Unread, Unread, size_t* bytes) {
  return give(bytes, 0);
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Handle*, int, int, Unread, Unread, size_t* bytes) {
  return give(bytes, 0);
}

}  // extern "C"
