// The Hopper GEMM's kernels and their registry rows.
#include "kernels/gemm/hopper_launch.cuh"

namespace fb::hopper_gemm {
namespace {

// The epilogues of a quantised encoder layer. On an H100, kernels of their own make BERT-base 10%
// faster. Its two norms share one, since a layer's instructions hardly fit the cache.
template <DType kOperands>
constexpr Steps kToFloats{.fixed = true,
                          .operands = kOperands,
                          .scales_rows = kOperands == DType::kInt8,
                          .stores_floats = true};
constexpr Steps kGeluToFloat8{
    .fixed = true,
    .operands = DType::kFloat8,
    .activation = Activation::kGelu,
    .scaling = Scaling::kStaticFloat8,
};
constexpr Steps kGeluToInt8{
    .fixed = true,
    .scales_rows = true,
    .activation = Activation::kGelu,
    .scaling = Scaling::kRotated,
};
constexpr Steps kNormToFloat8{
    .fixed = true,
    .operands = DType::kFloat8,
    .adds = true,
    .norms = true,
    .stores_floats = true,
    .scaling = Scaling::kStaticFloat8,
};
constexpr Steps kNormToInt8{
    .fixed = true,
    .adds = true,
    .norms = true,
    .stores_floats = true,
    .scaling = Scaling::kRotated,
    .either_operands = true,
};

// Launches the first kernel whose steps are the call's.
template <class T, class Shape, Steps... kChoices>
void LaunchFirstOf(const GemmParams& p, Context& context) {
  auto launched = [&]<Steps kSteps>() {
    if (Steps::Of(p, kSteps.fixed) != kSteps.For(p)) return false;
    using Floats = std::conditional_t<kSteps.fixed && !kSteps.stores_floats, BFloat16, T>;
    LaunchBlocks<Block<Floats, 1, Shape, false, true, kSteps>>(p, context);
    return true;
  };
  (... || launched.template operator()<kChoices>());
}

template <class T, class Shape>
void LaunchBytes(const GemmParams& p, Context& context) {
  constexpr Steps kInt8 = kToFloats<DType::kInt8>, kFloat8 = kToFloats<DType::kFloat8>, kAny;
  if constexpr (Shape::kColumns == 64) {
    // One sequence is 20% faster if its four products run the same instructions.
    LaunchFirstOf<T, Shape, kAny>(p, context);
  } else if constexpr (Shape::kTeams == 2) {
    LaunchFirstOf<T, Shape, kInt8, kFloat8, kGeluToFloat8, kNormToFloat8, kAny>(p, context);
  } else {
    LaunchFirstOf<T, Shape, kInt8, kFloat8, kGeluToFloat8, kNormToFloat8, kGeluToInt8, kNormToInt8,
                  kAny>(p, context);
  }
}

template <class Shape>
void LaunchShape(const GemmParams& p, Context& context) {
  VisitHalf(HalfDType(p), [&]<class T>(T) {
    if constexpr (kTakesBytes<Shape>) {
      if (SizeOf(p.dtype()) == 1) return LaunchBytes<T, Shape>(p, context);
    }
    if constexpr (kTransposesA<Shape>) {
      if (p.transpose_a && p.transpose_b)
        return LaunchBlocks<Block<T, 2, Shape, true, true>>(p, context);
      if (p.transpose_a) return LaunchBlocks<Block<T, 2, Shape, true, false>>(p, context);
    }
    if (IsTraining(p)) return LaunchTraining<Shape>(p, context);
    LaunchBlocks<Block<T, 2, Shape, false, false>>(p, context);
  });
}

template <class Shape>
fb::Kernel<GemmParams> Row(const char* name) {
  constexpr DTypeSet kDTypes = kTakesBytes<Shape> ? kHalfDTypes | kByteDTypes : kHalfDTypes;
  return {{name, kDTypes, 90, 90}, LaunchShape<Shape>, Accepts<Shape>, Prefers<Shape>};
}

}  // namespace
}  // namespace fb::hopper_gemm

fb::Table<fb::GemmParams> fb::GemmKernelsSm90() {
  using namespace hopper_gemm;
  return {
      Row<Large>("gemm_sm90_128x192"),
      Row<Square>("gemm_sm90_128x128"),
      Row<LargeTogether>("gemm_sm90_128x192_together"),
      Row<SquareTogether>("gemm_sm90_128x128_together"),
      Row<MediumTogether>("gemm_sm90_128x96_together"),
      Row<NarrowTogether>("gemm_sm90_128x64_together"),
      Row<Small>("gemm_sm90_64x64"),
  };
}
