// Device work is only a span booked on the host's clock. To wait for it is to wait until that span ends.
#pragma once

#include <time.h>

#include <algorithm>
#include <cstdint>

namespace null_gpu {

using Time = int64_t;  // nanoseconds
constexpr Time US = 1000, MS = 1000 * US, SECOND = 1000 * MS;

inline Time now(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * SECOND + time.tv_nsec;
}

// Sleeps, and spins for the last stretch, which a sleep would overshoot. Signals do not cut it short.
inline void wait_until(Time end) {
  for (Time left; (left = end - now()) > 0;) {
    if (left < 200 * US) continue;
    timespec pause{0, std::min(left - 150 * US, 500 * MS)};
    nanosleep(&pause, nullptr);
  }
}

}  // namespace null_gpu
