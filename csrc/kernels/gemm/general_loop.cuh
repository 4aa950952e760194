// The portable GEMM's main loop for every dtype, size and alignment.
//
// A block of 2 x 4 warps computes a square tile. Operands go through a multistage shared-memory
// pipeline in their global layout, so transposing only changes how fragments load. The one barrier
// per k-block signals both that its stage has arrived and that the previous one is free.
#pragma once

#include <algorithm>

#include "kernels/device/tile_copy.cuh"
#include "kernels/device/warp_mma.cuh"
#include "kernels/gemm/epilogue.cuh"

namespace fb::portable_gemm {

// The rows of a, or the columns of b, that a tile needs: those from `first` on, and before `end`.
// The second half of a gated tile has those that are `end` further on.
template <class T, bool kDepthIsContiguous, bool kGated = false>
struct Panel {
  const T* data;
  int64_t stride;
  int extent, second_half;

  FB_DEVICE Panel(const Matrix& matrix, int group, int first, int end, int first_k = 0)
      : data(matrix.Group<const T>(group) + (kDepthIsContiguous ? first * matrix.stride + first_k
                                                                : first_k * matrix.stride + first)),
        stride(matrix.stride),
        extent(end - first),
        second_half(end) {}
};

template <class AnyMma, class Arch, int kTile>
struct GeneralLoop {
  using Mma = AnyMma;
  using Generation = Arch;
  using T = typename Mma::T;
  static constexpr bool kAligned = false;
  static constexpr int kRows = kTile, kColumns = kTile, kThreads = 256;
  static constexpr int kWarpRows = kTile / 2, kWarpColumns = kTile / 4;
  static constexpr int kStages = Arch::kAmpere ? 4 : 2;
  // Both tile sizes use stages of 8 KB per operand.
  static constexpr int kDepth = 8192 / kTile / sizeof(T);
  static constexpr int kBlocksPerSm = sizeof(T) <= 2 && Arch::kAmpere ? 2 : 1;
  using Sums = Accumulator<kWarpRows / 16, kWarpColumns, Sum<T>>;

  struct Storage {
    static constexpr int kElements = std::max(kTile * Pitch<T>(kDepth), kDepth* Pitch<T>(kTile));
    alignas(16) T a[kStages][kElements], b[kStages][kElements];
  };
  static constexpr int kSharedBytes = sizeof(Storage);
  static_assert(kSharedBytes <= Arch::kSharedBytes);

  FB_DEVICE static int WarpRow() { return threadIdx.x / 128 * kWarpRows; }
  FB_DEVICE static int WarpColumn() { return threadIdx.x / 32 % 4 * kWarpColumns; }

  template <bool kDepthIsContiguous>
  FB_DEVICE static void Copy(T* stage, const Panel<T, kDepthIsContiguous>& from, int k, int depth) {
    if constexpr (kDepthIsContiguous) {
      CopyTile<Arch, false, kThreads, kTile, kDepth>(stage, from.data + k, from.stride, depth - k,
                                                     [&](int row) { return row < from.extent; });
    } else {
      CopyTile<Arch, false, kThreads, kDepth, kTile>(stage, from.data + k * from.stride,
                                                     from.stride, from.extent,
                                                     [&](int row) { return row < depth - k; });
    }
  }

  // What Multiply needs done first. It may come before the last tile's results are stored.
  template <class A, class B>
  FB_DEVICE static void Prime(const A&, const B&, int) {}

  // sums += a @ b. With each k-block, it calls `visit(k_block, b_pair)`, where `b_pair(k, column)`
  // gives two neighbouring values of a b that is not K-major.
  template <bool kKMajorA, bool kKMajorB, class Visit>
  FB_DEVICE static void Multiply(const Panel<T, kKMajorA>& a, const Panel<T, kKMajorB>& b,
                                 int depth, Sums& sums, Visit visit) {
    Storage& shared = *reinterpret_cast<Storage*>(DynamicShared());
    const int k_blocks = CeilDiv(depth, kDepth);
#pragma unroll 1
    for (int k_block = 1 - kStages; k_block < k_blocks; ++k_block) {
      AwaitCopies<Arch, kStages - 2>();
      if (const unsigned ahead = k_block + kStages - 1; int(ahead) < k_blocks) {
        Copy(shared.a[ahead % kStages], a, ahead * kDepth, depth);
        Copy(shared.b[ahead % kStages], b, ahead * kDepth, depth);
      }
      CommitCopies<Arch>();
      if (k_block < 0) continue;
      const int stage = unsigned(k_block) % kStages;
      const SharedMatrix<T> a_stage{shared.a[stage], Pitch<T>(kKMajorA ? kDepth : kTile), kKMajorA};
      const SharedMatrix<T> b_stage{shared.b[stage], Pitch<T>(kKMajorB ? kDepth : kTile), kKMajorB};
      visit(k_block, [&](int k, int column) {
        return reinterpret_cast<const Vector<T, 2>&>(b_stage(column, k));
      });
#pragma unroll(std::is_same_v<Mma, Float32Mma> || std::is_same_v<T, Float8> ? 1 : 4)
      for (int k = 0; k < kDepth; k += Mma::kDepth) {
        typename Mma::B columns[kWarpColumns / 16];
#pragma unroll
        for (int j = 0; j < kWarpColumns / 16; ++j) {
          columns[j] = Mma::LoadB(b_stage, WarpColumn() + 16 * j, k);
        }
#pragma unroll
        for (int strip = 0; strip < kWarpRows / 16; ++strip) {
          const typename Mma::A fragment = Mma::LoadA(a_stage, WarpRow() + 16 * strip, k);
#pragma unroll
          for (int j = 0; j < kWarpColumns / 16; ++j) {
            Mma::Multiply(fragment, columns[j], sums.values[strip] + 8 * j);
          }
        }
      }
    }
  }

  // Whether this warp has results to store.
  FB_DEVICE static bool Reduce(Sums&) { return true; }
  FB_DEVICE static void* Staging() { return nullptr; }
};

}  // namespace fb::portable_gemm
