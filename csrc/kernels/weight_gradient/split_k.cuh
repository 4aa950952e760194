// The weight gradient's split-K schedule and its reduction. K is the rows of x and d_y.
//
// A block computes one tile for one split. Consecutive blocks have the same split, so that they
// share its rows in L2. The blocks of a column of tiles divide the bias's sum between them.
#pragma once

#include <algorithm>

#include "kernels/device/numeric.cuh"
#include "kernels/elementwise/partial_sums.h"
#include "kernels/runtime/launch.cuh"
#include "kernels/weight_gradient/weight_gradient.h"

namespace fb::weight_gradient {

constexpr int kBlockK = 64;  // The rows in a k-block. Splits consist of whole k-blocks.

struct Tiling {
  int rows, columns, blocks_per_sm;
  int k_block_cycles;       // A block's cycles for one k-block.
  int bias_parts = 1;       // How many partial sums of each column a block leaves.
  int block_cycles = 9000;  // A block's prologue and epilogue.
};

struct SplitK {
  struct Layer {
    int row_tiles = 0, column_tiles = 0;
    Array weight;           // [splits, m, n] for each sum.
    float* bias = nullptr;  // [sums, splits, row_tiles, bias_parts, n]

    FB_HOST_DEVICE int64_t Tiles() const { return int64_t{row_tiles} * column_tiles; }
  };

  int sums = 1;  // Separate results: one per group if any output is batched, else 1.
  int splits = 1, most_splits = 1;
  int64_t cycles = INT64_MAX;
  Layer layers[2];

  FB_HOST_DEVICE int64_t Tiles() const { return layers[0].Tiles() + layers[1].Tiles(); }
};

inline SplitK ChooseSplitK(const WeightGradientParams& p, const Tiling& tiling, const Gpu& gpu) {
  SplitK d;
  int64_t size = 0;
  for (int i = 0; i < 2; ++i) {
    const DenseLayer& layer = p.layers[i];
    if (!layer.IsWanted()) continue;
    if (layer.d_weight.group_stride || layer.d_bias.group_stride) d.sums = p.groups;
    d.layers[i] = {layer.d_weight ? CeilDiv(layer.m(), tiling.rows) : 1,
                   CeilDiv(layer.n(), tiling.columns)};
    size += int64_t{layer.m()} * layer.n();
  }
  const int64_t k_blocks = int64_t{p.groups / d.sums} * CeilDiv(p.rows, kBlockK),
                tiles = d.sums * d.Tiles();
  d.most_splits = std::max<int64_t>(
      std::min(k_blocks / 4, 3 * kMostMultiprocessors * tiling.blocks_per_sm / tiles), 1);
  // Estimates for an H100 of the reduction's launch cost and bandwidth.
  constexpr int kAddingCycles = 4000, kFloatsPerCycle = 500;
  for (int splits = 1; splits <= d.most_splits; ++splits) {
    const int64_t waves = CeilDiv(tiles * splits, gpu.multiprocessors * tiling.blocks_per_sm);
    const int64_t cycles =
        waves * (CeilDiv(k_blocks, splits) * tiling.k_block_cycles + tiling.block_cycles) +
        (splits > 1) * (kAddingCycles + d.sums * (splits + 1) * size / kFloatsPerCycle);
    if (cycles < d.cycles) d.splits = splits, d.cycles = cycles;
  }
  return d;
}

// Calls `launch(split_k, blocks)`, and then reduces the partial sums.
template <class F>
void LaunchAndAddUp(const WeightGradientParams& p, const Tiling& tiling, Context& context,
                    F launch) {
  SplitK d = ChooseSplitK(p, tiling, context.gpu());
  if (d.sums * d.Tiles() > kMaxExtent) throw NoKernel("the weight has over 2^30 tiles");
  auto reserve = [&](int64_t rows, int64_t size, const Array& out) {
    const Array parts = context.ScratchArray(d.sums, d.most_splits * rows * size, DType::kFloat32);
    return PartialSums{static_cast<float*>(parts.data), d.sums, d.splits * rows, size, out};
  };
  PartialSums weights[2] = {}, biases[2] = {};
  for (int i = 0; i < 2; ++i) {
    const DenseLayer& layer = p.layers[i];
    SplitK::Layer& own = d.layers[i];
    const int64_t size = int64_t{layer.m()} * layer.n();
    const bool adds_groups = d.sums > 1 && !layer.d_weight.group_stride;
    own.weight = layer.d_weight;
    if (layer.d_weight && (adds_groups || d.most_splits > 1)) {
      const PartialSums parts = reserve(1, size, layer.d_weight);
      if (adds_groups || d.splits > 1) {
        weights[i] = parts, own.weight = {parts.parts, DType::kFloat32, d.splits * size};
      }
    }
    if (layer.d_bias)
      biases[i] = reserve(own.row_tiles * tiling.bias_parts, layer.n(), layer.d_bias);
    own.bias = biases[i].parts;
  }
  if (!context.planning()) launch(d, d.sums * d.Tiles() * d.splits);
  AddUp({weights[0], weights[1], biases[0], biases[1]}, context);
}

// The layer, tile and split that this block computes.
struct Part {
  const WeightGradientParams& p;
  const SplitK& d;
  const int tiles = d.Tiles(), split = blockIdx.x / tiles % d.splits,
            sum = blockIdx.x / tiles / d.splits;
  const int which = int(blockIdx.x % tiles) >= d.layers[0].Tiles();
  const DenseLayer& layer = p.layers[which];
  const SplitK::Layer& results = d.layers[which];
  const int tile = blockIdx.x % tiles - which * d.layers[0].Tiles();
  const int row_tile = tile / results.column_tiles, column_tile = tile % results.column_tiles;

  // Calls `f(group, first row, end)`. Leftover k-blocks go to different splits in each group.
  template <class F>
  FB_DEVICE void ForEachRange(F f) const {
    for (int group = sum; group < p.groups; group += d.sums) {
      const int rows = __shfl_sync(kAllLanes, RowCount(p.row_count, group, p.rows), 0);
      const unsigned k_blocks = CeilDiv(rows, kBlockK), own = (split + group) % d.splits;
      auto start = [&](unsigned i) {
        return int(k_blocks / d.splits * i + min(k_blocks % d.splits, i)) * kBlockK;
      };
      f(group, start(own), min(start(own + 1), rows));
    }
  }

  // Calls `f(pointer to the weight's sums)`, if they are wanted.
  template <class F>
  FB_DEVICE void VisitWeight(F f) const {
    if (!results.weight) return;
    VisitFloat(results.weight.dtype, [&]<class T>(T) {
      f(results.weight.Group<T>(sum) + int64_t{split} * layer.m() * layer.n());
    });
  }

  FB_DEVICE float* Bias(int part = 0, int parts = 1) const {
    const int64_t row = int64_t{blockIdx.x / tiles} * results.row_tiles + row_tile;
    return results.bias + (row * parts + part) * layer.n();
  }
};

}  // namespace fb::weight_gradient
