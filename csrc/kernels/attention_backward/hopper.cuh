// A pass of attention's gradient on Hopper.
//
// Needs 16-bit heads whose rows are multiples of 16 bytes. The only bias gradient that it computes
// is that of a bias with an entry for each score.
//
// A worker's producer warp takes items and loads their tiles with TMA, running ahead into the next.
// Each of its consumer warpgroups owns 64 of an item's rows. The pipelines, full / empty:
//
//   owned    an item, its tiles and any query statistics have arrived / they have been read
//   stream   two streamed tiles and any query statistics have arrived / they have been read
#pragma once

#include "kernels/attention_backward/biases.cuh"
#include "kernels/attention_backward/hopper_tile_ops.cuh"

namespace fb::attention_backward {

struct PassArguments {
  RaggedMap<false> maps[5];  // Of the two streamed arrays, the two owned ones, and out.
  Pass pass;
  RowValues offsets, deltas, maxima;
  int max_items;
  Assignment assignment;  // Used by the query pass, if it accumulates `biases`.
  BiasGradients biases;
  // After the short-sequence kernel: the lengths that it skipped, and whether there were any.
  LengthRange lengths;
  const int* any_long;

  FB_DEVICE bool HasNoWork() const {
    if (any_long) WaitForPreviousKernel();
    return any_long && !*any_long;
  }
};

template <class S, int kConsumerCount, bool kOwnsKeys>
struct PassWorker {
  using Arguments = PassArguments;
  using Tile = typename S::Tile;
  using Mask = typename S::Mask;
  static constexpr int kConsumers = kConsumerCount, kWorkers = kConsumers == 1 ? 3 : 1;
  static constexpr int kRows = kConsumers * kTileRows, kColumns = S::kColumns;
  static constexpr int kWarps = 4 * kConsumers, kOwnTiles = kOwnsKeys ? 2 : 3;
  // Owned tiles held in registers need no double buffering, and the widest have no room for it.
  static constexpr bool kInRegisters = !kOwnsKeys && kColumns <= 64;
  static constexpr int kOwnStages = kOwnsKeys && kColumns <= 64 ? 2 : 1;
  static constexpr int kOtherBytes = 1024 + 4 * sizeof(typename S::QueryStats);
  static constexpr int kStages =
      std::min<int>((kSm90SharedBytes / kWorkers - kOtherBytes) / sizeof(Tile) -
                        kConsumers * (kOwnStages * kOwnTiles + 1),
                    10) /
      2;

  struct Storage {
    Tile own[kOwnStages][kConsumers][kOwnTiles], streamed[kStages][2];
    typename S::Strip staging[kWarps];
    typename S::QueryStats queries[kOwnsKeys ? kStages : kConsumers];
    WorkItem items[kOwnStages];
    Pipeline<kOwnStages> owned;
    Pipeline<kStages> stream;

    FB_DEVICE void Init() {
      owned.Init(kOwnsKeys ? 1 : 33, 32 * kWarps);
      stream.Init(kOwnsKeys ? 33 : 1, kOwnsKeys ? 32 * kWarps : kWarps);
    }
  };

  const Arguments& args;
  Storage& shared;
  const Pass& pass = args.pass;
  const AttentionParams& p = pass.p;
  PipelineState<kOwnStages> own_state;
  PipelineState<kStages> state;

  // Calls `f(head_item, streamed head, masking, first streamed row)`.
  template <class F>
  FB_DEVICE void ForEachTile(const WorkItem& item, F f) {
    pass.ForEachHead(item, [&](const WorkItem& head_item, int head) {
      const Mask masking(p, head_item);
#pragma unroll 1
      for (int row = masking.First(); row < masking.End();
           row = masking.Next(row), state.Advance()) {
        f(head_item, head, masking, row);
      }
    });
  }

