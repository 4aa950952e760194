#include "kernels/gemm/portable.cuh"

namespace fb {

Table<GemmParams> GemmKernelsSm75() {
  using namespace portable_gemm;
  constexpr DTypeSet kDTypes = kTuringDTypes | kByteDTypes;
  return {
      {{"gemm_sm75_128x128", kDTypes, 75, kAnyLaterSm},
       portable_gemm::Launch<Sm75, 128>,
       Accepts,
       PrefersLargeTiles},
      {{"gemm_sm75_64x64", kDTypes, 75, kAnyLaterSm}, portable_gemm::Launch<Sm75, 64>, Accepts},
  };
}

}  // namespace fb
