// The angles of rotary positions, for every kernel that applies a Rotary.
#pragma once

#include "kernels/params/parts.h"

namespace fb {

struct Rotation {
  float cos, sin;

  // `turns` is the pair's entry of Rotary::turns. The product wraps to a signed fraction of a turn,
  // so the angle lies in [-pi, pi), where the hardware's sine is within 2^-21. kFast uses that.
  template <bool kFast>
  FB_DEVICE static Rotation At(int position, uint32_t turns) {
    const float phase = int32_t(uint32_t(position) * turns);
    Rotation rotation;
    if constexpr (kFast) {
      __sincosf(phase * (3.14159265f * 0x1p-31f), &rotation.sin, &rotation.cos);
    } else {
      sincospif(phase * 0x1p-31f, &rotation.sin, &rotation.cos);
    }
    return rotation;
  }

  // Rotates an element of a head's first half, and its partner in the second.
  FB_DEVICE void Apply(float& low, float& high) const {
    const float rotated = low * cos - high * sin;
    high = high * cos + low * sin;
    low = rotated;
  }
};

}  // namespace fb
