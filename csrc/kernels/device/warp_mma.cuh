// Warp-level matrix products from shared memory, for the kernels that run on every GPU.
//
// Each Mma multiplies 16 x kDepth by kDepth x 16 into eight accumulators per lane, laid out as in
// StripRow and StripColumn. It loads operands from a SharedMatrix, or takes A from accumulators.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "kernels/device/fragments.cuh"
#include "kernels/runtime/launch.cuh"

namespace fb {

// The generation of GPUs that a portable kernel is compiled for: 75, 80 or 89.
template <int kSm>
struct Generation {
  static constexpr bool kAmpere = kSm >= 80;  // Has cp.async, bf16, TF32 and the deeper MMA.
  static constexpr int kSharedBytes = kAmpere ? kSm80SharedBytes : kSm75SharedBytes;
  static constexpr DTypeSet kFloats = kAmpere ? kFloatDTypes : kTuringDTypes;
  static constexpr DTypeSet kHalves = kAmpere ? kHalfDTypes : DTypeSet{DType::kFloat16};
};

// A registry row's name in the generation that this file is compiled for.
#define FB_ROW_NAME(op, rest) (FB_SM >= 80 ? op "_sm80" rest : op "_sm75" rest)

FB_DEVICE uint8_t* DynamicShared() {
  extern __shared__ __align__(1024) uint8_t portable_shared[];
  return portable_shared;
}

// An operand with element (i, k), where k is the axis that the product sums over.
template <class T>
struct SharedMatrix {
  const T* data;
  int pitch;
  bool k_is_contiguous;

  FB_DEVICE const T& operator()(int i, int k) const {
    return data[k_is_contiguous ? i * pitch + k : k * pitch + i];
  }
};

// Operands with 32 bytes of K.
template <class Element>
struct PackedOperands {
  using T = Element;
  static constexpr int kDepth = 32 / sizeof(T);
  struct A {
    uint32_t r[4];  // The blocks of 8 rows by 16 bytes at (0, 0), (8, 0), (0, 16) and (8, 16).
  };
  using B = A;

  // The (i, k) of the 16 bytes that a lane points ldmatrix at. The lanes of B are in another order,
  // since an MMA needs its two blocks of B in neighbouring registers.
  template <bool kIsB>
  FB_DEVICE static int2 LanePlace(bool k_is_contiguous) {
    const int low = Lane() / 8 % 2, high = Lane() / 16, line = Lane() % 8;
    const int i = 8 * (kIsB ? high : low), k = kDepth / 2 * (kIsB ? low : high);
    return k_is_contiguous ? int2{i + line, k} : int2{i, k + line};
  }

  template <bool kIsB>
  FB_DEVICE static A LoadUnits(const void* lane_unit, bool k_is_contiguous) {
    auto& unit = *static_cast<const cute::uint128_t*>(lane_unit);
    A a;
    if (k_is_contiguous) {
      cute::SM75_U32x4_LDSM_N::copy(unit, a.r[0], a.r[1 + kIsB], a.r[2 - kIsB], a.r[3]);
    } else {
      cute::SM75_U16x8_LDSM_T::copy(unit, a.r[0], a.r[1 + kIsB], a.r[2 - kIsB], a.r[3]);
    }
    return a;
  }

  template <bool kIsB = false>
  FB_DEVICE static A LoadA(const SharedMatrix<T>& m, int i, int k) {
    const int2 place = LanePlace<kIsB>(m.k_is_contiguous);
    return LoadUnits<kIsB>(&m(i + place.x, k + place.y), m.k_is_contiguous);
  }

  // In 8 bits, only B may be strided along K. It must then be paired with an A from
  // FromAccumulator, and its even columns come before its odd ones.
  FB_DEVICE static B LoadB(const SharedMatrix<T>& m, int i, int k) {
    if (!Byte<T> || m.k_is_contiguous) return LoadA<true>(m, i, k);
    B b;
    LoadTransposedBytes(&m(i, k + Lane()), b.r);
    return b;
  }

  FB_DEVICE static A FromAccumulator(const float* c) {
    A a;
    PackOperandA<T>(c, a.r);
    return a;
  }
};

template <class T, class Arch>
struct HalfMma : PackedOperands<T> {
  using A = typename PackedOperands<T>::A;
  using B = A;

