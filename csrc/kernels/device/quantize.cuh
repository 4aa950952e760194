// The parts of quantising a row that do not depend on how its values are spread over threads.
//
// The Hadamard transform is four rounds of butterflies, between columns 1, 8, 16 and 32 apart. They
// leave the values kHadamardGain times too large, which the scale compensates for.
#pragma once

#include "kernels/device/bytes.cuh"
#include "kernels/params/parts.h"

namespace fb {

inline constexpr float kHadamardGain = 4;

// (a + b, a - b), without a third register.
FB_DEVICE void Butterfly(float& a, float& b) {
  a += b;
  b = fmaf(-2, b, a);
}

struct Maximum {
  FB_DEVICE float operator()(float a, float b) const { return MaxKeepingNan(a, b); }
};

// The scale of a row with this largest magnitude, after any butterflies.
FB_DEVICE float RowScale(const QuantizedOut& out, float magnitude) {
  const float largest = magnitude * (out.hadamard ? 1 / kHadamardGain : 1);
  return MaxKeepingNan(largest, 1e-30f) * (out.dtype == DType::kInt8 ? 1 / 127.f : 1 / 448.f);
}

// What such a row is multiplied by before it is rounded.
FB_DEVICE float InverseScale(const QuantizedOut& out, float scale) {
  return __fdividef(out.hadamard ? 1 / kHadamardGain : 1, scale);
}

}  // namespace fb
