// GEMM for every GPU, dtype, size and alignment. Norms and row scales need a second kernel.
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

constexpr int kThreads = 256;

// Row tiles that run together, so that a wide b is read from L2 and not from DRAM for each.
constexpr int kBand = 8;

template <class Mma, class Arch, int kTile>
struct Block {
  using T = typename Mma::T;
  static constexpr int kWarpRows = kTile / 2, kWarpColumns = kTile / 4;
  static constexpr int kStages = Arch::kAmpere ? 4 : 2;
  // Both tile sizes use stages of 8 KB per operand.
  static constexpr int kDepth = 8192 / kTile / sizeof(T);
  static constexpr int kBlocksPerSm = sizeof(T) <= 2 && Arch::kAmpere ? 2 : 1;
  using Strip = Accumulator<1, kWarpColumns>;
  using Sums = Accumulator<kWarpRows / 16, kWarpColumns, Sum<T>>;

  struct Storage {
    static constexpr int kElements = std::max(kTile * Pitch<T>(kDepth), kDepth* Pitch<T>(kTile));
    alignas(16) T a[kStages][kElements], b[kStages][kElements];
  };
  static_assert(sizeof(Storage) <= Arch::kSharedBytes);

  // The part of a or b that the tile needs, from row or column `first` up to `end`.
  template <bool kDepthIsContiguous>
  struct Panel {
    const T* data;
    int64_t stride;
    int extent;

    FB_DEVICE Panel(const Matrix& matrix, int group, int first, int end)
        : data(matrix.Group<const T>(group) + first * (kDepthIsContiguous ? matrix.stride : 1)),
          stride(matrix.stride),
          extent(end - first) {}

    FB_DEVICE void Copy(T* stage, int k, int depth) const {
      if constexpr (kDepthIsContiguous) {
        CopyTile<Arch, kThreads, kTile, kDepth>(stage, data + k, stride, depth,
                                                [&](int row) { return row < extent; });
      } else {
        CopyTile<Arch, kThreads, kDepth, kTile>(stage, data + k * stride, stride, extent,
                                                [&](int row) { return row < depth; });
      }
    }

    FB_DEVICE static SharedMatrix<T> View(const T* stage) {
      return {stage, Pitch<T>(kDepthIsContiguous ? kDepth : kTile), kDepthIsContiguous};
    }
  };

  const GemmParams& p;
  int group, first_row, first_column, rows;

  FB_DEVICE static int WarpRow() { return threadIdx.x / 128 * kWarpRows; }
  FB_DEVICE static int WarpColumn() { return threadIdx.x / 32 % 4 * kWarpColumns; }

