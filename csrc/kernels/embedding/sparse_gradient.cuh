// The gradient of a table that has more rows than there are tokens, written once in any dtype.
//
// A census finds how many tokens use each row. An unused row gets zeros, and a row with one token
// that token's gradient. Only the others need sums, which are kept in the place of their second
// token. Tokens are numbered through all groups.
#pragma once

#include "kernels/common/clear.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/numeric.cuh"
#include "kernels/embedding/embedding.h"

namespace fb {

struct SparseGradient {
  static constexpr int kThreads = 256;

  struct alignas(16) Use {
    int count, first, second;
  };

  Use* uses = nullptr;  // For each row of each copy of the table.
  float* sums;          // [tokens, width]
  int group_rows;       // 0 if the groups share one copy.

  // A short table's sums are cheap to clear, and stay in L2. In float32 the gradient can hold the
  // sums itself, which on an H100 is as fast.
  static bool Suits(const EmbeddingParams& p, const Array& out, int height, int copies) {
    if (out.dtype == DType::kFloat32) return false;
    const int64_t rows = int64_t{copies} * height;
    return p.combine == Combine::kAdd && height > 1024 && rows <= kMaxExtent &&
           rows >= int64_t{p.norm.groups} * p.norm.rows;
  }

  FB_DEVICE Use& Of(int group, unsigned id) const { return uses[group * group_rows + id]; }
};

// Each thread has a token. It also zeroes the sums that are needed.
static __global__ void __launch_bounds__(SparseGradient::kThreads)
    TakeCensus(SparseGradient gradient, EmbeddingParams::Lookup lookup, Array row_count, int groups,
               int rows, int width) {
  const int token = blockIdx.x * blockDim.x + threadIdx.x, group = token / rows, row = token % rows;
  WaitForPreviousKernel();
  const bool is_real = group < groups && row < RowCount(row_count, group, rows);
  const unsigned id = is_real ? lookup.ids.Group<const int>(group)[row] : ~0u;
  SparseGradient::Use* const use = id < unsigned(lookup.height) ? &gradient.Of(group, id) : nullptr;

  // One lane counts for all that have the same row.
  const unsigned alike = __match_any_sync(kAllLanes, reinterpret_cast<uintptr_t>(use));
  const int leader = __ffs(alike) - 1;
  int earlier = use && Lane() == leader ? atomicAdd(&use->count, __popc(alike)) : 0;
  earlier = __shfl_sync(kAllLanes, earlier, leader) + __popc(alike & ((1u << Lane()) - 1));
  if (use && earlier < 2) (earlier == 0 ? use->first : use->second) = token;

  for (unsigned lanes = __ballot_sync(kAllLanes, use && earlier == 1); lanes; lanes &= lanes - 1) {
    float* const sum = gradient.sums + int64_t{token - Lane() + __ffs(lanes) - 1} * width;
    for (int column = Lane(); column < width; column += 32) sum[column] = 0;
  }
}

// Each warp has a row of `out`, which is dense.
template <int kSize>
__global__ void __launch_bounds__(SparseGradient::kThreads)
    WriteRows(SparseGradient gradient, const float* d_z, Array out, int rows, int width) {
  constexpr int kAtOnce = 6, kStep = 32 * kSize;
  using Floats = Vector<float, kSize>;
  const int64_t row = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / 32;
  WaitForPreviousKernel();
  if (row >= rows) return;

  const SparseGradient::Use use = gradient.uses[row];
  const float* const from = use.count > 1 ? gradient.sums + int64_t{use.second} * width
                                          : d_z + int64_t{use.first} * width;
  for (int first = Lane() * kSize; first < width; first += kAtOnce * kStep) {
    Floats values[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int column = first + i * kStep;
      if (use.count && column < width) values[i] = *reinterpret_cast<const Floats*>(from + column);
    }
    VisitFloat(out.dtype, [&]<class T>(T) {
      T* const to = static_cast<T*>(out.data) + row * width;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        using V = Vector<T, kSize>;
        const int column = first + i * kStep;
        if (column < width) *reinterpret_cast<V*>(to + column) = V::From(values[i].items);
      }
    });
  }
}

inline SparseGradient StartSparseGradient(const RowNormParams& n,
                                          const EmbeddingParams::Lookup& lookup, int copies,
                                          Context& context) {
  const int64_t tokens = int64_t{n.groups} * n.rows;
  const int64_t words = int64_t{copies} * lookup.height * sizeof(SparseGradient::Use) / sizeof(int);
  const Array uses = context.ScratchArray(1, words, DType::kInt32);
  const SparseGradient gradient{
      static_cast<SparseGradient::Use*>(uses.data),
      static_cast<float*>(context.Scratch(tokens * n.width * sizeof(float))),
      copies > 1 ? lookup.height : 0};
  ClearArray(uses, words, context);
  Launch(context, TakeCensus, {CeilDiv(tokens, gradient.kThreads), gradient.kThreads}, gradient,
         lookup, n.row_count, n.groups, n.rows, n.width);
  return gradient;
}

inline void FinishSparseGradient(const SparseGradient& gradient, const Array& d_z, const Array& out,
                                 int rows, int width, Context& context) {
  const bool vectorizes = width % 4 == 0 && out.IsAligned(0, 4 * SizeOf(out.dtype));
  Launch(context, vectorizes ? WriteRows<4> : WriteRows<1>,
         {CeilDiv(rows, gradient.kThreads / 32), gradient.kThreads}, gradient,
         static_cast<const float*>(d_z.data), out, rows, width);
}

}  // namespace fb
