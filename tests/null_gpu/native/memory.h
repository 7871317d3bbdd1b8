// Device memory and pinned memory are both the host's own, untouched until something is copied there.
#pragma once

#include "activity.h"

namespace null_gpu {

size_t device_bytes();
Place place_of(const void* pointer);

}  // namespace null_gpu
