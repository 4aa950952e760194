// The embedding's gradients: the norm's kernel gives those of the combined rows, in float32, and a
// second one adds them to the tables', or to the sums of a SparseGradient.
//
// There, a thread keeps a few columns of a run of tokens. It adds up what goes to the same row
// before it sends that, so that a row which many tokens hit gets few atomics. A run's tokens are
// evenly spread, and so have the same position in a full batch.
#include "kernels/common/clear.h"
#include "kernels/common/elementwise.h"
#include "kernels/common/partial_sums.h"
#include "kernels/common/row_norm_backward.cuh"
#include "kernels/embedding/sparse_gradient.cuh"
#include "kernels/embedding/table_rows.cuh"

namespace fb {
namespace {

constexpr int kThreads = 64, kRun = 16;
// Atomics on one address take turns, so runs spread those of a tiny table over copies of its sums.
constexpr int kSpread = 32, kMostSpreadHeight = 16;

FB_HOST_DEVICE bool Spreads(int height, int runs) {
  return height <= kMostSpreadHeight && runs >= 4 * kSpread;
}

struct Arguments {
  EmbeddingParams p;
  TableGradients sums;
  std::array<SparseGradient, EmbeddingParams::kMaxTables> sparse;
  Array d_z;
  int runs, column_blocks;
};
static_assert(sizeof(Arguments) <= 4096, "the limit on a kernel's parameters before CUDA 12.1");

// The derivative of a combined value with respect to that of one table.
template <class F>
__device__ __noinline__ float Slope(const EmbeddingParams& p, int group, int row, int column,
                                    int table) {
  float own = 0, others = F::kNeutral;
  for (int i = 0; i < p.tables; ++i) {
    const EmbeddingParams::Lookup& lookup = p.lookups[i];
    const unsigned id = lookup.ids.Group<const int>(group)[row];
    if (id >= unsigned(lookup.height)) return NAN;
    VisitFloat(lookup.table.dtype, [&]<class T>(T) {
      const float x = lookup.table.Group<const T>(group)[int64_t{id} * p.norm.width + column];
      i == table ? own = x : others = F::Join(others, x);
    });
  }
  return F::Slope(own, others);
}

constexpr unsigned kNoRow = ~0u;

// The row of a table's sums that a token adds to, if any.
FB_DEVICE unsigned RowOfSums(const Arguments& args, int table, int group, int token) {
  const EmbeddingParams::Lookup& lookup = args.p.lookups[table];
  const unsigned id = lookup.ids.Group<const int>(group)[token];
  if (id >= unsigned(lookup.height)) return kNoRow;
  if (!args.sparse[table].uses) return id;
  const SparseGradient::Use use = args.sparse[table].Of(group, id);
  return use.count > 1 ? use.second : kNoRow;
}

template <class F, int kSize>
__global__ void __launch_bounds__(kThreads) Scatter(const __grid_constant__ Arguments args) {
  using Floats = Vector<float, kSize>;
  const EmbeddingParams& p = args.p;
  const int width = p.norm.width, run = blockIdx.x / args.column_blocks;
  // Lanes past the width repeat the last columns, since each lane also looks up a token.
  const int own = (blockIdx.x % args.column_blocks * kThreads + threadIdx.x) * kSize;
  const int column = min(own, width - kSize);
  const int group = run / args.runs, first = run % args.runs;
  const int rows = RowCount(p.norm.row_count, group, p.norm.rows), step = CeilDiv(rows, kRun);
  WaitForPreviousKernel();
  if (own - Lane() * kSize >= width || first >= step) return;

  auto row = [&](int i) { return min(first + i * step, rows - 1); };
  Floats d_z[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const float* at = args.d_z.Group<const float>(group) + int64_t{row(i)} * width + column;
    d_z[i] = *reinterpret_cast<const Floats*>(at);
  }
  const bool has_token = Lane() < kRun && first + Lane() * step < rows;
#pragma unroll 1
  for (int table = 0; table < p.tables; ++table) {
    if (!args.sums[table]) continue;
    const unsigned targets = has_token ? RowOfSums(args, table, group, row(Lane())) : kNoRow;
    const int height = p.lookups[table].height;
    const int64_t first_row = Spreads(height, args.runs) ? first % kSpread * height : 0;
    float* const sums = args.sums[table].Group<float>(group) + first_row * width + column;
    // Even and odd rows go apart, which serves a table of two token types in any order.
    struct Open {
      unsigned row = kNoRow;
      Floats sum = {};
    } even, odd;
    auto send = [&](const Open& open) {
      if (open.row != kNoRow && own < width)
        AddAtomically(sums + int64_t{open.row} * width, open.sum);
    };
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const unsigned target = __shfl_sync(kAllLanes, targets, i);
      if (target == kNoRow) continue;
      Floats term = d_z[i];
      if constexpr (!std::is_same_v<F, AddValues>) {
#pragma unroll
        for (int j = 0; j < kSize; ++j)
          term.items[j] *= Slope<F>(p, group, row(i), column + j, table);
      }
      auto add = [&](Open& open) {
        if (target != open.row) send(open), open = {target};
#pragma unroll
        for (int j = 0; j < kSize; ++j) open.sum.items[j] += term[j];
      };
      target % 2 ? add(odd) : add(even);
    }
    send(even), send(odd);
  }
}

}  // namespace

