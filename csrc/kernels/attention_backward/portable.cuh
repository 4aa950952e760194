// The gradients of attention for every GPU, and heads up to 128.
//
// Each warp of a block owns 16 rows, and heads are padded with zeros to 32, 64 or 128 columns.
// Streamed tiles are double-buffered where shared memory allows. Each iteration's barrier signals
// that its tiles have arrived and that the previous ones are free.
#pragma once

#include "kernels/attention/coverage.h"
#include "kernels/attention_backward/biases.cuh"
#include "kernels/device/strip_store.cuh"
#include "kernels/device/tile_copy.cuh"
#include "kernels/device/warp_mma.cuh"

namespace fb::attention_backward {

struct PortableArguments {
  Pass pass;
  bool owns_keys;
  RowValues deltas;
  Assignment assignment;
  BiasGradients biases;
  int max_items;
};

// A general kernel runs either pass, and the others only the one that kOwnsKeys says.
template <class Mma, class Arch, int kColumns, Coverage kCoverage, bool kOwnsKeys = false>
struct Block {
  using T = typename Mma::T;
  static constexpr bool kAligned = kCoverage != Coverage::kGeneral;
  // 0 leaves the number of registers to the compiler.
  static constexpr int kBlocksPerSm = !kAligned                                     ? 0
                                      : kColumns > 64                               ? 2
                                      : kCoverage == Coverage::kPlain && !kOwnsKeys ? 4
                                                                                    : 3;
  static constexpr int kRowBytes = sizeof(T) * kColumns, kPitch = Pitch<T>(kColumns);
  static constexpr int kWarps = kRowBytes <= 256 ? 4 : Arch::kAmpere ? 2 : 1;
  static constexpr int kRows = 16 * kWarps, kThreads = 32 * kWarps;
  // On an H100, 64 rows would gain the aligned key pass 5%, but 100 KB would hold only one block.
  static constexpr int kStreamed = !kAligned && sizeof(T) == 2 && kColumns <= 64 ? 64 : 32;
  static constexpr int kStages = Arch::kAmpere && kRowBytes <= 256 ? 2 : 1, kValues = kStreamed / 2;
  static constexpr int kDiagonalBytes =
      kAligned ? 0 : BiasGradients::kDiagonalBytes<kRows, kStreamed>;
  using Mask = Masking<kStreamed, FeaturesOf(kCoverage)>;
  using Sums = float[kColumns / 2];

  struct Query {
    float row_max, log2_sum, delta;
  };

  struct Storage {
    alignas(16) T own[2][kRows * kPitch], streamed[kStages][2][kStreamed * kPitch];
    // The members of each streamed Query.
    float row_max[kStages][kStreamed], log2_sum[kStages][kStreamed], delta[kStages][kStreamed];
    int mailbox[2];
  };
  static_assert(sizeof(Storage) + kDiagonalBytes <= Arch::kSharedBytes);

  const PortableArguments& args;
  Storage& shared;
  const Pass& pass = args.pass;
  const AttentionParams& p = pass.p;
  const int row = 16 * Warp();

  FB_DEVICE bool OwnsKeys() const { return kAligned ? kOwnsKeys : args.owns_keys; }

  FB_DEVICE const float* Statistics(int group, int token, int head) const {
    return p.statistics.Group<float>(group) + 2 * (int64_t{token} * args.deltas.heads + head);
  }

