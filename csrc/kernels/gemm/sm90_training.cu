// The Hopper GEMM's kernels for training.
#include "kernels/gemm/hopper_launch.cuh"

namespace fb::hopper_gemm {

// Only a call that saves can have a norm. The largest tile has no registers for both.
constexpr Steps kTransposed{.fixed = true, .adds = true, .stores_floats = true};
constexpr Steps kDifferentiating{
    .fixed = true, .adds = true, .stores_floats = true, .training = Training::kDifferentiates};
template <class Shape>
constexpr Steps kSaving{
    .fixed = std::is_same_v<Shape, Large>, .stores_floats = true, .training = Training::kSaves};

template <class Shape>
void LaunchTraining(const GemmParams& p, Context& context) {
  VisitHalf(p.dtype(), [&]<class T>(T) {
    if (p.arguments) {
      LaunchBlocks<Block<T, 2, Shape, false, false, kSaving<Shape>>>(p, context);
    } else if (p.slope == Activation::kNone) {
      LaunchBlocks<Block<T, 2, Shape, false, true, kTransposed>>(p, context);
    } else {
      LaunchBlocks<Block<T, 2, Shape, false, true, kDifferentiating>>(p, context);
    }
  });
}

template void LaunchTraining<Large>(const GemmParams&, Context&);
template void LaunchTraining<Square>(const GemmParams&, Context&);
template void LaunchTraining<Small>(const GemmParams&, Context&);

}  // namespace fb::hopper_gemm
