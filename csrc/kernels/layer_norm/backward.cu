#include "kernels/layer_norm/residual_sum.cuh"
#include "kernels/layer_norm/row_norm_backward.cuh"

namespace fb {

const Table<LayerNormBackwardParams>& LayerNormBackwardKernels() {
  static const auto table = RowNormBackwardTable<LayerNormBackwardParams, ResidualSum>::Make(
      "layer_norm_backward_warp", "layer_norm_backward_block", "layer_norm_backward_scalar");
  return table;
}

}  // namespace fb
