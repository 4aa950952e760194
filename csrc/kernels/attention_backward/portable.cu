// The gradients of attention for every GPU, dtype, option and alignment, and heads up to 128.
//
// One kernel serves both passes. Each warp of a block owns 16 rows, and heads are padded with zeros
// to 32, 64 or 128 columns. Streamed tiles are double-buffered where shared memory allows. Each
// iteration's barrier signals that its tiles have arrived and that the previous ones are free.
#include "kernels/attention_backward/biases.cuh"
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

template <class Mma, class Arch, int kColumns>
struct Block {
  using T = typename Mma::T;
  static constexpr int kRowBytes = sizeof(T) * kColumns, kPitch = Pitch<T>(kColumns);
  static constexpr int kWarps = kRowBytes <= 256 ? 4 : Arch::kAmpere ? 2 : 1;
  static constexpr int kRows = 16 * kWarps, kThreads = 32 * kWarps;
  static constexpr int kStreamed = sizeof(T) == 2 && kColumns <= 64 ? 64 : 32;
  static constexpr int kStages = Arch::kAmpere && kRowBytes <= 256 ? 2 : 1, kValues = kStreamed / 2;
  static constexpr int kDiagonalBytes = BiasGradients::kDiagonalBytes<kRows, kStreamed>;
  using Mask = Masking<kStreamed, kAllFeatures>;
  using Sums = float[kColumns / 2];

  struct Query {
    float row_max, log2_sum, delta;
  };

  struct Storage {
    alignas(16) T own[2][kRows * kPitch], streamed[kStages][2][kStreamed * kPitch];
    Query queries[kStages][kStreamed];
  };
  static_assert(sizeof(Storage) + kDiagonalBytes <= Arch::kSharedBytes);

  const PortableArguments& args;
  Storage& shared;
  const Pass& pass = args.pass;
  const AttentionParams& p = pass.p;
  const int row = 16 * Warp();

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

  FB_DEVICE void ReadOwnQueries(const WorkItem& item, Query (&queries)[2]) const {
    const int token = item.origin + item.first;
    const T* const out = p.out.At<const T>(item.group, token, item.head);
    const float2 deltas = RowSums(item, [&](int, int own, int column) {
      return float(out[own * p.out.token_stride + column]) *
             float(shared.own[1][own * kPitch + column]);
    });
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
    const uint64_t present = masking.KeyBits(first) | uint64_t{masking.KeyBits(first + 32)} << 32;
    const int token = item.origin + first;
#pragma unroll 1
    for (int which = 0; which < 2; ++which) {
      const Heads& from = pass.streamed[which];
      CopyTile<Arch, kThreads, kStreamed, kColumns>(
          shared.streamed[stage][which], from.At<const T>(item.group, token, head),
          from.token_stride, p.head_size, [&](int i) { return present >> i & 1; });
    }
    if (const int i = threadIdx.x; args.owns_keys && i < kStreamed) {
      const float* const saved = Statistics(item.group, token + i, head);
      Query& query = shared.queries[stage][i];
      const bool real = present >> i & 1;
      CopyFloat<Arch>(query.row_max, saved[0], real),
          CopyFloat<Arch>(query.log2_sum, saved[1], real);
      CopyFloat<Arch>(query.delta, *args.deltas.At(item.group, token + i, head), real);
    }
    CommitCopies<Arch>();
  }

  // products = an own tile @ the streamed one^T
  FB_DEVICE void Multiply(int which, int stage, float (&products)[kValues]) const {
    MultiplyRows<Mma, kColumns>(shared.own[which], row, shared.streamed[stage][which], kPitch,
                                products);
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
  FB_DEVICE void AccumulateHead(const WorkItem& item, int head, const Query (&own_queries)[2],
                                Sums& first_sums, Sums& second_sums) {
    const Mask masking(p, item);
    const ScoreDropout dropout(p, item);
    const BiasGradients& biases = args.biases;
    float by_key[2] = {};
    int column = masking.First(), stage = 0;
    __syncthreads();
    if (kStages > 1 && column < masking.End()) Stream(item, masking, head, column, stage);
    for (int next; column < masking.End(); column = next, stage = (stage + 1) % kStages) {
      next = masking.Next(column);
      if (kStages == 1) __syncthreads(), Stream(item, masking, head, column, stage);
      AwaitCopies<Arch, 0>();
      if (kStages > 1 && next < masking.End()) Stream(item, masking, head, next, stage ^ 1);
      if (row >= item.queries && !biases.relative) continue;

      auto query = [&](int i) {
        return args.owns_keys ? shared.queries[stage][StripColumn(i)] : own_queries[RowHalf(i)];
      };
      float weights[kValues] = {}, d_weights[kValues] = {};
      Multiply(0, stage, weights), Multiply(1, stage, d_weights);
      masking.Apply(weights, item.first + row, column);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        weights[i] = Exp2(fmaf(weights[i] - query(i).row_max, kLog2E, -query(i).log2_sum));
      }
      ScoreGradients(
          weights, d_weights, [&](int i) { return query(i).delta; }, p, bool(p.dropout), dropout,
          item.first + row, column, args.owns_keys);

      if (biases.per_score) biases.AddScores(d_weights, item, args.assignment.Copy(), row, column);
      if (biases.relative) {
        biases.AddDiagonals<kRows>(d_weights, p, item, args.assignment.Copy(), row, column,
                                   reinterpret_cast<float*>(&shared + 1));
      }
      if (biases.by_row.data) {
#pragma unroll
        for (int i = 0; i < kValues; ++i) by_key[RowHalf(i)] += d_weights[i];
      }
      Sum(d_weights, 0, stage, first_sums);
      if (args.owns_keys) Sum(weights, 1, stage, second_sums);
    }
    if (args.owns_keys && biases.by_row.data) {
      StoreByRow(biases.by_row, item, {LaneSum<4>(by_key[0]), LaneSum<4>(by_key[1])});
    }
  }

