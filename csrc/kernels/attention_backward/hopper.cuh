// The gradients of attention for Hopper.
//
// Needs heads of 16 bits, whose rows are whole units of 16 bytes, and no bias or mask for each
// score.
//
// A persistent block is three teams that share nothing, since only a whole block can move registers
// from producers to consumers. A team's producer warp claims items of 64 rows and streams their
// tiles with TMA, running ahead into the next item. Its consumer warpgroup does all products, each
// with its own rows as A: so dS never leaves the registers. One team's exponentials overlap with
// the others' products.
//
//   owned ring     an item, its tiles and their rows' statistics have landed / they are read
//   streamed ring  two tiles and their rows' statistics have landed / they are read
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "kernels/attention/hopper.cuh"
#include "kernels/attention_backward/pass.cuh"

namespace fb::attention_backward {

constexpr int kTeams = 3, kTileRows = 64, kHopperThreads = (kTeams + 1) * kWarpgroup;

struct HopperArguments {
  RaggedMap<false> own[3], streamed[2];  // The queries' pass also owns out.
  Pass pass;
  // A probability is 2^(scale * log2(e) * product - offset).
  RowValues offsets, deltas;
  int max_items;
};

// Heads are padded with zeros to kColumns.
template <class T, int kColumns, Features kFeatures, bool kDrops, bool kOwnsKeys>
struct Team {
  // The queries' pass keeps its tiles in registers, and so needs no second buffer for them.
  static constexpr int kOwnStages = kOwnsKeys ? 2 : 1, kOwnTiles = kOwnsKeys ? 2 : 3;
  static constexpr int kStages = kColumns == 32 ? 4 : 2, kValues = kTileRows / 2;
  using Tile = SwizzledTile<2, kTileRows, kColumns>;
  using Mask = Masking<kTileRows, kFeatures>;
  using Scores = Wgmma<T, kTileRows>;
  using Sums = Wgmma<T, kColumns, false, true>;
  using Fragments = uint32_t[kTileRows / 16][4];

  struct Storage {
    Tile own[kOwnStages][kOwnTiles], streamed[kStages][2];
    SwizzledTile<2, 16, kColumns> staging[4];
    // Two for each query: its statistics, or in the keys' pass its offset and delta.
    float rows[kOwnsKeys ? kStages : 1][2][kTileRows];
    WorkItem items[kOwnStages];
    Ring<kOwnStages> owned;
    Ring<kStages> stream;

    FB_DEVICE void Init() {
      owned.Init(kOwnsKeys ? 1 : 33, kWarpgroup);
      stream.Init(kOwnsKeys ? 33 : 1, kOwnsKeys ? kWarpgroup : 4);
      cutlass::arch::fence_barrier_init();
    }
  };

  const HopperArguments& args;
  const int team;
  const Pass& pass = args.pass;
  const AttentionParams& p = pass.p;
  Storage& shared = SharedStorage<Storage[kTeams]>()[team];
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

  // Starts to copy the values `source(which)[stride * row]`, which then complete on `barrier`.
  template <class Source>
  FB_DEVICE static void LoadRows(float (&to)[2][kTileRows], int rows, int64_t stride,
                                 Barrier& barrier, Source source) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2 * 32 + Lane();
      cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<float>::copy(
          source(i / 2)[row < rows ? stride * row : 0], to[i / 2][row], row < rows);
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(Address(barrier));
  }

