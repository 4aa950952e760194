// The steps that Hopper's kernels for attention's gradient are made of.
//
// A warpgroup meets a tile of 64 rows that it owns with one of 64 others. Its own rows are the A of
// all products, so neither the probabilities nor dS ever leave the registers.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "kernels/attention/hopper.cuh"
#include "kernels/attention_backward/pass.cuh"

namespace fb::attention_backward {

constexpr int kTileRows = 64;

// Heads are padded with zeros to kColumns.
template <class Element, class Shape, bool kDropout>
struct Steps {
  using T = Element;
  static constexpr int kColumns = Shape::kColumns, kValues = kTileRows / 2;
  static constexpr Features kFeatures = Shape::kFeatures;
  static constexpr bool kMasks = kFeatures.contains(Feature::kKeyMask), kDrops = kDropout;
  static constexpr bool kBias = kFeatures.contains(Feature::kBias);
  // A bias may be so large that an offset which included the top score would lose the sum.
  static constexpr bool kKeepsTops = kBias;
  using Tile = SwizzledTile<2, kTileRows, kColumns>;
  using Strip = SwizzledTile<2, 16, kColumns>;
  using Mask = Masking<kTileRows, kFeatures>;
  using Scores = float[kValues];
  using Rounded = uint32_t[kTileRows / 16][4];
  using Sums = float[kColumns / 2];

  // Values for each query of a tile. The first two land as its statistics. The keys need its
  // offset, its delta and its top, with which a probability is 2^(factor * (score - top) - offset).
  // Without kKeepsTops, the top is part of the offset.
  struct Queries {
    alignas(8) float values[2 + kKeepsTops][kTileRows];

    // Starts to copy `source(which)[stride * row]`, as one of a warp's lanes.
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
      return kKeepsTops ? values[1][row] : fmaf(values[0][row], kLog2E, values[1][row]);
    }

    // The function from a strip's i-th score to the value of its column.
    FB_DEVICE auto ByColumn(int which) const {
      return [this, which](int i) {
        const float2 pair = reinterpret_cast<const float2&>(values[which][StripColumn(i & ~3)]);
        return i % 2 ? pair.y : pair.x;
      };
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

  // Gives the probabilities and their cotangents. `own(which, k)` is an operand A.
  template <bool kOwnsKeys, class Own, class Offset, class Top = std::nullptr_t>
  FB_DEVICE static void Weigh(Scores& weights, Scores& d_weights, Own own, const Tile (&other)[2],
                              const Mask& masking, int row, int column, Offset offset,
                              Top top = {}) {
    EntryPairs<kValues, kOwnsKeys> entries;
    masking.Fetch(entries, row, column);
    cute::warpgroup_arrive();
    StartProducts(weights, [&](int k) { return own(0, k); }, other[0]);
    StartProducts(d_weights, [&](int k) { return own(1, k); }, other[1]);
    cute::warpgroup_wait<1>();
    Pin(weights);
    masking.Apply(weights, row, column, entries);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if constexpr (kKeepsTops) weights[i] -= top(i);
      weights[i] = Exp2(fmaf(weights[i], masking.Log2Scale(), -offset(i)));
    }
    Pin(weights);
    cute::warpgroup_wait<0>();
    Pin(d_weights);
  }

  FB_DEVICE static void Round(const Scores& values, Rounded& a) {
#pragma unroll
    for (int k = 0; k < kTileRows; k += 16) PackWeights<T>(values + k / 2, a[k / 16]);
    Pin(a);
  }

  // Starts sums += a @ other.
  FB_DEVICE static void StartSum(Sums& sums, const Rounded& a, const Tile& other) {
#pragma unroll
    for (int k = 0; k < kTileRows; k += 16) {
      Wgmma<T, kColumns, false, true>::Multiply(a[k / 16], other.Descriptor(k, 0), sums, true);
    }
  }

  // Waits for the sums that were started, and takes all the registers that they use.
  template <class... Registers>
  FB_DEVICE static void FinishSums(Registers&... registers) {
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    (Pin(registers), ...);
  }

  // Adds what a tile of queries and d_out gives to a tile of keys and values, for a warp's strip at
  // position `key`. The Params and the item are the transposed ones.
  FB_DEVICE static void MeetQueries(Sums& d_key, Sums& d_value, const Tile (&own)[2],
                                    const Tile (&other)[2], const Queries& queries,
                                    const AttentionParams& p, const Mask& masking,
                                    const ScoreDropout& dropout, int key, int query) {
    Scores weights, d_weights;
    Weigh<true>(
        weights, d_weights, [&](int which, int k) { return own[which].Descriptor(0, k); }, other,
        masking, key, query, queries.ByColumn(0), queries.ByColumn(2));
    ScoreGradients(weights, d_weights, queries.ByColumn(1), p, kDrops, dropout, key, query, true);
    Rounded probabilities, d_scores;
    Round(weights, probabilities), Round(d_weights, d_scores), Pin(d_key), Pin(d_value);
    cute::warpgroup_arrive();
    StartSum(d_key, d_scores, other[0]), StartSum(d_value, probabilities, other[1]);
    FinishSums(d_key, d_value, probabilities, d_scores);
  }

  // A weight of zero would not remove NaN from the keys and values that the key mask hides. Each
  // warpgroup that reads them writes the same zeros, and has a named barrier.
  FB_DEVICE static void ZeroHidden(Tile (&keys)[2], const AttentionParams& p, const Mask& masking,
                                   int key, int barrier) {
    if (kMasks && p.key_mask && !masking.HasAllKeys(key)) {
      for (Tile& tile : keys) hopper_attention::ZeroHiddenKeys(masking, key, tile);
      Sync(barrier, kWarpgroup);
    }
  }

  // Writes one of a pass's results, for the strip from row `first` of an item. Staging turns it
  // into whole rows.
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
      staging.template StoreResults<T>(column, sums + column / 2);
    }
    __syncwarp();
    constexpr int kUnits = kColumns / 8;
    const int column = Lane() % kUnits * 8;
    T* const tile = to.At<T>(item.group, item.origin + item.first, item.head) + column;
#pragma unroll
    for (int i = 0; i < 16; i += 32 / kUnits) {
      const int in_strip = i + Lane() / kUnits, row = first + in_strip;
      const bool counts = kMasks ? pass.Counts(item, row) : row < item.queries;
      const uint4 unit =
          counts ? reinterpret_cast<uint4&>(staging.Unit(in_strip, column)) : uint4{};
      if (row < item.rows && column < pass.p.head_size) {
        *reinterpret_cast<uint4*>(tile + row * to.token_stride) = unit;
      }
    }
  }
};

}  // namespace fb::attention_backward
