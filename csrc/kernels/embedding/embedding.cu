// The embedding's rows, for the kernel in row_norm.cuh.
#include "kernels/common/row_norm.cuh"
#include "kernels/embedding/embedding.h"

namespace fb {
namespace {

struct TableSum {
  using Params = EmbeddingParams;

  template <class T, class Shape>
  FB_DEVICE static void Add(const Params& p, int group, int row, Segment<Shape>& z) {
    // Each lane finds one table's row, so that all ids arrive in a single round trip.
    const T* found = nullptr;
    if (Lane() < p.tables) {
      const Params::Lookup& lookup = p.lookups[Lane()];
      const int id = lookup.ids.Group<const int>(group)[row];
      if (0 <= id && id < lookup.height) {
        found = lookup.table.Group<const T>(group) + int64_t{id} * z.width;
      }
    }
    auto load = [&](int table) {
      const auto address = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(found), table);
      return z.Load(reinterpret_cast<const T*>(address));
    };
    for (int table = 0; table < p.tables; table += 2) {
      const auto first = load(table), second = load(table + 1);
      z.Add(first);
      z.Add(second);
    }
    if (__any_sync(kAllLanes, Lane() < p.tables && !found)) z.values[0][0] = NAN;
  }
};

}  // namespace

const Table<EmbeddingParams>& EmbeddingKernels() {
  static const auto table =
      RowNormTable<TableSum>("embedding_warp", "embedding_block", "embedding_scalar");
  return table;
}

}  // namespace fb