  // Sums `term(i, row in the tile, column)` along each of the lane's two rows.
  template <class Term>
  FB_DEVICE float2 RowSums(const WorkItem& item, Term term) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      const int own = row + StripRow(RowHalf(i)), column = StripColumn(i);
      if (own < item.queries && column < p.head_size) sums[RowHalf(i)] += term(i, own, column);
    }
    return {LaneSum<4>(sums[0]), LaneSum<4>(sums[1])};
  }

  FB_DEVICE void StoreByRow(const RowValues& to, const WorkItem& item, float2 values) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = row + StripRow(half);
      if (Lane() % 4 || own >= item.rows) break;
      *to.At(item.group, item.origin + item.first + own, item.head) = !pass.IsValid(item, own) ? 0
                                                                      : half ? values.y
                                                                             : values.x;
    }
  }

  // The sums of out * d_out along the lane's two rows.
  FB_DEVICE float2 Deltas(const WorkItem& item) const {
    using Run = Vector<T, kAligned ? 8 : 1>;
    constexpr int kRun = sizeof(Run) / sizeof(T);
    const T* const out = p.out.At<const T>(item.group, item.origin + item.first, item.head);
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kColumns / 2 / kRun; ++i) {
      // Loads are clamped, not skipped, so that they overlap.
      const int own = row + StripRow(i % 2), column = (i / 2 * 4 + Lane() % 4) * kRun;
      const bool is_real = own < item.queries && column < p.head_size;
      const Run x =
          reinterpret_cast<const Run&>(out[is_real ? own * p.out.token_stride + column : 0]);
      const Run d = reinterpret_cast<const Run&>(shared.own[1][own * kPitch + column]);
      float sum = 0;
#pragma unroll
      for (int j = 0; j < kRun; ++j) sum += x[j] * d[j];
      sums[i % 2] += is_real ? sum : 0;
    }
    return {LaneSum<4>(sums[0]), LaneSum<4>(sums[1])};
  }

  FB_DEVICE void ReadOwnQueries(const WorkItem& item, Query (&queries)[2]) const {
    const int token = item.origin + item.first;
    const float2 deltas = Deltas(item);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = row + StripRow(half);
      const float* const saved = Statistics(item.group, token + own, item.head);
      const bool sees = own < item.queries && saved[1] != INFINITY;
      queries[half] =
          sees ? Query{saved[0], saved[1], half ? deltas.y : deltas.x} : Query{0, INFINITY};
    }
    StoreByRow(args.deltas, item, {queries[0].delta, queries[1].delta});
  }

  FB_DEVICE void Stream(const WorkItem& item, const Mask& masking, int head, int first, int stage) {
    const auto is_real = masking.KeysFrom(first);
    const int token = item.origin + first;
#pragma unroll(kAligned ? 2 : 1)
    for (int which = 0; which < 2; ++which) {
      const Heads& from = pass.streamed[which];
      CopyTile<Arch, kAligned, kThreads, kStreamed, kColumns>(
          shared.streamed[stage][which], from.At<const T>(item.group, token, head),
          from.token_stride, p.head_size, is_real);
    }
    if (const int i = threadIdx.x; OwnsKeys() && i < kStreamed) {
      const float* const saved = Statistics(item.group, token + i, head);
      CopyUnit<Arch>(shared.row_max[stage][i], saved[0], is_real(i));
      CopyUnit<Arch>(shared.log2_sum[stage][i], saved[1], is_real(i));
      CopyUnit<Arch>(shared.delta[stage][i], *args.deltas.At(item.group, token + i, head),
                     is_real(i));
    }
    CommitCopies<Arch>();
  }

  // products = an own tile @ the streamed one^T
  FB_DEVICE void Multiply(int which, int stage, float (&products)[kValues]) const {
    MultiplyRows<Mma, kColumns>(shared.own[which], row, shared.streamed[stage][which], kPitch,
                                reinterpret_cast<float (&)[1][kValues]>(products));
  }

  // sums += values @ a streamed tile. Values shift down each iteration, so the loop can be rolled.
  FB_DEVICE void Sum(float (&values)[kValues], int which, int stage, Sums& sums) const {
#pragma unroll(std::is_same_v<Mma, Float32Mma> ? 1 : 4)
    for (int k = 0; k < kStreamed; k += Mma::kDepth) {
      const auto a = Mma::FromAccumulator(values);
#pragma unroll
      for (int i = Mma::kDepth / 2; i < kValues; ++i) values[i - Mma::kDepth / 2] = values[i];
#pragma unroll
      for (int n = 0; n < kColumns; n += 16) {
        Mma::Multiply(a, Mma::LoadB({shared.streamed[stage][which], kPitch, false}, n, k),
                      sums + n / 2);
      }
    }
  }

  // Accumulates the contribution of one streamed head.
  FB_DEVICE void AccumulateHead(const WorkItem& item, int head, Sums& first_sums,
                                Sums& second_sums) {
    const Mask masking(p, item);
    const ScoreDropout dropout(p, item);
    const BiasGradients& biases = args.biases;
    float by_key[2] = {};
    int column = masking.First(), stage = 0;
    __syncthreads();
    if (kStages > 1 && column < masking.End()) Stream(item, masking, head, column, stage);
    Query own_queries[2] = {};
    if (!OwnsKeys()) AwaitCopies<Arch, 0>(), ReadOwnQueries(item, own_queries);
    // Without a bias, masking leaves the scores unscaled.
    const float scale = kAligned ? p.scale : 1;
    for (int next; column < masking.End(); column = next, stage = (stage + 1) % kStages) {
      next = masking.Next(column);
      if (kStages == 1) __syncthreads(), Stream(item, masking, head, column, stage);
      AwaitCopies<Arch, 0>();
      if (kStages > 1 && next < masking.End()) Stream(item, masking, head, next, stage ^ 1);
      if (row >= item.queries && (kAligned || !biases.relative)) continue;

      auto query = [&](int i) {
        if (!OwnsKeys()) return own_queries[RowHalf(i)];
        return Query{OfColumn(shared.row_max[stage], i), OfColumn(shared.log2_sum[stage], i),
                     OfColumn(shared.delta[stage], i)};
      };
      float weights[kValues] = {}, d_weights[kValues] = {};
      Multiply(0, stage, weights), Multiply(1, stage, d_weights);
      masking.Apply(weights, item.first + row, column);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        weights[i] =
            Exp2(fmaf(fmaf(weights[i], scale, -query(i).row_max), kLog2E, -query(i).log2_sum));
      }
      ScoreGradients(
          weights, d_weights, [&](int i) { return query(i).delta; }, p,
          kCoverage != Coverage::kPlain && p.dropout, dropout, item.first + row, column,
          OwnsKeys());

      if (!kAligned && biases.per_score)
        biases.AddScores(d_weights, item, args.assignment.Copy(), row, column);
      if (!kAligned && biases.relative) {
        biases.AddDiagonals<kRows>(d_weights, p, item, args.assignment.Copy(), row, column,
                                   reinterpret_cast<float*>(&shared + 1));
      }
      if (!kAligned && biases.by_row.data) {
#pragma unroll
        for (int i = 0; i < kValues; ++i) by_key[RowHalf(i)] += d_weights[i];
      }
      Sum(d_weights, 0, stage, first_sums);
      if (OwnsKeys()) Sum(weights, 1, stage, second_sums);
    }
    if (!kAligned && OwnsKeys() && biases.by_row.data) {
      StoreByRow(biases.by_row, item, {LaneSum<4>(by_key[0]), LaneSum<4>(by_key[1])});
    }
  }

  FB_DEVICE void Store(const WorkItem& item, const Heads& to, Sums& sums, float scale) const {
    if (!to) return;
    const bool is_valid[2] = {pass.IsValid(item, row + StripRow(0)),
                              pass.IsValid(item, row + StripRow(1))};
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) sums[i] = is_valid[RowHalf(i)] ? scale * sums[i] : 0;
    // No other warp reads these rows of the tile.
    StoreStrip<kAligned>(sums, shared.own[0] + row * kPitch,
                         to.At<T>(item.group, item.origin + item.first + row, item.head),
                         to.token_stride, item.rows - row, p.head_size);
  }

  FB_DEVICE void Run(WorkItem item) {
    pass.SkipIfHidden(item);
#pragma unroll(kAligned ? 2 : 1)
    for (int which = 0; which < 2; ++which) {
      const Heads& from = pass.own[which];
      CopyTile<Arch, kAligned, kThreads, kRows, kColumns>(
          shared.own[which], from.At<const T>(item.group, item.origin + item.first, item.head),
          from.token_stride, p.head_size, [&](int i) { return i < item.queries; });
    }
    CommitCopies<Arch>();

    Sums first = {}, second = {};
    if (kAligned && !kOwnsKeys) {
      AccumulateHead(item, item.head / pass.owned_heads, first, second);
    } else {
      pass.ForEachHead(item, [&](const WorkItem& head_item, int head) {
        AccumulateHead(head_item, head, first, second);
      });
    }
    AwaitCopies<Arch, 0>();  // The own tiles, if nothing was streamed.
    if (!kAligned && !OwnsKeys() && args.biases.by_row.data) {
      StoreByRow(args.biases.by_row, item, RowSums(item, [&](int i, int own, int column) {
                   return first[i] * float(shared.own[0][own * kPitch + column]);
                 }));
    }
    Store(item, pass.results[0], first, Mask(p, item).Scale());
    if (OwnsKeys()) Store(item, pass.results[1], second, p.dropout.scale);
  }
};

