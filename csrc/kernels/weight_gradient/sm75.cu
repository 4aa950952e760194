#include "kernels/weight_gradient/portable.cuh"

namespace fb {

Table<WeightGradientParams> WeightGradientKernelsSm75() {
  return {{{"weight_gradient_sm75", kTuringDTypes, 75, kAnyLaterSm},
           weight_gradient::LaunchPortable<Sm75>}};
}

}  // namespace fb
