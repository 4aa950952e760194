#include "kernels/gemm/portable.cuh"

namespace fb {

Table<GemmParams> GemmKernelsSm75() {
  return {{{"gemm_sm75", kTuringDTypes, 75, kAnyLaterSm}, portable_gemm::Launch<Sm75>}};
}

}  // namespace fb