  FB_DEVICE void Store(const WorkItem& item, const Heads& to, const Sums& sums, float scale) const {
    if (!to) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = row + StripRow(half);
      if (own >= item.rows) break;
      T* const start = to.At<T>(item.group, item.origin + item.first + own, item.head);
      const bool is_valid = pass.IsValid(item, own);
#pragma unroll
      for (int i = 2 * half; i < kColumns / 2; i += 4) {
        const float pair[2] = {is_valid ? scale * sums[i] : 0, is_valid ? scale * sums[i + 1] : 0};
        StorePair(start + StripColumn(i), pair, p.head_size - StripColumn(i));
      }
    }
  }

  FB_DEVICE void Run(WorkItem item) {
    pass.SkipIfHidden(item);
    __syncthreads();  // The last item's tiles are free.
#pragma unroll 1
    for (int which = 0; which < 2; ++which) {
      const Heads& from = pass.own[which];
      CopyTile<Arch, kThreads, kRows, kColumns>(
          shared.own[which], from.At<const T>(item.group, item.origin + item.first, item.head),
          from.token_stride, p.head_size, [&](int i) { return i < item.queries; });
    }
    CommitCopies<Arch>();
    AwaitCopies<Arch, 0>();
    Query queries[2] = {};
    if (!args.owns_keys) ReadOwnQueries(item, queries);

    Sums first = {}, second = {};
    pass.ForEachHead(item, [&](const WorkItem& head_item, int head) {
      AccumulateHead(head_item, head, queries, first, second);
    });
    if (!args.owns_keys && args.biases.by_row.data) {
      StoreByRow(args.biases.by_row, item, RowSums(item, [&](int i, int own, int column) {
                   return first[i] * float(shared.own[0][own * kPitch + column]);
                 }));
    }
    Store(item, pass.results[0], first, Mask(p, item).Scale());
    Store(item, pass.results[1], second, p.dropout.scale);
  }
};

template <class B>
__global__ void __launch_bounds__(B::kThreads)
    PortableKernel(NextKernel next, const __grid_constant__ PortableArguments args) {
  extern __shared__ uint4 portable_shared[];
  B block{args, *reinterpret_cast<typename B::Storage*>(portable_shared)};
  WorkFinder<B::kRows> finder(args.pass.p, args.max_items);
  next.Release();
  WaitForPreviousKernel();
  const Assignment& assignment = args.assignment;
  for (int index = assignment.Copy(); index < assignment.item_count; index += assignment.copies) {
    const WorkItem item = finder.Find(assignment.Item(index));
    if (item.rows == 0) return;
    block.Run(item);
  }
}

template <class B>
void LaunchPortableBlocks(const AttentionBackwardParams& b, Context& context) {
  const auto deltas = RowValues::Reserve(b.forward, context);
  // Launch several waves of blocks, so that the hardware scheduler balances ragged lengths.
  auto round_robin = [&](const Pass& pass) {
    const int items = pass.p.MaxWorkItems(B::kRows);
    return Assignment{.copies = std::min(items, 32 * context.gpu().multiprocessors),
                      .item_count = items};
  };
  auto launch = [&](const Pass& pass, bool owns_keys, const Assignment& assignment,
                    const BiasGradients& biases) {
    constexpr int kBytes = sizeof(typename B::Storage), kMostBytes = kBytes + B::kDiagonalBytes;
    Launch(context, PortableKernel<B>,
           {.blocks = assignment.Blocks(),
            .threads = B::kThreads,
            .shared_bytes = biases.relative ? kMostBytes : kBytes,
            .most_shared_bytes = kMostBytes},
           {pass, owns_keys, deltas, assignment, biases, int(pass.p.MaxWorkItems(B::kRows))});
  };
  Pass queries = Pass::OfQueries(b);
  queries.p.descending = false;  // An Assignment counts groups from the first.
  RunQueriesPass(b, round_robin(queries), B::kRows, 512, context,
                 [&](const Assignment& assignment, const BiasGradients& biases) {
                   launch(queries, false, assignment, biases);
                 });
  const Pass keys = Pass::OfKeys(b);
  RunKeysPass(b, context,
              [&](const BiasGradients& biases) { launch(keys, true, round_robin(keys), biases); });
}

template <class Arch>
void LaunchPortable(const AttentionBackwardParams& b, Context& context) {
  VisitMma<Arch>(b.dtype(), b.forward.tf32, [&]<class Mma>(Mma) {
    if constexpr (!Byte<typename Mma::T>) {
      const int head_size = b.forward.head_size;
      if (head_size <= 32) return LaunchPortableBlocks<Block<Mma, Arch, 32>>(b, context);
      if (head_size <= 64) return LaunchPortableBlocks<Block<Mma, Arch, 64>>(b, context);
      LaunchPortableBlocks<Block<Mma, Arch, 128>>(b, context);
    }
  });
}

}  // namespace fb::attention_backward

template <>
fb::Table<fb::AttentionBackwardParams> fb::GenerationRows<fb::AttentionBackwardParams, FB_SM>() {
  using Arch = Generation<FB_SM>;
  const char* name = Arch::kAmpere ? "attention_backward_sm80" : "attention_backward_sm75";
  return {{{name, Arch::kFloats, FB_SM, kAnyLaterSm}, attention_backward::LaunchPortable<Arch>}};
}
