// The environment variables, which docs/development.md describes. Each is read where it is used.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace null_gpu {

inline bool is_set(const char* name) {
  const char* value = getenv(name);
  return value && *value;
}

inline double setting(const char* name, double otherwise) {
  return is_set(name) ? atof(getenv(name)) : otherwise;
}

template <typename... Values>
void log(const char* format, Values... values) {
  if (!is_set("NULL_GPU_LOG")) return;
  char line[200];
  snprintf(line, sizeof line, format, values...);
  fprintf(stderr, "[null gpu] %s\n", line);
}

}  // namespace null_gpu
