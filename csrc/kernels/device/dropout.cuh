// Draws dropout's masks, bit for bit as the reference does: Philox4x32-7, at 16 bits an element.
#pragma once

#include "kernels/device/numeric.cuh"
#include "kernels/params/parts.h"

namespace fb {

// The random bits of one group.
class Philox {
 public:
  FB_DEVICE Philox(const Dropout& dropout, int group) : dropout_(dropout) {
    if (!dropout.seed) return;
    const uint32_t* const seed = dropout.seed.Group<const uint32_t>(group);
    key_ = {seed[0], seed[1]};
  }

  FB_DEVICE uint32_t Number(int group, int row = 0, int rows = 1) const {
    if (dropout_.numbers) return dropout_.numbers.Group<const uint32_t>(group)[row];
    return (dropout_.first + unsigned(group) * rows + row) % dropout_.period;
  }

  // Replaces a counter with its random words.
  FB_DEVICE void Draw(uint32_t (&x)[4]) const {
#pragma unroll
    for (uint32_t round = 0; round < 7; ++round) {
      const uint64_t a = uint64_t{x[0]} * 0xD2511F53, c = uint64_t{x[2]} * 0xCD9E8D57;
      x[0] = c >> 32 ^ x[1] ^ (key_.x + round * 0x9E3779B9), x[1] = c;
      x[2] = a >> 32 ^ x[3] ^ (key_.y + round * 0xBB67AE85), x[3] = a;
    }
  }

  // Whether the element that a word's low or high half decides is kept.
  FB_DEVICE bool Keeps(uint32_t word, bool high) const {
    return (high ? word : word << 16) >= dropout_.limit;
  }

 private:
  const Dropout& dropout_;
  uint2 key_ = {};
};

}  // namespace fb
