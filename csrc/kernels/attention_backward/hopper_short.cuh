// Both passes of attention's gradient at once, for sequences of up to 128 tokens on Hopper.
//
// It has the requirements of hopper.cuh, and K must have as many tokens and heads as Q.
//
// Such sequences are memory-bound, so this reads each input once. An item is a whole sequence for
// one head, in one or two pipeline slots of 64 rows. Since it holds all of a query's keys, delta is
// computed as the row sum of P * dP, and out is never read. The pipeline, full / empty:
//
//   slots   four tiles, their statistics and the item have arrived / they have been read
#pragma once

#include "kernels/attention_backward/hopper_tile_ops.cuh"

namespace fb::attention_backward {

constexpr int kShortLength = 2 * kTileRows;

struct ShortArguments {
  RaggedMap<false> maps[4];  // Of the queries, d_out, the keys and the values.
  Pass queries, keys;
  int max_items;
  int* any_long;  // Optional: receives whether any sequence is too long.

  FB_DEVICE bool HasNoWork() const { return false; }
};

template <class S>
struct ShortWorker {
  using Arguments = ShortArguments;
  using Tile = typename S::Tile;
  using Mask = typename S::Mask;
  static constexpr int kWorkers = 3, kConsumers = 1, kSlots = S::kColumns == 32 ? 4 : 2;
  static constexpr int kRows = kShortLength;
  using State = PipelineState<kSlots>;

  struct Storage {
    Tile queries[kSlots][2], keys[kSlots][2];
    typename S::Strip staging[4];
    typename S::QueryStats values[kSlots];
    WorkItem items[kSlots];
    Pipeline<kSlots> slots;

    FB_DEVICE void Init() { slots.Init(33, kWarpgroup); }
  };

  const Arguments& args;
  Storage& shared;
  const AttentionParams& p = args.queries.p;
  State state;

  FB_DEVICE static int Slots(const WorkItem& item) {
    return 1 + (max(item.queries, item.keys) > kTileRows);
  }

