// out = x * factor + addend, for the steps of a gradient that no other kernel takes.
#pragma once

#include "kernels/runtime/context.h"

namespace fb {

// Arrays are dense, in any floating-point dtypes.
struct ElementwiseParams {
  int groups = 1;
  int64_t size = 0;
  Array x;
  Array factor, addend;  // Optional.
  Array out;             // It may be the memory of x.
};

void Elementwise(const ElementwiseParams& params, Context& context);

}  // namespace fb
