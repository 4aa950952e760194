#pragma once
#include <cstdlib>
namespace fb {
inline int Tune(const char* name, int fallback) {
  const char* value = std::getenv(name);
  return value ? std::atoi(value) : fallback;
}
}
