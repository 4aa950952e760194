// The Hopper GEMM's kernels for training.
#include "kernels/gemm/hopper_launch.cuh"

namespace fb::hopper_gemm {

constexpr Steps kSaving{.fixed = true, .stores_floats = true, .training = Training::kSavesSlopes};
constexpr Steps kAdding{.fixed = true, .adds = true, .stores_floats = true};
constexpr Steps kMultiplying{
    .fixed = true, .adds = true, .stores_floats = true, .training = Training::kMultiplies};

template <class Shape>
void LaunchTraining(const GemmParams& p, Context& context) {
  VisitHalf(p.dtype(), [&]<class T>(T) {
    if constexpr (kSavesSlopes<Shape>) {
      if (p.slopes) return LaunchBlocks<Block<T, 2, Shape, false, false, kSaving>>(p, context);
    }
    if (!p.multiplies) {
      LaunchBlocks<Block<T, 2, Shape, false, true, kAdding>>(p, context);
    } else {
      LaunchBlocks<Block<T, 2, Shape, false, true, kMultiplying>>(p, context);
    }
  });
}

template void LaunchTraining<Large>(const GemmParams&, Context&);
template void LaunchTraining<Square>(const GemmParams&, Context&);
template void LaunchTraining<LargeTogether>(const GemmParams&, Context&);
template void LaunchTraining<SquareTogether>(const GemmParams&, Context&);
template void LaunchTraining<MediumTogether>(const GemmParams&, Context&);
template void LaunchTraining<NarrowTogether>(const GemmParams&, Context&);
template void LaunchTraining<Small>(const GemmParams&, Context&);

}  // namespace fb::hopper_gemm
