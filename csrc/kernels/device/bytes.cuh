// The 8-bit types: int8, and fp8 with four bits of exponent and no infinity (E4M3).
#pragma once

#include "kernels/device/numeric.cuh"

namespace fb {

struct Float8 {
  uint8_t bits;
};

// Converted in software on every GPU, so that one kernel serves GPUs with and without fp8.
struct PortableFloat8 : Float8 {};

template <class T>
concept Byte = sizeof(T) == 1;

#pragma nv_exec_check_disable
template <class Fp8 = Float8, class F>
FB_HOST_DEVICE void VisitByte(DType dtype, F&& f) {
  if (dtype == DType::kInt8) {
    f(int8_t{});
  } else {
    f(Fp8{});
  }
}

#pragma nv_exec_check_disable
template <class Fp8 = Float8, class F>
FB_HOST_DEVICE void VisitNumber(DType dtype, F&& f) {
  if (SizeOf(dtype) == 1) {
    VisitByte<Fp8>(dtype, f);
  } else {
    VisitFloat(dtype, f);
  }
}

FB_DEVICE float MaxKeepingNan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

// CUDA's own conversion goes through a double before sm_89, at five times this cost.
FB_DEVICE uint32_t RoundToFloat8(float x) {
  // Scaled so that a float's exponent field is fp8's, subnormal numbers included.
  const uint32_t bits = __float_as_uint(fminf(fabsf(x), 448.f) * 0x1p-120f);
  const uint32_t magnitude = x != x ? 0x7f : (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return (__float_as_uint(x) >> 24 & 0x80) | magnitude;
}

// Converts bytes 1 and 3 of a word from fp8 to a pair of Half, divided by 256. It is exact.
FB_DEVICE uint32_t WidenFloat8(uint32_t word) {
  const uint32_t magnitudes = word >> 1 & 0x3f803f80;
  return (word & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
}

// Packs two floats into a word's low half, and the low half of `upper` above them. It rounds and
// saturates in one instruction, but lets int8 reach -128. NaN becomes 0 in integers.
template <Byte T>
FB_DEVICE uint32_t PackBytes(float low, float high, uint32_t upper = 0) {
  uint32_t word;
  if constexpr (std::is_same_v<T, int8_t>) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;"
        : "=r"(word)
        : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)), "r"(upper));
  } else if constexpr (std::is_same_v<T, uint8_t>) {
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;"
        : "=r"(word)
        : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)), "r"(upper));
#if __CUDA_ARCH__ >= 890
  } else if constexpr (std::is_same_v<T, Float8>) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    word = upper << 16 | pair;
#endif
  } else {
    word = upper << 16 | RoundToFloat8(high) << 8 | RoundToFloat8(low);
  }
  return word;
}

// Clamps int8 at -127, which PackBytes does not.
template <Byte T>
FB_DEVICE float ClampSymmetric(float x) {
  return std::is_same_v<T, int8_t> ? MaxKeepingNan(x, -127.f) : x;
}

template <Byte T, int N>
struct alignas(N) Vector<T, N> {
  static constexpr int kRun = N < 4 ? N : 4;
  std::conditional_t<N == 1, uint8_t, std::conditional_t<N == 2, uint16_t, uint32_t>>
      runs[N / kRun];

  FB_DEVICE static Vector From(const float* values) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < N; i += kRun) {
      auto at = [&](int j) { return j < kRun ? ClampSymmetric<T>(values[i + j]) : 0.f; };
      vector.runs[i / 4] = PackBytes<T>(at(0), at(1), kRun == 4 ? PackBytes<T>(at(2), at(3)) : 0);
    }
    return vector;
  }

  FB_DEVICE float operator[](int i) const {
    const uint32_t word = runs[i / 4];
    if constexpr (std::is_same_v<T, int8_t>) {
      // Puts the byte in the mantissa of 2^23, since I2F has an eighth of the throughput.
      const uint32_t biased = __byte_perm(word ^ 0x80808080, 0x4b000000, 0x7440 + i % 4);
      return __uint_as_float(biased) - (0x1p23f + 128);
    } else {
      const float2 pair = Unpack<Half>(WidenFloat8(i % 2 ? word : word << 8));
      return 256 * (i % 4 < 2 ? pair.x : pair.y);
    }
  }
};

}  // namespace fb
