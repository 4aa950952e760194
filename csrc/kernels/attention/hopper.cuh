// Attention for Hopper.
//
// Needs heads of 16 bits or int8, whose rows are whole units of 16 bytes.
//
// Blocks are persistent. A producer warp claims work items and streams their queries, keys and
// values with TMA, running ahead into the next item: short sequences are bound by that latency.
// Each consumer warpgroup takes 64 of an item's queries, and computes one tile's scores while the
// tensor cores sum the last tile's values.
//
// In int8, the keys after the first tile pass twice, the first time for the softmax's survey. And
// as 8-bit products cannot transpose, two more warps do that to the values.
//
//   queries ring     an item and its queries have landed / all other warps are done with both
//   keys ring        a tile of keys has landed / all consumers have its scores
//   values ring      a tile of values has landed / it is summed, or in int8 transposed
//   transposed ring  such a tile is written / all consumers have summed it
#pragma once

#include <array>

#include "kernels/attention/dropout.cuh"
#include "kernels/attention/entry_strip.cuh"
#include "kernels/attention/masking.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/device/ragged_map.cuh"

namespace fb::hopper_attention {

// Zeroes the rows of a 16-bit tile that the key mask hides, as one of a warpgroup's threads.
template <class Mask, class Tile>
FB_DEVICE void ZeroHiddenKeys(const Mask& masking, int key, Tile& tile) {
  constexpr int kThreadsPerRow = kWarpgroup / Tile::kRows;
  const int thread = threadIdx.x % kWarpgroup, row = thread / kThreadsPerRow;
  if (!masking.HasKey(key + row)) {
    for (int column = thread % kThreadsPerRow * 8; column < Tile::kColumns;
         column += 8 * kThreadsPerRow) {
      tile.Unit(row, column) = {};
    }
  }
  cutlass::arch::fence_view_async_shared();
}

// A conditional between things of different types.
template <bool kFirst, class A, class B>
FB_DEVICE auto& Pick(A& a, B& b) {
  if constexpr (kFirst) {
    return a;
  } else {
    return b;
  }
}

// A Shape has kConsumers, kKeys (a tile's), kStages (of the key and value rings), kBlocksPerSm,
// kFeatures, kDrops, kInterleaved and kColumns, to which heads are padded with zeros.
template <class Element, class TileShape>
struct Block {
  using T = Element;
  using Shape = TileShape;
  static constexpr int kConsumers = Shape::kConsumers, kRows = 64 * kConsumers;
  static constexpr int kKeys = Shape::kKeys, kStages = Shape::kStages, kColumns = Shape::kColumns;
  static constexpr bool kInteger = Byte<T>;
  static constexpr int kConsumerWarps = 4 * kConsumers, kTransposers = kInteger ? 2 : 0;
  static constexpr int kSummedStages = kInteger ? 2 : kStages;
  // The named barriers after the consumers' own. Each has one instruction that waits for it.
  static constexpr int kStartsConsumers = kConsumers, kStartsTransposers = kConsumers + 1;
  // Only whole warpgroups can hand their registers to others.
  static constexpr bool kLendsRegisters = kConsumers > 1 || kInteger;
  static constexpr int kThreads = kConsumers * kWarpgroup + (kLendsRegisters ? kWarpgroup : 32);
  template <class Item, int kTileRows>
  using Tile = SwizzledTile<sizeof(Item), kTileRows, kColumns, Shape::kInterleaved ? 32 : 128>;
  using QueryTile = Tile<T, kRows>;
  using KeyTile = Tile<T, kKeys>;
  using TransposedTile = SwizzledTile<1, kColumns, kKeys>;
  using Mask = Masking<kKeys, Shape::kFeatures>;
  static constexpr bool kStrips = Mask::kStagesBias;

  struct Arguments {
    RaggedMap<Shape::kInterleaved> query, key, value, out;
    AttentionParams p;
    int max_items;
  };

  struct Storage {
    QueryTile query[2];
    KeyTile key[kStages], value[kStages];
    Tile<Half, 16> staging[kConsumerWarps];
    std::array<TransposedTile, kInteger ? kSummedStages : 0> transposed_value;
    EntryStrip<kStrips ? kKeys : 0> strips[kConsumerWarps];
    WorkItem items[2];
    Ring<2> queries;
    Ring<kStages> keys, values;
    Ring<kSummedStages> transposed;
  };

  const Arguments& args;
  const AttentionParams& p = args.p;
  Storage& shared = SharedStorage<Storage>();
  RingPosition<2> query_at;
  RingPosition<kStages> key_at, value_at;
  RingPosition<kSummedStages> transposed_at;

