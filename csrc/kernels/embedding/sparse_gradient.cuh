// The gradient of a table that has more rows than there are tokens, written once in any dtype.
//
// A first kernel counts the tokens that use each row. A row with one token gets its gradient
// directly from the norm's kernel, and an unused row gets zeros. Only the others need float32 sums,
// stored at the index of their second token. Tokens are numbered across all groups.
#pragma once

#include "kernels/device/numeric.cuh"
#include "kernels/elementwise/clear.h"
#include "kernels/embedding/embedding.h"
#include "kernels/runtime/launch.cuh"

namespace fb {

inline constexpr int kSparseThreads = 256;

// One thread per token. It also zeroes the sums of rows that are used more than once.
static __global__ void __launch_bounds__(kSparseThreads)
    CountUsesKernel(TableTarget table, EmbeddingParams::Lookup lookup, Array row_count, int groups,
                    int rows, int width) {
  const int token = blockIdx.x * blockDim.x + threadIdx.x, group = token / rows, row = token % rows;
  WaitForPreviousKernel();
  const bool is_real = group < groups && row < RowCount(row_count, group, rows);
  const unsigned id = is_real ? lookup.ids.Group<const int>(group)[row] : ~0u;
  RowUse* const use = id < unsigned(lookup.height)
                          ? table.uses + (table.is_shared ? 0 : group * lookup.height) + id
                          : nullptr;

  // One lane does the atomic for all lanes that have the same row.
  const unsigned peers = __match_any_sync(kAllLanes, reinterpret_cast<uintptr_t>(use));
  const int leader = __ffs(peers) - 1;
  int earlier = use && Lane() == leader ? atomicAdd(&use->count, __popc(peers)) : 0;
  earlier = __shfl_sync(kAllLanes, earlier, leader) + __popc(peers & ((1u << Lane()) - 1));
  if (use && earlier == 1) use->second = token;

  for (unsigned lanes = __ballot_sync(kAllLanes, use && earlier == 1); lanes; lanes &= lanes - 1) {
    float* const sum = table.sums + int64_t{token - Lane() + __ffs(lanes) - 1} * width;
    for (int column = Lane(); column < width; column += 32) sum[column] = 0;
  }
}

// Writes the gradient's rows that have no token or several, with one warp per row.
template <int kSize>
__global__ void __launch_bounds__(kSparseThreads)
    OtherRowsKernel(TableTarget table, int rows, int width) {
  constexpr int kAtOnce = 6, kStep = 32 * kSize;
  using Floats = Vector<float, kSize>;
  const int64_t row = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / 32;
  WaitForPreviousKernel();
  if (row >= rows) return;

  const RowUse use = table.uses[row];
  if (use.count == 1) return;
  const float* const from = table.sums + int64_t{use.second} * width;
  for (int first = Lane() * kSize; first < width; first += kAtOnce * kStep) {
    Floats values[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int column = first + i * kStep;
      if (use.count && column < width) values[i] = *reinterpret_cast<const Floats*>(from + column);
    }
    VisitFloat(table.dtype, [&]<class T>(T) {
      T* const to = static_cast<T*>(table.out) + row * width;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        using V = Vector<T, kSize>;
        const int column = first + i * kStep;
        if (column < width) *reinterpret_cast<V*>(to + column) = V::From(values[i].items);
      }
    });
  }
}

class SparseGradient {
 public:
  // A short table's dense sums are cheap to clear, and stay in L2. A float32 gradient can hold the
  // sums itself, so with few tokens the two extra launches do not pay off.
  static bool Suits(int64_t tokens, DType dtype, int height, int copies) {
    const int64_t rows = int64_t{copies} * height;
    return height > 1024 && tokens <= rows && rows <= kMaxExtent &&
           (dtype != DType::kFloat32 || 8 * tokens >= rows);
  }

  // Gives `table` its scratch.
  SparseGradient(TableTarget& table, const EmbeddingParams::Lookup& lookup,
                 const RowNormParams& norm, Context& context)
      : table_(table),
        lookup_(lookup),
        norm_(norm),
        tokens_(int64_t{norm.groups} * norm.rows),
        rows_((table.is_shared ? 1 : norm.groups) * lookup.height) {
    table.uses = static_cast<RowUse*>(context.Scratch(rows_ * sizeof(RowUse)));
    table.sums = static_cast<float*>(context.Scratch(tokens_ * norm.width * sizeof(float)));
  }

  // The memory that must be zero before CountUses.
  Span Counts() const {
    return {{table_.uses, DType::kInt32}, int64_t(rows_ * sizeof(RowUse) / 4)};
  }

  void CountUses(Context& context) const {
    Launch(context, CountUsesKernel, {CeilDiv(tokens_, kSparseThreads), kSparseThreads}, table_,
           lookup_, norm_.row_count, norm_.groups, norm_.rows, norm_.width);
  }

  void WriteOtherRows(Context& context) const {
    const bool vectorizes = norm_.width % 4 == 0 && Array{table_.out}.IsAligned();
    Launch(context, vectorizes ? OtherRowsKernel<4> : OtherRowsKernel<1>,
           {CeilDiv(rows_, kSparseThreads / 32), kSparseThreads}, table_, rows_, norm_.width);
  }

 private:
  const TableTarget& table_;
  const EmbeddingParams::Lookup& lookup_;
  const RowNormParams& norm_;
  const int64_t tokens_;
  const int rows_;
};

}  // namespace fb