template <class B>
__global__ void __launch_bounds__(B::kThreads, B::kBlocksPerSm)
    PortableKernel(NextKernel next, const __grid_constant__ PortableArguments args) {
  auto& shared = *reinterpret_cast<typename B::Storage*>(DynamicShared());
  B block{args, shared};
  WorkFinder<B::kRows> finder(args.pass.p, args.max_items);
  next.Release();
  if constexpr (B::kAligned) {
    auto run = [&](const WorkItem& item) {
      if (item.rows > 0) block.Run(item);
    };
    ForEachItem(finder, blockIdx.x, gridDim.x, args.pass.p.work_counter, B::kStreamed, run,
                shared.mailbox);
  } else {
    WaitForPreviousKernel();
    const Assignment& assignment = args.assignment;
    for (int index = assignment.Copy(); index < assignment.item_count; index += assignment.copies) {
      const WorkItem item = finder.Find(assignment.Item(index));
      if (item.rows == 0) return;
      block.Run(item);
      __syncthreads();
    }
  }
}

// An item for each block in turn. General blocks come in several waves, so that the hardware's
// scheduler balances ragged lengths.
template <class B>
Assignment RoundRobin(const Pass& pass, const Gpu& gpu) {
  const int items = pass.p.MaxWorkItems(B::kRows);
  const int blocks = B::kAligned ? gpu.ResidentBlocks(sizeof(typename B::Storage), B::kBlocksPerSm)
                                 : 32 * gpu.multiprocessors;
  return {.copies = std::min(items, blocks), .item_count = items};
}

