// The GEMM for every GPU, on either main loop. Norms and row scales need a second kernel.
#pragma once

#include "kernels/gemm/aligned_loop.cuh"
#include "kernels/gemm/portable_epilogue.cuh"

namespace fb::portable_gemm {

// Row tiles that run together, so that a wide b is read from L2 and not from DRAM for each.
constexpr int kBand = 8;

struct Tile {
  int group, row, column;
};

// The aligned loop's blocks are persistent, so that a tile loads while the last one is stored.
template <class Loop, bool kTransposeA, bool kTransposeB>
__global__ void __launch_bounds__(Loop::kThreads, Loop::kBlocksPerSm)
    Kernel(NextKernel next, const __grid_constant__ GemmParams p) {
  using T = typename Loop::T;
  const int rows = RowCount(p.row_count, 0, p.m);
  const unsigned row_tiles = CeilDiv(rows, Loop::kRows),
                 column_tiles = CeilDiv(p.n, Loop::kColumns);
  const unsigned group_tiles = row_tiles * column_tiles, tiles = p.groups * group_tiles;
  auto a = [&](const Tile& tile) {
    return Panel<T, !kTransposeA>(p.a, tile.group, tile.row, rows);
  };
  auto b = [&](const Tile& tile) {
    return Panel<T, kTransposeB>(p.b, tile.group, tile.column, p.n);
  };
  auto begin = [&](unsigned index) {
    if (p.descending) index = tiles - 1 - index;
    const unsigned group = p.groups == 1 ? 0 : index / group_tiles,
                   own = index - group * group_tiles;
    const unsigned band = own / (kBand * column_tiles) * kBand, in_band = own - band * column_tiles;
    const unsigned band_rows = min(kBand, row_tiles - band);
    const Tile tile{int(group), int(band + in_band % band_rows) * Loop::kRows,
                    int(in_band / band_rows) * Loop::kColumns};
    Loop::Prime(a(tile), b(tile), p.k);
    return tile;
  };
  next.Release();
  WaitForPreviousKernel();
  unsigned index = blockIdx.x;
  if (index >= tiles) return;
  for (Tile tile = begin(index); index < tiles;) {
    const Epilogue<Loop, Byte<T> || !(kTransposeA || kTransposeB)> epilogue(
        p, tile.group, tile.row + Loop::WarpRow(), tile.column + Loop::WarpColumn(), rows);
    typename Loop::Sums sums = {};
    Loop::Multiply(a(tile), b(tile), p.k, sums, [](int, auto) {});
    index = Loop::kAligned ? index + gridDim.x : tiles;
    if (index < tiles) tile = begin(index);
    if (Loop::Reduce(sums)) epilogue.Finish(sums);
  }
}

inline int64_t Tiles(const GemmParams& p, int rows, int columns) {
  return int64_t{p.groups} * CeilDiv(p.m, rows) * CeilDiv(p.n, columns);
}

inline bool Accepts(const GemmParams& p, const Gpu&) {
  if (p.gated || p.rotary || p.sum || p.is_rms) return false;
  return !p.SpansRows() && Tiles(p, 32, 32) <= kMaxExtent &&
         (!p.quantized || (SizeOf(p.dtype()) == 1 && !p.quantized.hadamard && !p.out));
}

template <class Loop>
void Launch(const GemmParams& p, Context& context) {
  const int64_t most = Loop::kAligned
                           ? context.gpu().ResidentBlocks(Loop::kSharedBytes, Loop::kBlocksPerSm)
                           : kMaxExtent;
  const int64_t blocks = std::min(Tiles(p, Loop::kRows, Loop::kColumns), most);
  auto launch = [&](auto kernel) {
    fb::Launch(context, kernel, {blocks, Loop::kThreads, Loop::kSharedBytes}, p);
  };
  if constexpr (Byte<typename Loop::T>) {
    launch(Kernel<Loop, false, true>);
  } else if (p.transpose_a) {
    launch(p.transpose_b ? Kernel<Loop, true, true> : Kernel<Loop, true, false>);
  } else {
    launch(p.transpose_b ? Kernel<Loop, false, true> : Kernel<Loop, false, false>);
  }
}

inline bool AcceptsAligned(const GemmParams& p, const Gpu& gpu) {
  auto aligned = [](const auto&... matrices) {
    return (... && (!matrices || matrices.IsAligned()));
  };
  return Accepts(p, gpu) && aligned(p.a, p.b, p.c, p.out, p.derivatives, Matrix{p.quantized, p.n});
}

// More stages, or k-blocks of 128 bytes in the large tiles, gain nothing on an H100.
inline constexpr TileShape kWide{128, 256, 64, 64, 64, 4, 1, 560, 0};
inline constexpr TileShape kSquare{128, 128, 64, 64, 64, 3, 2, 300, 80};
inline constexpr TileShape kSmall{64, 64, 32, 32, 128, 3, 3, 110, 40};
inline constexpr TileShape kSliced{32, 32, 32, 32, 256, 3, 3, 53, 30, 4};

template <TileShape kShape>
bool IsFastest(const GemmParams& p, const Gpu& gpu) {
  auto time = [&](const TileShape& shape) {
    const int64_t tiles = CeilDiv(Tiles(p, shape.rows, shape.columns), gpu.multiprocessors);
    return tiles * shape.tile_time + (tiles % shape.blocks_per_sm != 0) * shape.idle_time;
  };
  return time(kShape) == std::min({time(kWide), time(kSquare), time(kSmall), time(kSliced)});
}

}  // namespace fb::portable_gemm
