// GEMM for Hopper, with the whole epilogue fused, the layer norm included.
//
// Needs 16-bit operands and results, n a multiple of 8, and rows that start on 16 bytes.
//
// Blocks are persistent. A producer thread streams 64-deep slices of a and b through a ring with
// TMA. Two consumer warpgroups take alternate tiles, so one's epilogue hides behind the other's
// products. The smallest tile has one consumer, and relies on a second block instead.
//
// A cluster either shares an operand, of which each block fetches half and multicasts it, or splits
// the depth of a single tile, whose parts its first block sums.
//
//   ring             a slice has landed / every warp that got it, in either block, has read it
//   turn (named)     the other consumer has issued its last product, so the ring is ours
//   staged[c][warp]  that warp's staging strips are free for consumer c, and hold c if it is read
#pragma once

#include "kernels/common/hopper.cuh"
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/row_exchange.cuh"

namespace fb::hopper_gemm {

constexpr int kDepth = 64;

template <int kTileRows, int kTileColumns, int kRingStages, int kConsumerCount>
struct TileShape {
  static constexpr int kRows = kTileRows, kColumns = kTileColumns, kStrips = kRows / 64;
  static constexpr int kStages = kRingStages, kConsumers = kConsumerCount;
  static constexpr int kBlocksPerSm = kConsumers == 1 ? 2 : 1;
  // Only whole warpgroups can hand their registers to others.
  static constexpr int kThreads = kConsumers == 1 ? kWarpgroup + 32 : 3 * kWarpgroup;
};

// At most one of these exceeds 1, and the first two are at most 2.
struct Cluster {
  int rows = 1, columns = 1, splits = 1;

  FB_HOST_DEVICE int size() const { return rows * columns * splits; }
};

struct Arguments {
  CUtensorMap a, b, c, out;
  GemmParams p;
  Cluster cluster;
  int band;      // Tiles go row by row through bands of this many clusters' columns.
  Region clear;  // Scratch to zero for later kernels.
};

struct Tile {
  int group, row, column;
};

// Which tiles, and which slices of them, this block computes.
template <class Shape>
struct Schedule {
  int rank, cluster, clusters;
  int row_units, column_units;  // A unit is the tiles of one cluster.
  int tiles, first_step, steps;

  FB_DEVICE explicit Schedule(const Arguments& args) {
    const GemmParams& p = args.p;
    const Cluster& c = args.cluster;
    rank = blockIdx.x % c.size(), cluster = blockIdx.x / c.size(), clusters = gridDim.x / c.size();
    const int rows = __shfl_sync(kAllLanes, RowCount(p.row_count, 0, p.m), 0);
    row_units = CeilDiv(rows, c.rows * Shape::kRows);
    column_units = CeilDiv(p.n, c.columns * Shape::kColumns);
    tiles = CeilDiv(p.groups * row_units * column_units - cluster, clusters);
    const int all_steps = CeilDiv(p.k, kDepth), split = c.splits > 1 ? rank : 0;
    first_step = all_steps * split / c.splits;
    steps = all_steps * (split + 1) / c.splits - first_step;
  }

  FB_DEVICE Tile At(const Arguments& args, int i) const {
    const unsigned unit = cluster + i * clusters, per_group = row_units * column_units;
    const unsigned group = unit / per_group, in_group = unit - group * per_group;
    const unsigned band = in_group / (args.band * row_units) * args.band;
    const unsigned in_band = in_group - band * row_units;
    const unsigned width = min(args.band, column_units - band);
    int row = in_band / width;
    const int column = band + in_band - row * width;
    if (args.p.descending) row = row_units - 1 - row;
    const Cluster& c = args.cluster;
    return {int(group), (row * c.rows + (rank & (c.rows - 1))) * Shape::kRows,
            (column * c.columns + (rank & (c.columns - 1))) * Shape::kColumns};
  }
};

// A slice of a or b, which is kExtent rows or columns of the result wide.
template <int kExtent, bool kDepthIsRows>
struct Slice
    : std::conditional_t<kDepthIsRows, SwizzledTile<kDepth, kExtent>, SwizzledTile<kExtent, kDepth>> {
  static constexpr bool kTransposed = kDepthIsRows;

  static CUtensorMap Map(const Matrix& matrix, int groups, int extent, int depth, int sharers) {
    return MakeTensorMap(matrix, groups,
                         {{kTransposed ? extent : depth, 1, 64},
                          {kTransposed ? depth : extent, matrix.stride, Slice::kRows / sharers}});
  }

  // Calls `f(box, x, y)` for this block's share of the slice at `position` and depth `k`.
  template <class F>
  FB_DEVICE void ForEachBox(int position, int k, int sharers, int rank, F f) {
    const int row = sharers == 2 ? rank * (Slice::kRows / 2) : 0;
#pragma unroll
    for (int column = 0; column < Slice::kColumns; column += 64) {
      f(this->Box(row, column), (kTransposed ? position : k) + column,
        (kTransposed ? k : position) + row);
    }
  }

  FB_DEVICE void Load(const CUtensorMap& map, int group, int position, int k, int sharers, int rank,
                      uint64_t* barrier) {
    ForEachBox(position, k, sharers, rank, [&](void* box, int x, int y) {
      if (sharers == 2) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&map, barrier, 3, kNormalCaching, box, x, y, group);
      } else {
        cute::SM90_TMA_LOAD_3D::copy(&map, barrier, kNormalCaching, box, x, y, group);
      }
    });
  }

  FB_DEVICE uint64_t Operand(int position, int k) const {
    return kTransposed ? this->Descriptor(k, position) : this->Descriptor(position, k);
  }
};