  FB_DEVICE void Produce(int worker, int workers) {
    WorkFinder<kRows> finder(p, args.max_items, {args.lengths.least});
    auto load = [&](WorkItem item) {
      if (kOwnsKeys && S::kMasks) pass.SkipIfHidden(item);
      LoadOwn(item);
      ForEachTile(item, [&](const WorkItem&, int head, const Mask& masking, int row) {
        LoadStreamed(item, head, row, min(masking.End() - row, kTileRows));
      });
    };
    if (!AddsToBias()) return ForEachItem(finder, worker, workers, p.work_counter, kTileRows, load);
    WaitForPreviousKernel();
    const Assignment& assignment = args.assignment;
    for (int index = assignment.Copy();; index += assignment.copies) {
      const WorkItem item =
          index < assignment.item_count ? finder.Find(assignment.Item(index)) : WorkItem{};
      load(item);
      if (item.rows == 0) return;
    }
  }

  FB_DEVICE bool AddsToBias() const {
    static_assert(kWorkers == 1 || !S::kBias, "an Assignment is a block's");
    return !kOwnsKeys && S::kBias && args.biases.per_score;
  }

  FB_DEVICE void LoadOwn(const WorkItem& item) {
    const int consumers = item.keys ? CeilDiv(item.queries, kTileRows) : 0;
    shared.owned.AwaitEmpty(own_state);
    if (Elect()) {
      shared.items[own_state.stage] = item;
      uint64_t* full = shared.owned.Expect(own_state, consumers * kOwnTiles * sizeof(Tile));
#pragma unroll 1
      for (int consumer = 0, first = 0; consumer < consumers; ++consumer, first += kTileRows) {
#pragma unroll
        for (int i = 0; i < kOwnTiles; ++i) {
          args.maps[2 + i].Load(shared.own[own_state.stage][consumer][i], full, item.group,
                                item.origin + item.first + first,
                                min(item.queries - first, kTileRows), item.head);
        }
      }
    }
    if constexpr (!kOwnsKeys) {
#pragma unroll 1
      for (int i = 0; i < kConsumers; ++i) shared.queries[i].LoadStatistics(p, item, i * kTileRows);
      cutlass::arch::cpasync_barrier_arrive_noinc(Address(shared.owned.full[0]));
    }
    own_state.Advance();
  }

  FB_DEVICE void LoadStreamed(const WorkItem& item, int head, int first, int rows) {
    const int token = item.origin + first;
    shared.stream.AwaitEmpty(state);
    if (Elect()) {
      uint64_t* full = shared.stream.Expect(state, 2 * sizeof(Tile));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        args.maps[i].Load(shared.streamed[state.stage][i], full, item.group, token, rows, head);
      }
    }
    if constexpr (kOwnsKeys) {
      shared.queries[state.stage].template Load<2 + S::kKeepsMax>(rows, 1, [&](int which) {
        return (which == 0   ? args.offsets
                : which == 1 ? args.deltas
                             : args.maxima)
            .At(item.group, token, head);
      });
      cutlass::arch::cpasync_barrier_arrive_noinc(Address(shared.stream.full[state.stage]));
    }
  }

  FB_DEVICE void Consume(int warp, int barrier) {
    for (;; own_state.Advance()) {
      shared.owned.AwaitFull(own_state);
      const WorkItem item = shared.items[own_state.stage];
      if (item.rows == 0) return;
      if constexpr (kOwnsKeys) {
        RunKeys(item, warp);
      } else {
        RunQueries(item, warp, barrier);
      }
    }
  }

  // A consumer with no valid row must still wait for and release every pipeline stage.
  FB_DEVICE static bool HasRows(const WorkItem& item, int warp) {
    return kConsumers == 1 || warp / 4 * kTileRows < item.queries;
  }

