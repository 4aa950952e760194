// The embedding's rows, as a Source for the kernels in row_norm.cuh and row_norm_backward.cuh.
#pragma once

#include "kernels/embedding/combine.cuh"
#include "kernels/layer_norm/row_segment.cuh"

namespace fb {

// Each lane handles one table, so that all ids of a row load in a single memory round trip.
template <class T, class Shape>
class TableRows {
 public:
  FB_DEVICE TableRows(const EmbeddingParams& p, int group)
      : tables_(p.tables), combine_(p.combine) {
    if (Lane() >= tables_) return;
    const EmbeddingParams::Lookup& lookup = p.lookups[Lane()];
    table_ = lookup.table.Group<const T>(group);
    ids_ = lookup.ids.Group<const int>(group);
    height_ = lookup.height;
  }

  FB_DEVICE void Fetch(int row, const Columns<Shape>&) {
    if (ids_) id_ = has_next_ ? next_id_ : ids_[row];
    has_next_ = false;
  }

  // Loads only the ids for the next Fetch. AddTo prefetches their table rows once they arrive.
  FB_DEVICE void Prefetch(int row, int) {
    if (ids_) next_id_ = ids_[row];
    has_next_ = true;
  }

  // The embedding has no bias, so this overwrites z.
  template <bool kGeneral, class Drop>
  FB_DEVICE void AddTo(Segment<float, Shape>& z, const Columns<Shape>& columns, Drop) const {
    if (__any_sync(kAllLanes, id_ >= height_)) {
      return ForEachValue<Shape>([&](int i) { z.Set(i, NAN); });
    }
    VisitCombine(kGeneral ? combine_ : Combine::kAdd, [&]<class F>(F) { Join<F>(z, columns); });
    // Short tables are in L2 anyway.
    if (has_next_ && Shape::Thread() < tables_ && height_ > 1024 && next_id_ < height_) {
      PrefetchRow(table_ + int64_t{next_id_} * columns.width, columns.width * sizeof(T));
    }
  }

 private:
  template <class F>
  FB_DEVICE void Join(Segment<float, Shape>& z, const Columns<Shape>& columns) const {
    ForEachValue<Shape>([&](int i) { z.Set(i, F::kIdentity); });
    const auto own = reinterpret_cast<uintptr_t>(table_ + int64_t{id_} * columns.width);
    // BERT's three tables load together, where the registers allow it.
    constexpr int kAtOnce = sizeof(Segment<T, Shape>) <= 96 ? 3 : 1;
    for (int first = 0; first < tables_; first += kAtOnce) {
      Segment<T, Shape> rows[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const auto row = __shfl_sync(kAllLanes, own, min(first + i, tables_ - 1));
        rows[i] = columns.Load(reinterpret_cast<const T*>(row));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < tables_)
          ForEachValue<Shape>([&](int j) { z.Set(j, F::Join(z[j], rows[i][j])); });
      }
    }
    ForEachValue<Shape>([&](int i) { z.Set(i, F::Finish(z[i])); });
  }

  const int tables_;
  const Combine combine_;
  const T* table_ = nullptr;
  const int* ids_ = nullptr;
  unsigned height_ = 1, id_ = 0, next_id_ = 0;  // Unsigned, so that negative ids are too large.
  bool has_next_ = false;
};

}  // namespace fb
