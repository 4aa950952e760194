// The layer norm's rows, for the kernel in row_norm.cuh.
#include "kernels/common/row_norm.cuh"
#include "kernels/layer_norm/layer_norm.h"

namespace fb {
namespace {

struct ResidualSum {
  using Params = LayerNormParams;

  template <class T, class Shape>
  FB_DEVICE static void Add(const Params& p, int group, int row, Segment<Shape>& z) {
    const int64_t start = int64_t{row} * z.width;
    const auto x = z.Load(p.x.Group<const T>(group) + start);
    const auto residual = z.Load(p.residual ? p.residual.Group<const T>(group) + start : nullptr);
    if (p.bias) z.Combine(p.bias, group, [](float& value, float bias) { value = bias; });
    z.Add(x);
    z.Add(residual);
  }
};

}  // namespace

const Table<LayerNormParams>& LayerNormKernels() {
  static const auto table =
      RowNormTable<ResidualSum>("layer_norm_warp", "layer_norm_block", "layer_norm_scalar");
  return table;
}

}  // namespace fb
