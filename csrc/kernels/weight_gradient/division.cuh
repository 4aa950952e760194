// How the weight gradient is divided among blocks, and put together again.
//
// A block has one tile of the result and one split of the rows. Those that run together have the
// same split, so that they find each other's rows in L2. The tiles of a column share the bias.
#pragma once

#include <algorithm>

#include "kernels/common/launch.cuh"
#include "kernels/common/numeric.cuh"
#include "kernels/common/partial_sums.h"
#include "kernels/weight_gradient/weight_gradient.h"

namespace fb::weight_gradient {

constexpr int kStep = 64;  // Splits are whole steps of this many rows.

// What the choice of splits needs to know of a kernel.
struct Tiling {
  int rows, columns, blocks_per_sm;
  int step_cycles;     // Of a block.
  int bias_parts = 1;  // How many partial sums of each column a block leaves.
};

struct Division {
  int sums;  // The groups if any result has one for each, else 1.
  int row_tiles, column_tiles, splits;
  int64_t cycles;
  Array weight;  // [splits, m, n] for each sum.
  float* bias;   // [sums, splits, row_tiles, bias_parts, n]

  int64_t Tiles() const { return int64_t{sums} * row_tiles * column_tiles; }
};

inline int64_t Steps(const WeightGradientParams& p, const Division& d) {
  return int64_t{p.groups / d.sums} * CeilDiv(p.rows, kStep);
}

inline int MostSplits(const WeightGradientParams& p, const Division& d) {
  return std::max<int64_t>(std::min(Steps(p, d) / 4, 3 * kMostMultiprocessors / d.Tiles()), 1);
}

inline Division Divide(const WeightGradientParams& p, const Tiling& tiling, const Gpu& gpu) {
  const bool separate = p.d_weight.group_stride || p.d_bias.group_stride;
  Division d{separate ? p.groups : 1, p.d_weight ? CeilDiv(p.m, tiling.rows) : 1,
             CeilDiv(p.n, tiling.columns), 1, INT64_MAX};
  // Estimates for an H100: a block's start and end, and the launch and traffic of adding up.
  constexpr int kBlockCycles = 9000, kAddingCycles = 4000, kFloatsPerCycle = 500;
  for (int splits = 1; splits <= MostSplits(p, d); ++splits) {
    const int64_t waves = CeilDiv(d.Tiles() * splits, gpu.multiprocessors * tiling.blocks_per_sm);
    const int64_t floats = int64_t{d.sums} * (splits + 1) * p.m * p.n;
    const int64_t cycles =
        waves * (CeilDiv(Steps(p, d), splits) * tiling.step_cycles + kBlockCycles) +
        (splits > 1) * (kAddingCycles + floats / kFloatsPerCycle);
    if (cycles < d.cycles) d.splits = splits, d.cycles = cycles;
  }
  return d;
}

// Calls `launch(division, blocks)`, and adds up what that leaves.
template <class F>
void LaunchAndAddUp(const WeightGradientParams& p, const Tiling& tiling, Context& context,
                    F launch) {
  Division d = Divide(p, tiling, context.gpu());
  if (d.Tiles() > kMaxExtent) throw NoKernel("the weight has over 2^30 tiles");
  const int64_t size = int64_t{p.m} * p.n, bias_rows = d.row_tiles * tiling.bias_parts;
  auto reserve = [&](bool wanted, int64_t per_split) {
    const int64_t floats = wanted * per_split * MostSplits(p, d);
    return static_cast<float*>(context.ScratchArray(d.sums, floats, DType::kFloat32).data);
  };
  const bool adds_groups = d.sums > 1 && !p.d_weight.group_stride;
  float* const parts = reserve(p.d_weight && (adds_groups || MostSplits(p, d) > 1), size);
  const bool adds = p.d_weight && (adds_groups || d.splits > 1);
  d.weight = adds ? Array{parts, DType::kFloat32, d.splits * size} : p.d_weight;
  d.bias = p.d_bias ? reserve(true, bias_rows * p.n) : nullptr;
  if (!context.planning()) launch(d, d.Tiles() * d.splits);
  AddUp({{parts, d.sums, d.splits, size, adds ? p.d_weight : Array{}},
         {d.bias, d.sums, d.splits * bias_rows, p.n, p.d_bias}},
        context);
}

// This block's part.
struct Part {
  const WeightGradientParams& p;
  const Division& d;
  const int column_tile = blockIdx.x % d.column_tiles;
  const int row_tile = blockIdx.x / d.column_tiles % d.row_tiles;
  const int split = blockIdx.x / (d.column_tiles * d.row_tiles) % d.splits;
  const int sum = blockIdx.x / (d.column_tiles * d.row_tiles) / d.splits;

  // Calls `f(group, first row, end)`. Splits take turns at the remainders of the groups.
  template <class F>
  FB_DEVICE void ForEachRange(F f) const {
    for (int group = sum; group < p.groups; group += d.sums) {
      const int rows = __shfl_sync(kAllLanes, RowCount(p.row_count, group, p.rows), 0);
      const unsigned steps = CeilDiv(rows, kStep), own = (split + group) % d.splits;
      auto start = [&](unsigned i) {
        return int(steps / d.splits * i + min(steps % d.splits, i)) * kStep;
      };
      f(group, start(own), min(start(own + 1), rows));
    }
  }

  FB_DEVICE float* Weight() const {
    return d.weight.Group<float>(sum) + int64_t{split} * p.m * p.n;
  }

  FB_DEVICE float* Bias(int part = 0, int parts = 1) const {
    return d.bias + (int64_t{blockIdx.x / d.column_tiles} * parts + part) * p.n;
  }
};

}  // namespace fb::weight_gradient
