// The embedding's gradients. The norm's backward kernel writes each token's gradient straight into
// the tables' gradients, or into float32 sums that are then reduced or rounded into them.
#include "kernels/elementwise/clear.h"
#include "kernels/embedding/sparse_gradient.cuh"
#include "kernels/embedding/table_rows.cuh"
#include "kernels/embedding/table_sums.cuh"
#include "kernels/layer_norm/row_norm_backward.cuh"

namespace fb {

static_assert(sizeof(EmbeddingBackwardParams) <= 4096 - 16,
              "the limit on a kernel's parameters before CUDA 12.1");

const Table<EmbeddingBackwardParams>& EmbeddingBackwardKernels() {
  static const auto table =
      RowNormBackwardTable<EmbeddingBackwardParams, TableRows, TableSums>::Make(
          "embedding_backward_warp", "embedding_backward_block", "embedding_backward_scalar");
  return table;
}

void EmbeddingBackward(EmbeddingBackwardParams params, const TableGradients& d_tables,
                       Context& context) {
  const EmbeddingParams& p = params.forward;
  const int64_t tokens = int64_t{p.norm.groups} * p.norm.rows;
  std::vector<Span> zeros;
  std::vector<SparseGradient> sparse;
  std::vector<PartialSums> partial;
  for (int i = 0; i < p.tables; ++i) {
    const Array& out = d_tables[i];
    if (!out) continue;
    const int height = p.lookups[i].height, copies = out.group_stride ? p.norm.groups : 1;
    TableTarget& target = params.targets[i];
    target = {.out = out.data, .dtype = out.dtype, .is_shared = copies == 1};
    if (SparseGradient::Suits(tokens, out.dtype, height, copies)) {
      zeros.push_back(sparse.emplace_back(target, p.lookups[i], p.norm, context).Counts());
      continue;
    }
    target.spreads = height <= 16 && tokens / copies >= 4 * kSpread;
    const int64_t size = int64_t{height} * p.norm.width, parts = target.spreads ? kSpread : 1;
    Array sums = out;
    if (target.spreads || out.dtype != DType::kFloat32) {
      sums = context.ScratchArray(copies, parts * size, DType::kFloat32);
      partial.push_back({static_cast<float*>(sums.data), copies, parts, size, out});
    }
    target.sums = static_cast<float*>(sums.data);
    zeros.push_back({sums, copies * parts * size});
  }

  params.other_sums = partial;
  ClearSpans(zeros, context);
  for (const SparseGradient& gradient : sparse) gradient.CountUses(context);
  RunWithScratch(EmbeddingBackwardKernels(), params, context);
  for (const SparseGradient& gradient : sparse) gradient.WriteOtherRows(context);
}

}  // namespace fb
