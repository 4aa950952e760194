// A pass of attention's gradient on Hopper.
//
// Needs heads of 16 bits, whose rows are whole units of 16 bytes. Of the biases' gradients, it
// gives only that of one with an entry for each score.
//
// A team's producer warp claims items and streams their tiles with TMA, running ahead into the next
// item. Each of its consumer warpgroups owns 64 of an item's rows.
//
//   owned ring     an item, its tiles and their queries' values have landed / they are read
//   stream ring    two tiles and their queries' values have landed / they are read
#pragma once

#include "kernels/attention_backward/biases.cuh"
#include "kernels/attention_backward/hopper_steps.cuh"

namespace fb::attention_backward {

struct PassArguments {
  RaggedMap<false> maps[5];  // Of the two streamed arrays, the two owned ones, and out.
  Pass pass;
  RowValues offsets, deltas, tops;
  int max_items;
  Assignment assignment;  // Of the queries' pass, if it has `biases` to add to.
  BiasGradients biases;
  // After the kernel for short sequences: those that it leaves, and whether there are any.
  Lengths lengths;
  const int* any_left;

  FB_DEVICE bool IsNeedless() const {
    if (any_left) WaitForPreviousKernel();
    return any_left && !*any_left;
  }
};

template <class S, int kConsumerCount, bool kOwnsKeys>
struct PassTeam {
  using Arguments = PassArguments;
  using Tile = typename S::Tile;
  using Mask = typename S::Mask;
  static constexpr int kConsumers = kConsumerCount, kTeams = kConsumers == 1 ? 3 : 1;
  static constexpr int kRows = kConsumers * kTileRows, kColumns = S::kColumns;
  static constexpr int kWarps = 4 * kConsumers, kOwnTiles = kOwnsKeys ? 2 : 3;
  // Owned tiles that are kept in registers need no second buffer, and the widest have no room for
  // it.
  static constexpr bool kInRegisters = !kOwnsKeys && kColumns <= 64;
  static constexpr int kOwnStages = kOwnsKeys && kColumns <= 64 ? 2 : 1;
  static constexpr int kOtherBytes = 1024 + 4 * sizeof(typename S::Queries);
  static constexpr int kStages =
      std::min<int>((kSm90SharedBytes / kTeams - kOtherBytes) / sizeof(Tile) -
                        kConsumers * (kOwnStages * kOwnTiles + 1),
                    10) /
      2;

  struct Storage {
    Tile own[kOwnStages][kConsumers][kOwnTiles], streamed[kStages][2];
    typename S::Strip staging[kWarps];
    typename S::Queries queries[kOwnsKeys ? kStages : kConsumers];
    WorkItem items[kOwnStages];
    Ring<kOwnStages> owned;
    Ring<kStages> stream;

    FB_DEVICE void Init() {
      owned.Init(kOwnsKeys ? 1 : 33, 32 * kWarps);
      stream.Init(kOwnsKeys ? 33 : 1, kOwnsKeys ? 32 * kWarps : kWarps);
    }
  };

  const Arguments& args;
  Storage& shared;
  const Pass& pass = args.pass;
  const AttentionParams& p = pass.p;
  RingPosition<kOwnStages> own_at;
  RingPosition<kStages> at;