template <class Element, class TileShape, bool kTransposeA, bool kTransposeB>
struct Block {
  using T = Element;
  using Shape = TileShape;
  using SliceA = Slice<Shape::kRows, kTransposeA>;
  using SliceB = Slice<Shape::kColumns, !kTransposeB>;
  using Strip = SwizzledTile<16, Shape::kColumns>;
  using Results = Accumulator<Shape::kStrips, Shape::kColumns>;
  using Position = RingPosition<Shape::kStages>;
  enum NamedBarrier { kTurn = 0, kConsumerSync = 2 };
  enum Parameter { kBias, kGamma, kBeta };

  struct Storage {
    SliceA a[Shape::kStages];
    SliceB b[Shape::kStages];
    Strip staging[4][Shape::kStrips];  // The consumers take turns, warp by warp.
    float parameters[Shape::kConsumers][3][Shape::kColumns];
    Ring<Shape::kStages> ring;
    Barrier staged[Shape::kConsumers][4];
  };

  const Arguments& args;
  const GemmParams& p = args.p;
  Storage& shared = SharedStorage<Storage>();
  const Schedule<Shape> schedule{args};

  FB_DEVICE int Sharers() const { return args.cluster.rows * args.cluster.columns; }
  FB_DEVICE bool Splits() const { return Shape::kConsumers == 1 && args.cluster.splits > 1; }
  FB_DEVICE bool WritesResults() const { return !Splits() || schedule.rank == 0; }

  FB_DEVICE void Produce() {
    const Cluster& cluster = args.cluster;
    if (schedule.tiles > 0) {
      // Weights come from DRAM, and can be on their way while the previous kernel finishes.
      const Tile tile = schedule.At(args, 0);
      const int steps = min(schedule.steps, Shape::kConsumers == 1 ? 16 : Shape::kStages);
#pragma unroll 1
      for (int step = schedule.first_step; step < schedule.first_step + steps; ++step) {
        shared.b[0].ForEachBox(tile.column, step * kDepth, cluster.rows, schedule.rank,
                               [&](void*, int x, int y) {
                                 cute::SM90_TMA_LOAD_3D::PREFETCH::copy(
                                     &args.b, x, y, GroupCoordinate(p.b, tile.group));
                               });
      }
    }
    WaitForPreviousKernel();
    Position at;
    for (int i = 0; i < schedule.tiles; ++i) {
      const Tile tile = schedule.At(args, i);
      const int group_a = GroupCoordinate(p.a, tile.group);
      const int group_b = GroupCoordinate(p.b, tile.group);
#pragma unroll 1
      for (int step = 0; step < schedule.steps; ++step, at.Advance()) {
        const int k = (schedule.first_step + step) * kDepth;
        shared.ring.AwaitEmpty(at);
        uint64_t* full = shared.ring.Expect(at, sizeof(SliceA) + sizeof(SliceB));
        shared.a[at.stage].Load(args.a, group_a, tile.row, k, cluster.columns, schedule.rank, full);
        shared.b[at.stage].Load(args.b, group_b, tile.column, k, cluster.rows, schedule.rank, full);
      }
    }
  }

