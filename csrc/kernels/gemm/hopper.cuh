// GEMM for Hopper, with the whole epilogue fused, the layer norm and quantising included.
//
// Needs operands and results of 8 or 16 bits, whose rows are whole units of 16 bytes. Only 8-bit
// operands give 8-bit results.
//
// Blocks are persistent. A producer warp streams 128-byte slices of a and b through a ring with
// TMA. Two consumer warpgroups either take alternate tiles, so that one's epilogue hides behind the
// other's products, or share each tile. The smallest tile has one consumer, and two blocks to a
// multiprocessor. One more warp briefs the consumers: it fetches each tile's scalars and per-column
// parameters ahead of time.
//
// A cluster either shares b, of which each block fetches half and multicasts it, or splits
// the depth of a single tile. Each 16-row strip of that is then summed and finished by one block.
//
//   ring             a slice has landed / every warp that got it, in either block, has read it
//   briefs           a tile's brief is written / its team's epilogue is done with it
//   turn (named)     the other team has issued its last product, so the ring is ours
//   staged[t][warp]  that warp's staging strips are free for team t, and hold c if it is read
//   received[warp]   the other blocks' parts of that warp's strip are in the inbox
#pragma once

#include "kernels/gemm/hopper_epilogue.cuh"

namespace fb::hopper_gemm {

// c and out are of type Element, and so are a and b unless they have 8 bits.
template <class Element, int kItemBytes, class TileShape, bool kTransposeA, bool kTransposeB,
          class Stages = CallsStages>
struct Block {
  using T = Element;
  using Shape = TileShape;
  using SliceA = Slice<kItemBytes, Shape::kRows, kTransposeA>;
  using SliceB = Slice<kItemBytes, Shape::kColumns, !kTransposeB>;
  using Position = RingPosition<Shape::kStages>;
  static constexpr int kDepth = kSliceBytes / kItemBytes;
  static constexpr bool kMaySplit = Shape::kConsumers == 1, kScaled = kItemBytes == 1;
  using Finisher = Epilogue<T, Shape, kScaled, Stages>;
  using Strip = typename Finisher::Strip;
  using Results = typename Finisher::Results;
  // Consumers that share a tile have the registers to keep rotated results through the next tile's
  // products, by when the other blocks' magnitudes have long arrived.
  static constexpr bool kDefers = Shape::kTeamSize == 2 && Stages::kScaling == Scaling::kHadamard;

  struct Storage {
    SliceA a[Shape::kStages];
    SliceB b[Shape::kStages];
    // Teams take turns, warp by warp. A block of a split needs only the first one or two,
    // and keeps its inbox in the rest.
    Strip staging[kMaySplit ? 7 : Shape::kTeamWarps][Shape::kStrips];
    Brief<Shape, kScaled> brief[2];
    Ring<2> briefs;
    Ring<Shape::kStages> ring;
    Barrier staged[Shape::kTeams][Shape::kTeamWarps], received[4];

    FB_DEVICE void Init(int sharers) {
      briefs.Init(32, 32 * Shape::kTeamWarps);
      ring.Init(1, Shape::kTeamWarps * sharers);
      for (auto& team : staged) {
        for (Barrier& barrier : team) barrier.init(1);
      }
      for (Barrier& barrier : received) barrier.init(1);
      cutlass::arch::fence_barrier_init();
    }
  };

  const Arguments& args;
  const GemmParams& p = args.p;
  Storage& shared = SharedStorage<Storage>();
  const Schedule<Shape> schedule{p, args.division};

  FB_DEVICE int Sharers() const { return args.division.cluster.rows; }
  FB_DEVICE bool Splits() const { return kMaySplit && args.division.cluster.splits > 1; }
  FB_DEVICE int Owner(int warp) const { return warp & (args.division.cluster.splits - 1); }
  FB_DEVICE bool Finishes(int warp) const { return !Splits() || Owner(warp) == schedule.rank; }

  FB_DEVICE Strip* Staging(int warp) {
    return shared.staging[Splits() ? warp >> args.division.cluster.splits / 2 : warp];
  }

