// out = norm(x + bias + residual), summed in float32.
#pragma once

#include "kernels/common/registry.h"
#include "kernels/common/row_norm.h"

namespace fb {

struct LayerNormParams {
  static constexpr DTypeSet kDTypes = kFloatDTypes | kByteDTypes;

  Array x;  // Dense [rows, width]. It may be the memory of norm.out, if that is the only result.
  Array residual;                    // Optional, like x.
  Scales x_scales, residual_scales;  // For 8-bit inputs.
  RowNormParams norm;

  DType dtype() const { return x.dtype; }
  bool InputsAreAligned() const { return HasVectors(x) && HasVectors(residual); }
};

const Table<LayerNormParams>& LayerNormKernels();

inline void LayerNorm(const LayerNormParams& params, Context& context) {
  Run(Select(LayerNormKernels(), params, context), params, context);
}

}  // namespace fb