  FB_DEVICE static void Multiply(const A& a, const B& b, float* c) {
#pragma unroll
    for (int n = 0; n < 2; ++n, c += 4) {
      if constexpr (Arch::kAmpere) {
        using Atom = std::conditional_t<std::is_same_v<T, Half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                        cute::SM80_16x8x16_F32BF16BF16F32_TN>;
        Atom::fma(c[0], c[1], c[2], c[3], a.r[0], a.r[1], a.r[2], a.r[3], b.r[n], b.r[n + 2], c[0],
                  c[1], c[2], c[3]);
      } else {
#pragma unroll
        for (int k = 0; k < 4; k += 2) {
          cute::SM75_16x8x8_F32F16F16F32_TN::fma(c[0], c[1], c[2], c[3], a.r[k], a.r[k + 1],
                                                 b.r[n + k], c[0], c[1], c[2], c[3]);
        }
      }
    }
  }
};

template <class Arch>
struct Int8Mma : PackedOperands<int8_t> {
  // A is unsigned if it comes from FromAccumulator.
  template <bool kUnsigned = false>
  FB_DEVICE static void Multiply(const A& a, const B& b, uint32_t* c) {
#pragma unroll
    for (int n = 0; n < 2; ++n, c += 4) {
      if constexpr (Arch::kAmpere) {
        using Atom = std::conditional_t<kUnsigned, cute::SM80_16x8x32_S32U8S8S32_TN,
                                        cute::SM80_16x8x32_S32S8S8S32_TN>;
        Atom::fma(c[0], c[1], c[2], c[3], a.r[0], a.r[1], a.r[2], a.r[3], b.r[n], b.r[n + 2], c[0],
                  c[1], c[2], c[3]);
      } else {
#pragma unroll
        for (int block = 0; block < 4; ++block) {
          uint32_t* const d = c + block % 2 * 2;
          const uint32_t column = b.r[n + (block & 2)];
          if constexpr (kUnsigned) {
            // CuTe has this instruction only for later GPUs.
            asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                : "+r"(d[0]), "+r"(d[1])
                : "r"(a.r[block]), "r"(column));
          } else {
            cute::SM75_8x8x16_S32S8S8S32_TN::fma(d[0], d[1], a.r[block], column, d[0], d[1]);
          }
        }
      }
    }
  }
};

// Emulates fp8 on any GPU with two fp16 MMAs, one for even k and one for odd k.
template <class Arch>
struct Float8Mma : PackedOperands<Float8> {
  FB_DEVICE static void Multiply(const A& a, const B& b, float* c) {
#pragma unroll
    for (int shift = 0; shift <= 8; shift += 8) {
      typename HalfMma<Half, Arch>::A wide_a, wide_b;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        wide_a.r[i] = WidenFloat8(a.r[i] << shift), wide_b.r[i] = WidenFloat8(b.r[i] << shift);
      }
      HalfMma<Half, Arch>::Multiply(wide_a, wide_b, c);
    }
  }
};

// What an Mma's sums must be multiplied by.
template <class Mma>
inline constexpr float kSumScale = 1;
template <class Arch>
inline constexpr float kSumScale<Float8Mma<Arch>> = 256 * 256;

// The instruction gives lane t the indices k = t and t + 4. Both operands use 2t and 2t + 1
// instead, which gives the same sum and lets accumulators become A without shuffles.
struct Tf32Mma : PackedOperands<float> {
  // The MMA truncates to TF32, so this adds 0.35 to 0.7 ulp, a half on average, to round instead.
  // That takes one multiplication and, unlike an integer addition, preserves NaN.
  FB_DEVICE static uint32_t Round(float x) { return __float_as_uint(x * (1 + 0x1p-11f / 1.44f)); }

  FB_DEVICE static A LoadA(const SharedMatrix<T>& m, int i, int k) {
    float c[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) c[j] = m(i + StripRow(RowHalf(j)), k + StripColumn(j));
    return FromAccumulator(c);
  }

  FB_DEVICE static B LoadB(const SharedMatrix<T>& m, int i, int k) { return LoadA(m, i, k); }

  FB_DEVICE static A FromAccumulator(const float* c) {
    return {Round(c[0]), Round(c[2]), Round(c[1]), Round(c[3])};
  }

  FB_DEVICE static void Multiply(const A& a, const B& b, float* c) {
#pragma unroll
    for (int n = 0; n < 2; ++n, c += 4) {
      cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(c[0], c[1], c[2], c[3], a.r[0], a.r[1], a.r[2],
                                               a.r[3], b.r[n], b.r[n + 2], c[0], c[1], c[2], c[3]);
    }
  }
};