  // The ring barely covers a load's latency, so a free stage must get its loads at once. A whole
  // warp runs this, since that keeps TMA's operands in uniform registers.
  FB_DEVICE void Produce() {
    if (schedule.tiles == 0) return;
    Storage& to = Held(shared);
    Tile tile;
    int rows, a_group, b_group;
    const CUtensorMap* a;
    auto aim = [&](int i) {
      tile = schedule.At(i);
      // No result needs the rows past the end of a, so they keep what the stage held. On an H100,
      // filling them with zeros makes one row times 4,096 x 4,096 take 20 us, against 10.
      rows = kTransposeA ? Shape::kRows : min(max(p.m - tile.row, 0), Shape::kRows);
      a = rows == Shape::kRows ? &args.a : &args.last_a;
      a_group = GroupCoordinate(p.a, tile.group);
      b_group = GroupCoordinate(p.b, tile.group);
    };
    auto depth = [&](int step) { return (schedule.first_step + step) * kDepth; };
    auto expect = [&](Position at) { to.ring.Expect(at, rows * kSliceBytes + sizeof(SliceB)); };
    auto load_a = [&](Position at, int step) {
      if (rows == 0) return;
      to.a[at.stage].Load(*a, a_group, tile.row, depth(step), 1, 0,
                          Address(to.ring.full[at.stage]));
    };
    auto load_b = [&](Position at, int step) {
      to.b[at.stage].Load(args.b, b_group, tile.column, depth(step), Sharers(), schedule.rank,
                          Address(to.ring.full[at.stage]));
    };

    aim(0);
    const int early_steps = min(schedule.steps, args.early_steps);
#pragma unroll 1
    for (int step = 0; step < early_steps; ++step) {
      if (Elect()) expect({step}), load_b({step}, step);
    }
    WaitForPreviousKernel();
    Position at;
    int step = 0;
#pragma unroll 1
    for (; step < early_steps; ++step, at.Advance()) {
      if (Elect()) load_a(at, step);
    }
    for (int i = 0; i < schedule.tiles; ++i, step = 0) {
      if (i > 0) aim(i);
#pragma unroll 1
      for (; step < schedule.steps; ++step, at.Advance()) {
        to.ring.AwaitEmpty(at);
        if (Elect()) expect(at), load_a(at, step), load_b(at, step);
      }
    }
  }

  // With few rows the time goes in waiting for weights, so those that the ring cannot hold yet go
  // to L2. With many rows, prefetching a, b or c measured no faster.
  FB_DEVICE void PrefetchWeights() {
    const Tile tile = schedule.At(0);
#pragma unroll 1
    for (int step = Shape::kStages; step < min(schedule.steps, 16); ++step) {
      shared.b[0].Prefetch(args.b, GroupCoordinate(p.b, tile.group), tile.column,
                           (schedule.first_step + step) * kDepth);
    }
  }

  FB_DEVICE void WriteBriefs() {
    RingPosition<2> at;
    for (int i = 0; i < schedule.tiles; ++i, at.Advance()) {
      const Tile tile = schedule.At(i);
      shared.briefs.AwaitEmpty(at);
      shared.brief[at.stage].Write(p, tile);
      shared.briefs.full[at.stage].arrive();
    }
  }

  FB_DEVICE void Consume(int team, int warp) {
    WaitForPreviousKernel();
    auto finisher = [&](int i) { return Finisher{args, schedule, i, warp}; };
    auto pass_staging = [&](int to) {
      if (!Finisher::kUsesStaging) return;
      cute::tma_store_wait<0>();
      if (to < schedule.tiles && Elect()) HandOverStaging(to, warp);
      __syncwarp();
    };
    if (team == 0 && Finishes(warp)) pass_staging(0);

    // Rotated results stay here until their rows' scales are known.
    Results acc;
    Tile tile;
    float scales[Results::kRows];
    auto find_scales = [&](int i) { finisher(i).FindScales(tile, scales); };
    auto store_hadamard = [&](int i) { finisher(i).StoreHadamard(acc, tile, scales); };
    for (int i = team; i < schedule.tiles; i += Shape::kTeams) {
      __syncwarp();
      const auto at = RingPosition<2>::After(i);
      // A single team ends its last tile while the tensor cores work on this one.
      auto midway = [&] {
        if (Shape::kTeams == 1 && i > 0) pass_staging(i);
        if (kDefers && i > 0) find_scales(i - 1);
      };
      auto compute = [&]<class Operand>(Operand) {
        Accumulator<Shape::kStrips, Shape::kColumns, Sum<Operand>> sums = {};
        Multiply<Operand>(i, team, warp, sums, midway, [&] {
          if (kDefers && i > 0) store_hadamard(i - 1);
        });
        // Fixed stages start with the conversion, so that it overlaps with the rest.
        if (Stages::kFixed) shared.briefs.AwaitFull(at);
        acc.Convert(sums);
      };
      if constexpr (kScaled) {
        VisitByte(Stages::OperandsOf(p), compute);
      } else {
        compute(T{});
      }
      if constexpr (kMaySplit) {
        if (Splits()) SumSplits(warp, acc);
        if (!Finishes(warp)) return;
      }
      if (!Stages::kFixed) shared.briefs.AwaitFull(at);
      const auto& brief = shared.brief[at.stage];
      if (finisher(i).Finish(acc, brief, Staging(warp), shared.staged[team][warp])) {
        tile = brief.tile;
        if (!kDefers) find_scales(i), store_hadamard(i);
      }
      __syncwarp();
      shared.briefs.ReleaseByLane(at);
      if (Shape::kTeams > 1) pass_staging(i + 1);
    }
    __syncwarp();
    if (const int last = schedule.tiles - 1; kDefers && last >= 0) {
      find_scales(last), store_hadamard(last);
    }
    cute::tma_store_wait<0>();
  }