  FB_DEVICE void RunQueries(const WorkItem& item, int warp, int barrier) {
    using T = typename S::T;
    Tile(&tiles)[kOwnTiles] = shared.own[0][warp / 4];
    uint32_t kept[2][kColumns / 16][4];
    float offsets[2], maxima[2], deltas[2] = {};
#pragma unroll
    for (int k = 0; k < kColumns; k += 16) {
      auto load = [&](int i) { return tiles[i].template LoadFragment<T>(k, warp % 4 * 16); };
      const Vector<T, 8> d_out = load(1), out = load(2), query = kInRegisters ? load(0) : out;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        kept[0][k / 16][i / 2] = query.items[i / 2], kept[1][k / 16][i / 2] = d_out.items[i / 2];
        deltas[RowHalf(i)] += d_out[i] * out[i];
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * warp + StripRow(half), token = item.origin + item.first + row;
      offsets[half] = shared.queries[warp / 4].OffsetFromStatistics(row % kTileRows);
      if (S::kKeepsMax) maxima[half] = shared.queries[warp / 4].values[0][row % kTileRows];
      deltas[half] = LaneSum<4>(deltas[half]);
      if (offsets[half] == INFINITY) deltas[half] = 0;
      if (Lane() % 4 == 0 && row < item.queries) {
        *args.offsets.At(item.group, token, item.head) = offsets[half];
        *args.deltas.At(item.group, token, item.head) = deltas[half];
        if (S::kKeepsMax) *args.maxima.At(item.group, token, item.head) = maxima[half];
      }
    }
    if (kInRegisters) shared.owned.ReleaseByLane(own_state);
    auto own = [&](int which, int k) {
      if constexpr (kInRegisters) {
        return kept[which][k / 16];
      } else {
        return tiles[which].Descriptor(0, k);
      }
    };

    typename S::Sums d_query = {};
    const int query = item.first + 16 * warp;
    const ScoreDropout dropout(p, item);
    ForEachTile(item, [&](const WorkItem&, int, const Mask& masking, int key) {
      shared.stream.AwaitFull(state);
      if (HasRows(item, warp)) {
        Tile(&keys)[2] = shared.streamed[state.stage];
        S::ZeroHidden(keys, p, masking, key, barrier);
        typename S::Scores weights, d_weights;
        S::template RecomputeSoftmax<false>(
            weights, d_weights, own, keys, masking, query, key,
            [&](int i) { return offsets[RowHalf(i)]; }, [&](int i) { return maxima[RowHalf(i)]; });
        ScoreGradients(
            weights, d_weights, [&](int i) { return deltas[RowHalf(i)]; }, p, S::kDrops, dropout,
            query, key, false);
        if (AddsToBias()) {
          args.biases.AddScores(d_weights, item, args.assignment.Copy(), 16 * warp, key);
        }
        typename S::Rounded d_scores;
        S::Round(d_weights, d_scores), FenceOperands(d_query);
        cute::warpgroup_arrive();
        S::StartSum(d_query, d_scores, keys[0]);
        S::FinishSums(d_query, d_scores);
      }
      __syncwarp();
      shared.stream.Release(state);
    });
    if (!kInRegisters) shared.owned.ReleaseByLane(own_state);
    S::Store(pass, 0, d_query, item, 16 * warp, shared.staging[warp]);
  }

  FB_DEVICE void RunKeys(const WorkItem& item, int warp) {
    typename S::Sums d_key = {}, d_value = {};
    ForEachTile(item, [&](const WorkItem& head_item, int, const Mask& masking, int query) {
      shared.stream.AwaitFull(state);
      if (HasRows(item, warp)) {
        S::AccumulateDkDv(d_key, d_value, shared.own[own_state.stage][warp / 4],
                          shared.streamed[state.stage], shared.queries[state.stage], p, masking,
                          {p, head_item}, item.first + 16 * warp, query);
      }
      shared.stream.ReleaseByLane(state);
    });
    shared.owned.ReleaseByLane(own_state);
    S::Store(pass, 0, d_key, item, 16 * warp, shared.staging[warp]);
    S::Store(pass, 1, d_value, item, 16 * warp, shared.staging[warp]);
  }
};

}  // namespace fb::attention_backward
