#include "kernels/gemm/portable.cuh"

namespace fb {

Table<GemmParams> GemmKernelsSm75() {
  using namespace portable_gemm;
  return {
      {{"gemm_sm75_128x128", kTuringDTypes, 75, kAnyLaterSm},
       portable_gemm::Launch<Sm75, 128>,
       nullptr,
       PrefersLargeTiles},
      {{"gemm_sm75_64x64", kTuringDTypes, 75, kAnyLaterSm}, portable_gemm::Launch<Sm75, 64>},
  };
}

}  // namespace fb