  FB_DEVICE void Consume(int consumer, int warp) {
    for (int i = consumer; i < schedule.tiles; i += Shape::kConsumers) {
      const Tile tile = schedule.At(args, i);
      LoadParameters(tile, consumer);
      if (i == consumer) WaitForPreviousKernel();
      if (i == 0 && WritesResults() && Elect()) Stage(tile, 0, warp);
      __syncwarp();
      if (Shape::kConsumers == 2 && i > 0) Sync(kTurn + consumer, 2 * kWarpgroup);

      Results acc;
      Multiply(i, consumer, acc);
      if (Splits()) {
        SumSplits(acc);
        if (!WritesResults()) return;
      }
      Finish(tile, i, consumer, warp, acc);

      if (Elect()) {
        cute::tma_store_wait<0>();
        if (i + 1 < schedule.tiles) Stage(schedule.At(args, i + 1), i + 1, warp);
      }
      __syncwarp();
    }
  }

  FB_DEVICE void LoadParameters(const Tile& tile, int consumer) {
    auto& parameters = shared.parameters[consumer];
    Sync(kConsumerSync + consumer, kWarpgroup);
    for (int i = threadIdx.x % kWarpgroup; i < Shape::kColumns; i += kWarpgroup) {
      parameters[kBias][i] = ColumnParameter(p, p.bias, tile.group, tile.column + i);
      parameters[kGamma][i] = ColumnParameter(p, p.norm_gamma, tile.group, tile.column + i);
      parameters[kBeta][i] = ColumnParameter(p, p.norm_beta, tile.group, tile.column + i);
    }
    Sync(kConsumerSync + consumer, kWarpgroup);
  }

  // Hands a warp's free staging strips to the consumer of tile i, with c loaded into them.
  FB_DEVICE void Stage(const Tile& tile, int i, int warp) {
    Barrier& staged = shared.staged[i % Shape::kConsumers][warp];
    if (Beta(p, tile.group) == 0) return staged.arrive();
    staged.arrive_and_expect_tx(Shape::kStrips * sizeof(Strip));
#pragma unroll
    for (int strip = 0; strip < Shape::kStrips; ++strip) {
#pragma unroll
      for (int column = 0; column < Shape::kColumns; column += 64) {
        cute::SM90_TMA_LOAD_3D::copy(&args.c, Address(staged), kNormalCaching,
                                     shared.staging[warp][strip].Box(0, column),
                                     tile.column + column, tile.row + 64 * strip + 16 * warp,
                                     GroupCoordinate(p.c, tile.group));
      }
    }
  }

  FB_DEVICE void Multiply(int i, int consumer, Results& acc) {
    using Mma = Wgmma<T, Shape::kColumns, SliceA::kTransposed, SliceB::kTransposed>;
    auto release = [&](Position done) {
      if (Sharers() == 1) return shared.ring.Release(done);
      shared.ring.empty[done.stage].arrive(Lane(), Lane() < 2);
    };
    Position at = Position::After(i * schedule.steps), previous;
    acc = {};
    Pin(acc.values);
    for (int step = 0; step < schedule.steps; ++step, previous = at, at.Advance()) {
      shared.ring.AwaitFull(at);
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < kDepth; k += 16) {
#pragma unroll
        for (int strip = 0; strip < Shape::kStrips; ++strip) {
          Mma::Multiply(shared.a[at.stage].Operand(64 * strip, k), shared.b[at.stage].Operand(0, k),
                        acc.values[strip], true);
        }
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (step > 0) release(previous);
    }
    if (Shape::kConsumers == 2 && i + 1 < schedule.tiles) {
      Arrive(kTurn + (consumer ^ 1), 2 * kWarpgroup);
    }
    cute::warpgroup_wait<0>();
    Pin(acc.values);
    release(previous);
  }

  // Adds the other blocks' parts, which they leave in their drained rings, to the first block's.
  FB_DEVICE void SumSplits(Results& acc) {
    auto* part = reinterpret_cast<float4*>(shared.a) + threadIdx.x;
    float* values = acc.values[0];
    Sync(kConsumerSync, kWarpgroup);
    if (!WritesResults()) {
#pragma unroll
      for (int i = 0; i < Results::kValues; i += 4) {
        part[i / 4 * kWarpgroup] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
      }
    }
    cute::cluster_sync();
    if (!WritesResults()) return;
    for (int rank = 1; rank < args.cluster.splits; ++rank) {
      const auto* other = static_cast<const float4*>(__cluster_map_shared_rank(part, rank));
#pragma unroll
      for (int i = 0; i < Results::kValues; i += 4) {
        const float4 x = other[i / 4 * kWarpgroup];
        values[i] += x.x, values[i + 1] += x.y, values[i + 2] += x.z, values[i + 3] += x.w;
      }
    }
  }