  // The ring whose tiles the consumers sum. Without a survey it keeps step with the keys'.
  FB_DEVICE Ring<kSummedStages>& Summed() {
    return Pick<kInteger>(shared.transposed, shared.values);
  }
  FB_DEVICE RingPosition<kSummedStages> SummedAt() const {
    return Pick<kInteger>(transposed_at, key_at);
  }
  FB_DEVICE void Advance() { key_at.Advance(), value_at.Advance(), transposed_at.Advance(); }

  FB_DEVICE void Produce() {
    WorkFinder<kRows> finder(p, args.max_items);
    // The finder's first loads are in flight meanwhile.
    if (Elect()) {
      shared.queries.Init(1, 32 * (kConsumerWarps + kTransposers));
      shared.keys.Init(1, kConsumerWarps);
      shared.values.Init(1, kInteger ? 32 * kTransposers : kConsumerWarps);
      if (kInteger) shared.transposed.Init(32 * kTransposers, kConsumerWarps);
      cutlass::arch::fence_barrier_init();
    }
    __syncwarp();
    Arrive(kStartsConsumers, 32 * (kConsumerWarps + 1));
    if (kInteger) Arrive(kStartsTransposers, 32 * (kTransposers + 1));

    ForEachItem(finder, blockIdx.x, gridDim.x, p.work_counter, kKeys,
                [&](const WorkItem& item) { LoadItem(item); });
  }

  FB_DEVICE void LoadItem(const WorkItem& item) {
    const Mask masking(p, item);
    const bool has_keys = masking.First() < masking.End();
    shared.queries.AwaitEmpty(query_at);
    if (Elect()) {
      shared.items[query_at.stage] = item;
      uint64_t* full = shared.queries.Expect(query_at, has_keys ? sizeof(QueryTile) : 0);
      if (has_keys) {
        args.query.Load(shared.query[query_at.stage], full, item.group, item.origin + item.first,
                        item.queries, item.head);
      }
    }
    query_at.Advance();

    const int head = p.heads == p.key_heads ? item.head : item.head / (p.heads / p.key_heads);
    auto load = [&](Ring<kStages>& ring, RingPosition<kStages> at, KeyTile* tiles, const auto& map,
                    int key) {
      ring.AwaitEmpty(at);
      if (Elect()) {
        map.Load(tiles[at.stage], ring.Expect(at, sizeof(KeyTile)), item.group, item.origin + key,
                 min(masking.End() - key, kKeys), head);
      }
    };
    auto load_keys = [&](int key) { load(shared.keys, key_at, shared.key, args.key, key); };
    ForEachSurveyed(masking, load_keys);
    ForEachTile(masking, [&](int key) {
      load_keys(key);
      load(shared.values, kInteger ? value_at : key_at, shared.value, args.value, key);
    });
  }

  template <class F>
  FB_DEVICE void ForEachSurveyed(const Mask& masking, F f) {
    if constexpr (kInteger) {
#pragma unroll 1
      for (int key = masking.First(); (key = masking.Next(key)) < masking.End(); key_at.Advance())
        f(key);
    }
  }

  template <class F>
  FB_DEVICE void ForEachTile(const Mask& masking, F f) {
#pragma unroll 1
    for (int key = masking.First(); key < masking.End(); key = masking.Next(key), Advance()) f(key);
  }

  // Each transposer takes every other 16 columns.
  FB_DEVICE void Transpose(int transposer) {
    Sync(kStartsTransposers, 32 * (kTransposers + 1));
    for (;; query_at.Advance()) {
      shared.queries.AwaitFull(query_at);
      const WorkItem item = shared.items[query_at.stage];
      shared.queries.ReleaseByLane(query_at);
      if (item.rows == 0) return;
      ForEachTile(Mask(p, item), [&](int) {
        shared.values.AwaitFull(value_at);
        shared.transposed.AwaitEmpty(transposed_at);
#pragma unroll 1
        for (int column = 16 * transposer; column < kColumns; column += 16 * kTransposers) {
#pragma unroll
          for (int key = 0; key < kKeys; key += 32) {
            uint32_t own[4];
            LoadTransposedBytes(&shared.value[value_at.stage].Unit(key + Lane(), column), own);
            cute::SM90_U32x4_STSM_N::copy(
                own[0], own[1], own[2], own[3],
                shared.transposed_value[transposed_at.stage].Unit(
                    column + Lane() % 8 * 2 + Lane() / 8 % 2, key + Lane() / 16 * 16));
          }
        }
        shared.values.ReleaseByLane(value_at);
        cutlass::arch::fence_view_async_shared();
        shared.transposed.full[transposed_at.stage].arrive();
      });
    }
  }

