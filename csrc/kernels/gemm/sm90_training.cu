// The Hopper GEMM's kernels for training.
#include "kernels/gemm/hopper_launch.cuh"

namespace fb::hopper_gemm {

using Saving = FloatStages<Stage::kSaveDerivatives>;
using Adding = FloatStages<Stage::kAdd>;
using Multiplying = FloatStages<Stage::kMultiply>;

template <class Shape>
void LaunchTraining(const GemmParams& p, Context& context) {
  VisitHalf(p.dtype(), [&]<class T>(T) {
    if constexpr (kSavesDerivatives<Shape>) {
      if (p.derivatives) return LaunchBlocks<Block<T, 2, Shape, false, false, Saving>>(p, context);
    }
    if (!p.multiplies) {
      LaunchBlocks<Block<T, 2, Shape, false, true, Adding>>(p, context);
    } else {
      LaunchBlocks<Block<T, 2, Shape, false, true, Multiplying>>(p, context);
    }
  });
}

template void LaunchTraining<Large>(const GemmParams&, Context&);
template void LaunchTraining<Square>(const GemmParams&, Context&);
template void LaunchTraining<LargeCooperative>(const GemmParams&, Context&);
template void LaunchTraining<SquareCooperative>(const GemmParams&, Context&);
template void LaunchTraining<MediumCooperative>(const GemmParams&, Context&);
template void LaunchTraining<NarrowCooperative>(const GemmParams&, Context&);
template void LaunchTraining<Small>(const GemmParams&, Context&);

}  // namespace fb::hopper_gemm
