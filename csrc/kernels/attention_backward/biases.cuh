// The gradients of attention's biases and of a traced scale, beside those of its inputs.
//
// Many items add to one entry of a bias. To stay deterministic with memory near the bias's own
// size, each block owns one part of one copy of the gradient, and runs the items that add to it one
// after another. The copies are then summed. Sums along a tile's rows need none of this.
#pragma once

#include "kernels/attention_backward/pass.cuh"
#include "kernels/elementwise/clear.h"
#include "kernels/elementwise/partial_sums.h"

namespace fb::attention_backward {

// Which items a block takes, in rising order. An item's index is [group, head, tile].
struct Assignment {
  // Along each axis, how many blocks there are for different entries, and how many items share one.
  int groups = 1, heads = 1, tiles = 1, shared_groups = 1, shared_heads = 1;
  int copies = 1;
  int item_count = 0;  // The number of items that add to one part, over all its copies.

  int Blocks() const { return groups * heads * tiles * copies; }
  FB_DEVICE int Copy() const { return blockIdx.x % copies; }

  FB_DEVICE int Item(int index) const {
    if (groups * heads * tiles == 1 && shared_groups * shared_heads == 1) return index;
    const int part = blockIdx.x / copies;
    const int group = part / (heads * tiles) + index / shared_heads;
    const int head = part / tiles % heads + index % shared_heads;
    return (group * heads * shared_heads + head) * tiles + part % tiles;
  }
};

struct BiasGradients {
  // Zeroed, and each [groups, copies, ...], with one group if they share the bias.
  PerScore per_score;
  Array relative;
  int64_t copy_stride = 0;
  // For each query, its part of the scale's gradient; for each key, the sum of its dS.
  RowValues by_row = {};

  // Adds a strip of dS to a bias that has an entry for each score.
  template <int N>
  FB_DEVICE void AddScores(const float (&d_scores)[N], const WorkItem& item, int copy, int row,
                           int key) const {
    float* const head =
        per_score.Group<float>(item.group) + copy * copy_stride + item.head * per_score.head_stride;
    // Only this thread adds to its entries, so the order is fixed. Atomics avoid waiting on a load.
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const int own = row + StripRow(RowHalf(i)), column = key + StripColumn(i);
      if (own >= item.queries || column >= item.keys) continue;
      float* const at = head + (item.first + own) * per_score.query_stride + column;
      const Vector<float, 2> pair{d_scores[i], column + 1 < item.keys ? d_scores[i + 1] : 0};
      if (per_score.query_stride % 2 == 0) {
        AddAtomically(at, pair);
      } else {
        atomicAdd(at, pair[0]);
        if (column + 1 < item.keys) atomicAdd(at + 1, pair[1]);
      }
    }
  }

  // Adds the diagonals of a block's tile of dS to the relative bias, through `shared`.
  template <int kRows, int N>
  FB_DEVICE void AddDiagonals(const float (&d_scores)[N], const AttentionParams& p,
                              const WorkItem& item, int copy, int row, int key,
                              float* shared) const {
    constexpr int kKeys = 2 * N, kDiagonals = kRows + kKeys - 1;
    float* const sums = shared + kRows * kKeys;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int own = row + StripRow(RowHalf(i));
      shared[own * kKeys + StripColumn(i)] = own < item.queries ? d_scores[i] : 0;
    }
    __syncthreads();
    for (int diagonal = threadIdx.x; diagonal < kDiagonals; diagonal += blockDim.x) {
      float sum = 0;
      for (int own = 0; own < kRows; ++own) {
        const unsigned column = own + diagonal - (kRows - 1);
        if (column < kKeys) sum += shared[own * kKeys + column];
      }
      sums[diagonal] = sum;
    }
    __syncthreads();
    // Distances beyond the reach share one entry, which the first such diagonal's thread writes.
    auto entry = [&](int diagonal) {
      return p.reach + min(max(key - item.first + diagonal - (kRows - 1), -p.reach), p.reach);
    };
    float* const head = relative.Group<float>(item.group) + copy * copy_stride +
                        item.head * int64_t{2 * p.reach + 1};
    for (int first = threadIdx.x; first < kDiagonals; first += blockDim.x) {
      if (first > 0 && entry(first - 1) == entry(first)) continue;
      float sum = 0;
      for (int i = first; i < kDiagonals && entry(i) == entry(first); ++i) sum += sums[i];
      head[entry(first)] += sum;
    }
  }

  template <int kRows, int kKeys>
  static constexpr int kDiagonalBytes = (kRows * kKeys + kRows + kKeys) * sizeof(float);
};

