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
  if (p.layers[0].IsWanted() || p.layers[1].IsWanted())
    RunWithScratch(WeightGradientKernels(), p, context);
}

}  // namespace fb
