// The Hopper GEMM's kernels and their registry rows.
#include "kernels/gemm/hopper_launch.cuh"

namespace fb::hopper_gemm {
namespace {

// The epilogues of a quantised encoder layer. On an H100, specialising them makes BERT-base 10%
// faster. Its two norms share one kernel, since a layer barely fits the instruction cache.
using enum Stage;
using Int8ToFloats = FixedStages<DType::kInt8, Scaling::kNone, kScaleRows, kStoreFloats>;
using Float8ToFloats = FixedStages<DType::kFloat8, Scaling::kNone, kStoreFloats>;
using GeluToFloat8 = FixedStages<DType::kFloat8, Scaling::kStaticFloat8, kActivate, kQuantize>;
using GeluToInt8 = FixedStages<DType::kInt8, Scaling::kHadamard, kScaleRows, kActivate, kQuantize>;
template <DType kOperands, Scaling kScaling>
using NormTo = FixedStages<kOperands, kScaling, kAdd, kLayerNorm, kStoreFloats, kQuantize>;
using NormToFloat8 = NormTo<DType::kFloat8, Scaling::kStaticFloat8>;
// It takes both int8 and fp8 operands.
struct NormToInt8 : NormTo<DType::kInt8, Scaling::kHadamard> {
  FB_HOST_DEVICE static DType OperandsOf(const GemmParams& p) { return p.a.dtype; }
  FB_HOST_DEVICE static bool Has(const GemmParams& p, Stage stage) {
    return stage == kScaleRows ? p.Has(stage) : Lists(stage);
  }
};

// Launches the first kernel whose stages are the call's.
template <class T, class Shape, class... Choices>
void LaunchFirstOf(const GemmParams& p, Context& context) {
  auto launched = [&]<class Stages>(Stages) {
    if (!Computes<Stages>(p)) return false;
    using Floats = std::conditional_t<Stages::kFixed && !Stages::Lists(kStoreFloats), BFloat16, T>;
    LaunchBlocks<Block<Floats, 1, Shape, false, true, Stages>>(p, context);
    return true;
  };
  (... || launched(Choices{})) || launched(RuntimeStages{});
}

template <class T, class Shape>
void Launch8Bit(const GemmParams& p, Context& context) {
  if constexpr (Shape::kColumns == 64) {
    // One sequence is 20% faster if its four GEMMs share a kernel, and so the instruction cache.
    LaunchFirstOf<T, Shape>(p, context);
  } else if constexpr (Shape::kConsumerGroups == 2) {
    LaunchFirstOf<T, Shape, Int8ToFloats, Float8ToFloats, GeluToFloat8, NormToFloat8>(p, context);
  } else {
    LaunchFirstOf<T, Shape, Int8ToFloats, Float8ToFloats, GeluToFloat8, NormToFloat8, GeluToInt8,
                  NormToInt8>(p, context);
  }
}

template <class Shape>
void LaunchShape(const GemmParams& p, Context& context) {
  VisitHalf(HalfDType(p), [&]<class T>(T) {
    if constexpr (kSupports8Bit<Shape>) {
      if (SizeOf(p.dtype()) == 1) return Launch8Bit<T, Shape>(p, context);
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
  constexpr DTypeSet kDTypes = kSupports8Bit<Shape> ? kHalfDTypes | kByteDTypes : kHalfDTypes;
  return {{name, kDTypes, 90, 90}, LaunchShape<Shape>, Accepts<Shape>, Prefers<Shape>};
}

}  // namespace
}  // namespace fb::hopper_gemm

template <>
fb::Table<fb::GemmParams> fb::GenerationRows<fb::GemmParams, 90>() {
  using namespace hopper_gemm;
  return {
      Row<Large>("gemm_sm90_128x192"),
      Row<Square>("gemm_sm90_128x128"),
      Row<LargeCooperative>("gemm_sm90_128x192_together"),
      Row<SquareCooperative>("gemm_sm90_128x128_together"),
      Row<MediumCooperative>("gemm_sm90_128x96_together"),
      Row<NarrowCooperative>("gemm_sm90_128x64_together"),
      Row<Small>("gemm_sm90_64x64"),
  };
}
