// The entry point, the launch and the registry rows of attention's gradients on Hopper.
#include "kernels/attention/padded_heads.h"
#include "kernels/attention_backward/hopper.cuh"
#include "kernels/attention_backward/hopper_short.cuh"
#include "kernels/elementwise/clear.h"

namespace fb::attention_backward {
namespace {

using Params = AttentionBackwardParams;

// A persistent block holds kWorkers independent workers, each a producer warp and kConsumers
// warpgroups. They share a block only because setmaxnreg moves registers within one. One
// warpgroup's exponentials overlap with the others' wgmmas.
template <class Worker>
inline constexpr int kHopperThreads = (Worker::kWorkers * Worker::kConsumers + 1) * kWarpgroup;

template <class Worker>
__global__ void __launch_bounds__(kHopperThreads<Worker>, 1)
    HopperKernel(const __grid_constant__ typename Worker::Arguments args) {
  constexpr int kConsumers = Worker::kWorkers * Worker::kConsumers;
  auto& storage = SharedStorage<typename Worker::Storage[Worker::kWorkers]>();
  const int warp = Warp();
  if (args.HasNoWork()) return;
  if (threadIdx.x < Worker::kWorkers) {
    storage[threadIdx.x].Init();
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    for (const auto& each : args.maps) cute::prefetch_tma_descriptor(&each.map);
  }
  __syncthreads();

  // Consumers need no WaitForPreviousKernel: a producer calls it before it sends any item.
  if (warp >= 4 * kConsumers) {
    cutlass::arch::warpgroup_reg_dealloc<kConsumers == 3 ? 32 : 40>();
    if (const int worker = warp % 4; worker < Worker::kWorkers) {
      Worker{args, storage[worker]}.Produce(worker * gridDim.x + blockIdx.x,
                                            Worker::kWorkers * gridDim.x);
      cute::cp_async_wait<0>();
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumers == 3 ? 160 : 232>();
    constexpr int kWorkerWarps = 4 * Worker::kConsumers;
    Worker{args, storage[warp / kWorkerWarps]}.Consume(warp % kWorkerWarps, warp / 4);
  }
}

template <int kColumnCount, Features kFeatureSet, int kConsumerCount = 1>
struct Shape {
  static constexpr int kColumns = kColumnCount, kConsumers = kConsumerCount;
  static constexpr Features kFeatures = kFeatureSet;
};

// On an H100, three consumers sharing the streamed tiles were no faster, even at length 384.
struct Narrow : Shape<32, kNoFeatures> {};
struct Plain : Shape<64, kNoFeatures> {};
struct Masked : Shape<64, kKeyMaskAndWindow> {};
struct General : Shape<64, kAllFeatures, 2> {};
struct Wide : Shape<128, kKeyMaskAndWindow, 2> {};
struct WideGeneral : Shape<128, kAllFeatures, 2> {};

template <class Shape>
bool Accepts(const Params& b, const Gpu&) {
  const AttentionParams& p = b.forward;
  auto maps = [&](const auto&... arrays) { return (... && HasRaggedMap(arrays, p.groups)); };
  if ((b.d_bias && !b.d_bias.HasEachScore()) || b.d_relative_bias || b.d_traced_scale) return false;
  return p.head_size % 8 == 0 && p.head_size <= Shape::kColumns &&
         Shape::kFeatures.Includes(p.features()) && maps(p.query, p.key, p.value, p.out, b.d_out) &&
         b.d_query.IsAligned() && b.d_key.IsAligned() && b.d_value.IsAligned();
}

// Packed sequences that are too long for it are left to the two-pass kernels.
template <class Shape>
bool AcceptsShort(const Params& b, const Gpu& gpu) {
  const AttentionParams& p = b.forward;
  return Accepts<Shape>(b, gpu) && p.tokens == p.key_tokens && p.heads == p.key_heads &&
         (p.cu_seqlens || p.tokens <= kShortLength);
}

bool PrefersShort(const Params& b, const Gpu&) { return b.forward.MeanLength() <= kShortLength; }

template <class S>
RaggedMap<false> Map(const AttentionParams& p, const Heads& x, int tokens, int heads) {
  return RaggedMap<false>::Make<typename S::Tile>(x, p.groups, tokens, heads, p.head_size);
}

// `p` is the Params inside `args` that defines the work items.
template <class Worker>
void LaunchWorkers(typename Worker::Arguments& args, AttentionParams& p, bool is_ragged,
                   Context& context, int assigned_blocks = 0) {
  args.max_items = p.MaxWorkItems(Worker::kRows);
  const int blocks =
      assigned_blocks ? assigned_blocks : std::min(args.max_items, context.gpu().multiprocessors);
  ChooseScheduling(p, !assigned_blocks && Worker::kWorkers * blocks < args.max_items, context,
                   is_ragged);
  Launch(context, HopperKernel<Worker>,
         {blocks, kHopperThreads<Worker>, Worker::kWorkers * sizeof(typename Worker::Storage)},
         args);
}

// `args` arrives with the fields that both passes share.
template <class S, int kConsumers, bool kOwnsKeys>
void LaunchPass(const Pass& pass, PassArguments args, Context& context) {
  const AttentionParams& p = pass.p;
  if (context.planning()) return;
  args.pass = pass;
  for (int i = 0; i < 2; ++i) {
    args.maps[i] = Map<S>(p, pass.streamed[i], p.key_tokens, p.key_heads);
    args.maps[2 + i] = Map<S>(p, pass.own[i], p.tokens, p.heads);
  }
  args.maps[4] = kOwnsKeys ? args.maps[3] : Map<S>(p, p.out, p.tokens, p.heads);
  LaunchWorkers<PassWorker<S, kConsumers, kOwnsKeys>>(
      args, args.pass.p, bool(pass.own_mask), context,
      !kOwnsKeys && args.biases.per_score ? args.assignment.Blocks() : 0);
}

template <class S>
void LaunchShort(const Params& b, int* any_long, Context& context) {
  ShortArguments args{.queries = Pass::OfQueries(b), .keys = Pass::OfKeys(b), .any_long = any_long};
  const AttentionParams& p = b.forward;
  for (int i = 0; i < 2; ++i) {
    args.maps[i] = Map<S>(p, args.queries.own[i], p.tokens, p.heads);
    args.maps[2 + i] = Map<S>(p, args.keys.own[i], p.tokens, p.heads);
  }
  args.queries.p.work_counter += kShortCounter;
  LaunchWorkers<ShortWorker<S>>(args, args.queries.p, false, context);
}

template <class Shape, bool kShortFirst>
void LaunchShape(const Params& b, Context& context) {
  const AttentionParams& p = b.forward;
  const bool may_be_long = !kShortFirst || p.tokens > kShortLength;
  PassArguments args{};
  int* any_long = nullptr;
  if (may_be_long) {
    args.offsets = RowValues::Reserve(p, context), args.deltas = RowValues::Reserve(p, context);
    if (Shape::kFeatures.contains(Feature::kBias)) args.maxima = RowValues::Reserve(p, context);
    if (kShortFirst) {
      args.any_long = any_long = static_cast<int*>(context.Scratch(sizeof(int)));
      args.lengths.least = kShortLength + 1;
    }
  }
  auto launch = [&]<class T, bool kDrops>(T, std::bool_constant<kDrops>) {
    using S = TileOps<T, Shape, kDrops>;
    if constexpr (kShortFirst) {
      if (!context.planning()) LaunchShort<S>(b, any_long, context);
    }
    if (!may_be_long) return;
    Pass queries = Pass::OfQueries(b);
    if (b.d_bias) queries.p.descending = false;  // An Assignment counts groups from the first.
    // One wave on an H100. A constant keeps scratch size and summation order the same on every GPU.
    constexpr int kMostBlocks = 132;
    RunQueriesPass(b, {}, Shape::kConsumers * kTileRows, kMostBlocks, context,
                   [&](const Assignment& assignment, const BiasGradients& biases) {
                     args.assignment = assignment, args.biases = biases;
                     LaunchPass<S, Shape::kConsumers, false>(queries, args, context);
                   });
    if (const Pass keys = Pass::OfKeys(b); keys.IsWanted()) {
      LaunchPass<S, Shape::kConsumers, true>(keys, args, context);
    }
  };
  VisitHalf(b.dtype(), [&](auto t) {
    p.dropout ? launch(t, std::true_type{}) : launch(t, std::false_type{});
  });
}

template <class Shape>
Kernel<Params> Row(const char* name) {
  return {{name, kHalfDTypes, 90, 90}, LaunchShape<Shape, false>, Accepts<Shape>};
}

template <class Shape>
Kernel<Params> ShortRow(const char* name) {
  return {{name, kHalfDTypes, 90, 90}, LaunchShape<Shape, true>, AcceptsShort<Shape>, PrefersShort};
}

}  // namespace
}  // namespace fb::attention_backward

template <>
fb::Table<fb::AttentionBackwardParams> fb::GenerationRows<fb::AttentionBackwardParams, 90>() {
  using namespace attention_backward;
  const Table<AttentionBackwardParams> rows = {
      ShortRow<Narrow>("attention_backward_sm90_short_narrow"),
      ShortRow<Plain>("attention_backward_sm90_short"),
      ShortRow<Masked>("attention_backward_sm90_short_masked"),
      Row<Narrow>("attention_backward_sm90_narrow"),
      Row<Plain>("attention_backward_sm90"),
      Row<Masked>("attention_backward_sm90_masked"),
      Row<General>("attention_backward_sm90_general"),
      Row<Wide>("attention_backward_sm90_wide"),
      Row<WideGeneral>("attention_backward_sm90_wide_general"),
  };
  return WithPaddedRow(rows, "attention_backward_sm90_padded");
}