  FB_DEVICE void Produce() {
    WorkFinder<kTileRows> finder(p, args.max_items);
    auto load = [&](WorkItem item) {
      if (kOwnsKeys && kFeatures != Features::kPlain) pass.SkipIfHidden(item);
      const int token = item.origin + item.first;
      shared.owned.AwaitEmpty(own_at);
      if (Elect()) {
        shared.items[own_at.stage] = item;
        uint64_t* full = shared.owned.Expect(own_at, item.keys ? sizeof(shared.own[0]) : 0);
#pragma unroll
        for (int i = 0; i < kOwnTiles && item.keys; ++i) {
          args.own[i].Load(shared.own[own_at.stage][i], full, item.group, token, item.queries,
                           item.head);
        }
      }
      if constexpr (!kOwnsKeys) {
        const float* const statistics =
            p.statistics.Group<float>(item.group) + 2 * (int64_t{token} * p.heads + item.head);
        LoadRows(shared.rows[0], item.queries, 2 * p.heads, shared.owned.full[0],
                 [&](int which) { return statistics + which; });
      }
      own_at.Advance();

      ForEachTile(item, [&](const WorkItem&, int head, const Mask& masking, int row) {
        const int rows = min(masking.End() - row, kTileRows);
        shared.stream.AwaitEmpty(at);
        if (Elect()) {
          uint64_t* full = shared.stream.Expect(at, sizeof(shared.streamed[0]));
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            args.streamed[i].Load(shared.streamed[at.stage][i], full, item.group, item.origin + row,
                                  rows, head);
          }
        }
        if constexpr (kOwnsKeys) {
          LoadRows(shared.rows[at.stage], rows, 1, shared.stream.full[at.stage], [&](int which) {
            return (which ? args.deltas : args.offsets).At(item.group, item.origin + row, head);
          });
        }
      });
    };
    ForEachItem(finder, team * gridDim.x + blockIdx.x, kTeams * gridDim.x, p.work_counter,
                kTileRows, load);
    cute::cp_async_wait<0>();
  }

  FB_DEVICE void Consume(int warp) {
    for (;; own_at.Advance()) {
      shared.owned.AwaitFull(own_at);
      const WorkItem item = shared.items[own_at.stage];
      if (item.rows == 0) return;
      if constexpr (kOwnsKeys) {
        MeetQueries(item, warp);
      } else {
        MeetKeys(item, warp);
      }
    }
  }

  // Leaves the probabilities in `weights` and dS in `d_weights`. `own(which, k)` is an operand A.
  template <class Own, class Offset, class Delta>
  FB_DEVICE void Differentiate(float (&weights)[kValues], float (&d_weights)[kValues],
                               const WorkItem& meeting, const Mask& masking, int row, int column,
                               Own own, Offset offset, Delta delta) {
    auto multiply = [&](int which, float (&products)[kValues]) {
#pragma unroll
      for (int k = 0; k < kColumns; k += 16) {
        Scores::Multiply(own(which, k), shared.streamed[at.stage][which].Descriptor(0, k), products,
                         k > 0);
      }
      cute::warpgroup_commit_batch();
    };
    cute::warpgroup_arrive();
    multiply(0, weights), multiply(1, d_weights);
    const ScoreDropout dropout(p, meeting);
    cute::warpgroup_wait<1>();
    Pin(weights);
    masking.Apply(weights, row, column);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      weights[i] = Exp2(fmaf(weights[i], masking.Log2Scale(), -offset(i)));
    }
    Pin(weights);
    cute::warpgroup_wait<0>();
    Pin(d_weights);
    __builtin_assume(!kDrops || bool(p.dropout));
    ScoreGradients<kDrops>(weights, d_weights, delta, p, dropout, row, column, kOwnsKeys);
  }

  FB_DEVICE static void Round(const float (&values)[kValues], Fragments& a) {
#pragma unroll
    for (int k = 0; k < kTileRows; k += 16) PackWeights<T>(values + k / 2, a[k / 16]);
    Pin(a);
  }

  // Starts sums += a @ one of the streamed tiles.
  FB_DEVICE void Sum(const Fragments& a, int which, float (&sums)[kColumns / 2]) {
#pragma unroll
    for (int k = 0; k < kTileRows; k += 16) {
      Sums::Multiply(a[k / 16], shared.streamed[at.stage][which].Descriptor(k, 0), sums, true);
    }
  }

  FB_DEVICE void MeetKeys(const WorkItem& item, int warp) {
    uint32_t own[2][kColumns / 16][4];
    float offsets[2], deltas[2] = {};
#pragma unroll
    for (int k = 0; k < kColumns; k += 16) {
      auto load = [&](int i) { return shared.own[0][i].template LoadResults<T>(k, 16 * warp); };
      const Vector<T, 8> query = load(0), d_out = load(1), out = load(2);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        own[0][k / 16][i / 2] = query.items[i / 2], own[1][k / 16][i / 2] = d_out.items[i / 2];
        deltas[RowHalf(i)] += d_out[i] * out[i];
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 16 * warp + StripRow(half), token = item.origin + item.first + row;
      offsets[half] = fmaf(shared.rows[0][0][row], kLog2E, shared.rows[0][1][row]);
      deltas[half] = LaneSum<4>(deltas[half]);
      if (offsets[half] == INFINITY) deltas[half] = 0;
      if (Lane() % 4 == 0 && row < item.queries) {
        *args.offsets.At(item.group, token, item.head) = offsets[half];
        *args.deltas.At(item.group, token, item.head) = deltas[half];
      }
    }
    shared.owned.ReleaseByLane(own_at);

    float d_query[kColumns / 2] = {};
    ForEachTile(item, [&](const WorkItem& meeting, int, const Mask& masking, int key) {
      shared.stream.AwaitFull(at);
      if (kFeatures != Features::kPlain && p.key_mask && !masking.HasAllKeys(key)) {
        for (Tile& tile : shared.streamed[at.stage])
          hopper_attention::ZeroHiddenKeys(masking, key, tile);
        Sync(team, kWarpgroup);
      }
      float weights[kValues], d_weights[kValues];
      Differentiate(
          weights, d_weights, meeting, masking, item.first + 16 * warp, key,
          [&](int which, int k) { return own[which][k / 16]; },
          [&](int i) { return offsets[RowHalf(i)]; }, [&](int i) { return deltas[RowHalf(i)]; });
      Fragments d_scores;
      Round(d_weights, d_scores), Pin(d_query);
      cute::warpgroup_arrive();
      Sum(d_scores, 0, d_query);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      Pin(d_query), Pin(d_scores);
      shared.stream.Release(at);
    });
    Store(item, warp, pass.results[0], d_query, p.scale);
  }

  FB_DEVICE void MeetQueries(const WorkItem& item, int warp) {
    float d_key[kColumns / 2] = {}, d_value[kColumns / 2] = {};
    ForEachTile(item, [&](const WorkItem& meeting, int, const Mask& masking, int query) {
      shared.stream.AwaitFull(at);
      auto of_column = [&](int which) {
        return [&, which](int i) {
          const auto& pair = shared.rows[at.stage][which][StripColumn(i & ~3)];
          const float2 both = reinterpret_cast<const float2&>(pair);
          return i % 2 ? both.y : both.x;
        };
      };
      float weights[kValues], d_weights[kValues];
      Differentiate(
          weights, d_weights, meeting, masking, item.first + 16 * warp, query,
          [&](int which, int k) { return shared.own[own_at.stage][which].Descriptor(0, k); },
          of_column(0), of_column(1));
      Fragments probabilities, d_scores;
      Round(weights, probabilities), Round(d_weights, d_scores), Pin(d_key), Pin(d_value);
      cute::warpgroup_arrive();
      Sum(d_scores, 0, d_key), Sum(probabilities, 1, d_value);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      Pin(d_key), Pin(d_value), Pin(probabilities), Pin(d_scores);
      shared.stream.ReleaseByLane(at);
    });
    shared.owned.ReleaseByLane(own_at);
    Store(item, warp, pass.results[0], d_key, p.scale);
    Store(item, warp, pass.results[1], d_value, p.dropout.scale);
  }

  // Staging turns a warp's strip into whole rows.
  FB_DEVICE void Store(const WorkItem& item, int warp, const Heads& to, float (&sums)[kColumns / 2],
                       float scale) {
    if (!to || 16 * warp >= item.rows) return;
    auto& strip = shared.staging[warp];
#pragma unroll
    for (float& x : sums) x *= scale;
    __syncwarp();
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      strip.template StoreResults<T>(column, sums + column / 2);
    }
    __syncwarp();
    constexpr int kUnits = kColumns / 8;
    const int column = Lane() % kUnits * 8;
    T* const tile = to.At<T>(item.group, item.origin + item.first, item.head) + column;