  FB_DEVICE void Consume(int warp) {
    Sync(kStartsConsumers, 32 * (kConsumerWarps + 1));
    GroupScales<T> scales;
    for (;; query_at.Advance()) {
      shared.queries.AwaitFull(query_at);
      const WorkItem item = shared.items[query_at.stage];
      if (item.rows == 0) break;
      scales.Update(p, item.group);
      const Mask masking(p, item, scales.scores);
      Softmax<T> softmax(masking.Log2Scale(), item.keys);
      Sum<T> sums[kColumns / 2] = {};
      if (warp / 4 * 64 < item.queries && masking.First() < masking.End()) {
        Attend(item, masking, warp, softmax, sums);
      } else {
        SkipItem(masking);
      }
      if (16 * warp < item.rows) {
        float out[kColumns / 2];
        softmax.Finish(sums, out, scales.out, p, item, 16 * warp);
        auto store = [&]<class Out>(Out) { Store<Out>(item, warp, out); };
        if (Shape::kInterleaved || SizeOf(p.out.dtype) == 1) {
          VisitByte(p.out.dtype, store);
        } else if constexpr (!kInteger) {
          store(T{});
        } else if constexpr (!Shape::kInterleaved) {
          VisitHalf(p.out.dtype, store);
        }
      }
    }
    cute::tma_store_wait<0>();
  }

  FB_DEVICE void Attend(const WorkItem& item, const Mask& masking, int warp, Softmax<T>& softmax,
                        Sum<T> (&sums)[kColumns / 2]) {
    using Scores = Wgmma<T, kKeys>;
    using Sums = Wgmma<T, kColumns, false, !kInteger>;
    constexpr int kDepth = Scores::kDepth;
    Sum<T> products[kKeys / 2];
    float converted[kKeys / 2];
    auto& scores = Pick<kInteger>(converted, products);
    uint32_t weights[kKeys / kDepth][4];
    const ScoreDropout dropout(p, item);
    EntryPairs<kKeys / 2, false> pairs;
    auto& entries = Pick<kStrips>(shared.strips[warp], pairs);
    auto start_scores = [&] {
      shared.keys.AwaitFull(key_at);
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < kColumns; k += kDepth) {
        Scores::Multiply(shared.query[query_at.stage].Descriptor(warp / 4 * 64, k),
                         shared.key[key_at.stage].Descriptor(0, k), products, k > 0);
      }
      cute::warpgroup_commit_batch();
    };
    auto start_sum = [&](RingPosition<kSummedStages> tile) {
      Summed().AwaitFull(tile);
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < kKeys; k += kDepth) {
        if constexpr (kInteger) {
          Sums::Multiply(weights[k / kDepth], shared.transposed_value[tile.stage].Descriptor(0, k),
                         sums, true);
        } else {
          Sums::Multiply(weights[k / kDepth], shared.value[tile.stage].Descriptor(k, 0), sums,
                         true);
        }
      }
      cute::warpgroup_commit_batch();
    };
    auto weigh = [&](int key, bool is_first) {
      Pin(products);
      shared.keys.Release(key_at);
      masking.Apply(products, item.first + 16 * warp, key, entries);
      if constexpr (Mask::kStagesBias || Mask::kGathersBias) {
        const int next = masking.Next(key);
        if (next < masking.End()) masking.Fetch(entries, item.first + 16 * warp, next);
      }
      if (kInteger && is_first) softmax.Survey(products), softmax.template Settle<Sum<T>>();
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores[i] = ToFloat(products[i]);
      softmax.template Weigh<kInteger>(scores);
      if (Shape::kDrops && p.dropout) dropout.Apply(scores, item.first + 16 * warp, key);
    };
    auto finish_sum = [&](RingPosition<kSummedStages> tile) {
      cute::warpgroup_wait<0>();
      Pin(sums), Pin(weights);
      Summed().Release(tile);
    };
    auto prepare_sum = [&](int key) {
#pragma unroll
      for (int k = 0; k < kKeys; k += kDepth) {
        PackWeights<T>(scores + k / 2, weights[k / kDepth]);
        softmax.Count(weights[k / kDepth]);
      }
      if (!kInteger && Mask::kKeyMask && p.key_mask) {
        ZeroHiddenValues(masking, key, warp / 4);
      }
      Pin(sums), Pin(weights);
    };

