// Attention for Hopper.
//
// Needs 16-bit heads whose size is a multiple of 8 and whose rows start on 16 bytes.
//
// Blocks are persistent. A producer warp claims work items and streams their queries, keys and
// values with TMA, running ahead into the next item: short sequences are bound by that latency.
// Each consumer warpgroup takes 64 of an item's queries, and computes one tile's scores while the
// tensor cores sum the last tile's values.
//
//   queries ring  an item and its queries have landed / all consumers have their last scores
//   keys ring     a tile of keys has landed / all consumers have its scores
//   values ring   a tile of values has landed / all consumers have summed it
#pragma once

#include "kernels/attention/masking.cuh"
#include "kernels/attention/ragged_map.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/common/hopper.cuh"

namespace fb::hopper_attention {

// A Shape has kConsumers, kKeys (a tile's), kStages (of the key and value rings), kBlocksPerSm,
// kFeatures and kColumns, to which heads are padded with zeros.
template <class Element, class TileShape>
struct Block {
  using T = Element;
  using Shape = TileShape;
  static constexpr int kConsumers = Shape::kConsumers, kRows = 64 * kConsumers;
  static constexpr int kKeys = Shape::kKeys, kStages = Shape::kStages, kColumns = Shape::kColumns;
  static constexpr int kConsumerWarps = 4 * kConsumers;
  static constexpr int kStarted = kConsumers;  // The named barrier after the consumers' own.
  // Only whole warpgroups can hand their registers to others.
  static constexpr int kThreads = kConsumers * kWarpgroup + (kConsumers == 1 ? 32 : kWarpgroup);
  using QueryTile = SwizzledTile<kRows, kColumns>;
  using KeyTile = SwizzledTile<kKeys, kColumns>;
  using Strip = SwizzledTile<16, kColumns>;
  using Mask = Masking<kKeys, Shape::kFeatures>;

  struct Arguments {
    RaggedMap<QueryTile> query;
    RaggedMap<KeyTile> key, value;
    RaggedMap<Strip> out;
    AttentionParams p;
    int max_items;
    bool balances;  // Whether blocks claim items from the counter, and not in turn.
  };

  struct Storage {
    QueryTile query[2];
    KeyTile key[kStages], value[kStages];
    Strip staging[kConsumerWarps];
    WorkItem items[2];
    Ring<2> queries;
    Ring<kStages> keys, values;
  };

  const Arguments& args;
  const AttentionParams& p = args.p;
  Storage& shared = SharedStorage<Storage>();
  RingPosition<2> query_at;
  RingPosition<kStages> at;  // In the keys' ring and the values' alike.

  FB_DEVICE void Produce() {
    WorkFinder<kRows> finder(p, args.max_items);
    // The finder's first loads are in flight meanwhile.
    if (Elect()) {
      shared.queries.Init(1, 32 * kConsumerWarps);
      shared.keys.Init(1, kConsumerWarps);
      shared.values.Init(1, kConsumerWarps);
      cutlass::arch::fence_barrier_init();
    }
    __syncwarp();
    Arrive(kStarted, 32 * (kConsumerWarps + 1));

    int index = blockIdx.x, place = blockIdx.x;
    WorkItem item = finder.Find(index);
    WaitForPreviousKernel();
    while (true) {
      auto claim = [&] {
        if (!args.balances) {
          // Blocks move one place on in each round. Otherwise the first tiles of padded sequences,
          // which hold the real tokens, would all go to the same blocks.
          const bool wraps = ++place == gridDim.x;
          index += wraps ? 1 : gridDim.x + 1;
          if (wraps) place = 0;
        } else if (Lane() == 0) {
          index = atomicAdd(p.work_counter, 1);
        }
      };
      // A short item cannot hide the claim's latency behind it, and a long one should not hoard.
      const bool is_short = item.keys <= kKeys;
      if (is_short) claim();
      LoadItem(item);
      if (item.rows == 0) return;
      if (!is_short) claim();
      item = finder.Find(__shfl_sync(kAllLanes, index, 0) + (args.balances ? gridDim.x : 0));
    }
  }

  FB_DEVICE void LoadItem(const WorkItem& item) {
    const Mask masking(p, item);
    int key = masking.First();
    const bool has_keys = key < masking.End();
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
    auto load = [&](Ring<kStages>& ring, KeyTile* tiles, const auto& map) {
      ring.AwaitEmpty(at);
      if (Elect()) {
        map.Load(tiles[at.stage], ring.Expect(at, sizeof(KeyTile)), item.group, item.origin + key,
                 min(masking.End() - key, kKeys), head);
      }
    };
#pragma unroll 1
    for (; key < masking.End(); key = masking.Next(key), at.Advance()) {
      load(shared.keys, shared.key, args.key);
      load(shared.values, shared.value, args.value);
    }
  }

  FB_DEVICE void Consume(int warp) {
    Sync(kStarted, 32 * (kConsumerWarps + 1));
    for (;; query_at.Advance()) {
      shared.queries.AwaitFull(query_at);
      const WorkItem item = shared.items[query_at.stage];
      if (item.rows == 0) break;
      const Mask masking(p, item);
      Softmax<false> softmax(masking.Log2Scale());
      float out[kColumns / 2] = {};
      if (warp / 4 * 64 < item.queries && masking.First() < masking.End()) {
        Attend(item, masking, warp, softmax, out);
      } else {
        SkipItem(masking);
      }
      if (16 * warp < item.rows) {
        softmax.Finish(out, p, item, 16 * warp);
        Store(item, warp, out);
      }
    }
    cute::tma_store_wait<0>();
  }

