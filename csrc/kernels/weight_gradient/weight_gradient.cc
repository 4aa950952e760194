#include "kernels/weight_gradient/weight_gradient.h"

namespace fb {

const Table<WeightGradientParams>& WeightGradientKernels() {
  static const auto table = Concatenate<WeightGradientParams>({
#if FB_HOPPER
      WeightGradientKernelsSm90(),
#endif
#if FB_AMPERE
      WeightGradientKernelsSm80(),
#endif
      WeightGradientKernelsSm75(),
  });
  return table;
}

void WeightGradient(const WeightGradientParams& p, Context& context) {
  if (p.d_weight || p.d_bias) RunWithScratch(WeightGradientKernels(), p, context);
}

}  // namespace fb
