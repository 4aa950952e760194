#include "kernels/embedding/table_rows.cuh"
#include "kernels/layer_norm/row_norm_table.cuh"

namespace fb {

const Table<EmbeddingParams>& EmbeddingKernels() {
  static const auto table = RowNormTable<EmbeddingParams, TableRows>::Make(
      "embedding_warp", "embedding_block", "embedding_scalar");
  return table;
}

}  // namespace fb
