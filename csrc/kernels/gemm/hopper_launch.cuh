// Launches the Hopper GEMM.
#pragma once

#include "kernels/elementwise/clear.h"
#include "kernels/gemm/hopper.cuh"
#include "kernels/gemm/hopper_plan.cuh"

namespace fb::hopper_gemm {

template <class B>
void LaunchBlocks(const GemmParams& p, Context& context) {
  using Shape = typename B::Shape;
  static_assert((sizeof(typename B::Storage) + 1024) * Shape::kBlocksPerSm <= 228 << 10);
  static_assert(Shape::kTeams * 2 * sizeof(uint64_t) <= kMomentsBytesPerRow);
  static_assert(Shape::kTeams * 2 * sizeof(uint32_t) <= kMagnitudesBytesPerRow);
  const Plan plan = MakePlan<Shape>(p, context.gpu());
  auto strips = [&]<class Strip = typename B::Strip>(const Matrix& matrix) {
    return matrix ? MapMatrix<Strip>(p, matrix, p.m, p.n) : CUtensorMap{};
  };
  if (p.SpansRows()) ClearScratch(context);
  const Cluster& cluster = plan.division.cluster;
  // Early slices of b are queued ahead of the first of a. That pays only where loads are the limit.
  const int early_steps = !context.NextLaunchOverlaps() ? 0
                          : Shape::kColumns == 64       ? Shape::kStages
                                                        : 2;
  const int last_rows = B::SliceA::kTransposed ? 0 : p.m % Shape::kRows;
  Arguments args{B::SliceA::Map(p, p.a, p.m, B::SliceA::kRows),
                 last_rows ? B::SliceA::Map(p, p.a, p.m, last_rows) : CUtensorMap{},
                 B::SliceB::Map(p, p.b, p.n, B::SliceB::kRows / cluster.rows),
                 strips(p.c),
                 strips(p.out),
                 strips.template operator()<typename B::Finisher::ByteStrip>({p.quantized, p.n}),
                 strips(p.derivatives),
                 p,
                 plan.division,
                 early_steps,
                 context.TakeUncleared()};
  // Tiles that all run at once end no sooner for being fewer, and reading the count delays them.
  if (plan.is_one_wave) args.p.row_count = {};
  const int blocks = plan.division.clusters.divisor * cluster.size();
  Launch(context, Kernel<B>,
         {
             .blocks = blocks,
             .threads = Shape::kThreads,
             .shared_bytes = sizeof(typename B::Storage),
             .cluster = cluster.size(),
             .cooperative = p.SpansRows() && p.n > Shape::kColumns,
         },
         args);
}

// Takes the calls that IsTraining and have no transposed a. It has a file of its own to compile.
template <class Shape>
void LaunchTraining(const GemmParams& p, Context& context);

}  // namespace fb::hopper_gemm
