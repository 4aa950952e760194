#include "kernels/gemm/portable.cuh"

namespace fb {

Table<GemmParams> GemmKernelsSm80() {
  return {{{"gemm_sm80", kFloatDTypes, 80, kAnyLaterSm}, portable_gemm::Launch<Sm80>}};
}

}  // namespace fb