  template <bool kTransposeA, bool kTransposeB>
  FB_DEVICE void Multiply(Sums& acc) const {
    extern __shared__ uint4 portable_shared[];
    Storage& shared = *reinterpret_cast<Storage*>(portable_shared);
    const Panel<!kTransposeA> a(p.a, group, first_row, rows);
    const Panel<kTransposeB> b(p.b, group, first_column, p.n);
    const int k_blocks = CeilDiv(p.k, kDepth);
#pragma unroll 1
    for (int k_block = 1 - kStages; k_block < k_blocks; ++k_block) {
      AwaitCopies<Arch, kStages - 2>();
      if (const unsigned ahead = k_block + kStages - 1; int(ahead) < k_blocks) {
        const int k = ahead * kDepth;
        a.Copy(shared.a[ahead % kStages], k, p.k - k);
        b.Copy(shared.b[ahead % kStages], k, p.k - k);
      }
      CommitCopies<Arch>();
      if (k_block < 0) continue;
      const auto a_stage = a.View(shared.a[unsigned(k_block) % kStages]);
      const auto b_stage = b.View(shared.b[unsigned(k_block) % kStages]);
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
            Mma::Multiply(fragment, columns[j], acc.values[strip] + 8 * j);
          }
        }
      }
    }
  }

  // A rolled loop over strips: unrolled, the dispatch on activation and dtype dominates code size.
  FB_DEVICE void Finish(Sums& sums) const {
    float biases[kWarpColumns / 4];
    LoadColumns(biases, p.bias, group, p.n, [&](int j) { return ColumnOf(j / 2 * 4 + j % 2); });
#pragma unroll 1
    for (int row = 0; row < kWarpRows; row += 16) {
      FinishStrip(sums, first_row + WarpRow() + row, biases);
      sums.ForEach([&](auto& x, int strip, int i) {
        if (16 * (strip + 1) < kWarpRows) x = sums.values[strip + 1][i];
      });
    }
  }

  FB_DEVICE int ColumnOf(int i) const { return first_column + WarpColumn() + StripColumn(i); }

  // Runs the epilogue on the first strip of `sums`.
  FB_DEVICE void FinishStrip(const Sums& sums, int strip_row, const float* biases) const {
    // Loads are clamped, not skipped, so that no branch keeps them from overlapping.
    auto read_row = [&](int half) { return min(strip_row + StripRow(half), rows - 1); };
    auto read_column = [&](int i) { return min(ColumnOf(i), p.n - 1); };
    const float alpha = Alpha(p, group) * kSumScale<Mma>;
    Strip acc;
    acc.Convert(sums);
    if (Byte<T>) acc.ScaleRows([&](int half) { return p.a_scales.At(group, read_row(half)); });
    acc.Scale([&](int i) { return Byte<T> ? alpha * p.b_scales.At(group, read_column(i)) : alpha; },
              [&](int i) { return ArgumentScale(p.activation) * biases[i / 4 * 2 + i % 2]; });
    auto store = [&]<class Out>(Strip& values, Out* out, int64_t stride) {
      values.ForEach([&](float& x, int, int i) {
        const int row = strip_row + StripRow(RowHalf(i)), column = ColumnOf(i);
        if (i % 2 == 0 && row < rows) StorePair(out + row * stride + column, &x, p.n - column);
      });
    };
    if constexpr (!Byte<T>) {
      if (p.Has(Stage::kSaveDerivatives)) {
        Strip derivatives = acc;
        VisitActivation(p.activation, [&]<Activation kActivation>() {
          using F = Activations<sizeof(T) == 2>;
          derivatives.ForEach(
              [](float& x, int, int) { x = F::template Derivative<kActivation>(x); });
        });
        store(derivatives, p.derivatives.Group<T>(group), p.derivatives.stride);
      }
    }
    if (sizeof(T) <= 2 && p.out.dtype != DType::kFloat32) {
      acc.template Activate<true>(p.activation);
    } else {
      acc.template Activate<false>(p.activation);
    }
    if (const float beta = Beta(p, group); beta != 0) {
      VisitFloat(p.c.dtype, [&]<class C>(C) {
        const C* c = p.c.Group<const C>(group);
        acc.ForEach([&](float& x, int, int i) {
          const float own = c[read_row(RowHalf(i)) * p.c.stride + read_column(i)];
          x = !Byte<T> && p.Has(Stage::kMultiply) ? x * own : x + beta * own;
        });
      });
    }

    if (const QuantizedOut& out = p.quantized; Byte<T> && p.Has(Stage::kQuantize)) {
      const float factor = InverseScale(out, out.scale.At(group));
      acc.ForEach([&](float& x, int, int) { x *= factor; });
      VisitByte<PortableFloat8>(out.dtype,
                                [&]<class Out>(Out) { store(acc, out.Group<Out>(group), p.n); });
    } else {
      VisitFloat(p.out.dtype,
                 [&]<class Out>(Out) { store(acc, p.out.Group<Out>(group), p.out.stride); });
    }
  }
};

template <class B, int kTile>
__global__ void __launch_bounds__(kThreads, B::kBlocksPerSm)
    Kernel(NextKernel next, const __grid_constant__ GemmParams p) {
  const int row_tiles = CeilDiv(p.m, kTile), column_tiles = CeilDiv(p.n, kTile);
  const int group = blockIdx.x / (row_tiles * column_tiles);
  const int tile = blockIdx.x % (row_tiles * column_tiles);
  const int band = tile / (kBand * column_tiles) * kBand, in_band = tile - band * column_tiles;
  const int band_rows = min(kBand, row_tiles - band);
  const B block{p, group, (band + in_band % band_rows) * kTile, in_band / band_rows * kTile,
                RowCount(p.row_count, 0, p.m)};
  next.Release();
  WaitForPreviousKernel();
  if (block.first_row >= block.rows) return;

  typename B::Sums acc = {};
  if constexpr (Byte<typename B::T>) {
    block.template Multiply<false, true>(acc);
  } else if (p.transpose_a) {
    p.transpose_b ? block.template Multiply<true, true>(acc)
                  : block.template Multiply<true, false>(acc);
  } else {
    p.transpose_b ? block.template Multiply<false, true>(acc)
                  : block.template Multiply<false, false>(acc);
  }
  block.Finish(acc);
}

template <int kTile>
int64_t Tiles(const GemmParams& p) {
  return int64_t{p.groups} * CeilDiv(p.m, kTile) * CeilDiv(p.n, kTile);
}

inline bool Accepts(const GemmParams& p, const Gpu&) {
  return !p.SpansRows() &&
         (!p.quantized || (SizeOf(p.dtype()) == 1 && !p.quantized.hadamard && !p.out));
}

inline bool PrefersLargeTiles(const GemmParams& p, const Gpu& gpu) {
  return p.m > 64 && p.n > 64 && 2 * Tiles<128>(p) > gpu.multiprocessors;
}

template <class Arch, int kTile>
void Launch(const GemmParams& p, Context& context) {
  VisitMma<Arch>(p.dtype(), p.tf32, [&]<class Mma>(Mma) {
    using B = Block<Mma, Arch, kTile>;
    fb::Launch(context, Kernel<B, kTile>, {Tiles<kTile>(p), kThreads, sizeof(typename B::Storage)},
               p);
  });
}

}  // namespace fb::portable_gemm
