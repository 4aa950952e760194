// Dropout on a thread's segment of a row. One Philox draw decides 8 adjacent elements.
#pragma once

#include "kernels/device/dropout.cuh"
#include "kernels/layer_norm/row_norm.h"
#include "kernels/layer_norm/row_segment.cuh"

namespace fb {

template <class Shape>
class RowDropout {
 public:
  FB_DEVICE RowDropout(const RowNormParams& p, int group)
      : p_(p), group_(group), philox_(p.dropout, group) {}

  FB_DEVICE void Draw(int row, const Columns<Shape>& columns) {
    static_assert(Shape::kValues <= 32 && (Shape::kSize == 1 || Shape::kSize == 8));
    kept_ = 0;
    if (p_.dropout.mask) {
      const auto mask = columns.Load(p_.dropout.mask.Group<const uint8_t>(group_), row);
      ForEachValue<Shape>([&](int i) { kept_ |= uint32_t{mask[i] != 0} << i; });
    } else if (p_.dropout.seed) {
      const uint32_t number = philox_.Number(group_, row, p_.rows);
#pragma unroll(Shape::kSize == 1 ? 1 : Shape::kCount)
      for (int v = 0; v < Shape::kCount; ++v) {
        const unsigned column = columns.OfVector(v);
        uint32_t words[4] = {column / 8, number}, eight = 0;
        philox_.Draw(words);
#pragma unroll
        for (int i = 0; i < 8; ++i) eight |= uint32_t{philox_.Keeps(words[i / 2], i % 2)} << i;
        kept_ |= (Shape::kSize == 1 ? eight >> column % 8 & 1 : eight) << v * Shape::kSize;
      }
    }
  }

  // Applies the last mask drawn, if `at_input` matches where the call wants its dropout.
  FB_DEVICE void Apply(Segment<float, Shape>& x, bool at_input) const {
    if (!p_.dropout || p_.drops_input != at_input) return;
    ForEachValue<Shape>([&](int i) { x.Set(i, kept_ >> i & 1 ? x[i] * p_.dropout.scale : 0); });
  }

 private:
  const RowNormParams& p_;
  const int group_;
  const Philox philox_;
  uint32_t kept_;
};

struct NoRowDropout {
  FB_DEVICE NoRowDropout(const RowNormParams&, int) {}
  FB_DEVICE void Draw(int, const auto&) {}
  FB_DEVICE void Apply(auto&, bool) const {}
};

}  // namespace fb
