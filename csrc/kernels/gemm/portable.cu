// The portable GEMM's registry rows.
#include "kernels/gemm/portable.cuh"

namespace fb::portable_gemm {
namespace {

using Arch = Generation<FB_SM>;

template <TileShape kShape>
fb::Kernel<GemmParams> AlignedRow(const char* name) {
  auto launch = [](const GemmParams& p, Context& context) {
    if (p.dtype() == DType::kInt8)
      return Launch<AlignedLoop<Int8Mma<Arch>, Arch, kShape>>(p, context);
    VisitHalfMma<Arch>(p.dtype(),
                       [&]<class Mma>(Mma) { Launch<AlignedLoop<Mma, Arch, kShape>>(p, context); });
  };
  return {{name, Arch::kHalves | kInt8DType, FB_SM, kAnyLaterSm},
          launch,
          AcceptsAligned,
          IsFastest<kShape>};
}

template <int kTile>
fb::Kernel<GemmParams> GeneralRow(const char* name) {
  auto launch = [](const GemmParams& p, Context& context) {
    VisitMma<Arch>(p.dtype(), p.tf32,
                   [&]<class Mma>(Mma) { Launch<GeneralLoop<Mma, Arch, kTile>>(p, context); });
  };
  auto prefers = [](const GemmParams& p, const Gpu& gpu) {
    return kTile == 64 ||
           (p.m > 64 && p.n > 64 && 2 * Tiles(p, kTile, kTile) > gpu.multiprocessors);
  };
  return {{name, Arch::kFloats | kByteDTypes, FB_SM, kAnyLaterSm}, launch, Accepts, prefers};
}

}  // namespace
}  // namespace fb::portable_gemm

template <>
fb::Table<fb::GemmParams> fb::GenerationRows<fb::GemmParams, FB_SM>() {
  using namespace portable_gemm;
  return {
      AlignedRow<kWide>(FB_ROW_NAME("gemm", "_aligned_128x256")),
      AlignedRow<kSquare>(FB_ROW_NAME("gemm", "_aligned_128x128")),
      AlignedRow<kSmall>(FB_ROW_NAME("gemm", "_aligned_64x64")),
      AlignedRow<kSliced>(FB_ROW_NAME("gemm", "_aligned_32x32")),
      GeneralRow<128>(FB_ROW_NAME("gemm", "_128x128")),
      GeneralRow<64>(FB_ROW_NAME("gemm", "_64x64")),
  };
}
