// out[t] = norm(sum over i of tables[i][ids[i][t]]), summed in float32.
// An id outside its table reads nothing and makes its row NaN.
#pragma once

#include <algorithm>

#include "kernels/common/registry.h"
#include "kernels/common/row_norm.h"

namespace fb {

struct EmbeddingParams {
  // One for each lane of a warp.
  static constexpr int kMaxTables = 32;
  static constexpr DTypeSet kDTypes = kFloatDTypes;

  struct Lookup {
    Array table;  // Dense [height, width]. All tables have one dtype.
    Array ids;    // int32 [rows].
    int height = 0;
  };

  RowNormParams norm;
  int tables = 0;
  Lookup lookups[kMaxTables];

  DType dtype() const { return lookups[0].table.dtype; }
  bool InputsAreAligned() const {
    return std::ranges::all_of(lookups, [](const Lookup& x) { return x.table.IsAligned(); });
  }
};

const Table<EmbeddingParams>& EmbeddingKernels();

inline void Embedding(const EmbeddingParams& params, Context& context) {
  Run(Select(EmbeddingKernels(), params, context), params, context);
}

}  // namespace fb
