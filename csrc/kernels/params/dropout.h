// The part of Params that describes dropout.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/params/types.h"

namespace fb {

// A mask is given, or drawn from a seed and the number of each row (in attention, of each group).
struct Dropout {
  Array seed;  // uint32 [2].
  Array mask;  // Booleans, dense [rows, width], true where kept.
  // uint32 [rows]. Without them, the rows of all groups count from `first`, modulo `period`.
  Array numbers;
  uint32_t first = 0, period = 1;
  uint32_t limit = 0;  // An element is kept if its 16 random bits, shifted left by 16, reach this.
  float scale = 1;     // Of those that are kept.

  FB_HOST_DEVICE explicit operator bool() const { return seed || mask; }

  static Dropout WithRate(double rate) {
    return {.limit = uint32_t(std::min(std::nearbyint(rate * 0x1p16) * 0x1p16, 0x1p32 - 1)),
            .scale = rate < 1 ? float(1 / (1 - rate)) : 0};
  }
};

}  // namespace fb