// Calls `run(assignment, gradients)` to launch the query pass, with the clearing before it and the
// reductions after. A gradient is replicated only until there are `most_blocks` blocks.
template <class F>
void RunQueriesPass(const AttentionBackwardParams& b, Assignment assignment, int tile_rows,
                    int most_blocks, Context& context, F run) {
  constexpr int64_t kMostCopiedFloats = 1 << 24;
  const AttentionParams& p = b.forward;
  const PerScore& bias = b.d_bias;
  const bool per_score = bias.HasEachScore();
  const Array summed = per_score ? Array(bias) : b.d_relative_bias;
  const int groups = summed.group_stride ? p.groups : 1;
  BiasGradients gradients;
  int64_t& size = gradients.copy_stride;
  if (per_score) {
    const int heads = bias.head_stride ? p.heads : 1;
    size = int64_t{heads} * p.tokens * p.key_tokens;
    assignment = {groups, heads, CeilDiv(p.tokens, tile_rows), p.groups / groups, p.heads / heads};
    assignment.item_count = assignment.shared_groups * assignment.shared_heads;
    assignment.copies = std::clamp(most_blocks / assignment.Blocks(), 1, assignment.item_count);
  } else if (summed) {
    size = p.heads * int64_t{2 * p.reach + 1};
    assignment.copies = std::clamp<int64_t>(kMostCopiedFloats / (groups * size), 1,
                                            std::min(most_blocks, assignment.item_count));
  }
  Array copies;
  if (summed) {
    copies = context.ScratchArray(groups, assignment.copies * size, DType::kFloat32);
    ClearSpans({{copies, groups * copies.group_stride}}, context);
    if (groups == 1) copies.group_stride = 0;
    if (per_score) gradients.per_score = {copies, bias.head_stride, bias.query_stride};
    if (!per_score) gradients.relative = copies;
  }
  if (b.d_traced_scale) gradients.by_row = RowValues::Reserve(p, context);
  run(assignment, gradients);
  AddUp({{static_cast<float*>(copies.data), groups, assignment.copies, size, summed},
         {gradients.by_row.data, p.groups, int64_t{p.heads} * p.tokens, 1, b.d_traced_scale}},
        context);
}

// The same for the key pass, which gives the gradient of a bias that is broadcast over queries. A
// bias that is broadcast over keys changes no probability, so its gradient is zero.
template <class F>
void RunKeysPass(const AttentionBackwardParams& b, Context& context, F run) {
  const AttentionParams& p = b.forward;
  const PerScore& bias = b.d_bias;
  const int heads = bias.head_stride ? p.heads : 1;
  const bool by_key = bias && bias.key_stride && !bias.query_stride;
  if (bias && !bias.key_stride) {
    const int64_t rows = int64_t{bias.group_stride ? p.groups : 1} * heads;
    ClearSpans({{bias, rows * (bias.query_stride ? p.tokens : 1)}}, context);
  }
  AttentionParams keys = p;
  keys.tokens = p.key_tokens;
  const BiasGradients gradients{.by_row = by_key ? RowValues::Reserve(keys, context) : RowValues{}};
  if (by_key || b.d_key || b.d_value) run(gradients);
  if (!by_key) return;
  AddUp({{gradients.by_row.data, p.groups, p.heads / heads, int64_t{heads} * p.key_tokens, bias}},
        context);
}

}  // namespace fb::attention_backward
