// The embedding's rows, for the kernel in row_norm.cuh.
#include "kernels/common/row_norm_table.cuh"
#include "kernels/embedding/embedding.h"

namespace fb {
namespace {

// Each lane looks after one table, so that all ids of a row arrive in a single round trip.
template <class T, class Shape>
class TableSum {
 public:
  FB_DEVICE TableSum(const EmbeddingParams& p, int group) : tables_(p.tables) {
    if (Lane() >= tables_) return;
    const EmbeddingParams::Lookup& lookup = p.lookups[Lane()];
    table_ = lookup.table.Group<const T>(group);
    ids_ = lookup.ids.Group<const int>(group);
    height_ = lookup.height;
  }

  FB_DEVICE void Fetch(int row, const Columns<Shape>&) {
    if (ids_) id_ = ids_[row];
  }

  FB_DEVICE void AddTo(Segment<float, Shape>& z, const Columns<Shape>& columns) const {
    if (__any_sync(kAllLanes, id_ >= height_)) {
      z.Set(0, NAN);
      return;
    }
    const auto own = reinterpret_cast<uintptr_t>(table_ + int64_t{id_} * columns.width);
    // BERT's three tables load together.
    constexpr int kAtOnce = sizeof(T) == 2 ? 3 : 1;
    for (int first = 0; first < tables_; first += kAtOnce) {
      Segment<T, Shape> rows[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const auto row = __shfl_sync(kAllLanes, own, min(first + i, tables_ - 1));
        rows[i] = columns.Load(reinterpret_cast<const T*>(row));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < tables_) Add(z, rows[i]);
      }
    }
  }

 private:
  const int tables_;
  const T* table_ = nullptr;
  const int* ids_ = nullptr;
  unsigned height_ = 1, id_ = 0;  // Unsigned, so that negative ids are too large.
};

}  // namespace

const Table<EmbeddingParams>& EmbeddingKernels() {
  static const auto table = RowNormTable<EmbeddingParams, TableSum>::Make(
      "embedding_warp", "embedding_block", "embedding_scalar");
  return table;
}

}  // namespace fb
