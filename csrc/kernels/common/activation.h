// The activations, and a kernel that applies one, its derivative or nothing to each element.
#pragma once

#include "kernels/common/context.h"

namespace fb {

enum class Activation : uint8_t { kNone, kGelu, kGeluTanh, kRelu, kSilu, kTanh };

// Arrays are dense, in any floating-point dtypes. `arguments` are as a GEMM saves them.
//
//   with both         out = x * the activation's derivative at the arguments
//   with only x       out = x
//   with no x         out = activation(arguments)
struct ElementwiseParams {
  int groups = 1;
  int64_t size = 0;
  Array x, arguments;
  Activation activation = Activation::kNone;
  Array out;  // It may be the memory of x.
};

void Elementwise(const ElementwiseParams& params, Context& context);

}  // namespace fb
