// The GEMM on the fp8 MMA of Ada and later GPUs.
#include <cute/arch/mma_sm89.hpp>

#include "kernels/gemm/portable.cuh"

namespace fb::portable_gemm {
namespace {

struct NativeFloat8Mma : PackedOperands<Float8> {
  FB_DEVICE static void Multiply(const A& a, const B& b, float* c) {
#pragma unroll
    for (int n = 0; n < 2; ++n, c += 4) {
      cute::SM89_16x8x32_F32E4M3E4M3F32_TN::fma(c[0], c[1], c[2], c[3], a.r[0], a.r[1], a.r[2],
                                                a.r[3], b.r[n], b.r[n + 2], c[0], c[1], c[2], c[3]);
    }
  }
};

template <TileShape kShape>
fb::Kernel<GemmParams> Row(const char* name) {
  using Loop = AlignedLoop<NativeFloat8Mma, Generation<89>, kShape>;
  // Ada's instruction keeps fewer bits of a sum than float32 has.
  auto accepts = [](const GemmParams& p, const Gpu& gpu) {
    return p.tf32 && AcceptsAligned(p, gpu);
  };
  return {{name, {DType::kFloat8}, 89, kAnyLaterSm}, Launch<Loop>, accepts, IsFastest<kShape>};
}

template <TileShape kShape>
fb::Kernel<GemmParams> FusedRow(const char* name) {
  using Loop = AlignedLoop<NativeFloat8Mma, Generation<89>, kShape>;
  auto accepts = [](const GemmParams& p, const Gpu& gpu) {
    return p.tf32 && AcceptsFused<kShape>(p, gpu);
  };
  return {
      {name, {DType::kFloat8}, 89, kAnyLaterSm}, LaunchFused<Loop>, accepts, PrefersFused<kShape>};
}

}  // namespace
}  // namespace fb::portable_gemm

template <>
fb::Table<fb::GemmParams> fb::GenerationRows<fb::GemmParams, 89>() {
  using namespace portable_gemm;
  return {
      Row<kWide>("gemm_sm89_aligned_128x256"),
      Row<kSquare>("gemm_sm89_aligned_128x128"),
      Row<kSmall>("gemm_sm89_aligned_64x64"),
      Row<kSliced>("gemm_sm89_aligned_32x32"),
      FusedRow<kFlat>("gemm_sm89_aligned_fused_128x128"),
      FusedRow<kSmallFlat>("gemm_sm89_aligned_fused_64x64"),
  };
}