  FB_DEVICE void Attend(const WorkItem& item, const Mask& masking, int warp,
                        Softmax<false>& softmax, float (&out)[kColumns / 2]) {
    float scores[kKeys / 2];
    uint32_t weights[kKeys / 4];
    auto start_scores = [&] {
      shared.keys.AwaitFull(at);
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < kColumns; k += 16) {
        Wgmma<T, kKeys, false, false>::Multiply(
            shared.query[query_at.stage].Descriptor(warp / 4 * 64, k),
            shared.key[at.stage].Descriptor(0, k), scores, k > 0);
      }
      cute::warpgroup_commit_batch();
    };
    auto start_sum = [&](RingPosition<kStages> tile) {
      shared.values.AwaitFull(tile);
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < kKeys; k += 16) {
        Wgmma<T, kColumns, false, true>::Multiply(
            weights + k / 4, shared.value[tile.stage].Descriptor(k, 0), out, true);
      }
      cute::warpgroup_commit_batch();
    };
    auto weigh = [&](int key) {
      Pin(scores);
      shared.keys.Release(at);
      masking.Apply(scores, item.first + 16 * warp, key);
      softmax.Weigh(scores);
    };
    auto finish_sum = [&](RingPosition<kStages> tile) {
      cute::warpgroup_wait<0>();
      Pin(out), Pin(weights);
      shared.values.Release(tile);
    };
    auto prepare_sum = [&](int key) {
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) weights[i] = Pack<T>(scores[2 * i], scores[2 * i + 1]);
      if (Shape::kFeatures != Features::kPlain && p.key_mask)
        ZeroHiddenValues(masking, key, warp / 4);
      Pin(out), Pin(weights);
    };

    int key = masking.First();
    start_scores();
    cute::warpgroup_wait<0>();
    weigh(key);
    prepare_sum(key);
    while ((key = masking.Next(key)) < masking.End()) {
      const RingPosition<kStages> previous = at;
      at.Advance();
      start_scores();
      start_sum(previous);
      cute::warpgroup_wait<1>();
      weigh(key);
      Pin(scores);
      finish_sum(previous);
      softmax.Rescale(out);
      prepare_sum(key);
    }
    shared.queries.ReleaseByLane(query_at);
    start_sum(at);
    finish_sum(at);
    at.Advance();
  }

  // A weight of zero would not remove NaN from the values that the key mask hides. Each consumer
  // writes the same zeros, so that none has to wait for another.
  FB_DEVICE void ZeroHiddenValues(const Mask& masking, int key, int consumer) {
    if (masking.HasAllKeys(key)) return;
    shared.values.AwaitFull(at);
    constexpr int kThreadsPerRow = kWarpgroup / kKeys;
    const int thread = threadIdx.x % kWarpgroup, row = thread / kThreadsPerRow;
    if (!masking.HasKey(key + row)) {
      for (int column = thread % kThreadsPerRow * 8; column < kColumns;
           column += 8 * kThreadsPerRow) {
        shared.value[at.stage].Unit(row, column) = {};
      }
    }
    cutlass::arch::fence_view_async_shared();
    Sync(consumer, kWarpgroup);
  }

  // A consumer with no real query still keeps step with the rings.
  FB_DEVICE void SkipItem(const Mask& masking) {
    shared.queries.ReleaseByLane(query_at);
#pragma unroll 1
    for (int key = masking.First(); key < masking.End(); key = masking.Next(key), at.Advance()) {
      shared.keys.AwaitFull(at);
      shared.values.AwaitFull(at);
      __syncwarp();
      shared.keys.Release(at);
      shared.values.Release(at);
    }
  }

  FB_DEVICE void Store(const WorkItem& item, int warp, const float (&out)[kColumns / 2]) {
    Strip& strip = shared.staging[warp];
    cute::tma_store_wait<0>();
    __syncwarp();
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      strip.template StoreResults<T>(column, out + column / 2);
    }
    cute::tma_store_fence();
    __syncwarp();
    if (Elect()) {
      args.out.Store(strip, item.group, item.origin + item.first + 16 * warp,
                     min(item.rows - 16 * warp, 16), item.head);
    }
  }
};

template <class B>
__global__ void __launch_bounds__(B::kThreads, B::Shape::kBlocksPerSm)
    Kernel(const __grid_constant__ typename B::Arguments args) {
  // What the block starts with, less the producer's, shared among the consumers.
  constexpr int kLaunchRegisters = 65536 / (B::kThreads * B::Shape::kBlocksPerSm) / 8 * 8;
  constexpr int kProducerRegisters = kLaunchRegisters > 128 ? 40 : 32;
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
  ReleaseNextKernel();

  // Consumers touch the call's results only for items that the producer sent after its wait.
  if (warp >= B::kConsumerWarps) {
    if constexpr (B::kConsumers > 1) cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (warp == B::kConsumerWarps) block.Produce();
  } else {
    if constexpr (B::kConsumers > 1) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    block.Consume(warp);
  }
}

}  // namespace fb::hopper_attention
