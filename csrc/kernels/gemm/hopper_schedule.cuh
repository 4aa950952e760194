// How the Hopper GEMM divides a product among its blocks.
#pragma once

#include <cutlass/fast_math.h>

#include "kernels/device/hopper.cuh"
#include "kernels/gemm/gemm.h"

namespace fb::hopper_gemm {

constexpr int kSliceBytes = 128;  // Of depth.

// A team of kTeamSize warpgroups computes a tile, each its own rows, and kTeams take turns.
template <int kTileRows, int kTileColumns, int kRingStages, int kTeamCount, int kTeamWarpgroups = 1>
struct TileShape {
  static constexpr int kRows = kTileRows, kColumns = kTileColumns, kStages = kRingStages;
  static constexpr int kTeams = kTeamCount, kTeamSize = kTeamWarpgroups, kTeamWarps = 4 * kTeamSize;
  static constexpr int kStrips = kRows / 16 / kTeamWarps;  // Of each warp.
  static constexpr int kConsumers = kTeams * kTeamSize;
  static constexpr int kBlocksPerSm = kConsumers == 1 ? 2 : 1;
  // Only whole warpgroups can hand their registers to others.
  static constexpr int kThreads = kConsumers == 1 ? kWarpgroup + 64 : 3 * kWarpgroup;

  // The first row of one of a warp's strips.
  FB_DEVICE static int StripStart(int warp, int strip) { return 16 * (strip * kTeamWarps + warp); }
};

// At most one of these exceeds 1.
struct Cluster {
  int rows = 1;    // 1 or 2 tiles, one above the other.
  int splits = 1;  // 1, 2 or 4 parts of the depth.

  FB_HOST_DEVICE int size() const { return rows * splits; }
};

// The host's part of the schedule. It brings its divisors ready, since every division in a block's
// set-up delays the first load.
struct Division {
  Cluster cluster;
  int steps;                     // Slices in the whole depth.
  cutlass::FastDivmod clusters;  // In the grid.
  cutlass::FastDivmod band;      // Tiles go row by row through bands of this many columns.
};

struct Arguments {
  // The boxes of `last_a` have only the rows of the last tile, if that is not whole.
  CUtensorMap a, last_a, b, c, out, quantized, derivatives;
  GemmParams p;
  Division division;
  int early_steps;  // How many slices of b to load while the previous kernel finishes.
  Region clear;     // Scratch to zero for later kernels.
};

struct Tile {
  int group, row, column;
};

// Which tiles, and which slices of them, this block computes.
template <class Shape>
struct Schedule {
  const GemmParams& p;
  const Division& division;
  int rank, cluster;
  int row_units, column_tiles;  // A unit is the tiles of one cluster.
  int tiles, first_step, steps;

  FB_DEVICE Schedule(const GemmParams& params, const Division& of) : p(params), division(of) {
    const Cluster& c = division.cluster;
    auto divide = [](int x, int one_two_or_four) { return x >> one_two_or_four / 2; };
    rank = blockIdx.x & (c.size() - 1), cluster = divide(blockIdx.x, c.size());
    const int rows = __shfl_sync(kAllLanes, RowCount(p.row_count, 0, p.m), 0);
    row_units = divide(CeilDiv(rows, Shape::kRows) + c.rows - 1, c.rows);
    column_tiles = CeilDiv(p.n, Shape::kColumns);
    const int units = p.groups * row_units * column_tiles;
    tiles = division.clusters.div(units - cluster + division.clusters.divisor - 1);
    const int all_steps = division.steps, split = rank & (c.splits - 1);
    first_step = divide(all_steps * split, c.splits);
    steps = divide(all_steps * (split + 1), c.splits) - first_step;
  }

  FB_DEVICE Tile At(int i) const {
    unsigned unit = cluster + i * division.clusters.divisor, group = 0;
    if (p.groups > 1) {
      group = unit / (row_units * column_tiles);
      unit -= group * row_units * column_tiles;
    }
    int row, column;
    if (const int band = division.band.divisor; band == column_tiles) {
      division.band(row, column, unit);
    } else {
      const unsigned first = unit / (band * row_units) * band, in_band = unit - first * row_units;
      const unsigned width = min(band, column_tiles - first);
      row = in_band / width, column = first + in_band % width;
    }
    if (p.descending) row = row_units - 1 - row;
    return {int(group), RowOfTiles(row) * Shape::kRows, column * Shape::kColumns};
  }

  // If results span rows, the blocks that have this number in common hold whole rows between them.
  FB_DEVICE int RowOfBlocks() const { return RowOfTiles(division.band.div(cluster)); }

 private:
  FB_DEVICE int RowOfTiles(int row_of_units) const {
    return row_of_units * division.cluster.rows + (rank & (division.cluster.rows - 1));
  }
};

}  // namespace fb::hopper_gemm