template <class B>
void LaunchPass(PortableArguments args, Context& context) {
  constexpr int kBytes = sizeof(typename B::Storage), kMostBytes = kBytes + B::kDiagonalBytes;
  args.max_items = args.pass.p.MaxWorkItems(B::kRows);
  const int blocks = args.assignment.Blocks();
  ChooseScheduling(args.pass.p, B::kAligned && blocks < args.max_items, context);
  Launch(context, PortableKernel<B>,
         {.blocks = blocks,
          .threads = B::kThreads,
          .shared_bytes = args.biases.relative ? kMostBytes : kBytes,
          .most_shared_bytes = kMostBytes},
         args);
}

template <class Queries, class Keys>
void LaunchPasses(const AttentionBackwardParams& b, Context& context) {
  const auto deltas = RowValues::Reserve(b.forward, context);
  Pass queries = Pass::OfQueries(b);
  queries.p.descending = false;  // An Assignment counts groups from the first.
  RunQueriesPass(b, RoundRobin<Queries>(queries, context.gpu()), Queries::kRows, 512, context,
                 [&](const Assignment& assignment, const BiasGradients& biases) {
                   LaunchPass<Queries>({queries, false, deltas, assignment, biases}, context);
                 });
  const Pass keys = Pass::OfKeys(b);
  RunKeysPass(b, context, [&](const BiasGradients& biases) {
    LaunchPass<Keys>({keys, true, deltas, RoundRobin<Keys>(keys, context.gpu()), biases}, context);
  });
}

}  // namespace fb::attention_backward