    ForEachSurveyed(masking, [&](auto key) {
      start_scores();
      cute::warpgroup_wait<0>();
      Pin(products);
      shared.keys.Release(key_at);
      masking.Apply(products, item.first + 16 * warp, key);
      softmax.Survey(products);
    });
    int key = masking.First();
    masking.Fetch(entries, item.first + 16 * warp, key);
    start_scores();
    cute::warpgroup_wait<0>();
    weigh(key, true);
    prepare_sum(key);
    while ((key = masking.Next(key)) < masking.End()) {
      const auto previous = SummedAt();
      Advance();
      start_scores();
      start_sum(previous);
      cute::warpgroup_wait<1>();
      weigh(key, false);
      Pin(scores);
      // A wait that has long been met, which keeps the compiler from moving the next one above the
      // exponentials. On an H100 that gains these tiles up to 15%, and costs the others 4%.
      if (!kInteger && kKeys == 128 && kColumns == 64) shared.queries.AwaitFull(query_at);
      finish_sum(previous);
      softmax.Rescale(sums);
      prepare_sum(key);
    }
    shared.queries.ReleaseByLane(query_at);
    start_sum(SummedAt());
    finish_sum(SummedAt());
    Advance();
  }

  // A weight of zero would not remove NaN from the values that the key mask hides. Each consumer
  // writes the same zeros, so that none has to wait for another.
  FB_DEVICE void ZeroHiddenValues(const Mask& masking, int key, int consumer) {
    if (masking.HasAllKeys(key)) return;
    shared.values.AwaitFull(key_at);
    ZeroHiddenKeys(masking, key, shared.value[key_at.stage]);
    Sync(consumer, kWarpgroup);
  }

  // A consumer with no real query still keeps step with the rings.
  FB_DEVICE void SkipItem(const Mask& masking) {
    shared.queries.ReleaseByLane(query_at);
    auto pass = [](auto& ring, auto at) {
      ring.AwaitFull(at);
      __syncwarp();
      ring.Release(at);
    };
    ForEachSurveyed(masking, [&](int) { pass(shared.keys, key_at); });
    ForEachTile(masking, [&](int) { pass(shared.keys, key_at), pass(Summed(), SummedAt()); });
  }

  template <class Out>
  FB_DEVICE void Store(const WorkItem& item, int warp, float (&out)[kColumns / 2]) {
    auto& strip = reinterpret_cast<Tile<Out, 16>&>(shared.staging[warp]);
    if constexpr (Byte<Out>) {
#pragma unroll
      for (float& x : out) x = Symmetric<Out>(x);
    }
    cute::tma_store_wait<0>();
    __syncwarp();
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      strip.template StoreResults<Out>(column, out + column / 2);
    }
    cute::tma_store_fence();
    __syncwarp();
    if (Elect()) {
#pragma unroll 1
      for (int copy = 0; copy < (Byte<Out> && !kInteger ? p.copies : 1); ++copy) {
        args.out.Store(strip, item.group, item.origin + item.first + 16 * warp,
                       min(item.rows - 16 * warp, 16), copy * p.heads + item.head);
      }
    }
  }
};

template <class B>
__global__ void __launch_bounds__(B::kThreads, B::Shape::kBlocksPerSm)
    Kernel(NextKernel next, const __grid_constant__ typename B::Arguments args) {
  // What the block starts with, less the producer's, shared among the consumers.
  constexpr int kLaunchRegisters = 65536 / (B::kThreads * B::Shape::kBlocksPerSm) / 8 * 8;
  constexpr int kProducerRegisters = kLaunchRegisters > 128 ? 40 : kLaunchRegisters > 64 ? 32 : 24;
  constexpr int kConsumerRegisters =
      (kLaunchRegisters * (B::kConsumers + 1) - kProducerRegisters) / B::kConsumers / 8 * 8;
  B block{args};
  const int warp = Warp();
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(&args.query.map);
    cute::prefetch_tma_descriptor(&args.key.map);
    cute::prefetch_tma_descriptor(&args.value.map);
    cute::prefetch_tma_descriptor(&args.out.map);
  }
  next.Release();

  // Consumers touch the call's results only for items that the producer sent after its wait.
  if (warp >= B::kConsumerWarps) {
    if constexpr (B::kLendsRegisters) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == B::kConsumerWarps) block.Produce();
    if constexpr (B::kInteger) {
      const int transposer = warp - B::kConsumerWarps - 1;
      if (0 <= transposer && transposer < B::kTransposers) block.Transpose(transposer);
    }
  } else {
    if constexpr (B::kLendsRegisters) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    block.Consume(warp);
  }
}

}  // namespace fb::hopper_attention