  FB_DEVICE void Finish(const Tile& tile, int i, int consumer, int warp, Results& acc) {
    auto parameter = [&](Parameter which, int value) {
      const float2 pair = reinterpret_cast<const float2&>(
          shared.parameters[consumer][which][StripColumn(value & ~3)]);
      return value % 2 ? pair.y : pair.x;
    };
    acc.template Activate<true>(
        Alpha(p, tile.group), [&](int value) { return parameter(kBias, value); }, p.activation);

    Strip(&staging)[Shape::kStrips] = shared.staging[warp];
    const int round = i / Shape::kConsumers;
    shared.staged[consumer][warp].wait(round % 2);
    if (const float beta = Beta(p, tile.group); beta != 0) {
#pragma unroll
      for (int strip = 0; strip < Shape::kStrips; ++strip) {
#pragma unroll
        for (int column = 0; column < Shape::kColumns; column += 16) {
          const Vector<T, 8> c = staging[strip].template LoadResults<T>(column);
#pragma unroll
          for (int j = 0; j < 8; ++j) acc.values[strip][column / 2 + j] += beta * c[j];
        }
      }
    }

    if (p.norm_gamma) {
      using Exchange = RowExchange<Shape::kRows, Shape::kColumns>;
      const int tile_rows = args.cluster.rows;
      const int team = schedule.cluster / schedule.column_units * tile_rows +
                       (schedule.rank & (tile_rows - 1));
      auto* slots = static_cast<typename Exchange::Slots*>(p.statistics) +
                    (team * Shape::kConsumers + consumer) * CeilDiv(p.n, Shape::kColumns);
      Exchange{slots, tile.column / Shape::kColumns, p.n, round}.Standardize(acc, p.epsilon);
      acc.ForEach([&](float& x, int, int value) {
        x = fmaf(x, parameter(kGamma, value), parameter(kBeta, value));
      });
    }

#pragma unroll
    for (int strip = 0; strip < Shape::kStrips; ++strip) {
#pragma unroll
      for (int column = 0; column < Shape::kColumns; column += 16) {
        staging[strip].template StoreResults<T>(column, acc.values[strip] + column / 2);
      }
      cute::tma_store_fence();
      __syncwarp();
      if (Elect()) {
#pragma unroll
        for (int column = 0; column < Shape::kColumns; column += 64) {
          cute::SM90_TMA_STORE_3D::copy(&args.out, staging[strip].Box(0, column),
                                        tile.column + column, tile.row + 64 * strip + 16 * warp,
                                        tile.group);
        }
        cute::tma_store_arrive();
      }
    }
  }
};

template <class B>
__global__ void __launch_bounds__(B::Shape::kThreads, B::Shape::kBlocksPerSm)
    Kernel(const __grid_constant__ Arguments args) {
  constexpr int kConsumers = B::Shape::kConsumers;
  B block{args};
  const int warp = Warp();
  const bool clustered = args.cluster.size() > 1;
  if (threadIdx.x == 0) {
    block.shared.ring.Init(4 * block.Sharers());
    for (int i = 0; i < 4 * kConsumers; ++i) block.shared.staged[i / 4][i % 4].init(1);
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    cute::prefetch_tma_descriptor(&args.a);
    cute::prefetch_tma_descriptor(&args.b);
    cute::prefetch_tma_descriptor(&args.out);
  }
  ReleaseNextKernel();
  __syncthreads();
  if (block.Sharers() > 1) cute::cluster_sync();

  if (warp >= 4 * kConsumers) {
    if constexpr (kConsumers == 2) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 4 * kConsumers) {
      if (Elect()) block.Produce();
      __syncwarp();
      if (block.Splits() && block.schedule.tiles > 0) cute::cluster_sync();  // In SumSplits.
      WaitForPreviousKernel();
      Clear(args.clear, blockIdx.x * 32 + Lane(), gridDim.x * 32);
      __syncwarp();
    }
    // A block's shared memory must outlive the others' accesses to it.
    if (clustered) cute::cluster_sync();
  } else {
    if constexpr (kConsumers == 2) cutlass::arch::warpgroup_reg_alloc<232>();
    block.Consume(warp / 4, warp % 4);
    if (clustered) cute::cluster_sync();
  }
}

}  // namespace fb::hopper_gemm
