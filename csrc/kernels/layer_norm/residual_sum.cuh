// The layer norm's rows, as a Source for the kernels in row_norm.cuh and row_norm_backward.cuh.
#pragma once

#include "kernels/layer_norm/layer_norm.h"
#include "kernels/layer_norm/row_segment.cuh"

namespace fb {

template <class T, class Shape>
class ResidualSum {
 public:
  FB_DEVICE ResidualSum(const LayerNormParams& p, int group)
      : p_(p),
        group_(group),
        x_(p.x.Group<const T>(group)),
        residual_(p.residual.Group<const T>(group)) {
    if constexpr (Byte<T>) FetchScales(0);
  }

  FB_DEVICE void Fetch(int row, const Columns<Shape>& columns) {
    fetched_x_ = columns.Load(x_, row);
    if (residual_) fetched_residual_ = columns.Load(residual_, row);
    if constexpr (Byte<T>) {
      if (p_.x_scales.stride | p_.residual_scales.stride) FetchScales(row);
    }
  }

  FB_DEVICE void Prefetch(int row, int width) const {
    if (Shape::Thread() > 0) return;
    PrefetchRow(x_ + int64_t{row} * width, width * sizeof(T));
    if (residual_) PrefetchRow(residual_ + int64_t{row} * width, width * sizeof(T));
  }

  template <bool kGeneral, class Drop>
  FB_DEVICE void AddTo(Segment<float, Shape>& z, const Columns<Shape>&, Drop drop) const {
    auto add = [&]<class Item>(Item) {
      Add(z, reinterpret_cast<const Segment<Item, Shape>&>(fetched_x_), x_scale_);
      drop();
      Add(z, reinterpret_cast<const Segment<Item, Shape>&>(fetched_residual_), residual_scale_);
    };
    if constexpr (Byte<T>) {
      VisitByte(p_.x.dtype, add);
    } else {
      add(T{});
    }
  }

 private:
  FB_DEVICE void FetchScales(int row) {
    x_scale_ = p_.x_scales.At(group_, row), residual_scale_ = p_.residual_scales.At(group_, row);
  }

  const LayerNormParams& p_;
  const int group_;
  const T *x_, *residual_;
  Segment<T, Shape> fetched_x_, fetched_residual_ = {};
  float x_scale_ = 1, residual_scale_ = 1;
};

}  // namespace fb
