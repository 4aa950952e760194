// out[t] = dropout(norm(combine over i of tables[i][ids[i][t]])), in float32, and its gradients.
// An id outside its table reads nothing and makes its row NaN.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/layer_norm/row_norm.h"
#include "kernels/runtime/registry.h"

namespace fb {

enum class Combine : uint8_t { kAdd, kAddGelu, kMultiply };

struct EmbeddingParams {
  static constexpr int kMaxTables = 32;  // One for each lane of a warp.
  static constexpr DTypeSet kDTypes = kFloatDTypes;
  static constexpr bool kSharesWarps = false, kHasBias = false;

  struct Lookup {
    Array table;  // Dense [height, width]. All tables have one dtype.
    Array ids;    // int32 [rows].
    int height = 0;
  };

  RowNormParams norm;
  int tables = 0;
  Combine combine = Combine::kAdd;
  Lookup lookups[kMaxTables];

  DType dtype() const { return lookups[0].table.dtype; }
  bool IsGeneral() const { return norm.dropout || combine != Combine::kAdd; }
  bool InputsAreAligned() const {
    return std::ranges::all_of(lookups, [](const Lookup& x) { return x.table.IsAligned(); });
  }
};

const Table<EmbeddingParams>& EmbeddingKernels();

// Optional, dense [height, width]. They are summed in float32 by atomics, in no fixed order.
using TableGradients = std::array<Array, EmbeddingParams::kMaxTables>;

// How many tokens use a table row, and the index of the second of them.
struct alignas(8) RowUse {
  int count, second;
};

// Atomics on one address serialise, so warps spread a tiny table's sums over this many replicas.
inline constexpr int kSpread = 32;

// Where the kernel sends one table's gradient. Unless it is shared, each group has a copy.
struct TableTarget {
  float* sums = nullptr;  // Zeroed [copies, 1 or kSpread, height, width]. Null if it is not wanted.
  // Optional [copies, height]. With it, `sums` and `out` are as in sparse_gradient.cuh.
  RowUse* uses = nullptr;
  void* out = nullptr;
  DType dtype = DType::kFloat32;  // Of out.
  bool is_shared = false, spreads = false;
};

struct EmbeddingBackwardParams : RowNormBackward<EmbeddingParams> {
  TableTarget targets[EmbeddingParams::kMaxTables];  // Set by EmbeddingBackward.

  bool ResultsAreAligned() const {
    return RowNormBackward::ResultsAreAligned() &&
           std::ranges::all_of(targets,
                               [](const TableTarget& x) { return Array{x.out}.IsAligned(); });
  }
};

const Table<EmbeddingBackwardParams>& EmbeddingBackwardKernels();

void EmbeddingBackward(EmbeddingBackwardParams params, const TableGradients& d_tables,
                       Context& context);

}  // namespace fb
