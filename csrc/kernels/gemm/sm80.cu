#include "kernels/gemm/portable.cuh"

namespace fb {

Table<GemmParams> GemmKernelsSm80() {
  using namespace portable_gemm;
  return {
      {{"gemm_sm80_128x128", kFloatDTypes, 80, kAnyLaterSm},
       portable_gemm::Launch<Sm80, 128>,
       nullptr,
       PrefersLargeTiles},
      {{"gemm_sm80_64x64", kFloatDTypes, 80, kAnyLaterSm}, portable_gemm::Launch<Sm80, 64>},
  };
}

}  // namespace fb