  // Hands a warp's free staging strips to the team of tile i, with c loaded into them.
  FB_DEVICE void HandOverStaging(int i, int warp) {
    Barrier& staged = shared.staged[i % Shape::kTeams][warp];
    if (!p.c) return staged.arrive();
    const Tile tile = schedule.At(i);
    if (Beta(p, tile.group) == 0) return staged.arrive();
    staged.arrive_and_expect_tx(Shape::kStrips * sizeof(Strip));
#pragma unroll
    for (int strip = 0; strip < Shape::kStrips; ++strip) {
#pragma unroll
      for (int column = 0; column < Shape::kColumns; column += Strip::kChunkColumns) {
        cute::SM90_TMA_LOAD_3D::copy(&args.c, Address(staged), kLastUse,
                                     Staging(warp)[strip].Box(0, column), tile.column + column,
                                     tile.row + Shape::StripStart(warp, strip),
                                     GroupCoordinate(p.c, tile.group));
      }
    }
  }

  // Calls `midway` once the fourth step's products are issued, and `meanwhile` once the last are.
  template <class Operand, class Sums, class Midway, class F>
  FB_DEVICE void Multiply(int i, int team, int warp, Sums& acc, Midway midway, F meanwhile) {
    using Mma = Wgmma<Operand, Shape::kColumns, SliceA::kTransposed, SliceB::kTransposed>;
    Pin(acc.values);
    if (Shape::kTeams == 2 && i > 0) Sync(team, 2 * kWarpgroup);
    const bool releases = Lane() < Sharers();
    auto release = [&](Position done) {
      if constexpr (kMaySplit) return shared.ring.Release(done);
      shared.ring.empty[done.stage].arrive(Lane(), releases);
    };
    // How far into a slice the one before is freed. On an H100, halfway gains 8-bit models 0.7%.
    constexpr int kReleaseDepth = kScaled ? kDepth / 2 : kDepth;
    Position at = Position::After(i * schedule.steps), previous;
    for (int step = 0; step < schedule.steps; ++step, previous = at, at.Advance()) {
      shared.ring.AwaitFull(at);
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < kDepth; k += Mma::kDepth) {
#pragma unroll
        for (int strip = 0; strip < Shape::kStrips; ++strip) {
          Mma::Multiply(shared.a[at.stage].Operand(Shape::StripStart(warp & ~3, strip), k),
                        shared.b[at.stage].Operand(0, k), acc.values[strip], true);
        }
        if (k + Mma::kDepth == kReleaseDepth) {
          cute::warpgroup_commit_batch();
          cute::warpgroup_wait<1>();
          if (step > 0) release(previous);
        }
      }
      if (kReleaseDepth < kDepth) cute::warpgroup_commit_batch();
      if (Shape::kTeams == 1 && step == min(3, schedule.steps - 1)) midway();
    }
    if (Shape::kTeams == 2 && i + 1 < schedule.tiles) {
      Arrive(team ^ 1, 2 * kWarpgroup);
    }
    meanwhile();
    cute::warpgroup_wait<0>();
    Pin(acc.values);
    release(previous);
  }

  // Sends a warp's strip to the block that owns it, or there adds the others' to it.
  FB_DEVICE void SumSplits(int warp, Results& acc) {
    const int others = args.division.cluster.splits - 1;
    auto inbox = [&](int slot, int i) -> float4& {
      auto* part =
          reinterpret_cast<float4*>(shared.staging + 5 - 2 * (others == 1 ? warp / 2 : slot));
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
};

template <class B>
__global__ void __launch_bounds__(B::Shape::kThreads, B::Shape::kBlocksPerSm)
    Kernel(NextKernel next, const __grid_constant__ Arguments args) {
  constexpr int kConsumers = B::Shape::kConsumers;
  if (threadIdx.x == 0) {
    SharedStorage<typename B::Storage>().Init(args.division.cluster.rows);
  } else if (threadIdx.x == 32) {
    cute::prefetch_tma_descriptor(&args.b);
    cute::prefetch_tma_descriptor(&args.a);
    if (!B::SliceA::kTransposed && args.p.m % B::Shape::kRows)
      cute::prefetch_tma_descriptor(&args.last_a);
    if (args.p.out) cute::prefetch_tma_descriptor(&args.out);
    if (args.p.quantized) cute::prefetch_tma_descriptor(&args.quantized);
  }
  next.Release();
  __syncwarp();
  B block{args};
  const int warp = Warp();
  __syncthreads();
  if (args.division.cluster.size() > 1) cute::cluster_arrive_relaxed(), cute::cluster_wait();

  if (warp >= 4 * kConsumers) {
    if constexpr (kConsumers == 2) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 4 * kConsumers) {
      block.Produce();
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
    block.Consume(warp / B::Shape::kTeamWarps, warp % B::Shape::kTeamWarps);
  }
  // A block's barriers must outlive the other block's arrivals on them.
  if (block.Sharers() > 1) cute::cluster_sync();
}

}  // namespace fb::hopper_gemm