// Uses the instruction's native order of k, so that an operand loads with one ldmatrix.
struct Tf32RowMma : Tf32Mma {
  FB_DEVICE static A Round(const A& words) {
    auto word = [&](int j) { return Tf32Mma::Round(__uint_as_float(words.r[j])); };
    return {word(0), word(1), word(2), word(3)};
  }

  FB_DEVICE static A LoadA(const SharedMatrix<T>& m, int i, int k) {
    return Round(PackedOperands<T>::LoadA(m, i, k));
  }

  FB_DEVICE static B LoadB(const SharedMatrix<T>& m, int i, int k) { return LoadA(m, i, k); }
};

// Full float32 precision, without tensor cores: a lane holds its two rows and four columns whole.
struct Float32Mma {
  using T = float;
  static constexpr int kDepth = 8;
  struct A {
    float r[2][kDepth];
  };
  struct B {
    float r[4][kDepth];
  };

  FB_DEVICE static A LoadA(const SharedMatrix<T>& m, int i, int k) {
    A a;
#pragma unroll
    for (int j = 0; j < 2 * kDepth; ++j) a.r[j % 2][j / 2] = m(i + StripRow(j % 2), k + j / 2);
    return a;
  }

  FB_DEVICE static B LoadB(const SharedMatrix<T>& m, int i, int k) {
    B b;
#pragma unroll
    for (int j = 0; j < 4 * kDepth; ++j) {
      b.r[j % 4][j / 4] = m(i + StripColumn(j % 4 / 2 * 4 + j % 2), k + j / 4);
    }
    return b;
  }

  FB_DEVICE static A FromAccumulator(const float* c) {
    A a;
#pragma unroll
    for (int j = 0; j < 2 * kDepth; ++j) {
      const int half = j % 2, k = j / 2;
      a.r[half][k] = __shfl_sync(kAllLanes, c[2 * half + k % 2], k / 2, 4);
    }
    return a;
  }

  FB_DEVICE static void Multiply(const A& a, const B& b, float* c) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // A separate sum for each MMA keeps the rounding error of a long K near a blocked sum's.
      float sum = 0;
#pragma unroll
      for (int k = 0; k < kDepth; ++k) sum += a.r[RowHalf(i)][k] * b.r[i / 4 * 2 + i % 2][k];
      c[i] += sum;
    }
  }
};

// products += a @ b^T, for the strips of a from `row` on. Both are K-major, with K = kDepth.
template <class AnyMma, int kDepth, class T, int kStrips, int N>
FB_DEVICE void MultiplyRows(const T* a, int row, const T* b, int pitch,
                            Sum<T> (&products)[kStrips][N]) {
  using Mma = std::conditional_t<std::is_same_v<AnyMma, Tf32Mma>, Tf32RowMma, AnyMma>;
#pragma unroll(std::is_same_v<Mma, Float32Mma> ? 1 : 8)
  for (int k = 0; k < kDepth; k += Mma::kDepth) {
    typename Mma::A own[kStrips];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) own[s] = Mma::LoadA({a, pitch, true}, row + 16 * s, k);
#pragma unroll
    for (int n = 0; n < 2 * N; n += 16) {
      const auto other = Mma::LoadB({b, pitch, true}, n, k);
#pragma unroll
      for (int s = 0; s < kStrips; ++s) Mma::Multiply(own[s], other, products[s] + n / 2);
    }
  }
}

// Calls `f(Mma{})` with the product of a 16-bit dtype.
template <class Arch, class F>
void VisitHalfMma(DType dtype, F f) {
  if constexpr (Arch::kAmpere) {
    if (dtype == DType::kBFloat16) return f(HalfMma<BFloat16, Arch>{});
  }
  f(HalfMma<Half, Arch>{});
}

// The same for any dtype.
template <class Arch, class F>
void VisitMma(DType dtype, bool tf32, F f) {
  if (dtype == DType::kInt8) return f(Int8Mma<Arch>{});
  if (dtype == DType::kFloat8) return f(Float8Mma<Arch>{});
  if constexpr (Arch::kAmpere) {
    if (dtype == DType::kFloat32 && tf32) return f(Tf32Mma{});
  }
  if (dtype == DType::kFloat32) return f(Float32Mma{});
  VisitHalfMma<Arch>(dtype, f);
}

}  // namespace fb
