// The tile operations that Hopper's attention backward kernels share.
//
// A warpgroup multiplies a 64-row tile that it owns with a streamed one. Its own rows are operand A
// of every wgmma, so P and dS never leave the registers.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "kernels/attention/hopper.cuh"
#include "kernels/attention_backward/pass.cuh"

namespace fb::attention_backward {

constexpr int kTileRows = 64;

// Heads are padded with zeros to kColumns.
template <class Element, class Shape, bool kDropout>
struct TileOps {
  using T = Element;
  static constexpr int kColumns = Shape::kColumns, kValues = kTileRows / 2;
  static constexpr Features kFeatures = Shape::kFeatures;
  static constexpr bool kMasks = kFeatures.contains(Feature::kKeyMask), kDrops = kDropout;
  static constexpr bool kBias = kFeatures.contains(Feature::kBias);
  // A bias can make the row maximum so large that adding log2 of the sum to it would round away.
  static constexpr bool kKeepsMax = kBias;
  using Tile = SwizzledTile<2, kTileRows, kColumns>;
  using Strip = SwizzledTile<2, 16, kColumns>;
  using Mask = Masking<kTileRows, kFeatures>;
  using Scores = float[kValues];
  using Rounded = uint32_t[kTileRows / 16][4];
  using Sums = float[kColumns / 2];

  // Per-query values of a tile. The first two arrive as the saved statistics. The key pass needs
  // offset, delta and max, where a probability is 2^(factor * (score - max) - offset). Without
  // kKeepsMax, the maximum is folded into the offset.
  struct QueryStats {
    alignas(8) float values[2 + kKeepsMax][kTileRows];

    // Starts to copy `source(which)[stride * row]`. A whole warp must call it.
    template <int kCount, class Source>
    FB_DEVICE void Load(int rows, int64_t stride, Source source) {
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i) {
        const int row = i % 2 * 32 + Lane();
        cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<float>::copy(
            source(i / 2)[row < rows ? stride * row : 0], values[i / 2][row], row < rows);
      }
    }

    FB_DEVICE void LoadStatistics(const AttentionParams& p, const WorkItem& item, int first) {
      const int64_t token = item.origin + item.first + (first < item.queries ? first : 0);
      const float* const start =
          p.statistics.Group<float>(item.group) + 2 * (token * p.heads + item.head);
      Load<2>(item.queries - first, 2 * p.heads, [&](int which) { return start + which; });
    }

    FB_DEVICE float OffsetFromStatistics(int row) const {
      return kKeepsMax ? values[1][row] : fmaf(values[0][row], kLog2E, values[1][row]);
    }

    // Returns a function that maps a lane's i-th score to the value for its column.
    FB_DEVICE auto ByColumn(int which) const {
      return [this, which](int i) { return OfColumn(values[which], i); };
    }
  };

  // Starts products = own @ other^T, where `own(k)` is an operand A.
  template <class Own>
  FB_DEVICE static void StartProducts(Scores& products, Own own, const Tile& other) {
#pragma unroll
    for (int k = 0; k < kColumns; k += 16) {
      Wgmma<T, kTileRows>::Multiply(own(k), other.Descriptor(0, k), products, k > 0);
    }
    cute::warpgroup_commit_batch();
  }

