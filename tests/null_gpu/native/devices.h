// Which devices there are, and which one a thread uses.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>

namespace null_gpu {

constexpr int MAX_DEVICES = 8;
constexpr int VERSION = 13000;

inline thread_local int current_device = 0;

// As in CUDA, the first call that needs a device creates its context.
void need_context(const char* call, int device = current_device);
bool has_context(int device);

// One lock guards all shared state. It is never held while waiting for the device.
inline std::recursive_mutex state_mutex;
struct Lock {
  std::lock_guard<std::recursive_mutex> held{state_mutex};
};

// torch calls CUDA before this library's constructors have run and after its destructors have.
// So containers are made on first use and never destroyed.
template <typename State>
State& the() {
  static State* state = new State;
  return *state;
}

}  // namespace null_gpu
