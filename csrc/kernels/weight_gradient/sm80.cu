#include "kernels/weight_gradient/portable.cuh"

namespace fb {

Table<WeightGradientParams> WeightGradientKernelsSm80() {
  return {{{"weight_gradient_sm80", kFloatDTypes, 80, kAnyLaterSm},
           weight_gradient::LaunchPortable<Sm80>}};
}

}  // namespace fb