const Table<EmbeddingBackwardParams>& EmbeddingBackwardKernels() {
  static const auto table = RowNormBackwardTable<EmbeddingParams, TableRows>::Make(
      "embedding_backward_warp", "embedding_backward_block", "embedding_backward_scalar");
  return table;
}

void EmbeddingBackward(EmbeddingBackwardParams params, const TableGradients& d_tables,
                       Context& context) {
  const EmbeddingParams& p = params.forward;
  const int groups = p.norm.groups, width = p.norm.width;
  auto copies = [&](int i) { return d_tables[i].group_stride ? groups : 1; };
  auto size = [&](int i) { return int64_t{p.lookups[i].height} * width; };
  bool vectorizes = width % 4 == 0;
  Arguments args{.p = p, .sums = d_tables, .runs = CeilDiv(p.norm.rows, kRun)};
  auto spreads = [&](int i) { return Spreads(p.lookups[i].height, args.runs); };
  TableGradients& sums = args.sums;
  for (int i = 0; i < p.tables; ++i) {
    if (!sums[i]) continue;
    if (!params.d.z) {
      params.d.z = context.ScratchArray(groups, int64_t{p.norm.rows} * width, DType::kFloat32);
    }
    if (SparseGradient::Suits(p, d_tables[i], p.lookups[i].height, copies(i))) {
      args.sparse[i] = StartSparseGradient(p.norm, p.lookups[i], copies(i), context);
      sums[i] = {args.sparse[i].sums};
      continue;
    }
    const int64_t floats = size(i) * (spreads(i) ? kSpread : 1);
    if (spreads(i) || sums[i].dtype != DType::kFloat32) {
      sums[i] = context.ScratchArray(copies(i), floats, DType::kFloat32);
      if (copies(i) == 1) sums[i].group_stride = 0;
    }
    vectorizes &= sums[i].IsAligned();
    ClearArray(sums[i], copies(i) * floats, context);
  }
  RunWithScratch(EmbeddingBackwardKernels(), params, context);
  if (!params.d.z) return;

  args.d_z = params.d.z, args.column_blocks = CeilDiv(width, kThreads * (vectorizes ? 4 : 1));
  VisitCombine(p.combine, [&]<class F>(F) {
    Launch(context, vectorizes ? Scatter<F, 4> : Scatter<F, 1>,
           {int64_t{groups} * args.runs * args.column_blocks, kThreads}, args);
  });
  for (int i = 0; i < p.tables; ++i) {
    if (args.sparse[i].uses) {
      const int rows = copies(i) * p.lookups[i].height;
      FinishSparseGradient(args.sparse[i], args.d_z, d_tables[i], rows, width, context);
    } else if (sums[i] && spreads(i)) {
      AddUp({{static_cast<float*>(sums[i].data), copies(i), kSpread, size(i), d_tables[i]}},
            context);
    } else if (sums[i].dtype != d_tables[i].dtype) {
      Elementwise({.groups = copies(i), .size = size(i), .x = sums[i], .out = d_tables[i]},
                  context);
    }
  }
}

}  // namespace fb
