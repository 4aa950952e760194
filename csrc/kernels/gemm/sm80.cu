#include "kernels/gemm/portable.cuh"

namespace fb {

Table<GemmParams> GemmKernelsSm80() {
  using namespace portable_gemm;
  constexpr DTypeSet kDTypes = kFloatDTypes | kByteDTypes;
  return {
      {{"gemm_sm80_128x128", kDTypes, 80, kAnyLaterSm},
       portable_gemm::Launch<Sm80, 128>,
       Accepts,
       PrefersLargeTiles},
      {{"gemm_sm80_64x64", kDTypes, 80, kAnyLaterSm}, portable_gemm::Launch<Sm80, 64>, Accepts},
  };
}

}  // namespace fb
