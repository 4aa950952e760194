// The portable GEMM's registry rows.
#include "kernels/gemm/portable.cuh"

template <>
fb::Table<fb::GemmParams> fb::GenerationRows<fb::GemmParams, FB_SM>() {
  using namespace portable_gemm;
  using Arch = Generation<FB_SM>;
  constexpr DTypeSet kDTypes = Arch::kFloats | kByteDTypes;
  return {
      {{Arch::kAmpere ? "gemm_sm80_128x128" : "gemm_sm75_128x128", kDTypes, FB_SM, kAnyLaterSm},
       portable_gemm::Launch<Arch, 128>,
       Accepts,
       PrefersLargeTiles},
      {{Arch::kAmpere ? "gemm_sm80_64x64" : "gemm_sm75_64x64", kDTypes, FB_SM, kAnyLaterSm},
       portable_gemm::Launch<Arch, 64>,
       Accepts},
  };
}