  // Computes P and dP. `own(which, k)` returns an operand A.
  template <bool kOwnsKeys, class Own, class Offset, class RowMax = std::nullptr_t>
  FB_DEVICE static void RecomputeSoftmax(Scores& weights, Scores& d_weights, Own own,
                                         const Tile (&other)[2], const Mask& masking, int row,
                                         int column, Offset offset, RowMax row_max = {}) {
    RegisterBias<kValues, kOwnsKeys> bias_fragment;
    masking.Fetch(bias_fragment, row, column);
    cute::warpgroup_arrive();
    StartProducts(weights, [&](int k) { return own(0, k); }, other[0]);
    StartProducts(d_weights, [&](int k) { return own(1, k); }, other[1]);
    cute::warpgroup_wait<1>();
    FenceOperands(weights);
    masking.Apply(weights, row, column, bias_fragment);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if constexpr (kKeepsMax) weights[i] -= row_max(i);
      weights[i] = Exp2(fmaf(weights[i], masking.Log2Scale(), -offset(i)));
    }
    FenceOperands(weights);
    cute::warpgroup_wait<0>();
    FenceOperands(d_weights);
  }

  FB_DEVICE static void Round(const Scores& values, Rounded& a) {
#pragma unroll
    for (int k = 0; k < kTileRows; k += 16) PackOperandA<T>(values + k / 2, a[k / 16]);
    FenceOperands(a);
  }

  // Starts sums += a @ other.
  FB_DEVICE static void StartSum(Sums& sums, const Rounded& a, const Tile& other) {
#pragma unroll
    for (int k = 0; k < kTileRows; k += 16) {
      Wgmma<T, kColumns, false, true>::Multiply(a[k / 16], other.Descriptor(k, 0), sums, true);
    }
  }

  // Waits for the wgmmas that StartSum issued. Pass every register array that they use.
  template <class... Registers>
  FB_DEVICE static void FinishSums(Registers&... registers) {
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    (FenceOperands(registers), ...);
  }

  // Accumulates dK and dV of a warp's strip at position `key`, from one tile of Q and d_out. The
  // Params and the item are the transposed ones.
  FB_DEVICE static void AccumulateDkDv(Sums& d_key, Sums& d_value, const Tile (&own)[2],
                                       const Tile (&other)[2], const QueryStats& queries,
                                       const AttentionParams& p, const Mask& masking,
                                       const ScoreDropout& dropout, int key, int query) {
    Scores weights, d_weights;
    RecomputeSoftmax<true>(
        weights, d_weights, [&](int which, int k) { return own[which].Descriptor(0, k); }, other,
        masking, key, query, queries.ByColumn(0), queries.ByColumn(2));
    ScoreGradients(weights, d_weights, queries.ByColumn(1), p, kDrops, dropout, key, query, true);
    Rounded probabilities, d_scores;
    Round(weights, probabilities), Round(d_weights, d_scores), FenceOperands(d_key),
        FenceOperands(d_value);
    cute::warpgroup_arrive();
    StartSum(d_key, d_scores, other[0]), StartSum(d_value, probabilities, other[1]);
    FinishSums(d_key, d_value, probabilities, d_scores);
  }

  // Masked rows of K and V may hold NaN, and 0 * NaN is NaN, so they are zeroed. Every warpgroup
  // that reads them writes the same zeros, and syncs on its own named barrier.
  FB_DEVICE static void ZeroHidden(Tile (&keys)[2], const AttentionParams& p, const Mask& masking,
                                   int key, int barrier) {
    if (kMasks && p.key_mask && !masking.HasAllKeys(key)) {
      for (Tile& tile : keys) hopper_attention::ZeroHiddenKeys(masking, key, tile);
      Sync(barrier, kWarpgroup);
    }
  }

  // Writes one of a pass's results, for the strip from row `first` of an item. It goes through
  // shared memory so that the stores cover whole rows.
  FB_DEVICE static void Store(const Pass& pass, int which, Sums& sums, const WorkItem& item,
                              int first, Strip& staging) {
    const Heads& to = pass.results[which];
    if (!to || first >= item.rows) return;
    if (which == 0 || kDrops) {
      const float factor = which == 0 ? Mask(pass.p, item).Scale() : pass.p.dropout.scale;
#pragma unroll
      for (float& x : sums) x *= factor;
    }
    __syncwarp();
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      staging.template StoreFragment<T>(column, sums + column / 2);
    }
    __syncwarp();
    constexpr int kUnits = kColumns / 8;
    const int column = Lane() % kUnits * 8;
    T* const tile = to.At<T>(item.group, item.origin + item.first, item.head) + column;
#pragma unroll
    for (int i = 0; i < 16; i += 32 / kUnits) {
      const int in_strip = i + Lane() / kUnits, row = first + in_strip;
      const bool is_valid = kMasks ? pass.IsValid(item, row) : row < item.queries;
      const uint4 unit =
          is_valid ? reinterpret_cast<uint4&>(staging.Unit(in_strip, column)) : uint4{};
      if (row < item.rows && column < pass.p.head_size) {
        *reinterpret_cast<uint4*>(tile + row * to.token_stride) = unit;
      }
    }
  }
};

}  // namespace fb::attention_backward
