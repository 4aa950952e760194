#include "kernels/layer_norm/residual_sum.cuh"
#include "kernels/layer_norm/row_norm_table.cuh"

namespace fb {

const Table<LayerNormParams>& LayerNormKernels() {
  using Rows = RowNormTable<LayerNormParams, ResidualSum>;
  static const auto table = Concatenate<LayerNormParams>(
      {{Rows::Interleaved("layer_norm_interleaved"), Rows::ScalarWarps("layer_norm_scalar_warp")},
       Rows::Make("layer_norm_warp", "layer_norm_block", "layer_norm_scalar")});
  return table;
}

}  // namespace fb
