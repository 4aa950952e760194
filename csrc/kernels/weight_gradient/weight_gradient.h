// d_weight = x^T @ d_y, and d_bias = the sum of d_y's rows: the gradients of a dense layer.
//
// The sums are deep and the results small, so blocks split the rows. Their partial sums are float32
// and are added in a fixed order.
#pragma once

#include "kernels/common/registry.h"

namespace fb {

struct WeightGradientParams {
  int groups = 1, rows = 0, m = 0, n = 0;
  Array x, d_y;  // Dense [rows, m] and [rows, n], in one dtype.
  // Optional int32 scalar, which no kernel of this call writes. Later rows are not read.
  Array row_count;
  // Optional, dense float32 [m, n] and [n]. One that the groups share gets the sum over them.
  Array d_weight, d_bias;
  bool tf32 = false;

  DType dtype() const { return x.dtype; }
};

Table<WeightGradientParams> WeightGradientKernelsSm90();
Table<WeightGradientParams> WeightGradientKernelsSm80();
Table<WeightGradientParams> WeightGradientKernelsSm75();
const Table<WeightGradientParams>& WeightGradientKernels();

void WeightGradient(const WeightGradientParams& params, Context& context);

}  // namespace fb
