// d_weight = x^T @ d_y, and d_bias = the sum of d_y's rows: the gradients of dense layers.
//
// K (the rows) is long and the results are small, so the kernels use split-K. Partial sums are
// float32 and are added in a fixed order.
#pragma once

#include "kernels/gemm/gemm.h"

namespace fb {

struct DenseLayer {
  Matrix x, d_y;  // Dense [rows, m] and [rows, n].
  // Optional, dense [m, n] and [n], in any floating-point dtype. One that the groups share gets the
  // sum over them.
  Array d_weight, d_bias;

  FB_HOST_DEVICE int m() const { return x.stride; }
  FB_HOST_DEVICE int n() const { return d_y.stride; }
  bool IsWanted() const { return d_weight || d_bias; }
};

struct WeightGradientParams {
  int groups = 1, rows = 0;
  // One or two, in one dtype. Two fill the GPU with fewer splits, and BERT's MLP pair with none.
  DenseLayer layers[2];
  // Optional int32 scalar, which no kernel of this call writes. Later rows are not read.
  Array row_count;
  bool tf32 = false;

  DType dtype() const { return layers[0].x.dtype; }

  bool IsAligned() const {
    return std::ranges::all_of(layers, [](const DenseLayer& own) {
      return !own.IsWanted() ||
             (own.x.HasAlignedTiles() && own.d_y.HasAlignedTiles() && own.d_weight.IsAligned());
    });
  }
};

}  // namespace fb
