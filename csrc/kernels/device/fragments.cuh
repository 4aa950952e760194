// The register fragments that mma.sync and wgmma have in common.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "kernels/device/bytes.cuh"

namespace fb {

// The accumulator type for operands of type T. The uint32_t for int8 holds a signed value.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, int8_t>, uint32_t, float>;

FB_DEVICE float ToFloat(float sum) { return sum; }
FB_DEVICE float ToFloat(uint32_t sum) { return int(sum); }

// Packs accumulators into the four registers of the next MMA's operand A (32 bytes of K). In
// integers, each 16 values of K come in the order 0 1 8 9 2 3 10 11 ..., as the lanes hold them.
template <class T>
FB_DEVICE void PackOperandA(const float* c, uint32_t* a) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (Byte<T>) {
      const float* own = c + i / 2 * 8 + i % 2 * 2;
      a[i] = PackBytes<uint8_t>(own[0], own[1], PackBytes<uint8_t>(own[4], own[5]));
    } else {
      a[i] = Pack<T>(c[2 * i], c[2 * i + 1]);
    }
  }
}

// Transposes 32 (K) by 16 (N) bytes, where each lane points at one row of K. From each 16 rows,
// lane 4g + t gets four values of K, in PackOperandA's order, of columns 2g and 2g + 1.
FB_DEVICE void LoadTransposedBytes(const void* own_depth, uint32_t (&words)[4]) {
  uint32_t pairs[4];
  cute::SM75_U16x8_LDSM_T::copy(*static_cast<const cute::uint128_t*>(own_depth), pairs[0], pairs[1],
                                pairs[2], pairs[3]);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    words[i] = __byte_perm(pairs[i & 2], pairs[i | 1], i % 2 ? 0x7531 : 0x6420);
  }
}

}  // namespace fb
