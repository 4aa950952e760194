// Warp-level matrix products from shared memory, for the kernels that run on every GPU.
//
// Each Mma multiplies 16 x kDepth by kDepth x 16 into eight floats a lane, laid out as StripRow and
// StripColumn say. It loads its operands from a SharedMatrix, or takes A from earlier results.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "kernels/common/launch.cuh"
#include "kernels/common/numeric.cuh"

namespace fb {

struct Sm75 {
  static constexpr bool kAmpere = false;
  static constexpr int kSharedBytes = kSm75SharedBytes;
};

struct Sm80 {
  static constexpr bool kAmpere = true;  // Has cp.async, bf16, TF32 and the deeper MMA.
  static constexpr int kSharedBytes = kSm80SharedBytes;
};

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

// Rows are padded by 16 bytes, which spreads eight of them over all banks.
template <class T>
FB_HOST_DEVICE constexpr int Pitch(int columns) {
  return columns + 16 / sizeof(T);
}

template <class Element, class Arch>
struct HalfMma {
  using T = Element;
  static constexpr int kDepth = 16;
  struct A {
    uint32_t r[4];  // The 8 x 8 blocks at (0, 0), (8, 0), (0, 8) and (8, 8).
  };
  using B = A;

  FB_DEVICE static A LoadA(const SharedMatrix<T>& m, int i, int k) {
    i += Lane() / 8 % 2 * 8, k += Lane() / 16 * 8;
    A a;
    if (m.k_is_contiguous) {
      auto& row = reinterpret_cast<const cute::uint128_t&>(m(i + Lane() % 8, k));
      cute::SM75_U32x4_LDSM_N::copy(row, a.r[0], a.r[1], a.r[2], a.r[3]);
    } else {
      auto& row = reinterpret_cast<const cute::uint128_t&>(m(i, k + Lane() % 8));
      cute::SM75_U16x8_LDSM_T::copy(row, a.r[0], a.r[1], a.r[2], a.r[3]);
    }
    return a;
  }

  FB_DEVICE static B LoadB(const SharedMatrix<T>& m, int i, int k) { return LoadA(m, i, k); }

  FB_DEVICE static A FromResults(const float* c) {
    return {Pack<T>(c[0], c[1]), Pack<T>(c[2], c[3]), Pack<T>(c[4], c[5]), Pack<T>(c[6], c[7])};
  }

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

// The instruction gives lane t the depths t and t + 4. Both operands use 2t and 2t + 1 instead,
// which leaves the sum alone and lets results become A without moving between lanes.
struct Tf32Mma {
  using T = float;
  static constexpr int kDepth = 8;
  struct A {
    uint32_t r[4];
  };
  using B = A;

  FB_DEVICE static uint32_t Round(float x) {
    uint32_t rounded;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
    return rounded;
  }

  FB_DEVICE static A LoadA(const SharedMatrix<T>& m, int i, int k) {
    float c[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) c[j] = m(i + StripRow(RowHalf(j)), k + StripColumn(j));
    return FromResults(c);
  }

  FB_DEVICE static B LoadB(const SharedMatrix<T>& m, int i, int k) { return LoadA(m, i, k); }

  FB_DEVICE static A FromResults(const float* c) {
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

  FB_DEVICE static A FromResults(const float* c) {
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
      // Summing each step apart keeps the rounding error of long sums near a blocked sum's.
      float sum = 0;
#pragma unroll
      for (int k = 0; k < kDepth; ++k) sum += a.r[RowHalf(i)][k] * b.r[i / 4 * 2 + i % 2][k];
      c[i] += sum;
    }
  }
};

// Calls `f(Mma{})` with the product that suits a dtype.
template <class Arch, class F>
void VisitMma(DType dtype, bool tf32, F f) {
  if constexpr (Arch::kAmpere) {
    if (dtype == DType::kBFloat16) return f(HalfMma<BFloat16, Arch>{});
    if (dtype == DType::kFloat32 && tf32) return f(Tf32Mma{});
  }
  if (dtype == DType::kFloat32) return f(Float32Mma{});
  f(HalfMma<Half, Arch>{});
}

// The widest of 16, 4 and sizeof(T) bytes that divides a tile's address, stride and width.
template <class T>
FB_DEVICE int UnitBytes(const T* source, int64_t stride, int columns) {
  const unsigned bits = reinterpret_cast<uintptr_t>(source) | (stride | columns) * sizeof(T);
  return bits % 16 == 0 ? 16 : bits % 4 == 0 ? 4 : 2;
}

// Starts to copy a tile to shared memory, as one of kThreads threads. Rows for which `has_row` is
// false, and columns from `columns` on, become zeros and are not read.
template <class Arch, int kThreads, int kRows, int kColumns, class T, class HasRow>
FB_DEVICE void CopyTile(T* tile, const T* source, int64_t stride, int columns, HasRow has_row) {
  auto copy = [&]<class Unit>(Unit) {
    constexpr int kSize = sizeof(Unit) / sizeof(T), kUnits = kColumns / kSize;
    static_assert(kThreads % kUnits == 0 && kRows * kUnits % kThreads == 0);
    const int first_row = threadIdx.x / kUnits, column = threadIdx.x % kUnits * kSize;
    const T* from = source + first_row * stride + column;
#pragma unroll(sizeof(Unit) == 16 ? 16 : 4)
    for (int row = first_row, i = 0; i < kRows * kUnits / kThreads; ++i) {
      const bool present = column < columns && has_row(row);
      Unit& to = reinterpret_cast<Unit&>(tile[row * Pitch<T>(kColumns) + column]);
      const Unit& unit = *reinterpret_cast<const Unit*>(from);
      if constexpr (Arch::kAmpere && sizeof(Unit) == 16) {
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<Unit>::copy(unit, to, present);
      } else if constexpr (Arch::kAmpere && sizeof(Unit) == 4) {
        cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<Unit>::copy(unit, to, present);
      } else {
        to = present ? unit : Unit{};
      }
      row += kThreads / kUnits, from += kThreads / kUnits * stride;
    }
  };
  const int unit_bytes = UnitBytes(source, stride, min(columns, kColumns));
  if (unit_bytes == 16) {
    copy(uint4{});
  } else if (sizeof(T) == 4 || unit_bytes == 4) {
    copy(uint32_t{});
  } else if constexpr (sizeof(T) == 2) {
    copy(uint16_t{});
  }
}

// Stores two neighbouring results at any alignment, but no more than `room` of them.
template <class T>
FB_DEVICE void StorePair(T* to, const float* values, int room) {
  using Pair = Vector<T, 2>;
  if (room >= 2 && reinterpret_cast<uintptr_t>(to) % sizeof(Pair) == 0) {
    *reinterpret_cast<Pair*>(to) = Pair::From(values);
  } else {
    if (room >= 1) to[0] = T(values[0]);
    if (room >= 2) to[1] = T(values[1]);
  }
}

// Ends a batch of CopyTile calls.
template <class Arch>
FB_DEVICE void CommitCopies() {
  if constexpr (Arch::kAmpere) cute::cp_async_fence();
}

// Waits for the whole block's copies, but for the last kPending batches.
template <class Arch, int kPending>
FB_DEVICE void AwaitCopies() {
  if constexpr (Arch::kAmpere) cute::cp_async_wait<kPending>();
  __syncthreads();
}

}  // namespace fb