#pragma unroll
    for (int i = 0; i < 16; i += 32 / kUnits) {
      const int in_strip = i + Lane() / kUnits, row = 16 * warp + in_strip;
      const bool counts =
          kFeatures == Features::kPlain ? row < item.queries : pass.Counts(item, row);
      const uint4 unit = counts ? reinterpret_cast<uint4&>(strip.Unit(in_strip, column)) : uint4{};
      if (row < item.rows && column < p.head_size) {
        *reinterpret_cast<uint4*>(tile + row * to.token_stride) = unit;
      }
    }
  }
};

template <class Team>
__global__ void __launch_bounds__(kHopperThreads, 1)
    HopperKernel(const __grid_constant__ HopperArguments args) {
  const int warp = Warp();
  if (threadIdx.x < kTeams) {
    SharedStorage<typename Team::Storage[kTeams]>()[threadIdx.x].Init();
  } else if (threadIdx.x == 32) {
    for (int i = 0; i < Team::kOwnTiles; ++i) cute::prefetch_tma_descriptor(&args.own[i].map);
    for (const auto& streamed : args.streamed) cute::prefetch_tma_descriptor(&streamed.map);
  }
  ReleaseNextKernel();
  __syncthreads();

  // Consumers touch global memory only for items that a producer sent after its wait.
  if (warp >= 4 * kTeams) {
    cutlass::arch::warpgroup_reg_dealloc<32>();
    if (warp % 4 < kTeams) Team{args, warp % 4}.Produce();
  } else {
    cutlass::arch::warpgroup_reg_alloc<160>();
    Team{args, warp / 4}.Consume(warp % 4);
  }
}

}  // namespace fb::attention_backward
