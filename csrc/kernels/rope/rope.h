// out = x with its first heads normalised and rotated as a Rotary says, in float32, and its
// gradients.
#pragma once

#include "kernels/params/parts.h"
#include "kernels/runtime/registry.h"

namespace fb {

struct RopeParams {
  int groups = 1, rows = 0, heads = 0;
  // Optional int32 scalar, which no kernel of this call writes. Later rows are left unwritten.
  Array row_count;
  // Dense [rows, heads, head_size], in any floating-point dtypes. They may be the same array.
  Array x, out;
  Rotary rotary;
  bool inverse = false;  // Whether to rotate by the opposite angles.

  DType dtype() const { return x.dtype; }
};

const Table<RopeParams>& RopeKernels();

inline void Rope(const RopeParams& params, Context& context) {
  Run(RopeKernels(), params, context);
}

struct RopeBackwardParams {
  RopeParams forward;  // Its out is not used, nor is its x without a gamma.
  Array d_out;         // Like x.
  Array d_x, d_gamma;  // Optional results, like x and gamma.

  DType dtype() const { return forward.dtype(); }
};

// For calls with a gamma. The gradient of the others is an inverse rotation.
const Table<RopeBackwardParams>& RopeBackwardKernels();

inline void RopeBackward(const RopeBackwardParams& params, Context& context) {
  RopeParams p = params.forward;
  if (p.rotary.gamma) return RunWithScratch(RopeBackwardKernels(), params, context);
  p.x = params.d_out, p.out = params.d_x, p.inverse = true;
  Rope(p, context);
}

}  // namespace fb
