// GEMM for Hopper, with the whole epilogue fused, the layer norm included.
//
// Needs 16-bit operands and results, n a multiple of 8, and rows that start on 16 bytes.
//
// Blocks are persistent. A producer thread streams 64-deep slices of a and b through a ring with
// TMA. Two consumer warpgroups take alternate tiles, so one's epilogue hides behind the other's
// products. The smallest tile has one consumer, and relies on a second block instead. One more warp
// briefs the consumers: it fetches each tile's scalars and per-column parameters ahead of time.
//
// A cluster either shares b, of which each block fetches half and multicasts it, or splits
// the depth of a single tile. Each 16-row strip of that is then summed and finished by one block.
//
//   ring             a slice has landed / every warp that got it, in either block, has read it
//   briefs           a tile's brief is written / its consumer's epilogue is done with it
//   turn (named)     the other consumer has issued its last product, so the ring is ours
//   staged[c][warp]  that warp's staging strips are free for consumer c, and hold c if it is read
//   received[warp]   the other blocks' parts of that warp's strip are in the inbox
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
  static constexpr int kThreads = kConsumers == 1 ? kWarpgroup + 64 : 3 * kWarpgroup;
};

// At most one of these exceeds 1.
struct Cluster {
  int rows = 1;    // 1 or 2 tiles, one above the other. Never 2 with a norm.
  int splits = 1;  // 1, 2 or 4 parts of the depth.

  FB_HOST_DEVICE int size() const { return rows * splits; }
};

struct Arguments {
  CUtensorMap a, b, c, out;
  GemmParams p;
  Cluster cluster;
  int band;      // Tiles go row by row through bands of this many columns of tiles.
  Region clear;  // Scratch to zero for later kernels.
};

struct Tile {
  int group, row, column;
};

// Maps a matrix of each group. One that the groups share is at coordinate 0 for them all.
inline CUtensorMap MapMatrix(const Matrix& matrix, int groups, int rows, int columns, int box_rows) {
  return MakeTensorMap(matrix.data, {{columns, 1, 64},
                                     {rows, matrix.stride, box_rows},
                                     {matrix.group_stride == 0 ? 1 : groups, matrix.group_stride}});
}

FB_DEVICE int GroupCoordinate(const Matrix& matrix, int group) {
  return matrix.group_stride == 0 ? 0 : group;
}

// Which tiles, and which slices of them, this block computes.
template <class Shape>
struct Schedule {
  int rank, cluster, clusters;
  int row_units, column_tiles;  // A unit is the tiles of one cluster.
  int tiles, first_step, steps;

  FB_DEVICE explicit Schedule(const Arguments& args) {
    const GemmParams& p = args.p;
    const Cluster& c = args.cluster;
    rank = blockIdx.x % c.size(), cluster = blockIdx.x / c.size(), clusters = gridDim.x / c.size();
    const int rows = __shfl_sync(kAllLanes, RowCount(p.row_count, 0, p.m), 0);
    row_units = CeilDiv(rows, c.rows * Shape::kRows);
    column_tiles = CeilDiv(p.n, Shape::kColumns);
    tiles = CeilDiv(p.groups * row_units * column_tiles - cluster, clusters);
    const int all_steps = CeilDiv(p.k, kDepth), split = c.splits > 1 ? rank : 0;
    first_step = all_steps * split / c.splits;
    steps = all_steps * (split + 1) / c.splits - first_step;
  }

  FB_DEVICE Tile At(const Arguments& args, int i) const {
    const unsigned unit = cluster + i * clusters, per_group = row_units * column_tiles;
    const unsigned group = unit / per_group, in_group = unit - group * per_group;
    const unsigned band = in_group / (args.band * row_units) * args.band;
    const unsigned in_band = in_group - band * row_units;
    const unsigned width = min(args.band, column_tiles - band);
    int row = in_band / width;
    const int column = band + in_band - row * width;
    if (args.p.descending) row = row_units - 1 - row;
    const Cluster& c = args.cluster;
    return {int(group), (row * c.rows + (rank & (c.rows - 1))) * Shape::kRows,
            column * Shape::kColumns};
  }
};