  // Calls `f(meeting, streamed head, masking, first streamed row)`.
  template <class F>
  FB_DEVICE void ForEachTile(const WorkItem& item, F f) {
    pass.ForEachHead(item, [&](const WorkItem& meeting, int head) {
      const Mask masking(p, meeting);
#pragma unroll 1
      for (int row = masking.First(); row < masking.End(); row = masking.Next(row), at.Advance()) {
        f(meeting, head, masking, row);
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
    for (int turn = assignment.Copy();; turn += assignment.copies) {
      const WorkItem item =
          turn < assignment.turns ? finder.Find(assignment.Item(turn)) : WorkItem{};
      load(item);
      if (item.rows == 0) return;
    }
  }

  FB_DEVICE bool AddsToBias() const {
    static_assert(kTeams == 1 || !S::kBias, "an Assignment is a block's");
    return !kOwnsKeys && S::kBias && args.biases.per_score;
  }

  FB_DEVICE void LoadOwn(const WorkItem& item) {
    const int consumers = item.keys ? CeilDiv(item.queries, kTileRows) : 0;
    shared.owned.AwaitEmpty(own_at);
    if (Elect()) {
      shared.items[own_at.stage] = item;
      uint64_t* full = shared.owned.Expect(own_at, consumers * kOwnTiles * sizeof(Tile));
#pragma unroll 1
      for (int consumer = 0, first = 0; consumer < consumers; ++consumer, first += kTileRows) {
#pragma unroll
        for (int i = 0; i < kOwnTiles; ++i) {
          args.maps[2 + i].Load(shared.own[own_at.stage][consumer][i], full, item.group,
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
    own_at.Advance();
  }

  FB_DEVICE void LoadStreamed(const WorkItem& item, int head, int first, int rows) {
    const int token = item.origin + first;
    shared.stream.AwaitEmpty(at);
    if (Elect()) {
      uint64_t* full = shared.stream.Expect(at, 2 * sizeof(Tile));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        args.maps[i].Load(shared.streamed[at.stage][i], full, item.group, token, rows, head);
      }
    }
    if constexpr (kOwnsKeys) {
      shared.queries[at.stage].template Load<2 + S::kKeepsTops>(rows, 1, [&](int which) {
        return (which == 0   ? args.offsets
                : which == 1 ? args.deltas
                             : args.tops)
            .At(item.group, token, head);
      });
      cutlass::arch::cpasync_barrier_arrive_noinc(Address(shared.stream.full[at.stage]));
    }
  }

  FB_DEVICE void Consume(int warp, int barrier) {
    for (;; own_at.Advance()) {
      shared.owned.AwaitFull(own_at);
      const WorkItem item = shared.items[own_at.stage];
      if (item.rows == 0) return;
      if constexpr (kOwnsKeys) {
        OwnKeys(item, warp);
      } else {
        OwnQueries(item, warp, barrier);
      }
    }
  }

  // A consumer with no real row still keeps step with the rings.
  FB_DEVICE static bool HasRows(const WorkItem& item, int warp) {
    return kConsumers == 1 || warp / 4 * kTileRows < item.queries;
  }

  FB_DEVICE void OwnQueries(const WorkItem& item, int warp, int barrier) {
    using T = typename S::T;
    Tile(&tiles)[kOwnTiles] = shared.own[0][warp / 4];
    uint32_t kept[2][kColumns / 16][4];
    float offsets[2], tops[2], deltas[2] = {};
#pragma unroll
    for (int k = 0; k < kColumns; k += 16) {
      auto load = [&](int i) { return tiles[i].template LoadResults<T>(k, warp % 4 * 16); };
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
      if (S::kKeepsTops) tops[half] = shared.queries[warp / 4].values[0][row % kTileRows];
      deltas[half] = LaneSum<4>(deltas[half]);
      if (offsets[half] == INFINITY) deltas[half] = 0;
      if (Lane() % 4 == 0 && row < item.queries) {
        *args.offsets.At(item.group, token, item.head) = offsets[half];
        *args.deltas.At(item.group, token, item.head) = deltas[half];
        if (S::kKeepsTops) *args.tops.At(item.group, token, item.head) = tops[half];
      }
    }
    if (kInRegisters) shared.owned.ReleaseByLane(own_at);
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
      shared.stream.AwaitFull(at);
      if (HasRows(item, warp)) {
        Tile(&keys)[2] = shared.streamed[at.stage];
        S::ZeroHidden(keys, p, masking, key, barrier);
        typename S::Scores weights, d_weights;
        S::template Weigh<false>(
            weights, d_weights, own, keys, masking, query, key,
            [&](int i) { return offsets[RowHalf(i)]; }, [&](int i) { return tops[RowHalf(i)]; });
        ScoreGradients(
            weights, d_weights, [&](int i) { return deltas[RowHalf(i)]; }, p, S::kDrops, dropout,
            query, key, false);
        if (AddsToBias()) {
          args.biases.AddScores(d_weights, item, args.assignment.Copy(), 16 * warp, key);
        }
        typename S::Rounded d_scores;
        S::Round(d_weights, d_scores), Pin(d_query);
        cute::warpgroup_arrive();
        S::StartSum(d_query, d_scores, keys[0]);
        S::FinishSums(d_query, d_scores);
      }
      __syncwarp();
      shared.stream.Release(at);
    });
    if (!kInRegisters) shared.owned.ReleaseByLane(own_at);
    S::Store(pass, 0, d_query, item, 16 * warp, shared.staging[warp]);
  }

  FB_DEVICE void OwnKeys(const WorkItem& item, int warp) {
    typename S::Sums d_key = {}, d_value = {};
    ForEachTile(item, [&](const WorkItem& meeting, int, const Mask& masking, int query) {
      shared.stream.AwaitFull(at);
      if (HasRows(item, warp)) {
        S::MeetQueries(d_key, d_value, shared.own[own_at.stage][warp / 4],
                       shared.streamed[at.stage], shared.queries[at.stage], p, masking,
                       {p, meeting}, item.first + 16 * warp, query);
      }
      shared.stream.ReleaseByLane(at);
    });
    shared.owned.ReleaseByLane(own_at);
    S::Store(pass, 0, d_key, item, 16 * warp, shared.staging[warp]);
    S::Store(pass, 1, d_value, item, 16 * warp, shared.staging[warp]);
  }
};

}  // namespace fb::attention_backward
