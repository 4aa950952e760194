// The weight gradient for Hopper.
//
// Needs 16-bit operands whose rows are multiples of 16 bytes.
//
// A producer warp loads k-blocks of 64 rows of x and d_y with TMA, which zero-fills past the row
// count. Each consumer warpgroup has 64 of the tile's rows, and sums its share of d_y for the bias
// while its wgmmas run. Results are staged in the pipeline's buffers and stored in whole lines.
//
//   pipeline   full: a k-block has arrived / empty: every consumer warp has read it
#include "kernels/device/ragged_map.cuh"
#include "kernels/device/strip_store.cuh"
#include "kernels/weight_gradient/split_k.cuh"

namespace fb::weight_gradient {
namespace {

template <int kConsumerCount, int kColumnCount>
struct Shape {
  static constexpr int kConsumers = kConsumerCount, kRows = 64 * kConsumers;
  static constexpr int kColumns = kColumnCount, kStages = 4, kWarps = 4 * kConsumers;
  static constexpr int kThreads = kConsumers * kWarpgroup + 32;
  // Fitted on an H100, where the smaller tiles' mainloop is load-bound.
  static constexpr Tiling kTiling{.rows = kRows,
                                  .columns = kColumns,
                                  .blocks_per_sm = 1,
                                  .k_block_cycles = std::max(kRows * kColumns / 32, 550),
                                  .block_cycles = 3000 + kRows * kColumns / 6};
  using Inputs = SwizzledTile<2, kBlockK, kRows>;
  using Cotangents = SwizzledTile<2, kBlockK, kColumns>;

  struct Storage {
    Inputs x[kStages];
    Cotangents d_y[kStages];
    Pipeline<kStages> pipeline;
  };
};

// For widths that are multiples of 384, and of 256.
using Square = Shape<3, 192>;
using Wide = Shape<2, 256>;
// For rows too few to split, these fill more multiprocessors.
using Medium = Shape<2, 192>;
using SmallSquare = Shape<2, 128>;
using Small = Shape<1, 128>;

struct Arguments {
  RaggedMap<false> x[2], d_y[2];
  WeightGradientParams p;
  SplitK split_k;
};

// The sums of a tile's columns. Each half of a warp has 8 of them in each pass.
template <class T, class S>
struct ColumnSums {
  static constexpr int kPasses = CeilDiv(S::kColumns, 16 * S::kWarps);
  float sums[kPasses][8] = {};

  FB_DEVICE static int Column(int pass) { return 8 * (threadIdx.x / 16) + 16 * S::kWarps * pass; }

  FB_DEVICE void Add(typename S::Cotangents& tile) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass > 0 && Column(pass) >= S::kColumns) break;
#pragma unroll
      for (int row = 0; row < kBlockK; row += 16) {
        const auto x = tile.template At<Vector<T, 8>>(row + Lane() % 16, Column(pass));
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[pass][i] += x[i];
      }
    }
    __syncwarp();
  }

  FB_DEVICE void Store(float* to, int room) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float sum = LaneSum<16>(sums[pass][i]);
        if (Lane() % 16 == i && Column(pass) < room) to[Column(pass) + i] = sum;
      }
    }
  }
};

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads, 1)
    Kernel(NextKernel next, const __grid_constant__ Arguments args) {
  auto& shared = SharedStorage<typename S::Storage>();
  const Part part{args.p, args.split_k};
  const int warp = Warp();
  const int first_row = part.row_tile * S::kRows, first_column = part.column_tile * S::kColumns;
  if (threadIdx.x == 0) {
    shared.pipeline.Init(1, S::kWarps);
    cutlass::arch::fence_barrier_init();
    cute::prefetch_tma_descriptor(&args.x[part.which].map);
    cute::prefetch_tma_descriptor(&args.d_y[part.which].map);
  }
  __syncthreads();
  WaitForPreviousKernel();

  PipelineState<S::kStages> state;
  auto for_each_k_block = [&](auto f) {
    part.ForEachRange([&](int group, int first, int end) {
#pragma unroll 1
      for (int row = first; row < end; row += kBlockK, state.Advance()) {
        f(group, row, min(end - row, kBlockK));
      }
    });
  };
  if (warp == S::kWarps) {
    return for_each_k_block([&](int group, int row, int rows) {
      shared.pipeline.AwaitEmpty(state);
      if (!Elect()) return;
      uint64_t* full = shared.pipeline.Expect(state, sizeof(shared.x[0]) + sizeof(shared.d_y[0]));
      args.x[part.which].Load(shared.x[state.stage], full, group, row, rows, 0, first_row);
      args.d_y[part.which].Load(shared.d_y[state.stage], full, group, row, rows, 0, first_column);
    });
  }

  using Mma = Wgmma<T, S::kColumns, true, true>;
  float sums[S::kColumns / 2] = {};
  ColumnSums<T, S> bias;
  PipelineState<S::kStages> previous{-1};
  int bias_tile = 0;
  FenceOperands(sums);
  for_each_k_block([&](int, int, int) {
    shared.pipeline.AwaitFull(state);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kBlockK; k += Mma::kDepth) {
      Mma::Multiply(shared.x[state.stage].Descriptor(k, warp / 4 * 64),
                    shared.d_y[state.stage].Descriptor(k, 0), sums, true);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    if (previous.stage >= 0) shared.pipeline.Release(previous);
    previous = state;
    if (part.results.bias && bias_tile == part.row_tile) bias.Add(shared.d_y[state.stage]);
    if (++bias_tile == part.results.row_tiles) bias_tile = 0;
  });
  cute::warpgroup_wait<0>();
  FenceOperands(sums);
  next.Release();

  const int n = part.layer.n(), columns = min(n - first_column, S::kColumns);
  if (part.results.bias) bias.Store(part.Bias() + first_column, columns);
  Sync(0, 32 * S::kWarps);
  part.VisitWeight([&]<class Out>(Out* weight) {
    static_assert(S::kWarps * kStagingBytes <= offsetof(typename S::Storage, pipeline));
    const int row = first_row + 16 * warp;
    StoreStrip<true>(sums, reinterpret_cast<uint8_t*>(&shared) + warp * kStagingBytes,
                     weight + int64_t{row} * n + first_column, n, part.layer.m() - row, columns);
  });
}

