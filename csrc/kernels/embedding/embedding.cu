#include "kernels/common/row_norm_table.cuh"
#include "kernels/embedding/table_rows.cuh"

namespace fb {

const Table<EmbeddingParams>& EmbeddingKernels() {
  static const auto table = RowNormTable<EmbeddingParams, TableRows>::Make(
      "embedding_warp", "embedding_block", "embedding_scalar");
  return table;
}

}  // namespace fb