  // Calls `f(map, which of a slot's tiles, its rows)`.
  template <class F>
  FB_DEVICE void ForEachMap(const WorkItem& item, int first, F f) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      f(args.maps[i], i, min(max((i < 2 ? item.queries : item.keys) - first, 0), kTileRows));
    }
  }

  FB_DEVICE void Produce(int worker, int workers) {
    WorkFinder<kRows> finder(p, args.max_items, {0, kShortLength});
    ForEachItem(finder, worker, workers, p.work_counter, kShortLength, [&](WorkItem item) {
      if (item.keys == 0) item.queries = 0;
      const int end = Slots(item) * kTileRows;
#pragma unroll 1
      for (int first = 0; first < end; first += kTileRows, state.Advance()) {
        shared.slots.AwaitEmpty(state);
        if (Elect()) {
          shared.items[state.stage] = item;
          uint64_t* full = shared.slots.Expect(state, item.keys ? 4 * sizeof(Tile) : 0);
          ForEachMap(item, first, [&](const auto& map, int i, int rows) {
            Tile& tile = (i < 2 ? shared.queries : shared.keys)[state.stage][i % 2];
            if (item.keys) map.Load(tile, full, item.group, item.origin + first, rows, item.head);
          });
        }
        shared.values[state.stage].LoadStatistics(p, item, first);
        cutlass::arch::cpasync_barrier_arrive_noinc(Address(shared.slots.full[state.stage]));
      }
    });
    if (!args.any_long || worker > 0) return;
    if (const bool any_long = finder.SkipsAny(); Lane() == 0) *args.any_long = any_long;
  }

  FB_DEVICE int Slot(int first) const { return (state.stage + first / kTileRows) % kSlots; }

  FB_DEVICE void Consume(int warp, int barrier) {
    while (true) {
      shared.slots.AwaitFull(state);
      const WorkItem item = shared.items[state.stage];
      if (item.rows == 0) return;
      State second = state;
      if (Slots(item) == 2) second.Advance(), shared.slots.AwaitFull(second);
      for (int key = 0; key < item.keys; key += kTileRows) {
        S::ZeroHidden(shared.keys[Slot(key)], p, Mask(p, item), key, barrier);
      }

#pragma unroll 1
      for (int first = 0; first < item.rows; first += kTileRows) RunQueries(item, first, warp);
      Sync(barrier, kWarpgroup);  // All offsets and deltas are written.
      WorkItem transposed = item;
      transposed.queries = item.keys, transposed.keys = item.queries;
#pragma unroll 1
      for (int first = 0; first < item.rows; first += kTileRows) {
        typename S::Sums d_key = {}, d_value = {};
        if (first < item.keys) RunKeys(transposed, first, warp, d_key, d_value);
        if (first + kTileRows >= item.rows) {
          shared.slots.ReleaseByLane(state);
          if (Slots(item) == 2) shared.slots.ReleaseByLane(second);
        }
        S::Store(args.keys, 0, d_key, transposed, first + 16 * warp, shared.staging[warp]);
        S::Store(args.keys, 1, d_value, transposed, first + 16 * warp, shared.staging[warp]);
      }
      state = second;
      state.Advance();
    }
  }

  FB_DEVICE void RunQueries(const WorkItem& item, int first, int warp) {
    typename S::Sums d_query;
    if (first >= item.queries) {
      for (float& x : d_query) x = 0;
    } else if (item.keys <= kTileRows) {
      ComputeDq<1>(item, first, warp, d_query);
    } else {
      ComputeDq<2>(item, first, warp, d_query);
    }
    S::Store(args.queries, 0, d_query, item, first + 16 * warp, shared.staging[warp]);
  }

  // Gives the gradient of a tile of queries, and turns their statistics into offsets and deltas.
  template <int kKeyTiles>
  FB_DEVICE void ComputeDq(const WorkItem& item, int first, int warp, typename S::Sums& d_query) {
    typename S::QueryStats& values = shared.values[Slot(first)];
    const Mask masking(p, item);
    const int row = 16 * warp;
    const float offsets[2] = {values.OffsetFromStatistics(row + StripRow(0)),
                              values.OffsetFromStatistics(row + StripRow(1))};
    auto own = [&](int which, int k) {
      return shared.queries[Slot(first)][which].Descriptor(0, k);
    };
    typename S::Scores weights[kKeyTiles], d_weights[kKeyTiles];
    float deltas[2] = {};
#pragma unroll
    for (int tile = 0, key = 0; tile < kKeyTiles; ++tile, key += kTileRows) {
      S::template RecomputeSoftmax<false>(weights[tile], d_weights[tile], own,
                                          shared.keys[Slot(key)], masking, first + row, key,
                                          [&](int i) { return offsets[RowHalf(i)]; });
      if (S::kDrops) ScoreDropout(p, item).Apply(d_weights[tile], first + row, key);
#pragma unroll
      for (int i = 0; i < S::kValues; ++i) {
        if (S::kDrops) d_weights[tile][i] *= p.dropout.scale;
        deltas[RowHalf(i)] += weights[tile][i] * d_weights[tile][i];
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) deltas[half] = LaneSum<4>(deltas[half]);
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (Lane() % 4) break;
      values.values[0][row + StripRow(half)] = offsets[half];
      values.values[1][row + StripRow(half)] = deltas[half];
    }
    typename S::Rounded d_scores[kKeyTiles];
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      ScoreGradients(weights[tile], d_weights[tile], [&](int i) { return deltas[RowHalf(i)]; });
      S::Round(d_weights[tile], d_scores[tile]);
    }
    for (float& x : d_query) x = 0;
    FenceOperands(d_query);
    cute::warpgroup_arrive();
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      S::StartSum(d_query, d_scores[tile], shared.keys[Slot(tile * kTileRows)][0]);
    }
    S::FinishSums(d_query, d_scores);
  }

  FB_DEVICE void RunKeys(const WorkItem& transposed, int first, int warp, typename S::Sums& d_key,
                         typename S::Sums& d_value) {
    const Mask masking(args.keys.p, transposed);
#pragma unroll 1
    for (int query = 0; query < transposed.keys; query += kTileRows) {
      S::AccumulateDkDv(d_key, d_value, shared.keys[Slot(first)], shared.queries[Slot(query)],
                        shared.values[Slot(query)], args.keys.p, masking, {p, transposed},
                        first + 16 * warp, query);
    }
  }
};

}  // namespace fb::attention_backward
