// GEMM for every GPU, dtype, size and alignment. It leaves the norm to a second kernel.
//
// A block of 2 x 4 warps computes a 128 x 128 tile. Operands pass through a ring of shared-memory
// stages in the order in which they are stored, so transposing only changes how fragments load.
// The one barrier of each step says both that its stage has landed and that the last one is free.
#pragma once

#include "kernels/common/warp_mma.cuh"
#include "kernels/gemm/epilogue.cuh"

namespace fb::portable_gemm {

constexpr int kTile = 128, kThreads = 256, kWarpRows = 64, kWarpColumns = 32;

// Row tiles that run together, so that a wide b is read from L2 and not from DRAM for each.
constexpr int kBand = 8;

template <class T, class Arch>
struct Storage {
  static constexpr int kStages = Arch::kAmpere ? 4 : 2;
  static constexpr int kDepth = 64 / sizeof(T);
  static constexpr int kElements = kTile * Pitch<T>(kDepth);
  static_assert(kElements >= kDepth * Pitch<T>(kTile));

  alignas(16) T a[kStages][kElements], b[kStages][kElements];
};

// A 128-wide panel of a or b, which has `extent` rows or columns from `first` on.
template <class T, class Arch>
struct Panel {
  static constexpr int kDepth = Storage<T, Arch>::kDepth;
  const Matrix& matrix;
  bool k_is_contiguous;
  int group, first, extent;

  FB_DEVICE void Copy(T* tile, int k, int depth) const {
    const T* data = matrix.Group<const T>(group);
    const int64_t stride = matrix.stride;
    if (k_is_contiguous) {
      CopyTile<Arch, kThreads, kTile, kDepth>(tile, data + first * stride + k, stride,
                                              matrix.IsAligned(), depth,
                                              [&](int row) { return row < extent; });
    } else {
      CopyTile<Arch, kThreads, kDepth, kTile>(tile, data + k * stride + first, stride,
                                              matrix.IsAligned(), extent,
                                              [&](int row) { return row < depth; });
    }
  }

  FB_DEVICE SharedMatrix<T> View(const T* tile) const {
    return {tile, Pitch<T>(k_is_contiguous ? kDepth : kTile), k_is_contiguous};
  }
};

template <class Mma, class Arch>
__global__ void __launch_bounds__(kThreads, sizeof(typename Mma::T) == 2 ? 2 : 1)
    Kernel(const __grid_constant__ GemmParams p) {
  using T = typename Mma::T;
  using Shared = Storage<T, Arch>;
  static_assert(sizeof(Shared) <= Arch::kSharedBytes);
  extern __shared__ uint4 portable_shared[];
  Shared& shared = *reinterpret_cast<Shared*>(portable_shared);

  const int row_tiles = CeilDiv(p.m, kTile), column_tiles = CeilDiv(p.n, kTile);
  const int group = blockIdx.x / (row_tiles * column_tiles);
  const int tile = blockIdx.x % (row_tiles * column_tiles);
  const int band = tile / (kBand * column_tiles) * kBand, in_band = tile - band * column_tiles;
  const int band_rows = min(kBand, row_tiles - band);
  const int first_row = (band + in_band % band_rows) * kTile;
  const int first_column = in_band / band_rows * kTile;
  const int rows = RowCount(p.row_count, 0, p.m);
  ReleaseNextKernel();
  WaitForPreviousKernel();
  if (first_row >= rows) return;

  const Panel<T, Arch> a{p.a, !p.transpose_a, group, first_row, rows - first_row};
  const Panel<T, Arch> b{p.b, p.transpose_b, group, first_column, p.n - first_column};
  const int warp_row = Warp() / 4 * kWarpRows, warp_column = Warp() % 4 * kWarpColumns;
  const int steps = CeilDiv(p.k, Shared::kDepth);
  Accumulator<kWarpRows / 16, kWarpColumns> acc = {};

  for (int step = 1 - Shared::kStages; step < steps; ++step) {
    AwaitCopies<Arch, Shared::kStages - 2>();
    if (const int ahead = step + Shared::kStages - 1; ahead < steps) {
      const int k = ahead * Shared::kDepth;
      a.Copy(shared.a[ahead % Shared::kStages], k, p.k - k);
      b.Copy(shared.b[ahead % Shared::kStages], k, p.k - k);
    }
    CommitCopies<Arch>();
    if (step < 0) continue;
    const auto a_tile = a.View(shared.a[step % Shared::kStages]);
    const auto b_tile = b.View(shared.b[step % Shared::kStages]);
#pragma unroll(sizeof(T) == 2 ? 2 : 1)
    for (int k = 0; k < Shared::kDepth; k += Mma::kDepth) {
      const typename Mma::B left = Mma::LoadB(b_tile, warp_column, k);
      const typename Mma::B right = Mma::LoadB(b_tile, warp_column + 16, k);
#pragma unroll
      for (int strip = 0; strip < kWarpRows / 16; ++strip) {
        const typename Mma::A fragment = Mma::LoadA(a_tile, warp_row + 16 * strip, k);
        Mma::Multiply(fragment, left, acc.values[strip]);
        Mma::Multiply(fragment, right, acc.values[strip] + 8);
      }
    }
  }

  auto row_of = [&](int strip, int i) {
    return first_row + warp_row + 16 * strip + StripRow(RowHalf(i));
  };
  auto column_of = [&](int i) { return first_column + warp_column + StripColumn(i); };
  float bias[kWarpColumns / 4];
#pragma unroll
  for (int j = 0; j < kWarpColumns / 4; ++j) {
    bias[j] = ColumnParameter(p, p.bias, group, column_of(j / 2 * 4 + j % 2));
  }
  acc.template Activate<false>(
      Alpha(p, group), [&](int i) { return bias[i / 4 * 2 + i % 2]; }, p.activation);
  if (const float beta = Beta(p, group); beta != 0) {
    acc.ForEach([&](float& x, int strip, int i) {
      const int row = row_of(strip, i), column = column_of(i);
      if (row < rows && column < p.n) {
        x += beta * float(p.c.Group<const T>(group)[row * p.c.stride + column]);
      }
    });
  }
  VisitFloat(p.out.dtype, [&]<class Out>(Out) {
    acc.ForEach([&](float& x, int strip, int i) {
      const int row = row_of(strip, i), column = column_of(i);
      if (i % 2 == 0 && row < rows) {
        StorePair(p.out.Group<Out>(group) + row * p.out.stride + column, &x, p.n - column);
      }
    });
  });
}

template <class Arch>
void Launch(const GemmParams& p, Context& context) {
  const int64_t blocks = int64_t{p.groups} * CeilDiv(p.m, kTile) * CeilDiv(p.n, kTile);
  VisitMma<Arch>(p.dtype(), p.tf32, [&]<class Mma>(Mma) {
    fb::Launch(context, Kernel<Mma, Arch>,
               {blocks, kThreads, sizeof(Storage<typename Mma::T, Arch>)}, p);
  });
}

}  // namespace fb::portable_gemm
