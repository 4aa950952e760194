// out = norm(dropout(x + bias) + residual), summed in float32, and its gradients.
#pragma once

#include "kernels/layer_norm/row_norm.h"
#include "kernels/runtime/registry.h"

namespace fb {

struct LayerNormParams {
  static constexpr DTypeSet kDTypes = kFloatDTypes | kByteDTypes;
  static constexpr bool kSharesWarps = true, kHasBias = true;

  Array x;  // Dense [rows, width]. It may be the memory of norm.out, if that is the only result.
  Array residual;                    // Optional, like x.
  Scales x_scales, residual_scales;  // For 8-bit inputs.
  RowNormParams norm;

  DType dtype() const { return x.dtype; }
  bool IsGeneral() const { return bool(norm.dropout); }
  bool InputsAreAligned() const { return HasVectors(x) && HasVectors(residual); }
};

const Table<LayerNormParams>& LayerNormKernels();

inline void LayerNorm(const LayerNormParams& params, Context& context) {
  Run(LayerNormKernels(), params, context);
}

// d.z is the residual's gradient, and d.dropped is that of x.
using LayerNormBackwardParams = RowNormBackward<LayerNormParams>;

const Table<LayerNormBackwardParams>& LayerNormBackwardKernels();

inline void LayerNormBackward(const LayerNormBackwardParams& params, Context& context) {
  RunWithScratch(LayerNormBackwardKernels(), params, context);
}

}  // namespace fb
