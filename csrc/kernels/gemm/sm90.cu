// The Hopper GEMM's tile shapes, the choice among them, and its launch.
#include <algorithm>

#include "kernels/common/clear.h"
#include "kernels/gemm/hopper.cuh"

namespace fb::hopper_gemm {
namespace {

// The cycles that a multiprocessor spends on each slice, and on the epilogue that nothing hides,
// fitted on an H100 to BERT's projections at widths 384 to 1024 and 32 to 16,384 rows.
struct Large : TileShape<128, 192, 4, 2> {
  static constexpr int kStepCycles = 768, kTailCycles = 3600;
};
struct Square : TileShape<128, 128, 5, 2> {
  static constexpr int kStepCycles = 550, kTailCycles = 3000;
};
struct Flat : TileShape<64, 128, 8, 2> {
  static constexpr int kStepCycles = 340, kTailCycles = 1800;
};
struct Small : TileShape<64, 64, 6, 1> {
  static constexpr int kStepCycles = 280, kTailCycles = 1000;
};
constexpr int kSplitCycles = 1200;

// On an H100, splitting BERT's depth of 768 gains nothing for one sequence, and sharing b gains
// 1% at that depth but loses 3% at 384.
constexpr int kMinSplitSteps = 8, kMinSharingSteps = 8;

// So much of b stays in L2 while all of a passes by.
constexpr int kBandColumns = 4096;

struct Plan {
  Cluster cluster;
  int clusters, band;
  int64_t cycles;
};

template <class Shape>
Plan MakePlan(const GemmParams& p, const Gpu& gpu) {
  const int row_tiles = CeilDiv(p.m, Shape::kRows), column_tiles = CeilDiv(p.n, Shape::kColumns);
  const int64_t tiles = int64_t{p.groups} * row_tiles * column_tiles;
  const int steps = CeilDiv(p.k, kDepth);
  const bool norm = bool(p.norm_gamma);
  const int sms = std::min(gpu.multiprocessors, kMaxExchangingBlocks);

  Cluster cluster;
  if (Shape::kConsumers == 1) {
    while (cluster.splits < 4 && 2 * cluster.splits * tiles <= sms &&
           steps >= 2 * cluster.splits * kMinSplitSteps) {
      cluster.splits *= 2;
    }
  } else if (!norm && steps >= kMinSharingSteps && tiles > sms && (row_tiles % 2 == 0 || row_tiles > 32)) {
    cluster.rows = 2;
  }

  const int64_t units = int64_t{p.groups} * CeilDiv(row_tiles, cluster.rows) * column_tiles;
  int clusters = sms * Shape::kBlocksPerSm / cluster.size();
  // The tiles of a row wait for each other, so they must be in the same wave.
  if (norm) clusters -= clusters % column_tiles;
  clusters = std::min<int64_t>(clusters, units);
  const int band = norm ? column_tiles : std::min(column_tiles, kBandColumns / Shape::kColumns);

  // Blocks that share a multiprocessor do not run in step, so their waves need not be whole.
  const double waves = Shape::kBlocksPerSm > 1 && tiles > sms ? double(tiles) / sms + 0.5
                                                              : CeilDiv(units, clusters);
  return {cluster, clusters, band,
          int64_t(waves * CeilDiv(steps, cluster.splits) * Shape::kStepCycles) + Shape::kTailCycles +
              (cluster.splits > 1) * kSplitCycles};
}

// Transposed operands are rare in an encoder, so only two shapes are compiled for them.
template <class Shape>
constexpr bool kTransposes = std::is_same_v<Shape, Square> || std::is_same_v<Shape, Small>;

template <class Shape>
bool Accepts(const GemmParams& p, const Gpu& gpu) {
  // All blocks of a normalised row must run at once.
  if (p.norm_gamma && 2 * CeilDiv(p.n, Shape::kColumns) > std::min(gpu.multiprocessors, 128)) return false;
  const int64_t tiles =
      int64_t{p.groups} * CeilDiv(p.m, Shape::kRows) * CeilDiv(p.n, Shape::kColumns);
  return p.k > 0 && p.n % 8 == 0 && p.out.dtype == p.dtype() && tiles <= kMaxExtent / 2 &&
         p.a.IsAligned() && p.b.IsAligned() && p.c.IsAligned() && p.out.IsAligned() &&
         (kTransposes<Shape> || !(p.transpose_a || p.transpose_b));
}

template <class Shape>
bool Prefers(const GemmParams& p, const Gpu& gpu) {
  auto cycles = [&]<class S>(S) { return Accepts<S>(p, gpu) ? MakePlan<S>(p, gpu).cycles : INT64_MAX; };
  return cycles(Shape{}) ==
         std::min({cycles(Large{}), cycles(Square{}), cycles(Flat{}), cycles(Small{})});
}

template <class B>
void LaunchBlocks(const GemmParams& p, Context& context) {
  using Shape = typename B::Shape;
  static_assert((sizeof(typename B::Storage) + 1024) * Shape::kBlocksPerSm <= 228 << 10);
  static_assert(Shape::kConsumers * 2 * sizeof(uint64_t) <= kStatisticsBytesPerRow);
  const Plan plan = MakePlan<Shape>(p, context.gpu());
  auto strips = [&](const Matrix& matrix) {
    return MapMatrix(matrix, p.groups, p.m, p.n, 16);
  };
  if (p.norm_gamma) ClearScratch(context);
  const Arguments args{B::SliceA::Map(p.a, p.groups, p.m, p.k, 1),
                       B::SliceB::Map(p.b, p.groups, p.n, p.k, plan.cluster.rows),
                       p.c ? strips(p.c) : CUtensorMap{},
                       strips(p.out),
                       p,
                       plan.cluster,
                       plan.band, 
                       context.TakeUncleared()};
  const int size = plan.cluster.size();
  Launch(context, Kernel<B>,
         {plan.clusters * size, Shape::kThreads, sizeof(typename B::Storage), size}, args);
}

template <class Shape>
void LaunchShape(const GemmParams& p, Context& context) {
  VisitHalf(p.dtype(), [&]<class T>(T) {
    if constexpr (kTransposes<Shape>) {
      if (p.transpose_a && p.transpose_b) return LaunchBlocks<Block<T, Shape, true, true>>(p, context);
      if (p.transpose_a) return LaunchBlocks<Block<T, Shape, true, false>>(p, context);
      if (p.transpose_b) return LaunchBlocks<Block<T, Shape, false, true>>(p, context);
    }
    LaunchBlocks<Block<T, Shape, false, false>>(p, context);
  });
}

template <class Shape>
fb::Kernel<GemmParams> Row(const char* name) {
  return {{name, kHalfDTypes, 90, 90}, LaunchShape<Shape>, Accepts<Shape>, Prefers<Shape>};
}

}  // namespace
}  // namespace fb::hopper_gemm

fb::Table<fb::GemmParams> fb::GemmKernelsSm90() {
  using namespace hopper_gemm;
  return {Row<Large>("gemm_sm90_128x192"), Row<Square>("gemm_sm90_128x128"),
          Row<Flat>("gemm_sm90_64x128"), Row<Small>("gemm_sm90_64x64")};
}
