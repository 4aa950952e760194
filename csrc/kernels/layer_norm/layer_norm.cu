// The layer norm's rows, for the kernel in row_norm.cuh.
#include "kernels/common/row_norm.cuh"
#include "kernels/layer_norm/layer_norm.h"

namespace fb {
namespace {

template <class T, class Shape>
class ResidualSum {
 public:
  FB_DEVICE ResidualSum(const LayerNormParams& p, int group)
      : x_(p.x.Group<const T>(group)), residual_(p.residual.Group<const T>(group)) {}

  FB_DEVICE void Fetch(int row, const Columns<Shape>& columns) {
    const int64_t start = int64_t{row} * columns.width;
    fetched_x_ = columns.Load(x_ + start);
    if (residual_) fetched_residual_ = columns.Load(residual_ + start);
  }

  FB_DEVICE void AddTo(Segment<float, Shape>& z, const Columns<Shape>&) const {
    Add(z, fetched_x_);
    Add(z, fetched_residual_);
  }

 private:
  const T *x_, *residual_;
  Segment<T, Shape> fetched_x_, fetched_residual_ = {};
};

}  // namespace

const Table<LayerNormParams>& LayerNormKernels() {
  static const auto table = RowNormTable<LayerNormParams, ResidualSum>::Make(
      "layer_norm_warp", "layer_norm_block", "layer_norm_scalar");
  return table;
}

}  // namespace fb
