// out = norm(x + bias + residual), summed in float32.
#pragma once

#include "kernels/common/registry.h"
#include "kernels/common/row_norm.h"

namespace fb {

struct LayerNormParams {
  Array x;         // Dense [rows, width]. It may be the memory of norm.out.
  Array residual;  // Optional, like x.
  RowNormParams norm;

  DType dtype() const { return x.dtype; }
  bool InputsAreAligned() const { return x.IsAligned() && residual.IsAligned(); }
};

const Table<LayerNormParams>& LayerNormKernels();

inline void LayerNorm(const LayerNormParams& params, Context& context) {
  Run(Select(LayerNormKernels(), params, context), params, context);
}

}  // namespace fb