// A slice of a or b, which is kExtent rows or columns of the result wide.
template <int kExtent, bool kDepthIsRows>
struct Slice
    : std::conditional_t<kDepthIsRows, SwizzledTile<kDepth, kExtent>, SwizzledTile<kExtent, kDepth>> {
  static constexpr bool kTransposed = kDepthIsRows;

  static CUtensorMap Map(const Matrix& matrix, int groups, int extent, int depth, int sharers) {
    return MapMatrix(matrix, groups, kTransposed ? depth : extent, kTransposed ? extent : depth,
                     Slice::kRows / sharers);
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

  FB_DEVICE void Prefetch(const CUtensorMap& map, int group, int position, int k) {
    ForEachBox(position, k, 1, 0, [&](void*, int x, int y) {
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map, x, y, group);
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
  static constexpr bool kMaySplit = Shape::kConsumers == 1;

  struct Brief {
    Tile tile;
    float alpha, beta;
    alignas(16) float bias[Shape::kColumns];
    float norm_gamma[Shape::kColumns], norm_beta[Shape::kColumns];
  };

  struct Storage {
    SliceA a[Shape::kStages];
    SliceB b[Shape::kStages];
    // The consumers take turns, warp by warp. A block of a split needs only the first one or two,
    // and keeps its inbox in the rest.
    Strip staging[kMaySplit ? 7 : 4][Shape::kStrips];
    Brief brief[2];
    Ring<2> briefs;
    Ring<Shape::kStages> ring;
    Barrier staged[Shape::kConsumers][4], received[4];
  };

  const Arguments& args;
  const GemmParams& p = args.p;
  Storage& shared = SharedStorage<Storage>();
  const Schedule<Shape> schedule{args};

  FB_DEVICE int Sharers() const { return args.cluster.rows; }
  FB_DEVICE bool Splits() const { return kMaySplit && args.cluster.splits > 1; }
  FB_DEVICE int Owner(int warp) const { return warp & (args.cluster.splits - 1); }
  FB_DEVICE bool Finishes(int warp) const { return !Splits() || Owner(warp) == schedule.rank; }

  FB_DEVICE Strip* Staging(int warp) {
    return shared.staging[Splits() ? warp / args.cluster.splits : warp];
  }

  FB_DEVICE void Produce() {
    auto depth = [&](int step) { return (schedule.first_step + step) * kDepth; };
    auto start_slice = [&](Position at, const Tile& tile, int step) {
      shared.ring.AwaitEmpty(at);
      shared.b[at.stage].Load(args.b, GroupCoordinate(p.b, tile.group), tile.column, depth(step),
                              Sharers(), schedule.rank,
                              shared.ring.Expect(at, sizeof(SliceA) + sizeof(SliceB)));
    };
    if (schedule.tiles == 0) return;

    // The weights can be on their way while the previous kernel finishes.
    Tile tile = schedule.At(args, 0);
    const int early_steps = min(schedule.steps, Shape::kStages);
#pragma unroll 1
    for (int step = 0; step < early_steps; ++step) start_slice({step, 0}, tile, step);
    WaitForPreviousKernel();

    Position at;
    for (int i = 0; i < schedule.tiles; ++i) {
      if (i > 0) tile = schedule.At(args, i);
#pragma unroll 1
      for (int step = 0; step < schedule.steps; ++step, at.Advance()) {
        if (i > 0 || step >= early_steps) start_slice(at, tile, step);
        shared.a[at.stage].Load(args.a, GroupCoordinate(p.a, tile.group), tile.row, depth(step),
                                1, 0, Address(shared.ring.full[at.stage]));
      }
    }
  }

  // With few rows the time goes in waiting for weights, so those that the ring cannot hold yet go to
  // L2. With many rows, prefetching a, b or c measured no faster.
  FB_DEVICE void PrefetchWeights() {
    const Tile tile = schedule.At(args, 0);
#pragma unroll 1
    for (int step = Shape::kStages; step < min(schedule.steps, 16); ++step) {
      shared.b[0].Prefetch(args.b, GroupCoordinate(p.b, tile.group), tile.column,
                           (schedule.first_step + step) * kDepth);
    }
  }

  FB_DEVICE void WriteBriefs() {
    RingPosition<2> at;
    for (int i = 0; i < schedule.tiles; ++i, at.Advance()) {
      const Tile tile = schedule.At(args, i);
      Brief& brief = shared.brief[at.stage];
      auto fetch = [&](float* to, const Array& from) {
        float values[Shape::kColumns / 32];
        LoadColumns(values, from, tile.group, p.n, [&](int j) { return tile.column + 32 * j + Lane(); });
#pragma unroll
        for (int j = 0; j < Shape::kColumns / 32; ++j) to[32 * j + Lane()] = values[j];
      };
      shared.briefs.AwaitEmpty(at);
      fetch(brief.bias, p.bias);
      if (p.norm_gamma) fetch(brief.norm_gamma, p.norm_gamma), fetch(brief.norm_beta, p.norm_beta);
      __syncwarp();
      if (Elect()) {
        brief.tile = tile, brief.alpha = Alpha(p, tile.group), brief.beta = Beta(p, tile.group);
        shared.briefs.full[at.stage].arrive();
      }
    }
  }

  FB_DEVICE void Consume(int consumer, int warp) {
    WaitForPreviousKernel();
    if (consumer == 0 && schedule.tiles > 0 && Finishes(warp) && Elect()) Stage(0, warp);
    for (int i = consumer; i < schedule.tiles; i += Shape::kConsumers) {
      __syncwarp();
      Results acc = {};
      Pin(acc.values);
      if (Shape::kConsumers == 2 && i > 0) Sync(consumer, 2 * kWarpgroup);
      Multiply(i, consumer, acc);
      if constexpr (kMaySplit) {
        if (Splits()) SumSplits(warp, acc);
        if (!Finishes(warp)) return;
      }
      const auto at = RingPosition<2>::After(i);
      shared.briefs.AwaitFull(at);
      Finish(shared.brief[at.stage], i, warp, acc);
      __syncwarp();
      shared.briefs.Release(at);
      cute::tma_store_wait<0>();
      if (i + 1 < schedule.tiles && Elect()) Stage(i + 1, warp);
    }
    __syncwarp();
  }

  // Hands a warp's free staging strips to the consumer of tile i, with c loaded into them.
  FB_DEVICE void Stage(int i, int warp) {
    Barrier& staged = shared.staged[i % Shape::kConsumers][warp];
    if (!p.c) return staged.arrive();
    const Tile tile = schedule.At(args, i);
    if (Beta(p, tile.group) == 0) return staged.arrive();
    staged.arrive_and_expect_tx(Shape::kStrips * sizeof(Strip));
#pragma unroll
    for (int strip = 0; strip < Shape::kStrips; ++strip) {
#pragma unroll
      for (int column = 0; column < Shape::kColumns; column += 64) {
        cute::SM90_TMA_LOAD_3D::copy(&args.c, Address(staged), kLastUse,
                                     Staging(warp)[strip].Box(0, column),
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
      Arrive(consumer ^ 1, 2 * kWarpgroup);
    }
    cute::warpgroup_wait<0>();
    Pin(acc.values);
    release(previous);
  }

  // Sends a warp's strip to the block that owns it, or there adds the others' to it.
  FB_DEVICE void SumSplits(int warp, Results& acc) {
    const int others = args.cluster.splits - 1;
    auto inbox = [&](int slot, int i) -> float4& {
      auto* part = reinterpret_cast<float4*>(shared.staging + 5 - 2 * (others == 1 ? warp / 2 : slot));
      return part[i / 4 * 32 + Lane()];
    };
    float* const values = acc.values[0];
    if (!Finishes(warp)) {
      const int slot = ((schedule.rank - Owner(warp)) & others) - 1;
#pragma unroll
      for (int i = 0; i < Results::kValues; i += 4) {
        SendToBlock(Owner(warp), inbox(slot, i), values + i, shared.received[warp]);
      }
      return;
    }
    if (Elect()) shared.received[warp].arrive_and_expect_tx(others * 32 * sizeof(acc));
    shared.received[warp].wait(0);
    for (int slot = 0; slot < others; ++slot) {
#pragma unroll
      for (int i = 0; i < Results::kValues; i += 4) {
        const float4 x = inbox(slot, i);
        values[i] += x.x, values[i + 1] += x.y, values[i + 2] += x.z, values[i + 3] += x.w;
      }
    }
  }

  FB_DEVICE void Finish(const Brief& brief, int i, int warp, Results& acc) {
    const Tile& tile = brief.tile;
    auto parameter = [](const float* columns, int value) {
      const float2 pair = reinterpret_cast<const float2&>(columns[StripColumn(value & ~3)]);
      return value % 2 ? pair.y : pair.x;
    };
    acc.Scale(brief.alpha, [&](int value) { return parameter(brief.bias, value); });
    acc.template Activate<true>(p.activation);

    Strip* const staging = Staging(warp);
    const int round = i / Shape::kConsumers, consumer = i % Shape::kConsumers;
    shared.staged[consumer][warp].wait(round % 2);
    if (const float beta = brief.beta; beta != 0) {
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
      const int team = schedule.cluster / schedule.column_tiles;
      auto* slots = static_cast<typename Exchange::Slots*>(p.statistics) +
                    (team * Shape::kConsumers + consumer) * schedule.column_tiles;
      Exchange{slots, tile.column / Shape::kColumns, p.n, round}.Standardize(acc, p.epsilon);
      acc.ForEach([&](float& x, int, int value) {
        x = fmaf(x, parameter(brief.norm_gamma, value), parameter(brief.norm_beta, value));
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
  if (threadIdx.x == 0) {
    block.shared.briefs.Init(4);
    block.shared.ring.Init(4 * block.Sharers());
    for (int i = 0; i < 4 * kConsumers; ++i) block.shared.staged[i / 4][i % 4].init(1);
    for (Barrier& barrier : block.shared.received) barrier.init(1);
    cutlass::arch::fence_barrier_init();
  } else if (threadIdx.x == 32) {
    cute::prefetch_tma_descriptor(&args.a);
    cute::prefetch_tma_descriptor(&args.b);
    cute::prefetch_tma_descriptor(&args.out);
  }
  ReleaseNextKernel();
  __syncthreads();
  if (args.cluster.size() > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();

  if (warp >= 4 * kConsumers) {
    if constexpr (kConsumers == 2) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 4 * kConsumers) {
      if (Elect()) block.Produce();
    } else if (warp == 4 * kConsumers + 1) {
      if (B::kMaySplit && block.schedule.tiles > 0 && Elect()) block.PrefetchWeights();
      __syncwarp();
      block.WriteBriefs();
      WaitForPreviousKernel();
      Clear(args.clear, blockIdx.x * 32 + Lane(), gridDim.x * 32);
    }
    __syncwarp();
  } else {
    if constexpr (kConsumers == 2) cutlass::arch::warpgroup_reg_alloc<232>();
    block.Consume(warp / 4, warp % 4);
  }
  // A block's barriers must outlive the other block's arrivals on them.
  if (block.Sharers() > 1) cute::cluster_sync();
}

}  // namespace fb::hopper_gemm