// Views each group's matrix as one attention head, so that RaggedMap can load it.
Heads AsHead(const Matrix& x) { return {x, x.stride, x.group_stride ? x.group_stride : x.stride}; }

bool Accepts(const WeightGradientParams& p, const Gpu&) {
  return std::ranges::all_of(p.layers, [&](const DenseLayer& layer) {
    return !layer.IsWanted() ||
           (HasRaggedMap(AsHead(layer.x), p.groups) && HasRaggedMap(AsHead(layer.d_y), p.groups) &&
            layer.d_weight.IsAligned());
  });
}

template <class S>
void LaunchShape(const WeightGradientParams& p, Context& context) {
  LaunchAndAddUp(p, S::kTiling, context, [&](const SplitK& split_k, int64_t blocks) {
    Arguments args{.p = p, .split_k = split_k};
    auto map = [&]<class Tile>(const Matrix& x) {
      return RaggedMap<false>::Make<Tile>(AsHead(x), p.groups, p.rows, 1, x.stride);
    };
    for (int i = 0; i < 2; ++i) {
      if (!p.layers[i].IsWanted()) continue;
      args.x[i] = map.template operator()<typename S::Inputs>(p.layers[i].x);
      args.d_y[i] = map.template operator()<typename S::Cotangents>(p.layers[i].d_y);
    }
    VisitHalf(p.dtype(), [&]<class T>(T) {
      Launch(context, Kernel<T, S>, {blocks, S::kThreads, sizeof(typename S::Storage)}, args);
    });
  });
}

// The shapes differ in their scratch, so the choice must not depend on where an export runs.
template <class S, class... Later>
bool Prefers(const WeightGradientParams& p, const Gpu&) {
  auto cycles = [&](const Tiling& tiling) { return ChooseSplitK(p, tiling, Gpu{90, 132}).cycles; };
  return (... && (cycles(S::kTiling) <= cycles(Later::kTiling)));
}

template <class S, class... Later>
fb::Kernel<WeightGradientParams> Row(const char* name) {
  return {{name, kHalfDTypes, 90, 90}, LaunchShape<S>, Accepts, Prefers<S, Later...>};
}

}  // namespace
}  // namespace fb::weight_gradient

template <>
fb::Table<fb::WeightGradientParams> fb::GenerationRows<fb::WeightGradientParams, 90>() {
  using namespace weight_gradient;
  return {
      Row<Square, Wide, Medium, SmallSquare, Small>("weight_gradient_sm90_192x192"),
      Row<Wide, Medium, SmallSquare, Small>("weight_gradient_sm90_128x256"),
      Row<Medium, SmallSquare, Small>("weight_gradient_sm90_128x192"),
      Row<SmallSquare, Small>("weight_gradient_sm90_128x128"),
      Row<Small>("weight_gradient_sm90_64x128"),
  };
}
